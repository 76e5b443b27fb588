"""The sampler's batches, and the kernels' gradient beside autograd's."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from leanrec.backbones.retriever import ViewEncoder
from leanrec.dataset.events.log import read_log
from leanrec.dataset.events.sequences import SequenceDataset
from leanrec.dataset.events.split import split
from leanrec.dataset.events.synthetic import news_log
from leanrec.dataset.memory import Allowance
from leanrec.ops.softmax import Encoding, FusedSoftmax, softmax_loss_torch
from leanrec.options import TrainOptions
from leanrec.training.retrieval.fit import decays_of
from leanrec.training.retrieval.sampler import Sampler


def dataset_of(time, repeats=False, half_life=0, articles=30):
    events = news_log(150, 40, 150, articles, 4).to_pandas()
    events["weight"] = events["time"] % 3
    options = TrainOptions(user="user", item="item", time=time, weight="weight")
    log = read_log(events, options, Allowance.of(None), lambda _: None)
    return SequenceDataset(log, split(log, repeats, 0), repeats, half_life=half_life)


@pytest.mark.parametrize(
    ("time", "repeats", "half_life", "dim", "hidden", "half"),
    [
        ("time", False, 0, 16, (), False),
        ("time", True, 3, 21, (8, 5), False),
        (None, False, 0, 40, (8,), False),
        (None, True, 0, 3, (), False),
        ("time", False, 0, 32, (), True),
    ],
)
def test_the_kernels_give_autograds_gradient(
    two_threads, time, repeats, half_life, dim, hidden, half
):
    torch.manual_seed(0)
    dataset = dataset_of(time, repeats, half_life)
    decays = decays_of(dataset)
    encoder = ViewEncoder(len(decays), dim, hidden)
    encoding = Encoding(decays, encoder, 4.0)
    fused = FusedSoftmax()
    for batch in Sampler(dataset, [0], 1).batches(300, 3):
        matrix = torch.randn(len(batch.items), dim + 1, requires_grad=True)
        loss = softmax_loss_torch(matrix, batch, encoding)
        wanted = torch.autograd.grad(loss, [matrix, *encoder.parameters()])
        encoder.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, half):
            found = fused.grad(matrix.detach(), batch, encoding)
        for own, other in zip(
            [found, *(w.grad for w in encoder.parameters())], wanted, strict=True
        ):
            assert_close(
                own, other, rtol=0, atol=float(other.abs().max()) * (0.03 if half else 1e-4)
            )


def test_an_epoch_predicts_each_event_once_from_those_before_it():
    dataset = dataset_of("time", articles=200)
    sampler = Sampler(dataset, [0], 1)
    found = []
    for batch in sampler.batches(300, sampler.steps_per_epoch(300)):
        items = batch.items[batch.sequences.rows]
        assert len(set(batch.items)) == len(batch.items)
        found += zip(items[batch.sequences.ends - 1], items[batch.sequences.ends], strict=True)
    lists = map(dataset.sequences.at, range(150))
    assert sorted(found) == sorted(p for own in lists for p in pairwise(own))


def test_the_correction_makes_the_negatives_stand_for_all_the_items():
    dataset = dataset_of("time", articles=200)
    sums = []
    for batch in Sampler(dataset, [0], 1).batches(300, 200):
        assert batch.targets.negative_priors.shape == (1, 256)
        sums.append(np.exp(batch.targets.negative_priors).sum())
    taken = dataset.vocabulary.counts > 0
    assert taken.sum() > 1000
    assert np.mean(sums) == pytest.approx(np.exp(dataset.item_offsets(taken)).sum(), rel=0.01)
