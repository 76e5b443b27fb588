"""A `Prior` in a checkpoint. These names are stored, so they must stay as they are."""

import torch

from leanrec.training.checkpoint.stages import State, under, within
from leanrec.training.warm_start import Prior


def prior_state(prior: Prior) -> State:
    return {
        **under("head", prior.head),
        **under("layer", prior.layer),
        **under("later", prior.later),
        "table/vectors": prior.vectors,
        "table/evidence": prior.fisher,
        "table/keys": prior.keys,
        "table/starts": prior.starts,
    }


def prior_from(state: State, rows: float) -> Prior:
    return Prior(
        within("head", state),
        within("layer", state),
        torch.from_numpy(state["table/vectors"]),
        torch.from_numpy(state["table/evidence"]),
        state["table/keys"],
        state["table/starts"],
        rows,
        within("later", state),
    )
