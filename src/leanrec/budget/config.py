"""The options that reproduce a model, as TOML."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from leanrec.options import TrainOptions
from leanrec.storage.atomic import replacing

_TITLE = "# Written by leanrec. Give it to `leanrec train DATA --out MODEL` as --config.\n"
_OF_THE_RUN = {"out", "checkpoint", "quiet", "distributed", "device", "valid", "items"}

_log = logging.getLogger(__name__)


def settings(options: TrainOptions) -> dict[str, Any]:
    """The options that shape the model, as JSON would hold them, without those at their default."""
    return options.model_dump(mode="json", exclude_defaults=True, exclude=_OF_THE_RUN)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_value(k)} = {_value(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def paths(options: TrainOptions) -> dict[str, str]:
    """The options that name other rows by a path."""
    given = {"valid": options.valid, "items": options.items}
    return {k: os.fspath(v) for k, v in given.items() if isinstance(v, str | os.PathLike)}


def as_toml(options: TrainOptions) -> str:
    """The `settings` and the `paths`."""
    return _TITLE + "".join(
        f"{k} = {_value(v)}\n" for k, v in (settings(options) | paths(options)).items()
    )


def save_beside(model: Path, text: str) -> None:
    """Write the config as `MODEL.toml`, unless a file of the user's own has that name."""
    path = model.with_name(model.name + ".toml")
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_TITLE.encode())):
        _log.info("The choices were not saved, because %s is a file of your own.", path)
    elif model.is_file():
        with replacing(path) as stream:
            stream.write(text.encode())
        _log.info("Saved the choices as %s.", path)
