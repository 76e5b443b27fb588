"""A bundle's read-only image, and the steps by which `kernels.bundle.unpacking` opens it.

An array that does not deflate is used where it lies. Any other is unpacked into the model's memory,
in which it has just the form that `predict` keeps in its own.
"""

import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from leanrec.kernels.bundle import unpacking
from leanrec.kernels.compiler.scratch import LINE
from leanrec.kernels.ids.bits import as_words
from leanrec.kernels.ids.find import IndexTables
from leanrec.storage.keyindex import KeyIndex

_STEP_BYTES = 10  # about what a step takes once it is deflated
_LARGE = 2**18  # bytes, in which it takes too long to look for repeats that are no runs
_PLACES = unpacking.STEP["places"].shape[0]


@dataclass(frozen=True)
class Placed:
    """An array of an opened bundle. Its `place` is as `unpacking.STEP` has them."""

    place: int
    shape: tuple[int, ...]
    dtype: np.dtype


class _Plane(NamedTuple):
    """Every `stride`-th byte of an array, from its `first`, deflated."""

    first: int
    stride: int
    data: bytes


def _deflated(data: bytes) -> bytes:
    is_noise = len(data) > _LARGE and len(zlib.compress(data[:_LARGE], 1)) > 0.7 * _LARGE
    found = []
    for strategy in (zlib.Z_RLE, zlib.Z_DEFAULT_STRATEGY)[: 2 - is_noise]:
        squeezer = zlib.compressobj(wbits=-15, strategy=strategy)
        found.append(squeezer.compress(data) + squeezer.flush())
    return min(found, key=len)


def _cost(planes: list[_Plane]) -> int:
    return sum(len(plane.data) + _STEP_BYTES for plane in planes)


def _planes(values: np.ndarray) -> list[_Plane]:
    """The array as one stream, or as one for each byte of its elements. Zeros need none."""
    forms = []
    for stride in {1, values.itemsize}:
        planes = values.view(np.uint8).reshape(-1, stride).T
        own = [(at, plane) for at, plane in enumerate(planes) if plane.any()]
        forms.append([_Plane(at, stride, _deflated(plane.tobytes())) for at, plane in own])
    return min(forms, key=_cost)


class _Form(NamedTuple):
    """The planes of the values, of their differences, or of their places in a `table`."""

    planes: list[_Plane]
    adds_up: bool = False
    table: np.ndarray = np.empty(0, np.float32)

    @property
    def cost(self) -> int:
        further = self.adds_up or self.table.size > 0
        return _cost(self.planes) + self.table.nbytes + _STEP_BYTES * further


def _smallest(values: np.ndarray) -> _Form:
    forms = [_Form(_planes(values))]
    if values.dtype == np.int64:
        forms.append(_Form(_planes(np.diff(values, prepend=0)), adds_up=True))
    if values.dtype == np.float32:
        table, choices = np.unique(values.view(np.int32), return_inverse=True)
        if len(table) <= 2**16:
            forms.append(_Form(_planes(choices.astype(np.uint16)), table=table))
    return min(forms, key=lambda form: form.cost)


class Image:
    """Takes arrays, and says where each will be."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._steps: list[tuple[int, int, list[int]]] = []
        self.memory = LINE
        """The bytes of the model's memory. The first say whether it has been opened."""

    def blank(self, shape: tuple[int, ...], dtype: Any) -> Placed:
        """Zeros, which the kernels may write to while the model is opened."""
        placed = Placed(self.memory, shape, np.dtype(dtype))
        self.memory += -(-math.prod(shape) * placed.dtype.itemsize // LINE) * LINE
        return placed

    def as_it_is(self, values: np.ndarray) -> Placed:
        """An array that is read where it lies."""
        self._data += bytes(-len(self._data) % 8)
        placed = Placed(~len(self._data), values.shape, values.dtype)
        self._data += values.tobytes()
        return placed

    def _step(self, kind: int, count: int, *places: int) -> None:
        self._steps.append((kind, count, [*places, *[0] * (_PLACES - len(places))]))

    def _unpack(self, place: int, count: int, form: _Form) -> None:
        """Add the steps that put `count` values at a `place`."""
        inflated = self.blank((count,), np.uint16).place if form.table.size else place
        for first, stride, data in form.planes:
            self._step(unpacking.INFLATE, stride, inflated + first, ~len(self._data))
            self._data += data
        if form.table.size:
            self._step(unpacking.PICK, count, place, inflated, self.as_it_is(form.table).place)
        if form.adds_up:
            self._step(unpacking.ADD_UP, count, place)

    def store(self, values: np.ndarray, writable: bool = False, cuts: Any = ()) -> Placed:
        """An array, in whichever form is the smallest. Its parts between `cuts` each choose one."""
        parts = np.split(np.ascontiguousarray(values).reshape(-1), np.array(cuts, int))
        forms = list(map(_smallest, parts))
        if not writable and values.nbytes < sum(form.cost for form in forms):
            return self.as_it_is(values)
        placed = self.blank(values.shape, values.dtype)
        place = placed.place
        for part, form in zip(parts, forms, strict=True):
            self._unpack(place, len(part), form)
            place += part.nbytes
        return placed

    def product(self, whole: np.ndarray, scales: np.ndarray) -> Placed:
        """Weights, as `storage.weights.weight_factors` gives them."""
        if np.array_equal(whole * scales, scales):
            return self.store(scales)
        placed = self.store(scales, writable=True)
        self._step(
            unpacking.MULTIPLY, whole.size, placed.place, self.store(whole.astype("i1")).place
        )
        return placed

    def keys(self, index: KeyIndex | None) -> IndexTables:
        """An index's tables, which are stored in the smaller form that a file has."""
        tables = (index or KeyIndex.build([np.empty(0, np.int64)], [False])).tables
        state = index.state() if index else {"n": []}
        if not any(state["n"]):
            return self.tree(tables)
        parts = (
            self.blank(tables.directory.shape, tables.directory.dtype),
            self.blank(tables.words.shape, tables.words.dtype),
            self.store(tables.sets),
            self.store(np.column_stack([state["n"], state["w"]]).astype(np.int64)),
            self.store(as_words(state["low"])),
            self.store(as_words(state["high"])),
        )
        self._step(unpacking.SPREAD_KEYS, len(tables.sets), *(part.place for part in parts))
        placed: dict[str, Any] = dict(zip(("directory", "words", "sets"), parts, strict=False))
        return self.tree(tables._replace(**placed))

    def tree(self, value: Any) -> Any:
        """Nested tuples, with every array stored."""
        return mapped(
            value, lambda leaf: self.store(leaf) if isinstance(leaf, np.ndarray) else leaf
        )

    def finish(self) -> tuple[bytes, unpacking.Packed]:
        """The image, and the argument of the kernel that opens it."""
        steps = np.array(self._steps, unpacking.STEP)
        data = bytes(self._data) + _deflated(steps.tobytes()) + bytes(LINE)
        arrays: tuple[Any, ...] = (
            self.blank((unpacking.WORK,), np.int64),
            self.blank(steps.shape, steps.dtype),
        )
        self.blank((LINE,), np.uint8)
        wholes: tuple[Any, ...] = (
            Placed(~0, (len(data) // 8,), np.dtype(np.uint64)),
            Placed(0, (self.memory,), np.dtype(np.uint8)),
        )
        return data, unpacking.Packed._make([*wholes, *arrays, len(self._data)])


def mapped(value: Any, change: Any) -> Any:
    """Nested tuples, named or not, with `change` applied to all else that is in them."""
    if not isinstance(value, tuple):
        return change(value)
    return getattr(value, "_make", tuple)([mapped(part, change) for part in value])
