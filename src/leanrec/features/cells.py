"""Reading a column's cells as text, keys or numbers, the same way from every source.

Whatever its type at the source, a cell means what its text means, and its neighbours have no say.
Typed integers and floats take a short cut to the same result, and so does one Python object.
"""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.kernels.ids.hashing import AS_BOOLEAN, AS_WRITTEN, BY_VALUE, MISSING, text_keys

Cells = dict[str, pa.Array]
Decimal = Literal[".", ","]
SEQUENCES = (list, tuple, np.ndarray, set, frozenset)
NOT_A_NUMBER = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "?", "-", "<na>", "nat")
"""Cells that count as missing in a numeric or time column. As IDs they are ordinary."""
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
LIKE_THOUSANDS = r"^([+-]?[1-9]\d{0,2}\.\d{3})$"
"""A number that means something else where the decimal mark is a comma."""

_NUMBER = r"^[+-]?((\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|inf|infinity)$"
_PLAIN = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_USUAL = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_WRITTEN_WITH = {
    ".": r"^[+-]?([1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d*)?|\d*(\.\d*)?(e[+-]?\d+)?)$",
    ",": r"^[+-]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|\d*(,\d*)?(e[+-]?\d+)?)$",
}
_GAP = "[ '\u2019\u00a0\u202f]"
_CURRENCY = r"(?:(?:us|[acr])?\p{Sc}|usd|eur|gbp|chf|jpy|cny|inr|cad|aud)"
_MONEY = rf"^\(?[+-]?(?:\p{{Sc}}|{_CURRENCY}{_GAP}|(?:us|[acr])\$)|\d{_GAP}?{_CURRENCY}\)?$"
_TEXT = pa.large_string()

_log = logging.getLogger(__name__)


def is_number(cells: pa.Array) -> bool:
    """Whether the cells have one of Arrow's number types."""
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(is_kind(cells.type) for is_kind in kinds)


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


def _intervals(cells: pa.Array) -> list[str | None]:
    """pandas's intervals as it writes them: `(0, 3]`."""
    opening = "[" if cells.type.closed in ("left", "both") else "("
    closing = "]" if cells.type.closed in ("right", "both") else ")"
    return [
        ends and f"{opening}{ends['left']}, {ends['right']}{closing}"
        for ends in cells.storage.to_pylist()
    ]


def text(cells: pa.Array) -> pa.Array:
    """The cells as large strings. A missing one is empty."""
    if cells.type == _TEXT and not cells.null_count:
        return cells
    if pa.types.is_dictionary(cells.type):
        return text(cells.dictionary).take(cells.indices).fill_null("")
    if getattr(cells.type, "extension_name", None) == "pandas.interval":
        return text(pa.array(_intervals(cells), _TEXT))
    if pa.types.is_nested(cells.type):
        raise DataError(
            f"it holds values of type {cells.type}, where single values are expected. Give its "
            "parts as columns of their own, or leave it out with --ignore"
        )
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


def unmistakable(numbers: pa.Array) -> pa.Array:
    """Typed numbers as text that means the same under either decimal mark: 1.234 is `1.2340`."""
    return pc.replace_substring_regex(text(numbers), LIKE_THOUSANDS, r"\10")


def keys(cells: pa.Array, whole: bool = False) -> np.ndarray:
    """The int64 key of each cell. With `whole`, `7.0` is the ID `7`, and `true` is `1`."""
    return keys_by(cells, BY_VALUE if whole else AS_WRITTEN)


def keys_by(cells: pa.Array, rule: int) -> np.ndarray:
    """The int64 key of each cell, by one of the rules of `kernels.ids.hashing`."""
    if pa.types.is_integer(cells.type) and cells.type != pa.uint64() and rule != AS_BOOLEAN:
        values = cells.cast(pa.int64()).fill_null(MISSING).to_numpy()
        if np.count_nonzero(values <= MISSING) == cells.null_count:
            return np.require(values, requirements="W")
    out = np.empty(len(cells), np.int64)
    text_keys(*buffers(text(cells)), rule, out)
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


def _bare(words: pa.Array) -> pa.Array:
    """`present` cells without a currency, a percent sign or the gaps in `1 234,5`."""
    if not pc.any(pc.match_substring_regex(words, r"[^\d.,+-]")).as_py():
        return words
    words = pc.replace_substring(words, "\u2212", "-")
    money = pc.match_substring_regex(words, _MONEY)
    amounts = pc.replace_substring_regex(words, f"{_GAP}?{_CURRENCY}{_GAP}?", "")
    words = pc.if_else(money, amounts, words)
    words = pc.replace_substring_regex(words, rf"^\((\d(?:[\d.,]|{_GAP}\d{{3}})*)\)$", r"-\1")
    words = pc.replace_substring_regex(words, rf"(\d){_GAP}?%$", r"\1e-2")
    spaced = pc.match_substring_regex(words, rf"^[+-]?\d{{1,3}}({_GAP}\d{{3}})+([.,]\d+)?$")
    return pc.if_else(spaced, pc.replace_substring_regex(words, _GAP, ""), words)


def number_mask(cells: pa.Array) -> pa.Array:
    """Whether each cell is written like a number, with a null for a missing one."""
    return pc.match_substring_regex(_bare(present(cells)), _NUMBER)


def number_share(cells: pa.Array) -> float:
    """The share of the cells that are written like a number, among those that are not missing."""
    share = pc.mean(number_mask(cells)).as_py()
    return 1 if share is None else share


def have_units(cells: pa.Array) -> bool:
    """Whether any of the numbers has a currency or a percent sign."""
    return bool(pc.any(pc.match_substring_regex(present(cells), f"{_MONEY}|%$")).as_py())


def _marks(words: pa.Array) -> dict[Decimal, pa.Array]:
    """For each decimal mark, a mask of the `_bare` numbers that can be read with it alone."""
    point, comma = (pc.match_substring_regex(words, _WRITTEN_WITH[mark]) for mark in ".,")
    return {".": pc.and_not(point, comma), ",": pc.and_not(comma, point)}


def decimal_mark(cells: pa.Array) -> Decimal | None:
    """The decimal mark that the cells must be using, or None if they do not show one."""
    shown = [mark for mark, sure in _marks(_bare(present(cells))).items() if pc.any(sure).as_py()]
    return shown[0] if len(shown) == 1 else None


def refuse_like_thousands(words: pa.Array) -> None:
    """Raise DataError for text such as `1.250`, in a column where its point may mean either."""
    dotted = words.filter(pc.match_substring(words, "."))
    if example := first(dotted, pc.match_substring_regex(dotted, LIKE_THOUSANDS)):
        raise DataError(f"the point in {example!r} may mark decimals or thousands: give --decimal")


def settle_decimal(cells: pa.Array) -> Decimal | None:
    """The mark to keep for a whole column, or None if no cell would need it."""
    words = _bare(present(cells))
    mark = decimal_mark(words)
    commas = pc.any(pc.match_substring(words, ",")).as_py()
    dotted = words.filter(pc.match_substring_regex(words, LIKE_THOUSANDS))
    # Counts such as 980 and 1.250 look like decimals only in the cells that have a mark.
    counts = len(dotted) > 2 and pc.any(pc.match_substring_regex(words, r"^\d{2,3}$")).as_py()
    if mark is None and (commas or counts):
        refuse_like_thousands(dotted)
    return mark if commas else None


def _with_points(cells: pa.Array, decimal: Decimal | None) -> pa.Array:
    """The numbers as Python writes them. Other text stays as it is."""
    written = present(cells)
    words = _bare(written)
    sure = _marks(words)
    either = pc.match_substring_regex(words, _EITHER)
    if decimal is None:
        # A price has no three decimals after a comma.
        unclear = pc.and_not(either, pc.match_substring_regex(written, r"^\D*\p{Sc}|\."))
        if example := first(written, unclear):
            raise DataError(
                f"the comma in {example!r} may mark decimals or thousands: give --decimal"
            )
    commas = pc.or_(sure[","], either) if decimal == "," else sure[","]
    others = sure["." if decimal == "," else ","]
    if (odd := first(written, others)) and (example := first(written, either)):
        _log.warning(
            "%r is read with %r as its decimal mark, though %r is written the other way. "
            "If that is wrong, give --decimal.",
            example,
            decimal or ".",
            odd,
        )
    points = pc.and_not(pc.or_(sure["."], either), commas)
    words = pc.if_else(points, pc.replace_substring(words, ",", ""), words)
    swapped = pc.replace_substring(pc.replace_substring(words, ".", ""), ",", ".")
    words = pc.if_else(commas, swapped, words)
    for truth, digit in (("true", "1"), ("false", "0")):
        words = pc.if_else(pc.equal(words, truth), pa.scalar(digit, _TEXT), words)
    return words


def numbers(cells: pa.Array, decimal: Decimal | None = None) -> np.ndarray:
    """The cells as float64, with NaN for a missing one.

    `decimal` settles what the texts `1,234` and `1.234` mean. Any other shows its own mark.
    """
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_integer(cells.type) or cells.type == pa.float64():
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    words = text(cells)
    if is_number(cells):
        decimal = "."
    if decimal != "," or not pc.any(pc.match_substring(words, ".")).as_py():
        with suppress(pa.ArrowInvalid):
            return pc.if_else(pc.equal(words, ""), None, words).cast(pa.float64()).to_numpy(False)
    plain = _with_points(words, decimal)
    if (bad := first(words, pc.invert(pc.match_substring_regex(plain, _PLAIN)))) is not None:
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


@contextmanager
def in_column(name: str) -> Iterator[None]:
    """Add the column's name to a complaint about its cells."""
    try:
        yield
    except DataError as error:
        raise DataError(f"Column {name!r}: {error}.") from None


def cell_text(value: Any) -> str | None:
    """A Python object as the text of a cell, or None if it is missing."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, (*SEQUENCES, Mapping)):
        raise DataError(f"a cell holds a {type(value).__name__} where a single value is expected")
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return None
    return None if type(value).__name__ in ("NAType", "NaTType") else str(value)


def unmistakable_text(value: Any) -> str | None:
    """`cell_text`, with a number written as `unmistakable` writes it."""
    written = cell_text(value)
    if written is None or isinstance(value, str | bytes):
        return written
    return written + "0" if re.match(LIKE_THOUSANDS, written) else written


def cell_number(may_group_with_points: bool, value: Any) -> float:
    """What `numbers` gives for one usual cell. Any other raises ValueError or TypeError."""
    if type(value) not in (float, int):
        if value is None or (type(value) is str and not value):
            return math.nan
        if not _USUAL.fullmatch(value) or (may_group_with_points and "." in value):
            raise ValueError
    return float(value)
