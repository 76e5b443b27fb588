"""A stage's state between the ranks and rank 0's file, which holds a sharded table whole.

The file has each row's key, so any number of ranks can deal the rows again.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leanrec.distributed.group import SINGLE
from leanrec.distributed.placement import Placement
from leanrec.host import paging
from leanrec.nn import Embedder, Site
from leanrec.nn.methods.table import TableEmbedding
from leanrec.storage.keyindex import KeyIndex
from leanrec.training.checkpoint.stages import State

TABLE = "embedder.layer.table.weight"
"""Its name among a network's weights."""

_KEYS = "rows/keys"
_STARTS = "rows/starts"
_NOTHING = np.empty(0, np.int64)


class KeyedRows:
    """The rows of an embedder's one table, whether it has all of them or a shard."""

    def __init__(self, embedder: Embedder, site: Site) -> None:
        self.weight = embedder.layer.get_parameter("table.weight")
        self.shards = embedder.world or SINGLE
        self._index = embedder.index
        self._site = site
        self._has_fingerprints = site.budgeted and isinstance(embedder.layer, TableEmbedding)
        """Whether the index of the whole table has."""
        vocabs = len(self._index.starts) - 1
        self.whole_shape = vocabs + sum(self.shards.gather(self._index.rows - vocabs)), site.width
        self._keys = paging.stored(self._keys_by_row())  # before the table takes the memory

    def _keys_by_row(self) -> np.ndarray:
        if self.shards.size > 1 or not self._has_fingerprints:
            return self._site.keys_by_row(self._index)
        vocabulary = self._site.dictionary
        order = vocabulary.ranking[::-1]  # a key with no row may match a more frequent one's
        keys = np.zeros(self._index.rows, np.int64)
        keys[vocabulary.rows(self._index)[order]] = vocabulary.keys[order]
        return keys

    def collected(self, state: State, by_row: Sequence[str]) -> State:
        """The state to store, for rank 0. The arrays `by_row` have an entry for each row."""
        notes = state["notes"] | {"by_row": list(by_row), "shards": self.shards.size}
        state = state | {_KEYS: self._keys, _STARTS: self._index.starts, "notes": notes}
        if self.shards.size == 1:
            return state
        placement = Placement.of_shards(self.shards, self._index.starts)
        whole = {name: placement.collect(np.asarray(state[name])) for name in (_KEYS, *by_row)}
        return state | whole | {_STARTS: placement.whole_starts}

    def _with_keys(self, stored: State) -> State:
        """For a file of a release that stored no keys. Its rows are in one process's order."""
        rows, width = self.whole_shape
        own = self.collected({"notes": {}}, ())
        if self.shards.rank:
            return stored
        lossy = [self._has_fingerprints and hashed for hashed in self._site.dictionary.hashed]
        _, sources = KeyIndex.remap(own[_KEYS], own[_STARTS], True, lossy)
        table = rows, width
        shapes = {"network": table, "average": table, "trainer": (rows, 2), "evidence": (rows,)}
        by_row = [n for n, one in stored.items() if np.shape(one) == shapes.get(n.split("/")[0])]
        notes = stored["notes"] | {"by_row": by_row}
        return stored | own | {_KEYS: own[_KEYS][sources], "notes": notes}

    def dealt(self, stored: State) -> State | None:
        """This rank's state, from the one that rank 0 has read. None if that is of other keys."""
        world = self.shards
        index = self._index
        notes = world.broadcast(stored.get("notes", {}))
        if world.size == notes.get("shards", 1) == 1:
            return stored
        if "by_row" not in notes:
            stored = self._with_keys(stored)
            notes = world.broadcast(stored.get("notes", {}))
        keys = stored.get(_KEYS, _NOTHING)
        placement = Placement.of_whole(world, keys, stored.get(_STARTS, _NOTHING))
        rows = index.find(placement.deal(keys), placement.starts)
        rows[placement.starts[:-1]] = index.starts[:-1]
        places = np.full(index.rows, -1)
        places[rows] = placement.places
        if not all(world.gather(len(rows) == index.rows and places.min() >= 0)):
            return None
        placement = replace(placement, places=places)
        by_row = notes["by_row"]
        shared = {name: one for name, one in stored.items() if name not in (_KEYS, *by_row)}
        own = {name: placement.deal(stored.get(name, _NOTHING)) for name in by_row}
        return world.broadcast(shared) | own
