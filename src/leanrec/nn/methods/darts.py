"""`darts`: `e = sum over sizes s of softmax(controller(count))[s] * P[s] @ V[s][row]`.

The DartsEmb of Zhao et al., AutoEmb: Automated Embedding Dimensionality Search in Streaming
Recommendations, 2020. In a search, the model learns on training rows and the controller on
held-out ones, in turn. Each ID then keeps one size, and training starts again.

It keeps the weighted mean of the sizes, rounded up, and not the size of most weight. In a mixture
the sizes add to each other, and the smallest can weigh most though it does badly alone.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.method import Method, Site, Stage, TrainerHooks, largest
from leanrec.nn.methods.table import TableEmbedding, packed_size
from leanrec.nn.quantized import as_array
from leanrec.nn.rows import Rows, read_directly
from leanrec.ops.bags import take
from leanrec.ops.tensors import padded
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.projected import ProjectedRows

MAX_SIZES = 16
_SIZES = 4
_LEVELS = 64  # of popularity. The controller runs once for each, and not for each ID.
_LEVELS_PER_OCTAVE = 2
_HIDDEN = 16
_CONTROLLER_RATE = 0.03
_SLACK = 0.25  # of a float. A softmax is never exactly 0, so no mean is ever the least size.


def usual_sizes(width: int) -> list[int]:
    """From `width` down to 1, in even ratios."""
    sizes = {round(width ** (step / (_SIZES - 1))) for step in range(_SIZES)}
    return sorted(sizes, reverse=True)


class MixedSizeEmbedding(Layer):
    """A vector of each of `sizes` for each ID, mixed by how often the ID occurs in `counts`.

    Train `controller` on held-out batches and the rest on training batches, call `choose`, and
    train on. There are four sizes by default, from `embedding_dim` down to 1.
    """

    kind = "MixedSizeEmbedding"
    levels: Tensor
    choices: Tensor
    owners: Tensor

    def __init__(
        self,
        counts: Tensor,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sizes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(embedding_dim, padding_idx, num_embeddings=len(counts))
        self.sizes = usual_sizes(embedding_dim) if sizes is None else list(sizes)
        if not (0 < len(self.sizes) <= MAX_SIZES and min(self.sizes) > 0):
            raise ValueError(f"need 1 to {MAX_SIZES} sizes, each of 1 or more")
        if counts.dim() != 1 or not (counts >= 0).all():
            raise ValueError("counts must have a number of 0 or more for each ID")
        self.table = Rows(len(counts), sum(self.sizes), distinct=True)
        self.projection = nn.Linear(sum(self.sizes), embedding_dim, bias=False)
        # Each size starts as a row's last floats, of which the very last is any linear weight.
        last = [torch.eye(embedding_dim, size).flip(0, 1) for size in self.sizes]
        self.projection.weight.detach().mul_(0.3).add_(torch.cat(last, 1))
        self.controller = nn.Sequential(
            nn.Linear(1, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, len(self.sizes), bias=False)
        )
        self.controller.get_parameter("2.weight").detach().zero_()
        levels = (_LEVELS_PER_OCTAVE * (counts.float() + 1).log2()).clamp(max=_LEVELS - 1)
        owners = torch.tensor(np.repeat(np.arange(len(self.sizes)), self.sizes))
        self.register_buffer("levels", levels.to(owners.device, torch.uint8))
        self.register_buffer("choices", torch.zeros_like(self.levels))
        self.register_buffer("owners", owners, persistent=False)
        self.searching = True

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.searching)

    def set_extra_state(self, state: Tensor) -> None:
        self.searching = bool(state)

    def _weights_by_level(self) -> Tensor:
        like = self.projection.weight
        popularity = torch.linspace(-1, 4, _LEVELS, dtype=like.dtype, device=like.device)
        return self.controller(popularity[:, None]).softmax(1).to(like.dtype)

    def size_weights(self) -> Tensor:
        """`[num_embeddings, sizes]`: the weight that the controller gives each size."""
        return self._weights_by_level()[self.levels.long()]

    def lookup(self, ids: Ids) -> Tensor:
        values = self.table(ids.rows)
        if self.searching:
            weights = self._weights_by_level()
            lines = self.levels.index_select(0, ids.rows)
        else:
            weights = torch.eye(len(self.sizes), dtype=values.dtype, device=values.device)
            lines = self.choices.index_select(0, ids.rows)
        mixed = values * take(weights.index_select(1, self.owners), lines.int())
        return self.projection(padded(mixed) if self.training else mixed)[: len(mixed)]

    @torch.no_grad()
    def preferred(self) -> Tensor:
        """For each ID, the place in `sizes` of the least that reaches their weighted mean."""
        weights = self.size_weights().float()
        sizes = weights.new_tensor(self.sizes)
        means = (weights * sizes).sum(1, keepdim=True).clamp(max=max(self.sizes))
        return torch.where(sizes >= means - _SLACK, sizes, torch.inf).argmin(1)

    @torch.no_grad()
    def choose(self, choices: Tensor | None = None) -> None:
        """End the search. An ID keeps `sizes[choices[id]]`, by default the `preferred`."""
        self.choices.copy_(self.preferred() if choices is None else choices)
        self.searching = False


def _train_controller(
    layer: MixedSizeEmbedding, ids: Ids, grads: Tensor, hooks: TrainerHooks
) -> None:
    """One step of a fixed length, so that a checkpoint has no optimiser's state to keep."""
    weights = list(layer.controller.requires_grad_().parameters())
    with read_directly(layer):
        found = torch.autograd.grad(layer.lookup(ids), weights, grads)
    layer.controller.requires_grad_(False)
    step = hooks.world.all_reduce(as_array(nn.utils.parameters_to_vector(found)))
    step *= _CONTROLLER_RATE / (np.sqrt(np.mean(step**2)) + 1e-20)
    parts = torch.from_numpy(step).to(grads.device).split([weight.numel() for weight in weights])
    for weight, part in zip(weights, parts, strict=True):
        weight.sub_(part.view_as(weight))


class Darts(Method):
    """Under a budget, an ID may keep no size above a multiple of the square root of its count.

    An ID that is left with no size loses its key.
    """

    name = "darts"

    def suits(self, site: Site) -> bool:
        """The projections must leave most of the bytes to the rows."""
        return site.budget is None or 4 * self.smallest(site) <= site.budget

    def _size(self, site: Site, index: KeyIndex, choices: np.ndarray) -> int:
        bits = self.precision(site.budgeted)
        template = ProjectedRows.size_template(usual_sizes(site.width), choices, site.width, bits)
        return packed_size(index, site.width, ProjectedRows.kind, template)

    def smallest(self, site: Site) -> int:
        index = site.index(0)
        return self._size(site, index, np.full(index.rows, len(usual_sizes(site.width)) - 1))

    def _layer(self, site: Site, counts: np.ndarray) -> MixedSizeEmbedding:
        layer = MixedSizeEmbedding(torch.from_numpy(counts), site.width)
        layer.controller.requires_grad_(False)  # so that the training rows leave it alone
        return layer

    def build(self, site: Site) -> Embedder:
        index = site.full_index()
        layer = self._layer(site, site.counts_by_row(index))
        return Embedder(index, layer, self.precision(site.budgeted))

    def select(self, old: KeyIndex, wanted: np.ndarray, site: Site) -> tuple[KeyIndex, np.ndarray]:
        """The index that fits, and its rows' choices, given those `wanted` by the `old` rows."""
        if (budget := site.budget) is None:
            return old, wanted
        keys = site.keys_by_row(old)
        lossy = site.dictionary.hashed
        # The fraction orders the many IDs of one count, so that they need not all go together.
        counts = site.counts_by_row(old) + np.linspace(0.5, 0.1, old.rows)
        needs = np.array(usual_sizes(site.width)) / np.sqrt(counts)[:, None]
        ranked = np.r_[0, np.sort(needs, axis=None)]

        def keep(count: int) -> tuple[KeyIndex, np.ndarray]:
            allowed = needs <= ranked[count]
            index, sources = KeyIndex.remap(keys, old.starts, allowed[:, -1], lossy)
            allowed[:, -1] = True  # for the unseen rows, which always stay
            return index, np.maximum(allowed[sources].argmax(1), wanted[sources])  # sizes fall

        return keep(largest(lambda count: self._size(site, *keep(count)) <= budget, 0, needs.size))

    def stages(self, embedder: Embedder, site: Site, hooks: TrainerHooks) -> Iterator[Stage]:
        layer = embedder.layer
        assert isinstance(layer, MixedSizeEmbedding)
        held_out = hooks.held_out_grads(embedder)
        yield Stage(
            "Searching", "search", lambda _: _train_controller(layer, *next(held_out), hooks)
        )
        embedder.index, choices = self.select(embedder.index, layer.preferred().cpu().numpy(), site)
        embedder.layer = chosen = self._layer(site, site.counts_by_row(embedder.index))
        chosen.choose(torch.from_numpy(choices))
        hooks.restart()
        yield Stage("Retraining")

    def freeze(self, embedder: Embedder) -> Embedder:
        layer = embedder.layer
        assert isinstance(layer, MixedSizeEmbedding)
        choices = layer.choices.cpu().numpy()
        table = as_array(layer.table.weight)
        projections = as_array(layer.projection.weight).T
        packed = ProjectedRows.pack(layer.sizes, choices, table, projections, embedder.bits)
        return Embedder(embedder.index, TableEmbedding.of(packed), 32)
