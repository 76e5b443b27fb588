"""The machines that a bundle can be for, and compiling and linking for each."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import ziglang

from leanrec.errors import OptionError
from leanrec.export.bundle import dylib
from leanrec.kernels.compiler.lowering import AVX2

_PROCESSORS = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_SYSTEMS = {"linux": "linux", "macos": "macos", "darwin": "macos", "windows": "windows"}
_OTHER_WORDS = {"unknown", "pc", "apple", "gnu", "musl", "msvc"}  # no C library is linked
_TRIPLES = {"linux": "unknown-linux-gnu", "macos": "apple-macosx11.0", "windows": "w64-windows-gnu"}
_LIBRARIES = {"linux": "libmodel.so", "macos": "libmodel.dylib", "windows": "model.dll"}
_MACOS_PAGES = {"x86_64": 2**12, "aarch64": 2**14}  # bytes
_WASM_FEATURES = "+simd128,+bulk-memory,+nontrapping-fptoint,+sign-ext"
_WASM_STACK = 2**16  # bytes
STATIC = "libmodel.a"
LIBRARIES = ("model.wasm", STATIC, "model.lib", *_LIBRARIES.values())
"""Every name that a linked file may have."""


class Target(NamedTuple):
    """`level` is the least processor, as LLVM names it."""

    processor: str
    system: str
    level: str

    @property
    def is_wasm(self) -> bool:
        return self.processor == "wasm32"

    @property
    def pointer_bits(self) -> int:
        return 32 if self.is_wasm else 64

    @property
    def triple(self) -> str:
        return f"{self.processor}-{_TRIPLES.get(self.system, 'unknown-unknown')}"


def target_named(name: str) -> Target:
    """`wasm`, `native`, or a triple in the spelling of Zig, Rust or Clang."""
    if name == "wasm":
        return Target("wasm32", "", "mvp")
    spelled = f"{platform.machine()}-{platform.system()}" if name == "native" else name
    first, *others = spelled.lower().split("-")
    systems = [_SYSTEMS.get(word) for word in others if word not in _OTHER_WORDS]
    if first not in _PROCESSORS or len(systems) != 1 or not systems[0]:
        raise OptionError(
            f"There is no target {spelled!r}. Choose wasm, native, or x86_64 or aarch64 and then "
            "-linux, -macos or -windows."
        )
    processor = _PROCESSORS[first]
    level = "x86-64-v2" if name == "native" and not AVX2 else "x86-64-v3"
    return Target(processor, systems[0], level if processor == "x86_64" else "generic")


def object_code(kernels: bytes, calls: str, target: Target, tight: bool) -> bytes:
    """Optimise the two as one module, in which only the functions `leanrec_*` are seen outside.

    `tight` code gives up some speed for size.
    """
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.level,
        features=_WASM_FEATURES if target.is_wasm else "",
        opt=2,
        reloc="static" if target.is_wasm else "pic",
        codemodel="small",
    )
    context = llvm.create_context()  # the global one is Numba's, which other threads may be using
    module = llvm.parse_bitcode(kernels, context)
    wrappers = llvm.parse_assembly(calls, context)
    for part in (module, wrappers):
        part.triple = target.triple
        part.data_layout = str(machine.target_data)
    module.link_in(wrappers)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and not value.name.startswith(("leanrec_", "llvm.")):
            value.linkage = "internal"
    for function in module.functions:
        if not function.is_declaration:
            function.add_function_attribute("optsize")
            function.add_function_attribute("nounwind")
            if tight:
                function.add_function_attribute("minsize")
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    for _ in range(2 if tight else 1):
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
    for value in (*module.functions, *module.global_variables):
        if value.name.startswith(("_ZN", ".const")):  # Numba's long names stay out of the library
            value.linkage = "private"
    return machine.emit_object(module)


def _commands(target: Target, exports: list[str]) -> list[list[str]]:
    if target.is_wasm:
        exported = [f"--export={name}" for name in (*exports, "__heap_base")]
        stack = ["--stack-first", "-z", f"stack-size={_WASM_STACK}"]
        options = ["--no-entry", "--strip-all", "--compress-relocations", *exported, *stack]
        return [["wasm-ld", *options, "model.o", "-o", "model.wasm"]]
    name = _LIBRARIES[target.system]
    shared = {
        "linux": ["ld.lld", "-shared", "--no-undefined", "-s", "-soname", name, "-o", name],
        "windows": ["lld-link", "-dll", "-noentry", "-nodefaultlib", "-Brepro", f"-out:{name}"],
        "macos": [
            *("build-lib", "-dynamic", "-target", f"{target.processor}-macos.11.0", "-fstrip"),
            *("-fno-compiler-rt", "-fno-ubsan-rt", "-OReleaseSmall", "-headerpad", "0"),
            *("-install_name", f"@rpath/{name}", f"-femit-bin={name}"),
            *("--cache-dir", "cache", "--global-cache-dir", "cache"),
        ],
    }
    archive = {"linux": "gnu", "macos": "darwin", "windows": "coff"}[target.system]
    static = ["ar", f"--format={archive}", "rcsD", STATIC, "model.o"]
    return [[*shared[target.system], "model.o"], static]


def link(code: bytes, target: Target, exports: list[str]) -> dict[str, bytes]:
    """The WebAssembly module, or the shared and the static library."""
    zig = Path(ziglang.__file__).with_name("zig.exe" if sys.platform == "win32" else "zig")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.o").write_bytes(code)
        for command in _commands(target, exports):
            subprocess.run([zig, *command], cwd=folder, check=True)
        files = {one: (folder / one).read_bytes() for one in LIBRARIES if (folder / one).exists()}
    if target.system == "macos":
        name = _LIBRARIES["macos"]
        files[name] = dylib.without_data(files[name], name, _MACOS_PAGES[target.processor])
    return files
