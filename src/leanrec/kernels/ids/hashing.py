"""From an ID's text to its int64 key, and from keys to well-mixed bits.

Text that spells an integer is its own key, so a typed column and a CSV agree, and close IDs stay
cheap to store. Any other text is hashed with XXH64. The two least keys are reserved, for padding
and for an empty cell. Saved models depend on every one of these rules.
"""

import numpy as np
from numba import int64, uint64

from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.compiler.simd import prefetch

PADDING = -(2**63)
MISSING = PADDING + 1
ITEM_END, CELL_END = 30, 31
AS_WRITTEN, BY_VALUE, AS_BOOLEAN = range(3)
"""Rules for keys. BY_VALUE reads `7.0` as `7` and `true` as `1`. AS_BOOLEAN reads `1` as `true`."""
KIND = np.dtype([("rule", "i1"), ("is_list", "?"), ("numbers", "?"), ("whole", "?")])
"""What `joined_keys` needs to know of a column."""
_COMMA, _SPACE, _PLUS, _MINUS, _POINT, _ZERO = b", +-.0"
_AHEAD = 128  # cells

PRIMES = _P1, _P2, _P3, _P4, _P5 = tuple(
    np.uint64(prime)
    for prime in (
        0x9E3779B185EBCA87,
        0xC2B2AE3D27D4EB4F,
        0x165667B19E3779F9,
        0x85EBCA77C2B2AE63,
        0x27D4EB2F165667C5,
    )
)
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""Times a key, its high bits pick a slot in a hash table."""
_HIGH_HALVES, _DIGIT_HALVES = np.uint64(0xF0F0F0F0F0F0F0F0), np.uint64(0x3030303030303030)
_SIXES = np.uint64(0x0606060606060606)
_TRUE, _FALSE = (np.frombuffer(word, np.uint8) for word in (b"true", b"false"))
_TRUE_KEY = -2897580954684740022  # their XXH64
_FALSE_KEY = 7872179778353117818


@inline
def _rotate(value: np.uint64, bits: int) -> np.uint64:
    return (value << uint64(bits)) | (value >> uint64(64 - bits))


@inline
def _word(text: np.ndarray, at: int, size: int) -> np.uint64:
    """Little-endian bytes. LLVM merges the loop into one load."""
    word = uint64(0)
    for byte in range(size):
        word |= uint64(text[uint64(at + byte)]) << uint64(8 * byte)
    return word


@inline
def _round(state: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate(state + word * _P2, 31) * _P1


@inline
def mix(value: np.uint64) -> np.uint64:
    """XXH64's last step: a bijection in which every input bit moves every output bit."""
    value = (value ^ (value >> uint64(33))) * _P2
    value = (value ^ (value >> uint64(29))) * _P3
    return value ^ (value >> uint64(32))


@inline
def _xxh64(text: np.ndarray, start: int, stop: int) -> np.uint64:
    at = start
    state = _P5
    if stop - start >= 32:
        a = _P1 + _P2
        b = _P2
        c = uint64(0)
        d = uint64(0) - _P1
        while stop - at >= 32:
            a = _round(a, _word(text, at, 8))
            b = _round(b, _word(text, at + 8, 8))
            c = _round(c, _word(text, at + 16, 8))
            d = _round(d, _word(text, at + 24, 8))
            at += 32
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _round(uint64(0), lane)) * _P1 + _P4
    state += uint64(stop - start)
    while stop - at >= 8:
        state = _rotate(state ^ _round(uint64(0), _word(text, at, 8)), 27) * _P1 + _P4
        at += 8
    if stop - at >= 4:
        state = _rotate(state ^ (_word(text, at, 4) * _P1), 23) * _P2 + _P3
        at += 4
    for byte in range(at, stop):
        state = _rotate(state ^ (_word(text, byte, 1) * _P5), 11) * _P1
    return mix(state)


@inline
def _short_integer(text: np.ndarray, start: int, size: int) -> int:
    """`_integer` for 1 to 8 bytes without a sign, with no branch on their number. It reads 8."""
    word = _word(text, start, 8)
    spare = uint64(64 - 8 * size)
    digits = (word ^ _DIGIT_HALVES) << spare
    leading_zero = (word & uint64(255) == uint64(_ZERO)) & (size > 1)
    if leading_zero | ((digits | digits + _SIXES) & _HIGH_HALVES != 0):
        return PADDING
    # Each product joins neighbours: digits into pairs, pairs into fours, and fours into one.
    digits = digits * uint64(10 * 2**8 + 1) >> uint64(8) & uint64(0x00FF00FF00FF00FF)
    digits = digits * uint64(100 * 2**16 + 1) >> uint64(16) & uint64(0x0000FFFF0000FFFF)
    return int64(digits * uint64(10_000 * 2**32 + 1) >> uint64(32))


@inline
def _integer(text: np.ndarray, start: int, stop: int) -> int:
    """The value of `0|-?[1-9][0-9]*` if it is an int64 that is not reserved, else PADDING."""
    negative = text[uint64(start)] == _MINUS
    first = start + negative
    # Eight bytes at once rule out nearly all hexadecimal IDs, without a branch for each byte.
    if stop - first >= 8 and _word(text, first, 8) & _HIGH_HALVES != _DIGIT_HALVES:
        return PADDING
    if not 0 < stop - first <= 19 or (text[uint64(first)] == _ZERO and stop - start > 1):
        return PADDING
    value = uint64(0)
    for at in range(first, stop):
        digit = _word(text, at, 1) - uint64(_ZERO)
        if digit > uint64(9):
            return PADDING
        value = value * uint64(10) + digit
    if value > uint64(2**63 - 1 - negative):
        return PADDING
    return -int64(value) if negative else int64(value)


@inline
def _spells(text: np.ndarray, start: int, stop: int, word: np.ndarray) -> bool:
    if stop - start != len(word):
        return False
    for at in range(len(word)):  # noqa: SIM110 (Numba has no generators)
        if text[start + at] | 32 != word[at]:
            return False
    return True


@inline
def _whole_part(text: np.ndarray, start: int, stop: int) -> int:
    """The 7 of `7.0` or `7.00` while a float holds it exactly, else PADDING."""
    point = stop - 1
    while point > start and text[point] == _ZERO:
        point -= 1
    if point in (start, stop - 1) or text[point] != _POINT:
        return PADDING
    value = _integer(text, start, point)
    return value if -(2**53) < value < 2**53 else PADDING


@inline
def unreserved(key: int) -> int:
    """Move a hash off the two reserved keys."""
    return key + 2 if key <= MISSING else key


@inline
def _written_key(text: np.ndarray, start: int, stop: int, whole: bool) -> int:
    if start == stop:
        return MISSING
    short = stop - start <= 8 and start + 8 <= len(text)
    key = _short_integer(text, start, stop - start) if short else PADDING
    if key == PADDING:
        key = _integer(text, start, stop)
    if key == PADDING and whole:
        key = _whole_part(text, start, stop)
    if key != PADDING:
        return key
    if _spells(text, start, stop, _TRUE):
        return _TRUE_KEY
    if _spells(text, start, stop, _FALSE):
        return _FALSE_KEY
    return unreserved(int64(_xxh64(text, start, stop)))


@inline
def by_rule(key: int, rule: int) -> int:
    """The key of an integer or a truth value, in a column that takes one for the other."""
    if rule == BY_VALUE and key in (_TRUE_KEY, _FALSE_KEY):
        return int64(key == _TRUE_KEY)
    if rule == AS_BOOLEAN and 0 <= key <= 1:
        return _TRUE_KEY if key else _FALSE_KEY
    return key


@inline
def text_key(text: np.ndarray, start: int, stop: int, rule: int) -> int:
    """The key of `text[start:stop]`."""
    return by_rule(_written_key(text, start, stop, rule != AS_WRITTEN), rule)


@serial
def text_keys(text: np.ndarray, offsets: np.ndarray, rule: int, keys: np.ndarray) -> None:
    """Fill `keys` for the strings of an Arrow array."""
    for row in range(len(keys)):
        prefetch(offsets, row + _AHEAD)
        prefetch(text, offsets[row] + 8 * _AHEAD)
        keys[row] = text_key(text, int64(offsets[row]), int64(offsets[row + 1]), rule)


@inline
def _is_odd_number(text: np.ndarray, start: int, stop: int, key: int, whole: bool) -> bool:
    """Whether a cell may be a number that has a plainer spelling, or that has lost digits."""
    for at in range(start, stop):
        byte = text[at]
        if byte in (_COMMA, _SPACE, _PLUS) or byte > 127:
            return True
        if byte == _POINT:
            if at == stop - 2 and -(2**53) < key < 2**53:
                return False
            if whole or text[stop - 1] == _ZERO or at == stop - 4:
                return True
    return False


@serial
def joined_keys(text: np.ndarray, cells: int, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys of cells that each end in CELL_END, and where each cell's keys start and end.

    `kinds[column]` is a `KIND`. A list's items end in ITEM_END. Both results are empty if a cell
    holds a mark, or is an odd spelling in a column of numbers.
    """
    keys = np.empty(len(text), np.int64)
    ends = np.zeros(cells + 1, np.int64)
    start = count = cell = column = 0
    for at in range(len(text)):
        byte = text[at]
        if byte != CELL_END and byte != ITEM_END:
            continue
        kind = kinds[column]
        if cell == cells or (byte == ITEM_END and not kind["is_list"]):
            return keys[:0], ends[:0]
        if kind["is_list"] == (byte == ITEM_END):
            keys[count] = text_key(text, start, at, kind["rule"])
            if kind["numbers"] and _is_odd_number(text, start, at, keys[count], kind["whole"]):
                return keys[:0], ends[:0]
            count += 1
        start = at + 1
        if byte == CELL_END:
            cell += 1
            column = column + 1 if column + 1 < len(kinds) else 0
            ends[cell] = count
    return keys[:count], ends


@serial
def mixed(keys: np.ndarray) -> np.ndarray:
    """`mix` of each int64 key, as uint64."""
    out = np.empty(len(keys), np.uint64)
    for at in range(len(keys)):
        out[at] = mix(uint64(keys[at]))
    return out


@inline
def cross(left: int, right: int) -> int:
    """One key for an ordered pair of keys."""
    return unreserved(int64(mix(mix(uint64(left) + _P1) + uint64(right))))


@serial
def crossed(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`cross` of each pair."""
    out = np.empty(len(left), np.int64)
    for at in range(len(left)):
        out[at] = cross(left[at], right[at])
    return out
