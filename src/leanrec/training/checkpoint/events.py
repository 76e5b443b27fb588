"""What a finished retriever hands to an update: its weights, and the events that it has learned."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from leanrec.dataset.events.items import ItemColumn
from leanrec.dataset.events.log import EventLog
from leanrec.features.schema import Column, Schema
from leanrec.modelfile.config import settings
from leanrec.options import TrainOptions
from leanrec.training.checkpoint.priors import prior_from, prior_state
from leanrec.training.checkpoint.stages import State
from leanrec.training.warm_start import Prior

_ARRAYS = ("user_keys", "users", "items", "weights", "novelty")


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
            "scale": self.scale,
            "figures": self.figures,
            "columns": [[c.column.model_dump(mode="json"), c.features] for c in log.item_columns],
        }
        return {
            **{f"log/{name}": getattr(log, name) for name in _ARRAYS},
            **({} if log.moments is None else {"log/moments": log.moments}),
            **{
                f"column/{at}": np.stack([c.items, c.keys]) for at, c in enumerate(log.item_columns)
            },
            **prior_state(self.prior),
            "notes": {"events": notes},
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        notes = state["notes"]["events"]
        events = len(state["log/items"])
        log = EventLog(
            schema=Schema(**notes["schema"]),
            time=notes["time"] and Column(**notes["time"]),
            ids=notes["ids"],
            moments=state.get("log/moments"),
            fresh=np.zeros(events, bool),
            item_columns=tuple(
                ItemColumn(Column(**column), features, *state[f"column/{at}"])
                for at, (column, features) in enumerate(notes["columns"])
            ),
            **{name: state[f"log/{name}"] for name in _ARRAYS},
        )
        options = TrainOptions.parse(**notes["options"])
        return cls(options, log, prior_from(state, events), notes["scale"], notes["figures"])
