"""Numbers and times that are written as text. Each function says whether it could read its cell.

They read the usual spellings as `features.cells` and `features.times` do, and refuse the others.
"""

import numpy as np
from numba import int64

from leanrec.kernels.compiler.jit import inline, serial
from leanrec.kernels.ids.moments import civil_seconds

PLUS, COMMA, MINUS, POINT, ZERO, COLON, SPACE, LETTER_E, _LETTER_T, _LETTER_Z = b"+,-.0: eTZ"
LOWER_CASE = 32
"""The bit that makes an ASCII letter small."""
_LIMB = 59  # bits, so that ten times a limb fits an int64
_MASK = 2**_LIMB - 1
_MOST_POWER = 400  # of ten, past which every number is 0 or infinite


@inline
def byte_at(text: np.ndarray, at: int, stop: int) -> int:
    """0 from `stop` on."""
    return int64(text[np.uint64(at)]) if at < stop else 0


@inline
def is_digit(byte: int) -> bool:
    return ZERO <= byte <= ZERO + 9


@serial
def digits_end(text: np.ndarray, at: int, stop: int) -> int:
    """Where a run of digits from `at` ends."""
    while is_digit(byte_at(text, at, stop)):
        at += 1
    return at


@inline
def _times_ten(high: int, low: int, digit: int) -> tuple[int, int]:
    low = low * 10 + digit
    return high * 10 + (low >> _LIMB), low & _MASK


@serial
def _nearest(high: int, low: int, power: int) -> float:
    """The float nearest to two limbs times `10 ** power`.

    A bucket's edge is often a value of the data, so the last bit counts.
    """
    if high == 0 and low < 2**53 and abs(power) <= 22:  # both sides are exact
        ten = 1.0
        for _ in range(abs(power)):
            ten *= 10
        return low * ten if power > 0 else low / ten
    twos = _LIMB
    while high | low:
        while high <= _MASK >> 1:
            high = high << 1 | low >> (_LIMB - 1)
            low = low << 1 & _MASK
            twos -= 1
        while high > _MASK:
            low = low >> 1 | (high & 1) << (_LIMB - 1)
            high >>= 1
            twos += 1
        if power == 0:
            break
        if power > 0:
            high, low = _times_ten(high, low, 0)
            power -= 1
        else:
            low = (low + (high % 10 << _LIMB)) // 10
            high //= 10
            power += 1
    value = float(high | (low != 0))
    for _ in range(abs(twos)):
        value *= 2.0 if twos > 0 else 0.5
    return value


@serial
def decimal(text: np.ndarray, start: int, stop: int, grouping: int) -> tuple[float, bool]:
    """Such as `-12.5`, `12,5` or `1e-3`. `grouping` holds marks that may stand before thousands.

    It has 1 for the point and 2 for the comma. With such a mark, `1.234` is refused.
    """
    sign = byte_at(text, start, stop)
    first = start + (sign in (PLUS, MINUS))
    end = mark_at = digits_end(text, first, stop)
    mark = byte_at(text, mark_at, stop)
    if mark in (POINT, COMMA):
        end = digits_end(text, mark_at + 1, stop)
        like_thousands = 0 < mark_at - first <= 3 and stop == end == mark_at + 4
        if like_thousands and text[first] != ZERO and grouping & (1 if mark == POINT else 2):
            return 0.0, False
    high = low = power = 0
    for at in range(first, end):
        if at != mark_at:
            has_room = high <= _MASK >> 4
            if has_room:
                high, low = _times_ten(high, low, text[at] - ZERO)
            power += int64(not has_room) - int64(at > mark_at)
    is_read = end - first > (end > mark_at)
    if byte_at(text, end, stop) | LOWER_CASE == LETTER_E:
        exponent_sign = byte_at(text, end + 1, stop)
        first = end + 1 + (exponent_sign in (PLUS, MINUS))
        end = digits_end(text, first, stop)
        is_read &= end > first
        exponent = 0
        for at in range(first, end):
            exponent = min(exponent * 10 + text[at] - ZERO, 10**9)
        power += -exponent if exponent_sign == MINUS else exponent
    value = _nearest(high, low, min(max(power, -_MOST_POWER), _MOST_POWER))
    return -value if sign == MINUS else value, is_read and end == stop


@serial
def _two_digits(text: np.ndarray, at: int, stop: int) -> int:
    """Anything else gives a number that spoils any date or clock of which it is a part."""
    if digits_end(text, at, stop) < at + 2:
        return -(10**10)
    return (text[at] - ZERO) * 10 + text[at + 1] - ZERO


@serial
def iso_seconds(text: np.ndarray, start: int, stop: int) -> tuple[float, bool]:
    """Of `2024-03-31`, with any `T17:45`, `:00`, `.250`, and `Z` or `+02:00`, as whole seconds."""
    date = 0
    for offset in (0, 2, 5, 8):
        date = date * 100 + _two_digits(text, start + offset, stop)
    is_read = byte_at(text, start + 4, stop) == byte_at(text, start + 7, stop) == MINUS
    at = start + 10
    clock = ahead = 0
    if byte_at(text, at, stop) in (_LETTER_T, SPACE) and byte_at(text, at + 3, stop) == COLON:
        clock = _two_digits(text, at + 1, stop) * 10_000 + _two_digits(text, at + 4, stop) * 100
        at += 6
        if byte_at(text, at, stop) == COLON:
            clock += _two_digits(text, at + 1, stop)
            at += 3
            if byte_at(text, at, stop) == POINT and is_digit(byte_at(text, at + 1, stop)):
                at = digits_end(text, at + 1, stop)
        sign = byte_at(text, at, stop)
        at += sign == _LETTER_Z
        if sign in (PLUS, MINUS):
            hours = _two_digits(text, at + 1, stop)
            minutes = 0
            at += 3
            if at < stop:
                at += text[at] == COLON
                minutes = _two_digits(text, at, stop)
                at += 2
            is_read &= 0 <= hours < 24 and 0 <= minutes < 60
            ahead = (hours * 60 + minutes) * (60 if sign == PLUS else -60)
    seconds = civil_seconds(date, clock) - ahead
    return seconds, is_read and at == stop and clock >= 0 and not np.isnan(seconds)
