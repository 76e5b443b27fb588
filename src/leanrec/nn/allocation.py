"""Giving bits to the rows and axes where the loss needs them.

Moving row `r` by `e` costs about `weight[r] * e @ metric @ e / 2` in summed loss. At a given price
per bit, each vocabulary minimises `damage + price * bits` on its own:

1. Turn its rows to the axes in which the metric is the identity and the rows are uncorrelated.
2. Sort the rows into tiers by weight, and give each tier the best bits and step for each axis.
3. Move each row to its cheapest tier, or drop it and its key. Repeat from 1.

The price is then searched until the stored form fits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from leanrec.kernels.forward.tables.tiers import axis_errors, row_errors
from leanrec.storage.keyindex import FALSE_MATCH_BITS, fingerprinted
from leanrec.storage.tiered import Group, half_range, step_codes, step_sizes

_ROUNDS = 3
_MOST_TIERS = 12
_PROHIBITIVE = 1e12  # a price at which no bit is worth having
_REST_OF_FILE = 1000  # bytes, at the least
# The best uniform steps for a unit Gaussian at 1 to 8 bits, each also tried narrower and wider.
_GAUSSIAN_STEPS = np.array([1.596, 0.996, 0.586, 0.335, 0.188, 0.104, 0.057, 0.031])
_STRETCHES = np.array([0.55, 0.8, 1.0, 1.3, 1.8])
_CHOICE_BITS = np.r_[0, np.repeat(np.arange(1, 9), len(_STRETCHES))].astype(np.uint8)
_CHOICE_HALVES = half_range(_CHOICE_BITS)
_CHOICE_STEPS = np.r_[1, np.outer(_GAUSSIAN_STEPS, _STRETCHES).ravel()]
_STEP_BITS = 11  # what an axis in use adds to its tier's description
_CHOICE_OVERHEADS = _STEP_BITS * (_CHOICE_BITS > 0)
_TIER_BITS = 24  # to describe a tier, and one number of a frame
_FRAME_BITS = 16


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


@dataclass
class Share:
    """What one vocabulary gets. `group` holds the `kept` rows, the unseen row first."""

    kept: np.ndarray
    group: Group
    damage: float

    def keys(self, table: Table) -> np.ndarray:
        """Those of the kept rows, but for the unseen row."""
        return table.keys[self.kept[1:] - 1]

    def coordinates(self, order: np.ndarray) -> np.ndarray:
        """Those of the kept rows, in this order."""
        return self.group.coordinates[order]


class Rule(NamedTuple):
    """What it takes to judge further rows by a share's tiers."""

    default: np.ndarray  # what a dropped row reads
    frame: np.ndarray | None  # as a group's, with all its axes
    scales: np.ndarray  # of the axes, in which the metric is the identity
    tier_bits: np.ndarray  # of a row in each tier, without its key
    gap_bits: float  # of a key that is stored exactly

    def coordinates(self, values: np.ndarray) -> np.ndarray:
        if self.frame is None:
            return values
        onto = np.linalg.inv(self.frame[1:]).astype(np.float32)
        return (values - self.frame[0].astype(np.float32)) @ onto


class Choice(NamedTuple):
    cost: float  # damage + price * bits
    share: Share
    rule: Rule


def _gap_bits(table: Table, kept: float) -> float:
    """About what it costs to store a key exactly, when `kept` are stored."""
    exact = table.keys[~(fingerprinted(table.keys) & table.lossy)].astype(np.float64)
    spread = 2 * np.subtract(*np.percentile(exact, [75, 25])) if len(exact) else 0
    return math.log2(max(spread / max(kept, 1) - 1, 1)) + (2 if spread > 2 * kept else 0)


def key_bits(keys: np.ndarray, lossy: bool, gap_bits: float) -> np.ndarray:
    """About what it costs to store each key."""
    return np.where(fingerprinted(keys) & lossy, FALSE_MATCH_BITS + 2.5, gap_bits)


def _principal_axes(
    values: np.ndarray, soft: np.ndarray, metric: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows' coordinates, and the frame (centre, then basis) that turns them back."""
    centre = (soft @ values / soft.sum()).astype(np.float16)
    strengths, directions = np.linalg.eigh(metric)
    root = np.sqrt(np.maximum(strengths, 1e-4))
    whitened = (values - centre) @ (directions * root).astype(np.float32)
    turn = np.linalg.eigh((whitened.T * soft) @ whitened)[1][:, ::-1]
    return whitened @ turn.astype(np.float32), np.r_[[centre], turn.T @ (directions / root).T]


def _design(
    axes: np.ndarray, weights: np.ndarray, rows: float, stakes: np.ndarray, price: float
) -> tuple[np.ndarray, np.ndarray]:
    """The bits and steps that serve one tier's rows best. `axes` is `[width, rows]`."""
    spread = np.sqrt(np.square(axes) @ weights / weights.sum())
    steps = step_sizes(step_codes(np.outer(spread, _CHOICE_STEPS)))
    errors = axis_errors(np.ascontiguousarray(axes), weights, _CHOICE_HALVES, steps)
    cost = rows * _CHOICE_BITS + _CHOICE_OVERHEADS
    best = (errors * stakes[:, None] / 2 + price * cost).argmin(1)
    return _CHOICE_BITS[best], steps[np.arange(len(best)), best]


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


def tier_damage(
    coordinates: np.ndarray,
    weights: np.ndarray,
    bits: np.ndarray,
    steps: np.ndarray,
    scales: np.ndarray,
) -> np.ndarray:
    """`[tiers, rows]`: the damage of rounding each row as each tier does."""
    axes = np.ascontiguousarray((coordinates * scales).T)
    return row_errors(axes, half_range(bits), steps * scales) * weights / 2


def _choice(table: Table, price: float, turned: bool) -> Choice:
    """The share with the least cost, with or without axes of its own."""
    fixed = (np.arange(len(table.values)) == 0) | table.keeps_rows
    many = np.ones(len(fixed), np.float32) if table.stands_for is None else table.stands_for
    summed = table.weights * many
    apart = partial(distances, table.values, table.weights, table.metric)
    dropping = apart(np.average(table.values, 0, summed))
    gap_bits = _gap_bits(table, float(many[dropping > 8 * price].sum(dtype=np.float64)))
    keys = np.append(0, key_bits(table.keys, table.lossy, gap_bits))
    kept = fixed | (dropping > price * (keys + 3))
    levels = np.log(table.weights.max() / table.weights) / math.log(3)
    tiers = np.minimum(levels, _MOST_TIERS - 1).astype(np.int64)
    stakes = np.ones(len(table.metric)) if turned else np.diag(table.metric)
    root = np.sqrt(stakes).astype(np.float32)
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
            values, frame = _principal_axes(values, soft, table.metric)
        members = [kept[rows] & (tiers[rows] == tier) for tier in np.unique(tiers[kept])]
        sizes = np.array([own[mask].sum(dtype=np.float64) for mask in members])
        designs = [
            _design(values[mask].T, weights[mask] * own[mask], size, stakes, price)
            for mask, size in zip(members, sizes, strict=True)
        ]
        bits, steps = map(np.array, zip(*designs, strict=True))

        damage = tier_damage(values, weights, bits, steps, root)
        tier_bits = bits.sum(1) + np.log2(sizes.sum() / sizes)
        costs = (damage + price * (tier_bits[:, None] + keys[rows])) * own
        dropping *= many
        overheads = price * (_TIER_BITS + _STEP_BITS * np.count_nonzero(bits, 1))
        used = _worthwhile(costs, dropping[rows], overheads)
        best = costs[used].argmin(0)
        stays = costs[used].min(0) < dropping[rows]
        is_settled = np.array_equal(stays, kept[rows]) and (tiers[rows] == best)[stays].all()
        kept = np.zeros_like(kept)
        kept[rows] = stays
        tiers[rows] = best
        if is_settled:  # another round would be this one again
            break
    rule = Rule(default, frame, root, tier_bits[used], gap_bits)
    chosen = used[best[stays]], np.flatnonzero(stays)
    lost = float(dropping[~kept].sum())
    total = float(costs[chosen].sum() + overheads[used].sum()) + lost
    if frame is not None:
        frame = frame[: 2 + np.flatnonzero(bits[used].any(0)).max(initial=-1)]
        total += price * _FRAME_BITS * frame.size
    group = Group(values[stays], best[stays], bits[used], steps[used], frame)
    harm = float(np.sum(damage[chosen] * own[stays])) + lost
    return Choice(total, Share(rows[stays], group, harm), rule)


def choose(table: Table, price: float) -> Choice:
    """The better of a share with axes of its own and one without."""
    rows, width = table.values.shape
    if rows <= width:
        return _choice(table, price, turned=False)
    turned = _choice(table, price, turned=True)
    if len(turned.share.kept) >= max(16, width * width // 64) * width:  # its frame is as nothing
        return turned
    return min(turned, _choice(table, price, turned=False), key=lambda choice: choice.cost)


def share(table: Table, price: float) -> Share:
    """The vocabulary's best use of bits when each costs `price` in summed loss."""
    return choose(table, price).share


def empty_group(width: int) -> Group:
    """The smallest group: an unseen row of zeros."""
    zeros = np.zeros((1, width), np.float32)
    return Group(zeros, np.zeros(1, np.int64), zeros.astype(np.uint8), zeros + 1, None)


def allocate(
    tables: list[Table],
    size: Callable[[list[Share]], int],
    budget: float,
    tolerance: float,
    share: Callable[[Table, float], Share] = share,
) -> list[Share] | None:
    """The shares with the least damage whose `size` fits `budget`, or None if none does.

    Bytes are not spent on bringing the damage below `tolerance`, unless they are too few to matter.
    """
    # Prices known to be too low and too high. Size and damage are close to powers of the price,
    # so how far they miss their mark says how far to move.
    low = 0.0
    high = math.inf
    best = None
    price = 2 * tolerance / sum(table.values.size for table in tables) ** 0.9
    for _ in range(40):
        shares = [share(table, price) for table in tables]
        taken = size(shares)
        # A tenth of the whole file is the least for which the tolerance is worth giving up.
        harm = max(sum(part.damage for part in shares), price * 8 * (taken + _REST_OF_FILE) / 10)
        miss = max((taken / budget) ** 2, tolerance / harm)
        low, high = (price, high) if miss > 1 else (low, price)
        if taken <= budget and (miss <= 1 or high == math.inf):
            best = shares
        close = taken > 0.997 * budget or harm < 1.1 * tolerance
        if (miss <= 1 and close) or high < 1.01 * low or price > _PROHIBITIVE:
            break
        if low and high < math.inf:
            price = min(max(price * miss * 1.003, low**0.8 * high**0.2), low**0.2 * high**0.8)
        else:
            price = max(price * min(max(miss, 1e-2), 1e2) ** 1.3, 1.5 * low)
    return best
