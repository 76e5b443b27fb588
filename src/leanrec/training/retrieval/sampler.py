"""A retriever's batches: runs of users' sequences, and negatives that the whole batch shares."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from leanrec.backbones.retriever import SCALE, RetrieverNetwork
from leanrec.dataset.events.sequences import HISTORY_LENGTH, SequenceDataset, Window
from leanrec.features.examples import Ragged
from leanrec.kernels.data.sequences import events_between, number_items
from leanrec.kernels.forward.views import Sequences
from leanrec.kernels.train.softmax import Targets
from leanrec.modelfile.encoder import Encoder
from leanrec.nn.quantized import as_array
from leanrec.objectives import Objective
from leanrec.ops.softmax import SequenceBatch
from leanrec.runtime.recommending.ranking import Ranker, measure
from leanrec.runtime.recommending.retriever import Retriever

_RUN = 16  # targets of one user in a row. Longer runs share more work, and shuffle worse.
_GIVEN = (0.3, 0.65)  # the share of a set that predicts the rest
_NEGATIVES = (
    256,
    1024,
)  # the fewest and the most. A set's query has many targets, and twice these.
_EVENNESS = 0.75  # the power of its popularity by which an item is drawn as a negative
_OLD_PER_NEW = 2  # old events that are trained on again, when a fit goes on from another
_LEAST_OLD = 0.1
_ROUND_STEPS = 250
_ROUND_EPOCHS = 5
_IN_SAMPLE_QUERIES = 2000
_CUT_OFF = 50  # of the NDCG that chooses. A longer list than users see is less noisy.


def validation_gains(ranker: Ranker, dataset: SequenceDataset) -> np.ndarray:
    """Each validation query's NDCG among all the items, times its weight."""
    trial = dataset.split.trial
    if dataset.validates_in_sample:  # it only has to tell a gain from a loss
        trial = trial.first(_IN_SAMPLE_QUERIES)
    ndcg = measure(ranker, trial, _CUT_OFF).ndcg
    weights = dataset.split.weights[: len(ndcg)]
    return ndcg * weights / weights.mean()


def ranking_loss(ranker: Ranker, dataset: SequenceDataset) -> float:
    """The inverse of their mean, so that a gain is the same share of either."""
    return 1 / (float(validation_gains(ranker, dataset).mean()) + 1e-6)


def encoder_of(network: RetrieverNetwork, dataset: SequenceDataset) -> Encoder:
    """The network's encoder as it stands."""
    weights = list(map(as_array, network.head.parameters()))
    return Encoder(network.decays, SCALE, dataset.popularity_weight, weights)


class _Runs(NamedTuple):
    """The events from `firsts` up to `ends`, of which those from `targets` on may be predicted."""

    firsts: np.ndarray
    targets: np.ndarray
    ends: np.ndarray


def _runs(bounds: np.ndarray, ordered: bool) -> _Runs:
    """A set is one run. A sequence is cut from its end, and each run brings its history."""
    lengths = np.diff(bounds)
    if not ordered:
        users = np.flatnonzero(lengths > 1)
        return _Runs(bounds[users], bounds[users] + 1, bounds[users + 1])
    counts = -(-np.maximum(lengths - 1, 0) // _RUN)
    users = np.repeat(np.arange(len(lengths)), counts)
    ends = bounds[users + 1] - _RUN * (np.arange(len(users)) - (np.cumsum(counts) - counts)[users])
    targets = np.maximum(ends - _RUN, bounds[users] + 1)
    return _Runs(np.maximum(targets - HISTORY_LENGTH + _RUN // 2, bounds[users]), targets, ends)


def _largest(values: np.ndarray, firsts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return np.maximum.reduceat(np.append(values, 0), np.stack([firsts, ends], 1).ravel())[::2]


def _chances(weights: np.ndarray, count: int) -> np.ndarray:
    """Chances below 1 that add up to `count`, and are otherwise in proportion to the `weights`."""
    ranked = np.sort(weights)[::-1]
    factors = (count - np.arange(count)) / np.cumsum(ranked[::-1])[::-1][:count]
    factor = factors[np.argmax(factors * ranked[:count] <= 1 + 1e-9)]
    return np.minimum(weights * factor, 1)


class _Prospects(NamedTuple):
    """A window's runs, and for each its targets, its emphasis and whether it holds news."""

    runs: _Runs
    sizes: np.ndarray
    emphasis: np.ndarray
    is_new: np.ndarray
    weights: np.ndarray


def _prospects(dataset: SequenceDataset, window: Window, news: bool) -> _Prospects:
    runs = _runs(window.sequences.offsets, dataset.ordered)
    sizes = runs.ends - runs.targets
    starts = runs.targets if dataset.ordered else runs.firsts
    emphasis = _largest(dataset.emphasis(window), starts, runs.ends)
    is_new = _largest(window.news, starts, runs.ends) > 0 if news else np.zeros(len(sizes), bool)
    # A user's recall counts the same however many items they have.
    weights = np.ones(len(sizes)) if dataset.ordered else (sizes + 1.0) ** -0.5
    return _Prospects(runs, sizes, emphasis, is_new, weights)


def _sums(found: _Prospects) -> list[float]:
    """The new targets and runs, the old ones by their emphasis, and all targets twice over."""
    sizes = found.sizes
    old = found.emphasis * ~found.is_new
    new = sizes[found.is_new]
    return [new.sum(), len(new), sizes @ old, old.sum(), sizes.sum(), sizes @ found.weights]


class _Loaded(NamedTuple):
    """A window that batches can be cut from."""

    items: np.ndarray
    weights: np.ndarray
    periods: np.ndarray
    offsets: np.ndarray
    runs: _Runs
    kept: np.ndarray
    """The chance that an epoch has each run."""
    run_weights: np.ndarray


class Sampler:
    """A `Task`. Every batch follows from `seed` and its step alone, so training can resume.

    With `news`, an epoch has all the events that an earlier fit has not learned, and some others.
    With `only_news`, those others are never targets.

    A log that streams is taken a window at a time. Each epoch draws the windows' blocks anew, and a
    window has its share of the epoch's steps.
    """

    objective: Objective | None = None

    def __init__(
        self,
        dataset: SequenceDataset,
        seed: Sequence[int],
        most_rounds: int,
        news: bool = False,
        only_news: bool = False,
    ) -> None:
        self._dataset = dataset
        self._only_news = only_news
        self._seed = seed
        self.most_rounds = most_rounds
        self.world = dataset.world
        self.ids_per_row = 1
        self._news = news
        self._only: _Loaded | None = None
        sums = np.array([_sums(_prospects(dataset, one, news)) for one in dataset.windows()], float)
        new_rows, new_runs, old_rows, old_runs, targets, weighted = sums.sum(0)
        self._old_share = 1.0
        if news:
            self._old_share = np.clip(_OLD_PER_NEW * new_rows / max(old_rows, 1), _LEAST_OLD, 1)
        self._block_rows = sums[:, 0] + self._old_share * sums[:, 2]
        self._run_count = int(new_runs + self._old_share * old_runs)
        self._run_scale = targets / weighted
        self.rows = max(round(float(self._block_rows.sum())), 1)

        counts = dataset.exposure
        self._pool = np.flatnonzero(counts)
        usual = 2 ** round(math.log2(5 * math.sqrt(len(self._pool))))
        wanted = int(np.clip(usual, *_NEGATIVES)) * (1 if dataset.ordered else 2)
        self._negatives = min(wanted, len(self._pool))
        self._chances = _chances(counts[self._pool] ** _EVENNESS, self._negatives)
        self._slots = np.full(len(dataset.log.ids), -1, np.int32)

    def steps_per_epoch(self, size: int) -> int:
        """With `size` events in a step, of all the ranks together."""
        return max(min(-(-self.rows // size), self._run_count), 1)

    def epochs_per_round(self, steps_per_epoch: int) -> int:
        return min(-(-_ROUND_STEPS // steps_per_epoch), _ROUND_EPOCHS)

    def validate(self, network: RetrieverNetwork) -> float:
        training = network.training
        encoder = encoder_of(network.eval(), self._dataset)
        loss = math.inf
        if all(np.isfinite(weight).all() for weight in encoder.weights):
            retriever = Retriever(self._dataset.catalogue, encoder, network.tower.read, None)
            loss = ranking_loss(retriever, self._dataset)
        network.train(training)
        return self.world.broadcast(loss)

    def describe(self, *losses: float) -> tuple[str, list[float]]:
        rows = "training" if self._dataset.validates_in_sample else "validation"
        return f"{rows} NDCG@{_CUT_OFF}", [1 / loss for loss in losses]

    def _load(self, blocks: np.ndarray) -> _Loaded:
        if self._only:
            return self._only
        dataset = self._dataset
        window = dataset.window(blocks)
        found = _prospects(dataset, window, self._news)
        loaded = _Loaded(
            window.sequences.items,
            window.weights * window.news if self._only_news else window.weights,
            *dataset.event_offsets(window),
            found.runs,
            np.where(found.is_new, 1, found.emphasis * self._old_share),
            found.weights * self._run_scale,
        )
        if len(blocks) == len(dataset.log.blocks):
            self._only = loaded
        return loaded

    def batches(self, size: int, steps: int, start: int = 0) -> Iterator[SequenceBatch]:
        per_epoch = self.steps_per_epoch(size)
        log = self._dataset.log
        for epoch in range(start // per_epoch, -(-steps // per_epoch)):
            random = np.random.default_rng([*self._seed, epoch, 0, 0, 1])
            groups = log.blocks.groups(log.allowance.window, random)
            rows = np.cumsum([0, *(self._block_rows[blocks].sum() for blocks in groups)])
            bounds = np.rint(rows / rows[-1] * per_epoch).astype(int)
            before = epoch * per_epoch
            for at, blocks in enumerate(groups):
                own = range(bounds[at], bounds[at + 1])
                if wanted := range(max(own.start, start - before), min(own.stop, steps - before)):
                    yield from self._batches_of(self._load(blocks), epoch, own, wanted)

    def _batches_of(
        self, window: _Loaded, epoch: int, steps: range, wanted: range
    ) -> Iterator[SequenceBatch]:
        """The window is shared out among the epoch's `steps`, of which some are `wanted`."""
        place = [0, steps.start] if steps.start else []
        random = np.random.default_rng([*self._seed, epoch, *place])
        runs = random.permutation(np.flatnonzero(random.random(len(window.kept)) < window.kept))
        done = np.r_[0, np.cumsum(window.runs.ends[runs] - window.runs.targets[runs])]
        cuts = np.searchsorted(done, np.arange(len(steps) + 1) * done[-1] // len(steps))
        # Marks a unit apart along the summed chances draw distinct items, each with its own.
        order = random.permutation(len(self._pool))
        summed = np.cumsum(self._chances[order])
        for step in wanted:
            random = np.random.default_rng([*self._seed, epoch, step + 1, self.world.rank])
            marks = np.arange(self._negatives) + random.uniform(0.001, 0.999)
            at = step - steps.start
            own = runs[cuts[at] : cuts[at + 1]][self.world.rank :: self.world.size]
            yield self._batch(window, own, order[np.searchsorted(summed, marks)], random)

    def _batch(
        self, window: _Loaded, runs: np.ndarray, drawn: np.ndarray, random: np.random.Generator
    ) -> SequenceBatch:
        dataset = self._dataset
        stakes = window.run_weights[runs]
        if not len(runs):  # every rank must take every step
            runs = np.zeros(1, np.int64)
            stakes = np.zeros(1)
        firsts, targets, ends = (part[runs] for part in window.runs)
        shuffle = -1 if dataset.ordered else int(random.integers(2**62))
        events, bounds = events_between(firsts, ends, shuffle)
        lengths = ends - firsts
        if dataset.ordered:
            asked, queries = events_between(bounds[:-1] + targets - firsts, bounds[1:], -1)
            target_ends = asked + 1
        else:
            given = lengths * random.uniform(*_GIVEN, len(runs)) + random.random(len(runs))
            asked = bounds[:-1] + np.clip(given.astype(np.int64), 1, lengths - 1)
            queries = np.arange(len(runs) + 1)
            target_ends = bounds[1:]
        negatives = self._pool[drawn]
        items, rows = number_items(negatives, window.items[events], self._slots)
        priors = dataset.item_offsets(negatives).T - np.log(self._chances[drawn], dtype=np.float32)
        wanted = Targets(
            target_ends,
            window.weights[events] * np.repeat(stakes.astype(np.float32), lengths),
            window.offsets[events],
            window.periods[events[asked]],
            np.ascontiguousarray(priors),
            dataset.repeats,
        )
        return SequenceBatch(items, Sequences(rows, bounds, queries, asked), wanted)


def neighbourhoods(dataset: SequenceDataset) -> Iterator[Ragged]:
    """Groups of items that were taken together: whole sets, or short stretches of sequences."""
    log = dataset.log
    for blocks in log.blocks.groups(log.allowance.window // 4):  # each group becomes a vector
        items, bounds = dataset.window(blocks).sequences
        cuts = np.arange(0, len(items), _RUN // 2) if dataset.ordered else bounds[:0]
        yield Ragged(items, np.unique(np.r_[bounds, cuts]))
