"""Small steps on rows of float32, each with its sums in a fixed order whatever the batch."""

import numpy as np

from leanrec.features.examples import Ragged
from leanrec.kernels.forward.bags import pool_into
from leanrec.kernels.forward.tables.deep_hash import decode
from leanrec.kernels.forward.unit import unit_rows
from leanrec.kernels.ids.find import describe
from leanrec.modelfile.contents import ModelFile
from leanrec.modelfile.layers import DEEP_HASH, decoder_shapes, kernel_decoder, stored_table
from leanrec.storage.packed import PackedRows
from leanrec.storage.weights import unpack_weights

_FEW = 256  # rows, which one thread has done before another wakes
_MEANS = np.empty(0, np.float32)  # as the weights of a list's items


def unit_vectors(rows: np.ndarray, dim: int) -> np.ndarray:
    """The first `dim` floats of each row, at unit length."""
    out = np.empty((len(rows), dim), np.float32)
    scales = np.empty(len(rows), np.float32)
    unit_rows(np.ascontiguousarray(rows), out, scales, few=len(rows) < _FEW)
    return out


def list_means(matrix: np.ndarray, lists: Ragged) -> np.ndarray:
    """The mean of each list's rows, or zeros for an empty one."""
    out = np.empty((len(lists.offsets) - 1, matrix.shape[1]), np.float32)
    pool_into(matrix, lists.items.astype(np.int32, copy=False), lists.offsets, _MEANS, out)
    return out


def packed_means(table: PackedRows, lists: Ragged) -> np.ndarray:
    """`list_means` of a packed table, of which only the rows in use are decoded."""
    used, places = np.unique(lists.items, return_inverse=True)
    return list_means(table.read(used.astype(np.int64)), Ragged(places, lists.offsets))


class KeyVectors:
    """The vectors of a model that `has_kernels`. Raises ValueError if its file is inconsistent."""

    def __init__(self, model: ModelFile) -> None:
        (embedder,) = model.embedders
        self._index = embedder.index
        self._width = model.width
        self.table = stored_table(embedder)
        self.decoder = None
        self._side_dim = 0
        if embedder.kind == DEEP_HASH:
            self._side_dim = embedder.settings["side_dim"]
            if self._side_dim not in (0, model.width if model.side else 0):
                raise ValueError("weights that do not match the columns")
            weights = unpack_weights(embedder.weights, decoder_shapes(embedder.settings))
            self.decoder = kernel_decoder(embedder.settings, weights)

    def __call__(self, keys: np.ndarray, starts: np.ndarray, side: np.ndarray | None) -> np.ndarray:
        """For keys whose vocabularies begin at `starts`, and the means of their side features."""
        rows = self._index.find(keys, starts)
        if self.decoder is None:
            assert self.table
            out = self.table.read(rows)
        else:
            out = self._decoded(keys, rows, starts, side)
        return out if side is None or self._side_dim else out + side

    def _decoded(
        self, keys: np.ndarray, rows: np.ndarray, starts: np.ndarray, side: np.ndarray | None
    ) -> np.ndarray:
        keys = np.require(keys, np.int64, ["C", "W"])
        salted, rows, known = describe(keys, rows, starts, self._index.starts)
        out = np.empty((len(keys), self._width), np.float32)
        if self.table:
            out[known] = self.table.read(rows[known])
        tail = ~known if self.table else np.ones(len(keys), bool)
        inputs = np.ascontiguousarray((out if side is None else side)[tail, : self._side_dim])
        decoded = np.empty((len(inputs), self._width), np.float32)
        decode(self.decoder, salted[tail], inputs, decoded, few=len(inputs) < _FEW)
        out[tail] = decoded
        return out
