"""Row-wise Adagrad for the tables."""

import numpy as np
import torch
from torch import Tensor

from leanrec.kernels import rows as kernels
from leanrec.kernels.distinct import distinct
from leanrec.kernels.stack import take
from leanrec.nn.rows import Rows

_FIRST_SQUARES = 0.1  # keeps a row's first step in proportion to its gradient
_SETTLE_ROWS = 1 << 16


class RowAdagrad:
    """Trains one table, touching only the rows of each batch.

    L2 decay applies to every row at every step, but a row catches up on it only when it is read.
    """

    def __init__(self, table: Rows, rate: float, l2: float) -> None:
        self.table, self._rate, self._l2 = table, rate * table.rate, l2 * table.decay
        self._state = table.weight.new_zeros((len(table.weight), 2), dtype=torch.float64)
        self._state[:, 0] = _FIRST_SQUARES
        self._clock = 0.0
        self._read: tuple[Tensor, Tensor] | None = None
        table.reader = self._reader

    def _reader(self, rows: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return kernels.gather(self.table.weight, self._state, rows, self._clock)
        if self._read is not None:
            raise RuntimeError("a layer must read each of its tables once per step")
        inverse = None
        if not self.table.distinct:
            rows, _, inverse = distinct(rows, np.array([0, len(rows)]))
        values = kernels.gather(self.table.weight, self._state, rows, self._clock).requires_grad_()
        self._read = rows, values
        return values if inverse is None else take(values, inverse)

    def step(self, pace: float) -> None:
        """Apply the gradient of the rows last read, at `pace` times the learning rate."""
        if self._read is not None and (slope := self._read[1].grad) is not None:
            (rows, values), rate = self._read, pace * self._rate
            kernels.update(self.table.weight, self._state, rows, self._clock, values, slope, rate)
        self._clock += pace * self._rate * self._l2
        self._read = None

    def settle(self) -> None:
        """Bring every row's decay up to date, so that the table can be read directly."""
        weight = self.table.weight.detach()
        for start in range(0, len(weight), _SETTLE_ROWS):
            rows = torch.arange(start, min(start + _SETTLE_ROWS, len(weight)), device=weight.device)
            weight[start : start + len(rows)] = kernels.gather(weight, self._state, rows, self._clock)
        self._state[:, 1] = self._clock
