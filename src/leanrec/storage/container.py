"""The model file: named sections in a safetensors container, with a version and a checksum."""

import hashlib
import json
import struct
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from leanrec.errors import ModelFileError

VERSION = 1
_VERSION_KEY = "leanrec_format_version"
_CHECKSUM = "checksum"
_CHECKSUM_BYTES = 8
_MAX_HEADER_BYTES = 4096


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


def unwrap(data: bytes, name: str) -> dict[str, memoryview]:
    """The sections of the file called `name`, once its version and checksum have passed."""
    damaged = f"{name} is damaged, or is not a leanrec model"
    try:
        length = min(struct.unpack_from("<Q", data)[0], _MAX_HEADER_BYTES)
        version = int(json.loads(data[8 : 8 + length])["__metadata__"][_VERSION_KEY])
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
