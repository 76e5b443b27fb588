"""A dense tower's part in a training step: forwards, the loss's gradient, and backwards.

A small tower spends longer moving values than multiplying them. So each thread takes its examples a
block at a time through all three, and no layer's values leave its cache. Values are laid out twice
as they are made: along the examples for the next layer's product, and down them for the weights'
gradient. Each thread sums that gradient apart, and a second phase adds the parts in a fixed order.

`matrix` and `index` are as in `sums`. `sizes` has the tower's inputs, and then each hidden layer's
units. `weights` has each layer's `[units, inputs]` and its bias, and so has their gradient.

The first layer multiplies only the fields `many`. `start` is `[batch, units]` with the other
fields' part of it, or has no rows. Its type, float32 or bfloat16, is that of all the products.
"""

from typing import Any

import numpy as np
from numba import float32, uint64

from leanrec.kernels.compiler.fork import fork
from leanrec.kernels.compiler.jit import aligned, inline, phased, serial, share
from leanrec.kernels.compiler.simd import (
    LANES,
    add,
    claim,
    load,
    prefetch,
    splat,
    store,
    total,
    where_positive,
)
from leanrec.kernels.forward.link import loss_grads
from leanrec.kernels.forward.product import load_two, multiply, per_word, store_two

_BLOCK = 96  # examples
_AHEAD = 8


@inline
def _stride(width: int) -> int:
    """A row and a spare vector, in an odd number of cache lines to use all the sets."""
    return (-(-(width + LANES) // (2 * LANES)) | 1) * 2 * LANES


@serial
def _buffer(like: np.ndarray, rows: int, width: int) -> np.ndarray:
    return aligned((rows + 1) * _stride(width) // per_word(like)).view(like.dtype)


@inline
def _lay(out: Any, row: int, column: int, stride: int, first: Any, second: Any) -> None:
    """Put part of two rows into `out[0]` for sums along them, and `out[1]` for sums down them."""
    store(out[0], row * stride + column, LANES, first)
    store(out[0], (row + 1) * stride + column, LANES, second)
    store_two(out[1], row * stride + column * per_word(out[1]), stride, first, second)


@inline
def _laid(values: np.ndarray, row: int, column: int, stride: int) -> Any:
    return load_two(values, row * stride + column * per_word(values), stride)


@serial
def _lay_weight(weight: np.ndarray, fields: np.ndarray, like: np.ndarray) -> Any:
    """Some fields of `[units, fields, dim]`, as the right side of a product forwards and back."""
    units, count, dim = weight.shape
    per = per_word(like)
    inputs = len(fields) * dim
    stride = _stride(inputs)
    across = _stride(units)
    forth = _buffer(like, inputs, units)
    back = _buffer(like, units + LANES, inputs)
    strip = _buffer(like, LANES, inputs)
    source = strip.view(np.int32)
    target = forth.view(np.int32)
    for first in range(0, units, LANES):
        out = strip, back[first * stride :]
        for row in range(0, LANES, 2):
            for place in range(len(fields)):
                for axis in range(0, dim, LANES):
                    at = ((first + row) * count + fields[place]) * dim + axis
                    one = load(weight, at, (dim - axis) * (first + row < units))
                    two = load(weight, at + count * dim, (dim - axis) * (first + row + 1 < units))
                    _lay(out, row, place * dim + axis, stride, one, two)
        for word in range(-(-inputs // per)):
            for row in range(LANES):
                target[uint64(word * across + first + row)] = source[
                    uint64(row * stride // per + word)
                ]
    return forth, back


@inline
def _gather(matrix: np.ndarray, block: np.ndarray, many: np.ndarray, dim: int, out: Any) -> None:
    """`block` is `[fields, examples]` from the first example on. An odd last one is repeated."""
    width = matrix.shape[1]
    stride = _stride(len(many) * dim)
    last = block.shape[1] - 1
    for place in range(len(many)):
        rows = block[many[place]]
        for line in range(0, _BLOCK, LANES):
            prefetch(rows, 2 * _BLOCK + line)
        for row in range(0, min(_BLOCK, last + 1), 2):
            for ahead in (row + _BLOCK, row + _BLOCK + 1):
                at = rows[uint64(min(ahead, last))] * width
                prefetch(matrix, at)
                prefetch(matrix, at + max(dim, LANES) - 1)
            one = rows[uint64(row)] * width
            two = rows[uint64(min(row + 1, last))] * width
            for axis in range(0, dim, LANES):
                first = load(matrix, one + axis, dim - axis)
                second = load(matrix, two + axis, dim - axis)
                _lay(out, row, place * dim + axis, stride, first, second)


@inline
def _rectify(sums: np.ndarray, rows: int, bias: np.ndarray, start: np.ndarray, out: Any) -> None:
    units = len(bias)
    stride = _stride(units)
    for row in range(0, rows, 2):
        for unit in range(0, units, LANES):
            left = units - unit
            at = row * stride + unit
            first = load(sums, at, LANES) + load(bias, unit, left)
            second = load(sums, at + stride, LANES) + load(bias, unit, left)
            if len(start):
                prefetch(start, (row + _AHEAD) * units + 2 * unit)
                first = first + load(start, row * units + unit, left)
                second = second + load(start, (row + 1) * units + unit, left * (row + 1 < rows))
            first = where_positive(first, first)
            second = where_positive(second, second)
            _lay(out, row, unit, stride, first, second)


@inline
def _add_last(values: np.ndarray, last: np.ndarray, scale: float, raw: np.ndarray) -> None:
    """`last` is the weights of the last layer, which has a unit for each output, and its bias."""
    rows, outputs = raw.shape
    units = len(last) // outputs - 1
    for output in range(outputs):
        for row in range(rows):
            summed = splat(0.0)
            for unit in range(0, units, LANES):
                value = load(values, row * _stride(units) + unit, LANES)
                summed = summed + value * load(last, output * units + unit, units - unit)
            raw[row, output] += float32(scale) * (total(summed) + last[outputs * units + output])


@inline
def _last_back(
    values: np.ndarray,
    last: np.ndarray,
    scale: float,
    grads: np.ndarray,
    sums: np.ndarray,
    last_grad: np.ndarray,
) -> None:
    """`last_grad` has a stride for each output, which ends in its bias."""
    rows, outputs = grads.shape
    units = len(last) // outputs - 1
    stride = _stride(units)
    for output in range(outputs):
        for row in range(rows + rows % 2):
            grad = float32(scale) * grads[row, output] if row < rows else float32(0)
            last_grad[(output + 1) * stride - 1] += grad
            for unit in range(0, units, LANES):
                at = row * stride + unit
                add(last_grad, output * stride + unit, LANES, splat(grad) * load(values, at, LANES))
                back = splat(grad) * load(last, output * units + unit, units - unit)
                store(sums, at, LANES, back + load(sums, at, LANES) if output else back)


@inline
def _mask(
    sums: np.ndarray, rows: int, units: int, values: np.ndarray, out: Any, bias_grad: np.ndarray
) -> None:
    stride = _stride(units)
    for row in range(0, rows, 2):
        for unit in range(0, units, LANES):
            one, two = _laid(values, row, unit, stride)
            first = where_positive(one, load(sums, row * stride + unit, LANES))
            second = where_positive(two, load(sums, (row + 1) * stride + unit, LANES))
            add(bias_grad, unit, LANES, first + second)
            _lay(out, row, unit, stride, first, second)


@inline
def _copy(source: np.ndarray, at: int, stride: int, out: np.ndarray) -> None:
    rows, width = out.shape
    for column in range(0, width, LANES):
        for row in range(rows):
            value = load(source, at + row * stride + column, LANES)
            claim(out, (row + _BLOCK) * width + column)
            store(out, row * width + column, width - column, value)


@serial
def _places(sizes: np.ndarray, outputs: int, padded: bool) -> np.ndarray:
    """Where each layer's weight and its bias start, then the last layer, and the end."""
    places = np.zeros(2 * len(sizes), np.int64)
    for layer in range(len(sizes) - 1):
        inputs = sizes[layer]
        units = sizes[layer + 1]
        places[2 * layer + 1] = places[2 * layer] + units * (_stride(inputs) if padded else inputs)
        places[2 * layer + 2] = places[2 * layer + 1] + (_stride(units) if padded else units)
    places[-1] = places[-2] + outputs * (_stride(sizes[-1]) if padded else sizes[-1] + 1)
    return places


@serial
def _some(
    group: int,
    groups: int,
    fields: Any,
    sizes: np.ndarray,
    weights: np.ndarray,
    widths: np.ndarray,
    start: np.ndarray,
    loss: Any,
    gathered_grads: np.ndarray,
    parts: np.ndarray,
) -> None:
    """One group of the examples. `widths` is `sizes`, less the inputs of `start`."""
    begin, end = share(group, groups, gathered_grads.shape[1])
    found = parts[group]
    matrix, index, many, dim = fields
    scale, links, raw, labels, row_weights = loss
    places = _places(sizes, raw.shape[1], False)
    spots = _places(widths, raw.shape[1], True)
    per = per_word(start)
    layers = len(sizes) - 1
    last = weights[places[-2] :]
    sides = [_lay_weight(weights[: places[1]].reshape(sizes[1], len(index), dim), many, start)]
    for layer in range(1, layers):
        weight = weights[places[2 * layer] : places[2 * layer + 1]]
        sides.append(_lay_weight(weight.reshape(sizes[layer + 1], 1, -1), np.arange(1), start))
    inputs = [_buffer(start, _BLOCK, width) for width in widths]
    along = _buffer(start, _BLOCK, widths.max())
    down = _buffer(start, _BLOCK, widths.max())
    sums = aligned(_BLOCK * _stride(widths.max()))
    found.fill(0)
    for first in range(begin, end, _BLOCK):
        rows = min(_BLOCK, end - first)
        own = slice(first, first + rows)
        even = rows + rows % 2
        _gather(matrix, index[:, first:end], many, dim, (along, inputs[0]))
        for layer in range(layers):
            width = widths[layer]
            stride = _stride(widths[layer + 1])
            left = (along, 0, _stride(width) // per, 1)
            shape = (even, -(-width // per), widths[layer + 1])
            multiply(left, (sides[layer][0], 0, stride), (sums, 0, stride), shape, False)
            bias = weights[places[2 * layer + 1] : places[2 * layer + 2]]
            own_start = start[:0] if layer else start[own]
            _rectify(sums, rows, bias, own_start, (along, inputs[layer + 1]))
        _add_last(along, last, scale, raw[own])
        loss_grads(links, raw[own], labels[own], row_weights[own])
        _last_back(along, last, scale, raw[own], sums, found[spots[-2] :])
        for layer in range(layers - 1, -1, -1):
            width = widths[layer]
            units = widths[layer + 1]
            stride = _stride(width)
            across = _stride(units)
            bias_grad = found[spots[2 * layer + 1] :]
            _mask(sums, rows, units, inputs[layer + 1], (along, down), bias_grad)
            into = (found, spots[2 * layer], stride)
            shape = (units, even // per, width)
            multiply((down, 0, 1, across), (inputs[layer], 0, stride), into, shape, True)
            left = (along, 0, across // per, 1)
            shape = (even, -(-units // per), width)
            multiply(left, (sides[layer][1], 0, stride), (sums, 0, stride), shape, False)
        _copy(along, 0, _stride(widths[1]), start[own])
        for place in range(len(many)):
            _copy(sums, place * dim, _stride(widths[0]), gathered_grads[place, own])


@inline
def _collect(parts: np.ndarray, at: int, count: int, out: np.ndarray, to: int) -> None:
    for column in range(0, count, LANES):
        summed = splat(0.0)
        left = count - column
        for part in range(len(parts)):
            summed = summed + load(parts, part * parts.shape[1] + at + column, left)
        store(out, to + column, left, summed)


@serial
def _add_parts(
    task: int,
    tasks: int,
    parts: np.ndarray,
    many: np.ndarray,
    dim: int,
    sizes: np.ndarray,
    widths: np.ndarray,
    outputs: int,
    weights_grad: np.ndarray,
) -> None:
    places = _places(sizes, outputs, False)
    spots = _places(widths, outputs, True)
    for layer in range(len(sizes) - 1):
        first, last = share(task, tasks, sizes[layer + 1])
        for unit in range(first, last):
            at = spots[2 * layer] + unit * _stride(widths[layer])
            to = places[2 * layer] + unit * sizes[layer]
            if layer:
                _collect(parts, at, sizes[layer], weights_grad, to)
            else:
                for place in range(len(many)):
                    _collect(parts, at + place * dim, dim, weights_grad, to + many[place] * dim)
        at = spots[2 * layer + 1] + first
        to = places[2 * layer + 1] + first
        _collect(parts, at, last - first, weights_grad, to)
    units = sizes[-1]
    for output in range(task, outputs, tasks):
        at = spots[-2] + output * _stride(units)
        _collect(parts, at, units, weights_grad, places[-2] + output * units)
        _collect(parts, at + _stride(units) - 1, 1, weights_grad, places[-1] - outputs + output)


@phased
def step(
    tasks: int,
    matrix: np.ndarray,
    index: np.ndarray,
    many: np.ndarray,
    sizes: np.ndarray,
    weights: np.ndarray,
    start: np.ndarray,
    scale: float,
    links: np.ndarray,
    raw: np.ndarray,
    labels: np.ndarray,
    row_weights: np.ndarray,
    gathered_grads: np.ndarray,
    weights_grad: np.ndarray,
) -> None:
    """Add `scale` times the tower to the `[batch, outputs]` of `raw`, and give their `loss_grads`.

    `start` is turned into its gradient too. `gathered_grads` is `[many, batch, dim]`.
    """
    _, batch, dim = gathered_grads.shape
    outputs = raw.shape[1]
    widths = sizes.copy()
    groups = max(min(tasks, batch // _BLOCK), 1)
    widths[0] = len(many) * dim
    size = _places(widths, outputs, True)[-1]
    parts = aligned(groups * size).reshape(groups, size)
    fields = matrix, index, many, dim
    loss = scale, links, raw, labels, row_weights
    fork(_some, groups, (fields, sizes, weights, widths, start, loss, gathered_grads, parts))
    fork(_add_parts, tasks, (parts, many, dim, sizes, widths, outputs, weights_grad))
