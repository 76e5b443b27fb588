"""What a model reads from a raw row, and how each column becomes keys."""

from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, model_validator

from leanrec.data import cells as reading
from leanrec.data import times
from leanrec.data.examples import Examples, Layout, Ragged
from leanrec.data.labels import Label
from leanrec.data.sources import Cells, in_column
from leanrec.errors import DataError
from leanrec.kernels.hashing import MISSING, crossed
from leanrec.options import FileOptions

Role = Literal["categorical", "numeric", "list", "time"]
MAX_COLUMNS = 2_000
MAX_LIST_LENGTH = 10_000


class Column(BaseModel):
    """One column of the raw rows."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    role: Role = "categorical"
    whole: bool = False
    """Every ID seen in training was an integer, so `7.0` is the ID `7`."""
    edges: tuple[float, ...] = ()
    """A number's or a time's key is how many of these it is at least."""
    separator: str = "|"
    """What stands between a list's items in text."""
    decimal: reading.Decimal | None = None
    day_first: bool | None = None

    @property
    def parts(self) -> tuple[str, ...]:
        """The suffixes that name the column's fields."""
        return ("", ".hour", ".weekday") if self.role == "time" else ("",)

    def values(self, cells: pa.Array) -> np.ndarray:
        """A numeric or time column's cells as float64."""
        if self.role == "time":
            return times.seconds(cells, self.day_first)
        return reading.numbers(cells, self.decimal)

    def continuous(self, cells: pa.Array) -> np.ndarray:
        """Each number's place among the edges, from -1 to 1, which no outlier can stretch."""
        places = np.interp(self.values(cells), self.edges, np.linspace(-1, 1, len(self.edges)))
        return np.nan_to_num(places)

    def items(self, cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """A list column's items, and each list's length."""
        items, lengths = reading.lists(cells, self.separator)
        if lengths.max(initial=0) > MAX_LIST_LENGTH:
            raise DataError(
                f"a list has {lengths.max():,} items, and the limit is {MAX_LIST_LENGTH:,}. "
                "Keep the latest items only"
            )
        return items, lengths

    def keys(self, cells: pa.Array) -> list[np.ndarray]:
        """The keys of single cells or list items, for each of `parts`."""
        if self.role in ("categorical", "list"):
            keys = reading.keys(cells, self.whole)
            suspects = cells.filter((np.abs(keys) >= 2**53) & self.whole) if self.whole else None
            if suspects and (lost := reading.lost_digits(suspects)):
                raise DataError(
                    f"the ID {lost} is a float that has lost digits. Read the column as text or "
                    "as integers at its source, or if it is no ID, name it in --numeric"
                )
            return [keys]
        values = self.values(cells)
        missing = np.isnan(values)
        parts = [np.searchsorted(self.edges, values, side="right")]
        if self.role == "time":
            hours = np.where(missing, 0, values).astype(np.int64) // 3600
            parts += [hours % 24, (hours // 24 + 3) % 7]  # Monday is 0
        return [np.where(missing, MISSING, part) for part in parts]


class Field(NamedTuple):
    """One input of the network: a part of a column, or a cross of two columns."""

    name: str
    columns: tuple[str, ...]
    part: int = 0
    is_list: bool = False


class Schema(BaseModel):
    """A model's columns and the fields made from them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    columns: tuple[Column, ...]
    crosses: tuple[tuple[str, str], ...] = ()
    histories: tuple[tuple[str, str], ...] = ()
    """Each list column that shares the vocabulary of a target column, and that column."""
    label: Label | None = None
    continuous: bool = False
    """Whether numeric columns are also read as continuous features."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        roles = {column.name: column.role for column in self.columns}
        if (
            not 0 < len(self.columns) == len(roles)
            or any(roles.get(name, "list") == "list" for pair in self.crosses for name in pair)
            or any(
                (roles.get(a), roles.get(b)) != ("list", "categorical") for a, b in self.histories
            )
        ):
            raise ValueError("inconsistent columns")
        return self

    def written_as(self, dialect: FileOptions) -> "Schema":
        """The schema for a file whose numbers and dates are written as `dialect` says."""
        given = {"decimal": dialect.decimal, "day_first": dialect.day_first}
        if not (given := {name: value for name, value in given.items() if value is not None}):
            return self
        columns = tuple(column.model_copy(update=given) for column in self.columns)
        return self.model_copy(update={"columns": columns})

    @property
    def names(self) -> list[str]:
        """The columns that a row must have."""
        return [column.name for column in self.columns]

    @cached_property
    def vocabularies(self) -> list[list[Field]]:
        """The fields that share each vocabulary. The first gives it its name."""
        targets = dict(self.histories)
        groups = {
            (column.name, part): [
                Field(column.name + suffix, (column.name,), part, column.role == "list")
            ]
            for column in self.columns
            if column.name not in targets
            for part, suffix in enumerate(column.parts)
        }
        for history, target in targets.items():
            groups[target, 0].append(Field(history, (history,), is_list=True))
        return [*groups.values(), *([Field(":".join(pair), pair)] for pair in self.crosses)]

    @cached_property
    def fields(self) -> list[Field]:
        return [field for group in self.vocabularies for field in group]

    @property
    def continuous_columns(self) -> list[Column]:
        wanted = (column for column in self.columns if self.continuous and column.role == "numeric")
        return [column for column in wanted if len(column.edges) > 1]

    @cached_property
    def layout(self) -> Layout:
        owners = tuple(owner for owner, group in enumerate(self.vocabularies) for _ in group)
        return Layout(
            owners, tuple(field.is_list for field in self.fields), len(self.continuous_columns)
        )

    def encode(self, cells: Cells) -> Examples:
        """Raw rows as keys."""
        parts: dict[str, list[np.ndarray]] = {}
        lengths = {}
        for column in self.columns:
            with in_column(column.name):
                values = cells[column.name]
                if column.role == "list":
                    values, lengths[column.name] = column.items(values)
                parts[column.name] = column.keys(values)
        fields: list[np.ndarray | Ragged] = []
        for field in self.fields:
            keys = [parts[name][field.part] for name in field.columns]
            if field.is_list:
                fields.append(Ragged.of(keys[0], lengths[field.name]))
            else:
                fields.append(crossed(*keys) if len(keys) == 2 else keys[0])
        return Examples.of(
            self.layout, fields, [c.continuous(cells[c.name]) for c in self.continuous_columns]
        )
