"""Which crosses are worth a fit: those that explain what a model's errors still have in common.

Each combination of a pair's values takes one shrunken Newton step on the training rows. The pair
is judged by what those steps would save on the validation rows.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from leanrec.features.examples import Examples
from leanrec.objectives import Objective
from leanrec.training.fit import Fit

_ROWS = 300_000
_COLUMNS = 24
_MOST_CELLS = 40_000_000  # rows times pairs times outputs
_OUTPUTS = 4
_SLOTS = 1_000_003
_RIDGE = 8
_SURE = 3.0  # standard errors
_LEAST_GAIN = 0.0003  # of the loss, for each cross
_MOST_CROSSES = 6


class _Errors(NamedTuple):
    """Some rows' IDs by column, and the `[outputs, rows]` derivatives of their loss."""

    ids: dict[str, np.ndarray]
    grads: np.ndarray
    hessians: np.ndarray


def _derivatives(objective: Objective, rows: Examples, raw: np.ndarray) -> np.ndarray:
    found = np.zeros((2, objective.outputs, len(rows)))
    for one, link in zip(objective.known(rows.labels, raw, None), objective.links, strict=True):
        both = one.objective.grad(one.labels, one.raw), one.objective.hessian(one.raw)
        own = found[:, link["first"] : link["end"]]
        own[:, :, one.rows] = [part.reshape(-1, one.objective.outputs).T for part in both]
    return found if rows.weights is None else found * rows.weights


def _errors(fit: Fit, names: list[str]) -> Iterator[_Errors]:
    """Of some training rows, and then of the validation rows. IDs count from 0 in each column."""
    dataset = fit.dataset
    objective = dataset.objective
    schema = dataset.schema
    train = dataset.train.load(0)
    train = train.slice(max(len(train) - _ROWS, 0), len(train))
    ids = fit.network.ids_of(dataset.vocabulary)
    for rows in (train, dataset.valid):
        raw = fit.network.eval().raw(rows.translate(ids))
        derivatives = _derivatives(
            objective, rows, objective.calibrated(rows.labels, raw, rows.weights)
        )
        if rows is train:
            outputs = np.argsort(-derivatives[1].sum(1), kind="stable")[:_OUTPUTS]
        fields = {name: schema.field_of(name) for name in names}
        firsts = dataset.vocabulary.starts[list(schema.layout.vocabs)]
        own = {name: rows.field(at) - firsts[at] for name, at in fields.items()}
        yield _Errors(own, *derivatives[:, outputs])


def _steps(pair: tuple[str, str], train: _Errors, valid: _Errors) -> list[np.ndarray]:
    """What the cross would add to the raw outputs of both kinds of rows."""
    left, right = pair
    width = max(train.ids[right].max(), valid.ids[right].max()) + 1
    slots = [(own.ids[left] * width + own.ids[right]) % _SLOTS for own in (train, valid)]
    size = max(own.max() for own in slots) + 1
    sums = [[np.bincount(slots[0], line, size) for line in one] for one in train[1:]]
    steps = -np.array(sums[0]) / (np.array(sums[1]) + _RIDGE)
    return [steps.take(own, 1) for own in slots]


def _gain(steps: np.ndarray, valid: _Errors) -> tuple[float, float]:
    """The nats saved at the best multiple of the steps, and that multiple. Chance saves none."""
    slopes = -np.sum(steps * valid.grads, 0)
    if slopes.sum() <= _SURE * np.sqrt(np.sum(slopes**2)):
        return 0, 0
    times = slopes.sum() / np.sum(steps**2 * valid.hessians)
    return times * slopes.sum() / 2, times


def propose(fit: Fit, importance: np.ndarray) -> tuple[tuple[str, str], ...]:
    """Pairs among the columns whose fields have the most `importance`."""
    dataset = fit.dataset
    schema = dataset.schema
    singles = [column.name for column in schema.columns if column.role not in ("list", "time")]
    names = sorted(singles, key=lambda name: -importance[schema.field_of(name)])[:_COLUMNS]
    if len(names) < 2:
        return ()
    train, valid = _errors(fit, names)
    taken = set(map(frozenset, schema.crosses))
    by_rank = sorted(itertools.combinations(names, 2), key=lambda pair: names.index(pair[1]))
    pairs = [pair for pair in by_rank if frozenset(pair) not in taken]
    pairs = pairs[: _MOST_CELLS // train.grads.size]
    least = _LEAST_GAIN * fit.loss * len(dataset.valid)
    chosen: list[tuple[str, str]] = []
    while len(chosen) < _MOST_CROSSES:
        gains = {pair: _gain(_steps(pair, train, valid)[1], valid) for pair in pairs}
        if not (pairs := [pair for pair in pairs if gains[pair][0] > least]):
            break
        chosen.append(max(pairs, key=gains.__getitem__))
        pairs.remove(chosen[-1])
        on_train, on_valid = _steps(chosen[-1], train, valid)
        train.grads[:] += on_train * train.hessians
        valid.grads[:] += gains[chosen[-1]][1] * on_valid * valid.hessians
    return dataset.world.broadcast(tuple(chosen))
