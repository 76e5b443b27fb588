"""Giving bits to the rows and axes where the loss needs them.

At a given price per bit, each vocabulary has its own `tiers.design`, by which each row takes a tier
or is dropped. The price is searched until the stored form fits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from leanrec.host import paging
from leanrec.nn.tiers import Design, Table, axes_in_use, design, distances, key_bits
from leanrec.storage.tiered import Group

_PROHIBITIVE = 1e12  # a price at which no bit is worth having
_REST_OF_FILE = 1000  # bytes, at the least
# Shares of the budget: beyond the first it may bind, and beyond the second the designs stay.
_FAR, _NEAR, _FULL = 0.8, 0.985, 0.999
_FILLINGS = 5


@dataclass
class Share:
    """What one vocabulary gets: the `kept` rows, the unseen row first, and their tiers."""

    table: Table
    design: Design
    kept: np.ndarray
    tiers: np.ndarray
    damage: float
    bits: float
    """About what the kept rows and their keys take."""

    def keys(self) -> np.ndarray:
        """Those of the kept rows. The unseen row's is of no meaning."""
        return np.append(0, self.table.keys[self.kept[1:] - 1])

    def outline(self, order: np.ndarray) -> Group:
        """The kept rows in this order, without their coordinates and weights."""
        design = self.design
        bits, steps = design.tiers[:2]
        frame = None if design.frame is None else design.frame[: 1 + axes_in_use(steps)]
        nothing = np.empty(0, np.float32)
        return Group(nothing, self.tiers[order], bits, steps, frame, nothing, design.stakes)

    def group(self, order: np.ndarray) -> Group:
        """The kept rows in this order."""
        design = self.design
        values = self.table.values
        coordinates = paging.empty((len(order), values.shape[1]), np.float32)
        for block in paging.blocks(coordinates):
            coordinates[block] = design.coordinates(values[self.kept[order[block]]])
        coordinates[order == 0] = design.coordinates(design.default[None])
        weights = self.table.weights[self.kept[order]]
        weights[order == 0] = design.default_weight
        paging.release()
        return replace(self.outline(order), coordinates=coordinates, weights=weights)


def share(table: Table, design: Design, price: float) -> Share:
    """The vocabulary's best use of the design, when a bit costs `price` in summed loss."""
    tiers = np.full(len(table.values), -1, np.int8)
    tiers[0] = design.default_tier
    default = design.coordinates(design.default[None].astype(np.float32))
    damage = design.tiers.damage(default, np.array([design.default_weight]), design.stakes)
    summed = float(damage[design.default_tier, 0])
    bits = 0.0
    for block in paging.blocks(table.values[1:]):
        values = table.values[1:][block]
        weights = table.weights[1:][block]
        harms = distances(values, weights, table.metric, design.default)
        harms[:] = np.inf if table.keeps_rows else harms
        keys = key_bits(table.keys[block], table.lossy, design.gap_bits)
        rows = np.flatnonzero(harms > price * keys)
        errors = design.tiers.damage(design.coordinates(values[rows]), weights[rows], design.stakes)
        costs = errors + price * (design.tier_bits[:, None] + keys[rows])
        stays = np.flatnonzero(costs.min(0) < harms[rows])
        best = costs.argmin(0)[stays]
        tiers[1:][block][rows[stays]] = best
        harms[rows[stays]] = errors[best, stays]
        summed += float(harms.sum())
        bits += float(design.tier_bits[best].sum() + keys[rows[stays]].sum())
    kept = np.flatnonzero(tiers >= 0).astype(np.int32)
    return Share(table, design, kept, tiers[kept], summed, bits)


def empty_group(width: int) -> Group:
    """The smallest group: an unseen row of zeros."""
    zeros = np.zeros((1, width), np.float32)
    tiers = np.zeros(1, np.int64)
    return Group(zeros, tiers, zeros.astype(np.uint8), zeros, None, np.ones(1), np.ones(width))


class _Trial(NamedTuple):
    """`miss` is over 1 if the price is too low, for the budget or for the tolerance."""

    price: float
    shares: list[Share]
    taken: int
    harm: float
    miss: float


def _priced(
    attempt: Callable[[float], _Trial], price: float, budget: float, tolerance: float
) -> _Trial | None:
    """The trial of nearly the least price that is not too low, or else any that fits."""
    # Prices known to be too low and too high. Size and damage are close to powers of the price,
    # so how far they miss their mark says how far to move.
    low = 0.0
    high = math.inf
    best = None
    for _ in range(40):
        trial = attempt(price)
        miss = trial.miss
        low, high = (price, high) if miss > 1 else (low, price)
        if trial.taken <= budget and (miss <= 1 or high == math.inf):
            best = trial
        close = trial.taken > _NEAR * budget or trial.harm < 1.1 * tolerance
        if (miss <= 1 and close) or high < 1.02 * low or price > _PROHIBITIVE:
            break
        if low and high < math.inf:
            price = min(max(price * miss * 1.01, low**0.8 * high**0.2), low**0.2 * high**0.8)
        else:
            price = max(price * min(max(miss, 1e-2), 1e2) ** 1.3, 1.5 * low)
    return best


def allocate(
    tables: list[Table],
    size: Callable[[list[Share]], int],
    budget: float,
    tolerance: float,
    design: Callable[[Table, float], Design] = design,
    share: Callable[[Table, Design, float], Share] = share,
) -> list[Share] | None:
    """The shares with the least damage whose `size` fits `budget`, or None if none does.

    Bytes are not spent on bringing the damage below `tolerance`, unless they are too few to matter.
    """

    def attempt(price: float, designs: list[Design] | None = None) -> _Trial:
        designs = designs or [design(table, price) for table in tables]
        shares = [share(*pair, price) for pair in zip(tables, designs, strict=True)]
        taken = size(shares)
        # A tenth of the whole file is the least for which the tolerance is worth giving up.
        harm = max(sum(part.damage for part in shares), price * 8 * (taken + _REST_OF_FILE) / 10)
        miss = max((taken / budget) ** 2, float(tolerance / harm))
        return _Trial(price, shares, taken, harm, miss)

    first = 2 * float(tolerance) / sum(table.values.size for table in tables) ** 0.9
    if not (best := _priced(attempt, first, budget, tolerance)):
        return None
    # A tier's whole bits make the size jump from one design to the next. Single rows fill the gap.
    low = best.price * (best.taken / budget) ** 8
    for _ in range(_FILLINGS):
        if not _FAR * budget < best.taken < _FULL * budget:
            break
        trial = attempt((low * best.price) ** 0.5, [part.design for part in best.shares])
        low, best = (trial.price, best) if trial.miss > 1 else (low, trial)
    return best.shares
