"""From the fit that validation chose to the model's file, which has learned every row it may."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from leanrec.backbones import Network
from leanrec.budget import variants
from leanrec.budget.plan import Plan, plan
from leanrec.dataset.dataset import Corpus
from leanrec.dataset.vocab.counts import Counts
from leanrec.errors import BudgetError
from leanrec.modelfile import contents
from leanrec.modelfile.contents import ModelFile
from leanrec.nn import Site
from leanrec.nn.methods.table import Table
from leanrec.objectives import metrics
from leanrec.objectives.calibration import calibrate
from leanrec.options import TrainOptions
from leanrec.training.fit import Fit, Run
from leanrec.training.recipe import Recipe
from leanrec.training.warm_start import Carried

LONG_LOG = 1_000_000
"""From this many rows, the held-out ones are learned as an update is, and not by a second fit."""

_SCORED_ROWS = 32_768

_log = logging.getLogger(__name__)

Counted = dict[tuple[str, ...], Counts]


@dataclass(frozen=True)
class Saved:
    """A model file, and what is kept of its fit once the weights have been let go."""

    data: bytes
    corpus: Corpus
    recipe: Recipe
    carried: Carried | None
    passes: dict[str, float]
    scale: float
    """Of the logits, as calibration set it."""
    quality: dict[str, float]
    """On the validation rows, before any of them was learned."""


def _float32_bytes(corpus: Corpus, recipe: Recipe) -> int:
    """The file of the same network with a plain table."""
    site = Site(corpus.dictionary, recipe.width, recipe.min_count, None)
    return contents.fixed_bytes(corpus, recipe, 32) + Table().claim(site, site.ids)


def _valid_logits(network: Network, corpus: Corpus) -> np.ndarray:
    ids, valid = network.ids_of(corpus.dictionary), corpus.valid
    parts = (valid.slice(at, at + _SCORED_ROWS) for at in range(0, len(valid), _SCORED_ROWS))
    return np.concatenate([network.logits(part.translate(ids)) for part in parts])


def _quality(data: bytes, corpus: Corpus, options: TrainOptions) -> dict[str, float]:
    """The figures of a file, and not of the weights that went into it."""
    network = ModelFile.read(data, "The new model").network
    logits = _valid_logits(network, corpus) - math.log(options.negative_rate)
    found = metrics.summary(corpus.valid.labels, logits, corpus.valid.weights)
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
    network, recipe, corpus = fit.finish(), fit.recipe, fit.corpus
    valid, logits = corpus.valid, _valid_logits(network, corpus)
    scale, shift = calibrate(valid.labels, logits, valid.weights, before.scale if before else None)
    network.head.rescale(scale, shift + math.log(options.negative_rate))
    sections = contents.encode(corpus, network, found.dense_bits)

    def written(figures: dict[str, float]) -> bytes:
        figures = dict.fromkeys(contents.RECORDED, 0.0) | figures
        return contents.write(corpus.schema, recipe, figures, sections)

    quality = before.quality if before else _quality(written({}), corpus, options)
    sizes = {
        "training_rows": corpus.rows,
        "float32_bytes": _float32_bytes(corpus, recipe),
        "held_out_rows": corpus.rows - before.corpus.rows if before else 0,
    }
    data = written(quality | sizes)
    if options.budget is not None and len(data) > options.budget:
        raise RuntimeError(f"{recipe.embedding} took more bytes than it claimed")
    return Saved(data, corpus, recipe, fit.carried, fit.passes, scale, quality)


def learn_held_out(
    before: Saved,
    corpus: Corpus,
    options: TrainOptions,
    run: Run,
    count: Callable[[Corpus], Counted],
) -> Saved:
    """The same recipe, trained for as long as it took `before`, on the held-out rows too.

    `corpus` is the log as it was read, and `count` gives the counts behind the counters.
    """
    if corpus.held_out is None:
        return before
    _log.info("Now learning from the held-out rows too. The validation figures are from before.")
    whole = corpus.whole()
    counted = count(whole)
    varied = variants.variant(whole, options, counted)
    try:
        found = plan(varied, options)
    except BudgetError:  # more rows have made more combinations worth a key
        varied = variants.variant(whole, options, counted, before.corpus.counters)
        found = plan(varied, options)
    run = replace(run, passes=before.passes)
    if before.carried and corpus.rows >= LONG_LOG:
        run = replace(run, earlier=before.carried, resumes=True)
    return save(Fit(varied, found.recipe, found.budgets, run), found, options, before)
