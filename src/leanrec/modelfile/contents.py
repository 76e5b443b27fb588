"""A trained model as the sections of its file, and back. `docs/file-format.md` has the layout."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from leanrec.backbones import Network
from leanrec.dataset.dataset import Dataset
from leanrec.features.catalogue import Catalogue
from leanrec.features.counters import Counters
from leanrec.features.schema import Schema
from leanrec.nn import Embedder
from leanrec.nn.mixed import Mixed, parts
from leanrec.nn.side import Side
from leanrec.storage import container, section
from leanrec.storage.packed import Bits, UniformRows
from leanrec.storage.weights import load_weights, pack_weights, weights_template
from leanrec.training.recipe import Recipe

SECTIONS = ("about", "dense", "embedding")
RECORDED = ("rows", "auc", "log_loss", "training_rows", "float32_bytes", "held_out_rows")
"""The figures that a file keeps about its own training. The first three are of validation."""

_RATES = ("lr", "l2")


def _about(schema: Schema, recipe: Recipe, figures: dict[str, float]) -> section.Tree:
    # Floats go in an array, so that the section's size is known before their values are.
    numbers = [*(getattr(recipe, name) for name in _RATES), *(figures[name] for name in RECORDED)]
    return {
        "schema": schema.model_dump(exclude_defaults=True),
        "recipe": recipe.model_dump(exclude_defaults=True, exclude=set(_RATES)),
        "numbers": np.array(numbers, np.float64),
    }


def _ready(dataset: Dataset) -> dict[str, bytes]:
    """The sections that are known before training."""
    parts = {"catalogue": dataset.catalogue, "counters": dataset.counters}
    return {name: part.encoded for name, part in parts.items() if part}


def _sections(dataset: Dataset) -> tuple[str, ...]:
    return (*SECTIONS, *_ready(dataset))


def fixed_bytes(dataset: Dataset, recipe: Recipe, bits: Bits) -> int:
    """The most that a file takes beside its embedders."""
    schema = dataset.schema
    catalogue = dataset.catalogue
    with torch.device("meta"):
        dense = weights_template(recipe.head(schema.layout), bits)
    if catalogue and catalogue.features:
        dense["side"] = UniformRows.size_template(catalogue.feature_count, recipe.width, bits)
    trees = [_about(schema, recipe, dict.fromkeys(RECORDED, 0)), dense]
    return (
        container.overhead(_sections(dataset))
        + sum(map(section.size, trees))
        + sum(map(len, _ready(dataset).values()))
    )


def encode(dataset: Dataset, network: Network, bits: Bits) -> dict[str, bytes]:
    """Every section but `about`."""
    dense = pack_weights(network.head, bits)
    if network.side is not None:
        dense["side"] = network.side.state(bits)
    embedding = b"".join(section.encode(part.state()) for part in parts(network.embedder))
    return {"dense": section.encode(dense), "embedding": embedding, **_ready(dataset)}


def write(
    schema: Schema, recipe: Recipe, figures: dict[str, float], sections: dict[str, bytes]
) -> bytes:
    """The file's bytes."""
    return container.wrap({"about": section.encode(_about(schema, recipe, figures)), **sections})


def _network(
    schema: Schema,
    recipe: Recipe,
    catalogue: Catalogue | None,
    dense: section.Tree,
    sections: dict[str, memoryview],
) -> Network:
    layout = schema.layout
    side = None
    with torch.device("meta"):
        head = recipe.head(layout)
    load_weights(head, dense)
    embedders = [Embedder.from_state(tree) for tree in section.decode_all(sections["embedding"])]
    embedder = Mixed.of(embedders, recipe.methods(schema)[1])
    if catalogue and catalogue.features:
        side = Side.from_state(dense["side"], catalogue, recipe.width)
    fields = len(layout.vocabs) - (catalogue is not None and catalogue.histories is not None)
    if (
        embedder.shape != (layout.vocabularies, recipe.width)
        or head.backbone.objection(layout)
        or (catalogue and (fields, layout.vocabularies) != (2, 2))
        or any(part.layer.side_dim not in (0, recipe.width * bool(side)) for part in embedders)
    ):
        raise ValueError("weights that do not match the columns")
    return Network(embedder, head, side).eval()


@dataclass(frozen=True)
class ModelFile:
    """What a file holds, checked and ready to score."""

    schema: Schema
    recipe: Recipe
    figures: dict[str, float]
    network: Network
    catalogue: Catalogue | None
    counters: Counters | None
    dense_bits: int
    sizes: dict[str, int]
    """The bytes of each section."""

    @classmethod
    def read(cls, data: bytes, name: str) -> Self:
        """The model in the bytes of the file called `name`."""
        sections = container.unwrap(data, name)
        with container.checked(name):
            about = section.decode(sections["about"])
            recorded = about["numbers"].tolist()
            if container.version_of(data) == 1:  # no held-out rows had been learned
                recorded.append(0)
            numbers = dict(zip((*_RATES, *RECORDED), recorded, strict=True))
            schema = Schema(**about["schema"])
            recipe = Recipe(**about["recipe"], **{name: numbers.pop(name) for name in _RATES})
            catalogue = None
            if "catalogue" in sections:
                catalogue = Catalogue.from_state(section.decode(sections["catalogue"]))
            counters = None
            if count := len(schema.counters):
                counters = Counters.from_state(section.decode(sections["counters"]), count)
            dense = section.decode(sections["dense"])
            network = _network(schema, recipe, catalogue, dense, sections)
            bits = dense["bits"]
        sizes = {part: len(sections[part]) for part in sections}
        return cls(schema, recipe, numbers, network, catalogue, counters, bits, sizes)
