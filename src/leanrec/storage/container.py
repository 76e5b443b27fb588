"""The model file: named sections in a safetensors container, with a version and a checksum."""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from leanrec.errors import ModelFileError

VERSION = 2
_VERSION_KEY = "leanrec_format_version"
_CHECKSUM = "checksum"
_CHECKSUM_BYTES = 8
_MAX_HEADER_BYTES = 4096
_MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError),
    *(struct.error, zlib.error),
)


def _checksum(sections: Mapping[str, bytes | memoryview]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(sections):
        digest.update(name.encode() + struct.pack("<Q", len(sections[name])))
        digest.update(sections[name])
    return digest.digest()[:_CHECKSUM_BYTES]


def wrap(sections: Mapping[str, bytes]) -> bytes:
    """The file's bytes."""
    parts = {**sections, _CHECKSUM: _checksum(sections)}
    tensors = {name: np.frombuffer(data, np.uint8) for name, data in parts.items()}
    # One metadata entry only: safetensors writes several in an order that varies between runs.
    return safetensors.numpy.save(tensors, metadata={_VERSION_KEY: str(VERSION)})


def overhead(names: tuple[str, ...]) -> int:
    """The most bytes that `wrap` adds to sections of these names, in a file under 1 GB."""
    digits = 3 * 8 * (len(names) + 1)  # a length and two offsets each, of up to nine digits
    return len(wrap(dict.fromkeys(names, b""))) + digits


def version_of(data: bytes) -> int:
    """The format version that a file's header gives."""
    length = min(struct.unpack_from("<Q", data)[0], _MAX_HEADER_BYTES)
    return int(json.loads(data[8 : 8 + length])["__metadata__"][_VERSION_KEY])


def unwrap(data: bytes, name: str) -> dict[str, memoryview]:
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
        sections = {key: memoryview(part["data"]) for key, part in safetensors.deserialize(data)}
    except SafetensorError:
        sections = {}
    if version < 1 or sections.pop(_CHECKSUM, None) != _checksum(sections):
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
