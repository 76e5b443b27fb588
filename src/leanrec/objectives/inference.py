"""Label columns: which objective each has where `--objective` does not say, and their checks."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leanrec.errors import DataError
from leanrec.features import cells as reading
from leanrec.features.cells import in_column
from leanrec.objectives import KINDS, Objective, SingleLabel
from leanrec.objectives.binary import has_two_classes, is_yes_or_no
from leanrec.objectives.single import listing
from leanrec.options import DataOptions

_MOSTLY = 0.5


def _kind(name: str, cells: pa.Array, options: DataOptions) -> str:
    if has_two_classes(cells) or (options.positive is not None and len(options.labels) == 1):
        return "binary"
    examples = listing(sorted(reading.text(cells[:1000]).to_pylist()))
    share = reading.number_share(cells)
    if share < _MOSTLY:
        return "multiclass"
    if share < 1:
        stray = reading.first(reading.text(cells), pc.invert(reading.number_mask(cells)))
        raise DataError(
            f"it holds numbers, and also {stray!r}. Mend that or, if all are classes, give "
            f"--objective {name}=multiclass"
        )
    values = reading.numbers(cells, options.decimal or reading.settle_decimal(cells))
    if np.any(values[np.isfinite(values)] % 1):
        return "regression"
    raise DataError(
        f"it has {len(cells):,} different integers ({examples}), which may be classes, a rating or "
        f"a count. Say which with --objective {name}=multiclass, regression, poisson or tweedie"
    )


def _filled(cells: pa.Array, given: str | None, positive: str | None) -> np.ndarray:
    """A mask of the cells that hold a label. Among other words, `none` and `?` are classes."""
    present = pc.is_valid(reading.present(cells)).to_numpy(zero_copy_only=False)
    others = cells.filter(present)
    has_words = reading.number_share(others) < _MOSTLY and not is_yes_or_no(others)
    are_classes = has_words and (given == "multiclass" or (given, positive) == (None, None))
    lacks_a_class = given in (None, "binary") and len(others) < 2
    return ~reading.blank(cells) if are_classes or lacks_a_class else present


def infer_objective(
    name: str, cells: pa.Array, counts: np.ndarray, options: DataOptions
) -> SingleLabel:
    """The objective of a column whose distinct `cells` fill `counts` training rows each."""
    given = options.objective_for(name)
    filled = _filled(cells, given, options.positive)
    cells = cells.filter(filled)
    return KINDS[given or _kind(name, cells, options)].infer(name, cells, counts[filled], options)


def check_varied(objective: Objective, labels: np.ndarray, which: str, mend: str) -> None:
    """Raise DataError if the rows leave nothing to learn or to measure, for every label."""
    known = (own[~np.isnan(own)] for own in objective.columns(labels))
    if any(len(own) and own.min() < own.max() for own in known):
        return
    label = objective.parts[0].label
    if label.positive:
        raise DataError(f"The {which} rows do not hold both classes of {label.name!r}. {mend}")
    raise DataError(f"The label {label.name!r} does not vary in the {which} rows. {mend}")


def read_labels(objective: Objective, columns: Sequence[pa.Array]) -> list[np.ndarray]:
    """Each label's cells, as its part of the objective reads them. A lone one is never missing."""
    found = []
    for part, cells in zip(objective.parts, columns, strict=True):
        with in_column(part.label.name):
            found.append(part.read(cells))
            if len(columns) == 1 and (gaps := np.isnan(found[0])).any():
                gap = reading.first(reading.text(cells), pa.array(gaps))
                raise DataError(f"{gap!r} is no label. Mend or remove the rows that have it")
    return found
