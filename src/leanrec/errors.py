"""The errors that a user can mend. The command prints their message and exits 2."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class LeanRecError(ValueError):
    """Something is wrong with the data, the options or a file. The message says what to do."""


class DataError(LeanRecError):
    """The rows cannot be read, or cannot be used as asked."""


class OptionError(LeanRecError):
    """An option is unknown, malformed or at odds with another."""


class ModelFileError(LeanRecError):
    """A model file is missing, damaged or from a newer release."""


class BudgetError(LeanRecError):
    """No model of the kind asked for fits the budget. `smallest` is a budget that can be met."""

    def __init__(
        self,
        budget: int,
        smallest: int,
        mend: str = "Raise --budget, or drop columns with --ignore.",
    ) -> None:
        super().__init__(budget, smallest, mend)
        self.budget = budget
        self.smallest = smallest
        self._mend = mend

    def __str__(self) -> str:
        return (
            f"A budget of {self.budget:,} bytes cannot be met: the smallest budget for these "
            f"columns and options is {self.smallest} bytes. {self._mend}"
        )


class MissingExtraError(LeanRecError, ImportError):
    """An optional part of leanrec is not installed."""


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Around the imports of an optional part, to say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}, which comes with leanrec's `{name}` extra. Install that: "
            f"pip install 'leanrec[{name}]'"
        ) from None


def choices(given: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    names = list(known)
    if nearest := get_close_matches(given, names, n=1, cutoff=0.75):
        return f"Did you mean {nearest[0]!r}?"
    more = f" and {len(names) - 40} more" if len(names) > 40 else ""
    return f"Choose from: {', '.join(names[:40])}{more}." if names else "There are none."
