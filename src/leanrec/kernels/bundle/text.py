"""Numbers, times and durations as text. Each reader also says whether it could read its cell.

They read the usual spellings as `features` does, and refuse the others.
"""

from typing import NamedTuple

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
WORD_BASE = 131
_LETTER_P = ord("p")
_DAY = 86_400e9  # nanoseconds


class Words(NamedTuple):
    """Words that stand for numbers. A word's key is its small letters as digits of WORD_BASE."""

    keys: np.ndarray
    meanings: np.ndarray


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


@serial
def meaning(words: Words, text: np.ndarray, start: int, stop: int) -> tuple[float, bool]:
    """Of one of the words, in any letter case."""
    key = 0
    for at in range(start, stop):
        byte = int64(text[at])
        if not SPACE < byte < 127 or at > start + 12:
            return 0.0, False
        key = key * WORD_BASE + byte + LOWER_CASE * (65 <= byte <= 90)
    for at in range(len(words.keys)):
        if words.keys[at] == key:
            return words.meanings[at], True
    return 0.0, False


@inline
def _number_end(text: np.ndarray, at: int, stop: int) -> int:
    """Where `90` or `1.5` from `at` ends."""
    end = digits_end(text, at, stop)
    if end > at and byte_at(text, end, stop) == POINT and is_digit(byte_at(text, end + 1, stop)):
        return digits_end(text, end + 1, stop)
    return end


@inline
def _clock_nanoseconds(units: Words, text: np.ndarray, at: int, stop: int) -> tuple[float, bool]:
    """Of `0:01:30.5`, after any `2 days, ` or `-1 days +`."""
    first = at + (byte_at(text, at, stop) == MINUS)
    end = digits_end(text, first, stop)
    days = 0.0
    if end > first and byte_at(text, end, stop) == SPACE:
        days = decimal(text, at, end, 0)[0]
        at = end + 4 + (byte_at(text, end + 4, stop) | LOWER_CASE == 115)  # day or days
        if at >= stop or meaning(units, text, end + 1, at)[0] != _DAY:
            return 0.0, False
        at += text[at] == COMMA
        if byte_at(text, at, stop) != SPACE:
            return 0.0, False
        at += 1 + (byte_at(text, at + 1, stop) == PLUS)
    is_negative = byte_at(text, at, stop) == MINUS
    at += is_negative
    end = digits_end(text, at, stop)
    minutes = _two_digits(text, end + 1, stop)
    is_read = end > at and byte_at(text, end, stop) == byte_at(text, end + 3, stop) == COLON
    is_read &= 0 <= minutes < 60 and 0 <= _two_digits(text, end + 4, stop) < 60
    if (
        not is_read
        or _number_end(text, end + 5, stop) != stop
        or is_digit(byte_at(text, end + 6, stop))
    ):
        return 0.0, False
    hours = decimal(text, at, end, 0)[0]
    clock = (hours * 60 + minutes) * 60e9 + decimal(text, end + 4, stop, 0)[0] * 1e9
    return days * _DAY + (-clock if is_negative else clock), True


@inline
def _counted_nanoseconds(units: Words, text: np.ndarray, at: int, stop: int) -> tuple[float, bool]:
    """Of `90s`, `1h 30min` or `P1DT2H`. The units must shrink."""
    is_negative = byte_at(text, at, stop) == MINUS
    at += is_negative
    at += byte_at(text, at, stop) | LOWER_CASE == _LETTER_P
    total = 0.0
    larger = np.inf
    while at < stop:
        at += text[at] | LOWER_CASE == _LETTER_T | LOWER_CASE
        end = _number_end(text, at, stop)
        amount, is_read = decimal(text, at, end, 0)
        first = at = end + (byte_at(text, end, stop) == SPACE)
        while 97 <= byte_at(text, at, stop) | LOWER_CASE <= 122:
            at += 1
        at -= at > first and text[at - 1] | LOWER_CASE == _LETTER_T | LOWER_CASE
        size, is_unit = meaning(units, text, first, at)
        if not (is_read and is_unit and size < larger):
            return 0.0, False
        total += amount * size
        larger = size
        at += byte_at(text, at, stop) == SPACE
    return -total if is_negative else total, larger < np.inf


@serial
def duration_seconds(units: Words, text: np.ndarray, start: int, stop: int) -> tuple[float, bool]:
    """`units` has the nanoseconds of each."""
    nanoseconds, is_read = _clock_nanoseconds(units, text, start, stop)
    if not is_read:
        nanoseconds, is_read = _counted_nanoseconds(units, text, start, stop)
    return np.rint(nanoseconds) / 1e9 + 0.0, is_read
