"""Measuring what a new model's file is to remember of its training rows."""

import logging
from typing import Any

import numpy as np

from leanrec.dataset.dataset import Dataset
from leanrec.dataset.vocab.vocabulary import RARE
from leanrec.features.examples import Examples, Ragged
from leanrec.host import paging
from leanrec.kernels.ids.hashing import MISSING
from leanrec.modelfile.profile import BINS, Profile
from leanrec.runtime import drift
from leanrec.runtime.engine import FileEngine
from leanrec.runtime.explanation import Explainer

_COUNTED_IDS = 3_000_000
_EXPLAINED_IDS = 4_000_000
_EXPLAINED_ROWS = (16, 2_000)
_NEARLY_ALL = 0.8  # of the parts' variance
_MUCH = 0.35  # of the log loss of a model that knows nothing
_MUCH_OF_A_NUMBER = 0.75  # as an honest column can explain most of its variance

_log = logging.getLogger(__name__)


def _sample(examples: Examples, rows: int) -> Examples:
    rows = min(rows, len(examples))
    return examples.take(np.sort(np.random.default_rng(0).choice(len(examples), rows, False)))


def _counted(dataset: Dataset, rows: Examples, field: int) -> tuple[np.ndarray, np.ndarray]:
    """A field's distinct keys, and their counts. IDs whose keys were not kept get random ones."""
    schema = dataset.schema
    vocabulary = dataset.vocabulary
    vocab = schema.layout.vocabs[field]
    is_shared = len(schema.vocabularies[vocab]) > 1
    if is_shared or schema.fields[field].name in dataset.folded or dataset.sharded:
        codes = rows.field(field)
        codes = codes.items if isinstance(codes, Ragged) else codes
        codes, counts = np.unique(codes, return_counts=True)
    else:  # its counts are the field's own, and in an update include the earlier rows
        codes = np.arange(*vocabulary.starts[vocab : vocab + 2])
        counts = vocabulary.counts[codes]
    keys = vocabulary.keys[codes]
    if not (rare := keys == RARE).any():
        return keys, counts.astype(float)
    others = np.random.default_rng(0).integers(2**62, size=100 * BINS)
    shared = np.full(len(others), counts[rare].sum() / len(others))
    return np.r_[keys[~rare], others], np.r_[counts[~rare], shared]


def _warn_of_leaks(dataset: Dataset, variances: np.ndarray, raw: np.ndarray) -> None:
    """`variances` are those of the parts, as `[labels, columns]`."""
    schema = dataset.schema
    objective = dataset.objective
    valid = dataset.valid
    if len(schema.columns) + len(schema.dropped or ()) < 2:
        return
    constant = np.broadcast_to(
        objective.baseline(dataset.mean_targets), (len(raw), objective.outputs)
    )
    losses = [
        [
            one.objective.mean_loss(one.labels, one.raw, one.weights) if len(one.labels) else 0
            for one in objective.known(valid.labels, own, None)
        ]
        for own in (raw, objective.shaped(constant))
    ]
    for label, own, loss, worst in zip(schema.labels, variances, *losses, strict=True):
        much = _MUCH if label.spread is None else _MUCH_OF_A_NUMBER
        if own.max() > _NEARLY_ALL * own.sum() and loss < (1 - much) * worst:
            name = schema.names[own.argmax()]
            _log.warning(
                "Column %r is a likely leak: it alone explains nearly all that the model knows of "
                "%r. If it is recorded after the outcome, leave it out with --ignore %s.",
                *(name, label.name, name),
            )


def _frequencies(
    engine: FileEngine, dataset: Dataset, rows: Examples
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The profile's salts, shares and pruned shares."""
    schema = dataset.schema
    fields = len(schema.fields)
    counted = [_counted(dataset, rows, field) for field in range(fields)]
    pruned = np.zeros(fields)
    for at, (field, (keys, counts)) in enumerate(zip(schema.fields, counted, strict=True)):
        if not schema.number_of(field):
            counts = counts * (keys != MISSING)
            pruned[at] = counts @ engine.rowless(at, keys) / max(counts.sum(), 1)
    salts = []
    shares = []
    for column in schema.columns:
        keys, counts = counted[schema.field_of(column.name) + (column.role == "time")]
        salts.append(drift.best_salt(column, keys, counts))
        shares.append(drift.binned(column, keys, counts, salts[-1]) / max(counts.sum(), 1))
    return np.array(salts), np.array(shares), pruned


def profile_of(engine: FileEngine, dataset: Dataset, raw: np.ndarray | None) -> Profile:
    """Given the validation rows' `raw` outputs, it also names any column that looks like a leak."""
    world = dataset.world
    explainer = Explainer(engine)
    found: Any = None
    if world.rank == 0:
        rows = _sample(dataset.train.load(0), _COUNTED_IDS // len(dataset.schema.fields))
        cost = explainer.ids_per_row * max(dataset.objective.outputs // 8, 1)
        explained = _sample(rows, int(np.clip(_EXPLAINED_IDS // cost, *_EXPLAINED_ROWS)))
        found = _frequencies(engine, dataset, rows), explained.translate(dataset.vocabulary.keys)
    frequencies, explained = world.broadcast(found)
    paging.release()
    own = explained.slice(*world.share(len(explained)))
    parts = world.joined([explainer.uncentred(own).parts] if len(own) else [])
    centres = parts.mean(0)
    firsts = dataset.objective.links["first"]
    sizes = np.add.reduceat(np.abs(parts - centres).mean(0), firsts, 1)
    importance = (sizes / np.maximum(sizes.sum(0), 1e-30)).mean(1)
    if raw is not None:
        _warn_of_leaks(dataset, np.add.reduceat(parts.var(0), firsts, 1).T, raw)
    return Profile(importance, centres, *frequencies)
