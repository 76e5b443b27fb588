"""`allocation.share` for a paged table, which is too large to copy.

The axes and tiers are designed on a sample of the rows. One pass in blocks then puts every row in
its cheapest tier, or drops it.
"""

from dataclasses import dataclass, replace

import numpy as np

from leanrec.host import paging
from leanrec.nn import allocation
from leanrec.nn.allocation import Choice, Rule, Share, Table

SAMPLED_ROWS = 30_000


def sample(table: Table, size: int) -> Table:
    """The same rows at every price. Heavier ones are likelier, and the unseen row is certain."""
    if len(table.values) <= size:
        return table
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


@dataclass
class Placed(Share):
    """Its group has the coordinates of the unseen row only. The others are made when asked for."""

    table: Table
    rule: Rule
    bits: float
    """About what the kept rows and their keys take."""

    def coordinates(self, order: np.ndarray) -> np.ndarray:
        values = self.table.values
        out = paging.empty((len(order), values.shape[1]), np.float32)
        for block in paging.blocks(out):
            out[block] = self.rule.coordinates(values[self.kept[order[block]]])
        out[order == 0] = self.group.coordinates
        paging.release()
        return out


def place(table: Table, choice: Choice, price: float) -> Placed:
    """Put each row in its cheapest tier of the `choice`, or drop it."""
    _, designed, rule = choice
    group = designed.group
    tiers = np.full(len(table.values), -1, np.int8)
    tiers[0] = group.tiers[0]
    damage = bits = 0.0
    for block in paging.blocks(table.values[1:]):
        values = table.values[1:][block]
        weights = table.weights[1:][block]
        harms = allocation.distances(values, weights, table.metric, rule.default)
        key_bits = allocation.key_bits(table.keys[block], table.lossy, rule.gap_bits)
        rows = np.flatnonzero(harms > price * key_bits)
        errors = allocation.tier_damage(
            rule.coordinates(values[rows]), weights[rows], group.bits, group.steps, rule.scales
        )
        costs = errors + price * (rule.tier_bits[:, None] + key_bits[rows])
        stays = np.flatnonzero(costs.min(0) < harms[rows])
        best = costs.argmin(0)[stays]
        tiers[1:][block][rows[stays]] = best
        harms[rows[stays]] = errors[best, stays]
        damage += float(harms.sum())
        bits += float(rule.tier_bits[best].sum() + key_bits[rows[stays]].sum())
    kept = np.flatnonzero(tiers >= 0).astype(np.int32)
    group = replace(group, coordinates=group.coordinates[:1].copy(), tiers=tiers[kept])
    return Placed(kept, group, damage, table, rule, bits)


def share(table: Table, price: float) -> Share:
    """The vocabulary's best use of bits, as near as a sample shows it."""
    return place(table, allocation.choose(sample(table, SAMPLED_ROWS), price), price)
