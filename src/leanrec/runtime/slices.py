"""The slices of `evaluate --by`: a time's days, a number's ranges, or any other column's values."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features import epochs, names, times
from leanrec.features.schema import Column
from leanrec.options import FileOptions

MOST_SLICES = 5_000
_FEW_NUMBERS = 50
_RANGES = 10
_DAY = 86_400
_NO_VALUE = "(missing)"


def as_time(name: str, cells: pa.Array, dialect: FileOptions) -> Column | None:
    """How to read a column that the model does not, if it holds times."""
    cells = reading.text(cells)
    if times.look_like_dates(cells):
        day_first = times.day_comes_first(cells) if dialect.day_first is None else dialect.day_first
        return Column(name=name, role="time", day_first=day_first)
    if not (names.is_like_a_time(name) and times.are_numbers(cells)):
        return None
    numbers = times.numbers_among(cells, dialect.decimal)
    compact = epochs.compact_form(numbers, name)
    is_time = compact or epochs.are_recent(numbers)
    return Column(name=name, role="time", compact=compact) if is_time else None


class Slicer:
    """The first batch settles how the column is cut. `column` is the model's, if it reads it."""

    def __init__(self, name: str, column: Column | None, dialect: FileOptions) -> None:
        self.name = name
        self.by_day = False
        self._column = column
        self._dialect = dialect
        self._titles: Callable[[pa.Array], pa.Array] | None = None
        self._places: dict[str, float] = {}

    def _days(self, cells: pa.Array) -> pa.Array:
        assert self._column
        days = np.floor(self._column.values(cells) / _DAY)
        return pa.array(days, from_pandas=True).cast(pa.int32()).cast(pa.date32()).cast(pa.string())

    def _ranges(self, cells: pa.Array) -> pa.Array:
        assert self._column
        edges = self._column.edges[:: len(self._column.edges) // _RANGES + 1]
        titles = [f"under {edges[0]:g}", *(f"from {edge:g}" for edge in edges)]
        self._places = {title: at for at, title in enumerate(titles)}
        values = self._column.values(cells)
        places = pa.array(np.searchsorted(edges, values, "right"), mask=np.isnan(values))
        return pa.array(titles).take(places)

    @staticmethod
    def _values(cells: pa.Array) -> pa.Array:
        words = pc.utf8_trim_whitespace(reading.text(cells))
        words = pc.replace_substring_regex(words, r"^(-?\d+)\.0+$", r"\1")
        return pc.if_else(pc.equal(words, ""), None, words)

    def _settle(self, cells: pa.Array) -> Callable[[pa.Array], pa.Array]:
        if reading.is_list(cells):
            raise DataError("it holds lists, and --by takes a column of single values")
        column = self._column
        if column and column.role == "numeric":
            many = column.edges and len(reading.text(cells).unique()) > _FEW_NUMBERS
            return self._ranges if many else self._values
        if not column or column.role != "time":
            self._column = as_time(self.name, cells, self._dialect)
        self.by_day = self._column is not None
        return self._days if self.by_day else self._values

    def slices(self, cells: pa.Array) -> Iterator[tuple[str, np.ndarray]]:
        """The title and the rows of each slice that the batch has."""
        self._titles = self._titles or self._settle(cells)
        titles = self._titles(cells).fill_null(_NO_VALUE).dictionary_encode()
        codes = titles.indices.to_numpy()
        rows = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
        return zip(titles.dictionary.to_pylist(), rows, strict=True)

    def order(self, title: str) -> tuple[bool, float, str]:
        """Numbers by value, then text, and the missing last."""
        is_number = title.removeprefix("-").replace(".", "", 1).isdecimal()
        place = self._places.get(title, float(title) if is_number else np.inf)
        return title == _NO_VALUE, place, title
