"""The matrix product that kernels share, in float32 or bfloat16, with its sums in registers.

Its operands are made of 32-bit words. A word is one float32, or two bfloat16 that are neighbours
along the axis that is summed over. Places and steps count words.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.lowering import (
    AVX512,
    BFLOAT,
    FLOAT,
    FLOATS,
    I16,
    INTS,
    LANES,
    address,
    broadcast,
    call,
    to_bfloat16,
    vector,
)
from leanrec.kernels.compiler.numba_internals import cgutils

_ROWS, _VECTORS = (8, 2) if AVX512 else (6, 1)  # of a tile, which must fit in the registers
_I64 = ir.IntType(64)
_PLACE = types.int64


def _multiply_add(builder: Any, paired: bool, left: Any, right: Any, summed: Any) -> Any:
    if not paired:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, summed)
    pairs = (builder.bitcast(side, ir.VectorType(BFLOAT, 2 * LANES)) for side in (left, right))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, summed, *pairs)


def _tile(vectors: int) -> Any:
    """`multiply` for up to _ROWS rows and this many vectors of columns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def first(side: int, *offsets: Any) -> Any:
            array = builder.extract_value(args[side], 0)
            at = builder.extract_value(args[side], 1)
            data = context.make_array(signature.args[side][0])(context, builder, array).data
            return at_word(builder.bitcast(data, FLOAT.as_pointer()), at, *offsets)

        def at_word(place: Any, *offsets: Any) -> Any:
            for offset in offsets:
                place = builder.gep(place, [offset])
            return place

        def stepped(side: int, part: int, times: Any) -> Any:
            return builder.mul(builder.extract_value(args[side], part), times)

        rows, inner, adds = args[3:]
        paired = signature.args[0][0].dtype == types.int16
        parts = range(0, vectors * LANES, LANES)
        # The last row stands in for those past the end, and is written again with the same sums.
        last = builder.sub(rows, _I64(1))
        held = [call(builder, "llvm.smin.i64", _I64, _I64(row), last) for row in range(_ROWS)]
        lefts = [first(0, stepped(0, 2, row)) for row in held]
        outs = [[first(2, stepped(2, 2, row), _I64(part)) for part in parts] for row in held]
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in parts] for _ in held]
        cells = [cell for pair in zip(outs, sums, strict=True) for cell in zip(*pair, strict=True)]
        with cgutils.for_range(builder, inner) as loop:
            line = first(1, stepped(1, 2, loop.index))
            across = stepped(0, 3, loop.index)
            lines = [builder.load(at_word(line, _I64(part)), align=4, typ=FLOATS) for part in parts]
            for left, own in zip(lefts, sums, strict=True):
                factor = broadcast(builder, builder.load(at_word(left, across), typ=FLOAT))
                for right, slot in zip(lines, own, strict=True):
                    summed = _multiply_add(builder, paired, right, factor, builder.load(slot))
                    builder.store(summed, slot)
        with builder.if_then(adds):
            for out, slot in cells:
                before = builder.load(out, align=4, typ=FLOATS)
                builder.store(builder.fadd(builder.load(slot), before), slot)
        for out, slot in cells:
            builder.store(builder.load(slot), builder.bitcast(out, FLOATS.as_pointer()), align=4)

    @intrinsic
    def tile(_: Any, left: Any, right: Any, out: Any, rows: Any, inner: Any, adds: Any) -> Any:
        sides = [types.Tuple([side[0], *[_PLACE] * (len(side) - 1)]) for side in (left, right, out)]
        return types.void(*sides, _PLACE, _PLACE, types.boolean), emit

    return tile


_narrow = _tile(1)
_broad = _tile(_VECTORS)


@serial
def multiply(left: Any, right: Any, out: Any, shape: tuple[int, int, int], adds: bool) -> None:
    """`out = left @ right`, or `+=` if it `adds`, for `[rows, inner]` and `[inner, columns]`.

    Each is a flat array, where it starts there, and the step between its rows. `left` also has the
    step between its columns. `out` is float32, and the columns are rounded up to whole vectors.
    """
    rows, inner, columns = shape
    factors, start, down, across = left
    others, others_start, others_down = right
    target, target_start, target_down = out
    for column in range(0, columns, _VECTORS * LANES):
        lines = others, others_start + column, others_down
        for row in range(0, rows, _ROWS):
            some = factors, start + row * down, down, across
            sums = target, target_start + row * target_down + column, target_down
            if columns - column > LANES:
                _broad(some, lines, sums, rows - row, inner, adds)
            else:
                _narrow(some, lines, sums, rows - row, inner, adds)


@intrinsic
def store_two(_: Any, array: Any, at: Any, apart: Any, first: Any, second: Any) -> Any:
    """Write two vectors: as float32 `apart` from each other, or as bfloat16 that share words."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if array.dtype == types.int16:
            turns = [lane + side for lane in range(LANES) for side in (0, LANES)]
            order = ir.VectorType(INTS.element, 2 * LANES)(turns)
            words = builder.shuffle_vector(*(to_bfloat16(builder, one) for one in args[3:]), order)
            place = address(context, builder, signature, args, ir.VectorType(I16, 2 * LANES))
            builder.store(words, place, align=2)
            return
        for value, where in zip(args[3:], (args[1], builder.add(*args[1:3])), strict=True):
            place = address(context, builder, signature, (args[0], where), FLOATS)
            builder.store(value, place, align=4)

    return types.void(array, _PLACE, _PLACE, vector, vector), emit


@intrinsic
def load_two(_: Any, array: Any, at: Any, apart: Any) -> Any:
    """What `store_two` wrote."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def words(where: Any) -> Any:
            place = address(context, builder, signature, (args[0], where), INTS)
            return builder.load(place, align=2, typ=INTS)

        if array.dtype == types.int16:
            both = words(args[1])
            two = builder.shl(both, INTS(16)), builder.and_(both, INTS(-(2**16)))
        else:
            two = words(args[1]), words(builder.add(*args[1:3]))
        floats = [builder.bitcast(one, FLOATS) for one in two]
        return context.make_tuple(builder, signature.return_type, floats)

    return types.UniTuple(vector, 2)(array, _PLACE, _PLACE), emit


@inline
def per_word(array: np.ndarray) -> int:
    """How many of the array's numbers make a word."""
    return 4 // array.itemsize
