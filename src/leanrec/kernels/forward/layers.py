"""A stack of dense layers on a few rows, each sum in a fixed order whatever the batch."""

from typing import Any, NamedTuple

import numpy as np

from leanrec.kernels.compiler.jit import serial
from leanrec.kernels.compiler.scratch import flat, take
from leanrec.kernels.compiler.simd import LANES, load, store, where_positive
from leanrec.kernels.forward.norm import mish
from leanrec.kernels.forward.product import multiply

BLOCK = 96
"""Rows whose values stay in the cache from one layer to the next."""


class Layers(NamedTuple):
    """Each layer is its biases and then a line for each input, in whole vectors of units."""

    shapes: np.ndarray  # [layers, 3]: its inputs, its units, and where it starts in `weights`
    weights: np.ndarray
    smooth: int  # 1 for Mish between the layers, and 0 for ReLU


@serial
def through(scratch: Any, layers: Layers, first: int, end: int, values: np.ndarray) -> np.ndarray:
    """The float32 `values` after the layers `first:end`, of which the last has no activation."""
    rows = len(values)
    for layer in range(first, end):
        inputs = layers.shapes[layer, 0]
        units = layers.shapes[layer, 1]
        start = layers.shapes[layer, 2]
        out = take(scratch, (rows, units), np.float32)
        left = flat(values), 0, values.shape[1], 1
        right = layers.weights, start + units, units
        multiply(left, right, (flat(out), 0, units), (rows, inputs, units), False)
        for row in range(rows):
            for unit in range(0, units, LANES):
                at = row * units + unit
                value = load(out, at, LANES) + load(layers.weights, start + unit, LANES)
                if layer < end - 1:
                    value = mish(value) if layers.smooth else where_positive(value, value)
                store(out, at, LANES, value)
        values = out
    return values
