"""The peer's training step: TorchRec's FBGEMM embedding, with the rest under `torch.compile`.

`training_step.py` runs this in the peers' environment. For each line `[model, steps]` on stdin it
times every setting that the processor has, and prints their rows per second as JSON.

The peer gets its batches ready-made and has no linear weights, so it does less than leanrec does.
"""

import functools
import json
import sys
import time

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from workload import BATCH, DIM, MODELS, SIZES, THREADS, WARM_UP, generate


class Top(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        widths, layers = [len(SIZES) * DIM, *hidden], []
        for inputs, outputs in zip(widths, hidden, strict=False):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        self.tower = nn.Sequential(*layers, nn.Linear(widths[-1], 1)) if hidden else None
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, flat, labels):
        vectors = flat.view(len(flat), -1, DIM)
        logits = self.bias + 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
        if self.tower is not None:
            logits = logits + self.tower(flat).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)


@functools.cache
def tables(merged):
    """A table per field, or one that all fields share, which FBGEMM can update faster."""
    sizes = [SIZES.sum()] if merged else SIZES
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(int(size), DIM, EmbeddingLocation.HOST, ComputeDevice.CPU) for size in sizes],
        feature_table_map=[0] * len(SIZES) if merged else None,
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        bounds_check_mode=BoundsCheckMode.NONE,
    )


@functools.cache
def top(model, compiled, bfloat16):
    module = Top(MODELS[model])
    optimiser = torch.optim.Adam(module.parameters(), fused=True)
    return torch.compile(module) if compiled else module, optimiser


def speed(model, steps, merged, compiled, bfloat16):
    ids, labels = map(torch.from_numpy, generate((steps + WARM_UP) * BATCH))
    ids = ids + torch.from_numpy(SIZES.cumsum() - SIZES) * merged
    batches = [part.T.flatten().long() for part in ids.split(BATCH)]
    offsets = torch.arange(len(SIZES) * BATCH + 1)
    loss, optimiser = top(model, compiled, bfloat16)
    for step, (batch, targets) in enumerate(zip(batches, labels.split(BATCH), strict=True)):
        if step == WARM_UP:
            start = time.perf_counter()
        flat = tables(merged)(batch, offsets)
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            value = loss(flat, targets)
        value.backward()
        optimiser.step()
        optimiser.zero_grad()
    return steps * BATCH / (time.perf_counter() - start)


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    settings = {
        "compiled": (False, True, False),
        "one table": (True, False, False),
        "one table, compiled": (True, True, False),
    }
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        settings |= {f"{name}, bfloat16": (*flags[:2], True) for name, flags in settings.items()}
    for line in sys.stdin:
        model, steps = json.loads(line)
        speeds = {name: speed(model, steps, *flags) for name, flags in settings.items()}
        print(json.dumps(speeds), flush=True)
