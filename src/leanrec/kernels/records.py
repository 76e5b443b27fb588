"""Checking that delimited text is well formed, which no fast parser does in full."""

import numpy as np

from leanrec.kernels.jit import serial

WELL_FORMED, BAD_QUOTE = 0, -1
_QUOTE, _LF, _CR = b'"\n\r'


@serial
def check_records(text: np.ndarray, separator: int, fields: int) -> tuple[int, int, int]:
    """Walk the whole records at the start of `text`.

    Returns where the well-formed ones end, how many lines they span, and what stopped the walk:
    WELL_FORMED if the text ran out, BAD_QUOTE, or the next record's wrong number of fields.
    """
    done = lines = inner_lines = at = 0
    found = 1
    while at < len(text):
        byte = text[at]
        at += 1
        found += byte == separator
        if byte > _QUOTE:
            continue
        if byte == _QUOTE and (at - 1 == done or text[at - 2] == separator):
            while at + 1 < len(text) and (text[at] != _QUOTE or text[at + 1] == _QUOTE):
                inner_lines += text[at] == _LF
                at += 1 + (text[at] == _QUOTE)
            at += 1
            if at < len(text) and text[at] not in (separator, _LF, _CR):
                return done, lines, BAD_QUOTE
        elif byte == _LF or (byte == _CR and at < len(text) and text[at] != _LF):
            if found != fields and text[done:at].max() > 32:  # a blank line is no record
                return done, lines, found
            done, lines, inner_lines, found = at, lines + inner_lines + 1, 0, 1
    return done, lines, WELL_FORMED
