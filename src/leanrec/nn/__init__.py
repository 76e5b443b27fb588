"""Embedding methods. Each is a layer for any PyTorch model, and a choice of `--embedding`."""

from leanrec.nn import adaptive  # noqa: F401 (importing a method adds it)
from leanrec.nn.bag import Bag
from leanrec.nn.checks import check_embedding
from leanrec.nn.dhe import DeepHashEmbedding
from leanrec.nn.embedder import Embedder
from leanrec.nn.hashed import HashedEmbedding
from leanrec.nn.hashemb import WeightedHashEmbedding
from leanrec.nn.hybrid import HybridEmbedding
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.local import LocalEmbedding
from leanrec.nn.magnitude import MaskedEmbedding
from leanrec.nn.method import Coach, Method, Site, Stage
from leanrec.nn.pep import PrunedEmbedding
from leanrec.nn.qr import QREmbedding
from leanrec.nn.residual import ResidualEmbedding
from leanrec.nn.rows import Rows
from leanrec.nn.table import TableEmbedding

__all__ = [
    "Bag",
    "Coach",
    "DeepHashEmbedding",
    "Embedder",
    "HashedEmbedding",
    "HybridEmbedding",
    "Ids",
    "Layer",
    "LocalEmbedding",
    "MaskedEmbedding",
    "Method",
    "PrunedEmbedding",
    "QREmbedding",
    "ResidualEmbedding",
    "Rows",
    "Site",
    "Stage",
    "TableEmbedding",
    "WeightedHashEmbedding",
    "check_embedding",
]
