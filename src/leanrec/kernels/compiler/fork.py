"""Running a compiled function on Numba's threads, through the one parallel loop in the package.

Numba compiles a `prange` loop, and all that it calls, four times over. So kernels have none, and
hand this loop a pointer to their work. That halves the time that a first run spends compiling.
"""

import ctypes
from typing import Any

from llvmlite import binding, ir
from numba import prange, types
from numba.extending import intrinsic

from leanrec.kernels.compiler.numba_internals import (
    call_and_catch,
    cgutils,
    compile_for,
    without_owner,
)

_WORD = ir.IntType(64)
_WORK = ir.FunctionType(ir.VoidType(), [_WORD] * 2)  # a task, and the address of the job
_LOOP = ir.FunctionType(ir.VoidType(), [_WORD] * 3)

pool = ctypes.c_int64()
"""The address of `loop` once it is compiled. While it is 0, tasks run one after another."""
binding.add_symbol("leanrec_pool", ctypes.addressof(pool))


@intrinsic
def _run(_: Any, work: Any, task: Any, job: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _WORK.as_pointer()), args[1:])

    return types.void(*[types.int64] * 3), emit


def loop(tasks: int, work: int, job: int) -> None:
    """To be compiled as a parallel function."""
    for task in prange(tasks):
        _run(work, task, job)


def _borrowed(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """`value` with arrays that count no references, over which the threads would contend."""
    if isinstance(kind, types.Array):
        return without_owner(context, builder, kind, value)
    if isinstance(kind, types.BaseTuple):
        for at, part in enumerate(kind):
            own = _borrowed(context, builder, part, builder.extract_value(value, at))
            value = builder.insert_value(value, own, at)
    return value


def _work(context: Any, module: Any, compiled: Any, layout: Any) -> Any:
    """A C function that runs one task of a job: a failure flag, `tasks`, and the arguments."""
    work = ir.Function(module, _WORK, module.get_unique_name("work"))
    work.linkage = "internal"
    work.attributes.add("noinline")  # or the kernel's code would stand twice
    builder = ir.IRBuilder(work.append_basic_block())
    job = builder.inttoptr(work.args[1], layout.as_pointer())
    _, *values = cgutils.unpack_tuple(builder, builder.load(job))
    failed = call_and_catch(context, builder, compiled, [work.args[0], *values])
    with cgutils.if_unlikely(builder, failed):
        builder.store(_WORD(1), cgutils.gep_inbounds(builder, job, 0, 0))
    builder.ret_void()
    return work


@intrinsic
def fork(_: Any, kernel: Any, tasks: Any, arguments: Any) -> Any:
    """Call `kernel(task, tasks, *arguments)` for each task, on a thread each, and wait for all."""
    kinds = types.int64, types.int64, *map(types.unliteral, arguments)
    compiled = compile_for(kernel.dispatcher, types.void(*kinds))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        context.add_linking_libs([compiled.library])
        given = cgutils.unpack_tuple(builder, _borrowed(context, builder, arguments, args[2]))
        layout = cgutils.make_anonymous_struct(builder, [_WORD(0), args[1], *given])
        job = cgutils.alloca_once(builder, layout.type)
        work = _work(context, builder.module, compiled, layout.type)
        builder.store(layout, job)
        work_at, job_at = (builder.ptrtoint(place, _WORD) for place in (work, job))
        shared = builder.module.globals.get("leanrec_pool")
        address = builder.load(shared or ir.GlobalVariable(builder.module, _WORD, "leanrec_pool"))
        many = builder.icmp_signed(">", args[1], _WORD(1))
        parallel = builder.and_(many, cgutils.is_true(builder, address))
        with builder.if_else(parallel) as (on_threads, in_turn):
            with on_threads:
                spread = builder.inttoptr(address, _LOOP.as_pointer())
                builder.call(spread, [args[1], work_at, job_at])
            with in_turn, cgutils.for_range(builder, args[1]) as task:
                builder.call(work, [task.index, job_at])
        failed = builder.load(cgutils.gep_inbounds(builder, job, 0, 0))
        with cgutils.if_unlikely(builder, cgutils.is_true(builder, failed)):
            message = "a kernel's thread failed, most likely for lack of memory"
            context.call_conv.return_user_exc(builder, RuntimeError, (message,))

    return types.void(kernel, types.int64, arguments), emit
