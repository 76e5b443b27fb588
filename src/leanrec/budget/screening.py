"""What each column says of the label, judged one by one and without a fit.

With few rows for each column, a model of them all learns their noise, and takes long over it. Many
weak columns can still say much between them, so none is left out if the validation rows show that.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from leanrec.dataset.dataset import Dataset
from leanrec.features.examples import Examples

_MANY_COLUMNS = 128
_ROWS_PER_COLUMN = 20  # with more, a model can find columns that matter only together
_LEAST_KEPT = 8
_OUTPUTS = 16
_SURE = 3  # standard errors, for one column to be kept
_MISSED = 2.5  # and for the others between them to be
_CERTAIN = 6  # and for one never to be dropped as useless
_MOST_ROWS = 300_000
_MOST_IDS = 1_000_000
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


class _Marginal(NamedTuple):
    """One field alone: its column, the evidence that it matters, and each code's effects."""

    column: str
    evidence: float
    first_code: int
    effects: np.ndarray


def _marginals(dataset: Dataset, rows: Examples) -> dict[int, _Marginal]:
    """Of each field that holds one ID."""
    schema = dataset.schema
    residuals = _residuals(dataset, rows)
    found = {}
    for at in schema.layout.singles.tolist():
        field = schema.fields[at]
        first, end = dataset.vocabulary.starts[schema.layout.vocabs[at] :][:2]
        codes = rows.field(at) - first
        counts = np.bincount(codes, minlength=end - first)
        sums = np.array([np.bincount(codes, line, end - first) for line in residuals])
        evidence = _evidence(counts, sums, ordered=schema.number_of(field) is not None)
        found[at] = _Marginal(field.columns[0], evidence, first, sums / (counts + _RIDGE))
    return found


def telling_columns(dataset: Dataset) -> tuple[str, ...]:
    """Those that surely say something of the label. A time may say only what has passed."""
    schema = dataset.schema
    names = set()
    if len(dataset.vocabulary.keys) <= _MOST_IDS:
        marginals = _marginals(dataset, dataset.train.load(0).slice(0, _MOST_ROWS))
        names = {one.column for one in marginals.values() if one.evidence > _CERTAIN}
    found = (name for name in schema.names if name in names and schema.by_name[name].role != "time")
    return dataset.world.broadcast(tuple(found))


def _idle(dataset: Dataset, kept: Collection[str]) -> tuple[str, ...]:
    schema = dataset.schema
    valid = dataset.valid
    marginals = _marginals(dataset, dataset.train.load(0))
    evidence: dict[str, float] = {}
    for one in marginals.values():
        if one.column not in kept:
            evidence[one.column] = max(one.evidence, evidence.get(one.column, one.evidence))
    ranked = sorted(evidence, key=evidence.__getitem__, reverse=True)
    idle = {name for name in ranked[_LEAST_KEPT:] if evidence[name] < _SURE}
    residuals = _residuals(dataset, valid)
    guesses = np.zeros(residuals.shape)
    for at, one in marginals.items():
        if one.column in idle:
            guesses += one.effects[:, np.asarray(valid.field(at)) - one.first_code]
    guesses -= guesses.mean(1, keepdims=True)
    agreement = np.sum(guesses * residuals, 0)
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
