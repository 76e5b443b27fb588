"""What a model reads from a raw row, and how each column becomes keys."""

from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features import durations, epochs, ids, lists, times
from leanrec.features.cells import Cells, in_column
from leanrec.features.counters import Counters
from leanrec.features.examples import Examples, Layout, Ragged
from leanrec.features.fields import field_keys
from leanrec.features.labels import MAX_LABELS, Label
from leanrec.kernels.ids.buckets import bucket_keys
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
    """Every ID seen in training was an integer, or every number was, and some had four digits."""
    holds: ids.Holds | None = None
    """What the cells were in training. Without it, an ID that is not `whole` is its very text."""
    edges: tuple[float, ...] = ()
    """A number's or a time's key is how many of these it is at least."""
    span: tuple[float, float] | None = None
    """The range of a numeric column in training. It does not bear on a score."""
    separator: Annotated[str, StringConstraints(min_length=1, max_length=1)] = "|"
    """What stands between a list's items in text."""
    decimal: reading.Decimal | None = None
    day_first: bool | None = None
    compact: epochs.Compact | None = None
    per_second: epochs.Unit | None = None
    """The unit of the epoch times seen in training."""

    @property
    def parts(self) -> tuple[str, ...]:
        """The suffixes that name the column's fields."""
        return ("", ".hour", ".weekday") if self.role == "time" else ("",)

    @property
    def reads_numbers(self) -> bool:
        """Whether a cell's decimal mark matters."""
        return self.role in ("numeric", "time") or self.whole or self.holds == "number"

    @property
    def may_group_with_points(self) -> bool:
        """Whether the text `1.234` may be over a thousand."""
        if self.decimal is None:
            return self.role == "numeric" and self.whole
        return self.decimal == "," and self.reads_numbers

    def values(self, cells: pa.Array) -> np.ndarray:
        """A numeric or time column's cells as float64."""
        if self.role == "time":
            return times.seconds(cells, self.day_first, self.compact, self.per_second, self.decimal)
        if self.holds == "duration":
            return durations.seconds(cells)
        if self.holds and pa.types.is_duration(cells.type):
            raise DataError("it holds durations, and held numbers in training. Give it as numbers")
        if self.whole and self.decimal is None and not reading.is_number(cells):
            reading.refuse_like_thousands(reading.text(cells))
        return reading.numbers(cells, self.decimal)

    def continuous(self, values: np.ndarray) -> np.ndarray:
        """Each number's place among the edges, from -1 to 1, which no outlier can stretch."""
        return np.nan_to_num(np.interp(values, self.edges, np.linspace(-1, 1, len(self.edges))))

    def items(self, cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """A list column's items, and each list's length."""
        items, lengths = lists.split(cells, self.separator, self.whole)
        if lengths.max(initial=0) > MAX_LIST_LENGTH:
            raise DataError(
                f"a list has {lengths.max():,} items, and the limit is {MAX_LIST_LENGTH:,}. "
                "Keep the latest items only"
            )
        return items, lengths

    def _ids(self, cells: pa.Array) -> np.ndarray:
        return ids.keys(cells, self.holds, self.whole, self.decimal)

    def read(self, cells: pa.Array) -> np.ndarray | Ragged:
        """Raw cells as the model's input: keys, lists of keys, or float64 numbers or seconds."""
        if self.role == "list":
            items, lengths = self.items(cells)
            return Ragged.of(self._ids(items), lengths)
        return self._ids(cells) if self.role == "categorical" else self.values(cells)

    def buckets(self, values: np.ndarray) -> list[np.ndarray]:
        """The keys of numbers or seconds, for each of `parts`."""
        keys = np.empty((len(self.parts), len(values)), np.int64)
        bucket_keys(np.require(values, requirements=["C", "W"]), np.array(self.edges, float), keys)
        return list(keys)

    def keys(self, cells: pa.Array) -> list[np.ndarray]:
        """The keys of single cells or list items, for each of `parts`."""
        if self.role in ("categorical", "list"):
            return [self._ids(cells)]
        return self.buckets(self.values(cells))


Inputs = dict[str, Any]
"""Each column as `Column.read` gives it."""


class Field(NamedTuple):
    """One input of the network: a part of a column, a cross of two columns, or a counter."""

    name: str
    columns: tuple[str, ...]
    part: int = 0
    is_list: bool = False


class Join(BaseModel):
    """A side table: the column that is its key, and what became of its other columns."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    key: str
    columns: tuple[str, ...]
    """Features of the model. Their values are stored by key, and a row may bring its own."""
    folded: tuple[str, ...] = ()
    """What these said is in the key's own vectors, and no row is read for them."""


class Schema(BaseModel):
    """A model's columns and the fields made from them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    columns: tuple[Column, ...]
    crosses: tuple[tuple[str, str], ...] = ()
    histories: tuple[tuple[str, str], ...] = ()
    """Each list column that shares the vocabulary of a target column, and that column."""
    counters: tuple[tuple[str, ...], ...] = ()
    """The columns of each counter. Their fields come last."""
    labels: tuple[Label, ...] = ()
    joins: tuple[Join, ...] | None = None
    dropped: dict[str, Role] | None = None
    """Columns that the search found of no use, and the role that each had."""
    header: tuple[str, ...] = ()
    """The names of the training file's columns, if it had no header."""
    continuous: bool = False
    """Whether numeric columns are also read as continuous features."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        roles = {column.name: column.role for column in self.columns}
        if (
            not 0 < len(self.columns) == len(roles)
            or len(self.labels) > MAX_LABELS
            or any(roles.get(join.key) != "categorical" for join in self.joins or ())
            or not set(self.joined) <= set(roles)
            or any(len(group) < 2 for group in self.counters)
            or any(roles.get(n, "list") == "list" for g in self.crosses + self.counters for n in g)
            or any(list(column.edges) != sorted(column.edges) for column in self.columns)
            or any(
                (roles.get(a), roles.get(b)) != ("list", "categorical") for a, b in self.histories
            )
        ):
            raise ValueError("inconsistent columns")
        return self

    def changed(self, **changes: Any) -> "Schema":
        """A checked copy. `model_copy` would keep the cached fields."""
        return Schema(**{name: getattr(self, name) for name in Schema.model_fields} | changes)

    def written_as(self, dialect: FileOptions) -> "Schema":
        """The schema for a file whose numbers and dates are written as `dialect` says."""
        given = {"decimal": dialect.decimal, "day_first": dialect.day_first}
        if not (given := {name: value for name, value in given.items() if value is not None}):
            return self
        columns = tuple(column.model_copy(update=given) for column in self.columns)
        mark = {"decimal": dialect.decimal} if dialect.decimal else {}
        labels = tuple(label.model_copy(update=mark) for label in self.labels)
        return self.changed(columns=columns, labels=labels)

    @property
    def decimal(self) -> reading.Decimal | None:
        """The decimal mark of the training rows, if their columns agree on one."""
        marks = {column.decimal for column in self.columns if column.decimal}
        return marks.pop() if len(marks) == 1 else None

    def commas_with(self, weight: str | None = None) -> list[str]:
        """The columns in which the text `1.234` may be over a thousand, with any `weight`."""
        features = [column.name for column in self.columns if column.may_group_with_points]
        features += [label.name for label in self.labels if label.decimal == ","]
        return [*features, weight] if weight and self.decimal == "," else features

    @property
    def names(self) -> list[str]:
        """The columns that it reads."""
        return [column.name for column in self.columns]

    @property
    def joined(self) -> list[str]:
        """Those that a row need not have, as a side table gives them."""
        return [name for join in self.joins or () for name in join.columns]

    @property
    def label_names(self) -> list[str]:
        return [label.name for label in self.labels]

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
        crosses = [[Field(":".join(pair), pair)] for pair in self.crosses]
        counters = [[Field(f"count({':'.join(group)})", group)] for group in self.counters]
        return [*groups.values(), *crosses, *counters]

    @cached_property
    def fields(self) -> list[Field]:
        return [field for group in self.vocabularies for field in group]

    @cached_property
    def by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    def field_of(self, column: str) -> int:
        """The number of a column's first field."""
        return self._first_fields[column,]

    @cached_property
    def _first_fields(self) -> dict[tuple[str, ...], int]:
        return {field.columns: at for at, field in reversed(list(enumerate(self.fields)))}

    def number_of(self, field: Field) -> Column | None:
        """The numeric or time column that alone makes the field, if one does."""
        column = self.by_name[field.columns[0]]
        return column if len(field.columns) == 1 and column.role in ("numeric", "time") else None

    @property
    def continuous_columns(self) -> list[Column]:
        wanted = (column for column in self.columns if self.continuous and column.role == "numeric")
        return [column for column in wanted if len(column.edges) > 1]

    @cached_property
    def layout(self) -> Layout:
        vocabs = tuple(vocab for vocab, group in enumerate(self.vocabularies) for _ in group)
        return Layout(
            vocabs, tuple(field.is_list for field in self.fields), len(self.continuous_columns)
        )

    def read(self, cells: Cells) -> Inputs:
        """Raw rows as the model's inputs."""
        inputs = {}
        for column in self.columns:
            with in_column(column.name):
                inputs[column.name] = column.read(cells[column.name])
        return inputs

    def encode(self, inputs: Inputs, counters: Counters | None) -> Examples:
        """The inputs as the keys of each field."""
        parts = {
            c.name: c.buckets(inputs[c.name]) if c.role in ("numeric", "time") else [inputs[c.name]]
            for c in self.columns
        }
        fields = field_keys(self, lambda name, part: parts[name][part], counters)
        numbers = [column.continuous(inputs[column.name]) for column in self.continuous_columns]
        return Examples.of(self.layout, fields, numbers)
