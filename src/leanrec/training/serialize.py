"""A trained network as the sections of a model file, and the bytes that they will take."""

import torch

from leanrec.backbones import Network
from leanrec.backbones.network import Head
from leanrec.backbones.tracing import describe_sum
from leanrec.dataset.dataset import Dataset
from leanrec.features.schema import Schema
from leanrec.host import paging
from leanrec.host.paging import Data
from leanrec.modelfile.contents import describe, recorded_keys
from leanrec.modelfile.profile import Profile
from leanrec.nn.mixed import parts
from leanrec.nn.quantized import as_array, shapes_of
from leanrec.storage import container, section
from leanrec.storage.packed import Bits, UniformRows
from leanrec.storage.section import Tree
from leanrec.storage.weights import pack_weights, weights_template
from leanrec.training.recipe import Recipe


def _about(schema: Schema, recipe: Recipe, figures: dict[str, float], profile: Tree | None) -> Tree:
    every = dict.fromkeys(recorded_keys(schema), 0.0) | figures
    return describe(schema, recipe, recipe.methods(schema)[0], every, profile)


def _use_of(head: Head) -> Tree:
    """What a reader must know of the dense weights, beside their values."""
    described = {"sum": describe_sum(head), "settings": head.backbone.settings}
    return {name: value for name, value in described.items() if value}


def fixed_bytes(dataset: Dataset, recipe: Recipe, bits: Bits, profiled: bool = True) -> int:
    """The most that a file takes beside its embedders, with or without its profile."""
    with torch.device("meta"):
        head = recipe.head(dataset.schema)
    dense = weights_template(shapes_of(head), bits) | _use_of(head)
    if (catalogue := dataset.catalogue) and catalogue.features:
        dense["side"] = UniformRows.size_template(catalogue.feature_count, recipe.width, bits)
    ready = dataset.encoded_sections()
    profile = None
    if profiled and dataset.schema.labels:
        profile = Profile.size_template(dataset.schema, dataset.objective.outputs)
    return (
        container.overhead(("about", "dense", "embedding", *ready))
        + section.size(_about(dataset.schema, recipe, {}, profile))
        + section.size(dense)
        + sum(map(len, ready.values()))
    )


def encode(dataset: Dataset, network: Network, bits: Bits) -> dict[str, Data]:
    """Every section but `about`."""
    weights = list(map(as_array, network.head.parameters()))
    dense = pack_weights(weights, bits) | _use_of(network.head)
    if network.side is not None:
        dense["side"] = network.side.state(bits)
    pieces = [piece for part in parts(network.embedder) for piece in section.pieces(part.state())]
    embedding = paging.joined_data(pieces)
    return {"dense": section.encode(dense), "embedding": embedding, **dataset.encoded_sections()}


def write(
    schema: Schema,
    recipe: Recipe,
    figures: dict[str, float],
    sections: dict[str, Data],
    profile: Profile | None = None,
) -> Data:
    """The file's bytes."""
    about = _about(schema, recipe, figures, profile.state() if profile else None)
    return paging.joined_data(container.pieces({"about": section.encode(about), **sections}))
