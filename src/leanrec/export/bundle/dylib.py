"""A macOS library without the two pages that Zig's linker adds to every one.

Zig always writes a pointer to `dyld_stub_binder` and a word for its use, each in a segment of its
own. On ARM64 that is 32 KB. A bundle imports nothing and has no variables, so Apple's linker would
write only `__TEXT` and `__LINKEDIT`. This keeps Zig's `__TEXT`, with the code where it lies, and
writes the rest anew. The structures are those of Apple's `mach-o/loader.h` and `kern/cs_blobs.h`.
"""

import hashlib
import itertools
import struct
from collections.abc import Iterator
from os.path import commonprefix
from typing import NamedTuple

_HEADER = struct.Struct("<16sII8s")  # what the file is, its commands' count and bytes, and flags
_SEGMENT = struct.Struct("<II16s4Q4I")
_SYMBOL = struct.Struct("<IBBHQ")
_SYMTAB, _DYSYMTAB, _SEGMENT_64, _CODE_SIGNATURE, _DYLD_INFO = 0x2, 0xB, 0x19, 0x1D, 0x8000_0022
_KEPT = {0xC, 0xD, 0x1B, 0x32}  # LC_LOAD_DYLIB, LC_ID_DYLIB, LC_UUID and LC_BUILD_VERSION
_EXPORTED = 0xF  # a symbol's type: N_SECT | N_EXT
_UNUSED_BYTES = 16  # the pointer and the word
_DIRECTORY = struct.Struct(">9I4B4I4Q")


class _Segment(NamedTuple):
    command: int
    command_size: int
    name: bytes
    address: int
    memory_size: int
    offset: int
    file_size: int
    most_access: int
    access: int
    sections: int
    flags: int


class _Node(NamedTuple):
    """Of the trie of exports. Each edge has its letters, and the number of the next node."""

    address: int | None
    edges: list[tuple[bytes, int]]


def _commands(library: bytes) -> Iterator[tuple[int, bytes]]:
    _, count, _, _ = _HEADER.unpack_from(library)
    at = _HEADER.size
    for _ in range(count):
        kind, size = struct.unpack_from("<II", library, at)
        yield kind, library[at : at + size]
        at += size


def _command(kind: int, *words: int) -> bytes:
    return struct.pack(f"<{2 + len(words)}I", kind, 8 + 4 * len(words), *words)


def _padded(data: bytes, multiple: int) -> bytes:
    return data + bytes(-len(data) % multiple)


def _functions(library: bytes, symbol_table: bytes) -> dict[bytes, int]:
    """The address of each `leanrec_*`, in the order of their names."""
    first, count, names_at, names_size = struct.unpack_from("<4I", symbol_table, 8)
    names = library[names_at : names_at + names_size]
    symbols = _SYMBOL.iter_unpack(library[first : first + count * _SYMBOL.size])
    found = {names[at:].partition(b"\0")[0]: address for at, *_, address in symbols}
    return {name: found[name] for name in sorted(found) if name.startswith(b"_leanrec_")}


def _uleb128(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _uleb128(number >> 7)


def _add_nodes(nodes: list[_Node], addresses: dict[bytes, int]) -> None:
    node = _Node(addresses.get(b""), [])
    nodes.append(node)
    for _, group in itertools.groupby(filter(None, addresses), lambda name: name[0]):
        names = list(group)
        shared = commonprefix(names) or b""  # noqa: RUF071
        node.edges.append((shared, len(nodes)))
        _add_nodes(nodes, {name.removeprefix(shared): addresses[name] for name in names})


def _node_bytes(node: _Node, offsets: list[int]) -> bytes:
    export = b"" if node.address is None else b"\0" + _uleb128(node.address)
    edges = [letters + b"\0" + _uleb128(offsets[number]) for letters, number in node.edges]
    return bytes([len(export), *export, len(edges)]) + b"".join(edges)


def _trie(functions: dict[bytes, int]) -> bytes:
    """A node's size depends on the offsets of the next ones, so they are found by repeating."""
    nodes: list[_Node] = []
    _add_nodes(nodes, functions)
    offsets = [0] * len(nodes)
    while True:
        parts = [_node_bytes(node, offsets) for node in nodes]
        found = [0, *itertools.accumulate(map(len, parts[:-1]))]
        if found == offsets:
            return b"".join(parts)
        offsets = found


def _symbol_tables(functions: dict[bytes, int], offset: int) -> tuple[list[bytes], bytes]:
    """The commands for a `__LINKEDIT` at this offset, and its bytes up to any signature."""
    trie = _padded(_trie(functions), 8)
    symbols = b""
    names = b" \0"
    for name, address in functions.items():
        symbols += _SYMBOL.pack(len(names), _EXPORTED, 1, 0, address)
        names += name + b"\0"
    tables = _padded(trie + symbols + names, 16)
    names_at = len(trie) + len(symbols)
    count = len(functions)
    commands = [
        _command(_DYLD_INFO, *[0] * 8, offset, len(trie)),
        _command(_SYMTAB, offset + len(trie), count, offset + names_at, len(tables) - names_at),
        _command(_DYSYMTAB, 0, 0, 0, count, count, *[0] * 13),
    ]
    return commands, tables


def signature(signed: bytes, name: str, text_size: int, page: int) -> bytes:
    """The ad hoc signature that a linker gives: a hash of each page, and no certificate."""
    pages = [signed[at : at + page] for at in range(0, len(signed), page)]
    hashes = b"".join(hashlib.sha256(one).digest() for one in pages)
    identifier = name.encode() + b"\0"
    hashes_at = _DIRECTORY.size + len(identifier)
    size = hashes_at + len(hashes)
    directory = _DIRECTORY.pack(
        *(0xFADE_0C02, size, 0x2_0400),  # its magic number, size and version
        0x2_0002,  # CS_LINKER_SIGNED | CS_ADHOC
        *(hashes_at, _DIRECTORY.size, 0, len(pages), len(signed)),
        *(32, 2, 0, page.bit_length() - 1),  # SHA-256 of each page
        *[0] * 5,
        *(0, text_size, 0),  # the segment that is executable
    )
    index = struct.pack(">5I", 0xFADE_0CC0, 20 + size, 1, 0, 20)  # of its one part
    return index + directory + identifier + hashes


def without_data(library: bytes, name: str, page: int) -> bytes:
    """Zig's library as only `__TEXT` and `__LINKEDIT`. It is signed if Zig's was."""
    commands = list(_commands(library))
    by_kind = dict(commands)
    segments = [command for kind, command in commands if kind == _SEGMENT_64]
    text, *data, tail = (_Segment._make(_SEGMENT.unpack_from(one)) for one in segments)
    if sum(one.memory_size for one in data) != _UNUSED_BYTES:
        return library  # the code may use them
    code = _padded(library[: text.file_size], page)
    text = text._replace(memory_size=len(code), file_size=len(code))
    table_commands, tables = _symbol_tables(_functions(library, by_kind[_SYMTAB]), len(code))
    others = [*table_commands, *(command for kind, command in commands if kind in _KEPT)]
    is_signed = _CODE_SIGNATURE in by_kind
    tail_size = len(tables)
    if is_signed:
        signature_size = len(signature(code + tables, name, len(code), page))
        others.append(_command(_CODE_SIGNATURE, len(code) + len(tables), signature_size))
        tail_size += signature_size
    tail = tail._replace(
        address=len(code),
        memory_size=tail_size + -tail_size % page,
        offset=len(code),
        file_size=tail_size,
    )

    new = [_SEGMENT.pack(*text) + segments[0][_SEGMENT.size :], _SEGMENT.pack(*tail), *others]
    kind, _, old_size, flags = _HEADER.unpack_from(library)
    listed = b"".join(new)
    start = _HEADER.pack(kind, len(new), len(listed), flags) + listed.ljust(old_size, b"\0")
    whole = start + code[len(start) :] + tables
    return whole + signature(whole, name, len(code), page) if is_signed else whole
