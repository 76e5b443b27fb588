"""Row-wise Adagrad for the tables, and AdamW for the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanrec.host import paging
from leanrec.host.torch_internals import fused_adamw
from leanrec.kernels.compiler.jit import thread_count
from leanrec.kernels.train import shared
from leanrec.kernels.train.rows import gather_rows, update_rows
from leanrec.nn.rows import Rows
from leanrec.ops.distinct import distinct
from leanrec.ops.rows import apply_decay, blend, gather, update
from leanrec.ops.tensors import array, empty, large_empty, paged_copy, pages

FIRST_SQUARES = 0.1
"""Where a row's sum of squares starts. It keeps the first step in proportion to the gradient."""


class _SummedRows(torch.autograd.Function):
    """`nn.rows.summed`, whose backward pass steps the table. Its weight gets no gradient."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, picks: Tensor, weights: Tensor | None, optimiser: "RowAdagrad"
    ) -> Tensor:
        given = np.empty(0, np.float32) if weights is None else array(weights.float()).ravel()
        ctx.optimiser = optimiser
        ctx.picked = shared.Picked(*optimiser.records, array(picks), given)
        out = empty(len(picks), table.shape[1])
        shared.read(ctx.picked, out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        learned = ctx.needs_input_grad[2]
        parts = np.zeros((thread_count(), len(ctx.picked.weights) if learned else 0), np.float32)
        shared.write(ctx.picked, array(gradients[0]), ctx.optimiser.rate, parts)
        if not learned:
            return None, None, None, None
        return None, None, torch.from_numpy(parts.sum(0).reshape(ctx.picked.picks.shape)), None


class _Gathered(NamedTuple):
    rows: Tensor
    values: Tensor


class RowAdagrad:
    """Trains one table, touching only the rows of each batch.

    L2 decay applies to every row at every step, but a row catches up on it only when it is read.
    `distinct` promises that no look-up asks for a row twice. Otherwise, if it is `eager`, the
    backward pass may take the step, and leave nothing for `touched`. Set `lr_scale` before that.
    """

    def __init__(
        self, table: Rows, rate: float, l2: float, distinct: bool = False, eager: bool = False
    ) -> None:
        self._table = table
        self._rate = rate * table.rate
        self._l2 = l2 * table.decay
        self._distinct = distinct
        rows, width = table.shape
        paging.release()
        self._records = large_empty((rows, width + 2), table.weight.device)
        paging.copy_into(self._records[:, :width], table.weight.detach())
        self._records[:, width:] = self._records.new_tensor([FIRST_SQUARES, 0])
        self._first_squares: Tensor | float = FIRST_SQUARES
        if table.squares is not None:
            self._first_squares = FIRST_SQUARES + table.squares
            self._records[:, width] = self._first_squares.to(self._records.device)
            table.squares = None
        table.weight.data = self._records[:, :width]
        table.reader = self._reader
        table.summer = self._summer if eager and not distinct else None
        self._time = np.zeros(())
        self.lr_scale = 1.0
        self._asked = False
        self._read: _Gathered | None = None

    @property
    def _clock(self) -> float:
        return float(self._time)

    @property
    def rate(self) -> float:
        """The learning rate, at the present `lr_scale`."""
        return float(self.lr_scale * self._rate)

    def _ask(self) -> None:
        if self._asked:
            raise RuntimeError("a layer must read each of its tables once per step")
        self._asked = True

    def _summer(self, picks: Tensor, weights: Tensor | None) -> Tensor:
        self._ask()
        return _SummedRows.apply(self._table.weight, picks.long(), weights, self)

    def _reader(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        if not torch.is_grad_enabled():
            self.apply_decay()
            return self._table.weight.index_select(0, rows), None
        self._ask()
        inverse = None
        if not self._distinct:
            rows, _, inverse = distinct(rows, np.array([0, len(rows)]))
        values = gather(self._records, rows, self._clock).requires_grad_()
        self._read = _Gathered(rows, values)
        return values, inverse

    def touched(self) -> tuple[Tensor, Tensor]:
        """The distinct rows last read, and their gradient."""
        if self._read is None or (grad := self._read.values.grad) is None:
            return self._records[:0, 0].long(), self._records[:0, 2:]
        return self._read.rows, grad

    def step(self, touched: tuple[Tensor, Tensor] | None = None) -> None:
        """Apply the gradient of the rows last read, or else `touched`."""
        if touched:
            rows, grad = touched
            if len(rows):
                values = gather(self._records, rows, self._clock)
                update(self._records, rows, self._clock, values, grad, self.rate)
        elif self._read and self._read.values.grad is not None:
            rows, values = self._read
            update(self._records, rows, self._clock, values, self._read.values.grad, self.rate)
        self.tick()

    @property
    def records(self) -> tuple[np.ndarray, float]:
        """The records and the clock, for a kernel that takes the step itself and calls `tick`."""
        return self._records.numpy(), self._clock

    def read_all(self) -> np.ndarray:
        """The weights of a small table on the CPU, of which every row is in every step."""
        rows, width = self._table.shape
        values = np.empty((rows, width), np.float32)
        gather_rows(self._records.numpy(), np.arange(rows), self._clock, values)
        return values

    def step_all(self, values: np.ndarray, grads: np.ndarray) -> None:
        """Step from the `values` that `read_all` gave."""
        records, clock = self.records
        update_rows(records, np.arange(len(records)), clock, values, grads, self.tick())

    def tick(self) -> float:
        """Count a step, and give its learning rate."""
        self._time += self.rate * self._l2
        self._read = None
        self._asked = False
        return self.rate

    @property
    def squares(self) -> Tensor:
        """Each row's sum of mean squared gradients."""
        return self._records[:, -2].cpu() - self._first_squares

    def state(self) -> list[Tensor]:
        """Views of all that it holds beside the weights."""
        return [self._records[:, -2:], torch.from_numpy(self._time)]

    def apply_decay(self) -> None:
        """Bring every row's decay up to date, so that the table's weight can be read directly."""
        if self._clock and self._table.weight.data_ptr() == self._records.data_ptr():
            apply_decay(self._records, self._clock)
            self._time.fill(0)

    def blend(self, mean: Tensor, weight: float) -> None:
        """Move `mean` by `weight` of the way to the table, whose decay need not be up to date."""
        for block in paging.blocks(mean, self._records):
            blend(self._records[block], self._clock, mean[block], weight)

    def release(self) -> None:
        """Leave the table as an ordinary parameter again."""
        self.apply_decay()
        table = self._table
        if not (weight := table.weight.data).is_contiguous():
            table.weight.data = paged_copy(weight) if pages(weight) else weight.contiguous()
        table.reader = None
        table.summer = None


class AdamW:
    """PyTorch's fused AdamW, called directly.

    `torch.optim` spends longer on a small model's step than the step takes, and imports the
    compiler, which takes a second or two.
    """

    def __init__(self, weights: Sequence[Tensor], rate: float, decay: float) -> None:
        self._weights = list(weights)
        self._rate = rate
        self._decay = decay
        self._moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(2)]
        self._count = torch.zeros((), device=weights[0].device)
        self._counter = self._count.numpy() if self._count.is_cpu else self._count

    def state(self) -> list[Tensor]:
        """Views of all that it holds beside the weights."""
        return [*self._moments[0], *self._moments[1], self._count]

    def step(self, lr_scale: float) -> None:
        """Apply and clear the gradients, at `lr_scale` times the learning rate."""
        grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in self._weights]
        self._counter += 1
        weights = [weight.data for weight in self._weights]
        fused_adamw(weights, grads, self._moments, self._count, lr_scale * self._rate, self._decay)
        for weight in self._weights:
            weight.grad = None
