"""The C functions of a bundle, as LLVM code that hands the kernels their model as constants.

Pointers and sizes are all integers as wide as a pointer, which every target passes alike. Nothing
of a user's enters this code but the bytes of the image.
"""

import hashlib
import struct
from pathlib import Path
from typing import Any, NamedTuple

from leanrec.export.bundle.image import Placed
from leanrec.export.bundle.kernels import MATHS
from leanrec.export.bundle.targets import Target
from leanrec.kernels.bundle.retriever import Retriever
from leanrec.kernels.bundle.rows import BAD_ARGUMENT, TOO_LITTLE_MEMORY, Names
from leanrec.kernels.bundle.scoring import Scorer
from leanrec.kernels.bundle.unpacking import Packed
from leanrec.kernels.compiler.lowering import LANES
from leanrec.kernels.compiler.numba_internals import flattened
from leanrec.kernels.compiler.scratch import LINE

_FLOATS = f"<{LANES} x float>"
_DOUBLES = f"<{LANES} x double>"


class Contents(NamedTuple):
    """All that a bundle's library holds."""

    image: bytes
    packed: Packed
    model: Scorer | Retriever
    names: dict[str, Names]
    """For each function that gives a name."""

    @property
    def model_size(self) -> int:
        """The bytes of the caller's memory, at whatever address."""
        return self.packed.memory.shape[0] + LINE


def _leaves(value: Any) -> list[Any]:
    return (
        [leaf for part in value for leaf in _leaves(part)] if isinstance(value, tuple) else [value]
    )


def _bound(name: str, kernel: str, first: Any, others: int) -> str:
    """`bound.NAME(memory, ...)`: a kernel with its first argument filled in. A raise is a code."""
    lines = []
    arguments = ["ptr %result", "ptr %raised"]
    for at, leaf in enumerate(_leaves(first)):
        if isinstance(leaf, Placed):
            base, offset = ("@image", ~leaf.place) if leaf.place < 0 else ("%memory", leaf.place)
            lines.append(f"%array{at} = getelementptr i8, ptr {base}, i64 {offset}")
            arguments += flattened(f"%array{at}", leaf.shape, leaf.dtype.itemsize)
        elif isinstance(leaf, float):
            arguments.append(f"double 0x{struct.pack('>d', leaf).hex()}")
        else:
            arguments.append(f"i64 {leaf}")
    given = [f"i64 %given{at}" for at in range(others)]
    arguments += given
    addresses = "\n".join(lines)
    return f"""
        declare i32 @kernel.{kernel}({", ".join(one.split()[0] for one in arguments)})
        define i64 @bound.{name}({", ".join(["ptr %memory", *given])}) {{
            %result = alloca i64
            %raised = alloca ptr
            {addresses}
            %status = call i32 @kernel.{kernel}({", ".join(arguments)})
            %returned = icmp eq i32 %status, 0
            %value = load i64, ptr %result
            %code = select i1 %returned, i64 %value, i64 {TOO_LITTLE_MEMORY}
            ret i64 %code
        }}"""


class _Exports:
    """Writes the functions of `model.h` for one target."""

    def __init__(self, contents: Contents, target: Target) -> None:
        self._contents = contents
        self._word = f"i{target.pointer_bits}"
        self._define = "define dllexport" if target.system == "windows" else "define"
        self._seal = int.from_bytes(hashlib.sha256(contents.image).digest()[:7]) | 1
        """What an opened model's memory starts with."""

    def _memory(self) -> str:
        return f"""
            %raised = add {self._word} %model, {LINE - 1}
            %aligned = and {self._word} %raised, {-LINE}
            %memory = inttoptr {self._word} %aligned to ptr
            %is_null = icmp eq {self._word} %model, 0"""

    def opening(self) -> str:
        """`leanrec_model_size` and `leanrec_open`"""
        word = self._word
        size = self._contents.model_size
        return f"""
            {self._define} {word} @leanrec_model_size() {{
                ret {word} {size}
            }}
            {self._define} i32 @leanrec_open({word} %model, {word} %size) {{
                {self._memory()}
                %is_small = icmp ult {word} %size, {size}
                %is_refused = or i1 %is_null, %is_small
                br i1 %is_refused, label %refuse, label %open
            refuse:
                %fault = select i1 %is_null, i32 {BAD_ARGUMENT}, i32 {TOO_LITTLE_MEMORY}
                ret i32 %fault
            open:
                call i64 @bound.unpack(ptr %memory)
                %code = call i64 @bound.prepare(ptr %memory)
                %is_open = icmp eq i64 %code, 0
                %seal = select i1 %is_open, i64 {self._seal}, i64 0
                store i64 %seal, ptr %memory
                %result = trunc i64 %code to i32
                ret i32 %result
            }}"""

    def call(self, name: str, bound: str, count: int, *first: int, text: bool = False) -> str:
        """A function of an opened model and `count` more arguments, which gives a code or text."""
        word = self._word
        result = word if text else "i32"
        parameters = "".join(f", {word} %given{at}" for at in range(count))
        widen = "bitcast" if word == "i64" else "zext"
        widened = "\n".join(f"%wide{at} = {widen} {word} %given{at} to i64" for at in range(count))
        values = *first, *(f"%wide{at}" for at in range(count))
        arguments = "".join(f", i64 {value}" for value in values)
        return f"""
            {self._define} {result} @leanrec_{name}({word} %model{parameters}) {{
                {self._memory()}
                br i1 %is_null, label %refuse, label %check
            check:
                %seal = load i64, ptr %memory
                %is_open = icmp eq i64 %seal, {self._seal}
                br i1 %is_open, label %run, label %refuse
            refuse:
                ret {result} {0 if text else BAD_ARGUMENT}
            run:
                {widened}
                %code = call i64 @bound.{bound}(ptr %memory{arguments})
                %result = {"bitcast" if result == "i64" else "trunc"} i64 %code to {result}
                ret {result} %result
            }}"""


def _maths(name: str) -> str:
    return f"""
        declare i32 @kernel.{name}(ptr, ptr, double)
        define double @own.{name}(double %value) {{
            %result = alloca double
            %raised = alloca ptr
            call i32 @kernel.{name}(ptr %result, ptr %raised, double %value)
            %found = load double, ptr %result
            ret double %found
        }}"""


def _multiply_add(in_doubles: bool) -> str:
    """In doubles, it rounds once as a fused one does, on a target that has none."""
    body = f"%sum = call {_FLOATS} @llvm.fmuladd({_FLOATS} %a, {_FLOATS} %b, {_FLOATS} %c)"
    if in_doubles:
        body = "\n".join(f"%wide.{name} = fpext {_FLOATS} %{name} to {_DOUBLES}" for name in "abc")
        body += f"""
            %product = fmul {_DOUBLES} %wide.a, %wide.b
            %exact = fadd {_DOUBLES} %product, %wide.c
            %sum = fptrunc {_DOUBLES} %exact to {_FLOATS}"""
    return f"""
        define {_FLOATS} @own.fmuladd({_FLOATS} %a, {_FLOATS} %b, {_FLOATS} %c) alwaysinline {{
            {body}
            ret {_FLOATS} %sum
        }}"""


def source(contents: Contents, target: Target) -> str:
    """LLVM code to link with the kernels'. Only the functions `leanrec_*` are to be exported."""
    exports = _Exports(contents, target)
    recommends = isinstance(contents.model, Retriever)
    escaped = "\\" + contents.image.hex("\\")
    parts = [
        f'@image = constant [{len(contents.image)} x i8] c"{escaped}", align {LINE}',
        *map(_maths, MATHS),
        # A retriever rounds its vectors to integers, where one last bit can move a score.
        _multiply_add(in_doubles=recommends and target.is_wasm),
        "" if target.is_wasm else Path(__file__).with_name("memory.ll").read_text(),
        _bound("unpack", "unpack", contents.packed, 0),
        _bound("prepare", "prepare", contents.model, 0),
        _bound("predict", "predict", contents.model, 6),
        exports.opening(),
        exports.call("predict", "predict", 6),
    ]
    for name, names in contents.names.items():
        parts.append(_bound(name, "name", names, 1))
        parts.append(exports.call(name, name, *((0, 0) if name == "about" else (1,)), text=True))
    if recommends:
        parts.append(_bound("rank", "rank", contents.model, 8))
        parts += [exports.call("recommend", "rank", 7, 0), exports.call("similar", "rank", 7, 1)]
    lines = "\n".join(parts).splitlines()
    declared = dict.fromkeys(line for line in lines if line.lstrip().startswith("declare"))
    return "\n".join([*declared, *(line for line in lines if line not in declared)])
