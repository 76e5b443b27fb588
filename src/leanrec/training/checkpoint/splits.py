"""A `Split` in a checkpoint. These names are stored, so they must stay as they are."""

from leanrec.dataset.labelled.split import Split
from leanrec.features.schema import Schema
from leanrec.training.checkpoint.stages import State

_NOTES = ("ranks", "source", "rows", "mean_weight", "weight_decimal", "least_count", "rule")


def split_state(split: Split) -> State:
    notes = {name: getattr(split, name) for name in _NOTES}
    notes |= {"schema": split.schema.model_dump(mode="json"), "hashed": list(split.hashed)}
    return {"held": split.held, "scored": split.scored, "notes": notes}


def split_from(state: State) -> Split:
    notes = state["notes"] | {"schema": Schema(**state["notes"]["schema"])}
    return Split(**notes, held=state["held"], scored=state["scored"])
