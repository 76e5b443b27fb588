"""The sampled softmax of a batch of sequences, from the item table's rows to their gradient.

A row is a vector, which is read at unit length, and then a bias. The `encoder` turns the views of
each history into a direction, and the query is that direction at the length `scale`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.features.examples import Ragged
from leanrec.kernels.compiler.jit import thread_count
from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.forward.unit import TINY, unit_grads, unit_rows
from leanrec.kernels.forward.views import Sequences, pool_views
from leanrec.kernels.train.softmax import Targets, softmax_grads
from leanrec.kernels.train.views import view_grads
from leanrec.ops.tensors import array, compute_dtype, empty

_PADDED_TO = 32  # queries, because oneDNN compiles its product again for each new shape


class SequenceBatch(NamedTuple):
    """`sequences` hold places in `items`, which are distinct and begin with the negatives."""

    items: np.ndarray
    sequences: Sequences
    targets: Targets

    @property
    def size(self) -> int:
        return len(self.sequences.rows)


class Encoding(NamedTuple):
    """How histories become queries."""

    decays: np.ndarray
    encoder: Callable[[Tensor], Tensor]
    scale: float


def unit_torch(vectors: Tensor) -> Tensor:
    """The last axis at unit length."""
    return vectors * vectors.square().sum(-1, keepdim=True).clamp(min=TINY).rsqrt()


def _ranges(firsts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, Ragged]:
    """For each place in the ranges, its range; and the places."""
    places = Ragged.of_slices(np.arange(ends.max(initial=0)), firsts, ends)
    return np.repeat(np.arange(len(ends)), ends - firsts), places


def softmax_loss_torch(matrix: Tensor, batch: SequenceBatch, encoding: Encoding) -> Tensor:
    """The summed loss in PyTorch alone."""

    def moved(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(matrix.device)

    sequences = batch.sequences
    targets = batch.targets
    vectors = unit_torch(matrix[:, :-1])
    biases = matrix[:, -1]
    events = nn.functional.embedding(moved(sequences.rows), vectors)
    starts = np.repeat(sequences.bounds[:-1], np.diff(sequences.queries))
    owners, past = _ranges(starts, sequences.ends)
    ages = moved((sequences.ends[owners] - 1 - past.items).astype(np.float32))
    places = moved(past.items)
    offsets = moved(past.offsets[:-1])
    views = [
        nn.functional.embedding_bag(places, events, offsets, mode="sum", per_sample_weights=d**ages)
        for d in encoding.decays.tolist()
    ]
    directions = encoding.encoder(unit_torch(torch.stack(views, 1)).flatten(1))
    queries = encoding.scale * unit_torch(directions.float())

    negatives = targets.negative_priors.shape[1]
    priors = moved(targets.negative_priors)[moved(targets.periods)]
    owners, own = _ranges(sequences.ends if targets.repeats else starts, targets.ends)
    rows = sequences.rows[own.items]
    drawn = rows < negatives
    priors[moved(owners[drawn]), moved(rows[drawn])] = -1e4
    rivals = (queries @ vectors[:negatives].T + priors + biases[:negatives]).logsumexp(1)
    owners, wanted = _ranges(sequences.ends, targets.ends)
    asking = moved(owners)
    taken = moved(sequences.rows[wanted.items])
    scores = (queries[asking] * vectors[taken]).sum(1) + biases[taken]
    gaps = rivals[asking] - scores - moved(targets.priors[wanted.items])
    return (nn.functional.softplus(gaps) * moved(targets.weights[wanted.items])).sum()


class FusedSoftmax:
    """The gradient of that loss by kernels. Only the encoder goes through autograd."""

    def __init__(self) -> None:
        self._workspace = Workspace()
        self._parts = np.zeros((0, 0, 0), np.float32)

    def _units(self, name: str, matrix: np.ndarray, dim: int) -> tuple[np.ndarray, np.ndarray]:
        units = self._workspace(name, (len(matrix), dim))
        scales = np.empty(len(matrix), np.float32)
        unit_rows(matrix, units, scales)
        return units, scales

    def _zeros(self, rows: int, dim: int) -> np.ndarray:
        """Each thread's gradient of the unit vectors. `unit_grads` clears it for the next step."""
        if self._parts.shape[0] != thread_count() or self._parts.shape[1] < rows:
            self._parts = np.zeros((thread_count(), rows + rows // 8, dim), np.float32)
        return self._parts

    def grad(self, matrix: Tensor, batch: SequenceBatch, encoding: Encoding) -> Tensor:
        """The gradient of `matrix`. The encoder's weights are left with theirs."""
        rows, width = matrix.shape
        dim = width - 1
        sequences = batch.sequences
        count = len(sequences.ends)
        padded = count + -count % _PADDED_TO
        vectors, scales = self._units("vectors", array(matrix), dim)
        views = self._workspace("views", (padded, len(encoding.decays), dim))
        views[count:] = 0
        view_scales = np.empty(views.shape[:2], np.float32)
        pooling = sequences, encoding.decays, views, view_scales
        pool_views(vectors, *pooling)
        inputs = torch.from_numpy(views).flatten(1).requires_grad_()
        directions = encoding.encoder(inputs).float()
        units, query_scales = self._units("units", array(directions), dim)
        queries = torch.from_numpy(units) * encoding.scale

        dtype = compute_dtype(matrix)
        negatives = torch.from_numpy(vectors[: batch.targets.negative_priors.shape[1]]).to(dtype)
        narrow = queries.to(dtype)
        shape = padded, len(negatives)
        held = self._workspace(str(dtype), shape, np.float32 if dtype.itemsize == 4 else np.int16)
        products = torch.mm(narrow, negatives.T, out=torch.from_numpy(held).view(dtype))
        query_grads = empty(padded, dim)
        query_grads[count:] = 0
        parts = self._zeros(rows, dim)
        bias_grads = np.zeros((len(parts), rows), np.float32)
        scored = queries.numpy(), vectors, array(matrix[:, dim]), sequences, batch.targets
        softmax_grads(*scored, held, query_grads.numpy(), parts, bias_grads)
        products[count:] = 0
        query_grads += products @ negatives
        torch.from_numpy(parts[0, : len(negatives)]).add_(products.T @ narrow)

        direction_grads = empty(padded, dim)
        query_scales *= encoding.scale
        unit_grads(units, query_scales, query_grads.numpy()[None], direction_grads.numpy())
        directions.backward(direction_grads)
        assert inputs.grad is not None
        view_grads(*pooling, array(inputs.grad), parts)
        out = self._workspace("out", (rows, width))
        unit_grads(vectors, scales, parts, out)
        out[:, dim] = bias_grads.sum(0)
        return torch.from_numpy(out)
