"""From the fit that validation chose to the model's file, which has learned every row it may."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from leanrec.backbones import Network
from leanrec.budget import variants
from leanrec.budget.plan import Plan, plan
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.vocab.counts import Counts
from leanrec.errors import BudgetError
from leanrec.modelfile import contents
from leanrec.modelfile.contents import ModelFile
from leanrec.nn import Site
from leanrec.nn.methods.table import Table
from leanrec.options import TrainOptions
from leanrec.training.fit import Fit, Run
from leanrec.training.recipe import Recipe
from leanrec.training.warm_start import Prior

LONG_LOG = 1_000_000
"""From this many rows, the held-out ones are learned as an update is, and not by a second fit."""

_SCORED_ROWS = 32_768

_log = logging.getLogger(__name__)

Counted = dict[tuple[str, ...], Counts]


@dataclass(frozen=True)
class Saved:
    """A model file, and what is kept of its fit once the weights have been let go."""

    data: bytes
    dataset: Dataset
    recipe: Recipe
    prior: Prior | None
    epochs: dict[str, float]
    scale: float
    """Of the logits, as calibration set it."""
    quality: dict[str, float]
    """On the validation rows, before any of them was learned."""


def _float32_bytes(dataset: Dataset, recipe: Recipe) -> int:
    """The file of the same network with a plain table."""
    site = Site(dataset.vocabulary, recipe.width, recipe.min_count, None)
    return contents.fixed_bytes(dataset, recipe, 32) + Table().claim(site, site.ids)


def _valid_logits(network: Network, dataset: Dataset) -> np.ndarray:
    ids = network.ids_of(dataset.vocabulary)
    valid = dataset.valid
    parts = (valid.slice(at, at + _SCORED_ROWS) for at in range(0, len(valid), _SCORED_ROWS))
    return np.concatenate([network.logits(part.translate(ids)) for part in parts])


def _quality(data: bytes, dataset: Dataset, options: TrainOptions) -> dict[str, float]:
    """The figures of a file, and not of the weights that went into it."""
    network = ModelFile.read(data, "The new model").network
    logits = _valid_logits(network, dataset) - dataset.objective.sampling_shift(
        options.negative_rate
    )
    found = dataset.objective.metrics(dataset.valid.labels, logits, dataset.valid.weights)
    return {
        "rows": len(logits),
        "auc": (found["auc"] or 0) - options.optimism[0],
        "log_loss": (found["log_loss"] or 0) + options.optimism[1],
    }


def save(fit: Fit, found: Plan, options: TrainOptions, before: Saved | None = None) -> Saved:
    """The file of a fit, calibrated.

    A fit that has learned the validation rows would flatter itself on them, so it takes its
    figures and its scale from the one `before` it.
    """
    network = fit.finish()
    recipe = fit.recipe
    dataset = fit.dataset
    valid = dataset.valid
    logits = _valid_logits(network, dataset)
    scale, shift = dataset.objective.calibrate(
        valid.labels, logits, valid.weights, before.scale if before else None
    )
    network.head.rescale(scale, shift + dataset.objective.sampling_shift(options.negative_rate))
    sections = contents.encode(dataset, network, found.dense_bits)

    def written(figures: dict[str, float]) -> bytes:
        figures = dict.fromkeys(contents.RECORDED, 0.0) | figures
        return contents.write(dataset.schema, recipe, figures, sections)

    quality = before.quality if before else _quality(written({}), dataset, options)
    sizes = {
        "training_rows": dataset.rows,
        "float32_bytes": _float32_bytes(dataset, recipe),
        "held_out_rows": dataset.rows - before.dataset.rows if before else 0,
    }
    data = written(quality | sizes)
    if options.budget is not None and len(data) > options.budget:
        raise RuntimeError(f"{recipe.embedding} took more bytes than it claimed")
    return Saved(data, dataset, recipe, fit.prior, fit.epochs, scale, quality)


def learn_held_out(
    before: Saved,
    dataset: Dataset,
    options: TrainOptions,
    run: Run,
    count: Callable[[Dataset], Counted],
) -> Saved:
    """The same recipe, trained for as long as it took `before`, on the held-out rows too.

    `dataset` is the log as it was read, and `count` gives the counts behind the counters.
    """
    if dataset.held_out is None:
        return before
    _log.info("Now learning from the held-out rows too. The validation figures are from before.")
    whole = dataset.whole()
    counted = count(whole)
    varied = variants.variant(whole, options, counted)
    try:
        found = plan(varied, options)
    except BudgetError:  # more rows have made more combinations worth a key
        varied = variants.variant(whole, options, counted, before.dataset.counters)
        found = plan(varied, options)
    run = replace(run, epochs=before.epochs)
    if before.prior and dataset.rows >= LONG_LOG:
        run = replace(run, earlier=before.prior, resumes=True)
    return save(Fit(varied, found.recipe, found.budgets, run), found, options, before)
