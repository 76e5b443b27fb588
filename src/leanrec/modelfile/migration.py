"""What a file of format version 1 leaves unsaid.

It left out every value that had its default, and the shapes and the use of its dense weights. This
module says what those were when the version was released, so it never follows the rest of the code.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from leanrec.features.schema import Schema
from leanrec.modelfile.recipe import StoredRecipe
from leanrec.storage.section import Tree

_SCHEMA = {"crosses": [], "histories": [], "counters": [], "header": [], "continuous": False}
_COLUMN = {"role": "categorical", "whole": False, "edges": [], "separator": "|"}
_LABEL = {"objective": "binary", "positive": "1", "negative": "0"}
_CATALOGUE: Tree = {
    "history_length": 20,
    "attributes": None,
    "time": None,
    "repeats": False,
    "leaders": [],
}
_STORED_LAST = ("adaptive", "residual")
_SUMS = {  # the linear term, the pairwise term and a tower
    "lr": (1, 0, False),
    "fm": (1, 1, False),
    "mlp": (0, 0, True),
    "wide-deep": (1, 0, True),
    "deepfm": (1, 1, True),
    "pnn": (0, 0, True),
}


def schema_of_version_1(stored: Tree) -> Tree:
    """The schema of a model, an export or a checkpoint, with nothing left out."""
    schema = _SCHEMA | stored | {"columns": [_COLUMN | column for column in stored["columns"]]}
    label: Any = schema.pop("label", None)
    return schema | {"labels": [_LABEL | label] if label else []}


def _sum(schema: Schema, recipe: StoredRecipe) -> Tree:
    """`shapes` and `sum`, for a backbone that the kernels can run."""
    linear, pairwise_term, has_tower = _SUMS[recipe.model]
    shapes = [[1], [1]]
    terms: Tree = {"linear": linear, "pairwise": pairwise_term, "layers": []}
    if has_tower:
        fields = len(schema.fields)
        first = recipe.hidden[0]
        terms["layers"].append([len(shapes), len(shapes) + 1])
        shapes += [[first, fields * recipe.dim], [first]]
        kind, count = "numbers", schema.layout.numbers
        if recipe.model == "pnn":
            kind, count = "products", fields * (fields - 1) // 2
        if count:
            terms[kind] = len(shapes)
            shapes.append([first, count])
        for inputs, outputs in pairwise([*recipe.hidden, 1]):
            terms["layers"].append([len(shapes), len(shapes) + 1])
            shapes += [[outputs, inputs], [outputs]]
    return {"shapes": shapes, "sum": terms}


def from_version_1(trees: dict[str, Tree]) -> None:
    """Bring the decoded sections, by name, up to version 2."""
    about = trees["about"]
    about["schema"] = schema_of_version_1(about["schema"])
    about["recipe"] = {"columns": {}} | about["recipe"]
    about["numbers"] = np.append(about["numbers"], 0)  # no held-out rows had been learned
    schema = Schema(**about["schema"])
    recipe = StoredRecipe(**about["recipe"], lr=0, l2=0)
    methods = list(dict.fromkeys(recipe.method_names(schema)))
    if len(methods) > 1:
        about["methods"] = sorted(
            methods, key=lambda m: m.partition(":")[0].strip() in _STORED_LAST
        )
    if recipe.model in _SUMS:
        trees["dense"] |= _sum(schema, recipe)
    if recipe.model == "autoint":
        trees["dense"]["settings"] = {"heads": [2 - width % 2 for width in recipe.hidden]}
    if "catalogue" in trees:
        trees["catalogue"] |= _CATALOGUE
