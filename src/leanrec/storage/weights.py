"""Dense weights in their stored form: a list of arrays, with their shapes and no names.

Matrices are stored at the chosen bits (int8 with one scale per row). Vectors and scales are float16
unless the matrices are float32.
"""

import math
from collections.abc import Sequence

import numpy as np

from leanrec.storage.packed import Bits
from leanrec.storage.section import Tree, blank, expect

Shapes = Sequence[Sequence[int]]

SCALE_UNIT = 127
"""A row's scale is its largest weight over this. The file has that weight, which suits float16."""


def is_coded(shape: Sequence[int], bits: int) -> bool:
    """Whether a weight is stored as int8."""
    return bits == 8 and len(shape) > 1


def quantize(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix's int8 codes, and each row's largest weight as float16."""
    rows = matrix.reshape(len(matrix), -1)
    largest = np.abs(rows).max(1, initial=1e-4).astype(np.float16)
    codes = np.rint(rows / largest[:, None] * SCALE_UNIT).clip(-SCALE_UNIT, SCALE_UNIT)
    return codes.astype(np.int8), largest


def weights_template(shapes: Shapes, bits: Bits) -> Tree:
    """A state of the right size, for counting bytes."""
    codes = sum(math.prod(shape) for shape in shapes if is_coded(shape, bits))
    floats = sum(shape[0] if is_coded(shape, bits) else math.prod(shape) for shape in shapes)
    return {
        "bits": bits,
        "shapes": list(map(list, shapes)),
        "codes": blank("i1", codes),
        "floats": blank("f4" if bits == 32 else "f2", floats),
    }


def pack_weights(weights: Sequence[np.ndarray], bits: Bits) -> Tree:
    """The stored form of float32 weights."""
    template = weights_template([weight.shape for weight in weights], bits)
    dtype = template["floats"].dtype
    codes = [np.empty(0, np.int8)]
    floats = [np.empty(0, dtype)]
    for weight in weights:
        values = weight.clip(np.finfo(dtype).min, np.finfo(dtype).max)
        if is_coded(weight.shape, bits):
            coded, values = quantize(values)
            codes.append(coded.ravel())
        floats.append(values.astype(dtype).ravel())
    return template | {"codes": np.concatenate(codes), "floats": np.concatenate(floats)}


def weight_factors(state: Tree, shapes: Shapes) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each weight as whole numbers and scales, whose product it is. Both are float32 of its shape.

    Raises ValueError unless the weights have these shapes. A state of format version 1 does not
    say what its own are.
    """
    template = weights_template(shapes, state["bits"])
    if state.get("shapes", template["shapes"]) != template["shapes"]:
        raise ValueError("dense weights of the wrong shapes")
    codes, floats = (
        expect(state[name], template[name].dtype, len(template[name])).astype(np.float32)
        for name in ("codes", "floats")
    )
    factors = []
    for shape in shapes:
        if is_coded(shape, state["bits"]):
            largest, floats = np.split(floats, [shape[0]])
            whole, codes = np.split(codes, [math.prod(shape)])
            scales = (largest / np.float32(SCALE_UNIT)).reshape(-1, *[1] * (len(shape) - 1))
            factors.append((whole.reshape(shape), np.broadcast_to(scales, shape)))
        else:
            values, floats = np.split(floats, [math.prod(shape)])
            factors.append((np.broadcast_to(np.float32(1), shape), values.reshape(shape)))
    return factors


def unpack_weights(state: Tree, shapes: Shapes) -> list[np.ndarray]:
    """The float32 weights that `state` holds. Raises ValueError unless they have these shapes."""
    return [np.asarray(whole * scales) for whole, scales in weight_factors(state, shapes)]
