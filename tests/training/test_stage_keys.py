"""Checkpoints on disk are named by this text, so it can never change."""

import torch

from leanrec.features.schema import Field
from leanrec.training.checkpoint.keys import stage_key
from leanrec.training.recipe import Recipe

VALUES = {"model": "deepfm", "embedding": "qr", "dim": 4, "hidden": (8,), "batch_size": 64}
VALUES |= {"min_count": 2, "lr": 0.005, "l2": 1e-05}
RECIPE = (
    "Recipe(model='deepfm', embedding='qr', dim=4, hidden=(8,), batch_size=64, min_count=2, "
    "lr=0.005, l2=1e-05, epochs=None, columns={})"
)
FIELDS = (
    "[Field(name='at.hour', columns=('at',), part=1, is_list=False), "
    "Field(name='tags', columns=('tags',), part=0, is_list=True)]"
)


def key(recipe, **given):
    fields = [Field("at.hour", ("at",), 1), Field("tags", ("tags",), is_list=True)]
    unset = dict.fromkeys(("shapes", "budgets", "counter_bytes", "pull"))
    return stage_key(recipe, 7, 1, fields=fields, rows=900, **unset | given)


def test_the_exact_text():
    recipe = Recipe(**VALUES)
    assert key(recipe) == f"({RECIPE}, 7, 1, None, {FIELDS}, 900, None)"
    assert key(recipe, shapes=[torch.Size([3, 5]), torch.Size([])], budgets=[100]) == (
        f"({RECIPE}, 7, 1, [torch.Size([3, 5]), torch.Size([])], {FIELDS}, 900, None)"
    )
    assert key(recipe, budgets=[100, 20], counter_bytes=55, pull=3) == (
        f"pull 3 ({RECIPE}, 7, 1, [100, 20], {FIELDS}, 900, 55)"
    )


def test_a_new_field_of_a_recipe_counts_only_once_it_is_used():
    class Later(Recipe):
        dropout: float = 0

    assert key(Later(**VALUES)) == key(Recipe(**VALUES)) != key(Later(**VALUES, dropout=0.1))
