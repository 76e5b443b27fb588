"""libFM (`label index:value ...`) and libffm (`label field:index:value ...`) files, as columns.

| Column | Holds |
|---|---|
| `field3_id`, `field3_ids` | libffm: the index, or the indices, of field 3 |
| `field3of10_id` | libFM: the third lowest of a row's 10 indices |
| `feature_ids` | libFM: all of a row's indices |
| `value3` | The value of field 3 in libffm, or of index 3 in libFM |

A name says how to fill its column, so a model reads any such file as it read its first.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.io.delimited import MAX_LINE_BYTES, open_text
from leanrec.stores import (
    Location,
)

MOST_VALUES = 500

_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?"
_LINES = [
    rf"^(?:[^\s:,]+)?(?:\s+qid:\d{{1,18}})?(?:(?:^|\s+){field}\d{{1,18}}:{_NUMBER})*$"
    for field in ("", r"\d{1,3}:")
]
_COLUMN = re.compile(r"field(\d+)(?:of(\d+))?_id(s?)|feature_ids|value(\d+)|qid")
_BLOCK = 4_000_000


def looks_like(line: str) -> bool:
    """Whether a line has pairs such as `3:1`, in one of the two formats."""
    line = line.partition("#")[0].strip("\ufeff \t\r\n")
    return line.count(":") > 1 and any(re.match(form, line, re.ASCII) for form in _LINES)


@dataclass
class _Block:
    """Some lines. Entry `n` is in row `rows[n]`, and each row's entries are in order of index."""

    where: Location
    lines: np.ndarray
    labels: pa.Array
    queries: pa.Array
    rows: np.ndarray
    fields: np.ndarray | None
    indices: np.ndarray
    values: np.ndarray

    def counts(self, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.bincount(self.rows[chosen], minlength=len(self.lines))

    def refuse(self, rows: np.ndarray, cause: str) -> None:
        if rows.any():
            line = self.lines[rows.argmax()]
            raise DataError(f"{self.where}, line {line}: {cause}. Mend or remove the row.")

    def column(self, name: str) -> pa.Array:
        if not (match := _COLUMN.fullmatch(name)):
            return self.labels
        if name == "qid":
            return self.queries
        field, of, many, valued = match.groups()
        if valued:
            chosen = (self.indices if self.fields is None else self.fields) == int(valued)
            return pa.array(np.bincount(self.rows[chosen], self.values[chosen], len(self.lines)))
        if (self.fields is not None) != bool(field and not of):
            self.refuse(self.counts() > 0, "libFM and libffm rows cannot be mixed")
        if of:
            self.refuse(self.counts() != int(of), f"the row does not have {of} features")
            return pa.array(self.indices[int(field) - 1 :: int(of)])
        chosen = self.values != 0
        if field and self.fields is not None:
            chosen &= self.fields == int(field)
        counts = self.counts(chosen)
        indices = self.indices[chosen]
        if many or not field:
            return pa.LargeListArray.from_arrays(np.r_[0, counts.cumsum()], indices)
        self.refuse(counts > 1, f"field {field} has several features, and had one in training")
        return pa.array(indices).take(pa.array(counts.cumsum() - 1, mask=counts == 0))


def _parse(path: Location, texts: list[str], first: int) -> _Block:
    words = pc.replace_substring_regex(pa.array(texts, pa.large_string()), r"#.*", "")
    words = pc.utf8_trim(words, "\ufeff \t\r\n")
    filled = pc.not_equal(words, "")
    words = words.filter(filled)
    lines = first + np.flatnonzero(filled)
    forms = [pc.match_substring_regex(words, form).to_numpy(False) for form in _LINES]
    with_fields = bool(forms[1].sum() > forms[0].sum())
    head = pc.extract_regex(words, r"^(?:(?P<label>[^\s:]+)(?:\s+|$))?(?:qid:(?P<qid>\d+))?")
    block = _Block(path, lines, *head.flatten(), *np.empty((4, 0), np.int64))
    form = "label field:index:value ..." if with_fields else "label index:value ..."
    block.refuse(~forms[with_fields], f"the row is not of the form `{form}`")
    tokens = pc.ascii_split_whitespace(words)
    rows = pc.list_parent_indices(tokens)
    tokens = pc.list_flatten(tokens)
    pairs = pc.match_substring_regex(tokens, r"^\d+:")
    rows = rows.filter(pairs).to_numpy()
    parts = pc.split_pattern(tokens.filter(pairs), ":")
    *fields, indices, values = (pc.list_element(parts, at) for at in range(3 if with_fields else 2))
    indices = indices.cast(pa.int64()).to_numpy()
    order = np.lexsort((indices, rows))
    block.rows = rows[order]
    block.indices = indices[order]
    block.values = values.cast(pa.float64()).to_numpy()[order]
    block.fields = fields[0].cast(pa.int64()).to_numpy()[order] if fields else None
    return block


def _blocks(path: Location, encoding: str | None) -> Iterator[_Block]:
    with open_text(path, encoding, newline=None) as stream:
        line = 1
        while text := stream.read(_BLOCK):
            rest = stream.readline(MAX_LINE_BYTES)
            texts = (text + rest).removesuffix("\n").split("\n")
            if len(rest) == MAX_LINE_BYTES or max(map(len, texts)) > MAX_LINE_BYTES:
                line += int(np.argmax([len(one) for one in texts]))
                raise DataError(f"{path}, line {line}: the row is over {MAX_LINE_BYTES:,} bytes.")
            yield _parse(path, texts, line)
            line += len(texts)


def names(
    paths: Sequence[Location], wanted: Sequence[str], label: str, encoding: str | None
) -> list[str]:
    """The columns that a model wants, or else those that hold all that the files say."""
    known = [name for name in wanted if _COLUMN.fullmatch(name)]
    if label not in wanted[:1] and any(name.startswith(("field", "feature")) for name in known):
        return list(dict.fromkeys([label, *known, "qid"]))
    most: dict[int, int] = {}  # of each field's entries in one row
    valued: set[int] = set()
    ranges = []  # of the indices at each place
    queries = False
    for block in (block for path in paths for block in _blocks(path, encoding) if len(block.lines)):
        queries |= pc.any(pc.not_equal(block.queries, "")).as_py()
        numbers = block.indices if block.fields is None else block.fields
        valued.update(np.unique(numbers[block.values != 1]).tolist())
        if len(valued) > MOST_VALUES:
            raise DataError(
                f"In {block.where}, over {MOST_VALUES} features have values other than 1, and each "
                "would become a numeric column. Set the values of IDs to 1."
            )
        if block.fields is not None:
            for field in np.unique(block.fields).tolist():
                most[field] = max(most.get(field, 0), block.counts(block.fields == field).max())
        elif np.ptp(block.counts()) == 0:
            places = block.indices.reshape(len(block.lines), len(block.indices) // len(block.lines))
            ranges += [places.min(0), places.max(0)]
        else:
            ranges += [np.empty(0)]
    ids = [f"field{field}_{'ids' if most[field] > 1 else 'id'}" for field in sorted(most)]
    if not ids:
        count = len(ranges[0]) if len({len(one) for one in ranges}) == 1 else 0
        # The places are fields if no index is ever at two of them.
        apart = 0 < count <= MOST_VALUES and (np.max(ranges, 0)[:-1] < np.min(ranges, 0)[1:]).all()
        ids = [f"field{at + 1}of{count}_id" for at in range(count)] if apart else ["feature_ids"]
    columns = [label, *ids, *(f"value{number}" for number in sorted(valued))]
    return [*columns, "qid"] if queries else columns


def read(path: Location, columns: Sequence[str], encoding: str | None) -> Iterator[pa.RecordBatch]:
    """The columns, in batches. One that this module does not name is the label."""
    for block in _blocks(path, encoding):
        yield pa.record_batch([block.column(name) for name in columns], list(columns))
