"""Which columns of a wide, short log say nothing of the label, judged one by one and without a fit.

With few rows for each column, a model of them all learns their noise, and takes long over it. Many
weak columns can still say much between them, so none is left out if the validation rows show that.
"""

from collections.abc import Collection

import numpy as np

from leanrec.dataset.dataset import Dataset
from leanrec.features.examples import Examples

_MANY_COLUMNS = 128
_ROWS_PER_COLUMN = 20  # with more, a model can find columns that matter only together
_LEAST_KEPT = 8
_OUTPUTS = 16
_SURE = 3  # standard errors, for one column to be kept
_MISSED = 2.5  # and for the others between them to be
_RIDGE = 20  # rows


def _residuals(dataset: Dataset, rows: Examples) -> np.ndarray:
    """`[outputs, rows]`: the weighted targets less their mean, with a mean square of 1 or 0."""
    targets = dataset.objective.targets(rows.labels).reshape(len(rows), -1).T
    outputs = np.argsort(-np.abs(dataset.mean_targets), kind="stable")[:_OUTPUTS]
    known = ~np.isnan(targets[outputs])
    weights = known * (1.0 if rows.weights is None else rows.weights)
    targets = np.where(known, targets[outputs], 0)
    means = np.sum(weights * targets, 1) / np.maximum(weights.sum(1), 1e-30)
    residuals = weights * (targets - means[:, None])
    return residuals / np.sqrt(np.mean(residuals**2, 1, keepdims=True) + 1e-30)


def _standard_errors(chi_squares: np.ndarray, freedom: int) -> float:
    """How far the largest is past chance, by Wilson and Hilferty's cube root."""
    variance = 2 / (9 * freedom)
    return float((np.cbrt(chi_squares.max() / freedom) - 1 + variance) / variance**0.5)


def _evidence(counts: np.ndarray, sums: np.ndarray, ordered: bool) -> float:
    """That the groups' mean residuals differ or, if they are `ordered`, that those rise or fall."""
    sums = sums[:, counts > 0]
    counts = counts[counts > 0]
    if len(counts) < 2:
        return -np.inf
    found = _standard_errors(np.sum(sums**2 / counts, 1), len(counts) - 1)
    if not ordered:
        return found
    ranks = np.cumsum(counts) - counts / 2 - counts.sum() / 2
    return max(found, _standard_errors((sums @ ranks) ** 2 / (counts @ ranks**2), 1))


def _idle(dataset: Dataset, kept: Collection[str]) -> tuple[str, ...]:
    schema = dataset.schema
    train = dataset.train.load(0)
    valid = dataset.valid
    residuals = _residuals(dataset, train)
    evidence: dict[str, float] = {}
    effects = []  # each field's column, and what each of its IDs adds to the residuals
    for at, field in enumerate(schema.fields):
        name = field.columns[0]
        if field.is_list or name in kept:
            continue
        first, end = dataset.vocabulary.starts[schema.layout.vocabs[at] :][:2]
        codes = train.field(at) - first
        counts = np.bincount(codes, minlength=end - first)
        sums = np.array([np.bincount(codes, line, end - first) for line in residuals])
        own = _evidence(counts, sums, ordered=schema.number_of(field) is not None)
        evidence[name] = max(own, evidence.get(name, own))
        effects.append((name, valid.field(at), first, sums / (counts + _RIDGE)))
    ranked = sorted(evidence, key=evidence.__getitem__, reverse=True)
    idle = {name for name in ranked[_LEAST_KEPT:] if evidence[name] < _SURE}
    guesses = np.zeros((len(residuals), len(valid)))
    for name, codes, first, own_effects in effects:
        if name in idle:
            guesses += own_effects[:, codes - first]
    guesses -= guesses.mean(1, keepdims=True)
    agreement = np.sum(guesses * _residuals(dataset, valid), 0)
    if agreement.sum() > _MISSED * np.sqrt(np.sum(agreement**2)):
        return ()
    return tuple(name for name in schema.names if name in idle)


def idle_columns(dataset: Dataset, kept: Collection[str]) -> tuple[str, ...]:
    """The columns to start the search without, `kept` aside. Most logs have none."""
    columns = len(dataset.schema.columns)
    if columns < _MANY_COLUMNS or dataset.rows > _ROWS_PER_COLUMN * columns:
        return ()
    world = dataset.world
    return world.broadcast(_idle(dataset, set(kept)) if world.rank == 0 else ())
