"""An adaptive binary arithmetic coder, for data too short for deflate's tables to pay.

A bit's probability comes from the counts of the bits that came in the same context. All the
arithmetic is on integers, so every machine finds the same probabilities.
"""

import numpy as np
from numba import int64

from leanrec.kernels.compiler.jit import serial

_WORD = 2**32 - 1
_EARLIER_BITS = 3
_FORGET = 160  # counts are halved once both pass this, so that they follow a change


@serial
def code(plain: np.ndarray, coded: np.ndarray, by_byte: bool, decodes: bool) -> int:
    """Fill `coded` from `plain` as far as it has room, or the reverse. Gives the code's length.

    A bit's context is the higher bits of its byte or, unless `by_byte`, the last few of the stream.
    """
    counts = np.zeros((256, 2), np.int64)
    low = context = length = window = 0
    high = _WORD
    for at in range(4):
        window = window << 8 | (coded[at] if at < len(coded) else 0)
    for at in range(len(plain)):
        byte = 0 if decodes else int64(plain[at])
        context = 1 if by_byte else context
        for place in range(8):
            shift = 7 - place if by_byte else place
            zeros, ones = counts[context]
            middle = low + (high - low) * (4 * ones + 1) // (4 * (zeros + ones) + 2)
            bit = int64(window <= middle) if decodes else byte >> shift & 1
            byte |= bit << shift
            counts[context, bit] += 1
            if min(zeros, ones) > _FORGET:
                counts[context, 0] >>= 1
                counts[context, 1] >>= 1
            context = (context << 1 | bit) & (255 if by_byte else 2**_EARLIER_BITS - 1)
            low, high = (low, middle) if bit else (middle + 1, high)
            while low >> 24 == high >> 24:
                if not decodes and length < len(coded):
                    coded[length] = low >> 24
                length += 1
                window = window << 8 & _WORD | (coded[length + 3] if length + 3 < len(coded) else 0)
                low = low << 8 & _WORD
                high = high << 8 & _WORD | 255
        plain[at] = byte
    if not decodes and length < len(coded):
        coded[length] = high >> 24  # followed by zeros, it lies between the two
    return length + 1
