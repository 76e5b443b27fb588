"""The options that say what a log's columns mean."""

import builtins
import codecs
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from leanrec.data.sources import Dialect


def comma_separated(value: Any) -> Any:
    """`"a,b"` as `["a", "b"]`."""
    if not isinstance(value, str):
        return value
    return [part.strip() for part in value.split(",") if part.strip()]


def _pairs(value: Any) -> Any:
    pairs = [item.split(":") if isinstance(item, str) else item for item in comma_separated(value)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("give two column names with a colon between them, as in A:B")
    return pairs


def _separator(value: str) -> str:
    value = {"\\t": "\t", "tab": "\t"}.get(value, value)
    if not 0 < len(value.encode()) <= 4 or set(value) & set('"\r\n'):
        raise ValueError("give one to four characters, or 'tab'")
    return value


def _encoding(value: str) -> str:
    try:
        "".encode(value)
    except LookupError:
        raise ValueError("name a text encoding, such as latin-1, cp1252 or utf-16") from None
    return codecs.lookup(value).name


Names = Annotated[tuple[str, ...], BeforeValidator(comma_separated)]
Pairs = Annotated[tuple[tuple[str, str], ...], BeforeValidator(_pairs)]


class FileOptions(BaseModel):
    """How text files are read."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False
    )

    sep: Annotated[str, AfterValidator(_separator)] | None = None
    """The separator of a text file. Comma, tab, semicolon and bar are found without it."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """The encoding of a text file, if it is not UTF-8."""

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.sep, self.encoding)


class DataOptions(FileOptions):
    """How a log becomes training and validation examples."""

    label: str | None = None
    """The column to predict. It has two classes."""
    positive: Annotated[str, BeforeValidator(str)] | None = None
    """The label's positive class, unless the classes are 0/1, -1/1, true/false or yes/no."""
    weight: str | None = None
    """A column of row weights."""
    group: str | None = None
    """Without --valid, hold out whole groups of this column."""
    time: str | None = None
    """The time of each row. Without --valid, the latest rows are held out."""
    categorical: Names = ()
    """Columns to read as IDs."""
    numeric: Names = ()
    """Columns to read as numbers."""
    list: Names = ()
    """Columns to read as lists of IDs."""
    ignore: Names = ()
    """Columns to leave out."""
    history: Pairs = ()
    """HISTORY:TARGET, a list of past items that shares the target column's embedding."""
    cross: Pairs = ()
    """A:B, a feature for each pair of values of two columns."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where a number such as 1,234 leaves it open."""
    date_order: Literal["day-first", "month-first"] | None = None
    """day-first or month-first, where a date such as 03/04/2024 leaves it open."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The same seed, threads and machine give the same file."""

    def named(self) -> builtins.list[str]:
        """Every column that an option names."""
        single = [name for name in (self.label, self.weight, self.group, self.time) if name]
        paired = [name for pair in (*self.history, *self.cross) for name in pair]
        return [*single, *self.categorical, *self.numeric, *self.list, *self.ignore, *paired]
