"""Side tables in a graph: `features.side_tables.joined`, on tensors."""

import torch
from torch import Tensor, nn

from leanrec.export.metadata import whole_seconds
from leanrec.export.onnx.lookups import Constants, Finder, Numbers, pick
from leanrec.features.examples import Ragged
from leanrec.features.side_tables import SideColumn, SideTable
from leanrec.kernels.ids.hashing import MISSING, PADDING


class _Column(Constants):
    def __init__(self, column: SideColumn, is_time: bool) -> None:
        values = column.values
        if isinstance(values, Ragged):
            values = values.padded(PADDING)
        super().__init__(values=whole_seconds(values) if is_time else values)
        self.codes = Numbers(column.codes)

    def forward(self, own: Tensor, rows: Tensor) -> Tensor:
        stored = pick(self.values, pick(self.codes(), rows))
        if own.dim() == 1:
            return torch.where(
                own.isnan() if own.is_floating_point() else own <= MISSING, stored, own
            )
        brought = (own != PADDING).float().sum(1, keepdim=True) > 0
        return torch.cat([own, torch.where(brought, PADDING, stored)], 1)


class Join(nn.Module):
    """One side table."""

    def __init__(self, table: SideTable, times: list[str]) -> None:
        super().__init__()
        self._key = table.key
        self._names = list(table.columns)
        self.finder = Finder(table.index)
        self.columns = nn.ModuleList(_Column(one, n in times) for n, one in table.columns.items())

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = self.finder(inputs[self._key][:, None], torch.arange(1))[0][:, 0]
        pairs = zip(self._names, self.columns, strict=True)
        return inputs | {name: column(inputs[name], rows) for name, column in pairs}
