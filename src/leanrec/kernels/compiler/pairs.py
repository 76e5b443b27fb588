"""Integer dot products on vectors, two terms at a time, and comparisons of lanes.

A lane holds two int16, or their int32 sum of products. Processors multiply and add such a pair in
one instruction, which is twice the work of a float's. The sums are exact, whatever their order.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from leanrec.kernels.compiler.lowering import (
    AVX2,
    AVX512,
    FLOATS,
    I16,
    I32,
    INTS,
    LANES,
    address,
    broadcast,
    call,
    vector,
)

_BYTES = ir.VectorType(ir.IntType(8), 2 * LANES)
_SHORTS = ir.VectorType(I16, 2 * LANES)


def _picked(builder: Any, first: Any, second: Any, lanes: range) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def _pair_products(builder: Any, left: Any, right: Any) -> Any:
    if AVX2 and not AVX512:  # LLVM does not find the instruction in a vector of two registers
        halves = []
        for lanes in (range(LANES), range(LANES, 2 * LANES)):
            sides = (_picked(builder, side, side, lanes) for side in (left, right))
            kind = ir.VectorType(I32, LANES // 2)
            halves.append(call(builder, "llvm.x86.avx2.pmadd.wd", kind, *sides))
        return _picked(builder, halves[0], halves[1], range(LANES))
    terms = builder.mul(*(builder.sext(s, ir.VectorType(I32, 2 * LANES)) for s in (left, right)))
    return builder.add(*(_picked(builder, terms, terms, range(at, 2 * LANES, 2)) for at in (0, 1)))


@intrinsic
def load_pairs(_: Any, array: Any, at: Any) -> Any:
    """Two int8 for each lane, widened."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = address(context, builder, signature, args, _BYTES)
        widened = builder.sext(builder.load(place, align=1, typ=_BYTES), _SHORTS)
        return builder.bitcast(widened, FLOATS)

    return vector(array, types.int64), emit


@intrinsic
def add_pairs(_: Any, sums: Any, pairs: Any, word: Any) -> Any:
    """`sums` plus the dot product of each lane's pair with the two int16 in `word`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sides = (builder.bitcast(side, _SHORTS) for side in (args[1], broadcast(builder, args[2])))
        summed = builder.add(builder.bitcast(args[0], INTS), _pair_products(builder, *sides))
        return builder.bitcast(summed, FLOATS)

    return vector(vector, vector, types.int32), emit


@intrinsic
def as_floats(_: Any, sums: Any) -> Any:
    """The sums of `add_pairs`, as floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(builder.bitcast(args[0], INTS), FLOATS)

    return vector(vector), emit


@intrinsic
def above(_: Any, left: Any, right: Any) -> Any:
    """A bit for each lane in which `left` is the greater."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(LANES))
        return builder.zext(lanes, ir.IntType(64))

    return types.uint64(vector, vector), emit
