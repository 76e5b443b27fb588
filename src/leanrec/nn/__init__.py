"""Embedding methods. Each is a layer for any PyTorch model, and a choice of `--embedding`."""

from leanrec.nn.bag import Bag
from leanrec.nn.checks import check_embedding
from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.method import Method, Site, Stage, TrainerHooks
from leanrec.nn.methods import adaptive  # noqa: F401 (importing a method adds it)
from leanrec.nn.methods.darts import MixedSizeEmbedding
from leanrec.nn.methods.dhe import DeepHashEmbedding
from leanrec.nn.methods.hashed import HashedEmbedding
from leanrec.nn.methods.hashemb import WeightedHashEmbedding
from leanrec.nn.methods.hybrid import HybridEmbedding
from leanrec.nn.methods.local import LocalEmbedding
from leanrec.nn.methods.magnitude import MaskedEmbedding
from leanrec.nn.methods.pep import PrunedEmbedding
from leanrec.nn.methods.pq import ProductQuantizedEmbedding
from leanrec.nn.methods.qr import QREmbedding
from leanrec.nn.methods.residual import ResidualEmbedding
from leanrec.nn.methods.robe import RandomOffsetEmbedding
from leanrec.nn.methods.table import TableEmbedding
from leanrec.nn.methods.tt import TensorTrainEmbedding
from leanrec.nn.rows import Rows

__all__ = [
    "Bag",
    "DeepHashEmbedding",
    "Embedder",
    "HashedEmbedding",
    "HybridEmbedding",
    "Ids",
    "Layer",
    "LocalEmbedding",
    "MaskedEmbedding",
    "Method",
    "MixedSizeEmbedding",
    "ProductQuantizedEmbedding",
    "PrunedEmbedding",
    "QREmbedding",
    "RandomOffsetEmbedding",
    "ResidualEmbedding",
    "Rows",
    "Site",
    "Stage",
    "TableEmbedding",
    "TensorTrainEmbedding",
    "TrainerHooks",
    "WeightedHashEmbedding",
    "check_embedding",
]
