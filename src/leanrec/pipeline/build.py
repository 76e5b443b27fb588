"""From a raw log to the bytes of a model file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from leanrec.backbones.backbone import backbone_named
from leanrec.budget import variants
from leanrec.budget.plan import methods, models, plan
from leanrec.budget.search import search
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.events.log import EventLog, read_log
from leanrec.dataset.events.pairs import copies, pair_dataset
from leanrec.dataset.labelled.log import Earlier, Reading
from leanrec.dataset.labelled.reading import read_dataset
from leanrec.dataset.memory import Allowance
from leanrec.distributed.group import SINGLE, ProcessGroup, joined
from leanrec.errors import OptionError
from leanrec.host import paging
from leanrec.modelfile.config import settings
from leanrec.modelfile.encoder import RETRIEVER
from leanrec.nn.methods.adaptive import Adaptive
from leanrec.nn.methods.table import Table
from leanrec.ops.hardware import choose_device
from leanrec.ops.threads import threads
from leanrec.options import FileOptions, TrainOptions
from leanrec.pipeline import saving
from leanrec.pipeline.retriever import train_retriever, update_retriever
from leanrec.pipeline.saving import Saved
from leanrec.progress import progress
from leanrec.stores import Location
from leanrec.training.checkpoint.events import EventWarmStart
from leanrec.training.checkpoint.folder import Checkpoint, WarmStart, opened
from leanrec.training.fit import Fit
from leanrec.training.staged import Run
from leanrec.training.warm_start import FIRM_PULL

_log = logging.getLogger(__name__)


class Built(NamedTuple):
    """A model file, and the options that make it again without a search."""

    data: paging.Data
    options: TrainOptions


def _refuse(options: TrainOptions, names: tuple[str, ...], purpose: str) -> None:
    for name in names:
        if getattr(options, name):
            raise OptionError(f"--{name.replace('_', '-')} is for {purpose}.")


def _retrieves(options: TrainOptions) -> bool:
    """Whether the model is a retriever. Some options mean nothing but for a model of pairs."""
    has_events = bool(options.user or options.item)
    if options.model != RETRIEVER:
        of_pairs = options.columns or methods(options)[0].dim
        return has_events and options.model == "auto" and not of_pairs
    if not has_events:
        raise OptionError(f"--model {RETRIEVER} is for events: give --user and --item.")
    if options.columns:
        raise OptionError(f"--model {RETRIEVER} has one table. Name its method with --embedding.")
    return True


def read(data: Any, options: TrainOptions, world: ProcessGroup = SINGLE, **how: Any) -> Dataset:
    """The log, with what the chosen methods and backbone need of it. See `Reading` for `how`."""
    chosen = methods(options)
    backbones = list(map(backbone_named, models(options)))
    has_vectors = any(backbone.has_vectors for backbone in backbones)
    width = (options.dim or 16) + 1 if has_vectors else 1
    how.setdefault("continuous", any(method.continuous for method in chosen))
    how |= {"world": world, "checksums": options.checkpoint is not None}
    reading = Reading(Allowance.of(options.memory), width, options.min_count or 2, **how)
    with progress("Reading") as advance:
        if options.user or options.item:
            _refuse(options, ("weight", "no_users", "half_life"), f"--model {RETRIEVER}")
            history = any(m.history for m in chosen) or any(b.has_history for b in backbones)
            log = read_log(data, options, reading.allowance, advance, copies(options, history))
            return pair_dataset(log, options, world, history)
        if not options.label:
            raise OptionError("Name the column to predict with --label, or give --user and --item.")
        if options.items is not None:
            raise OptionError("--items is for events. For labelled rows, give --join.")
        _refuse(options, ("repeats", "no_users", "half_life"), "events, with --user and --item")
        dataset = read_dataset(data, options, reading, advance)
    kinds = [label.objective for label in dataset.schema.labels]
    if options.negative_rate < 1 and kinds != ["binary"]:
        raise OptionError("--negative-rate is for one label of two classes.")
    if options.metric == "gauc" and "binary" not in kinds:
        raise OptionError("--metric gauc is for a label of two classes.")
    if options.tweedie_power and "tweedie" not in kinds:
        raise OptionError("--tweedie-power is for --objective tweedie.")
    return dataset


def _holding(
    options: TrainOptions, run: Run, world: ProcessGroup, checkpoint: Checkpoint
) -> dict[str, Any]:
    """How `Reading` may hold the IDs. Only one table with a row for each is paged or sharded."""
    has_one_table = not options.columns and type(methods(options)[0]) in (Table, Adaptive)
    tries_residual = options.history and (options.embedding, options.model) == ("auto", "auto")
    may_shard = has_one_table and not (tries_residual or options.user or options.item)
    on_cpu = run.device.type == "cpu"
    sharded = may_shard and on_cpu and world.size > 1
    return {
        "may_page": sharded or (has_one_table and on_cpu and world.size == 1),
        "sharded": sharded,
        "keeps_split": may_shard and options.checkpoint is not None,
        "split": checkpoint.split() if may_shard else None,
    }


def _read_log(
    data: Any, options: TrainOptions, world: ProcessGroup, earlier: EventLog | None = None
) -> EventLog:
    # Ranks take the same windows of events, so all of them go by the one with the least memory.
    allowance = min(world.gather(Allowance.of(options.memory)), key=lambda own: own.table)
    with progress("Reading") as advance:
        return read_log(data, options, allowance, advance, earlier=earlier)


def _chosen(dataset: Dataset, options: TrainOptions, run: Run) -> tuple[Saved, TrainOptions]:
    """The winner of the search, and the options that make it again."""
    resumed = saving.resumes(dataset, options)
    best = search(dataset, options, replace(run, keep_prior=run.keep_prior or resumed))
    return saving.save(best.fit, best.plan, best.options), best.options


def _best(dataset: Dataset, options: TrainOptions, run: Run) -> tuple[Saved, TrainOptions]:
    saved, options = _chosen(dataset, options, run)
    count = partial(variants.counts, options=options)
    return saving.learn_held_out(saved, dataset, options, run, count), options


def fit_dataset(dataset: Dataset, options: TrainOptions, run: Run | None = None) -> Built:
    """The best model found for a log that has been read."""
    saved, options = _best(
        dataset, options, run or Run(choose_device(options.device), options.seed)
    )
    return Built(saved.data, options)


def _obstacle(saved: Saved) -> str | None:
    """Why a model cannot be updated, if it cannot."""
    if saved.dataset.catalogue:
        return f"--model {saved.recipe.model} is trained anew on all the events"
    if len(saved.recipe.methods(saved.dataset.schema)[0]) > 1:
        return "it has a method per column"
    if not saved.prior:
        return f"--embedding {saved.recipe.embedding} cannot go on learning"
    return None


def _warm_start(
    saved: Saved, options: TrainOptions, counts: list[np.ndarray] | None = None, horizon: int = 0
) -> WarmStart | str:
    """What an update needs, or why there can be none. `counts` and `horizon` are from the last."""
    if why := _obstacle(saved):
        return why
    assert saved.prior
    dataset = saved.dataset
    schema = dataset.schema.changed(counters=())
    of_the_search = {"crossed": (), "drop": (), "fold": None, "optimism": (0, 0), "teachers": None}
    warm_start = WarmStart(
        options.model_copy(update=of_the_search),
        schema,
        dataset.owned.select(range(len(schema.vocabularies))),
        [own.array() for own in variants.counts(dataset, options, counts).values()],
        dataset.rows,
        max(horizon, dataset.rows),
        saved.prior,
        [
            one.cells(join.columns)
            for one, join in zip(dataset.joins, schema.joins or (), strict=True)
        ],
    )
    return warm_start.collected(dataset.world) if dataset.sharded else warm_start


@contextmanager
def _running(options: TrainOptions) -> Iterator[tuple[Run, ProcessGroup]]:
    device = choose_device(options.device)
    with threads(options.threads), joined(options.distributed, device) as world:
        yield Run(device, options.seed, keep_prior=options.checkpoint is not None), world


def build(data: Any, options: TrainOptions) -> Built:
    """The best model found for a raw log."""
    if (
        options.label
        and options.objective
        and (pair := (options.user, options.item)) != (None,) * 2
    ):
        # Ratings: these are two more columns of IDs.
        ids = (*options.categorical, *filter(None, pair))
        options = options.model_copy(update={"user": None, "item": None, "categorical": ids})
    with _running(options) as (run, world), opened(options.checkpoint, world) as checkpoint:
        checkpoint.check_options(options)
        log: EventLog | Dataset
        if _retrieves(options):
            log = _read_log(data, options, world)
        else:
            how = _holding(options, run, world, checkpoint)
            log = read(data, options, world, plain_numbers=checkpoint.has_plain_numbers, **how)
        rows = log.source(world.size) if isinstance(log, EventLog) else log.source
        checkpoint.begin(rows)
        if done := checkpoint.result(rows):
            _log.info("The checkpoint's run had finished.")
            return Built(*done)
        run = replace(run, stage_cache=checkpoint.stage_cache(rows))
        warm_start: WarmStart | EventWarmStart | str = "for that, train with --checkpoint"
        model: paging.Data
        if isinstance(log, EventLog):
            model, options, kept = train_retriever(log, options, run, world)
            warm_start = kept if options.checkpoint else warm_start
        else:
            checkpoint.keep(log.split)
            epochs = options.epochs  # those that a search chose say nothing of an update's
            saved, options = _best(log, options, run)
            model = saved.data
            later = options.model_copy(update={"epochs": epochs})
            warm_start = _warm_start(saved, later) if options.checkpoint else warm_start
        checkpoint.finish(rows, model, options, warm_start)
        if isinstance(warm_start, str):
            _log.info("This model cannot be updated later: %s.", warm_start)
        return Built(model, options)


def _updated(dataset: Dataset, options: TrainOptions, run: Run, warm_start: WarmStart) -> Saved:
    count = partial(variants.counts, options=options, earlier=warm_start.counts)
    varied = variants.variant(dataset, options, count(dataset))
    found = plan(varied, options)
    best = Fit(varied, found.recipe, found.budgets, run)
    assert run.earlier
    if found.recipe.dim and dataset.rows < run.earlier.rows / 2:  # the fewer, the more it matters
        firmer = replace(run, pull=FIRM_PULL)
        rival = Fit(varied, found.recipe, found.budgets, firmer)
        best.advance()
        rival.advance(best.loss)
        if rival.loss < best.loss:
            best = rival
            run = firmer
        del rival
    saved = saving.save(best, found, options)
    del best
    return saving.learn_held_out(saved, dataset, options, run, count)


def _learned(checkpoint: Checkpoint, source: str, options: TrainOptions) -> Built | None:
    """The checkpoint's model, if its last run was on these same rows."""
    if not (done := checkpoint.result(source)):
        return None
    built = Built(*done)
    if built.options.budget != options.budget:
        raise OptionError(
            f"{options.checkpoint} has already learned from these rows. Give it new ones."
        )
    _log.info("The checkpoint has already learned from these rows.")
    return built


def _as_before(options: TrainOptions, before: TrainOptions) -> TrainOptions:
    """How this file was written says nothing about the next."""
    return options.model_copy(update={n: getattr(before, n) for n in FileOptions.model_fields})


def rebuild(folder: Location, data: Any, changes: dict[str, Any]) -> Built:
    """The model of a finished checkpoint after learning from new rows. The checkpoint moves on."""
    with (
        _running(TrainOptions.parse(**changes, checkpoint=folder)) as (run, world),
        opened(folder, world, create=False) as checkpoint,
    ):
        warm_start = checkpoint.warm_start()
        options = TrainOptions.parse(**settings(warm_start.options) | changes, checkpoint=folder)
        if isinstance(warm_start, EventWarmStart):
            log = _read_log(data, options, world, warm_start.log)
            source = log.source(world.size)
            if built := _learned(checkpoint, source, options):
                return built
            run = replace(run, seed=options.seed, stage_cache=checkpoint.stage_cache(source))
            model, _, following = update_retriever(log, warm_start, options, run, world)
            options = _as_before(options, warm_start.options)
            if isinstance(following, EventWarmStart):
                following = replace(following, options=options)
            checkpoint.finish(source, model, options, following)
            return Built(model, options)
        how = _holding(options, run, world, checkpoint)
        warm_start = warm_start.dealt(world, how["sharded"])
        earlier = Earlier(
            warm_start.schema, warm_start.vocabulary, warm_start.fade, warm_start.side_tables
        )
        dataset = read(data, options, world, earlier=earlier, **how)
        if built := _learned(checkpoint, dataset.source, options):
            return built
        checkpoint.keep(dataset.split)
        rows = dataset.rows + (dataset.held_out.rows if dataset.held_out else 0)
        # The penalty on the summed loss stays as it was.
        l2 = float(f"{(options.l2 or 0) * warm_start.rows / rows:.4g}")
        options = options.model_copy(update={"l2": l2})
        stage_cache = checkpoint.stage_cache(dataset.source)
        prior = warm_start.prior.faded(warm_start.fade(rows))
        run = replace(run, seed=options.seed, stage_cache=stage_cache, earlier=prior)
        saved = _updated(dataset, options, run, warm_start)
        options = _as_before(options, warm_start.options)
        next_start = _warm_start(saved, options, warm_start.counts, warm_start.horizon)
        checkpoint.finish(dataset.source, saved.data, options, next_start)
        return Built(saved.data, options)
