"""Stored dense layers, laid out for `kernels.forward.layers`: an encoder's, and those of `dhe`."""

from collections.abc import Sequence

import numpy as np

from leanrec.kernels.compiler.simd import LANES
from leanrec.kernels.forward.layers import Layers
from leanrec.kernels.forward.tables.codes import hash_family
from leanrec.kernels.forward.tables.deep_hash import Decoder
from leanrec.modelfile.contents import ModelFile, StoredEmbedder
from leanrec.storage.packed import PackedRows
from leanrec.storage.section import Tree

DEEP_HASH = "DeepHashEmbedding"
_TABLE_LAYERS = ("TableEmbedding", "LocalEmbedding")


def kernel_layers(weights: Sequence[np.ndarray], smooth: bool = False) -> Layers:
    """Of matrices `[units, inputs]`, each followed by its biases if it has any."""
    lines: list[np.ndarray] = []
    for weight in weights:
        if weight.ndim == 2:
            lines.append(np.pad(weight.T, ((1, 0), (0, -len(weight) % LANES))))
        else:
            lines[-1][0, : len(weight)] = weight
    starts = np.cumsum([0, *(own.size for own in lines)])[:-1]
    shapes = [(len(own) - 1, own.shape[1], at) for own, at in zip(lines, starts, strict=True)]
    flat = np.concatenate([np.empty(0, np.float32), *(own.ravel() for own in lines)])
    return Layers(np.array(shapes, np.int64).reshape(-1, 3), flat, int(smooth))


def has_kernels(model: ModelFile) -> bool:
    """Whether kernels can make all its vectors: of one table, or of one folded `dhe` layer."""
    first, *others = model.embedders
    is_folded = first.kind == DEEP_HASH and not first.settings["normalised"]
    return not others and (first.kind in _TABLE_LAYERS or is_folded)


def stored_table(embedder: StoredEmbedder) -> PackedRows | None:
    """Its one table, which `dhe` may lack. Raises ValueError unless that suits the keys."""
    if embedder.kind == DEEP_HASH and not embedder.settings.get("num_embeddings"):
        return None
    table = embedder.tables["head" if embedder.kind == DEEP_HASH else "table"]
    if table.shape != (embedder.index.rows, embedder.settings["embedding_dim"]):
        raise ValueError("a table of the wrong shape")
    return table


def decoder_shapes(settings: Tree) -> list[list[int]]:
    """Those of a folded `dhe` layer's weights. Raises ValueError if it can have none."""
    sizes = settings["hashes"], settings["width"], settings["depth"], 1000 - settings["depth"]
    if min(sizes) < 1 or settings["code"] not in ("uniform", "gaussian"):
        raise ValueError("an inconsistent decoder")
    units = [*[settings["width"]] * settings["depth"], settings["embedding_dim"]]
    pairs = zip(units, [settings["hashes"] + settings["side_dim"], *units], strict=False)
    return [shape for own, inputs in pairs for shape in ([own, inputs], [own])]


def kernel_decoder(settings: Tree, weights: Sequence[np.ndarray]) -> Decoder:
    """Of a `dhe` layer whose weights have the `decoder_shapes`."""
    hashes = hash_family(settings["hashes"] + settings["hashes"] % 2, settings["seed"])
    return Decoder(hashes, int(settings["code"] == "gaussian"), kernel_layers(weights, smooth=True))
