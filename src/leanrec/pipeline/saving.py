"""From the fit that validation chose to the model's file, which has learned every row it may."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from leanrec.budget import variants
from leanrec.budget.plan import USUAL_DIM, Plan, plan
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.memory import Allowance
from leanrec.dataset.vocab.counts import Counts
from leanrec.errors import BudgetError
from leanrec.features.examples import Examples
from leanrec.host import paging
from leanrec.model import open_engine
from leanrec.modelfile.contents import headline_keys
from leanrec.nn import Site
from leanrec.nn.methods.table import Table
from leanrec.options import TrainOptions
from leanrec.pipeline.profiling import profile_of
from leanrec.training import serialize
from leanrec.training.fit import Fit
from leanrec.training.recipe import Recipe
from leanrec.training.staged import Run
from leanrec.training.warm_start import Prior

LONG_LOG = 1_000_000
"""From this many rows, the held-out ones are learned as an update is, and not by a second fit."""

_SCORED_ROWS = 32_768

_log = logging.getLogger(__name__)

Counted = dict[tuple[str, ...], Counts]


@dataclass(frozen=True)
class Saved:
    """A model file, and what is kept of its fit once the weights have been let go."""

    data: paging.Data
    dataset: Dataset
    recipe: Recipe
    prior: Prior | None
    epochs: dict[str, float]
    scale: np.ndarray
    """Of the raw outputs, as calibration set it."""
    quality: dict[str, float]
    """On the validation rows, before any of them was learned."""


def _float32_bytes(dataset: Dataset, recipe: Recipe) -> int:
    """The file of the same network with a plain table."""
    site = Site(dataset.owned, recipe.width, recipe.min_count, None)
    table = Table().claim(site, site.ids)
    table = sum(dataset.world.gather(table)) if dataset.sharded else table
    return serialize.fixed_bytes(dataset, recipe, 32) + table


def _scored(dataset: Dataset, ids: np.ndarray, raw: Callable[[Examples], np.ndarray]) -> np.ndarray:
    """The raw outputs of the validation rows, with `ids` in place of their codes."""
    valid = dataset.valid.slice(*dataset.world.share(len(dataset.valid)))
    parts = (valid.slice(at, at + _SCORED_ROWS) for at in range(0, len(valid), _SCORED_ROWS))
    return dataset.world.joined([raw(part.translate(ids)) for part in parts])


def _quality(raw: np.ndarray, dataset: Dataset, options: TrainOptions) -> dict[str, float]:
    objective = dataset.objective
    figures = objective.headline(dataset.valid.labels, raw, dataset.valid.weights)
    optimism = np.r_[options.optimism, np.zeros(len(figures))][: len(figures)]
    figures -= objective.directions * optimism
    return {
        "rows": len(raw),
        **dict(zip(headline_keys(dataset.schema), figures.tolist(), strict=True)),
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
    objective = dataset.objective
    paging.release()
    raw = _scored(dataset, network.ids_of(dataset.vocabulary), network.raw)
    known_scale = before.scale if before else None
    scale, shift = objective.calibrate(valid.labels, raw, valid.weights, known_scale)
    network.head.rescale(scale, shift + math.log(options.negative_rate))
    sections = serialize.encode(dataset, network, found.dense_bits)

    # The figures are those of a file, and not of the weights that went into it.
    engine = open_engine(
        serialize.write(dataset.schema, recipe, {}, sections), "The new model", "cpu"
    )
    paging.release()
    measured = None
    if before:
        quality = before.quality
    else:
        measured = _scored(dataset, dataset.vocabulary.keys, engine.raw_of_keys)
        measured -= math.log(options.negative_rate)
        quality = _quality(measured, dataset, options)
    paging.release()
    profile = profile_of(engine, dataset, measured) if dataset.schema.labels else None
    del engine
    paging.release()
    sizes = {
        "training_rows": dataset.rows,
        "float32_bytes": _float32_bytes(dataset, recipe),
        "held_out_rows": dataset.rows - before.dataset.rows if before else 0,
    }
    kept = profile if found.profiled else None
    data = serialize.write(dataset.schema, recipe, quality | sizes, sections, kept)
    if options.budget is not None and len(data) > options.budget:
        raise RuntimeError(f"{recipe.embedding} took more bytes than it claimed")
    return Saved(data, dataset, recipe, fit.prior, fit.epochs, scale, quality)


def resumes(dataset: Dataset, options: TrainOptions) -> bool:
    """Whether held-out rows are learned as an update is. That has two tables in memory."""
    most = Allowance.of(options.memory).paged_ids((options.dim or USUAL_DIM) + 1, tables=2)
    has_room = not paging.is_on() or dataset.most_codes <= most
    is_long = dataset.rows >= LONG_LOG and not options.teachers
    return dataset.held_out is not None and is_long and has_room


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
    paging.release()
    whole = dataset.whole()
    counted = count(whole)
    varied = variants.variant(whole, options, counted)
    try:
        found = plan(varied, options)
    except BudgetError:  # more rows have made more combinations worth a key
        varied = variants.variant(whole, options, counted, before.dataset.counters)
        found = plan(varied, options)
    run = replace(run, epochs=before.epochs)
    if before.prior and resumes(dataset, options):
        run = replace(run, earlier=before.prior, resumes=True)
    return save(found.fit(varied, run), found, options, before)
