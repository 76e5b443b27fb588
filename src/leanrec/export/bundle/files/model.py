"""A leanrec bundle: `import model; model.predict([{"user": "u1", "price": 3}])`.

It needs the standard library alone. Any number of threads may call it at once.
"""

import ctypes
import datetime
import functools
import json
import numbers
import os
import re
import struct
import sys
import unicodedata
from collections.abc import Iterable, Mapping

_MISSING, _TEXT, _INTEGER, _NUMBER, _LIST, _NFC_TEXT = range(6)
_PAST_LIMIT, _UNKNOWN_ITEM = 4, 5
_CELL = struct.Struct("<iIq")
_NUMBER_CELL = struct.Struct("<iId")
_RESULT = struct.Struct("<iIqd")
_BLOCK_BYTES = 2**22
_UNREAD = "is not a value that a bundle reads there"

_NAME = {"win32": "model.dll", "darwin": "libmodel.dylib"}.get(sys.platform, "libmodel.so")
# pathlib takes longer to import than all the rest.
_library = ctypes.CDLL(os.path.join(os.path.dirname(os.path.abspath(__file__)), _NAME))  # noqa: PTH100, PTH118, PTH120
_library.leanrec_model_size.restype = ctypes.c_size_t
_library.leanrec_about.restype = ctypes.c_char_p
_model = ctypes.create_string_buffer(_library.leanrec_model_size())
if _library.leanrec_open(_model, ctypes.c_size_t(len(_model))):
    raise ImportError(f"{_NAME} is damaged.")
_about = json.loads(_library.leanrec_about(_model))
_MOST_ITEMS, _MOST_BYTES, _MOST_CHOICES = _about["limits"]
_NAMES = dict.fromkeys(name for name, _, _ in _about["columns"])

columns: list[str] = list(_NAMES)
"""The columns that it reads."""
outputs: list[str] = list(_about["outputs"])
"""The name of each output, in the order of a row's predictions."""


def _refusal(column: list, value: object, cause: str = _UNREAD) -> ValueError:
    shown = repr(value[:80]) if isinstance(value, str) else f"this {type(value).__name__}"
    return ValueError(f"Column {column[0]!r}: {shown} {cause}.")


def _failure(code: int, column: list, value: object) -> ValueError:
    limits = f"has over {_MOST_ITEMS} items or {_MOST_BYTES} bytes"
    causes = {_PAST_LIMIT: limits, _UNKNOWN_ITEM: "is no item of the model"}
    return _refusal(column, value, causes.get(code, _UNREAD))


def _is_accent(letter: str) -> bool:
    return unicodedata.category(letter)[0] == "M" or "\u1160" <= letter <= "\u11ff"


class _Call:
    """The cells of one call, and the memory that they point to."""

    def __init__(self) -> None:
        self.items = 0
        self.error = (ctypes.c_int64 * 2)()
        self._held: list[ctypes.Array] = []

    def _pointing(self, kind: int, size: int, data: bytes) -> bytes:
        self._held.append(ctypes.create_string_buffer(data))
        return _CELL.pack(kind, size, ctypes.addressof(self._held[-1]))

    def _text(self, text: str, column: list) -> bytes:
        if len(text) > _MOST_BYTES:
            raise _failure(_PAST_LIMIT, column, text)
        if column[2] and not text.isascii() and any(map(_is_accent, text)):
            text = unicodedata.normalize("NFC", text)
        data = text.encode()
        if column[1] == "list":
            self.items += min(len(data), _MOST_ITEMS) + 1
        return self._pointing(_NFC_TEXT, len(data), data)

    def cell(self, value: object, column: list, most_items: int = _MOST_ITEMS) -> bytes:
        role = column[1]
        if type(value) is int and abs(value) < 2**62:
            return _CELL.pack(_INTEGER, 0, value)
        if value is None or type(value).__name__ in ("NAType", "NaTType"):
            return _CELL.pack(_MISSING, 0, 0)
        if isinstance(value, float) and role in ("numeric", "time"):
            return _NUMBER_CELL.pack(_NUMBER, 0, value)
        if isinstance(value, numbers.Real) and value != value:
            return _CELL.pack(_MISSING, 0, 0)
        if isinstance(value, (str, bytes, numbers.Number, datetime.date, datetime.timedelta)):
            try:
                return self._text(
                    value.decode() if isinstance(value, bytes) else str(value), column
                )
            except UnicodeError:
                raise _refusal(column, value, "is not valid Unicode") from None
        if type(value).__module__ == "numpy":
            listed = list(value) if isinstance(value, Iterable) else str(value)
            return self.cell(listed, column, most_items)
        if not isinstance(value, (list, tuple)) or role != "list" or not most_items:
            raise _refusal(column, value)
        if len(value) > most_items:
            raise _refusal(column, value, f"has over {most_items} items")
        self.items += len(value)
        cells = [self.cell(item, column, 0) for item in value]
        return self._pointing(_LIST, len(cells), b"".join(cells))

    def needed(self, rows: int) -> int:
        fixed, row, item = _about["scratch"]
        return fixed + row * rows + item * self.items

    def last_arguments(self, size: int) -> tuple:
        return ctypes.create_string_buffer(size), ctypes.c_size_t(size), self.error


@functools.lru_cache(10_000)
def _plain(name: object) -> str:
    return re.sub(r"[\s_]+", "", re.sub(r":(token|float)(_seq)?$", "", str(name))).casefold()


def _by_own_names(row: Mapping) -> Mapping:
    """A column's name in a row may have another letter case or spacing."""
    if not isinstance(row, Mapping):
        raise TypeError("Give a list of dicts. Pass one row as [row].")
    if lacking := {_plain(name): name for name in _NAMES if name not in row}:
        others = [key for key in row if key not in _NAMES and _plain(key) in lacking]
        return {**row, **{lacking[_plain(key)]: row[key] for key in reversed(others)}}
    return row


def predict(rows: Iterable[Mapping]) -> list:
    """A float for each row, or a list in the order of `outputs` if there are several.

    Raises ValueError, with the column's name, for a value that it cannot read.
    """
    named = list(map(_by_own_names, rows))
    described = _about["columns"]
    for places in _about["needs"] if named else ():
        if not any(described[place][0] in row for row in named for place in places):
            raise ValueError(f"There is no column {described[places[0]][0]!r} in the rows.")
    width = len(_about["outputs"])
    scores: list[float] = []
    first = 0
    while first < len(named):
        call = _Call()
        cells = []
        size = 0
        while first + size < len(named) and (not size or call.needed(size) < _BLOCK_BYTES):
            cells += [call.cell(named[first + size].get(one[0]), one) for one in described]
            size += 1
        out = (ctypes.c_double * (size * width))()
        arguments = b"".join(cells), ctypes.c_size_t(size), out
        if code := _library.leanrec_predict(
            _model, *arguments, *call.last_arguments(call.needed(size))
        ):
            column = described[call.error[1]]
            raise _failure(code, column, named[first + call.error[0]].get(column[0]))
        scores += out
        first += size
    return (
        scores if width == 1 else [scores[at : at + width] for at in range(0, len(scores), width)]
    )


def _rank(name: str, values: list, k: int) -> list[dict]:
    if not isinstance(k, numbers.Integral) or k < 1:
        raise ValueError("k must be a whole number of at least 1.")
    k = min(int(k), _about["items"])
    user, item, _ = _about["columns"]
    described = [user if name == "recommend" else item, *[[item[0], "list", item[2]]] * 3]
    call = _Call()
    call.items = k
    request = [call.cell(values[part], described[part]) for part in (0, 1)]
    size = call.needed(1)
    for value in values[2:]:
        listed = list(value) if isinstance(value, (set, frozenset, range)) else value
        request.append(call.cell(listed, described[2], _MOST_CHOICES))
    out = ctypes.create_string_buffer(k * _RESULT.size)
    found = ctypes.c_int32()
    arguments = b"".join(request), ctypes.c_size_t(k), out, ctypes.byref(found)
    if code := getattr(_library, f"leanrec_{name}")(_model, *arguments, *call.last_arguments(size)):
        raise _failure(code, described[call.error[1]], values[call.error[1]])
    results = _RESULT.iter_unpack(out.raw[: found.value * _RESULT.size])
    return [
        {
            "rank": rank,
            "item": ctypes.string_at(value, length).decode() if kind == _TEXT else value,
            "score": score,
        }
        for rank, (kind, length, value, score) in enumerate(results, 1)
    ]


def recommend(
    user: object = None,
    k: int = 10,
    *,
    history: object = None,
    candidates: object = None,
    exclude: object = None,
) -> list[dict]:
    """The best items for a history, oldest first, or else for a user whom the model knows."""
    if history is None and (user is None or not _about["users"]):
        raise ValueError(f"Give a history{' or a user' * _about['users']}.")
    return _rank("recommend", [user, history, candidates, exclude], k)


def similar(
    item: object, k: int = 10, *, candidates: object = None, exclude: object = None
) -> list[dict]:
    """The other items whose vectors are nearest to this one's."""
    return _rank("similar", [item, None, candidates, exclude], k)
