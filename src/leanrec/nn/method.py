"""The contract of an embedding method: how a layer is sized to a budget, trained and frozen."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from leanrec.dataset.bases import KeyBasis
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.distributed.group import ProcessGroup
from leanrec.errors import OptionError, choices
from leanrec.features.examples import Ragged
from leanrec.host.registry import register
from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.packed import Bits


@dataclass(frozen=True)
class Site:
    """What a method is asked to embed."""

    dictionary: Vocabulary
    width: int
    """Floats per ID: the embedding, then the linear weight if the backbone has one."""
    min_count: int
    budget: int | None
    """The most bytes that the embedder's section may take."""
    histories: Sequence[Ragged] = ()
    """The training rows' histories, as codes."""
    side_dim: int = 0
    """How many side features come with each ID."""
    earlier: int = 0
    """In an update, how many rows the table had. Its weights will replace the initial ones."""
    steps: float = math.inf
    """How many steps a fit will take, if `--epochs` fixes that."""
    unit: int = 0
    """How many of a row's first floats are read as a vector of unit length, as a retriever does."""
    bases: Mapping[int, KeyBasis] = field(default_factory=dict)
    """For some vocabularies: what their keys have in common, if the method `takes_bases`."""

    @property
    def budgeted(self) -> bool:
        return self.budget is not None

    @property
    def ids(self) -> int:
        """How many IDs occur often enough for a row of their own."""
        return int(np.sum(self.dictionary.frequent(self.min_count)))

    def whole(self, count: int) -> "Site":
        """A site that has all of the `count` most frequent of those, which a shard's has not."""
        return self

    def index(self, count: int) -> KeyIndex:
        """An index of the `count` most frequent of those, to be saved."""
        mask = np.zeros(len(self.dictionary.keys), bool)
        if count >= self.ids:
            mask = self.dictionary.frequent(self.min_count)
        elif count:
            mask[self.dictionary.ranking[:count]] = True
        return self.dictionary.index(mask, fingerprints=self.budgeted)

    def full_index(self) -> KeyIndex:
        """An exact index of them all, for a table that will be cut down after training."""
        return self.dictionary.index(self.dictionary.frequent(self.min_count), fingerprints=False)

    def counts_by_row(self, index: KeyIndex) -> np.ndarray:
        """How often training reads each row of the index."""
        return np.bincount(self.dictionary.rows(index), self.dictionary.counts, index.rows)

    def keys_by_row(self, index: KeyIndex) -> np.ndarray:
        """The key of each row of an exact index. An unseen row's is of no meaning."""
        keys = np.zeros(index.rows, np.int64)
        keys[self.dictionary.rows(index)] = self.dictionary.keys
        return keys


@dataclass(frozen=True)
class Stage:
    """One stretch of training."""

    name: str
    kind: Literal["fit", "linear", "search", "finetune"] = "fit"
    """`fit` is a whole run. `linear` is one of logistic regression on each row's last float.
    `search` has a fixed length and keeps its last weights. `finetune` is short and gentle, and is
    undone unless validation gains."""
    steer: Callable[[float], None] | None = None
    """Called now and then during a `search`, with the share of it that is done."""
    steps: int = 600
    """The most steps of a `finetune`."""
    enough: float = 0
    """The validation loss below which there is no need for a `finetune`."""
    notes: dict[str, float] = field(default_factory=dict)
    """What `steer` remembers between calls. A checkpoint keeps it."""
    least_gain: float = 0.0015
    """The share of the loss that a `fit` must have gained of late to go on."""


class TrainerHooks(Protocol):
    """The trainer, as a method sees it between two stages."""

    world: ProcessGroup
    loss: float
    """The last validation loss."""

    @property
    def measured_share(self) -> float:
        """The share of the training examples that `grads` passes over, on all the ranks."""

    def own_counts(self) -> np.ndarray | None:
        """In an update, how often each of the site's codes occurs in the new rows alone."""

    @property
    def total_loss(self) -> float:
        """The last validation loss, times the number of training examples."""

    def counted(self, title: str, steps: int) -> Iterator[int]:
        """`range(steps)`, shown as progress."""

    def validate(self) -> float:
        """The validation loss of the network as it now is."""

    def restart(self) -> None:
        """Put the backbone back to its initial weights."""

    def remember(self, weights: dict[str, Tensor]) -> None:
        """Keep weights for the next update, beside those of the first fit."""

    def recall(self) -> dict[str, Tensor]:
        """In an update, the weights that were remembered."""

    def use_soft_labels(self) -> None:
        """From now on, train towards the network's present predictions and not the labels."""

    def grads(self, embedder: Embedder) -> Iterator[tuple[Ids, Tensor]]:
        """One pass over this rank's examples, or a sample, as `(ids, grads)` for each batch.

        The outer products of a row's gradients add up to an estimate of the loss's curvature there.
        """

    def held_out_grads(self, embedder: Embedder) -> Iterator[tuple[Ids, Tensor]]:
        """Endless random batches of validation examples, as their IDs and the loss's gradients.

        A `steer` may draw from it. Each rank gets other batches.
        """


class Method(BaseModel):
    """A method's options, as in `--embedding name:option=value`. Defining a subclass adds it.

    Most methods have one number that sets their size, such as a count of rows. They define
    `sizes` and `create`, and the base class finds the largest that fits.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True
    )

    registry: ClassVar[dict[str, type["Method"]]] = {}
    name: ClassVar[str]
    dim: ClassVar[int | None] = None
    """The embedding size, if the method fixes it."""
    models: ClassVar[tuple[str, ...]] = ("deepfm", "lr")
    """The backbones that `--model auto` tries with it."""
    history: ClassVar[bool] = False
    """Whether it needs histories, which are then built from a log of events."""
    last: ClassVar[bool] = False
    """Whether its stages must follow those of other columns' methods."""
    continuous: ClassVar[bool] = False
    """Whether numeric columns also reach the dense layers as numbers."""
    updatable: ClassVar[bool] = False
    """Whether an update can go on from its first fit, which trains one table called `table`."""
    takes_bases: ClassVar[bool] = False
    """Whether it trains through its site's `bases`, and so can fold side columns."""
    shares_first_fit: ClassVar[bool] = True
    """Whether two budgets that give its weights the same shapes give it the same first fit."""

    bits: Bits | None = None
    """Bits per weight: 32 without a budget, and 8 with one."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "name" in cls.__dict__:
            register(Method.registry, cls.name, cls, "embedding method")

    def objection(self, model: str, site: Site) -> str | None:
        """Why the method makes no sense with this backbone or this data, if it does not."""
        return None

    def precision(self, budgeted: bool) -> Bits:
        """Bits per weight, for the embedder and for the backbone."""
        return self.bits or (8 if budgeted else 32)

    def suits(self, site: Site) -> bool:
        """Whether the budget is large enough for this width, or a narrower one would do better."""
        if site.budget is None:
            return True
        _, usual, _ = self.sizes(site)
        return self.claim(site, usual) <= 2 * site.budget

    def sizes(self, site: Site) -> tuple[int, int, int]:
        """The least size, the size to take without a budget, and the most that is of use."""
        raise NotImplementedError

    def create(self, site: Site, size: int) -> Embedder:
        """An untrained embedder of this size."""
        raise NotImplementedError

    def claim(self, site: Site, size: int) -> int:
        """The most bytes that an embedder of this size will take."""
        with torch.device("meta"):
            return self.create(site, size).size()

    def smallest(self, site: Site) -> int:
        """The least budget that can be met."""
        least, _, _ = self.sizes(site)
        return self.claim(site, least)

    def build(self, site: Site) -> Embedder:
        """An untrained embedder that will fit the site's budget, which is at least `smallest`."""
        least, usual, most = self.sizes(site)
        if (budget := site.budget) is None:
            return self.create(site, usual)
        size = largest(lambda size: self.claim(site, size) <= budget, least, most)
        return self.create(site, size)

    def stages(self, embedder: Embedder, site: Site, hooks: TrainerHooks) -> Iterator[Stage]:
        """The stages of training. The method may change the embedder between two of them."""
        yield Stage("Training")

    def freeze(self, embedder: Embedder) -> Embedder:
        """The trained embedder in the form that is saved."""
        return embedder

    def __str__(self) -> str:
        given = self.model_dump(exclude_defaults=True).items()
        options = ",".join(f"{name}={value}" for name, value in given)
        return f"{self.name}:{options}" if options else self.name


def largest(fits: Callable[[int], bool], least: int, most: int) -> int:
    """The largest size that fits, to within a thousandth. `least` is known to."""
    if fits(most):
        return most
    while most - least > max(1, least // 1000):
        middle = min((least + most) // 2, 8 * least + 64)  # large trials are slow ones
        least, most = (middle, most) if fits(middle) else (least, middle)
    return least


def parse_method(text: str) -> Method:
    """The method that `name` or `name:option=value,...` describes."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    if name not in Method.registry:
        raise OptionError(
            f"There is no embedding {name!r}. {choices(name, ['auto', *Method.registry])}"
        )
    method = Method.registry[name]
    options = {}
    for item in filter(str.strip, rest.split(",")):
        option, _, value = (part.strip() for part in item.partition("="))
        if option not in method.model_fields:
            hint = choices(option, method.model_fields)
            raise OptionError(f"The embedding {name!r} has no option {option!r}. {hint}")
        options[option] = int(value) if value.isdecimal() else value
    try:
        return method.model_validate(options)
    except ValidationError as error:
        fault = error.errors()[0]
        raise OptionError(f"Embedding option {name}:{fault['loc'][0]}: {fault['msg']}.") from None
