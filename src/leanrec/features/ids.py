"""One key for an ID, whatever its type and however a number among IDs is written."""

import unicodedata
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features import durations
from leanrec.kernels.ids.hashing import AS_BOOLEAN, AS_WRITTEN, BY_VALUE

Holds = Literal["text", "exact", "number", "boolean", "duration", "interval"]
"""What a column's cells were in training. `exact` is text whose spaces and Unicode form count."""
PADDING = " \t\r\n\u00a0"

_SLIPS = 0.01  # of the rows
_DECIMAL = r"^-?(0|[1-9]\d*)([.,]\d+)?$"
_BOUND = r"-?(inf|[\d.]+(e[+-]?\d+)?)"


def all_match(cells: pa.Array, pattern: str) -> bool:
    """Whether there are cells, and each matches the pattern."""
    parts = cells[:200], cells  # most columns are ruled out by their first cells
    return all(pc.all(pc.match_substring_regex(part, pattern)).as_py() for part in parts)


def tidy(cells: pa.Array) -> pa.Array:
    """Text without spaces around it, and with its accents composed (NFC)."""
    if reading.is_number(cells):
        return cells
    words = reading.text(cells)
    data, bounds = reading.buffers(words)
    data = data[bounds[0] : bounds[-1]]
    is_ascii = data.max(initial=0) < 128
    if is_ascii and data.min(initial=255) > ord(" "):
        return words
    words = pc.utf8_trim(words, PADDING)
    if is_ascii:
        return words
    loose = pc.match_substring_regex(words, r"[\p{M}\x{1160}-\x{11ff}]")
    composed = [unicodedata.normalize("NFC", word) for word in words.filter(loose).to_pylist()]
    return pc.replace_with_mask(words, loose, pa.array(composed, words.type))


def _spaces_tell_apart(cells: pa.Array, counts: np.ndarray) -> bool:
    """Whether many rows' IDs differ from others only as `tidy` finds. A few are slips."""
    tidied = tidy(cells)
    is_changed = pc.not_equal(cells, tidied).to_numpy(False)
    if not is_changed.any():
        return False
    codes = tidied.dictionary_encode().indices.to_numpy()
    is_merged = np.bincount(codes)[codes] > 1
    return bool(counts[is_changed & is_merged].sum() > max(_SLIPS * counts.sum(), 1))


def held_by(cells: pa.Array, counts: np.ndarray) -> Holds:
    """What the distinct, filled cells of an ID column are. Each is in `counts` rows."""
    if _spaces_tell_apart(cells, counts):
        return "exact"
    cells = tidy(cells)
    if all_match(cells, rf"{_DECIMAL}|^\d{{1,3}}([,. ]\d{{3}})+$"):
        # Where 1.10 stands beside 1.1, these are versions or sections, and not numbers.
        tens = cells.filter(pc.match_substring_regex(cells, r"\.[1-9]0$"))
        shorter = pc.utf8_slice_codeunits(tens, 0, -1)
        return "text" if len(tens) and pc.any(pc.is_in(cells, shorter)).as_py() else "number"
    if all_match(cells, rf"^[(\[]{_BOUND}, {_BOUND}[)\]]$"):
        return "interval"
    if durations.look_like_durations(cells[:200]) and durations.look_like_durations(cells):
        return "duration"
    short = cells.filter(pc.less_equal(pc.binary_length(cells), len("false")))
    truths = pc.match_substring_regex(short, "(?i)^(true|false)$")
    return "boolean" if pc.any(truths).as_py() else "text"


def is_tidied(holds: Holds | None) -> bool:
    """Whether the column's IDs are read without spaces around them, and in NFC."""
    return holds not in (None, "exact")


def rule(holds: Holds | None, whole: bool) -> int:
    """How the kernels key the column's text."""
    if holds == "boolean":
        return AS_BOOLEAN
    return BY_VALUE if holds or whole else AS_WRITTEN


def _as_numbers(cells: pa.Array, whole: bool, decimal: reading.Decimal | None) -> pa.Array:
    """`2,50` as `2.5`, and `1,051` as `1051`. Other text stays as it is."""
    words = reading.text(cells)
    typed = reading.is_number(cells)
    thousands = "." if decimal == "," and not typed else ","
    marks = f"[{thousands} \u00a0\u202f]"
    grouped = pc.match_substring_regex(words, rf"^-?[1-9]\d{{0,2}}({marks}\d{{3}})+$")
    if whole and not typed:  # 1.051 can only be 1051
        other = pc.match_substring_regex(words, r"^-?[1-9]\d{0,2}([.,]\d{3})+$")
        zeros = pc.match_substring_regex(words, r"^-?\d+[.,]000$")
        grouped = pc.or_(grouped, pc.and_not(other, zeros))
    words = pc.if_else(grouped, pc.replace_substring_regex(words, r"[^\d-]", ""), words)
    words = pc.replace_substring_regex(words, r"^(-?\d+),(\d+)$", r"\1.\2")
    return pc.replace_substring_regex(words, r"^(-?\d+\.\d+?)0+$", r"\1")


def keys(
    cells: pa.Array, holds: Holds | None, whole: bool, decimal: reading.Decimal | None
) -> np.ndarray:
    """The int64 key of each cell of an ID column, or of each item of a list column."""
    if holds == "duration":
        cells = pa.array(durations.seconds(cells))
    elif is_tidied(holds):
        cells = tidy(cells)
    if holds == "interval":  # pandas writes (0, 3] as (0.0, 3.0] when a value is missing
        cells = pc.replace_substring_regex(reading.text(cells), r"\.0([,)\]])", r"\1")
    found = reading.keys_by(cells, rule(holds, whole))
    if not (whole or holds == "number") or pa.types.is_integer(cells.type):
        return found
    odd = np.abs(found) >= 2**53
    if decimal == ",":
        odd |= pc.ends_with(reading.text(cells), ".000").to_numpy(zero_copy_only=False)
    if not odd.any():
        return found
    suspects = cells.filter(odd)
    if whole and (lost := reading.lost_digits(suspects)):
        raise DataError(
            f"the ID {lost} is a float that has lost digits. Read the column as text or "
            "as integers at its source, or if it is no ID, name it in --numeric"
        )
    marked = pc.match_substring_regex(reading.text(suspects), "[., \u00a0\u202f]")
    if pc.any(marked).as_py():
        respelled = _as_numbers(suspects.filter(marked), whole, decimal)
        found[np.flatnonzero(odd)[marked.to_numpy(False)]] = reading.keys_by(respelled, BY_VALUE)
    return found
