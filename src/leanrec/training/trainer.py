"""The training step."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from leanrec.backbones import Network
from leanrec.backbones.retriever import RetrieverNetwork
from leanrec.distributed.group import SINGLE, ProcessGroup
from leanrec.features.examples import Batch
from leanrec.kernels.compiler.workspace import Workspace
from leanrec.nn import Rows
from leanrec.objectives import Objective
from leanrec.ops import hardware
from leanrec.ops.softmax import SequenceBatch
from leanrec.ops.sums import summarise, summary_grad
from leanrec.sizes import format_size
from leanrec.training.exchange import Exchange, Touched
from leanrec.training.fused.head import FusedHeadStep
from leanrec.training.fused.table import FusedTableStep
from leanrec.training.optimiser import AdamW, RowAdagrad

TABLE_RATE = 60
"""The tables' learning rate, as a multiple of the dense layers'."""

_DENSE_DECAY = 0.2

_log = logging.getLogger(__name__)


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
        self._ranks = world.size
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
        self._weights = dense
        matrices = {id(m.weight) for m in network.modules() if isinstance(m, torch.nn.Linear)}
        self._dense = [
            AdamW(group, rate, decay)
            for decay, is_matrix in ((_DENSE_DECAY, True), (0.0, False))
            if (group := [weight for weight in dense if (id(weight) in matrices) == is_matrix])
        ]
        multiplies = bool(matrices) or objective is None
        self._bfloat16 = multiplies and hardware.has_bfloat16(self._device)
        self._workspace = Workspace()
        self._head_step = None
        self._table_step = None
        if isinstance(network, Network) and objective:
            self._head_step = FusedHeadStep.of(network.head, objective, network.dim, self._bfloat16)
            if self._head_step and world.size == 1:
                self._table_step = FusedTableStep.of(network, by_table)

    def step(self, batch: Batch | SequenceBatch, lr_scale: float) -> None:
        """One step at `lr_scale` times the learning rates. Labels may be predictions."""
        for table in self._tables:
            table.lr_scale = lr_scale
        if self._head_step and self._table_step and isinstance(batch, Batch):
            summary = self._table_step.read(batch, self._network.dim, self._head_step.pairwise)
            self._table_step.write(self._head_step.step(summary, batch))
        else:
            # Inside the host's own autocast, a cache of cast weights would outlive the step.
            with torch.autocast(self._device.type, torch.bfloat16, self._bfloat16, False):
                last, grad = self._forward(batch)
            self._step_tables(last, grad, batch.size)
        for group in self._dense:
            group.step(lr_scale)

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
        targets = torch.from_numpy(self._objective.targets(batch.labels)).to(self._device)
        grad = self._objective.grad_torch(targets, raw.detach())
        if batch.weights is not None:
            weights = self._objective.shaped(batch.weights[:, None])
            grad *= torch.from_numpy(weights).to(self._device)
        return raw, grad

    def _step_tables(self, last: torch.Tensor, grad: torch.Tensor, size: int) -> None:
        """Leave the dense weights with their gradients."""
        if (penalty := self._network.embedder.penalty()) is not None:
            torch.autograd.backward([last, penalty * (size * self._ranks)], [grad, None])
        elif last.requires_grad:
            last.backward(grad)
        sums: Sequence[Touched | None] = [None] * len(self._tables)
        if self._exchange:
            sums = self._exchange.sum(self._weights, [table.touched() for table in self._tables])
        for table, touched in zip(self._tables, sums, strict=True):
            table.step(touched)

    def state(self) -> dict[str, torch.Tensor]:
        """Views of all that the optimisers hold."""
        tensors = [one for part in (*self._tables, *self._dense) for one in part.state()]  # type: ignore[attr-defined]
        return {str(at): tensor for at, tensor in enumerate(tensors)}

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])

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
        if (exchange := self._exchange) and exchange.steps:
            _log.info("This rank gave %s a step.", format_size(exchange.sent // exchange.steps))
