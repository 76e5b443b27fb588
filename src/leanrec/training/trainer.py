"""The training step."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from leanrec.backbones import Network
from leanrec.backbones.retriever import RetrieverNetwork
from leanrec.distributed.group import SINGLE, ProcessGroup
from leanrec.distributed.sharding import ShardIndex
from leanrec.features.examples import Batch
from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.forward.sums import Summary
from leanrec.nn import Embedder, Layer, Rows
from leanrec.objectives import Objective
from leanrec.ops import hardware
from leanrec.ops.muon import Muon
from leanrec.ops.softmax import SequenceBatch
from leanrec.ops.sums import summarise, summary_grad
from leanrec.sizes import format_size
from leanrec.training.exchange import Exchange, Touched
from leanrec.training.fused.head import FusedHeadStep
from leanrec.training.fused.sharded import ShardedTableStep
from leanrec.training.fused.table import FusedTableStep
from leanrec.training.optimiser import AdamW, RowAdagrad

TABLE_RATE = 60
"""The tables' learning rate, as a multiple of the dense layers'."""

_DENSE_DECAY = 0.2
_MUON_RATE = 6

_log = logging.getLogger(__name__)


def raw_grad(objective: Objective, batch: Batch, raw: torch.Tensor) -> torch.Tensor:
    """The gradient of the batch's summed loss at its `raw` outputs."""
    targets = torch.from_numpy(objective.targets(batch.labels)).to(raw.device)
    grad = objective.grad_torch(targets, raw.detach())
    if batch.weights is not None:
        grad *= torch.from_numpy(objective.shaped(batch.weights[:, None])).to(raw.device)
    return grad


def _fused_table_step(
    network: Network, tables: Mapping[Rows, RowAdagrad], world: ProcessGroup
) -> FusedTableStep | None:
    """For a network on the CPU that can take this path. No other rank may hold the same rows."""
    embedder = network.embedder
    if not isinstance(embedder, Embedder) or network.keyed:
        return None
    if not (fused_lookup := embedder.layer.fused_lookup()):
        return None
    if isinstance(embedder.index, ShardIndex):
        return ShardedTableStep(network.layout, fused_lookup, tables, embedder.index)
    return FusedTableStep(network.layout, fused_lookup, tables) if world.size == 1 else None


class Trainer:
    """Steps a network against its objective's loss, or a retriever's own, summed over the batch.

    `rate` is the dense layers' learning rate, and `l2` the tables' decay on that summed loss.
    """

    def __init__(
        self,
        network: Network | RetrieverNetwork,
        objective: Objective | None,
        rate: float,
        l2: float,
        world: ProcessGroup = SINGLE,
    ) -> None:
        self._network = network
        self._objective = objective
        self._device = network.device
        self._world = world
        self.coming: Batch | None = None
        """The batch after that of the next `step`. It is given on all the ranks or on none."""
        self._steps = 0
        self._sent = 0
        self._exchange = Exchange(world) if world.size > 1 else None
        tables = [module for module in network.modules() if isinstance(module, Rows)]
        eager = world.size == 1 and self._device.type == "cpu"
        # Distinct keys need not have distinct rows: unseen ones share theirs.
        self._tables = [
            RowAdagrad(table, TABLE_RATE * rate, l2, table.distinct and not network.keyed, eager)
            for table in tables
        ]
        by_table = dict(zip(tables, self._tables, strict=True))
        sparse: dict[torch.Tensor, RowAdagrad] = {t.weight: own for t, own in by_table.items()}
        dense = [w for w in network.parameters() if w.requires_grad and w not in sparse]
        self._sparse = sparse
        embedder = network.embedder
        shard = embedder.layer.table if isinstance(embedder, Embedder) and embedder.world else None
        self._replicated = [own for table, own in by_table.items() if table is not shard]
        self._weights = dense
        matrices = {id(m.weight) for m in network.modules() if isinstance(m, torch.nn.Linear)}
        self._dense = [
            AdamW(group, rate, decay)
            for decay, is_matrix in ((_DENSE_DECAY, True), (0.0, False))
            if (group := [weight for weight in dense if (id(weight) in matrices) == is_matrix])
        ]
        layers = [module for module in network.modules() if isinstance(module, Layer)]
        hidden = [matrix for layer in layers for matrix in layer.hidden_matrices()]
        self._muon = Muon(hidden, _MUON_RATE * rate)
        multiplies = bool(matrices) or objective is None
        self._bfloat16 = multiplies and hardware.has_bfloat16(self._device)
        self._workspace = Workspace()
        self._head_step = None
        self._table_step = None
        if isinstance(network, Network) and objective:
            self._head_step = FusedHeadStep.of(network.head, objective, network.dim, self._bfloat16)
            if self._head_step:
                self._table_step = _fused_table_step(network, by_table, world)

    @property
    def looks_ahead(self) -> bool:
        """Whether a step gains from knowing the batch that is `coming`."""
        return isinstance(self._table_step, ShardedTableStep)

    def step(self, batch: Batch | SequenceBatch, lr_scale: float) -> None:
        """One step at `lr_scale` times the learning rates. Labels may be predictions."""
        sent = self._world.sent
        for table in self._tables:
            table.lr_scale = lr_scale
        if self._head_step and self._table_step and isinstance(batch, Batch):
            summary = self._table_step.read(batch, self._network.dim, self._head_step.pairwise)
            if isinstance(self._table_step, ShardedTableStep):
                self._step_shard(self._head_step, self._table_step, summary, batch)
            else:
                self._table_step.write(self._head_step.step(summary, batch))
        else:
            # Inside the host's own autocast, a cache of cast weights would outlive the step.
            with torch.autocast(self._device.type, torch.bfloat16, self._bfloat16, False):
                last, grad = self._forward(batch)
            self._step_tables(last, grad, batch.size)
        self._muon.step(lr_scale)  # it takes its matrices' gradients, so AdamW only decays them
        for group in self._dense:
            group.step(lr_scale)
        self._steps += 1
        self._sent += self._world.sent - sent

    def _step_shard(
        self, head: FusedHeadStep, table: ShardedTableStep, summary: Summary, batch: Batch
    ) -> None:
        """The next IDs travel during the head's step, and its gradients during the table's."""
        assert self._exchange
        with table.asking_ahead(self.coming):
            grad_parts = head.step(summary, batch)
        wait = self._exchange.start(self._weights)
        table.write(grad_parts)
        wait()

    def _forward(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The last value that autograd knows, and its gradient. The loss itself is never needed."""
        if isinstance(self._network, RetrieverNetwork):
            return self._network.loss_grad(batch)
        assert self._objective
        fields = self._network.fields(batch)
        if self._head_step:
            summary = summarise(
                fields.matrix,
                fields.index,
                fields.vocabs,
                fields.starts,
                fields.dim,
                self._head_step.pairwise,
                self._workspace,
            )
            return fields.matrix, summary_grad(summary, self._head_step.step(summary, batch))
        raw = self._network.head(fields)
        return raw, raw_grad(self._objective, batch, raw)

    def _step_tables(self, last: torch.Tensor, grad: torch.Tensor, size: int) -> None:
        """Leave the dense weights with their gradients."""
        if (penalty := self._network.embedder.penalty()) is not None:
            torch.autograd.backward([last, penalty * (size * self._world.size)], [grad, None])
        elif last.requires_grad:
            last.backward(grad)
        sums: dict[RowAdagrad, Touched] = {}
        if self._exchange:
            touched = [table.touched() for table in self._replicated]
            found = self._exchange.sum(self._weights, touched)
            sums = dict(zip(self._replicated, found, strict=True))
        for table in self._tables:
            table.step(sums.get(table))

    def state(self) -> dict[str, torch.Tensor]:
        """Views of all that the optimisers hold."""
        tensors = [one for part in (*self._tables, *self._dense) for one in part.state()]  # type: ignore[attr-defined]
        return {str(at): tensor for at, tensor in enumerate([*tensors, *self._muon.state()])}

    def name_of(self, weight: torch.Tensor) -> str:
        """Which entry of the `state` is that of a table's rows."""
        return str(2 * self._tables.index(self._sparse[weight]))

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state.get(name, tensor))  # older checkpoints have no state for Muon

    @property
    def squares(self) -> torch.Tensor:
        """The summed squared gradients of each row of the embedding's last table."""
        return self._tables[-1].squares if self._tables else torch.empty(0)

    def apply_decay(self) -> None:
        """Bring the tables' decay up to date, so that their weights can be read directly."""
        for table in self._tables:
            table.apply_decay()

    def blend(self, mean: torch.Tensor, live: torch.Tensor, weight: float) -> None:
        """Move `mean` by `weight` of the way to one of the network's tensors, decay included."""
        if table := self._sparse.get(live):
            table.blend(mean, weight)
        else:
            mean.lerp_(live.detach(), weight)

    def release(self) -> None:
        """Leave the tables as ordinary parameters again."""
        for table in self._tables:
            table.release()
        if self._sent:
            _log.info("This rank gave %s a step.", format_size(self._sent // self._steps))
