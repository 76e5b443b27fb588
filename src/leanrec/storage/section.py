"""One section of the model file: a JSON tree whose leaves may be arrays.

A section is a run of blocks, each a uint32 length and its bytes: first the deflated JSON, in which
an array stands as `{"@": [dtype, *shape]}`, then each array in turn. An integer array is shrunk
when that makes it shorter, so an array never takes more than its raw bytes and the length. The
length of a block that it cannot hold is all ones, and a uint64 follows with the true one.
"""

import json
import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from leanrec.host import paging
from leanrec.host.paging import Data
from leanrec.storage import entropy

Tree = dict[str, Any]

_LENGTH = struct.Struct("<I")
_LONG_LENGTH = struct.Struct("<IQ")
_LONG = 2**32 - 1
_DTYPES = ("u1", "i1", "f2", "f4", "f8")
MAX_JSON_BYTES = 16_000_000


def _stored(values: np.ndarray) -> Data:
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    return entropy.shrink(raw) if values.dtype.kind in "ui" else raw


def _length(size: int) -> bytes:
    return _LENGTH.pack(size) if size < _LONG else _LONG_LENGTH.pack(_LONG, size)


def _split(tree: Tree) -> tuple[bytes, list[np.ndarray]]:
    arrays: list[np.ndarray] = []

    def describe(values: np.ndarray) -> Tree:
        arrays.append(values)
        return {"@": [values.dtype.str[1:], *values.shape]}

    text = json.dumps(tree, default=describe, separators=(",", ":"), allow_nan=False)
    return entropy.shrink_json(text.encode()), arrays


def with_lengths(blocks: Iterable[Data]) -> list[Data]:
    """Each block after its length."""
    return [piece for block in blocks for piece in (_length(len(block)), block)]


def pieces(tree: Tree) -> list[Data]:
    """The section's bytes, in pieces that may share the arrays' memory."""
    header, arrays = _split(tree)
    return with_lengths([header, *map(_stored, arrays)])


def encode(tree: Tree) -> bytes:
    """The section's bytes."""
    return b"".join(pieces(tree))


class Unsettled(np.ndarray):
    """An array whose values may yet change, so that `size` counts on no shrinking."""


def blank(dtype: str, *shape: int) -> np.ndarray:
    """A stand-in for an array that does not exist yet. It takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape).view(Unsettled)


def array_size(values: np.ndarray) -> int:
    """The most bytes that one array takes in a section."""
    fixed = isinstance(values, Unsettled) or values.dtype.kind == "f"
    size = values.nbytes if fixed else len(_stored(values))
    return len(_length(size)) + size


def size(tree: Tree) -> int:
    """The most bytes that `encode` gives, whatever the tree's unsettled arrays come to hold."""
    header, arrays = _split(tree)
    return _LENGTH.size + len(header) + sum(map(array_size, arrays))


def blocks_of(data: memoryview) -> Iterator[memoryview]:
    """The blocks that `with_lengths` was given."""
    while len(data):
        (length,) = _LENGTH.unpack_from(data)
        start = _LENGTH.size
        if length == _LONG:
            _, length = _LONG_LENGTH.unpack_from(data)
            start = _LONG_LENGTH.size
        yield data[start : start + length]
        data = data[start + length :]


def decode(data: memoryview) -> Tree:
    """The tree that `encode` was given. Its arrays own their memory."""
    (tree,) = decode_all(data)
    return tree


def decode_all(data: memoryview) -> list[Tree]:
    """The trees of several sections that stand end to end."""
    blocks = blocks_of(data)

    def restore(node: Tree) -> Any:
        if set(node) != {"@"}:
            return node
        dtype, *shape = node["@"]
        if dtype not in _DTYPES or min(shape, default=0) < 0:
            raise ValueError("an array of an unknown kind")
        length = math.prod(shape) * np.dtype(dtype).itemsize
        block = next(blocks, memoryview(b""))
        raw = block if len(block) == length else entropy.expand(block, length)
        source = np.frombuffer(raw, dtype).reshape(shape)
        values = paging.empty(source.shape, dtype)
        for part in paging.blocks(values, source):
            values[part] = source[part]
            if values.dtype.kind == "f" and not np.isfinite(values[part]).all():
                raise ValueError("a weight that is not finite")
        return values

    texts = (entropy.expand(block, MAX_JSON_BYTES) for block in blocks)
    return [json.loads(text, object_hook=restore) for text in texts]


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
