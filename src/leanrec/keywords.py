"""The options as Python keywords, so that an editor can complete and check them.

`options` says what each one means, and checks its value. None always stands for the default.
"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar, get_args

FilePath = str | os.PathLike[str]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class FileKeywords(TypedDict, total=False):
    """What every function that reads rows takes."""

    sep: str | None
    encoding: str | None
    decimal: Literal[".", ","] | None
    date_order: Literal["day-first", "month-first"] | None
    names: str | Sequence[str] | None


class _RunKeywords(FileKeywords, total=False):
    valid: Any
    epochs: int | None
    seed: int | None
    threads: int | None
    device: Any
    memory: str | int | None
    quiet: bool | None


class UpdateKeywords(_RunKeywords, total=False):
    """What `update` takes."""

    items: Any
    join: Any
    out: FilePath | None
    budget: str | int | None
    distributed: bool | None


class CompareKeywords(_RunKeywords, total=False):
    """What `compare` takes, beside its own parameters."""

    config: FilePath | None
    objective: str | Sequence[str] | Mapping[str, str] | None
    tweedie_power: float | None
    join: Any
    metric: Literal["loss", "gauc"] | None
    positive: str | float | None
    weight: str | None
    group: str | None
    time: str | None
    categorical: str | Sequence[str] | None
    numeric: str | Sequence[str] | None
    list: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    history: str | Sequence[Sequence[str]] | None
    cross: str | Sequence[Sequence[str]] | None
    counter: str | Sequence[Sequence[str]] | None
    fold: str | Sequence[str] | None
    crossed: str | Sequence[Sequence[str]] | None
    drop: str | Sequence[str] | None
    optimism: Sequence[float] | None
    effort: Literal["low", "normal", "high"] | None
    columns: Mapping[str, str] | None
    model: str | None
    dim: int | None
    hidden: str | int | Sequence[int] | None
    batch_size: int | None
    min_count: int | None
    lr: float | None
    l2: float | None
    dropout: float | None
    teachers: int | None
    negative_rate: float | None


class TrainKeywords(UpdateKeywords, CompareKeywords, total=False):
    """What `train` takes, beside the label."""

    user: str | None
    item: str | None
    negatives: int | None
    repeats: bool | None
    no_users: bool | None
    half_life: float | None
    embedding: str | None
    checkpoint: FilePath | None


def spelled_out(function: _Function) -> _Function:
    """Make `inspect.signature` and `help` show each keyword of `**options: Unpack[...]`.

    The function is not wrapped, so a call costs no more.
    """
    signature = inspect.signature(function)
    *parameters, rest = signature.parameters.values()
    (keywords,) = get_args(rest.annotation)
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in keywords.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function
