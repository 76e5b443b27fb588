"""A trained retriever as the sections of a model file, and the bytes that they will take."""

import math
from itertools import pairwise

import numpy as np

from leanrec.backbones.retriever import RetrieverNetwork
from leanrec.dataset.events.sequences import SequenceDataset
from leanrec.features.catalogue import USER
from leanrec.modelfile.contents import RANKED, RECORDED, describe
from leanrec.modelfile.encoder import Encoder, encoder_shapes
from leanrec.nn import Embedder, allocation
from leanrec.nn.methods.adaptive import packed_within, size_template
from leanrec.nn.methods.table import TableEmbedding
from leanrec.nn.tiers import Table
from leanrec.runtime.recommending.retriever import Retriever
from leanrec.storage import container, section
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.packed import Bits, UniformRows
from leanrec.storage.section import Tree
from leanrec.storage.tiered import Group, TieredRows
from leanrec.storage.weights import pack_weights, weights_template
from leanrec.training.recipe import Recipe
from leanrec.training.retrieval.fit import decays_of

_SECTIONS = ("about", "dense", "embedding", "catalogue", "users")
_USERS_AT_ONCE = 16_384
_USER_BYTES = 500  # that packing takes for a user, beside the copies of the query
_USER_ERROR = 0.006  # of the queries' variance, below which no more bytes are spent on them
_MOST_ITEMS = 50_000  # from which the directions that matter are measured


def _about(dataset: SequenceDataset, recipe: Recipe, figures: dict[str, float]) -> Tree:
    every = dict.fromkeys((*RECORDED, *RANKED), 0.0) | figures
    return describe(dataset.schema, recipe, [recipe.embedding], every)


def fixed_bytes(dataset: SequenceDataset, recipe: Recipe, bits: Bits) -> int:
    """The most that a file takes beside its items' and its users' vectors."""
    views = len(decays_of(dataset))
    dense = weights_template(encoder_shapes(views, recipe.dim, recipe.hidden), bits)
    dense["encoder"] = section.blank("f4", views + 2)
    if features := dataset.catalogue.feature_count:
        dense["side"] = UniformRows.size_template(features, recipe.width, bits)
    about = section.size(_about(dataset, recipe, {}))
    return (
        container.overhead(_SECTIONS) + about + section.size(dense) + len(dataset.catalogue.encoded)
    )


def _no_users(dim: int) -> tuple[KeyIndex, list[Group]]:
    return KeyIndex.build([np.empty(0, np.int64)], [False]), [allocation.empty_group(dim)]


def least_user_bytes(dim: int) -> int:
    """Of a section of users that holds none."""
    return section.size(size_template(*_no_users(dim)))


def most_users(dataset: SequenceDataset, dim: int) -> int:
    """How many users' queries can be packed in memory."""
    allowance = dataset.log.allowance
    return (allowance.chunk + allowance.buffer + allowance.table // 2) // (24 * dim + _USER_BYTES)


def _chosen_users(dataset: SequenceDataset, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Users with events, and the emphasis of their last. Of too many, the latest and busiest."""
    users = lengths = np.empty(0, np.int64)
    weights = np.empty(0, np.float32)
    for first, window in zip(dataset.log.blocks.first_users, dataset.windows(), strict=False):
        offsets = window.sequences.offsets
        own = np.flatnonzero(np.diff(offsets))
        users = np.r_[users, first + own]
        lengths = np.r_[lengths, np.diff(offsets)[own]]
        weights = np.r_[weights, dataset.emphasis(window)[offsets[own + 1] - 1]]
        if len(users) > most:
            best = np.sort(np.argpartition(-weights * lengths, most)[:most])
            users, lengths, weights = users[best], lengths[best], weights[best]
    return users, weights


def _queries(dataset: SequenceDataset, retriever: Retriever, users: np.ndarray) -> np.ndarray:
    """Zeros for the unseen row, and then the query of each of the users, whose numbers rise."""
    queries = np.zeros((1 + len(users), retriever.encoder.dim), np.float32)
    firsts = dataset.log.blocks.first_users
    bounds = np.asarray(np.searchsorted(users, firsts))
    for block, (start, end) in enumerate(pairwise(bounds)):
        sequences = dataset.window([block]).sequences
        for at in range(start, end, _USERS_AT_ONCE):
            own = users[at : min(at + _USERS_AT_ONCE, end)] - firsts[block]
            queries[1 + at : 1 + at + len(own)] = retriever.encode(sequences.take(own))
    return queries


def encode_users(
    dataset: SequenceDataset, retriever: Retriever, budget: float
) -> tuple[bytes, int]:
    """Each user's query, rounded as `adaptive` rounds a table, and how many of them were kept.

    An error counts by how much it moves the scores of popular items, and of recent users.
    """
    users, weights = _chosen_users(dataset, most_users(dataset, retriever.encoder.dim))
    rows = _queries(dataset, retriever, users)
    queries = rows[1:]
    items = np.argsort(-dataset.popularity, kind="stable")[:_MOST_ITEMS]
    shares = dataset.popularity[items] + 1e-3
    metric = np.atleast_2d(np.cov(retriever.table.vectors(items).T, aweights=shares, bias=True))
    metric += np.eye(len(metric)) * (1e-3 * metric.trace() / len(metric) + 1e-12)
    metric *= len(metric) / metric.trace()
    keys = dataset.log.user_keys[users]
    lossy = not dataset.schema.columns[USER].whole and math.isfinite(budget)
    # A user who is dropped gets the popular items. So all are kept, if their keys leave room.
    key_bytes = section.size(KeyIndex.build([keys], [lossy]).state())
    table = Table(
        rows,
        np.append(weights.sum() * 1e-6, weights).astype(np.float32),
        metric.astype(np.float32),
        keys,
        lossy,
        keeps_rows=key_bytes + len(keys) < budget - least_user_bytes(len(metric)),
    )
    variance = float(weights @ np.sum(queries @ table.metric * queries, 1)) / 2 + 1e-9
    found = packed_within([table], budget, _USER_ERROR * variance)
    index, groups = found or _no_users(queries.shape[1])
    embedder = Embedder(index, TableEmbedding.of(TieredRows.pack(groups)), 32)
    return section.encode(embedder.state()), index.rows - 1


def encode(network: RetrieverNetwork, encoder: Encoder, bits: Bits) -> dict[str, bytes]:
    """The sections of the weights."""
    dense = pack_weights(encoder.weights, bits) | {"encoder": encoder.settings()}
    if network.tower.side is not None:
        dense["side"] = network.tower.side.state(bits)
    return {"dense": section.encode(dense), "embedding": section.encode(network.embedder.state())}


def write(
    dataset: SequenceDataset, recipe: Recipe, figures: dict[str, float], sections: dict[str, bytes]
) -> bytes:
    """The file's bytes."""
    about = section.encode(_about(dataset, recipe, figures))
    return container.wrap({"about": about, "catalogue": dataset.catalogue.encoded, **sections})
