"""The model file: named sections in a safetensors container, with a version and a checksum."""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from leanrec.errors import ModelFileError
from leanrec.host import paging
from leanrec.host.paging import Data
from leanrec.storage import section

VERSION = 3
_VERSION_KEY = "leanrec_format_version"
_TENSOR = "model"
_CHECKSUM_BYTES = 8
_MAX_HEADER_BYTES = 4096
_MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError),
    *(struct.error, zlib.error),
)


def _digest(parts: Iterable[Data]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        for piece in paging.pieces(part):
            digest.update(piece)
    return digest.digest()[:_CHECKSUM_BYTES]


def _checksum(sections: Mapping[str, Data]) -> bytes:
    return _digest(
        part
        for name, data in sorted(sections.items())
        for part in (name.encode() + struct.pack("<Q", len(data)), data)
    )


def _entry(start: int, size: int) -> dict[str, Any]:
    return {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]}


def _header_for(size: int) -> bytes:
    header = {"__metadata__": {_VERSION_KEY: str(VERSION)}, _TENSOR: _entry(0, size)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def pieces(sections: Mapping[str, Data]) -> list[Data]:
    """The file's bytes, in pieces. The safetensors library would copy every section twice."""
    body = section.with_lengths([" ".join(sections).encode(), *sections.values()])
    body.append(_digest(body))
    return [_header_for(sum(map(len, body))), *body]


def wrap(sections: Mapping[str, Data]) -> bytes:
    """The file's bytes."""
    return b"".join(pieces(sections))


def overhead(names: tuple[str, ...]) -> int:
    """The most bytes that `wrap` adds to sections of these names, in a file under 1 GB."""
    empty = pieces(dict.fromkeys(names, b""))
    return len(_header_for(10**9 - 1)) + sum(map(len, empty[1:]))


def _header(data: Data) -> tuple[dict[str, Any], memoryview]:
    """A file's header, and all that follows it."""
    end = 8 + min(struct.unpack_from("<Q", data)[0], _MAX_HEADER_BYTES)
    return json.loads(bytes(data[8:end])), memoryview(data)[end:]


def version_of(data: Data) -> int:
    """The format version that a file's header gives."""
    return int(_header(data)[0]["__metadata__"][_VERSION_KEY])


def _tensors(data: Data) -> dict[str, memoryview]:
    """Views of a file's tensors. There are none unless they fill it exactly."""
    header, body = _header(data)
    del header["__metadata__"]
    tensors = {}
    start = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (size,) = entry["shape"]
        if entry != _entry(start, size):
            return {}
        tensors[name] = body[start : start + size]
        start += size
    return tensors if start == len(body) else {}


def _sections(tensors: dict[str, memoryview], version: int) -> dict[str, memoryview]:
    """There are none unless the checksum matches."""
    if version < 3:  # each section was a tensor
        return tensors if tensors.pop("checksum") == _checksum(tensors) else {}
    body = tensors[_TENSOR][:-_CHECKSUM_BYTES]
    if len(tensors) > 1 or tensors[_TENSOR][-_CHECKSUM_BYTES:] != _digest([body]):
        return {}
    names, *sections = section.blocks_of(body)
    return dict(zip(bytes(names).decode().split(), sections, strict=True))


def unwrap(data: Data, name: str) -> dict[str, memoryview]:
    """The sections of the file called `name`, once its version and checksum have passed."""
    damaged = f"{name} is damaged, or is not a leanrec model"
    try:
        version = version_of(data)
    except (struct.error, ValueError, LookupError, TypeError, RecursionError):
        raise ModelFileError(f"{damaged}: it has no leanrec header.") from None
    if version > VERSION:
        raise ModelFileError(
            f"{name} is from a newer leanrec: its format version is {version}, and this release "
            f"reads up to {VERSION}. Upgrade leanrec."
        )
    try:
        sections = _sections(_tensors(data), version)
    except _MALFORMED:
        sections = {}
    if version < 1 or not sections:
        raise ModelFileError(f"{damaged}: its checksum does not match. Copy or train it again.")
    return sections


def seal(data: bytes) -> bytes:
    """One section alone, between a byte for the version and a checksum."""
    return bytes([VERSION]) + data + _checksum({"": data})


def unseal(data: bytes, name: str) -> memoryview:
    """The section that `seal` was given."""
    body = memoryview(data)[1:-_CHECKSUM_BYTES]
    if data[-_CHECKSUM_BYTES:] != _checksum({"": body}):
        raise ModelFileError(f"{name} is damaged: its checksum does not match.")
    if data[0] > VERSION:
        raise ModelFileError(f"{name} is from a newer leanrec. Upgrade leanrec.")
    return body


@contextmanager
def checked(name: str) -> Iterator[None]:
    """Around the reading of sections whose checksum has passed: any fault is the file's."""
    try:
        yield
    except ModelFileError:
        raise
    except _MALFORMED as error:
        cause = str(error).partition("\n")[0]
        raise ModelFileError(f"{name} is damaged: its parts do not agree ({cause}).") from None
