"""Time a one-pass fit on a GPU, beside the same machine's processor and beside plain PyTorch.

    python benchmarks/gpu.py

The plain model is `nn.Embedding` with sparse Adagrad, under bfloat16 autocast, and its batches are
on the GPU before the clock starts.
"""

import time

import numpy as np
import torch
from command import table
from plain import DeepFM
from training_step import CPU, dataset, epoch_speed, start_fit
from workload import BATCH, DIM, MODELS, SIZES, WARM_UP

from leanrec.ops.threads import threads

GPU = torch.device("cuda")
STEPS = 400


def plain_speed(data, hidden):
    net = DeepFM(len(data.vocabulary.keys), len(SIZES), DIM, hidden).to(GPU)
    net.table.sparse = True
    optimisers = [
        torch.optim.Adagrad(net.table.parameters(), 0.03),
        torch.optim.AdamW(net.tower.parameters(), fused=True),
    ]
    examples = data.train.load(0)
    ids = torch.from_numpy(examples.singles.astype(np.int64)).to(GPU).split(BATCH)
    labels = torch.from_numpy(examples.labels).to(GPU).split(BATCH)
    for step, batch in enumerate(zip(ids, labels, strict=True)):
        if step == WARM_UP:
            torch.cuda.synchronize()
            start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            scores = net(batch[0])
        torch.nn.functional.binary_cross_entropy(scores.float(), batch[1]).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    torch.cuda.synchronize()
    return (len(ids) - WARM_UP) * BATCH / (time.perf_counter() - start)


def measure():
    data = dataset(STEPS * BATCH)
    for model, hidden in MODELS.items():
        speeds = [
            max(epoch_speed(start_fit(data, model, device=device)) for _ in range(2))
            for device in (GPU, CPU)
        ]
        plain = f"{plain_speed(data, hidden) / 1e3:,.0f}k" if hidden else ""
        yield model, *(f"{speed / 1e3:,.0f}k" for speed in speeds), plain


if __name__ == "__main__":
    with threads(None):
        title = f"Rows a second, on {torch.cuda.get_device_name()}"
        table(title, ["Model", "GPU", f"{torch.get_num_threads()} cores", "Plain, GPU"], measure())
