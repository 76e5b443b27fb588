"""`dhe`: deep hash embedding, `e = decoder([h_1(key), ..., h_k(key), side features])`.

Kang et al., Learning to Embed Categorical Features without Embedding Tables for Recommendation,
KDD 2021. The code is k universal hashes of the key, uniform or Gaussian. The decoder is `depth`
equal layers of Linear, BatchNorm and Mish, and a last Linear. There is no vocabulary.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from leanrec.nn.curvature import measure
from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids
from leanrec.nn.method import Method, Site, Stage, TrainerHooks
from leanrec.nn.methods.distillation import distil
from leanrec.nn.methods.hybrid import HeadAndTail
from leanrec.nn.methods.table import TableEmbedding
from leanrec.ops.norm import EPSILON, mish, norm_mish
from leanrec.ops.tables.codes import family, uniform
from leanrec.ops.tensors import compute_dtype, padded

Code = Literal["uniform", "gaussian"]
MAX_HASHES = 16_384
MAX_DEPTH = 16
_MOMENTUM = 0.1
_WARM_SAVING = 4


class _NormMish(nn.BatchNorm1d):
    """BatchNorm and Mish over distinct IDs, with the statistics of the batch that repeats them."""

    running_mean: Tensor
    running_var: Tensor

    def forward(self, input: Tensor, shares: Tensor | None = None) -> Tensor:
        if shares is None:
            return mish(super().forward(input))
        out, (mean, variance) = norm_mish(input, shares, self.weight, self.bias)
        with torch.no_grad():
            # One ID alone has no variance, and would spoil the running one. An `if` would wait
            # for the GPU.
            momentum = _MOMENTUM * (shares.square().sum() < 0.999) * shares.sum()
            self.running_mean.add_((mean - self.running_mean) * momentum)
            self.running_var.add_((variance - self.running_var) * momentum)
        return out


class DeepHashEmbedding(HeadAndTail):
    """A vector for any int64 ID, from a network whose size does not depend on how many there are.

    With `side_dim`, call it as `layer(ids, side)`. The IDs below `num_embeddings` read a table
    and not the network. `normalised=False` builds the form that `folded` returns.
    """

    kind = "DeepHashEmbedding"
    costly = True
    family: Tensor

    def __init__(
        self,
        embedding_dim: int,
        hashes: int = 1024,
        width: int = 256,
        depth: int = 5,
        *,
        code: Code = "uniform",
        side_dim: int = 0,
        num_embeddings: int = 0,
        padding_idx: int | None = None,
        seed: int = 0,
        normalised: bool = True,
    ) -> None:
        shape = {"hashes": hashes, "width": width, "depth": depth, "side_dim": side_dim}
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            **shape,
            code=code,
            seed=seed,
            normalised=normalised,
        )
        if not (0 < hashes <= MAX_HASHES and 0 < depth <= MAX_DEPTH and width > 0):
            raise ValueError(f"need 1 to {MAX_HASHES} hashes, 1 to {MAX_DEPTH} layers and a width")
        if code not in ("uniform", "gaussian"):
            raise ValueError(f"code must be 'uniform' or 'gaussian', not {code!r}")
        self.hashes = hashes
        self.code = code
        self.side_dim = side_dim
        self.register_buffer("family", family(hashes + hashes % 2, seed))
        sizes = pairwise([hashes + side_dim, *[width] * depth])
        self.layers = nn.ModuleList(nn.Linear(*size, bias=not normalised) for size in sizes)
        self.norms = nn.ModuleList(_NormMish(width) for _ in range(depth if normalised else 0))
        self.last = nn.Linear(width, embedding_dim)
        self.last.weight.detach().mul_(0.2)  # vectors start about as small as a table's
        self.last.bias.detach().zero_()

    def hidden_matrices(self) -> list[nn.Parameter]:
        """The last layer's too: Adam shrinks all but a few of its directions, and learns those.

        A folded layer has none: without BatchNorm, steps of a fixed length would be too long.
        """
        linears = [*self.layers, self.last] if self.norms else []
        return [linear.get_parameter("weight") for linear in linears]

    def encode(self, keys: Tensor) -> Tensor:
        """`[n, hashes]`: the fixed codes of `n` keys. float32, unless the layers take bfloat16."""
        narrow = self.code == "uniform" and compute_dtype(self.last.weight) == torch.bfloat16
        codes = uniform(keys, self.family, torch.bfloat16 if narrow else torch.float32)
        if self.code == "gaussian":  # Box-Muller; no code is -1, so the logarithm is finite
            first, second = codes.chunk(2, 1)
            radius = (-2 * ((first + 1) / 2).log()).sqrt()
            angle = math.pi * second
            codes = torch.cat([radius * angle.cos(), radius * angle.sin()], 1)
        return codes[:, : self.hashes]

    def tail(self, ids: Ids) -> Tensor:
        keys = ids.keys
        side = ids.side if self.side_dim else None
        shares = None
        if self.training:
            counts = torch.ones_like(keys) if ids.counts is None else ids.counts
            keys = padded(keys)
            side = None if side is None else padded(side)
            shares = counts.float() / counts.sum().clamp(min=1)
            shares = nn.functional.pad(shares, (0, len(keys) - len(counts)))
        values = self.encode(keys).to(compute_dtype(self.last.weight))
        if side is not None:
            values = torch.cat([values, side.to(values.dtype)], 1)
        for depth, layer in enumerate(self.layers):
            values = layer(values)
            values = self.norms[depth](values, shares) if self.norms else mish(values)
        return self.last(values)[: len(ids.keys)] if self.training else self.last(values)

    @torch.no_grad()
    def folded(self) -> Self:
        """The same layer for inference, with each BatchNorm folded into its Linear."""
        settings: dict[str, Any] = {**self.settings, "normalised": False}
        with torch.device("meta"):
            layer = type(self)(**settings, padding_idx=self.padding_idx)
        state = {k: v.clone() for k, v in self.state_dict().items() if not k.startswith("norms.")}
        for depth, norm in enumerate(self.norms):
            assert isinstance(norm, _NormMish)
            scale = norm.weight * (norm.running_var + EPSILON).rsqrt()
            state[f"layers.{depth}.weight"] *= scale[:, None]
            state[f"layers.{depth}.bias"] = norm.bias - norm.running_mean * scale
        layer.load_state_dict(state, assign=True)
        return layer.eval()


class DeepHash(Method):
    """One network serves every column, each with its own salt. A list is the mean of its items."""

    name = "dhe"
    updatable = True
    models = ("deepfm",)
    hashes: int | None = Field(None, ge=1, le=MAX_HASHES)
    """The length of the code: four times the width, up to 1,024."""
    width: int | None = Field(None, ge=1, le=8192)
    """The decoder's width: as much as fits the budget, or without one up to 128."""
    depth: int = Field(5, ge=1, le=MAX_DEPTH)
    """The decoder's hidden layers."""
    code: Code = "uniform"
    frequent: int = Field(0, ge=0)
    """This many of the most frequent IDs read a table, and the network serves the tail."""
    imitate: int = Field(500, ge=0)
    """Steps in which the network learns the vectors of a table that is trained first, and is not
    saved. With 0 it learns from the labels alone, as in the paper, which takes far longer."""

    def sizes(self, site: Site) -> tuple[int, int, int]:
        most = min(max(math.isqrt(site.ids * site.width // 2), 48), 512)  # four tables' weights
        return (self.width,) * 3 if self.width else (2, min(most, 128), most)

    def suits(self, site: Site) -> bool:
        return site.budget is None or self.claim(site, self.width or site.width) <= site.budget

    def create(self, site: Site, size: int, normalised: bool = True) -> Embedder:
        index = site.index(self.frequent)
        layer = DeepHashEmbedding(
            site.width,
            self.hashes or min(4 * size, 1024),
            size,
            self.depth,
            code=self.code,
            side_dim=site.side_dim,
            num_embeddings=index.rows if self.frequent else 0,
            normalised=normalised,
        )
        return Embedder(index, layer, self.precision(site.budgeted))

    def claim(self, site: Site, size: int) -> int:
        with torch.device("meta"):
            return self.create(site, size, normalised=False).size()

    def stages(self, embedder: Embedder, site: Site, hooks: TrainerHooks) -> Iterator[Stage]:
        if not self.imitate:
            yield Stage("Training")
            return
        layer = embedder.layer
        index = embedder.index
        assert isinstance(layer, DeepHashEmbedding)
        embedder.index = site.full_index()
        embedder.layer = TableEmbedding(embedder.index.rows, site.width)
        yield Stage("Training a table")
        tables, side = measure(embedder, site, hooks)
        hooks.use_soft_labels()
        layer.to(embedder.layer.get_parameter("table.weight").device)
        if layer.head is not None:  # frequent IDs start as the table has them
            sources = np.zeros(index.rows, np.int64)
            sources[site.dictionary.rows(index)] = site.dictionary.rows(embedder.index)
            vectors = embedder.layer.get_parameter("table.weight").detach()
            layer.head.weight.detach().copy_(vectors[sources])
        embedder.layer = layer
        embedder.index = index
        # An update's table is close to the last one, so the last network has little to learn.
        own = {k: weight for k, weight in layer.named_parameters() if not k.startswith("head.")}
        earlier = hooks.recall()
        if warm := all(k in earlier and earlier[k].shape == own[k].shape for k in own):
            layer.load_state_dict({name: earlier[name] for name in own}, strict=False)
        steps = -(-self.imitate // _WARM_SAVING) if warm else self.imitate
        distil(embedder.train(), layer.hidden_matrices(), tables, side, steps, hooks)
        hooks.remember(dict(own))
        embedder.layer = layer.folded()
        yield Stage("Fine-tuning", "finetune", steps=150)

    def freeze(self, embedder: Embedder) -> Embedder:
        assert isinstance(embedder.layer, DeepHashEmbedding)
        return Embedder(embedder.index, embedder.layer.folded(), embedder.bits)
