"""What reading a log has settled, in a form that does not depend on which rank has which row.

Samples and random splits do depend on that. So a checkpoint keeps this, and a run on another number
of ranks takes it over: no row that was trained on is then held out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from leanrec.dataset.holdout import Holdout
from leanrec.dataset.scan import Chunk
from leanrec.distributed.group import ProcessGroup
from leanrec.features import cells as reading
from leanrec.features.schema import Schema


@dataclass(frozen=True)
class Split:
    """Rows are known by their fingerprints, so equal rows stand in for each other."""

    ranks: int
    source: str
    """`Dataset.source`, as those ranks found it."""
    rows: str
    """Text that changes with any cell, but not with the order of the rows."""
    schema: Schema
    hashed: Sequence[bool]
    mean_weight: float
    weight_decimal: reading.Decimal | None
    least_count: int
    rule: str
    """The holdout's. It is empty if the user gave the validation rows."""
    held: np.ndarray
    """The fingerprints of the rows that were held out."""
    scored: np.ndarray
    """Those of the validation rows that are used, or none if all are."""

    def holdout(
        self, chunks: Sequence[Chunk], prints: Callable[[Chunk], np.ndarray], world: ProcessGroup
    ) -> Holdout | None:
        """The rule that holds out the same rows among every rank's `chunks`."""
        if not self.rule:
            return None
        held, wanted = np.unique(self.held, return_counts=True)
        matches = []
        for chunk in chunks:
            rows = np.flatnonzero(np.isin(own := prints(chunk), held))
            matches.append((rows, np.searchsorted(held, own[rows])))
        none = np.zeros(len(held), np.int64)
        found = sum((np.bincount(places, None, len(held)) for _, places in matches), none)
        wanted -= sum(world.gather(found)[: world.rank], none)
        chosen = {}
        for chunk, (rows, places) in zip(chunks, matches, strict=True):
            order = np.argsort(places, kind="stable")
            earlier = np.arange(len(order)) - np.searchsorted(places[order], places[order])
            chosen[id(chunk)] = rows[order[earlier < wanted[places[order]]]]
            wanted -= np.bincount(places, None, len(held))
        return Holdout(
            self.rule, lambda chunk, *_: np.isin(np.arange(chunk.rows), chosen[id(chunk)])
        )
