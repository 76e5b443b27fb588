"""The step of a head whose backbone is a simple sum, in kernels and without autograd.

Between kernels Python runs from a cold cache, so its calls cost as much as a small tower does.
"""

from typing import Self

import numpy as np
import torch

from leanrec.backbones.network import Head
from leanrec.backbones.tracing import Sum, trace
from leanrec.features.examples import Batch
from leanrec.kernels.compiler.jit import thread_count
from leanrec.kernels.compiler.lowering import AMX, BFLOAT16
from leanrec.kernels.compiler.workspace import Workspace
from leanrec.kernels.forward.link import loss_grads
from leanrec.kernels.forward.readout import add_readout
from leanrec.kernels.forward.sums import Summary
from leanrec.kernels.train import recurring, tower
from leanrec.kernels.train.grads import GradParts
from leanrec.kernels.train.readout import readout_grads
from leanrec.objectives import Objective
from leanrec.ops.tensors import array, use_kernels

_NONE = np.empty(0, np.float32)
_WIDE = 50_000  # weights, from which a processor's matrix unit is worth going through PyTorch


class FusedHeadStep:
    """It moves the tower's weights into one array, of which they stay views."""

    def __init__(self, head: Head, objective: Objective, dim: int, whole: Sum, half: bool) -> None:
        self._objective = objective
        self._readout = whole.readout
        self._bias = head.bias
        self._scale = head.scale[0].item()  # they differ only once training is over
        self._workspace = Workspace()
        self._dim = dim
        self._half = half
        self._times = self._scale * np.array([whole.linear, whole.pairwise], np.float32)
        self.pairwise = whole.pairwise > 0
        weights = [weight for layer in whole.layers for weight in layer]
        self._sizes = np.array([w.shape[1] for w in weights[::2]], np.int64)
        self._weights = np.concatenate([_NONE, *(array(weight).ravel() for weight in weights)])
        self._found = np.empty_like(self._weights)
        sizes = [weight.numel() for weight in weights]
        parts = (torch.from_numpy(flat).split(sizes) for flat in (self._weights, self._found))
        self._grads = []
        for weight, values, grad in zip(weights, *parts, strict=False):
            weight.data = values.view_as(weight)
            self._grads.append((weight, grad.view_as(weight)))

    @classmethod
    def of(cls, head: Head, objective: Objective, dim: int, bfloat16: bool) -> Self | None:
        """For a head that can take this path."""
        if not use_kernels(head.bias) or (whole := trace(head.backbone)) is None:
            return None
        wide = sum(weight.numel() for weight, _ in whole.layers) >= _WIDE
        if bfloat16 and wide and (AMX or not BFLOAT16):
            return None
        return cls(head, objective, dim, whole, bfloat16 and BFLOAT16)

    def step(self, summary: Summary, batch: Batch) -> GradParts:
        """Leave the head's weights with their gradients, and give what the matrix's is made of."""
        raw = (self._times @ summary.terms)[:, None] + array(self._bias)
        targets = self._objective.targets(batch.labels).reshape(raw.shape)
        weights = _NONE if batch.weights is None else batch.weights
        if self._readout is not None:
            readout = array(self._readout) * np.float32(self._scale)
            pooled = self._workspace("pooled", (len(raw), readout.shape[1]))
            add_readout(summary.fields.matrix, summary.fields.rows, readout, pooled, raw)
        if len(self._sizes):
            parts = self._tower(summary, targets, weights, raw)
        else:
            loss_grads(self._objective.links, raw, targets, weights)
            parts = GradParts(self._dim, summary.sums, raw.reshape(-1), self._times)
        self._bias.grad = torch.from_numpy(np.einsum("ij->j", raw))
        if raw.shape[1] > 1:  # the linear and pairwise terms' own gradients count for nothing
            parts = parts._replace(grads=parts.grads[: len(raw)])
        if self._readout is None:
            return parts
        by_thread = np.zeros((thread_count(), *readout.shape), np.float32)
        readout_grads(raw, readout, summary.fields.matrix.shape[1], pooled, by_thread)
        self._readout.grad = torch.from_numpy(by_thread.sum(0) * np.float32(self._scale))
        return parts._replace(pooled_grads=pooled)

    def _tower(
        self, summary: Summary, labels: np.ndarray, weights: np.ndarray, raw: np.ndarray
    ) -> GradParts:
        """Add the tower to the `raw` outputs, and turn those into their gradients."""
        matrix, index, vocabs, starts = summary.fields
        workspace = self._workspace
        dim = self._dim
        size = len(raw)
        inputs, units = self._sizes[:2].tolist()
        kind = np.int16 if self._half else np.float32
        shape = (units, len(index), dim)
        runs, many = recurring.split(vocabs, starts, size, units, dim, self._half)
        start = workspace("start", (size if len(runs) else 0, units), kind)
        gathered_grads = workspace("many", (len(many), size, dim), kind)
        recurring_grads = _NONE[:, None]
        if len(runs):
            weight = self._weights[: units * inputs].reshape(shape)
            places = workspace("places", (size, len(runs)), np.int32)
            few = recurring.Operands(matrix, weight, runs, places)
            recurring.forward(few, index, _NONE, start)
        layers = self._sizes, self._weights, start, self._scale
        loss = self._objective.links, raw, labels, weights
        tower.step(matrix, index, many, *layers, *loss, gathered_grads, self._found)
        if len(runs):
            weight_grad = self._found[: units * inputs].reshape(shape)
            recurring_grads = recurring.backward(few, start, weight_grad)
        for parameter, grad in self._grads:
            parameter.grad = grad
        return GradParts(
            dim,
            summary.sums,
            raw.reshape(-1),
            self._times,
            many,
            gathered_grads,
            runs,
            recurring_grads,
        )
