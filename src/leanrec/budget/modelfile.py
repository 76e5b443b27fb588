"""A trained model as the sections of its file, and back. `docs/file-format.md` has the layout."""

import struct
import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from leanrec.backbones import Network
from leanrec.data.schema import Schema
from leanrec.errors import ModelFileError
from leanrec.nn import Embedder
from leanrec.storage import container, section
from leanrec.storage.packed import Bits
from leanrec.storage.weights import load_weights, outline_weights, pack_weights
from leanrec.training.recipe import Recipe

SECTIONS = ("about", "dense", "embedding")
RECORDED = ("rows", "auc", "log_loss", "training_rows", "float32_bytes")
"""The figures that a file keeps about its own training. The first three are of validation."""

_RATES = ("lr", "l2")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)


def _about(schema: Schema, recipe: Recipe, figures: dict[str, float]) -> section.Tree:
    # Floats go in an array, so that the section's size is known before their values are.
    numbers = [*(getattr(recipe, name) for name in _RATES), *(figures[name] for name in RECORDED)]
    return {
        "schema": schema.model_dump(exclude_defaults=True),
        "recipe": recipe.model_dump(exclude_defaults=True, exclude=set(_RATES)),
        "numbers": np.array(numbers, np.float64),
    }


def fixed_bytes(schema: Schema, recipe: Recipe, bits: Bits) -> int:
    """The most that a file takes beside its embedder."""
    with torch.device("meta"):
        dense = outline_weights(recipe.head(schema.layout), bits)
    about = _about(schema, recipe, dict.fromkeys(RECORDED, 0))
    return container.overhead(SECTIONS) + section.size(about) + section.size(dense)


def write(
    schema: Schema, recipe: Recipe, figures: dict[str, float], dense: bytes, embedding: bytes
) -> bytes:
    """The file's bytes."""
    about = section.encode(_about(schema, recipe, figures))
    return container.wrap({"about": about, "dense": dense, "embedding": embedding})


def encode_head(network: Network, bits: Bits) -> bytes:
    return section.encode(pack_weights(network.head, bits))


@dataclass(frozen=True)
class ModelFile:
    """What a file holds, checked and ready to score."""

    schema: Schema
    recipe: Recipe
    figures: dict[str, float]
    network: Network
    sizes: dict[str, int]
    """The bytes of each section."""

    @classmethod
    def read(cls, data: bytes, name: str) -> Self:
        """The model in the bytes of the file called `name`."""
        sections = container.unwrap(data, name)
        try:
            about, dense, embedding = (section.decode(sections[part]) for part in SECTIONS)
            numbers = dict(zip((*_RATES, *RECORDED), about["numbers"].tolist(), strict=True))
            schema = Schema(**about["schema"])
            recipe = Recipe(**about["recipe"], **{name: numbers.pop(name) for name in _RATES})
            with torch.device("meta"):
                head = recipe.head(schema.layout)
            load_weights(head, dense)
            embedder = Embedder.from_state(embedding)
            shape = len(embedder.index.starts) - 1, embedder.layer.embedding_dim
            if shape != (schema.layout.vocabularies, recipe.width):
                raise ValueError("an embedding that does not match the columns")
        except ModelFileError:
            raise
        except (*_MALFORMED, struct.error, zlib.error) as error:
            cause = str(error).partition("\n")[0]
            raise ModelFileError(f"{name} is damaged: its parts do not agree ({cause}).") from None
        sizes = {part: len(sections[part]) for part in SECTIONS}
        return cls(schema, recipe, numbers, Network(embedder, head).eval(), sizes)
