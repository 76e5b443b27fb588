"""The trainable table that methods are built from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn

from leanrec.host import paging
from leanrec.ops.bags import combine, take
from leanrec.ops.tensors import paged_copy, paged_like

INITIAL_SPREAD = 0.05


class Rows(nn.Module):
    """int64 row numbers in, `[len(rows), width]` out.

    On its own it is an ordinary parameter with a dense gradient, which any optimiser can train.
    leanrec's trainer sets `reader`, and then a step touches only the rows that were asked for.
    A layer asks once per step. With `distinct`, it promises to ask for no row twice.
    `decay` scales the run's L2 penalty for this table, and `rate` its learning rate.
    """

    summer: Callable[[Tensor, Tensor | None], Tensor] | None = None
    """Does `summed` in one kernel, where the trainer has one."""

    def __init__(
        self,
        rows: int,
        width: int,
        *,
        spread: float = INITIAL_SPREAD,
        distinct: bool = False,
        decay: float = 1,
        rate: float = 1,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(paged_like(torch.empty(rows, width)))
        self.distinct = distinct
        self.decay = decay
        self.rate = rate
        self.squares: Tensor | None = None
        """For a table that goes on from an earlier fit: each row's squared gradients there."""
        self.reader: Callable[[Tensor], tuple[Tensor, Tensor | None]] | None = None
        """Gives the rows asked for, or their distinct ones and each one's place among those."""
        if not self.weight.is_meta:
            for block in paging.blocks(self.weight):
                nn.init.uniform_(self.weight.detach()[block], -spread * 3**0.5, spread * 3**0.5)

    @classmethod
    def of(cls, values: Tensor, **options: float) -> Self:
        """A table that starts from `values`."""
        rows = cls(0, 0, **options)  # type: ignore[arg-type]
        rows.weight = nn.Parameter(paged_copy(values))
        return rows

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1]

    @property
    def anchor(self) -> tuple[Tensor, Tensor] | None:
        """`old` and `scale`, in a table whose rows are `old + scale * weight`.

        `scale` is `[rows, 2]`, and its second column is for each row's last float.
        """
        return None

    def forward(self, rows: Tensor) -> Tensor:
        if self.reader is None:
            return nn.functional.embedding(rows, self.weight)
        if self.summer and torch.is_grad_enabled():
            return self.summer(rows[:, None], None)
        matrix, places = self.reader(rows)
        return matrix if places is None else take(matrix, places)

    def read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A matrix and the place of each of `rows` in it, for a kernel to read without a copy."""
        flat = rows.flatten()
        reader = None if self.anchor else self.reader  # an anchored weight is only part of its row
        matrix, places = (self(flat), None) if reader is None else reader(flat)
        places = torch.arange(len(flat), device=rows.device) if places is None else places
        return matrix, places.view(rows.shape)

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.shape))


def summed(table: nn.Module, picks: Tensor, weights: Tensor | None = None) -> Tensor:
    """`[n, width]`: the sum of the rows `picks[n]`, times any `weights` of the same shape."""
    if isinstance(table, Rows) and table.reader:  # in training, the rows are read without a copy
        if table.summer and not table.anchor and torch.is_grad_enabled():
            return table.summer(picks, weights)
        return combine(*table.read(picks), weights)
    rows = table(picks.flatten()).unflatten(0, picks.shape)
    first, *others = (rows if weights is None else rows * weights[..., None]).unbind(1)
    return sum(others, first)


@contextmanager
def read_directly(module: nn.Module) -> Iterator[None]:
    """Within the block, the module's tables are plain parameters, and no read is part of a step."""
    readers = {table: table.reader for table in module.modules() if isinstance(table, Rows)}
    for table in readers:
        table.reader = None
    try:
        yield
    finally:
        for table, reader in readers.items():
            table.reader = reader
