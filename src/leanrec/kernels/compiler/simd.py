"""Explicit vectors for kernels: LANES floats in registers, with `+`, `-`, `*` and `/`.

Addresses count elements from the start of a contiguous array, whatever its shape. `count` is
how many floats are left in the row, so one loop serves every embedding size. LLVM splits the
vector to fit AVX-512, AVX2 or NEON. Wide vectors are for matrix products, and are never partial.

A partial load or store still waits for every cache line under its whole vector, so a prefetch must
cover those. In a bundle every array has a vector's room after it, so a partial vector is a whole
one that is blended: WebAssembly and NEON have no masks.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from leanrec.kernels.compiler.jit import inline
from leanrec.kernels.compiler.lowering import (
    AVX512,
    FLOAT,
    FLOATS,
    HALVES,
    I32,
    INTS,
    PORTABLE,
    WIDES,
    Vector,
    address,
    broadcast,
    call,
    to_bfloat16,
    vector,
    wide,
)
from leanrec.kernels.compiler.lowering import LANES as LANES
from leanrec.kernels.compiler.lowering import WIDE as WIDE
from leanrec.kernels.compiler.numba_internals import cgutils

WINDOW, BYTES = 64, 16
_WINDOW, _TEXT = (ir.VectorType(ir.IntType(8), size) for size in (WINDOW, BYTES))
_FLAGS = ("contract",)


def _all(value: float) -> Any:
    return FLOATS([FLOAT(value)] * LANES)


def _mask(builder: Any, count: Any) -> Any:
    limit = broadcast(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", INTS(list(range(LANES))), limit)


def _blended(builder: Any, count: Any, first: Any, rest: Any) -> Any:
    return builder.select(_mask(builder, count), first, rest)


def _layout(array: Any) -> tuple[Any, str, int]:
    """The LLVM vector type, its name and its alignment. An int16 array holds bfloat16."""
    if array.dtype == types.boolean:
        return ir.VectorType(ir.IntType(8), LANES), f"v{LANES}i8", 1
    if array.dtype == types.int16:
        return HALVES, f"v{LANES}i16", 2
    return FLOATS, f"v{LANES}f32", 4


@intrinsic
def load(_: Any, array: Any, at: Any, count: Any) -> Any:
    """The floats or booleans from `at`; lanes past `count` are zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, name, align = _layout(array)
        place = address(context, builder, signature, args, kind)
        if PORTABLE and kind is FLOATS:
            return _blended(builder, args[2], builder.load(place, align=4, typ=kind), kind(None))
        slot = cgutils.alloca_once(builder, kind)
        # With AVX-512 a masked load is as quick as a whole one.
        whole = builder.icmp_signed(">=", args[2], args[2].type(LANES))
        with builder.if_else(cgutils.false_bit if AVX512 else whole) as (then, otherwise):
            with then:
                builder.store(builder.load(place, align=align, typ=kind), slot)
            with otherwise:
                masked = (place, I32(align), _mask(builder, args[2]), kind(None))
                builder.store(call(builder, f"llvm.masked.load.{name}.p0", kind, *masked), slot)
        value = builder.load(slot)
        if kind is FLOATS:
            return value
        if kind is not HALVES:
            return builder.uitofp(value, FLOATS)
        return builder.bitcast(builder.shl(builder.zext(value, INTS), INTS(16)), FLOATS)

    return vector(array, types.int64, types.int64), emit


@intrinsic
def store(_: Any, array: Any, at: Any, count: Any, value: Any) -> Any:
    """Write the first `count` lanes at `at`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind, name, align = _layout(array)
        lanes = args[3] if kind is FLOATS else to_bfloat16(builder, args[3])

        def write(sizes: tuple[int, ...]) -> None:
            if not sizes:
                place = address(context, builder, signature, args, kind)
                masked = (lanes, place, I32(align), _mask(builder, args[2]))
                call(builder, f"llvm.masked.store.{name}.p0", ir.VoidType(), *masked)
                return
            size = sizes[0]
            test = builder.icmp_signed(">=" if size == LANES else "==", args[2], args[2].type(size))
            with builder.if_else(test) as (then, otherwise):
                with then:
                    first = ir.VectorType(I32, size)(list(range(size)))
                    part = builder.shuffle_vector(lanes, lanes, first)
                    place = address(context, builder, signature, args, part.type)
                    builder.store(part, place, align=align)
                with otherwise:
                    write(sizes[1:])

        if PORTABLE:
            place = address(context, builder, signature, args, kind)
            before = builder.load(place, align=align, typ=kind)
            builder.store(_blended(builder, args[2], lanes, before), place, align=align)
        else:
            write((LANES, 8, 4, 1))

    return types.void(array, types.int64, types.int64, value), emit


@intrinsic
def load_wide(_: Any, array: Any, at: Any) -> Any:
    """WIDE floats from `at`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(address(context, builder, signature, args, WIDES), align=4, typ=WIDES)

    return wide(array, types.int64), emit


@intrinsic
def store_wide(_: Any, array: Any, at: Any, value: Any) -> Any:
    """Write WIDE floats at `at`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], address(context, builder, signature, args, WIDES), align=4)

    return types.void(array, types.int64, wide), emit


@intrinsic
def splat_wide(_: Any, value: Any) -> Any:
    """`value` in WIDE lanes."""
    return wide(types.float32), lambda context, builder, _, args: broadcast(builder, args[0], WIDE)


def _prefetch(writes: int) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = address(context, builder, signature, args, ir.IntType(8))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(writes), I32(3), I32(1))

    return intrinsic(lambda _, array, at: (types.void(array, types.int64), emit))


prefetch, claim = _prefetch(0), _prefetch(1)
"""Start fetching the cache line that holds element `at`: to read it, or to write it."""


@intrinsic
def cell_ends(_: Any, text: Any, at: Any, separator: Any) -> Any:
    """A bit for each of the WINDOW bytes from `at`, set for a separator or a line's end."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = address(context, builder, signature, args, _WINDOW)
        window = builder.load(place, align=1, typ=_WINDOW)
        marks = broadcast(builder, args[2], WINDOW), _WINDOW(10), _WINDOW(13)
        found = reduce(builder.or_, (builder.icmp_unsigned("==", window, mark) for mark in marks))
        return builder.bitcast(found, ir.IntType(WINDOW))

    return types.uint64(text, types.int64, types.uint8), emit


@intrinsic
def copy_bytes(_: Any, source: Any, at: Any, target: Any, to: Any) -> Any:
    """Copy BYTES of them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        window = builder.load(address(context, builder, signature, args, _TEXT), align=1, typ=_TEXT)
        builder.store(window, address(context, builder, signature, args, _TEXT, 2), align=1)

    return types.void(source, types.int64, target, types.int64), emit


@intrinsic
def ones(_: Any, word: Any) -> Any:
    """How many bits of a uint64 are set."""
    return types.uint64(types.uint64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """`value` in every lane."""
    return vector(types.float32), lambda context, builder, _, args: broadcast(builder, args[0])


@intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = args[0]
        size = LANES
        while size := size // 2:
            picks = (ir.VectorType(I32, size)(list(range(at, at + size))) for at in (0, size))
            lanes = builder.fadd(*(builder.shuffle_vector(lanes, lanes, pick) for pick in picks))
        return builder.extract_element(lanes, I32(0))

    return types.float32(vector), emit


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    """The square root of each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, args[0])

    return vector(vector), emit


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, spelled out so that a bundle can round it as the host does."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *args)

    return vector(vector, vector, vector), emit


def _held(builder: Any, value: Any, low: Any, high: Any) -> Any:
    for test, limit in (("<", low), (">", high)):
        value = builder.select(builder.fcmp_ordered(test, value, limit), limit, value)
    return value


@intrinsic
def clamp(_: Any, value: Any, low: Any, high: Any) -> Any:
    """Each lane held between those of `low` and `high`."""
    return value(value, value, value), lambda context, builder, _, args: _held(builder, *args)


@intrinsic
def where_positive(_: Any, test: Any, value: Any) -> Any:
    """`value` in the lanes where `test` is above zero, and zero in the others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], _all(0)), args[1], _all(0))

    return vector(vector, vector), emit


@intrinsic
def exp(_: Any, value: Any) -> Any:
    """e to each lane, which is first held to [-60, 20]. The relative error is below 4e-6."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def apply(name: str, *values: Any) -> Any:
            return call(builder, f"llvm.{name}.v{LANES}f32", FLOATS, *values)

        held = _held(builder, args[0], _all(-60), _all(20))
        whole = apply("rint", builder.fmul(held, _all(math.log2(math.e))))
        rest = apply("fmuladd", whole, _all(-math.log(2)), held)
        series = _all(1 / 720)
        for power in range(5, -1, -1):
            series = apply("fmuladd", series, rest, _all(1 / math.factorial(power)))
        exponent = builder.shl(builder.add(builder.fptosi(whole, INTS), INTS(127)), INTS(23))
        return builder.fmul(series, builder.bitcast(exponent, FLOATS))

    return vector(vector), emit


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=_FLAGS)

        return left(left, right), emit

    @overload(symbol, jit_options={"forceinline": True})
    def choose(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        # Numba wants the same parameters here as in the lambda, annotations included.
        vectors = isinstance(left, Vector) and left == right
        return (lambda left, right: apply(left, right)) if vectors else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@inline
def add(array: Any, at: int, count: int, value: Any) -> None:
    """Add the first `count` lanes to the floats from `at`."""
    store(array, at, count, load(array, at, count) + value)


@inline
def in_vectors(width: int) -> int:
    """How many floats of a row to take as vectors. A lone linear weight is not worth one."""
    return width - (width % LANES == 1)
