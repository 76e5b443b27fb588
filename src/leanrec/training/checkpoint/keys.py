"""The text whose hash names a stage's file.

Checkpoints on disk were named by it, so it follows no class's `repr` and must never change.
"""

from collections.abc import Sequence

from leanrec.features.schema import Field
from leanrec.training.recipe import Recipe

_RECIPE = "model embedding dim hidden batch_size min_count lr l2 epochs columns".split()  # noqa: SIM905


def _recipe_text(recipe: Recipe) -> str:
    """A field that recipes gain later is written only where it differs from its default."""
    later = recipe.model_dump(exclude=set(_RECIPE), exclude_defaults=True)
    names = [*_RECIPE, *sorted(later)]
    return f"Recipe({', '.join(f'{name}={getattr(recipe, name)!r}' for name in names)})"


def _field_text(field: Field) -> str:
    return (
        f"Field(name={field.name!r}, columns={field.columns!r}, part={field.part}, "
        f"is_list={field.is_list})"
    )


def stage_key(
    recipe: Recipe,
    seed: int,
    stage: int,
    *,
    shapes: Sequence[Sequence[int]] | None,
    budgets: Sequence[int] | None,
    fields: Sequence[Field],
    rows: int,
    counter_bytes: int | None,
    pull: float | None,
) -> str:
    """All that a stage's result depends on. The weights' `shapes` stand in for the `budgets`."""
    sizes = repr(budgets)
    if shapes is not None:
        sizes = f"[{', '.join(f'torch.Size({list(shape)})' for shape in shapes)}]"
    listed = ", ".join(map(_field_text, fields))
    key = f"({_recipe_text(recipe)}, {seed}, {stage}, {sizes}, [{listed}], {rows}, {counter_bytes})"
    return key if pull is None else f"pull {pull} {key}"
