"""From the chunks of a log to one dictionary, and to examples whose IDs are its codes."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from leanrec.data.counts import Counts, trim
from leanrec.data.dictionary import RARE, Dictionary
from leanrec.data.examples import Examples, Ragged
from leanrec.data.sample import Sample
from leanrec.data.scan import Chunk
from leanrec.data.schema import Field, Schema
from leanrec.data.sources import in_column
from leanrec.kernels.batches import translate
from leanrec.kernels.hashing import crossed
from leanrec.storage.keyindex import KeyIndex
from leanrec.team import Team

_SLACK = 3  # IDs that are counted, for each that can be admitted


def _fields(
    schema: Schema, chunk: Chunk
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray | None]]:
    """For each field: its vocabulary, some keys, each cell's place among them, and list offsets."""
    features = {feature.name: feature for feature in schema.columns}

    def keyed(name: str, part: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        column, feature = chunk[name], features[name]
        as_scanned = feature.role in ("categorical", "list") and not feature.whole
        with in_column(name):
            keys = column.keys if as_scanned else feature.keys(column.cells)[part]
        return keys, column.codes, column.offsets

    for owner, field in zip(schema.layout.owners, schema.fields, strict=True):
        if len(field.columns) == 1:
            yield owner, *keyed(field.columns[0], field.part)
        else:
            pair = (keys[codes] for keys, codes, _ in (keyed(name, 0) for name in field.columns))
            yield owner, crossed(*pair), np.arange(chunk.rows, dtype=np.int32), None


def hashed(schema: Schema, sample: Sample) -> list[bool]:
    """Which vocabularies hold hashed text, and not integers only."""
    features = {feature.name: feature for feature in schema.columns}

    def holds_text(field: Field) -> bool:
        feature, cells = features[field.columns[0]], sample.columns[field.columns[0]].cells
        long = (pc.max(pc.binary_length(cells)).as_py() or 0) > 19
        ids = feature.role in ("categorical", "list")
        return len(field.columns) > 1 or (ids and (long or not feature.whole))

    return [any(map(holds_text, fields)) for fields in schema.vocabularies]


def admit(
    schema: Schema,
    chunks: Iterable[tuple[Chunk, np.ndarray]],
    known: Sequence[tuple[np.ndarray, np.ndarray]],
    least: int,
    most: int,
    team: Team,
) -> list[np.ndarray]:
    """Each vocabulary's keys that occur `least` times or more: at `most` the most frequent.

    Each chunk comes with a mask of its training rows. `known` are keys and counts to start from.
    """
    counts = [Counts() for _ in schema.vocabularies]
    for own, (keys, earlier) in zip(counts, known, strict=False):
        own.add(keys, earlier / team.size)
    for chunk, training in chunks:
        for owner, keys, codes, offsets in _fields(schema, chunk):
            held = ~training if offsets is None else np.repeat(~training, np.diff(offsets))
            found = np.bincount(codes, minlength=len(keys))
            counts[owner].add(keys, found - np.bincount(codes[held], minlength=len(keys)))
        trim(counts, _SLACK * most, _SLACK * most // 2)
    if team.size > 1:
        trim(counts, _SLACK * most // team.size)
    for own in counts:
        own.merge(team)
        own.keep(own.sums[0] >= least)
    trim(counts, most)
    return [own.keys for own in counts]


class Numbering:
    """Gives the admitted keys their codes. Each vocabulary's first code stands for all others."""

    def __init__(self, schema: Schema, admitted: list[np.ndarray], hashed: Sequence[bool]) -> None:
        self._schema, self._index = schema, KeyIndex.build(admitted, [False] * len(admitted))
        every, bounds = np.concatenate(admitted), np.cumsum([0, *map(len, admitted)])
        keys = np.full(self._index.rows, RARE)
        keys[self._index.find(every, bounds)] = every
        self.dictionary = Dictionary(keys, np.zeros(len(keys)), self._index.starts, hashed)
        """Its counts are still zero."""

    def codes(self, owner: int, keys: np.ndarray) -> np.ndarray:
        """The int32 codes of one vocabulary's keys."""
        return self._index.find_in(owner, keys).astype(np.int32)

    def examples(self, chunk: Chunk) -> Examples:
        """The chunk's rows, without their labels."""
        fields: list[np.ndarray | Ragged] = []
        for owner, keys, places, offsets in _fields(self._schema, chunk):
            codes = translate(self.codes(owner, keys), places)
            fields.append(codes if offsets is None else Ragged(codes, offsets))
        columns = ((feature, chunk[feature.name]) for feature in self._schema.continuous_columns)
        numbers = [one.continuous(one.values(own.cells))[own.codes] for one, own in columns]
        return Examples.of(self._schema.layout, fields, numbers)
