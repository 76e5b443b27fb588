"""Every option, defined once for Python, TOML and the command line."""

import builtins
import codecs
import os
import tomllib
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
)

from leanrec.errors import OptionError, choices
from leanrec.keywords import UpdateKeywords
from leanrec.sizes import parse_size
from leanrec.stores import Location, as_path, shown
from leanrec.uris import redacted


def comma_separated(value: Any) -> Any:
    """`"a,b"` as `["a", "b"]`."""
    if not isinstance(value, str):
        return [value] if isinstance(value, int) else value
    return [part.strip() for part in value.split(",") if part.strip()]


def _pairs(value: Any) -> Any:
    pairs = [item.split(":") if isinstance(item, str) else item for item in comma_separated(value)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("give two column names with a colon between them, as in A:B")
    return pairs


def _groups(value: Any) -> Any:
    groups = [item.split(":") if isinstance(item, str) else item for item in comma_separated(value)]
    if any(len(group) < 2 for group in groups):
        raise ValueError("give two or more column names with colons between them, as in A:B:C")
    return groups


def _objectives(value: Any) -> Any:
    if isinstance(value, dict):
        value = [f"{column}={name}" for column, name in value.items()]
    found = []
    for one in comma_separated(value):
        column, equals, name = str(one).rpartition("=")
        if (name := name.strip().lower()) not in get_args(ObjectiveName):
            raise ValueError(choices(name, get_args(ObjectiveName)))
        found.append(column.strip() + equals + name)
    return found


def _tables(value: Any) -> Any:
    """One table may be a list of dicts."""
    is_list = isinstance(value, list | tuple)
    is_rows = is_list and all(isinstance(row, dict) for row in value)
    has_cells = is_rows and any(
        isinstance(cell, str | int | float) for row in value[:1] for cell in list(row.values())[:1]
    )
    return tuple(value) if is_list and not has_cells else (value,)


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


def _read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        values = tomllib.loads(as_path(path).read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise OptionError(f"Cannot read the config file {shown(path)}: {error}") from None
    return {name.replace("-", "_"): value for name, value in values.items()}


def _path(value: Any) -> Location:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("give a path or a URI")
    return as_path(value)


Output = Annotated[Location, PlainValidator(_path)]
ObjectiveName = Literal["binary", "multiclass", "regression", "poisson", "tweedie"]
Width = Annotated[int, Field(ge=1, le=8192)]
Names = Annotated[tuple[str, ...], BeforeValidator(comma_separated)]
Pairs = Annotated[tuple[tuple[str, str], ...], BeforeValidator(_pairs)]


class FileOptions(BaseModel):
    """How text files are read."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    sep: Annotated[str, AfterValidator(_separator)] | None = None
    """The separator of a text file. Comma, tab, semicolon and bar are found without it."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """The encoding of a text file, if it is not UTF-8."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where a number such as 1,234 leaves it open."""
    date_order: Literal["day-first", "month-first"] | None = None
    """day-first or month-first, where a date such as 03/04/2024 leaves it open."""
    names: Names = ()
    """The names of the columns of a text file that has no header."""

    @property
    def day_first(self) -> bool | None:
        return None if self.date_order is None else self.date_order == "day-first"

    @classmethod
    def parse(cls, config: str | os.PathLike[str] | None = None, **given: Any) -> Self:
        """The options in the TOML file `config`, overridden by those `given` that are not None."""
        values = _read_toml(config) if config else {}
        values |= {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}
        try:
            return cls(**values)
        except ValidationError as error:
            fault = error.errors()[0]
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            raise OptionError(f"There is no option {name!r}. {choices(name, cls.model_fields)}")
        message = fault["msg"].removeprefix("Value error, ").rstrip(".")
        raise OptionError(redacted(f"--{name.replace('_', '-')} {values[name]}: {message}."))


class DataOptions(FileOptions):
    """How a log becomes training and validation examples."""

    label: str | tuple[str, ...] | None = None
    """The column to predict, or several for one model."""
    objective: Annotated[tuple[str, ...], BeforeValidator(_objectives)] = ()
    """binary, multiclass, regression, poisson or tweedie, or COL=NAME for one label. Two classes,
    text and decimals need none."""
    tweedie_power: float | None = Field(None, gt=1, lt=2)
    """A tweedie label's variance is in proportion to this power of its mean: 1.5 by default."""
    join: Annotated[tuple[Any, ...], BeforeValidator(_tables)] = ()
    """A table whose first column is a key of the log. The model keeps what it needs of it."""
    user: str | None = None
    """In a log of events with no label: who acted."""
    item: str | None = None
    """In a log of events with no label: what they took."""
    items: Any = None
    """For events: a table of the items, with their side features."""
    negatives: int = Field(4, ge=1, le=100)
    """For events, with a --model that scores pairs: how many items are sampled beside each."""
    repeats: bool = False
    """For events: users come back to items, so those that they have taken may be recommended."""
    valid: Any = None
    """Validation rows. Without them, some of the training rows are held out."""
    positive: Annotated[str, BeforeValidator(str)] | None = None
    """The label's positive class, unless the classes are 0/1, -1/1, true/false or yes/no."""
    weight: str | None = None
    """A column of weights, for rows or for events."""
    group: str | None = None
    """The column whose groups GAUC is taken in. Without --valid, whole groups are held out."""
    metric: Literal["loss", "gauc"] = "loss"
    """loss or gauc: what the search chooses by. gauc is the mean AUC within each --group."""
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
    seed: int = Field(0, ge=0, lt=2**63)
    """The same seed, threads and machine give the same file."""

    @property
    def labels(self) -> tuple[str, ...]:
        """The columns to predict."""
        return tuple(comma_separated(self.label or ()))

    @property
    def validation_group(self) -> str | None:
        """The column whose groups the validation rows must keep."""
        if self.metric == "gauc" and not self.group:
            raise OptionError("--metric gauc needs --group: the column whose groups are ranked.")
        return self.group if self.metric == "gauc" else None

    def objective_for(self, label: str) -> str | None:
        """What `--objective` says of one of the `labels`."""
        given = dict(one.rpartition("=")[::2] for one in self.objective)
        return given.get(label, given.get(""))

    def named(self) -> builtins.list[str]:
        """Every column that an option names."""
        whole = [self.label] if isinstance(self.label, str) else []  # a name may hold a comma
        single = (
            *dict.fromkeys([*self.labels, *whole]),
            self.user,
            self.item,
            self.weight,
            self.group,
            self.time,
        )
        paired = [name for pair in (*self.history, *self.cross) for name in pair]
        listed = (*self.categorical, *self.numeric, *self.list, *self.ignore)
        return [*filter(None, single), *listed, *paired]


class TrainOptions(DataOptions):
    """Everything that `train` takes. A value that is given is fixed, and the rest are chosen."""

    out: Output | None = None
    """The model file to write."""
    budget: Annotated[int, BeforeValidator(parse_size)] | None = None
    """The most that the whole file may take, such as 40KB. Without it: the smallest file that
    keeps the best validation quality."""
    effort: Literal["low", "normal", "high"] = "normal"
    """low, normal or high: how long to search for what is left open."""
    counter: Annotated[tuple[tuple[str, ...], ...], BeforeValidator(_groups)] | None = None
    """Two or more columns with colons between them, for a feature that says how often the same
    values were positive and negative."""
    fold: Names | None = None
    """Columns of --join tables to fold into their key's vectors. The others are stored by key."""
    crossed: Pairs = ()
    """Crosses that are added once the rows are read, as a search added them."""
    drop: Names = ()
    """Columns that are read, and then left out as a search left them out."""
    optimism: tuple[Annotated[float, Field(ge=0)], ...] = (0, 0)
    """What the search that chose these options did to each label's two validation figures."""
    embedding: str = "auto"
    """The embedding method, as NAME or NAME:option=value,..."""
    columns: dict[str, str] = {}
    """The embedding method of each column that is not to use `embedding`."""
    model: str = "auto"
    """The backbone. For events, auto is retriever."""
    dim: int | None = Field(None, ge=1, le=1024)
    """The embedding size."""
    hidden: Annotated[tuple[Width, ...], BeforeValidator(comma_separated)] | None = Field(
        None, min_length=1, max_length=16
    )
    """The dense layers' widths, such as 256,128."""
    batch_size: int | None = Field(None, ge=1)
    """Rows per training step."""
    min_count: int | None = Field(None, ge=1)
    """How often an ID must occur to get a row of its own."""
    lr: float | None = Field(None, gt=0, le=1)
    """The dense layers' learning rate, such as 0.005. The tables' is in proportion."""
    l2: float | None = Field(None, ge=0)
    """The embeddings' weight decay on the mean loss, such as 1e-5."""
    dropout: float | None = Field(None, ge=0, le=0.5)
    """The share of a labelled log's cells that read their unseen row in training, such as 0.1."""
    teachers: int | None = Field(None, ge=0, le=64)
    """For labelled rows: how many larger models to train, whose mean prediction is then learned."""
    epochs: int | None = Field(None, ge=1)
    """Train for exactly this many epochs. Without it, stop on validation loss."""
    negative_rate: float = Field(1, gt=0, le=1)
    """The share of its negatives that the log kept. Probabilities are corrected for it."""
    no_users: bool = False
    """For events: store nothing about any user. Whoever asks then gives the history."""
    half_life: float | None = Field(None, ge=0)
    """For events with real times: the hours in which an item's popularity halves. 0 is never."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Processor threads to use."""
    device: Annotated[str, BeforeValidator(str)] = "auto"
    """cpu, cuda or cuda:N. By default, a GPU if there is one."""
    memory: Annotated[int, BeforeValidator(parse_size)] | None = None
    """A cap on the memory that training takes, such as 2GB. By default, half of the machine's
    or the container's."""
    checkpoint: Output | None = None
    """A folder from which the same command resumes, and from which `update` goes on."""
    distributed: bool = False
    """Train together with the other processes that torchrun started."""
    quiet: bool = False
    """Show no progress and no notes."""


UPDATE_OPTIONS = tuple(UpdateKeywords.__annotations__)
"""The options that an update takes. All others stay as they were."""
