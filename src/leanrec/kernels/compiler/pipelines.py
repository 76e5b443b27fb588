"""Numba's compiler without the work that is thrown away. It leans on Numba's private interface.

Numba optimises every function and makes machine code of it, and then does so again inside each
caller. Here a function that a kernel calls stops at LLVM code, so that is done once.
"""

from typing import Any

from numba.core import codegen, compiler


class _Library(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Numba's own also sets up its passes for each function that is only declared."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)


class _CalleeLibrary(_Library):
    """It is linked into its callers' libraries, and never loaded itself."""

    @property
    def codegen(self) -> Any:
        return self

    def set_env(self, *_: Any) -> None:
        pass

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 1

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class EntryCompiler(compiler.Compiler):
    """For a function that Python calls."""

    library = _Library

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class CalleeCompiler(EntryCompiler):
    """For a function that a kernel calls."""

    library = _CalleeLibrary
