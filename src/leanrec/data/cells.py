"""Reading a column's cells as keys, numbers or lists, the same way from every source.

Whatever its type at the source, a cell means what its text means. Typed integers and floats take
a short cut to the same result.
"""

import re
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.kernels.hashing import MISSING, text_keys

Decimal = Literal[".", ","]
NOT_A_NUMBER = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "?", "-")
"""Cells that count as missing in a numeric or time column. As IDs they are ordinary."""

_NUMBER = r"^[+-]?((\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|inf|infinity)$"
_GROUPED = {
    ".": r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$",
    ",": r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$",
}
_GAP = "[ '\u00a0\u202f]"
_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,]+)""")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")
_TEXT = pa.large_string()


def is_list(cells: pa.Array) -> bool:
    """Whether the cells have one of Arrow's list types."""
    return hasattr(cells.type, "value_field")


def _float_text(cells: pa.Array) -> pa.Array:
    """Floats as Python writes them: `7.0` and `2.5`. NaN is a null."""
    cells = pc.if_else(pc.is_nan(cells), None, cells)
    exact = 2**53 if cells.type == pa.float64() else 2**24
    whole = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), float(exact)))
    digits = pc.if_else(whole, cells, None).cast(pa.int64()).cast(_TEXT)
    suffix = [pa.scalar(part, _TEXT) for part in (".0", "")]
    rest = pc.if_else(whole, None, cells).cast(_TEXT)
    # Past `exact`, digits are lost: the exponent marks the text as no integer's.
    rest = pc.replace_substring_regex(rest, r"^(-?\d+)$", r"\1e+0")
    return pc.coalesce(pc.binary_join_element_wise(digits, *suffix), rest)


def text(cells: pa.Array) -> pa.Array:
    """The cells as large strings. A missing one is empty."""
    if cells.type == _TEXT and not cells.null_count:
        return cells
    if pa.types.is_dictionary(cells.type):
        return text(cells.dictionary).take(cells.indices).fill_null("")
    if pa.types.is_nested(cells.type):
        raise DataError(f"it holds values of type {cells.type}, where single values are expected")
    if pa.types.is_floating(cells.type):
        cells = _float_text(cells.cast(pa.float32()) if cells.type == pa.float16() else cells)
    try:
        return cells.cast(_TEXT).fill_null("")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise DataError(f"its values, of type {cells.type}, cannot be read as text") from None


def buffers(words: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The UTF-8 bytes of large strings, and where each string starts and the last ends."""
    _, offsets, data = words.buffers()
    bounds = np.frombuffer(memoryview(offsets).toreadonly(), np.int64)[words.offset :]
    return np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8), bounds[: len(words) + 1]


def keys(cells: pa.Array, whole: bool = False) -> np.ndarray:
    """The int64 key of each cell. With `whole`, `7.0` is the ID `7`."""
    if pa.types.is_integer(cells.type) and cells.type != pa.uint64():
        values = cells.cast(pa.int64()).fill_null(MISSING).to_numpy()
        if np.count_nonzero(values <= MISSING) == cells.null_count:
            return np.require(values, requirements="W")
    out = np.empty(len(cells), np.int64)
    text_keys(*buffers(text(cells)), whole, out)
    return out


def first(cells: pa.Array, mask: pa.Array) -> str | None:
    """The first cell for which `mask` holds, for a message."""
    found = cells.filter(mask)
    return found[0].as_py()[:80] if len(found) else None


def blank(cells: pa.Array) -> np.ndarray:
    """A mask of the cells that hold nothing."""
    if is_list(cells):
        return pc.list_value_length(cells).fill_null(0).to_numpy() == 0
    return pc.equal(pc.utf8_trim_whitespace(text(cells)), "").to_numpy(zero_copy_only=False)


def present(cells: pa.Array) -> pa.Array:
    """The cells' text, trimmed and in lower case, with a null for each spelling of no value."""
    words = pc.ascii_lower(pc.utf8_trim_whitespace(text(cells)))
    return pc.if_else(pc.is_in(words, pa.array(NOT_A_NUMBER, _TEXT)), None, words)


def lost_digits(cells: pa.Array) -> str | None:
    """A cell that is a float too large to be the integer it once was, if there is one."""
    if pa.types.is_integer(cells.type):
        return None
    words = text(cells)
    return first(words, pc.match_substring_regex(words, r"^-?(\d+(\.\d+)?[eE]\+\d+|\d{16,}\.0+)$"))


def _ungrouped(cells: pa.Array) -> pa.Array:
    """`present`, without the spaces or apostrophes in a number such as `1 234,5`."""
    words = present(cells)
    spaced = pc.match_substring_regex(words, rf"^[+-]?\d{{1,3}}({_GAP}\d{{3}})+([.,]\d+)?$")
    return pc.if_else(spaced, pc.replace_substring_regex(words, _GAP, ""), words)


def number_share(cells: pa.Array) -> float:
    """The share of the cells that are written like a number, among those that are not missing."""
    share = pc.mean(pc.match_substring_regex(_ungrouped(cells), _NUMBER)).as_py()
    return 1 if share is None else share


def decimal_mark(cells: pa.Array) -> Decimal | None:
    """The decimal mark that the cells must be using, or None if either could be meant."""
    words = _ungrouped(cells)
    if not pc.any(pc.match_substring(words, ",")).as_py():
        return "."
    for mark, other in ((",", "."), (".", ",")):
        # Sure signs of a decimal mark: it cannot be grouping thousands, or the other mark is.
        sure = pc.and_not(
            pc.match_substring(words, mark), pc.match_substring_regex(words, _GROUPED[other])
        )
        if pc.any(pc.or_(sure, pc.greater(pc.count_substring(words, other), 1))).as_py():
            return "," if mark == "," else "."
    return None


def numbers(cells: pa.Array, decimal: Decimal | None = None) -> np.ndarray:
    """The cells as float64, with NaN for a missing one. `decimal` settles what `1,234` means."""
    if pa.types.is_integer(cells.type) or cells.type == pa.float64():
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    words = text(cells)
    try:
        return pc.if_else(pc.equal(words, ""), None, words).cast(pa.float64()).to_numpy(False)
    except pa.ArrowInvalid:
        words = _ungrouped(words)
    mark = decimal_mark(words) or decimal
    if mark is None:
        example = first(words, pc.match_substring(words, ","))
        raise DataError(f"the comma in {example!r} may mark decimals or thousands: give --decimal")
    grouped = pc.match_substring_regex(words, _GROUPED[mark])
    plain = pc.if_else(grouped, pc.replace_substring(words, "," if mark == "." else ".", ""), words)
    plain = pc.replace_substring(plain, mark, ".")
    valid = pc.match_substring_regex(plain, r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$")
    if (bad := first(text(cells), pc.invert(valid))) is not None:
        raise DataError(
            f"{bad!r} is not a number. Mend it, or train with the column as --categorical"
        )
    return plain.cast(pa.float64()).to_numpy(zero_copy_only=False)


def weights(cells: pa.Array, decimal: Decimal | None = None) -> np.ndarray:
    """The cells as row weights."""
    values = numbers(cells, decimal)
    if not ((values >= 0) & (values < 1e30)).all():
        raise DataError("every row needs a finite weight of 0 or more")
    return values


def mean_weight(values: np.ndarray) -> float:
    """The mean of row weights, by which they are divided."""
    if not values.any():
        raise DataError("some rows need a weight of more than 0")
    return float(values.mean())


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    return chr(int(code[1:], 16)) if len(code) == 5 else {"n": "\n", "t": "\t"}.get(code, code)


def _bracketed(cell: str) -> list[str]:
    """The items of `[1, 2]`, `[1 2]`, `["a", "b"]` or `['a' 'b']`."""
    inner = cell[1:-1].strip()
    if "'" not in inner and '"' not in inner:
        items = [item.strip() for item in inner.split(",")] if "," in inner else inner.split()
        return ["" if item in ("null", "None", "nan") else item for item in items]
    items, at = [], 0
    while match := _ITEM.match(inner, at):
        if match[3] is None:
            item = _ESCAPE.sub(_unescape, match[1] or match[2] or "")
            items.append(item.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        else:
            items += (
                _bracketed(f"[{match[3]}]")
                if match[3].strip() in ("null", "None")
                else [match[3].strip()]
            )
        at = len(inner) - len(inner[match.end() :].lstrip(", \t\r\n"))
    return items


def lists(cells: pa.Array, separator: str) -> tuple[pa.Array, np.ndarray]:
    """The items of all the lists, and each list's length. A missing list is an empty one."""
    if is_list(cells):
        lengths = pc.list_value_length(cells).fill_null(0)
        return pc.list_flatten(cells), lengths.to_numpy().astype(np.int64)
    words = pc.utf8_trim_whitespace(text(cells))
    bracketed = pc.and_(pc.starts_with(words, "["), pc.ends_with(words, "]"))
    words = pc.if_else(pc.equal(words, ""), None, words)
    if pc.any(bracketed).as_py():
        distinct = words.dictionary_encode()
        split = [
            _bracketed(cell)
            if cell[0] + cell[-1] == "[]"
            else [i.strip() for i in cell.split(separator)]
            for cell in distinct.dictionary.to_pylist()
        ]
        return lists(pa.array(split, pa.large_list(_TEXT)).take(distinct.indices), separator)
    items, lengths = lists(pc.split_pattern(words, separator), separator)
    return pc.utf8_trim_whitespace(items), lengths


def list_separator(cells: pa.Array, declared: bool) -> str | None:
    """How the cells' items are separated, or None if the cells are not lists."""
    if is_list(cells):
        return "|"
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if not (declared or kind in (pa.string(), pa.string_view(), _TEXT)):
        return None
    words = text(cells)
    words = words.filter(pc.not_equal(words, ""))[:4096]

    def share(pattern: str) -> float:
        return pc.mean(pc.match_substring_regex(words, pattern)).as_py() or 0

    if share(r"(?s)^\s*\[.*\]\s*$") > 0.9:
        return "|"
    if declared:
        return next((mark for mark in "|,; " if share(re.escape(mark))), "|")
    # Bars make a list when its items come back in other cells; in a title they do not.
    items = lists(words.unique(), "|")[0] if share(r"\|") > 0.02 else None
    return "|" if items is not None and len(items.unique()) < 0.8 * len(items) else None
