"""Items' side features, which let an item that was never trained on start well."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.features.catalogue import ITEM, Catalogue
from leanrec.features.examples import Ragged
from leanrec.nn.quantized import Quantized, as_array
from leanrec.nn.rows import Rows
from leanrec.ops import bags
from leanrec.storage.packed import Bits, UniformRows
from leanrec.storage.section import Tree

_FORGOTTEN = 0.2


class Side(nn.Module):
    """Gives each item of the catalogue the mean vector of its features, and other IDs zeros.

    In training, some items of each batch are given a new key, so that the network learns to score
    an item from its features alone.
    """

    def __init__(self, catalogue: Catalogue, width: int, random: np.random.Generator) -> None:
        super().__init__()
        self._catalogue = catalogue
        self._random = random
        self.table: Rows | Quantized = Rows(catalogue.feature_count, width)

    def means(self, features: Ragged, device: torch.device) -> Tensor:
        """The mean vector of each list of features."""
        parts = *np.unique(features.items, return_inverse=True), features.offsets
        used, places, bounds = (torch.from_numpy(part).to(device) for part in parts)
        return bags.pool(self.table(used.long()), places, bounds)

    def disguised(self, keys: Tensor, first: int, last: int) -> Tensor:
        """The keys, of which in training some of `keys[first:last]` are new ones."""
        if not self.training:
            return keys
        chosen = first + np.flatnonzero(self._random.random(last - first) < _FORGOTTEN)
        keys = keys.clone()
        keys[chosen] = torch.from_numpy(self._random.integers(2**62, size=len(chosen))).to(
            keys.device
        )
        return keys

    def forward(self, keys: Tensor, starts: np.ndarray) -> tuple[Tensor, Tensor]:
        """`[len(keys), width]`, and the keys to embed."""
        first, last = starts[ITEM : ITEM + 2].tolist()
        means = self.means(self._catalogue.features_of(keys[first:last].cpu().numpy()), keys.device)
        padded = nn.functional.pad(means, (0, 0, first, len(keys) - last))
        return padded, self.disguised(keys, first, last)

    def state(self, bits: Bits) -> Tree:
        """The stored form."""
        return UniformRows.pack(as_array(self.table.weight), bits).state()

    @classmethod
    def of_stored(cls, table: UniformRows, catalogue: Catalogue) -> Self:
        with torch.device("meta"):
            side = cls(catalogue, table.shape[1], np.random.default_rng(0))
        side.table = Quantized(table)
        return side
