"""The loss's gradient at an embedder's vectors, taken without disturbing a running stage."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.backbones import Network
from leanrec.dataset.dataset import Dataset
from leanrec.nn import Embedder, Ids
from leanrec.nn.rows import read_directly
from leanrec.training.trainer import raw_grad

_BATCH = 8192


@contextmanager
def tapped(network: nn.Module, embedder: Embedder) -> Iterator[list[tuple[Ids, Tensor]]]:
    """Within the block the network is in evaluation mode, and the embedder lists its look-ups."""
    training = network.training
    embedder.tap = []
    try:
        with read_directly(network.eval()):
            yield embedder.tap
    finally:
        embedder.tap = None
        network.train(training)


def held_out_grads(
    network: Network, embedder: Embedder, dataset: Dataset, random: np.random.Generator
) -> Iterator[tuple[Ids, Tensor]]:
    """`TrainerHooks.held_out_grads` for labelled rows."""
    valid = dataset.valid.translate(network.ids_of(dataset.vocabulary))
    while True:
        batch = valid.batch(random.choice(len(valid), min(len(valid), _BATCH), replace=False))
        with tapped(network, embedder) as tap:
            raw = network(batch)
        ((ids, vectors),) = tap
        yield ids, torch.autograd.grad(raw, vectors, raw_grad(dataset.objective, batch, raw))[0]
