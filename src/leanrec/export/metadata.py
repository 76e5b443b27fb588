"""What an exported file holds beside its graph."""

import zlib

VERSION = "leanrec_format_version"
SCHEMA = "leanrec_schema"
ITEMS = "leanrec_items"

# One more entry of `metadata_props`, in protobuf's encoding, up to its value of eight characters.
_CHECKSUM = b"\x72\x19\x0a\x0dleanrec_crc32\x12\x08"


def sealed(data: bytes) -> bytes:
    """The file, ending in the CRC of all before it."""
    return data + _CHECKSUM + b"%08x" % zlib.crc32(data)


def intact(data: bytes) -> bool:
    """Whether the file is as `sealed` left it."""
    return data == sealed(data[: -len(_CHECKSUM) - 8])
