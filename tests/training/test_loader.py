import numpy as np
import pytest
import torch
from torch.testing import assert_close

from leanrec.budget.plan import plan
from leanrec.dataset.memory import Allowance
from leanrec.dataset.vocab.vocabulary import RARE
from leanrec.kernels.data.noise import hide
from leanrec.options import TrainOptions
from leanrec.pipeline.build import read
from leanrec.testing import planted_log
from leanrec.training.fit import Fit
from leanrec.training.loader import Loader
from leanrec.training.staged import Run


def feed_of(embedding, log, **options):
    options = TrainOptions.parse(label="label", embedding=embedding, model="fm", **options)
    dataset = read(log, options)
    network = Fit(dataset, plan(dataset, options).recipe, None, Run(torch.device("cpu"))).network
    return Loader(dataset, network, [0], np.random.default_rng(0)), network


@pytest.mark.parametrize(
    ("embedding", "columns"),
    [("bloom", {}), ("hashemb", {}), ("hybrid", {}), ("hybrid", {"user": "table"})],
)
def test_a_batch_of_codes_scores_as_its_keys_do(embedding, columns):
    options = {"history": "history:item", "group": "user", "columns": columns}
    loader, network = feed_of(embedding, planted_log(1500, seed=0), **options)
    for weight in network.parameters():
        weight.data.normal_()
    batch, vocabulary = next(loader.batches(500, 1)), loader.dataset.vocabulary
    vocabs = np.repeat(network.layout.vocabs, np.diff(batch.starts))
    inside = (vocabulary.starts[vocabs] <= batch.ids) & (batch.ids < vocabulary.starts[vocabs + 1])
    batch.ids[~inside] = vocabulary.starts[vocabs[~inside] + 1] - 1
    keyed = batch._replace(ids=vocabulary.keys[batch.ids], codes=None)
    assert_close(network(batch), network(keyed))


def test_ids_that_have_no_code_hash_apart_and_read_the_unseen_row(monkeypatch):
    monkeypatch.setattr(Allowance, "ids", lambda *_: 20)
    random = np.random.default_rng(0)
    users = np.r_[random.integers(20, size=1000), 1000 + np.arange(1000)]
    log = {"user": [f"u{user}" for user in users], "label": random.integers(2, size=2000)}
    loader, network = feed_of("hashemb", log, categorical="user")
    vocabulary, network.embedder.tap = loader.dataset.vocabulary, []
    rare = vocabulary.counts[vocabulary.keys == RARE].sum()
    assert rare > 500
    network(next(loader.batches(loader.dataset.rows, 1)))
    ((ids, _),) = network.embedder.tap
    assert len(ids.keys[~ids.known].unique()) == rare
    assert set(ids.rows[~ids.known].tolist()) == {0}


def test_hiding_spares_the_fields_that_do_not_need_it():
    ids, starts = np.zeros(7, np.int32), np.array([0, 2, 2, 4, 7])
    hide(ids, starts, np.array([7, 8, -1, 9]), np.array([6, 1, 2, 4]))
    assert ids.tolist() == [0, 7, 0, 0, 9, 0, 9]


def test_dropout_hides_its_share_of_every_column():
    loader, network = feed_of("table", planted_log(3000, seed=0).drop_columns("history"))
    noisy = Loader(loader.dataset, network, [0], np.random.default_rng(0), dropout=0.2)
    ids = next(noisy.batches(3000, 1)).ids.reshape(3, -1)
    assert np.mean(ids == network.index.starts[:-1, None], 1) == pytest.approx(0.19, abs=0.03)
