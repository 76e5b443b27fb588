"""Numba's private interface. Check this file and `pipelines` first against a new release."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, callconv, cgutils, codegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.imputils import impl_ret_borrowed as borrowed
from numba.core.runtime.context import NRTContext
from numba.core.sigutils import normalize_signature

__all__ = ["borrowed", "cgutils"]

NO_REFERENCE_COUNTS = {"_nrt": False}
NO_C_WRAPPER = {"no_cfunc_wrapper": True}
NO_PYTHON_WRAPPER = {"no_cpython_wrapper": True}
CODE_ONLY = {"forceinline": False, "_nrt": True}

if hasattr(os, "register_at_fork"):  # a child could never take a lock that another thread held
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def cpu_features() -> str:
    """The features that kernels are compiled for, such as `+avx2,-avx512f`."""
    chosen = numba.config.CPU_FEATURES
    return codegen.get_host_cpu_features() if chosen is None else chosen


def compile_for(dispatcher: Any, signature: Any) -> Any:
    """The result of compiling a function for one signature."""
    return dispatcher.get_compile_result(signature)


def first_class(compiled: Any) -> Any:
    """A compile result as an object whose `address` C can call while the object lives."""
    return numba.types.CompileResultWAP(compiled)


def without_owner(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """An array's LLVM value, changed so that it counts no references."""
    array = context.make_array(kind)(context, builder, value)
    array.meminfo = array.meminfo.type(None)
    return array._getvalue()


def allocate(context: Any, builder: Any, size: Any, alignment: int) -> tuple[Any, Any]:
    """Emit an allocation. Gives its owner, which counts the references, and its address."""
    owner = context.nrt.meminfo_alloc_aligned(builder, size, alignment)
    return owner, context.nrt.meminfo_data(builder, owner)


def new_array(context: Any, builder: Any, kind: Any, data: Any, shape: Any, owner: Any) -> Any:
    """The LLVM value of a contiguous array at `data`."""
    array = context.make_array(kind)(context, builder)
    itemsize = context.get_abi_sizeof(context.get_data_type(kind.dtype))
    strides = [cgutils.intp_t(itemsize)]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.bitcast(data, array.data.type)
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=owner
    )
    return array._getvalue()


def ignore_constants(dispatcher: Any) -> None:
    """Numba would compile a function again for each constant that it is given.

    `dispatcher` is one function's, or the class of them all.
    """
    template = dispatcher.get_call_template

    def plain_template(*given: Any) -> Any:
        *owner, arguments, keywords = given
        return template(*owner, tuple(map(numba.types.unliteral, arguments)), keywords)

    dispatcher.get_call_template = plain_template


def stop_at_llvm() -> None:
    """From now on, count no references, describe no exceptions and make no machine code."""
    callconv.CPUCallConv.set_static_user_exc = lambda *_, **__: None
    NRTContext.incref = NRTContext.decref = lambda *_: None
    library = codegen.JITCodeLibrary
    for step in ("_optimize_functions", "_optimize_final_module", "_finalize_specific"):
        setattr(library, step, lambda *_: None)
    library.get_pointer_to_function = lambda *_: 1
    codegen.JITCPUCodegen.set_env = lambda *_: None
    ignore_constants(Dispatcher)


def llvm_of(dispatcher: Any, arguments: Any) -> tuple[Any, str]:
    """The LLVM module of a function and all that it calls, and the function's name there.

    That function takes a place for its result, one for an exception, and then the arguments as
    `flattened` has them. It returns 0 unless it has raised.
    """
    dispatcher.compile(tuple(arguments))
    compiled = dispatcher.overloads[tuple(arguments)]
    with global_compiler_lock:
        compiled.library._ensure_finalized()
    return compiled.library._final_module, compiled.fndesc.llvm_func_name


def flattened(address: str, shape: tuple[int, ...], itemsize: int) -> list[str]:
    """The LLVM arguments that stand for a contiguous array. A tuple's are those of its parts."""
    strides = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    sizes = [f"i64 {size}" for size in (math.prod(shape), itemsize, *shape, *strides)]
    return ["ptr null", "ptr null", *sizes[:2], f"ptr {address}", *sizes[2:]]


def call_and_catch(context: Any, builder: Any, compiled: Any, arguments: list[Any]) -> Any:
    """Emit a call of a compile result. Gives an LLVM flag that says whether it raised."""
    called = compiled.fndesc, compiled.signature, arguments
    status, _ = context.call_internal_no_propagate(builder, *called)
    return status.is_error


def cache_folders(function: Callable[..., Any]) -> list[Path]:
    """Where Numba would cache a function: `NUMBA_CACHE_DIR`, `__pycache__`, the user's cache."""
    kinds = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
    if numba.config.CACHE_DIR:
        kinds.insert(0, caching.UserProvidedCacheLocator)
    return [Path(kind(function, function.__code__.co_filename).get_cache_path()) for kind in kinds]


class _FolderCache(caching.FunctionCache):
    """Numba's cache of one function, in a given folder that need not be writable."""

    def __init__(self, function: Callable[..., Any], folder: Path) -> None:
        class Locator(caching.InTreeCacheLocator):
            def get_cache_path(self) -> str:
                return str(folder)

            @classmethod
            def from_function(cls, function: Callable[..., Any], source: str) -> "Locator":
                return cls(function, source)

        class Implementation(caching.CompileResultCacheImpl):
            _locator_classes = (Locator,)

        self._impl_class = Implementation
        super().__init__(function)


class _Caches(caching.NullCache):
    """Reads from whichever folder has the code, and writes to the first that takes it."""

    def __init__(
        self,
        function: Callable[..., Any],
        folders: Callable[[], Sequence[Path]],
        on_write: Callable[[Path], None],
    ) -> None:
        self._function = function
        self._folders = folders
        self._on_write = on_write

    @cached_property
    def _caches(self) -> list[_FolderCache]:
        with suppress(OSError):  # the function has no source file
            return [_FolderCache(self._function, folder) for folder in self._folders()]
        return []

    def load_overload(self, signature: Any, context: Any) -> Any:
        for cache in self._caches:
            with suppress(OSError):
                compiled = cache.load_overload(signature, context)
                # Two processes that save at once can give two signatures the same file.
                if compiled and compiled.signature.args == normalize_signature(signature)[0]:
                    return compiled
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        for cache in self._caches:
            with suppress(OSError):
                cache.save_overload(signature, compiled)
                self._on_write(Path(cache.cache_path))
                return


def cache_in(
    dispatcher: Any, folders: Callable[[], Sequence[Path]], on_write: Callable[[Path], None]
) -> None:
    """Cache a function in `folders`, which is called when the function is first needed."""
    dispatcher._cache = _Caches(dispatcher.py_func, folders, on_write)
