"""Turning an options class into a command's flags."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from leanrec.options import TrainOptions
from leanrec.uris import redacted

NOT_FLAGS = ("columns", "crossed", "drop", "optimism", "distributed")
_REPEATED = (
    "label",
    "categorical",
    "numeric",
    "list",
    "ignore",
    "history",
    "cross",
    "counter",
    "objective",
)
_METAVARS = {
    "COL": "weight group time user item",
    "COLS": "label categorical numeric list ignore names fold",
    "A:B": "history cross counter",
    "DATA": "valid items join",
    "MODEL": "out",
    "SIZE": "budget memory",
    "DIR": "checkpoint",
    "LEVEL": "effort",
    "NAME": "embedding model objective metric",
    "N": "dim batch_size min_count epochs seed threads negatives",
    "N,N": "hidden",
    "HOURS": "half_life",
    "X": "lr l2 dropout negative_rate tweedie_power",
}
_PANELS = {
    "Result": "label objective user item out budget valid join no_users repeats",
    "Model": "effort metric embedding model dim hidden batch_size min_count lr l2 epochs "
    "dropout teachers counter fold negatives negative_rate half_life tweedie_power",
    "Run": "checkpoint memory seed threads device quiet",
}


class Discreet(TyperGroup):
    """A usage error quotes the words that it could not place, and a URI's may be credentials."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message"):
                message = redacted(error.format_message())
                error.format_message = lambda: message
            raise


def _among(groups: dict[str, str], name: str, otherwise: str) -> str:
    return next((key for key, names in groups.items() if name in names.split()), otherwise)


def _flag(name: str) -> inspect.Parameter:
    field = TrainOptions.model_fields[name]
    kind: Any = list[str] if name in (*_REPEATED, "join") else str
    metavar: str | None = _among(_METAVARS, name, "TEXT")
    if field.annotation is bool:
        kind = bool
        metavar = None
    option = typer.Option(
        f"--{name.replace('_', '-')}",
        help=" ".join(str(field.description).split()),
        metavar=metavar,
        rich_help_panel=_among(_PANELS, name, "Data"),
        show_default=False,
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


def with_flags(names: Iterable[str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each of these options. Those that are used reach `**given`.

    Values stay text: the options class converts and checks them.
    """
    order = [*" ".join(_PANELS.values()).split(), *TrainOptions.model_fields]
    flags = [_flag(name) for name in sorted(names, key=order.index) if name not in NOT_FLAGS]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        *own, _given = inspect.signature(command).parameters.values()

        @wraps(command)
        def run(**values: Any) -> None:
            for name in (flag.name for flag in flags if flag.name in _REPEATED):
                values[name] = ",".join(values[name] or ()) or None
            if "join" in values:
                values["join"] = values["join"] or None
            command(**values)

        run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
        return run

    return decorate
