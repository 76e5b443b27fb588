"""Designing one vocabulary's axes and tiers.

Moving row `r` by `e` costs about `weight[r] * e @ metric @ e / 2` in summed loss. At a given price
per bit, a design minimises `damage + price * bits`:

1. Turn the rows to the axes in which the metric is the identity and the rows are uncorrelated.
2. Sort the rows into tiers by weight, and give each tier the best bits and step for each axis.
3. Move each row to its cheapest tier, or drop it and its key. Repeat from 1.

A large table is designed on a sample of its rows.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from leanrec.kernels.forward.tables.trellis import REACH, overshoots, row_errors
from leanrec.storage.keyindex import FALSE_MATCH_BITS, fingerprinted
from leanrec.storage.tiered import MAX_BITS, frame_codes, frame_of, step_codes, step_sizes

_ROUNDS = 4
_MOST_TIERS = 12
_OUTLYING = 4  # times the mean square: such rows start in a further tier
SAMPLED_ROWS = 30_000
_WASTE = 1.2  # the code's squared error, over the least that a Gaussian allows at its rate
_FLOOR = 0.3  # the share of a tier's error that even a row of zeros gets
# Steps, in standard deviations. The wider ones reach outliers, at these multiples of the error.
_STRETCHES = np.array([1.15, 1.4, 1.8, 2.4, 3.5, 5])
_STRETCH_COSTS = np.array([1, 1.05, 1.3, 1.9, 3.6, 7])
_COUNTED_ERRORS = 9  # standard errors, within which no value is an outlier
_LEVELS = np.linspace(-1, 1, 41)  # bits, by which all of a tier's rates may move
_STEP_BITS = 9  # what an axis in use adds to its tier's description
_TIER_BITS = 24  # to describe a tier, and one number of a frame
_FRAME_BITS = 8


@dataclass
class Table:
    """One vocabulary's trained rows. Row 0 is the unseen row, which has no key."""

    values: np.ndarray  # float32 [rows, width]
    weights: np.ndarray  # [rows]
    metric: np.ndarray  # [width, width]
    keys: np.ndarray  # int64 [rows - 1]
    lossy: bool  # whether hashed keys are cut to fingerprints
    keeps_rows: bool = False  # whether no row may be dropped
    stands_for: np.ndarray | None = None  # in a sample: how many of the table's rows each is

    @cached_property
    def sample(self) -> "Table":
        """The rows to design on."""
        return sampled(self, SAMPLED_ROWS) if self.stands_for is None else replace(self)


def sampled(table: Table, size: int) -> Table:
    """About `size` of the rows. Heavier ones are likelier, and the unseen row is certain."""
    if len(table.values) <= size:
        return replace(table, stands_for=np.ones(len(table.values), np.float32))
    soft = np.sqrt(table.weights)
    chances = size / 2 * (soft / soft.sum() + table.weights / table.weights.sum())
    chances[0] = 1
    rows = np.flatnonzero(np.random.default_rng(0).random(len(chances), np.float32) < chances)
    return replace(
        table,
        values=table.values[rows],
        weights=table.weights[rows],
        keys=table.keys[rows[1:] - 1],
        stands_for=1 / np.minimum(chances[rows], 1),
    )


class Tiers(NamedTuple):
    """`[tiers, width]`: their codes, and the error that those are expected to leave."""

    bits: np.ndarray
    steps: np.ndarray
    shares: np.ndarray  # of a value's square
    reaches: np.ndarray  # beyond which all of a value is lost
    floors: np.ndarray  # [tiers]: of any row

    def damage(self, values: np.ndarray, weights: np.ndarray, stakes: np.ndarray) -> np.ndarray:
        """`[tiers, rows]`: that of coding each row as each tier does."""
        scales = np.sqrt(stakes).astype(np.float32)
        axes = np.ascontiguousarray((values * scales).T)
        errors = row_errors(axes, self.shares, self.reaches * scales)
        return (errors + self.floors[:, None].astype(np.float32)) * weights / 2


class Design(NamedTuple):
    """All that it takes to put a row in its cheapest tier, or to drop it."""

    default: np.ndarray  # what a dropped row reads: the unseen row
    default_weight: float
    default_tier: int
    frame: np.ndarray | None  # as a group's, with all its axes
    stakes: np.ndarray  # the metric's diagonal, in those axes
    tiers: Tiers
    tier_bits: np.ndarray  # of a row in each tier, without its key
    gap_bits: float  # of a key that is stored exactly
    cost: float  # damage + price * bits
    kept: int  # of the rows that it was designed on

    def coordinates(self, values: np.ndarray) -> np.ndarray:
        return _coordinates(values, self.frame)


def _coordinates(values: np.ndarray, frame: np.ndarray | None) -> np.ndarray:
    if frame is None:
        return values
    frame = frame.astype(np.float64)
    return (values - np.float32(frame[0])) @ np.float32(np.linalg.pinv(frame[1:]))


def axes_in_use(steps: np.ndarray) -> int:
    """How many of the first axes a frame must have, for tiers with these `steps`."""
    return 1 + int(np.flatnonzero(steps.any(0)).max(initial=-1))


def _gap_bits(table: Table, kept: float) -> float:
    """About what it costs to store a key exactly, when `kept` are stored."""
    exact = table.keys[~(fingerprinted(table.keys) & table.lossy)].astype(np.float64)
    spread = 2 * np.subtract(*np.percentile(exact, [75, 25])) if len(exact) else 0
    return math.log2(max(spread / max(kept, 1) - 1, 1)) + (2 if spread > 2 * kept else 0)


def key_bits(keys: np.ndarray, lossy: bool, gap_bits: float) -> np.ndarray:
    """About what it costs to store each key."""
    return np.where(fingerprinted(keys) & lossy, FALSE_MATCH_BITS + 2.5, gap_bits)


def _principal_axes(values: np.ndarray, soft: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """The frame, a centre and then a basis, as a file will hold it."""
    centre = np.float32(soft @ values / soft.sum())
    strengths, directions = np.linalg.eigh(metric)
    root = np.sqrt(np.maximum(strengths, 1e-4))
    whitened = (values - centre) @ (directions * root).astype(np.float32)
    turn = np.linalg.eigh((whitened.T * soft) @ whitened)[1][:, ::-1]
    return frame_of(frame_codes(np.r_[[centre], turn.T @ (directions / root).T]))


def _left(rates: np.ndarray) -> np.ndarray:
    """The share of a variance that is left as error, at so many bits for each value."""
    least = 4.0**-rates
    return least * (_WASTE - (_WASTE - 1) * least)


def _rates(harms: np.ndarray, rows: float) -> np.ndarray:
    """Bits for each axis, by reverse water-filling. Their sum is a whole number.

    `harms` is what leaving an axis out would cost a row, in bits.
    """
    wanted = np.log2(np.maximum(harms * _WASTE * math.log(4), 1e-30)) / 2
    rates = wanted.clip(0, MAX_BITS)
    used = rows * (harms * (1 - _left(rates)) - rates) > _STEP_BITS
    total = round(rates[used].sum())
    filled = np.where(used, (wanted + _LEVELS[:, None]).clip(0, MAX_BITS), 0)
    rates = filled[np.abs(filled.sum(1) - total).argmin()]
    return (rates * total / max(rates.sum(), 1e-9)).clip(0, MAX_BITS)


def _tier(
    axes: np.ndarray, weights: np.ndarray, rows: float, stakes: np.ndarray, price: float
) -> Tiers:
    """The one tier that serves these rows best. `axes` is `[width, rows]`."""
    summed = np.float64(np.square(axes) @ weights)
    variances = summed / weights.sum()
    rates = _rates(summed * stakes / (2 * price * rows), rows)
    left = _left(rates)
    choices = step_sizes(step_codes(np.outer(np.sqrt(variances * (1 - left)), _STRETCHES)))
    # At a low rate many values are beyond reach, and `left` has counted that.
    counted = _COUNTED_ERRORS * np.sqrt(variances * left)
    reaches = np.maximum(choices * REACH, counted[:, None], dtype=np.float32)
    beyond = overshoots(np.ascontiguousarray(axes), weights, reaches)
    best = (np.outer(summed * left, _STRETCH_COSTS) + beyond).argmin(1)
    chosen = np.arange(len(best)), best
    left = np.minimum(left * _STRETCH_COSTS[best], 1)
    floors = _FLOOR * left * (1 - left)
    # An axis with a fraction of a bit lives on the paths that the axes before it leave open.
    bits = np.diff(np.floor(np.cumsum(rates) + 0.75), prepend=0).clip(0, MAX_BITS)
    bits = np.where(choices[chosen] > 0, bits, 0).astype(np.uint8)
    shares = (left - floors).astype(np.float32)
    return Tiers(bits, choices[chosen], shares, reaches[chosen], floors @ (variances * stakes))


def _worthwhile(costs: np.ndarray, dropping: np.ndarray, overheads: np.ndarray) -> np.ndarray:
    """The tiers that save more than their description costs. `costs` is `[tiers, rows]`."""
    tiers = np.arange(len(costs))
    while len(tiers) > 1:
        mine = costs[tiers]
        best = mine.argmin(0)
        first, second = np.partition(mine, 1, axis=0)[:2]
        margin = np.minimum(second, dropping) - np.minimum(first, dropping)
        gains = np.bincount(best, margin, len(tiers)) - overheads[tiers]
        if gains.min() > 0:
            break
        tiers = np.delete(tiers, gains.argmin())
    return tiers


def distances(
    values: np.ndarray, weights: np.ndarray, metric: np.ndarray, point: np.ndarray
) -> np.ndarray:
    """The damage of replacing each row by `point`."""
    apart = values - point.astype(np.float32)
    return weights * np.einsum("ij,ij->i", apart @ metric, apart) / 2


def _design(table: Table, price: float, turned: bool) -> Design:
    """The design with the least cost, with or without axes of its own."""
    fixed = (np.arange(len(table.values)) == 0) | table.keeps_rows
    many = table.stands_for
    assert many is not None
    summed = table.weights * many
    apart = partial(distances, table.values, table.weights, table.metric)
    dropping = apart(np.average(table.values, 0, summed))
    gap_bits = _gap_bits(table, float(many[dropping > 8 * price].sum(dtype=np.float64)))
    keys = np.append(0, key_bits(table.keys, table.lossy, gap_bits))
    kept = fixed | (dropping > price * (keys + 3))
    levels = np.log(table.weights.max() / table.weights) / math.log(3)
    tiers = np.minimum(levels, _MOST_TIERS - 1).astype(np.int64)
    lengths = dropping / table.weights
    tiers[lengths > _OUTLYING * np.average(lengths, weights=many)] = _MOST_TIERS
    stakes = np.ones(len(table.metric)) if turned else np.diag(table.metric)
    for _ in range(_ROUNDS):
        # The unseen row stands in for every dropped row too.
        absent = np.where(kept, 0, summed)
        absent[0] = table.weights[0]
        default = absent @ table.values / absent.sum()
        dropping = np.where(fixed, np.inf, apart(default))
        rows = np.flatnonzero(kept | (dropping > price * keys))
        values = table.values[rows]
        weights = table.weights[rows]
        own = many[rows]
        values[0] = default
        weights[0] = absent.sum()
        frame = None
        if turned:  # the heaviest rows get many bits whichever way the axes point
            soft = np.sqrt(weights * kept[rows]) * own
            frame = _principal_axes(values, soft, table.metric)
            values = _coordinates(values, frame)
        members = [kept[rows] & (tiers[rows] == tier) for tier in np.unique(tiers[kept])]
        sizes = np.array([own[mask].sum(dtype=np.float64) for mask in members])
        designs = [
            _tier(values[mask].T, weights[mask] * own[mask], size, stakes, price)
            for mask, size in zip(members, sizes, strict=True)
        ]
        designed = Tiers(*map(np.array, zip(*designs, strict=True)))
        bits, steps = designed.bits, designed.steps

        damage = designed.damage(values, weights, stakes)
        tier_bits = bits.sum(1) + np.log2(sizes.sum() / sizes)
        costs = (damage + price * (tier_bits[:, None] + keys[rows])) * own
        dropping *= many
        overheads = price * (_TIER_BITS + _STEP_BITS * np.count_nonzero(steps, 1))
        used = _worthwhile(costs, dropping[rows], overheads)
        best = costs[used].argmin(0)
        stays = costs[used].min(0) < dropping[rows]
        is_settled = np.array_equal(stays, kept[rows]) and (tiers[rows] == best)[stays].all()
        kept = np.zeros_like(kept)
        kept[rows] = stays
        tiers[rows] = best
        if is_settled:  # another round would be this one again
            break
    total = costs[used[best[stays]], np.flatnonzero(stays)].sum() + overheads[used].sum()
    total += dropping[~kept].sum()
    if turned:
        total += price * _FRAME_BITS * (1 + axes_in_use(steps[used])) * (1 + len(stakes))
    return Design(
        default,
        float(weights[0]),
        int(best[0]),
        frame,
        stakes,
        Tiers(*(part[used] for part in designed)),
        tier_bits[used],
        gap_bits,
        float(total),
        int(stays.sum()),
    )


def design(table: Table, price: float) -> Design:
    """The better of a design with axes of its own and one without."""
    table = table.sample
    rows, width = table.values.shape
    if rows <= width:
        return _design(table, price, turned=False)
    turned = _design(table, price, turned=True)
    if turned.kept >= max(16, width * width // 64) * width:  # its frame is as nothing
        return turned
    return min(turned, _design(table, price, turned=False), key=lambda one: one.cost)
