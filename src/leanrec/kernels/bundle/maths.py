"""The functions that `predict` takes from the C library, which a bundle does without."""

import math

import numpy as np

from leanrec.kernels.compiler.jit import serial

_INVERSE_FACTORIALS = np.array([1 / math.factorial(power) for power in range(13, -1, -1)])
_LOG_2 = math.log(2)


@serial
def exp(value: float) -> float:
    """To 13 digits. The value is first held where the result is a normal float."""
    value = min(max(value, -708.0), 709.0)
    whole = np.rint(value / _LOG_2)
    rest = value - whole * _LOG_2
    series = 0.0
    for factor in _INVERSE_FACTORIALS:
        series = series * rest + factor
    return series * np.int64((np.int64(whole) + 1023) << 52).view(np.float64)


@serial
def log(value: float) -> float:
    """Of a value in (0, 1], as twice the inverse hyperbolic tangent of a small ratio."""
    halvings = 0
    while 0 < value < 0.7:
        value *= 2
        halvings += 1
    ratio = (value - 1) / (value + 1)
    series = 0.0
    for odd in range(23, 0, -2):
        series = series * ratio * ratio + 1 / odd
    return 2 * ratio * series - halvings * _LOG_2


@serial
def _alternating(angle: float, last_power: int) -> float:
    series = 1.0
    for power in range(last_power, 1, -2):
        series = 1 - series * angle * angle / (power * (power - 1))
    return series


@serial
def sin(angle: float) -> float:
    """Of an angle within half a turn of 0."""
    return angle * _alternating(angle, 31)


@serial
def cos(angle: float) -> float:
    """Of an angle within half a turn of 0."""
    return _alternating(angle, 30)
