"""Explicit vectors for kernels: LANES floats in registers, with `+`, `-`, `*` and `/`.

Addresses count elements from the start of a contiguous array, whatever its shape. `count` is
how many floats are left in the row, so one loop serves every embedding size. LLVM splits the
vector to fit AVX-512, AVX2 or NEON. Wide vectors are for matrix products, and are never partial.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, config, types
from numba.extending import intrinsic, models, overload, register_model

from leanrec.kernels.jit import inline

LANES, WINDOW, BYTES = 16, 64, 16
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_MASKS = "+avx512f" in _FEATURES  # a masked load or store is then as quick as a whole one
WIDE = 64 if _MASKS else 16
"""The lanes of a wide vector. Four of them take half of the registers."""

_I16, _I32, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_I32, LANES)
_WINDOW, _TEXT = (ir.VectorType(ir.IntType(8), size) for size in (WINDOW, BYTES))
_WIDE = ir.VectorType(_FLOAT, WIDE)
_FLAGS = ("contract",)


class _Vector(types.Type):
    pass


_vector, _wide = _Vector("leanrec.vector"), _Vector("leanrec.wide")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _WIDE if numba_type == _wide else _FLOATS)


def _address(
    context: Any, builder: Any, signature: Any, args: Any, pointee: Any, at: int = 0
) -> Any:
    """Argument `at` is an array, and the next a place in it."""
    array = context.make_array(signature.args[at])(context, builder, args[at])
    return builder.bitcast(builder.gep(array.data, [args[at + 1]]), pointee.as_pointer())


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    empty, firsts = (ir.VectorType(kind, lanes)(None) for kind in (value.type, _I32))
    return builder.shuffle_vector(builder.insert_element(empty, value, _I32(0)), empty, firsts)


def _all(value: float) -> Any:
    return _FLOATS([_FLOAT(value)] * LANES)


def _mask(builder: Any, count: Any) -> Any:
    limit = _broadcast(builder, builder.trunc(count, _I32))
    return builder.icmp_signed("<", _INTS(list(range(LANES))), limit)


def _to_bfloat16(builder: Any, value: Any) -> Any:
    """The upper halves, rounded to nearest even as PyTorch rounds them."""
    bits = builder.bitcast(value, _INTS)
    odd = builder.and_(builder.lshr(bits, _INTS(16)), _INTS(1))
    rounded = builder.add(bits, builder.add(odd, _INTS(0x7FFF)))
    return builder.trunc(builder.lshr(rounded, _INTS(16)), ir.VectorType(_I16, LANES))


def _layout(array: Any) -> tuple[Any, str, int]:
    """The LLVM vector type, its name and its alignment. An int16 array holds bfloat16."""
    if array.dtype == types.int16:
        return ir.VectorType(_I16, LANES), f"v{LANES}i16", 2
    return _FLOATS, f"v{LANES}f32", 4


@intrinsic
def load(_: Any, array: Any, at: Any, count: Any) -> Any:
    """The floats from `at`; lanes past `count` are zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, name, align = _layout(array)
        address = _address(context, builder, signature, args, kind)
        slot = cgutils.alloca_once(builder, kind)
        whole = builder.icmp_signed(">=", args[2], args[2].type(LANES))
        with builder.if_else(cgutils.false_bit if _MASKS else whole) as branches:
            with branches[0]:
                builder.store(builder.load(address, align=align, typ=kind), slot)
            with branches[1]:
                masked = (address, _I32(align), _mask(builder, args[2]), kind(None))
                builder.store(_call(builder, f"llvm.masked.load.{name}.p0", kind, *masked), slot)
        value = builder.load(slot)
        if kind is _FLOATS:
            return value
        return builder.bitcast(builder.shl(builder.zext(value, _INTS), _INTS(16)), _FLOATS)

    return _vector(array, types.int64, types.int64), emit


@intrinsic
def store(_: Any, array: Any, at: Any, count: Any, value: Any) -> Any:
    """Write the first `count` lanes at `at`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind, name, align = _layout(array)
        lanes = args[3] if kind is _FLOATS else _to_bfloat16(builder, args[3])

        def write(sizes: tuple[int, ...]) -> None:
            if not sizes:
                address = _address(context, builder, signature, args, kind)
                masked = (lanes, address, _I32(align), _mask(builder, args[2]))
                _call(builder, f"llvm.masked.store.{name}.p0", ir.VoidType(), *masked)
                return
            size = sizes[0]
            test = builder.icmp_signed(">=" if size == LANES else "==", args[2], args[2].type(size))
            with builder.if_else(test) as branches:
                with branches[0]:
                    first = ir.VectorType(_I32, size)(list(range(size)))
                    part = builder.shuffle_vector(lanes, lanes, first)
                    address = _address(context, builder, signature, args, part.type)
                    builder.store(part, address, align=align)
                with branches[1]:
                    write(sizes[1:])

        write((LANES, 8, 4, 1))

    return types.void(array, types.int64, types.int64, value), emit


@intrinsic
def add_pair(_: Any, source: Any, at: Any, target: Any, to: Any) -> Any:
    """Add two floats to two others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.VectorType(_FLOAT, 2)
        places = [_address(context, builder, signature, args, kind, side) for side in (0, 2)]
        summed = builder.fadd(*(builder.load(place, align=4, typ=kind) for place in places))
        builder.store(summed, places[1], align=4)

    return types.void(source, types.int64, target, types.int64), emit


@intrinsic
def load_wide(_: Any, array: Any, at: Any) -> Any:
    """WIDE floats from `at`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, _WIDE), align=4, typ=_WIDE)

    return _wide(array, types.int64), emit


@intrinsic
def store_wide(_: Any, array: Any, at: Any, value: Any) -> Any:
    """Write WIDE floats at `at`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, _WIDE), align=4)

    return types.void(array, types.int64, _wide), emit


@intrinsic
def splat_wide(_: Any, value: Any) -> Any:
    """`value` in WIDE lanes."""
    return _wide(types.float32), lambda context, builder, _, args: _broadcast(
        builder, args[0], WIDE
    )


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start fetching the cache line that holds element `at`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args, ir.IntType(8))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))

    return types.void(array, types.int64), emit


@intrinsic
def cell_ends(_: Any, text: Any, at: Any, separator: Any) -> Any:
    """A bit for each of the WINDOW bytes from `at`, set for a separator or a line's end."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args, _WINDOW)
        window = builder.load(address, align=1, typ=_WINDOW)
        marks = _broadcast(builder, args[2], WINDOW), _WINDOW(10), _WINDOW(13)
        found = reduce(builder.or_, (builder.icmp_unsigned("==", window, mark) for mark in marks))
        return builder.bitcast(found, ir.IntType(WINDOW))

    return types.uint64(text, types.int64, types.uint8), emit


@intrinsic
def copy_bytes(_: Any, source: Any, at: Any, target: Any, to: Any) -> Any:
    """Copy BYTES of them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        window = builder.load(
            _address(context, builder, signature, args, _TEXT), align=1, typ=_TEXT
        )
        builder.store(window, _address(context, builder, signature, args, _TEXT, 2), align=1)

    return types.void(source, types.int64, target, types.int64), emit


@intrinsic
def ones(_: Any, word: Any) -> Any:
    """How many bits of a uint64 are set."""
    return types.uint64(types.uint64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """`value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(builder, args[0])

    return _vector(types.float32), emit


@intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, size = args[0], LANES
        while size := size // 2:
            picks = (ir.VectorType(_I32, size)(list(range(at, at + size))) for at in (0, size))
            lanes = builder.fadd(*(builder.shuffle_vector(lanes, lanes, pick) for pick in picks))
        return builder.extract_element(lanes, _I32(0))

    return types.float32(_vector), emit


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    """The square root of each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, args[0])

    return _vector(_vector), emit


def _held(builder: Any, value: Any, low: Any, high: Any) -> Any:
    for test, limit in (("<", low), (">", high)):
        value = builder.select(builder.fcmp_ordered(test, value, limit), limit, value)
    return value


@intrinsic
def clamp(_: Any, value: Any, low: Any, high: Any) -> Any:
    """Each lane held between those of `low` and `high`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _held(builder, *args)

    return value(value, value, value), emit


@intrinsic
def exp(_: Any, value: Any) -> Any:
    """e to each lane, which is first held to [-60, 20]. The relative error is below 4e-6."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def apply(name: str, *values: Any) -> Any:
            return _call(builder, f"llvm.{name}.v{LANES}f32", _FLOATS, *values)

        held = _held(builder, args[0], _all(-60), _all(20))
        whole = apply("rint", builder.fmul(held, _all(math.log2(math.e))))
        rest, series = apply("fmuladd", whole, _all(-math.log(2)), held), _all(1 / 720)
        for power in range(5, -1, -1):
            series = apply("fmuladd", series, rest, _all(1 / math.factorial(power)))
        exponent = builder.shl(builder.add(builder.fptosi(whole, _INTS), _INTS(127)), _INTS(23))
        return builder.fmul(series, builder.bitcast(exponent, _FLOATS))

    return _vector(_vector), emit


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=_FLAGS)

        return left(left, right), emit

    @overload(symbol, jit_options={"forceinline": True})
    def choose(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        # Numba wants the same parameters here as in the lambda, annotations included.
        vectors = isinstance(left, _Vector) and left == right
        return (lambda left, right: apply(left, right)) if vectors else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@inline
def add(array: Any, at: int, count: int, value: Any) -> None:
    """Add the first `count` lanes to the floats from `at`."""
    store(array, at, count, load(array, at, count) + value)
