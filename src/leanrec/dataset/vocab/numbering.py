"""From the chunks of a log to one vocabulary, and to examples whose IDs are its codes."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from leanrec.dataset.sample import Sample
from leanrec.dataset.scan import Chunk
from leanrec.dataset.vocab.admission import Census
from leanrec.dataset.vocab.counts import Counts
from leanrec.dataset.vocab.vocabulary import RARE, Vocabulary
from leanrec.features.cells import in_column
from leanrec.features.examples import Examples, Ragged
from leanrec.features.fields import combined_keys
from leanrec.features.schema import Field, Schema
from leanrec.kernels.compiler.jit import in_parallel
from leanrec.kernels.data.batches import count_ids, pick_codes
from leanrec.storage.keyindex import KeyIndex


class _Cells(NamedTuple):
    """A field of a chunk: some keys, each cell as a place among them, and any list offsets."""

    keys: np.ndarray
    places: np.ndarray
    offsets: np.ndarray | None


def _cells(schema: Schema, chunk: Chunk, field: Field) -> _Cells:
    columns = []
    for name in field.columns:
        column = chunk[name]
        with in_column(name):
            keys = schema.by_name[name].keys(column.cells)[field.part]
        columns.append(_Cells(keys, column.codes, column.offsets))
    if len(columns) == 1:
        return columns[0]
    keys = combined_keys([cells.keys[cells.places] for cells in columns])
    return _Cells(keys, np.arange(chunk.rows, dtype=np.int32), None)


def _count(
    schema: Schema, chunk: Chunk, held: np.ndarray, counts: list[Counts], vocab: int
) -> None:
    """Count a vocabulary's keys in all but the `held` rows."""
    for field in schema.vocabularies[vocab]:
        keys, codes, offsets = _cells(schema, chunk, field)
        left_out = codes[held] if offsets is None else Ragged(codes, offsets).take(held).items
        found, spare = np.zeros((2, len(keys)))
        count_ids(codes, found)
        count_ids(left_out, spare)
        counts[vocab].add(keys, found - spare)


def hashed(schema: Schema, sample: Sample) -> list[bool]:
    """Which vocabularies hold hashed text, and not integers only."""

    def holds_text(field: Field) -> bool:
        feature = schema.by_name[field.columns[0]]
        cells = sample.columns[field.columns[0]].cells
        long = (pc.max(pc.binary_length(cells)).as_py() or 0) > 19
        ids = feature.role in ("categorical", "list")
        return len(field.columns) > 1 or (ids and (long or not feature.whole))

    return [any(map(holds_text, fields)) for fields in schema.vocabularies]


def take_census(
    schema: Schema,
    chunks: Iterable[tuple[Chunk, np.ndarray]],
    known: Iterable[tuple[np.ndarray, np.ndarray]],
    census: Census,
) -> None:
    """Add to the census how often each vocabulary's keys occur.

    Each chunk comes with a mask of its training rows. `known` are keys and counts to start from.
    """
    room = census.room
    for vocab, (keys, earlier) in enumerate(known):
        for first in range(0, len(keys), room):
            own = slice(first, first + room)
            census.counts[vocab].add(keys[own], earlier[own])
            census.make_room()
    for chunk, training in chunks:
        count = partial(_count, schema, chunk, np.flatnonzero(~training), census.counts)
        in_parallel(count, range(len(census.counts)))
        census.make_room()


def _picked(
    rows: np.ndarray, counts: np.ndarray, fields: list[_Cells]
) -> list[np.ndarray | Ragged]:
    """Some rows of one vocabulary's fields, whose keys have been turned into codes."""
    found: list[np.ndarray | Ragged] = []
    for codes, places, offsets in fields:
        if offsets is None:
            found.append(pick_codes(codes, places, rows, counts))
        else:
            items, ends = Ragged(places, offsets).take(rows)
            found.append(Ragged(pick_codes(codes, items, np.arange(len(items)), counts), ends))
    return found


class Numbering:
    """Gives the admitted keys their codes. Each vocabulary's first code stands for all others."""

    def __init__(self, schema: Schema, admitted: list[np.ndarray], hashed: Sequence[bool]) -> None:
        self._schema = schema
        self._index = KeyIndex.build(admitted, [False] * len(admitted))
        keys = np.full(self._index.rows, RARE)
        every = np.concatenate(admitted)
        keys[self._index.find(every, np.cumsum([0, *map(len, admitted)]))] = every
        self.vocabulary = Vocabulary(keys, np.zeros(len(keys)), self._index.starts, hashed)
        """Its counts are still zero."""

    def codes(self, vocab: int, keys: np.ndarray) -> np.ndarray:
        """The int32 codes of one vocabulary's keys."""
        return self._index.find_in(vocab, keys).astype(np.int32)

    def codes_of(self, other: Vocabulary) -> np.ndarray:
        """The int32 code that each of another vocabulary's codes has here."""
        return other.rows(self._index).astype(np.int32)

    def examples(
        self, chunk: Chunk, train: np.ndarray, valid: np.ndarray, counts: np.ndarray
    ) -> list[Examples]:
        """The chunk's rows `train` and `valid`, without labels. The former add to `counts`."""
        schema = self._schema
        layout = schema.layout
        coded: list[list[_Cells]] = [[] for _ in schema.vocabularies]
        for vocab, field in zip(layout.vocabs, schema.fields, strict=True):
            cells = _cells(schema, chunk, field)
            coded[vocab].append(cells._replace(keys=self.codes(vocab, cells.keys)))
        columns = ((feature, chunk[feature.name]) for feature in schema.continuous_columns)
        numbers = [one.continuous(one.values(own.cells))[own.codes] for one, own in columns]
        found = []
        for rows, counted in ((train, counts), (valid, counts[:0])):
            fields = chain(*in_parallel(partial(_picked, rows, counted), coded))
            found.append(Examples.of(layout, list(fields), [values[rows] for values in numbers]))
        return found
