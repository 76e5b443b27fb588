"""The two classes of a label column."""

from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict

from leanrec.errors import DataError
from leanrec.features import cells as reading

_POSITIVE = ("1", "true", "yes", "t", "y")
_NEGATIVE = ("0", "-1", "false", "no", "f", "n")


def _spelling(cells: pa.Array) -> pa.Array:
    """One spelling for ` Yes` and `yes`, and for `+1`, `1.0` and `1`."""
    words = pc.utf8_lower(pc.utf8_trim_whitespace(reading.text(cells)))
    return pc.replace_substring_regex(words, r"^\+?(-?\d+)([.,]0*)?$", r"\1")


def _listing(values: list[str]) -> str:
    more = ", ..." if len(values) > 6 else ""
    return ", ".join(repr(value[:40]) for value in values[:6]) + more


class Label(BaseModel):
    """A label column."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    positive: str = "1"
    negative: str = "0"

    @classmethod
    def infer(cls, name: str, cells: pa.Array, positive: str | None) -> Self:
        """The label whose distinct values are `cells`."""
        values = sorted(set(_spelling(cells).to_pylist()))
        if positive is None and values and set(values) <= {*_POSITIVE, *_NEGATIVE}:
            classes = {"1" if value in _POSITIVE else "0" for value in values}
            if len(classes) == 2 and not {"-1", "0"} <= set(values):
                return cls(name=name)
        if len(values) < 2:
            found = f"only one class, {_listing(values)}" if values else "no values"
            raise DataError(f"it has {found}, and a label needs two. Check --label and the data")
        if len(values) > 2:
            raise DataError(
                f"it has {len(values):,} classes ({_listing(values)}), and a label must have two. "
                "Check --label, or map the values to 0 and 1"
            )
        chosen = _spelling(pa.array([positive or ""]))[0].as_py()
        if chosen not in values:
            raise DataError(f"its classes are {_listing(values)}. Name one with --positive")
        return cls(name=name, positive=chosen, negative=values[values[0] == chosen])

    def read(self, cells: pa.Array) -> np.ndarray:
        """float32: 1 for a positive and 0 for a negative."""
        distinct = reading.text(cells).dictionary_encode()
        meanings: dict[str, int] = {}
        for spellings, opposites in ((_POSITIVE, _NEGATIVE), (_NEGATIVE, _POSITIVE)):
            if self.positive in spellings and self.negative in opposites:
                meanings |= dict.fromkeys(spellings, 1) | dict.fromkeys(opposites, 0)
        meanings |= {self.positive: 1, self.negative: 0}
        words = _spelling(distinct.dictionary).to_pylist()
        if unknown := [word for word in words if word not in meanings]:
            raise DataError(
                f"{unknown[0][:40]!r} is neither of the label's classes, "
                f"{self.negative!r} and {self.positive!r}"
            )
        return np.array([meanings[word] for word in words], np.float32)[distinct.indices.to_numpy()]
