"""From a raw log to the bytes of a model file."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leanrec.backbones import Network
from leanrec.budget import modelfile, variants
from leanrec.budget.checkpoint import Lesson, opened
from leanrec.budget.config import settings
from leanrec.budget.modelfile import ModelFile
from leanrec.budget.plan import Plan, methods, models, plan
from leanrec.budget.search import search
from leanrec.data.corpus import Corpus
from leanrec.data.counts import Counts
from leanrec.data.events import read_events
from leanrec.data.labelled import Reading, read_corpus
from leanrec.data.memory import Allowance
from leanrec.errors import OptionError
from leanrec.kernels.threads import threads
from leanrec.nn import Site
from leanrec.nn.table import Table
from leanrec.options import TrainOptions
from leanrec.team import ALONE, Team, joined
from leanrec.training import metrics
from leanrec.training.calibration import calibrate
from leanrec.training.fit import Fit, Run
from leanrec.training.hardware import choose_device
from leanrec.training.progress import progress
from leanrec.training.recipe import Recipe, backbone_named

_FADE = 0.7  # of an ID's count, at each update
_SCORED_ROWS = 32_768

_log = logging.getLogger(__name__)


class Built(NamedTuple):
    """A model file, and the options that make it again without a search."""

    data: bytes
    options: TrainOptions


def _float32_bytes(corpus: Corpus, recipe: Recipe) -> int:
    """The file of the same network with a plain table."""
    site = Site(corpus.dictionary, recipe.width, recipe.min_count, None)
    return modelfile.fixed_bytes(corpus, recipe, 32) + Table().claim(site, site.ids)


def read(data: Any, options: TrainOptions, team: Team = ALONE, **how: Any) -> Corpus:
    """The log, with what the chosen methods and backbone need of it. See `Reading` for `how`."""
    chosen, backbones = methods(options), list(map(backbone_named, models(options)))
    width = (options.dim or 16) * any(backbone.has_vectors for backbone in backbones) + 1
    how.setdefault("continuous", any(method.continuous for method in chosen))
    how |= {"team": team, "checksums": options.checkpoint is not None}
    reading = Reading(Allowance.of(options.memory), width, options.min_count or 2, **how)
    with progress("Reading") as advance:
        if options.user or options.item:
            history = any(m.history for m in chosen) or any(b.has_history for b in backbones)
            return read_events(data, options, reading, advance, history)
        if not options.label:
            raise OptionError("Name the column to predict with --label, or give --user and --item.")
        if options.items is not None:
            raise OptionError("--items is for events. Put a labelled row's features in the row.")
        return read_corpus(data, options, reading, advance)


def _valid_logits(network: Network, corpus: Corpus) -> np.ndarray:
    ids, valid = network.ids_of(corpus.dictionary), corpus.valid
    parts = (valid.slice(at, at + _SCORED_ROWS) for at in range(0, len(valid), _SCORED_ROWS))
    return np.concatenate([network.logits(part.translate(ids)) for part in parts])


def _write(fit: Fit, found: Plan, options: TrainOptions) -> bytes:
    """The file of a fit, calibrated."""
    network, recipe, corpus = fit.finish(), fit.recipe, fit.corpus
    valid = corpus.valid
    scale, shift = calibrate(valid.labels, _valid_logits(network, corpus), valid.weights)
    network.head.rescale(scale, shift + math.log(options.negative_rate))
    sections = modelfile.encode(corpus, network, found.dense_bits)

    # The figures are those of the file, not of the weights that went into it.
    figures = dict.fromkeys(modelfile.RECORDED, 0.0)
    saved = ModelFile.read(
        modelfile.write(corpus.schema, recipe, figures, sections), "The new model"
    )
    logits = _valid_logits(saved.network, corpus) - math.log(options.negative_rate)
    quality = metrics.summary(valid.labels, logits, valid.weights)
    figures |= {name: quality[name] or 0 for name in ("rows", "auc", "log_loss")}
    figures["auc"] -= options.optimism[0]
    figures["log_loss"] += options.optimism[1]
    figures |= {"training_rows": corpus.rows, "float32_bytes": _float32_bytes(corpus, recipe)}
    data = modelfile.write(corpus.schema, recipe, figures, sections)
    if options.budget is not None and len(data) > options.budget:
        raise RuntimeError(f"{recipe.embedding} took more bytes than it claimed")
    return data


def fit_corpus(corpus: Corpus, options: TrainOptions, run: Run | None = None) -> Built:
    """The best model found for a log that has been read."""
    best = search(corpus, options, run or Run(choose_device(options.device), options.seed))
    return Built(_write(best.fit, best.plan, best.options), best.options)


def _obstacle(fit: Fit) -> str | None:
    """Why a fit cannot be updated, if it cannot."""
    if fit.corpus.catalogue:
        return "a model of events is trained anew on all of them"
    if len(fit.recipe.methods(fit.corpus.schema)[0]) > 1:
        return "it has a method per column"
    return None if fit.carried else f"--embedding {fit.recipe.embedding} cannot go on learning"


def _lesson(
    fit: Fit, options: TrainOptions, counted: dict[tuple[str, ...], Counts]
) -> Lesson | str:
    if why := _obstacle(fit):
        return why
    assert fit.carried
    schema = fit.corpus.schema.changed(counters=())
    dictionary = fit.corpus.dictionary.select(range(len(schema.vocabularies)))
    options = options.model_copy(update={"drop": (), "optimism": (0, 0)})
    counts = [own.array() for own in counted.values()]
    return Lesson(options, schema, dictionary, counts, fit.corpus.rows, fit.carried)


@contextmanager
def _running(options: TrainOptions) -> Iterator[tuple[Run, Team]]:
    device = choose_device(options.device)
    with threads(options.threads), joined(options.distributed, device) as team:
        yield Run(device, options.seed, carry=options.checkpoint is not None), team


def build(data: Any, options: TrainOptions) -> Built:
    """The best model found for a raw log."""
    with _running(options) as (run, team), opened(options.checkpoint, team) as checkpoint:
        checkpoint.check_options(options)
        corpus = read(data, options, team)
        if not options.checkpoint:
            built = fit_corpus(corpus, options, run)
            _log.info("This model cannot be updated later: for that, train with --checkpoint.")
            return built
        checkpoint.begin(rows := corpus.source)
        if done := checkpoint.result(rows):
            _log.info("The checkpoint's run had finished.")
            return Built(*done)
        best = search(corpus, options, replace(run, journal=checkpoint.journal(rows)))
        model = _write(best.fit, best.plan, best.options)
        lesson = _lesson(best.fit, best.options, variants.counts(corpus, best.options))
        checkpoint.finish(rows, model, best.options, lesson)
        if isinstance(lesson, str):
            _log.info("This model cannot be updated later: %s.", lesson)
        return Built(model, best.options)


def rebuild(folder: Path, data: Any, changes: dict[str, Any]) -> Built:
    """The model of a finished checkpoint after learning from new rows. The checkpoint moves on."""
    with (
        _running(TrainOptions.parse(**changes, checkpoint=folder)) as (run, team),
        opened(folder, team, create=False) as checkpoint,
    ):
        lesson = checkpoint.lesson()
        options = TrainOptions.parse(**settings(lesson.options) | changes, checkpoint=folder)
        known = replace(lesson.dictionary, counts=_FADE * lesson.dictionary.counts)
        corpus = read(data, options, team, earlier=(lesson.schema, known))
        if done := checkpoint.result(corpus.source):
            if done[1].budget != options.budget:
                raise OptionError(
                    f"{folder} has already learned from these rows. Give it new ones."
                )
            _log.info("The checkpoint has already learned from these rows.")
            return Built(*done)
        # The penalty on the summed loss stays as it was.
        l2 = float(f"{(options.l2 or 0) * lesson.rows / corpus.rows:.4g}")
        options = options.model_copy(update={"l2": l2})
        counted = variants.counts(corpus, options, lesson.counts)
        varied = variants.variant(corpus, options, counted)
        found, journal = plan(varied, options), checkpoint.journal(corpus.source)
        run = replace(run, seed=options.seed, journal=journal, earlier=lesson.carried)
        fit = Fit(varied, found.recipe, found.budgets, run)
        model = _write(fit, found, options)
        checkpoint.finish(corpus.source, model, options, _lesson(fit, options, counted))
        return Built(model, options)
