"""Reading cells as lists, however they are written, and telling lists from single values."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.features import cells as reading
from leanrec.features import names

_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,]+)""")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"}
_SCALAR = re.compile(
    r"""\bnp\.(?:\w+\(('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^()]*)\)|(True|False)_)"""
)
_CALL = re.compile(r"(?s)(?:array|tensor|frozenset|set)\((\[.*\]|\{.*\}|)(?:,\s+dtype=.*)?\)")
_OPENS = r"^([\[({]|(array|tensor|frozenset|set)\()"
_NULLS = ("null", "NULL", "None", "nan")
_LIST_WORDS = {"tag", "tags", "ids", "list", "genres", "categories", "labels", "topics", "items"}
_LIST_WORDS |= {"history", "keywords", "interests", "codes"}
_JUDGED = 4096  # cells


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    return chr(int(code[1:], 16)) if len(code) == 5 else _ESCAPED.get(code, code)


def _items(inner: str, spaced: bool) -> list[str]:
    """The items of `1, 2` or `"a", "b"`. If `spaced`, also those of `1 2`."""
    inner = _SCALAR.sub(r"\1\2", inner).strip().removesuffix(",")
    if "'" not in inner and '"' not in inner:
        parts = inner.split(",") if "," in inner or (inner and not spaced) else inner.split()
        return ["" if part.strip() in _NULLS else part.strip() for part in parts]
    items = []
    at = 0
    while match := _ITEM.match(inner, at):
        if match[3] is None:
            item = _ESCAPE.sub(_unescape, match[1] or match[2] or "")
            items.append(item.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        else:
            items.append("" if match[3].strip() in _NULLS else match[3].strip())
        at = len(inner) - len(inner[match.end() :].lstrip(", \t\r\n"))
    return items


def _enclosed(cell: str) -> list[str] | None:
    """The items of `[1, 2]`, `[1 2]`, `(1, 2)` or `{1,2}`. `(no genres listed)` is no list."""
    if call := _CALL.fullmatch(cell):
        cell = call[1] or "[]"
    brackets = cell[:1] + cell[-1:]
    inner = cell[1:-1].strip()
    if brackets == "[]":
        return _items(inner, spaced=True)
    if brackets not in ("()", "{}") or re.search(r"[)}]\s*[|;,]\s*[({]", inner):
        return None
    if brackets == "()" and "," not in inner and not re.fullmatch(r"\d*|'.*'", inner):
        return None
    return _items(inner, spaced=False)


def split(cells: pa.Array, separator: str, whole: bool = False) -> tuple[pa.Array, np.ndarray]:
    """The items of all the lists, and each list's length. A missing list is an empty one.

    If the items are `whole` numbers, any usual separator will do.
    """
    if reading.is_list(cells):
        lengths = pc.list_value_length(cells).fill_null(0)
        return pc.list_flatten(cells), lengths.to_numpy().astype(np.int64)
    words = pc.utf8_trim_whitespace(reading.text(cells))
    words = pc.if_else(pc.equal(words, ""), None, words)
    if whole:
        marks = "[" + "|,; ".replace(separator, "") + "]"
        other = pc.match_substring_regex(words, rf"^\d+( *{marks} *\d+)+$")
        if pc.any(other).as_py():
            respelled = pc.replace_substring_regex(words, f" *{marks} *", separator)
            words = pc.if_else(other, respelled, words)
    if not pc.any(pc.match_substring_regex(words, _OPENS)).as_py():
        items, lengths = split(pc.split_pattern(words, separator), separator)
        return pc.utf8_trim_whitespace(items), lengths
    distinct = words.dictionary_encode()
    found = []
    for cell in distinct.dictionary.to_pylist():
        own = _enclosed(cell)
        found.append([item.strip() for item in cell.split(separator)] if own is None else own)
    typed = pa.array(found, pa.large_list(pa.large_string()))
    return split(typed.take(distinct.indices), separator)


def _share(words: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(words, pattern)).as_py() or 0


def _are_tags(words: pa.Array, name: str, decimal: reading.Decimal | None) -> bool:
    """Whether commas stand between items, as in `39,68`, and mark no decimals or thousands."""
    if not _share(words, ","):
        return False
    integers = _share(words, r"^(0|[1-9]\d*)(, ?(0|[1-9]\d*))*$") == 1
    if names.words(name)[-1] in _LIST_WORDS:
        return integers or reading.number_share(words) < 0.5
    with_commas = words.filter(pc.match_substring(words, ","))
    if not integers or _share(with_commas, r"^\d{1,3}(,\d\d)*(,\d{3})+$") == 1:
        return False
    if decimal == "." or _share(words, ",.*,|, "):
        return True
    # Among this many fractions, some would start with 0, and few would also be whole parts.
    pairs = [cell.split(",") for cell in words.to_pylist()]
    firsts = {pair[0] for pair in pairs}
    seconds = {pair[1] for pair in pairs if len(pair) == 2 and len(pair[1]) > 1}
    return decimal is None and len(seconds) >= 10 and len(seconds & firsts) > 0.8 * len(seconds)


def separator_of(
    cells: pa.Array, declared: bool, name: str = "", decimal: reading.Decimal | None = None
) -> str | None:
    """How the cells' items are separated, or None if the cells are not lists."""
    if reading.is_list(cells):
        return "|"
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if not (declared or kind in (pa.string(), pa.large_string())):
        return None
    words = reading.text(cells)
    words = pc.utf8_trim_whitespace(words.filter(pc.not_equal(words, ""))[:_JUDGED])
    if not (declared or _share(words, r"[\[|,]")):
        return None
    if _share(words, r"(?s)^\[.*\]$") > 0.9:
        return "|"
    if _share(words, _OPENS) > 0.9 and _share(words, ",") and not _share(words, r"""^\{.*['"]:"""):
        enclosed = [_enclosed(cell) is not None for cell in words.to_pylist()]
        if np.mean(enclosed) > 0.9:
            return "|"
    if declared:
        return next((mark for mark in "|,; " if _share(words, re.escape(mark))), "|")
    if _share(words, r"\|") > 0.02:
        # Bars make a list when its items come back in other cells; in a title they do not.
        items = split(words.unique(), "|")[0]
        return "|" if len(items.unique()) < 0.8 * len(items) else None
    filled = reading.present(words.unique()).drop_null()
    return "," if _are_tags(filled, name, decimal) else None
