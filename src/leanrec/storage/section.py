"""One section of the model file: a JSON tree whose leaves may be arrays.

A section is a run of blocks, each a uint32 length and its bytes: first the deflated JSON, in which
an array stands as `{"@": [dtype, *shape]}`, then each array in turn. An integer array is deflated
when that makes it shorter, so an array never takes more than its raw bytes and the length.
"""

import json
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

Tree = dict[str, Any]

_LENGTH = struct.Struct("<I")
_DTYPES = ("u1", "i1", "f2", "f4", "f8")
_RAW_DEFLATE = -15
MAX_JSON_BYTES = 16_000_000


def _deflate(data: bytes, strategy: int) -> bytes:
    squeezer = zlib.compressobj(9, wbits=_RAW_DEFLATE, strategy=strategy)
    return squeezer.compress(data) + squeezer.flush()


def _inflate(data: memoryview, most: int) -> bytes:
    return zlib.decompressobj(_RAW_DEFLATE).decompress(data, max(most, 1))


def _stored(values: np.ndarray) -> bytes:
    raw = values.tobytes()
    return min(raw, _deflate(raw, zlib.Z_RLE), key=len) if values.dtype.kind in "ui" else raw


def _split(tree: Tree) -> tuple[bytes, list[np.ndarray]]:
    arrays: list[np.ndarray] = []

    def describe(values: np.ndarray) -> Tree:
        arrays.append(values)
        return {"@": [values.dtype.str[1:], *values.shape]}

    text = json.dumps(tree, default=describe, separators=(",", ":"), allow_nan=False)
    return _deflate(text.encode(), zlib.Z_DEFAULT_STRATEGY), arrays


def encode(tree: Tree) -> bytes:
    """The section's bytes."""
    header, arrays = _split(tree)
    return b"".join(_LENGTH.pack(len(block)) + block for block in [header, *map(_stored, arrays)])


class Unsettled(np.ndarray):
    """An array whose values may yet change, so that `size` counts on no deflation."""


def blank(dtype: str, *shape: int) -> np.ndarray:
    """A stand-in for an array that does not exist yet. It takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape).view(Unsettled)


def array_size(values: np.ndarray) -> int:
    """The most bytes that one array takes in a section."""
    fixed = isinstance(values, Unsettled) or values.dtype.kind == "f"
    return _LENGTH.size + (values.nbytes if fixed else len(_stored(values)))


def size(tree: Tree) -> int:
    """The most bytes that `encode` gives, whatever the tree's unsettled arrays come to hold."""
    header, arrays = _split(tree)
    return _LENGTH.size + len(header) + sum(map(array_size, arrays))


def _blocks(data: memoryview) -> Iterator[memoryview]:
    while len(data):
        (length,) = _LENGTH.unpack_from(data)
        yield data[_LENGTH.size : _LENGTH.size + length]
        data = data[_LENGTH.size + length :]


def decode(data: memoryview) -> Tree:
    """The tree that `encode` was given. Its arrays own their memory."""
    (tree,) = decode_all(data)
    return tree


def decode_all(data: memoryview) -> list[Tree]:
    """The trees of several sections that stand end to end."""
    blocks = _blocks(data)

    def restore(node: Tree) -> Any:
        if set(node) != {"@"}:
            return node
        dtype, *shape = node["@"]
        if dtype not in _DTYPES or min(shape, default=0) < 0:
            raise ValueError("an array of an unknown kind")
        length = math.prod(shape) * np.dtype(dtype).itemsize
        block = next(blocks, memoryview(b""))
        raw = block if len(block) == length else _inflate(block, length)
        values = np.frombuffer(raw, dtype).reshape(shape).copy()
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise ValueError("a weight that is not finite")
        return values

    return [json.loads(_inflate(block, MAX_JSON_BYTES), object_hook=restore) for block in blocks]


def expect(values: Any, dtype: str, *shape: int) -> np.ndarray:
    """`values`, if it is an array of this type and shape. A size of -1 matches any."""
    if (
        not isinstance(values, np.ndarray)
        or values.dtype != dtype
        or values.ndim != len(shape)
        or any(wanted not in (-1, got) for wanted, got in zip(shape, values.shape, strict=True))
    ):
        raise ValueError("an array of the wrong type or shape")
    return values


def array_bytes(tree: Tree) -> int:
    """The bytes that the tree's arrays take in a section."""
    return sum(map(array_size, _split(tree)[1]))
