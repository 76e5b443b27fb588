"""From a log of events to a retriever's file, which has learned every event."""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from leanrec.budget.retrieval import EFFORTS, Plan, plan, plans, search
from leanrec.dataset.events.blocks import Mask
from leanrec.dataset.events.log import EventLog
from leanrec.dataset.events.sequences import SequenceDataset
from leanrec.dataset.events.split import has_enough_fresh_events, split
from leanrec.distributed.group import ProcessGroup
from leanrec.model import open_engine
from leanrec.options import TrainOptions
from leanrec.runtime.recommending.ranking import Popular, measure
from leanrec.runtime.recommending.retriever import Retriever, RetrieverEngine
from leanrec.training.checkpoint.events import EventWarmStart
from leanrec.training.retrieval import serialize
from leanrec.training.retrieval.fit import SIDE, RetrieverFit
from leanrec.training.retrieval.sampler import encoder_of, validation_gains
from leanrec.training.staged import Run
from leanrec.training.warm_start import Prior

_FURTHER = 0.35  # of the epochs that validation chose, for learning the held-out events
_LEAST_FURTHER = 3
_FACTORS = (0.8, 0.6, 0.4, 0.2), (1.25, 1.6)  # on the queries' length: less personal, or more
_EVIDENCE = 1, 2  # standard errors of gain. To lean on popularity is the safer mistake.
_CLEARLY = 1.2  # times the popular items' NDCG
_LOSS_SCORES = 20_000_000  # of queries and items, from which the log loss is estimated
_UPDATE_ROUNDS = 4

_log = logging.getLogger(__name__)


class Retrieved(NamedTuple):
    """A file, the options that make it again, and what an update needs or why there can be none."""

    data: bytes
    options: TrainOptions
    warm_start: EventWarmStart | str


def _dataset(log: EventLog, options: TrainOptions, world: ProcessGroup) -> SequenceDataset:
    held = split(log, options.repeats, options.seed)
    _log.info(held.note)
    return SequenceDataset(log, held, options.repeats, world, options.half_life or 0)


def _opened(fit: RetrieverFit, sections: dict[str, bytes]) -> Retriever:
    data = serialize.write(fit.dataset, fit.recipe, {}, sections)
    engine = open_engine(data, "The new model", "cpu")
    assert isinstance(engine, RetrieverEngine)
    return engine.retriever


def _standard_errors(gaps: np.ndarray) -> float:
    """By how many their mean is above 0."""
    return float(gaps.mean() / (gaps.std() / len(gaps) ** 0.5 + 1e-12))


def _calibrated(retriever: Retriever, dataset: SequenceDataset) -> float:
    """Give the queries the length at which they rank best. Gives that length."""
    encoder = retriever.encoder

    def gains(factor: float) -> np.ndarray:
        retriever.encoder = replace(encoder, scale=factor * encoder.scale)
        return validation_gains(retriever, dataset)

    best = 1.0
    most = gains(best)
    for factors, needed in zip(_FACTORS, _EVIDENCE, strict=True):
        for factor in factors if best == 1 else ():
            if _standard_errors((found := gains(factor)) - most) <= needed:
                break
            best = factor
            most = found
    retriever.encoder = replace(encoder, scale=best * encoder.scale)
    return retriever.encoder.scale


def _log_loss(retriever: Retriever, dataset: SequenceDataset) -> float:
    """Of the softmax over all the items, on some of the validation's queries."""
    items = retriever.table.count
    trial = dataset.split.trial.first(max(_LOSS_SCORES // items, 20))
    queries = retriever.query_vectors(trial.askers)
    parts = np.split(np.arange(items), range(65_536, items, 65_536))
    scores = torch.cat(
        [torch.from_numpy(queries) @ torch.from_numpy(retriever.item_vectors(p)).T for p in parts],
        1,
    )
    wanted = trial.wanted.where(trial.wanted.items >= 0)
    losses = -scores.log_softmax(1).numpy()[wanted.owners(), wanted.items]
    return float(losses.mean()) if len(losses) else math.log(items)


def _quality(retriever: Retriever, dataset: SequenceDataset) -> dict[str, float]:
    """The validation figures, and a warning if the popular items would have done as well."""
    trial = dataset.split.trial
    own = measure(retriever, trial, 10, with_auc=True)
    popular = measure(Popular(retriever.catalogue), trial, 10)
    needed = 1 if own.ndcg.mean() > _CLEARLY * popular.ndcg.mean() else 2
    if _standard_errors(own.ndcg - popular.ndcg) <= needed:
        _log.warning(
            "This model may be no better than recommending the most popular items: validation "
            "NDCG@10 is %.4f against their %.4f. It needs more events for each user and item.",
            own.ndcg.mean(),
            popular.ndcg.mean(),
        )
    return {
        "rows": len(trial.wanted.items),
        "auc": float(own.auc.mean()),
        "log_loss": _log_loss(retriever, dataset),
        "recall@10": float(own.recall.mean()),
        "ndcg@10": float(own.ndcg.mean()),
        "popular_recall@10": float(popular.recall.mean()),
        "popular_ndcg@10": float(popular.ndcg.mean()),
    }


def _sections(fit: RetrieverFit, found: Plan, scale: float | None = None) -> dict[str, bytes]:
    network = fit.finish()
    encoder = encoder_of(network, fit.dataset)
    return serialize.encode(
        network, replace(encoder, scale=scale or encoder.scale), found.dense_bits
    )


def _on_all_events(before: RetrieverFit, options: TrainOptions) -> tuple[RetrieverFit, Plan]:
    """The fit goes on if it can. Otherwise it starts again, for as long as it took before."""
    _log.info("Now learning from the held-out events too. The validation figures are from before.")
    dataset = before.dataset.whole
    is_update = before.run.earlier is not None
    run = replace(before.run, epochs=before.epochs, earlier=before.prior, resumes=not is_update)
    if before.prior:
        further = {
            name: max(_FURTHER * n, min(n, _LEAST_FURTHER)) for name, n in run.epochs.items()
        }
        run = replace(run, epochs=further)
    found = plan(dataset, options, before.recipe)
    return RetrieverFit(dataset, before.recipe, found.table_bytes, run, before.rounds), found


def _measured_and_saved(fit: RetrieverFit, found: Plan, options: TrainOptions) -> Retrieved:
    """Measure the validated fit as a file, and learn what it held out."""
    validated = fit.dataset
    retriever = _opened(fit, _sections(fit, found))
    scale = _calibrated(retriever, validated)
    figures = _quality(retriever, validated)
    del retriever
    if validated.split.held.count:
        fit, found = _on_all_events(fit, options)
    figures["held_out_rows"] = fit.dataset.rows - validated.rows
    return _saved(fit, found, options, scale, figures)


def _saved(
    fit: RetrieverFit, found: Plan, options: TrainOptions, scale: float, figures: dict[str, float]
) -> Retrieved:
    """The file of a fit that has learned all that it may, with its users."""
    dataset = fit.dataset
    recipe = fit.recipe
    sections = _sections(fit, found, scale)
    users = 0 if options.no_users else len(dataset.log.user_keys)
    floats = len(dataset.log.ids) * recipe.width + users * recipe.dim
    figures = figures | {
        "training_rows": dataset.rows,
        "float32_bytes": serialize.fixed_bytes(dataset, recipe, 32) + 4 * floats,
    }
    if users:
        left = (options.budget or math.inf) - serialize.fixed_bytes(
            dataset, recipe, found.dense_bits
        )
        left -= len(sections["embedding"])
        sections["users"], kept = serialize.encode_users(dataset, _opened(fit, sections), left)
        if kept < users:
            _log.warning(
                "%s holds %s of the %s users. The others get the popular items, unless "
                "their history is given.",
                "--memory" if kept == serialize.most_users(dataset, recipe.dim) else "The budget",
                f"{kept:,}",
                f"{users:,}",
            )
    data = serialize.write(dataset, recipe, figures, sections)
    if options.budget is not None and len(data) > options.budget:
        raise RuntimeError(f"{recipe.embedding} took more bytes than it claimed")
    if not fit.prior:
        return Retrieved(data, options, f"--embedding {recipe.embedding} cannot go on learning")
    return Retrieved(data, options, EventWarmStart(options, dataset.log, fit.prior, scale, figures))


def train_retriever(
    log: EventLog, options: TrainOptions, run: Run, world: ProcessGroup
) -> Retrieved:
    """The best retriever found for the events."""
    best = search(_dataset(log, options, world), options, run)
    return _measured_and_saved(best.fit, best.plan, best.settle(options))


def _with_features_of(log: EventLog, earlier: EventWarmStart) -> Prior:
    """The prior, with a vector for each of the log's side features. A new one's is zeros."""
    prior = earlier.prior
    old = {name: row for row, name in enumerate(earlier.log.tags.feature_names())}
    known = prior.head.get(SIDE, prior.vectors[:0])
    rows = [old.get(name, -1) for name in log.tags.feature_names()]
    side = torch.nn.functional.pad(known, (0, 0, 0, 1))[torch.tensor(rows, dtype=torch.int64)]
    return replace(prior, head=prior.head | {SIDE: side})


def update_retriever(
    log: EventLog, earlier: EventWarmStart, options: TrainOptions, run: Run, world: ProcessGroup
) -> Retrieved:
    """The earlier retriever, after it has learned the log's fresh events."""
    run = replace(run, earlier=_with_features_of(log, earlier))
    rounds = min(EFFORTS[options.effort].rounds, _UPDATE_ROUNDS)
    if log.valid is not None or has_enough_fresh_events(log):
        dataset = _dataset(log, options, world)
        found = plans(dataset, options)[0]
        fit = RetrieverFit(dataset, found.recipe, found.table_bytes, run, rounds)
        return _measured_and_saved(fit, found, options)
    _log.info("The new events are too few to validate on. The validation figures are from before.")
    old = split(log, options.repeats, options.seed, all_fresh=True)
    held = old._replace(held=Mask.of(log.blocks, lambda events: events.fresh))
    dataset = SequenceDataset(log, held, options.repeats, world, options.half_life or 0).whole
    found = plans(dataset, options.model_copy(update={"epochs": options.epochs or _LEAST_FURTHER}))[
        0
    ]
    fit = RetrieverFit(dataset, found.recipe, found.table_bytes, run, rounds)
    return _saved(fit, found, options, earlier.scale, earlier.figures)
