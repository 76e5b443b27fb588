"""From a raw log to the bytes of a model file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leanrec.budget import variants
from leanrec.budget.plan import methods, models, plan
from leanrec.budget.search import search
from leanrec.dataset.dataset import Corpus
from leanrec.dataset.events import read_events
from leanrec.dataset.labelled import Earlier, Reading, read_corpus
from leanrec.dataset.memory import Allowance
from leanrec.distributed.group import ALONE, Team, joined
from leanrec.errors import OptionError
from leanrec.modelfile.config import settings
from leanrec.ops.hardware import choose_device
from leanrec.ops.threads import threads
from leanrec.options import FileOptions, TrainOptions
from leanrec.pipeline import saving
from leanrec.pipeline.saving import Saved
from leanrec.progress import progress
from leanrec.training.checkpoint.folder import Lesson, opened
from leanrec.training.fit import Fit, Run
from leanrec.training.recipe import backbone_named
from leanrec.training.warm_start import PULLS

_log = logging.getLogger(__name__)


class Built(NamedTuple):
    """A model file, and the options that make it again without a search."""

    data: bytes
    options: TrainOptions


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


def _chosen(corpus: Corpus, options: TrainOptions, run: Run) -> tuple[Saved, TrainOptions]:
    """The winner of the search, and the options that make it again."""
    resumed = corpus.held_out is not None and corpus.rows >= saving.LONG_LOG
    best = search(corpus, options, replace(run, carry=run.carry or resumed))
    return saving.save(best.fit, best.plan, best.options), best.options


def _best(corpus: Corpus, options: TrainOptions, run: Run) -> tuple[Saved, TrainOptions]:
    saved, options = _chosen(corpus, options, run)
    count = partial(variants.counts, options=options)
    return saving.learn_held_out(saved, corpus, options, run, count), options


def fit_corpus(corpus: Corpus, options: TrainOptions, run: Run | None = None) -> Built:
    """The best model found for a log that has been read."""
    saved, options = _best(corpus, options, run or Run(choose_device(options.device), options.seed))
    return Built(saved.data, options)


def _obstacle(saved: Saved) -> str | None:
    """Why a model cannot be updated, if it cannot."""
    if saved.corpus.catalogue:
        return "a model of events is trained anew on all of them"
    if len(saved.recipe.methods(saved.corpus.schema)[0]) > 1:
        return "it has a method per column"
    if not saved.carried:
        return f"--embedding {saved.recipe.embedding} cannot go on learning"
    return None


def _lesson(
    saved: Saved, options: TrainOptions, counts: list[np.ndarray] | None = None, horizon: int = 0
) -> Lesson | str:
    """What an update needs, or why there can be none. `counts` and `horizon` are from the last."""
    if why := _obstacle(saved):
        return why
    assert saved.carried
    corpus = saved.corpus
    schema = corpus.schema.changed(counters=())
    return Lesson(
        options.model_copy(update={"drop": (), "optimism": (0, 0)}),
        schema,
        corpus.dictionary.select(range(len(schema.vocabularies))),
        [own.array() for own in variants.counts(corpus, options, counts).values()],
        corpus.rows,
        max(horizon, corpus.rows),
        saved.carried,
    )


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
        saved, options = _best(corpus, options, replace(run, journal=checkpoint.journal(rows)))
        lesson = _lesson(saved, options)
        checkpoint.finish(rows, saved.data, options, lesson)
        if isinstance(lesson, str):
            _log.info("This model cannot be updated later: %s.", lesson)
        return Built(saved.data, options)


def _updated(corpus: Corpus, options: TrainOptions, run: Run, lesson: Lesson) -> Saved:
    count = partial(variants.counts, options=options, earlier=lesson.counts)
    varied = variants.variant(corpus, options, count(corpus))
    found = plan(varied, options)
    best = Fit(varied, found.recipe, found.budgets, run)
    assert run.earlier
    if found.recipe.dim and corpus.rows < run.earlier.rows / 2:  # the fewer, the more it matters
        firmer = replace(run, pull=PULLS[1])
        rival = Fit(varied, found.recipe, found.budgets, firmer)
        best.advance()
        rival.advance(best.loss)
        if rival.loss < best.loss:
            best, run = rival, firmer
        del rival
    saved = saving.save(best, found, options)
    del best
    return saving.learn_held_out(saved, corpus, options, run, count)


def rebuild(folder: Path, data: Any, changes: dict[str, Any]) -> Built:
    """The model of a finished checkpoint after learning from new rows. The checkpoint moves on."""
    with (
        _running(TrainOptions.parse(**changes, checkpoint=folder)) as (run, team),
        opened(folder, team, create=False) as checkpoint,
    ):
        lesson = checkpoint.lesson()
        options = TrainOptions.parse(**settings(lesson.options) | changes, checkpoint=folder)
        earlier = Earlier(lesson.schema, lesson.dictionary, lesson.fade)
        corpus = read(data, options, team, earlier=earlier)
        if done := checkpoint.result(corpus.source):
            if done[1].budget != options.budget:
                raise OptionError(
                    f"{folder} has already learned from these rows. Give it new ones."
                )
            _log.info("The checkpoint has already learned from these rows.")
            return Built(*done)
        rows = corpus.rows + (corpus.held_out.rows if corpus.held_out else 0)
        # The penalty on the summed loss stays as it was.
        l2 = float(f"{(options.l2 or 0) * lesson.rows / rows:.4g}")
        options = options.model_copy(update={"l2": l2})
        journal, carried = (
            checkpoint.journal(corpus.source),
            lesson.carried.faded(lesson.fade(rows)),
        )
        run = replace(run, seed=options.seed, journal=journal, earlier=carried)
        saved = _updated(corpus, options, run, lesson)
        # How this file was written says nothing about the next.
        as_before = {name: getattr(lesson.options, name) for name in FileOptions.model_fields}
        options = options.model_copy(update=as_before)
        following = _lesson(saved, options, lesson.counts, lesson.horizon)
        checkpoint.finish(corpus.source, saved.data, options, following)
        return Built(saved.data, options)
