"""The options that reproduce a model, as TOML."""

import json
import logging
import os
import tomllib
from contextlib import suppress
from typing import Any

from leanrec.options import UPDATE_OPTIONS, TrainOptions
from leanrec.storage.atomic import replacing
from leanrec.stores import Location, shown

_TITLE = "# Written by leanrec. Give it to `leanrec train DATA --out MODEL` as --config.\n"
_OF_THE_RUN = {"out", "checkpoint", "quiet", "distributed", "device", "valid", "items", "join"}
_OF_THE_UPDATE = {*UPDATE_OPTIONS, "l2", "crossed", "drop", "fold", "optimism", "teachers"}

_log = logging.getLogger(__name__)


def settings(options: TrainOptions) -> dict[str, Any]:
    """The options that shape the model, as JSON would hold them, without those at their default."""
    return options.model_dump(mode="json", exclude_defaults=True, exclude=_OF_THE_RUN)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_value(k)} = {_value(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def paths(options: TrainOptions) -> dict[str, Any]:
    """The options that name other rows by a path, without any credentials."""
    given = {"valid": options.valid, "items": options.items}
    found = {k: shown(v) for k, v in given.items() if isinstance(v, str | os.PathLike)}
    joined = [shown(one) for one in options.join if isinstance(one, str | os.PathLike)]
    return found | {"join": joined} if joined else found


def _toml(values: dict[str, Any]) -> str:
    return _TITLE + "".join(f"{name} = {_value(value)}\n" for name, value in values.items())


def as_toml(options: TrainOptions) -> str:
    """The `settings` and the `paths`."""
    return _toml(settings(options) | paths(options))


def _beside(model: Location) -> Location:
    return model.with_name(model.name + ".toml")


def _is_ours(path: Location) -> bool:
    return path.is_file() and path.read_bytes().startswith(_TITLE.encode())


def _parse(text: bytes) -> dict[str, Any]:
    with suppress(ValueError):  # an edit has broken it
        return tomllib.loads(text.decode())
    return {}


def _write(path: Location, text: str) -> None:
    """A file that already says the same keeps its comments."""
    if not path.exists() or _parse(path.read_bytes()) != _parse(text.encode()):
        with replacing(path) as stream:
            stream.write(text.encode())
    _log.info("Saved the choices as %s.", path)


def save_beside(model: Location, text: str) -> None:
    """Write the config as `MODEL.toml`, unless a file of the user's own has that name."""
    path = _beside(model)
    if path.exists() and not _is_ours(path):
        _log.info("The choices were not saved, because %s is a file of your own.", path)
    elif model.is_file():
        _write(path, text)


def refresh_beside(model: Location, text: str | None) -> None:
    """Make any `MODEL.toml` that leanrec wrote describe a new model. With no config, remove it."""
    if not _is_ours(path := _beside(model)):
        return
    if text is None:
        path.unlink()
    else:
        _write(path, text)


def after_update(model: Location, text: str) -> str:
    """The config of an updated model, for training anew.

    An update's own options suit a few new rows. So if `MODEL.toml` is of the same recipe, it keeps
    its choices and takes only the budget.
    """
    path = _beside(model)
    old = _parse(path.read_bytes()) if _is_ours(path) else {}
    new = _parse(text.encode())
    if any(old.get(name) != new.get(name) for name in {*old, *new} - _OF_THE_UPDATE):
        return text
    return _toml(old | {name: new[name] for name in new.keys() & {"budget"}})
