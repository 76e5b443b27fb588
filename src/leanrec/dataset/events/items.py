"""Reading a table of items, and turning its columns into tags."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from leanrec.dataset.infer import roles
from leanrec.dataset.infer.amounts import LabelCounts
from leanrec.dataset.scan import Scanned, scan_whole, separators
from leanrec.errors import DataError
from leanrec.features.catalogue import Attribute, tag_keys
from leanrec.features.cells import in_column
from leanrec.features.examples import Ragged
from leanrec.features.names import plain
from leanrec.features.schema import Column
from leanrec.io.sources import Source
from leanrec.kernels.ids.hashing import MISSING
from leanrec.options import DataOptions

_MOST_TAGS = 255  # of one item
_FEW_VALUES = 256  # in a column of numbers that can be filtered by

_log = logging.getLogger(__name__)


class ItemColumn(NamedTuple):
    """Item `items[n]` has the value `keys[n]`. Unless they are `features`, values only filter."""

    column: Column
    features: bool
    items: np.ndarray
    keys: np.ndarray

    def of(self, scanned: Scanned, rows: int) -> "ItemColumn":
        """The same reading of a table's column, with row numbers for items."""
        with in_column(scanned.name):
            keys = tag_keys(self.column, scanned.cells)[scanned.codes]
        owners = np.arange(rows)
        if scanned.offsets is not None:
            owners = owners.repeat(np.diff(scanned.offsets))
        return self._replace(items=owners[keys != MISSING], keys=keys[keys != MISSING])


def _readings(scanned: Scanned, rows: int, role: Any, options: DataOptions) -> list[ItemColumn]:
    """None, unless items share its values. Buckets cannot filter, so a few numbers stay exact."""
    counts = np.bincount(scanned.codes, minlength=len(scanned.keys))
    label_counts = LabelCounts.unlabelled(counts)
    nothing = np.empty(0, np.int64)
    with in_column(scanned.name):
        column = roles.describe(scanned, label_counts, role, options)
        found = [ItemColumn(column, True, nothing, nothing)]
        if column.role == "numeric" and len(counts) <= _FEW_VALUES:
            exact = column.model_copy(update={"edges": ()})
            found.append(ItemColumn(exact, False, nothing, nothing))
    found = [one.of(scanned, rows) for one in found]
    if role == "categorical" or len(np.unique(found[0].keys)) < len(found[0].keys):
        return found
    _log.info("Left out %r of the items: no two share a value.", scanned.name)
    return []


def read_items(
    data: Any, item: str, options: DataOptions, earlier: Sequence[ItemColumn] = ()
) -> tuple[Scanned, list[ItemColumn]]:
    """The table's items, and its columns with row numbers for items.

    An update reads the columns as they were read `earlier`, and no others.
    """
    source = Source(data, [item], options.model_copy(update={"names": ()}))
    item = source.name(source.names[0] if source.supplied_header else item)
    given: dict[str, Any] = {
        plain(name): role
        for role in ("categorical", "numeric", "list", "ignore")
        for name in getattr(options, role)
    }
    names = [
        n for n in source.names if n == item or (n.strip() and given.get(plain(n)) != "ignore")
    ]
    lists = {name for name, kind in source.kinds.items() if kind.endswith("seq")}
    lists |= {name for name in names if given.get(plain(name)) == "list"}
    singles = {item, *(name for name in names if plain(name) in given)} - lists
    if earlier:
        splits = {item: None} | {
            source.name(one.column.name): one.column.separator
            if one.column.role == "list"
            else None
            for one in earlier
        }
    else:
        splits = separators(source, names, lists, singles)
    chunk = scan_whole(source, splits, [item], lambda _: None)
    columns = [one.of(chunk[source.name(one.column.name)], chunk.rows) for one in earlier]
    for name in names if not earlier else ():
        if name != item:
            columns += _readings(chunk[name], chunk.rows, given.get(plain(name)), options)
    if not columns:
        raise DataError(f"No column of {source.where} holds a feature that items share.")
    used = (f"{one.column.name} ({one.column.role})" for one in columns if one.features)
    _log.info("Item features: %s.", ", ".join(used))
    return chunk[item], columns


def warn_of_unlisted(in_log: np.ndarray, in_table: np.ndarray) -> None:
    """Given the keys of each one's items."""
    if (share := np.isin(in_log, in_table, invert=True).mean()) > 0.5:
        _log.warning(
            "%.0f%% of the log's items are not in --items, and so have no features. Check that "
            "both write their IDs in the same way.",
            100 * share,
        )


class Tags(NamedTuple):
    """As a `Catalogue` holds them."""

    tags: Ragged | None
    feature_count: int
    attributes: tuple[Attribute, ...]

    def feature_names(self) -> list[tuple[str, int]]:
        """The column and the key of each side feature."""
        names = [(column.name, key) for column, keys in self.attributes for key in keys]
        return names[: self.feature_count]


def tags_of(columns: Sequence[ItemColumn], count: int) -> Tags:
    """A value that at least two items share is a side feature. The others are kept for filters."""
    shared = []
    others = []
    for one in columns:
        items, keys = np.unique(np.stack([one.items, one.keys]), axis=1)
        _, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
        is_feature = (counts[places] > 1) & one.features
        shared.append((one.column, items[is_feature], keys[is_feature]))
        if not one.column.edges:
            others.append((one.column, items[~is_feature], keys[~is_feature]))
    attributes = []
    pairs = [np.empty(0, np.int64)]
    total = 0
    for column, items, keys in (*shared, *others):
        distinct, places = np.unique(keys, return_inverse=True)
        pairs.append((items << 32) + total + places)
        total += len(distinct)
        if len(distinct):
            attributes.append(Attribute(column, distinct.tolist()))
    if not total:
        return Tags(None, 0, ())
    items, tags = np.divmod(np.sort(np.concatenate(pairs)), 2**32)
    lists = Ragged.of(tags.astype(np.int32), np.bincount(items, minlength=count)).last(_MOST_TAGS)
    return Tags(lists, sum(len(np.unique(keys)) for _, _, keys in shared), tuple(attributes))
