"""What the vector intrinsics share: the processor's features, and pieces of LLVM code.

An intrinsic is a function that Numba does not compile from Python: it writes LLVM instructions
through a `builder`. That is how a kernel gets a type that Numba lacks, such as a vector register.
"""

import os
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from leanrec.kernels.compiler.numba_internals import cgutils, cpu_features

FOR_BUNDLES = "LEANREC_KERNELS_FOR_BUNDLES"
PORTABLE = FOR_BUNDLES in os.environ
"""Whether this process only writes kernels out as LLVM code, for any processor, and runs none."""

_FEATURES = "" if PORTABLE else cpu_features()
AVX512, BFLOAT16, AMX = (f"+{name}" in _FEATURES for name in ("avx512f", "avx512bf16", "amx-bf16"))
AVX2 = "+avx2" in _FEATURES
LANES = 16
PORTABLE_WIDE = 16
WIDE = 64 if AVX512 else PORTABLE_WIDE
"""The lanes of a wide vector. Four of them take half of the registers."""

I16 = ir.IntType(16)
I32 = ir.IntType(32)
FLOAT = ir.FloatType()
FLOATS, INTS, HALVES = (ir.VectorType(kind, LANES) for kind in (FLOAT, I32, I16))
WIDES = ir.VectorType(FLOAT, WIDE)


class _Bfloat(ir.Type):
    """llvmlite has no name for this type."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _Bfloat()


class Vector(types.Type):
    """Floats in registers."""


vector, wide = Vector("leanrec.vector"), Vector("leanrec.wide")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, WIDES if numba_type == wide else FLOATS)


def address(
    context: Any, builder: Any, signature: Any, args: Any, pointee: Any, at: int = 0
) -> Any:
    """Argument `at` is an array, and the next a place in it."""
    array = context.make_array(signature.args[at])(context, builder, args[at])
    return builder.bitcast(builder.gep(array.data, [args[at + 1]]), pointee.as_pointer())


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call one of LLVM's own functions."""
    kind = ir.FunctionType(result, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    """`value` in every lane."""
    empty, firsts = (ir.VectorType(kind, lanes)(None) for kind in (value.type, I32))
    return builder.shuffle_vector(builder.insert_element(empty, value, I32(0)), empty, firsts)


def to_bfloat16(builder: Any, value: Any) -> Any:
    """The upper halves, rounded to nearest even as PyTorch rounds them."""
    if BFLOAT16:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(BFLOAT, LANES)), HALVES)
    bits = builder.bitcast(value, INTS)
    odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    rounded = builder.add(bits, builder.add(odd, INTS(0x7FFF)))
    return builder.trunc(builder.lshr(rounded, INTS(16)), HALVES)
