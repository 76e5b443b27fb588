"""`tt`: a tensor train, `e[a, b, c] = first[i][a, :] @ middle[j][:, b, :] @ last[k][c, :]`.

Yin et al., TT-Rec: Tensor Train Compression for Deep Learning Recommendation Models, MLSys 2021.
`i`, `j` and `k` are the digits of the row's number.

The lowest digit is the middle core's, which has nearly all the weights. So neighbouring rows, such
as those of a small and much used vocabulary, have slices of their own there.
"""

import math
from functools import partial

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.method import Method, Site
from leanrec.nn.rows import Rows
from leanrec.ops.distinct import distinct
from leanrec.ops.tables.cores import contract, contract_torch

MAX_RANK = 256
_RANK = 8
_OUTER_RATE = 0.3
_USUAL_WEIGHTS = 1_000_000  # a step touches most of the middle core, so this keeps it in cache


def _factors(width: int) -> tuple[int, int, int]:
    """Three nearly equal numbers whose product is `width` or a little more."""
    first = int(width ** (1 / 3) + 1e-9)
    middle = math.isqrt(-(-width // first))
    return first, middle, -(-width // (first * middle))


def _even_slices(rows: int) -> int:
    return math.ceil(rows ** (1 / 3) - 1e-9)


def _distinct_slices(core: nn.Module, digits: Tensor) -> tuple[Tensor, Tensor]:
    """The slices that `digits` pick, each once, and each digit's place among them."""
    picked, _, places = distinct(digits.int(), np.array([0, len(digits)]))
    return core(picked), places


class TensorTrainEmbedding(Layer):
    """The IDs below `num_embeddings`, each as the product of one slice from each of three cores.

    The middle core has `slices` of them, by default the cube root of `num_embeddings`. More make
    the layer larger, for the same arithmetic. The outer cores have enough to number the IDs.
    """

    kind = "TensorTrainEmbedding"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        rank: int = _RANK,
        slices: int | None = None,
    ) -> None:
        if not (0 < num_embeddings < 2**31 and 0 < rank <= MAX_RANK):
            raise ValueError(f"need 1 to 2^31 - 1 IDs, and a rank of 1 to {MAX_RANK}")
        slices = _even_slices(num_embeddings) if slices is None else slices
        shape = {"num_embeddings": num_embeddings, "rank": rank, "slices": slices}
        super().__init__(embedding_dim, padding_idx, **shape)
        if not 0 < slices <= num_embeddings:
            raise ValueError(f"need 1 to {num_embeddings} slices, not {slices}")
        sharing = -(-num_embeddings // slices)
        firsts = math.isqrt(sharing)
        a, b, c = _factors(embedding_dim)
        self._shapes = (a, rank), (rank, b * rank), (c, rank)
        # The outer cores keep a vector's length, so the middle one starts as a table does.
        outer = partial(Rows, spread=rank**-0.5, distinct=True, rate=_OUTER_RATE)
        self.first = outer(firsts, a * rank)
        self.last = outer(-(-sharing // firsts), c * rank)
        self.middle = Rows(slices, rank * b * rank, distinct=True)

    def _check(self, rows: Tensor) -> None:
        """The cores have more products than there are IDs, so they would not notice a stray one."""
        count = self.settings["num_embeddings"]
        if rows.is_cpu and ((rows < 0) | (rows >= count)).any():  # a GPU would mean a wait
            raise IndexError(f"IDs must be from 0 to {count - 1}")

    def _digits(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        higher = rows // self.middle.shape[0]
        highest = higher // self.first.shape[0]
        return higher - highest * self.first.shape[0], rows - higher * self.middle.shape[0], highest

    def _shaped(self, slices: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        first, middle, last = map(Tensor.unflatten, slices, (1, 1, 1), self._shapes)
        return first, middle, last

    def lookup(self, ids: Ids) -> Tensor:
        picks = zip((self.first, self.middle, self.last), self._digits(ids.rows), strict=True)
        if torch.compiler.is_compiling():  # shapes cannot depend on the IDs
            vectors = contract_torch(*self._shaped([core(digits) for core, digits in picks]))
        else:
            self._check(ids.rows)
            slices, places = zip(*(_distinct_slices(*pick) for pick in picks), strict=True)
            vectors = contract(*self._shaped(list(slices)), torch.stack(places))
        return vectors[:, : self.embedding_dim]


class TensorTrain(Method):
    """It needs a vocabulary. A tight budget keeps one ID for each weight of the middle core."""

    name = "tt"
    shares_first_fit = False  # cores of one shape can serve different IDs
    rank: int = Field(_RANK, ge=1, le=MAX_RANK)
    """The cores' rank. A budget that is too tight for it lowers it."""

    def _slice(self, site: Site, rank: int) -> int:
        """How many weights a middle slice has."""
        return rank * rank * _factors(site.width)[1]

    def sizes(self, site: Site) -> tuple[int, int, int]:
        """A size is the number of weights in the middle core."""
        even = _even_slices(site.ids + len(site.dictionary.sizes)) * self._slice(site, self.rank)
        usual = max(even, min(site.ids * site.width // 4, _USUAL_WEIGHTS))
        return 1, usual, max(usual, 2 * site.ids * site.width)

    def create(self, site: Site, size: int) -> Embedder:
        index = site.index(size if site.budgeted else site.ids)
        affordable = math.isqrt(size // (_even_slices(index.rows) * self._slice(site, 1)))
        rank = min(max(affordable, 1), self.rank)
        slices = min(max(size // self._slice(site, rank), 1), index.rows)
        layer = TensorTrainEmbedding(index.rows, site.width, rank=rank, slices=slices)
        return Embedder(index, layer, self.precision(site.budgeted))
