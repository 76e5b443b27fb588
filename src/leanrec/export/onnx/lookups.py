"""Key indexes and packed tables as tensor programs, for a graph.

Each holds only what the model file stores. What a look-up needs beside that, such as sorted keys
and bit offsets, is worked out from constants, so a runtime does it once, when it loads the graph.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leanrec.features.examples import Ragged
from leanrec.kernels.ids import bits as packing
from leanrec.kernels.ids.find import SMALL
from leanrec.kernels.ids.hashing import MISSING, PADDING
from leanrec.nn.quantized import Quantized
from leanrec.ops.tables.codes import mix_torch
from leanrec.ops.tables.tiers import values_torch
from leanrec.storage.coded import CodedRows
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.projected import ProjectedRows
from leanrec.storage.sparse import SparseRows
from leanrec.storage.tiered import TieredRows, step_sizes

_SEARCH_BITS = 3  # settled at each step: a runtime takes longer over a step than over a comparison


class Constants(nn.Module):
    """Arrays as attributes."""

    def __init__(self, **arrays: np.ndarray) -> None:
        super().__init__()
        for name, values in arrays.items():
            self.register_buffer(name, torch.from_numpy(np.array(values)))

    def __getattr__(self, name: str) -> Tensor:
        return super().__getattr__(name)  # type: ignore[return-value]


def pick(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`, as the one operation that runtimes are quickest at."""
    return (
        nn.functional.embedding(places, values)
        if values.dim() == 2
        else torch.onnx.ops.symbolic(
            "Gather", (values, places), dtype=values.dtype, shape=(*places.shape, *values.shape[1:])
        )
    )


def _powers(device: torch.device) -> Tensor:
    return torch.tensor([2**power for power in range(63)] + [PADDING], device=device)


def _lowest(widths: Tensor) -> Tensor:
    """A mask of each width's low bits."""
    return pick(torch.tensor([2**power - 1 for power in range(64)] + [-1]), widths)


def _read_byte(data: Tensor, positions: Tensor, span: int = 2) -> Tensor:
    """From each bit position to the end of `span` bytes, in the low bits of an int64."""
    byte = positions >> 3
    later = (256**at * pick(data, byte + at).long() for at in range(1, span))
    return sum(later, pick(data, byte).long()) >> (positions & 7)


def _read(data: Tensor, positions: Tensor, widths: Tensor, longest: int) -> Tensor:
    """The numbers of up to `longest` bits that start at each bit position."""
    count = max(-(-longest // 8), 1)
    parts = _read_byte(data, positions[..., None] + 8 * torch.arange(count)) & 255
    # Sums in ONNX Runtime go through float64, so the bytes are added one by one.
    scaled = (parts * _powers(data.device)[: 8 * count : 8]).unbind(-1)
    return sum(scaled[1:], scaled[0]) & _lowest(widths)


def _padded(data: np.ndarray) -> np.ndarray:
    return np.r_[data, np.zeros(10, np.uint8)]


def _groups(starts: Tensor, count: int) -> Tensor:
    """Which of the runs that end at `starts[1:]` each of `count` places is in."""
    places = torch.arange(count)
    return _below(starts[1:], torch.zeros_like(places), len(starts) - 1, places + 1, len(starts))


def _below(
    sorted_: Tensor, firsts: Tensor, counts: Tensor | int, wanted: Tensor, most: int
) -> Tensor:
    """The first place in each run of `sorted_` whose value is not below `wanted`.

    ONNX has no search, so this is one of fixed length. No run is longer than `most`.
    """
    places = firsts
    lasts = (firsts + counts)[..., None]
    for power in reversed(range(0, most.bit_length(), _SEARCH_BITS)):
        probes = places[..., None] + torch.arange(1, 2**_SEARCH_BITS) * 2**power
        inside = probes <= lasts
        less = pick(sorted_, torch.where(inside, probes - 1, 0)) < wanted[..., None]
        places = places + (inside & less).sum(-1) * 2**power
    return places


class Numbers(Constants):
    """Small unsigned numbers, packed at the width of the largest."""

    def __init__(self, values: np.ndarray) -> None:
        width = max(int(values.max(initial=0)).bit_length(), 1)
        super().__init__(data=_padded(packing.pack(values, np.full(len(values), width))))
        self._count = len(values)
        self._width = width

    def forward(self) -> Tensor:
        positions = torch.arange(self._count) * self._width
        return _read(self.data, positions, torch.tensor([self._width]), self._width)


class Finder(Constants):
    """`KeyIndex.find`, from the index's Elias-Fano form."""

    def __init__(self, index: KeyIndex) -> None:
        state = index.state()
        counts = np.array(state["n"])
        widths = np.array(state["w"])
        super().__init__(
            least=np.array(state["least"]),
            print_bits=np.array(state["print"]),
            unseen=index.starts[:-1],
            starts=np.r_[0, counts.cumsum()],
            widths=widths,
            bits_at=np.cumsum(counts * widths) - counts * widths,
            low=_padded(state["low"]),
            high=_padded(state["high"]),
        )
        self._count = int(counts.sum())
        self._most = int(counts.max())
        self._widest = int(widths.max())
        self._hashed = any(state["print"])

    def _sorted(self) -> Tensor:
        """Every set's values, end to end, with the top bit flipped so that they sort as int64."""
        unary = (self.high.long()[:, None] >> torch.arange(8)).flatten() & 1
        # Each 1 writes its place. A runtime would not fold `NonZero`, whose shape it cannot know.
        ranks = unary.cumsum(0) * unary
        ones = unary.new_zeros(self._count + 1).scatter(0, ranks, torch.arange(len(unary)))[1:]
        places = torch.arange(self._count)
        sets = _groups(self.starts, self._count)
        zeros = torch.cat([ones.new_zeros(1), ones - places])  # before each one
        firsts = pick(self.starts, sets)
        widths = pick(self.widths, sets)
        highs = zeros[1:] - pick(zeros, firsts)
        positions = pick(self.bits_at, sets) + (places - firsts) * widths
        lows = _read(self.low, positions, widths, self._widest)
        values = highs * pick(_powers(highs.device), widths) + lows
        return torch.cat([values ^ PADDING, values.new_zeros(1)])

    def forward(self, keys: Tensor, vocabs: Tensor) -> tuple[Tensor, Tensor]:
        """Each key's row in its vocabulary `vocabs`, and whether it is its own."""
        unseen = pick(self.unseen, vocabs)
        least = pick(self.least, vocabs)
        missing = keys == MISSING
        if not self._count:
            return unseen + torch.zeros_like(keys), missing & ~missing
        values = torch.where(missing, 0, keys - least + 1)
        possible = missing | (keys >= least)
        sets = 2 * vocabs + torch.zeros_like(keys)
        if self._hashed:
            bits = pick(self.print_bits, vocabs)
            cut = (bits > 0) & ~missing & ((keys >= SMALL) | (keys <= -SMALL))
            prints = (mix_torch(keys) >> ((64 - bits) & 63)) & _lowest(bits)
            values = torch.where(cut, prints, values)
            possible = possible | cut
            sets = sets + cut
        firsts = pick(self.starts, sets)
        ends = pick(self.starts, sets + 1)
        values = values ^ PADDING
        places = _below(every := self._sorted(), firsts, ends - firsts, values, self._most)
        known = possible & (places < ends) & (pick(every, places) == values)
        return torch.where(known, places + vocabs + 1, unseen), known


class _Tiered(Constants):
    def __init__(self, table: TieredRows) -> None:
        state = table.state()
        self.shape = table.shape
        rows, kinds, lines = np.array(state["groups"])
        width = table.shape[1]
        firsts = np.cumsum(lines) - lines
        # After the stored lines come the identity and a line of zeros.
        axes = np.arange(width)
        stored = len(table.frames)
        basis = np.where(axes + 1 < lines[:, None], firsts[:, None] + axes + 1, stored + axes)
        super().__init__(
            starts=np.r_[0, rows.cumsum()],
            first_tiers=np.cumsum(kinds) - kinds,
            bits=state["bits"],
            steps=table.step_codes,
            step_sizes=step_sizes(np.arange(256)),
            frames=np.r_[table.frames, np.eye(width + 1, width, dtype=np.float16)],
            basis=basis.astype(np.int32),
            centres=np.where(lines > 0, firsts, stored + width),
            codes=table.arrays["words"].view(np.uint8),
        )
        self.tiers = Numbers(state["tiers"])
        self._trellis = bool(table.arrays["trellis"][0])

    def forward(self, rows: Tensor) -> Tensor:
        groups = _groups(self.starts, self.shape[0])
        bits = self.bits.long()
        frames = self.frames.float()
        tiers = pick(self.first_tiers, groups) + self.tiers()
        ends = bits.cumsum(1)
        sizes = pick(ends[:, -1], tiers)
        tier = pick(tiers, rows)
        group = pick(groups, rows)
        positions = pick(sizes.cumsum(0) - sizes, rows)[:, None] + pick(ends - bits, tier)
        windows = _read_byte(self.codes, positions, span=4)
        steps = pick(self.step_sizes, self.steps.long())
        values = values_torch(windows, pick(_lowest(bits) + 1, tier), self._trellis)
        axes = values * pick(steps, tier)
        bases = pick(frames, self.basis.long())
        turned = axes @ bases[0] if len(bases) == 1 else (axes[:, None] @ pick(bases, group))[:, 0]
        return pick(pick(frames, self.centres), group) + turned


class _Sparse(Constants):
    def __init__(self, table: SparseRows) -> None:
        state = table.state()
        self.shape = table.shape
        scale = state.get("scale", np.ones(1, np.float32))
        super().__init__(mask=state["mask"], values=np.insert(state["values"], 0, 0), scale=scale)

    def forward(self, rows: Tensor) -> Tensor:
        kept = ((self.mask.int()[..., None] >> torch.arange(8, dtype=torch.int32)) & 1).flatten(1)
        counts = kept.sum(1)
        own = (pick(self.mask, rows).long()[..., None] >> torch.arange(8)) & 1
        own = own.flatten(1)[:, : self.shape[1]]
        places = own.cumsum(1) + pick(counts.cumsum(0) - counts, rows)[:, None]
        return pick(self.values, places * own).float() * self.scale


class _Coded(Constants):
    def __init__(self, table: CodedRows) -> None:
        state = table.state()
        self.shape = table.shape
        super().__init__(
            bits=np.array(state["bits"]),
            codes=_padded(state["codes"]),
            codebook=table.arrays["codebook"].ravel(),
            groups=table.arrays["groups"],
        )
        self.frequent = Numbers(table.frequent)
        self._count = state["groups"]

    def forward(self, rows: Tensor) -> Tensor:
        bits = pick(self.bits, self.frequent())
        own = pick(bits, rows)[:, None]
        starts = pick((bits.cumsum(0) - bits) * self._count, rows)[:, None]
        codes = _read_byte(self.codes, starts + own * self.groups) & _lowest(own)
        return pick(self.codebook, codes * self.shape[1] + torch.arange(self.shape[1]))


class _Projected(Constants):
    def __init__(self, table: ProjectedRows) -> None:
        state = table.state()
        self.shape = table.shape
        sizes = np.array(state["sizes"])
        super().__init__(
            sizes=sizes,
            values=np.insert(state["values"], 0, 0),
            projections=table.arrays["projections"],
            owners=np.repeat(np.arange(len(sizes)), sizes),
            places=np.concatenate([np.arange(size) + 1 for size in sizes]),
        )
        self.choices = Numbers(state["choices"])

    def forward(self, rows: Tensor) -> Tensor:
        choices = self.choices()
        sizes = pick(self.sizes, choices)
        own = pick(choices, rows)[:, None] == self.owners
        places = pick(sizes.cumsum(0) - sizes, rows)[:, None] + self.places
        return pick(self.values, places * own).float() @ self.projections


_FORMS: dict[str, Callable[[Any], nn.Module]] = {
    TieredRows.kind: _Tiered,
    SparseRows.kind: _Sparse,
    CodedRows.kind: _Coded,
    ProjectedRows.kind: _Projected,
}


def lowered(table: Quantized) -> nn.Module:
    """The same look-up, in a form that exports at the size of the table's stored form."""
    form = _FORMS.get(table.packed.kind)
    return form(table.packed) if form else table


class SideFeatures(nn.Module):
    """`Side` for a graph: each item's key to the mean vector of its features."""

    def __init__(self, keys: np.ndarray, features: Ragged, table: nn.Module) -> None:
        super().__init__()
        index = KeyIndex.build([keys], [False])
        items, offsets = features.take(np.argsort(index.find_in(0, keys)))
        offsets = np.r_[0, offsets]  # the unseen row has none
        self.finder = Finder(index)
        self.table = table
        self.items = Numbers(np.r_[items, 0])
        self.lengths = Numbers(np.diff(offsets))
        self._longest = max(int(np.diff(offsets).max()), 1)

    def forward(self, keys: Tensor) -> Tensor:
        rows = self.finder(keys, torch.zeros_like(keys))[0]
        lengths = self.lengths()
        places = torch.arange(self._longest)
        own = pick(lengths, rows)[:, None]
        firsts = pick(lengths.cumsum(0) - lengths, rows)[:, None]
        given = places < own
        vectors = self.table(pick(self.items(), (firsts + places) * given).flatten())
        sums = (vectors.unflatten(0, (-1, self._longest)) * given[..., None]).sum(1)
        return sums / own.float().clamp(min=1)
