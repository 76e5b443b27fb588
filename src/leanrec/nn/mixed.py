"""Several embedders side by side, for a model with a method per column."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.nn.embedder import Embedder


class Mixed(nn.Module):
    """Does what an `Embedder` does. Vocabulary `v` is served by `embedders[choices[v]]`."""

    keyed = True

    def __init__(self, embedders: list[Embedder], choices: list[int]) -> None:
        super().__init__()
        self.embedders = embedders
        self.choices = np.array(choices, np.int64)
        self._registered = nn.ModuleList(embedders)
        shapes = [(choices.count(at), embedders[0].shape[1]) for at in range(max(choices) + 1)]
        if min(choices) < 0 or shapes != [embedder.shape for embedder in embedders]:
            raise ValueError("embedders that do not match their columns")
        self.shape = len(choices), shapes[0][1]

    @property
    def costly(self) -> bool:
        return any(embedder.costly for embedder in self.embedders)

    def _split(self, starts: np.ndarray) -> Iterator[tuple[Embedder, np.ndarray, np.ndarray]]:
        """Each embedder, the places of its keys, and where its vocabularies start among them."""
        sizes = np.diff(starts)
        served_by = np.repeat(self.choices, sizes)
        for at, embedder in enumerate(self.embedders):
            bounds = np.r_[0, sizes[self.choices == at].cumsum()]
            yield embedder, np.flatnonzero(served_by == at), bounds

    def has_row(self, keys: np.ndarray, starts: np.ndarray) -> np.ndarray:
        found = np.empty(len(keys), bool)
        for embedder, places, bounds in self._split(starts):
            found[places] = embedder.has_row(keys[places], bounds)
        return found

    def penalty(self) -> Tensor | None:
        terms = [term for embedder in self.embedders if (term := embedder.penalty()) is not None]
        return torch.stack(terms).sum() if terms else None

    def forward(
        self, keys: Tensor, starts: np.ndarray, counts: Tensor | None, side: Tensor | None
    ) -> Tensor:
        vectors = torch.empty(len(keys), self.shape[1], device=keys.device)
        for embedder, places, bounds in self._split(starts):
            at = torch.from_numpy(places).to(keys.device)
            extras = (None if extra is None else extra[at] for extra in (counts, side))
            vectors = vectors.index_copy(0, at, embedder(keys[at], bounds, *extras))
        return vectors

    @classmethod
    def of(cls, embedders: list[Embedder], choices: list[int]) -> Self | Embedder:
        """The one embedder, if there is only one."""
        return cls(embedders, choices) if len(embedders) > 1 else embedders[0]


def parts(embedder: Embedder | Mixed) -> list[Embedder]:
    """The embedders that do the work."""
    return embedder.embedders if isinstance(embedder, Mixed) else [embedder]
