"""Matching the column names that a user gives with those that the data has."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from leanrec.errors import DataError, choices

ID_WORDS = {"id", "ids", "uid", "code", "zip", "zipcode", "key", "sku", "ip", "token", "type"}
ID_WORDS |= {"user", "item", "userid", "itemid", "category"}
_TIME_WORDS = {"ts", "at", "on", "hour", "day", "dt", "when", "epoch", "unix", "utc", "millis"}
_TIME_WORDS |= {"created", "updated", "modified", "t", "tstamp", "moment"}
_TIME_ENDINGS = ("time", "date", "stamp")
_SPAN_WORDS = {"duration", "elapsed", "latency", "spent", "diff", "delta", "gap", "total", "count"}


def typed(name: str) -> tuple[str, str | None]:
    """`user_id:token`, as RecBole's headers have it, as a name and a type."""
    bare, _, kind = name.rpartition(":")
    return (bare, kind) if kind in ("token", "float", "token_seq", "float_seq") else (name, None)


def plain(name: str) -> str:
    """The name without its letter case, its spacing and any RecBole type."""
    return re.sub(r"[\s_]+", "", typed(name)[0]).casefold()


def words(name: str) -> list[str]:
    """The words of `eventTime` or `event_time`, in lower case. There is always one."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)] or [""]


def is_like_a_time(name: str) -> bool:
    """`eventTime`, `ts_ms` and `date_added` are. `time_id` and `time_spent` are not."""
    own = words(name)
    if own[-1] in {*ID_WORDS, "candidate"} or _SPAN_WORDS.intersection(own):
        return False
    return any(word in _TIME_WORDS or word.endswith(_TIME_ENDINGS) for word in own)


def place_of(name: str, columns: Sequence[str]) -> int | None:
    """The position of the first column that may be called `name`, if there is one."""
    wanted = plain(name)
    return next((at for at, column in enumerate(columns) if plain(column) == wanted), None)


def locate(name: str, columns: Sequence[str], where: str) -> int:
    """The position of the column called `name`, exactly or but for letter case and spacing."""
    found = [at for at, column in enumerate(columns) if column == name]
    found = found or [at for at, column in enumerate(columns) if plain(column) == plain(name)]
    if not found:
        raise DataError(f"There is no column {name!r} in {where}. {choices(name, columns)}")
    if len(found) > 1:
        raise DataError(f"{len(found)} columns of {where} are called {name!r}. Rename them.")
    return found[0]


def places_of(names: Iterable[str], columns: Sequence[str], where: str) -> list[int]:
    """`locate` for each of the names, without a search for one that is spelled exactly."""
    counts = Counter(columns)
    exact = {column: at for at, column in enumerate(columns) if counts[column] == 1}
    return [exact[name] if name in exact else locate(name, columns, where) for name in names]


def spellings(names: Iterable[str], columns: Sequence[str], where: str) -> list[str]:
    """The columns' own spelling of each of the names."""
    return [columns[at] for at in places_of(names, columns, where)]
