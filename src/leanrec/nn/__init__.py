"""Embedding methods. Each is a layer for any PyTorch model, and a choice of `--embedding`."""

from leanrec.nn.adaptive import Adaptive
from leanrec.nn.embedder import Embedder
from leanrec.nn.hashed import Hash, HashedEmbedding
from leanrec.nn.layer import Layer
from leanrec.nn.method import Coach, Method, Site, Stage
from leanrec.nn.rows import Rows
from leanrec.nn.table import Table, TableEmbedding

__all__ = [
    "Adaptive",
    "Coach",
    "Embedder",
    "Hash",
    "HashedEmbedding",
    "Layer",
    "Method",
    "Rows",
    "Site",
    "Stage",
    "Table",
    "TableEmbedding",
]
