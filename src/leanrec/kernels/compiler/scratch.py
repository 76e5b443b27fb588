"""Arrays for kernels that may not allocate, as those of a bundle may not.

`scratch` is two int64: the address of the caller's free memory, and that of its end. Setting the
first back frees all that was taken since. With None in its place, a kernel allocates as usual.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from leanrec.kernels.compiler.numba_internals import allocate, borrowed, cgutils, new_array

LINE = 64
"""Each array starts a cache line. A vector may be loaded from its last element."""
_WORD = ir.IntType(64)


def _array_type(shape: Any, dtype: Any) -> Any:
    return types.Array(dtype.dtype, len(shape) if isinstance(shape, types.BaseTuple) else 1, "C")


def _lengths(context: Any, builder: Any, kind: Any, shape: Any) -> list[Any]:
    if not isinstance(kind, types.BaseTuple):
        return [context.cast(builder, shape, kind, types.int64)]
    parts = zip(cgutils.unpack_tuple(builder, shape), kind, strict=True)
    return [context.cast(builder, part, own, types.int64) for part, own in parts]


@intrinsic
def array_at(_: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """The caller's memory as an array."""
    kind = _array_type(shape, dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lengths = _lengths(context, builder, shape, args[1])
        data = builder.inttoptr(args[0], cgutils.voidptr_t)
        return new_array(context, builder, kind, data, lengths, None)

    return kind(types.int64, shape, dtype), emit


@intrinsic
def on_stack(_: Any) -> Any:
    """LINE empty bytes, which last until the calling function returns."""
    kind = types.Array(types.uint8, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = cgutils.alloca_once(builder, ir.ArrayType(ir.IntType(8), LINE))
        return new_array(context, builder, kind, data, [_WORD(LINE)], None)

    return kind(), emit


@intrinsic
def flat(_: Any, array: Any) -> Any:
    """`ravel` of a contiguous array. Numba's own calls into its C library."""
    kind = array.copy(ndim=1)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = context.make_array(array)(context, builder, args[0])
        view = new_array(context, builder, kind, whole.data, [whole.nitems], whole.meminfo)
        return borrowed(context, builder, kind, view)

    return (kind(array), emit) if array.layout == "C" else None


@intrinsic
def take(_: Any, scratch: Any, shape: Any, dtype: Any) -> Any:
    """An empty array. Raises MemoryError if the scratch memory has no room for it."""
    kind = _array_type(shape, dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lengths = _lengths(context, builder, shape, args[1])
        itemsize = context.get_abi_sizeof(context.get_data_type(kind.dtype))
        size = reduce(builder.mul, lengths, _WORD(itemsize))
        if scratch == types.none:
            owner, data = allocate(context, builder, size, LINE)
            return new_array(context, builder, kind, data, lengths, owner)
        bounds = context.make_array(scratch)(context, builder, args[0]).data
        start = builder.and_(builder.add(builder.load(bounds), _WORD(LINE - 1)), _WORD(-LINE))
        end = builder.add(start, size)
        limit = builder.sub(builder.load(builder.gep(bounds, [_WORD(1)])), _WORD(LINE))
        with cgutils.if_unlikely(builder, builder.icmp_signed(">", end, limit)):
            context.call_conv.return_user_exc(builder, MemoryError)
        builder.store(end, bounds)
        data = builder.inttoptr(start, cgutils.voidptr_t)
        return new_array(context, builder, kind, data, lengths, None)

    return kind(scratch, shape, dtype), emit
