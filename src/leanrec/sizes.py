"""Byte counts as people write them."""

import re
from decimal import Decimal

from leanrec.errors import OptionError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """Bytes. KB is 1,000 and KiB 1,024."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise OptionError(f"{size!r} is not a size. Write it like 40KB, 1.5MB, 64KiB or 40000.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(size: int) -> str:
    """Such as `39.9 KB`."""
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("KB", 10**3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} B"


def format_figure(value: float | None) -> str:
    """A metric to four decimals, or to five digits if that says more or is shorter."""
    if value is None:
        return "none"
    return f"{value:.4f}" if value == 0 or 0.001 <= abs(value) < 100 else f"{value:.5g}"
