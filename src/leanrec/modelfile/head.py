"""A file's dense weights, laid out for the kernel that adds a backbone up.

The section's `sum` says how many times the linear and the pairwise term count. Its `layers` are the
places of each tower layer's matrix and bias among the weights. `products` or `numbers` is the place
of a matrix that adds those inputs to the first layer, and `readout` that of the two terms' weights
for several outputs. The first two weights are each output's bias and scale.
"""

from collections.abc import Sequence

import numpy as np

from leanrec.kernels.compiler.simd import WIDE
from leanrec.kernels.forward.head import Head
from leanrec.kernels.forward.readout import NO_READOUT
from leanrec.modelfile.contents import ModelFile
from leanrec.storage.section import expect
from leanrec.storage.weights import unpack_weights


def _tiled(matrix: np.ndarray, bias: np.ndarray, wide: int) -> np.ndarray:
    lines = np.pad(np.vstack([bias, matrix.T]), ((0, 0), (0, -len(bias) % wide)))
    return lines.reshape(len(lines), -1, wide).transpose(1, 0, 2).ravel()


def kernel_head(
    model: ModelFile, wide: int = WIDE, weights: Sequence[np.ndarray] = ()
) -> Head | None:
    """The head, if the backbone is a simple sum. Raises ValueError unless it suits the fields.

    It is for kernels whose vectors are `wide`. Other `weights` are laid out in place of the file's.
    """
    if (terms := model.dense.get("sum")) is None:
        return None
    weights = weights or unpack_weights(model.dense, model.dense["shapes"])
    outputs = model.objective.outputs
    bias, scale = (expect(weight, "f4", outputs).astype(float) for weight in weights[:2])
    readout = NO_READOUT
    if "readout" in terms:
        readout = expect(weights[terms["readout"]], "f4", outputs, -1)
    fields = len(model.schema.fields)
    dim = model.recipe.dim
    layers = [(weights[matrix], weights[offset]) for matrix, offset in terms["layers"]]
    inputs = fields * dim
    extras = {"products": fields * (fields - 1) // 2, "numbers": model.schema.layout.numbers}
    given = {kind: count for kind, count in extras.items() if kind in terms}
    for kind, count in given.items():
        layers[0] = np.hstack([layers[0][0], weights[terms[kind]]]), layers[0][1]
        inputs += count
    for matrix, offset in layers:
        inputs = len(expect(matrix, "f4", len(expect(offset, "f4", -1)), inputs))
    if (
        model.width - dim not in ((1,) if terms["linear"] else (0, 1))
        or (layers and (len(layers) < 2 or inputs != outputs))
        or readout.shape[1] not in (0, model.width, model.width + dim)
        or not all(matrix.size for matrix, _ in layers)
    ):
        raise ValueError("weights that do not match the columns")
    hidden = [_tiled(*layer, wide) for layer in layers[:-1]]
    last = [part.ravel() for layer in layers[-1:] for part in layer]
    return Head(
        dim,
        given.get("products", 0),
        given.get("numbers", 0),
        np.column_stack([bias, scale * terms["linear"], scale * terms["pairwise"], scale]),
        np.array([len(offset) for _, offset in layers], np.int64),
        np.concatenate([*hidden, *last, np.empty(0, np.float32)]),
        readout,
    )
