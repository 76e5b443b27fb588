"""What an exported file holds beside its graph, and how it takes times."""

import zlib

import numpy as np

from leanrec.kernels.ids.hashing import MISSING

VERSION = "leanrec_format_version"
SCHEMA = "leanrec_schema"
ITEMS = "leanrec_items"
OUTPUTS = "leanrec_outputs"

# One more entry of `metadata_props`, in protobuf's encoding, up to its value of eight characters.
_CHECKSUM = b"\x72\x19\x0a\x0dleanrec_crc32\x12\x08"


def sealed(data: bytes) -> bytes:
    """The file, ending in the CRC of all before it."""
    return data + _CHECKSUM + b"%08x" % zlib.crc32(data)


def intact(data: bytes) -> bool:
    """Whether the file is as `sealed` left it."""
    return data == sealed(data[: -len(_CHECKSUM) - 8])


def whole_seconds(seconds: np.ndarray) -> np.ndarray:
    """A time column as a graph takes it."""
    return np.where(np.isnan(seconds), MISSING, np.nan_to_num(np.floor(seconds)).astype(np.int64))
