"""What a finished retriever hands to an update: its weights, and the events that it has learned."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from leanrec.dataset.events.blocks import Blocks, Events
from leanrec.dataset.events.items import ItemColumn
from leanrec.dataset.events.log import EventLog
from leanrec.dataset.memory import Allowance
from leanrec.features.schema import Column, Schema
from leanrec.io.spill import SpillFile
from leanrec.modelfile.config import settings
from leanrec.options import TrainOptions
from leanrec.training.checkpoint.priors import prior_from, prior_state
from leanrec.training.checkpoint.stages import BULK, State
from leanrec.training.warm_start import Prior

_ARRAYS = ("user_keys", "novelty")
_IN_MEMORY = 20_000_000  # bytes of events, which then need no temporary file


@dataclass(frozen=True)
class EventWarmStart:
    """A history reaches back past any one day's events, so all of them are kept."""

    options: TrainOptions
    """They leave nothing open."""
    log: EventLog
    prior: Prior
    scale: float
    """The queries' length, as calibration set it."""
    figures: dict[str, float]
    """Of the last validation."""

    def state(self) -> State:
        log = self.log
        notes = {
            "options": settings(self.options),
            "schema": log.schema.model_dump(mode="json"),
            "time": log.time and log.time.model_dump(mode="json"),
            "ids": log.ids,
            "blocks": len(log.blocks),
            "arrays": list(log.blocks.stored[0]),
            "scale": self.scale,
            "figures": self.figures,
            "columns": [[c.column.model_dump(mode="json"), c.features] for c in log.item_columns],
        }
        return {
            **{f"log/{name}": getattr(log, name) for name in _ARRAYS},
            **{
                f"{BULK}{at}/{name}": values
                for at, block in enumerate(log.blocks.stored)
                for name, values in block.items()
            },
            **{
                f"column/{at}": np.stack([c.items, c.keys]) for at, c in enumerate(log.item_columns)
            },
            **prior_state(self.prior),
            "notes": {"events": notes},
        }

    @classmethod
    def from_state(cls, state: State, read: Callable[[str], np.ndarray]) -> Self:
        """`read` gives the arrays of events, which are not in the state."""
        notes = state["notes"]["events"]
        options = TrainOptions.parse(**notes["options"])
        blocks = (
            Events(**{name: read(f"{BULK}{at}/{name}") for name in notes["arrays"]})
            for at in range(notes["blocks"])
        )
        log = EventLog(
            schema=Schema(**notes["schema"]),
            time=notes["time"] and Column(**notes["time"]),
            ids=notes["ids"],
            blocks=Blocks(blocks, SpillFile(_IN_MEMORY)),
            allowance=Allowance.of(options.memory),
            item_columns=tuple(
                ItemColumn(Column(**column), features, *state[f"column/{at}"])
                for at, (column, features) in enumerate(notes["columns"])
            ),
            **{name: state[f"log/{name}"] for name in _ARRAYS},
        )
        prior = prior_from(state, log.blocks.rows)
        return cls(options, log, prior, notes["scale"], notes["figures"])
