"""What an output may replace. A slip of the hand after `--out` must not cost a log or a model."""

import os
import re
from typing import NamedTuple

from leanrec.errors import OptionError
from leanrec.stores import Location, as_path

_HEAD_BYTES = 4200  # a model's header is shorter


class Kind(NamedTuple):
    """A kind of file, which is known by its first bytes or else by the ending of its name."""

    description: str
    start: bytes
    endings: tuple[str, ...] = ()

    def begins(self, data: bytes) -> bool:
        return re.match(self.start, data[:_HEAD_BYTES], re.DOTALL) is not None


MODEL = Kind("a leanrec model", rb'.{8}\{.*"leanrec_format_version"')
EXPORT = Kind("an ONNX export", rb"..\x12\x07leanrec", (".onnx",))  # its version and producer
PAGE = Kind("an HTML page", rb"(?i)\s*<!doctype html", (".html", ".htm"))
COMPARISON = Kind("the JSON of a comparison", rb'\{\s*"label":.*"measured_on":')


def _head(path: Location) -> bytes:
    """Nothing, for a pipe, a device or a file that does not exist."""
    if not path.is_file():
        return b""
    with path.open("rb", _HEAD_BYTES) as stream:
        return stream.read(_HEAD_BYTES)


def check_no_model(given: str | os.PathLike[str]) -> None:
    """Refuse to write something else over a model or an export."""
    path = as_path(given)
    head = _head(path)
    for kind in (MODEL, EXPORT):
        if kind.begins(head):
            raise OptionError(f"{path} is {kind.description}. Write to another file, or delete it.")


def check_replaces(given: str | os.PathLike[str], kind: Kind) -> None:
    """Refuse to write a file of this kind over a file of another."""
    path = as_path(given)
    head = _head(path)
    if not head or kind.begins(head):
        return
    check_no_model(path)
    if path.suffix.lower() not in kind.endings:
        raise OptionError(
            f"{path} exists and is not {kind.description}. Write to another file, or delete it."
        )
