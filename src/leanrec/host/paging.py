"""Arrays that live in temporary files, for a table of which memory holds one copy at most.

A paged array is an ordinary array over a mapped file. It takes memory as it is touched, and gives
that back when it is released. So a pass over it in `blocks` takes one block's worth, and any other
use gives the same result in more memory.
"""

import ctypes
import math
import mmap
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

Data = bytes | memoryview
"""A file's bytes, or a part of them."""

_LEAST_BYTES = 2**22  # of an array that is worth a file
_BLOCK_BYTES = 2**23


class _Mapping(mmap.mmap):
    addresses: range

    def release(self) -> None:
        if sys.platform != "win32":  # which takes mapped pages back unasked
            self.madvise(mmap.MADV_DONTNEED)


_is_on = ContextVar("is_on", default=False)
_mappings = weakref.WeakValueDictionary[int, _Mapping]()


def _all_mappings() -> list[_Mapping]:
    """Another thread may add one meanwhile."""
    return [mapping for ref in _mappings.valuerefs() if (mapping := ref()) is not None]


@contextmanager
def scope() -> Iterator[None]:
    """Around a run that may call `turn_on`, which lasts until the block ends."""
    token = _is_on.set(False)
    try:
        yield
    finally:
        _is_on.reset(token)


def turn_on() -> None:
    """Have this module's functions page the large arrays that they make."""
    _is_on.set(True)


def is_on() -> bool:
    return _is_on.get()


def applies(nbytes: int) -> bool:
    """Whether a new array of this size is to be paged."""
    return is_on() and nbytes >= _LEAST_BYTES


@contextmanager
def writing_temporary() -> Iterator[None]:
    """Around writes to a temporary file: a failure names its remedy."""
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write a temporary cache in {tempfile.gettempdir()}: {error.strerror}. "
            "Make room there, or set TMPDIR to another folder."
        ) from None


def mapped(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """A paged array of zeros, whether or not paging is on. Its file goes when it does."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    zeros = memoryview(bytes(min(size, _BLOCK_BYTES)))
    with writing_temporary(), tempfile.TemporaryFile(prefix="leanrec-") as file:
        # With holes in the file, a full disk would kill the process at some later store.
        for start in range(0, size, len(zeros)):
            file.write(zeros[: size - start])
        file.flush()
        mapping = _Mapping(file.fileno(), size)
    array = np.frombuffer(mapping, dtype).reshape(shape)
    mapping.addresses = range(array.ctypes.data, array.ctypes.data + size)
    _mappings[array.ctypes.data] = mapping
    return array


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """`np.empty`, paged if that `applies`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return mapped(shape, dtype) if applies(size) else np.empty(shape, dtype)


def _mapping_of(array: Any) -> _Mapping | None:
    if not _mappings:
        return None
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()
    return next((mapping for mapping in _all_mappings() if address in mapping.addresses), None)


def is_paged(array: Any) -> bool:
    """Whether an array or a tensor is a paged array, or a view of one."""
    return _mapping_of(array) is not None


def release() -> None:
    """If paging is on, give back the memory of every paged array, and all that has been freed.

    Call it between two stretches of work that each take most of the memory.
    """
    if not is_on():
        return
    for mapping in _all_mappings():
        mapping.release()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def release_one(array: Any) -> None:
    """Give back the memory of one array, if it is paged."""
    if (mapping := _mapping_of(array)) is not None:
        mapping.release()


def blocks(*arrays: Any) -> Iterator[Any]:
    """Indexes that cover arrays or tensors of one length. After each, paged ones are released.

    If none is paged, there is one index, for the whole.
    """
    mappings = [mapping for mapping in map(_mapping_of, arrays) if mapping is not None]
    if not mappings:
        yield ...
        return
    rows = len(arrays[0])
    step = max(_BLOCK_BYTES * rows // max(1, *(array.nbytes for array in arrays)), 1)
    for first in range(0, rows, step):
        yield slice(first, min(first + step, rows))
        for mapping in mappings:
            mapping.release()


def copy_into(target: Any, source: Any) -> None:
    """Fill one array from another, or one tensor from another."""
    for block in blocks(target, source):
        target[block] = source[block]


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, paged if that `applies`."""
    if not applies(sum(part.nbytes for part in parts)):
        return np.concatenate(parts)
    whole = mapped((sum(map(len, parts)), *parts[0].shape[1:]), np.result_type(*parts))
    first = 0
    for part in parts:
        copy_into(whole[first : first + len(part)], part)
        first += len(part)
    return whole


def stored(array: np.ndarray) -> np.ndarray:
    """A paged copy if that `applies`, and otherwise the array itself."""
    return joined([array]) if applies(array.nbytes) and not is_paged(array) else array


def joined_data(parts: Sequence[Data]) -> Data:
    """The parts end to end, paged if that `applies`."""
    if not applies(sum(map(len, parts))):
        return b"".join(parts)
    return joined([np.frombuffer(part, np.uint8) for part in parts]).data


def pieces(data: Data) -> Iterator[Data]:
    """The data in `blocks`."""
    array = np.frombuffer(data, np.uint8)
    return (array[block].data for block in blocks(array))
