"""`pq`: each group of a vector's floats is replaced by the nearest entry of a codebook.

Chen, Li and Sun, Differentiable Product Quantization for End-to-End Embedding Compression, ICML
2020. Rare IDs choose among the first few entries only, as in Kang et al., Learning Multi-granular
Quantized Embeddings for Large-Vocab Categorical Features in Recommender Systems, WWW 2020.

The gradient passes straight through to the unrounded table, which is not saved.
"""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.method import Method, Site
from leanrec.nn.methods.table import TableEmbedding, packed_size
from leanrec.nn.quantized import as_array
from leanrec.nn.rows import INITIAL_SPREAD, Rows
from leanrec.ops.tables.codebooks import nearest, straight_through
from leanrec.storage.coded import MAX_CODE_BITS, CodedRows, column_groups
from leanrec.storage.keyindex import KeyIndex

Entries = Literal[2, 4, 8, 16, 32, 64, 128, 256]
_CODED_AT_ONCE = 65_536
_WIDEST_GROUP = 4


class ProductQuantizedEmbedding(Layer):
    """The IDs below `num_embeddings`, each as one of `entries` entries for each of `groups` groups.

    `choices` has for each ID how many of the first entries it may use, and by default all. A group
    has two floats by default. Training needs a whole table. `codes` and `codebook` then replace it.
    """

    kind = "ProductQuantizedEmbedding"
    choices: Tensor
    column_groups: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        groups: int | None = None,
        entries: int = 16,
        choices: Tensor | None = None,
    ) -> None:
        self.groups = -(-embedding_dim // 2) if groups is None else groups
        shape = {"num_embeddings": num_embeddings, "groups": self.groups, "entries": entries}
        super().__init__(embedding_dim, padding_idx, **shape)
        if not 0 < entries <= 2**MAX_CODE_BITS:
            raise ValueError(f"need 1 to {2**MAX_CODE_BITS} entries, not {entries}")
        if choices is None:
            choices = torch.full((num_embeddings,), entries)
        elif choices.shape != (num_embeddings,) or ((choices < 1) | (choices > entries)).any():
            raise ValueError(f"choices must have a number from 1 to {entries} for each ID")
        self.table = Rows(num_embeddings, embedding_dim, distinct=True)
        self.codebook = nn.Parameter(INITIAL_SPREAD * torch.randn(entries, embedding_dim))
        self.register_buffer("choices", choices.to(self.codebook.device, torch.int16))
        columns = torch.tensor(column_groups(embedding_dim, self.groups))
        self.register_buffer("column_groups", columns, persistent=False)

    def _nearest(self, vectors: Tensor, choices: Tensor) -> Tensor:
        return nearest(vectors, choices, self.codebook, self.column_groups, self.groups)

    def lookup(self, ids: Ids) -> Tensor:
        vectors = self.table(ids.rows)
        codes = self._nearest(vectors, self.choices.index_select(0, ids.rows))
        return straight_through(vectors, codes, self.codebook, self.column_groups)

    def codes(self) -> Tensor:
        """uint8 `[num_embeddings, groups]`: each ID's entry in each group."""
        tables = self.table.weight.detach().split(_CODED_AT_ONCE)
        return torch.cat(list(map(self._nearest, tables, self.choices.split(_CODED_AT_ONCE))))


class ProductQuantization(Method):
    """A budget sets the groups. When it is tight, only the most frequent IDs keep their codes."""

    name = "pq"
    shares_first_fit = False  # neither the groups nor the frequent IDs show in a shape
    entries: Entries = 16
    """The codebook's entries, all of which a frequent ID may use."""
    rare_entries: Entries = 4
    """How many of them the other IDs may use."""
    frequent: float = Field(0.2, gt=0, le=1)
    """The share of the IDs that are frequent. Bytes that are left over make more of them so."""
    groups: int | None = Field(None, ge=1)
    """Codes for each ID: as many as fit the budget, or without one a code for two floats."""

    @property
    def _code_bits(self) -> list[int]:
        """Of a rare ID, and of a frequent one."""
        counts = min(self.rare_entries, self.entries), self.entries
        return [count.bit_length() - 1 for count in counts]

    @property
    def _mean_bits(self) -> float:
        rare, frequent = self._code_bits
        return rare + self.frequent * (frequent - rare)

    def _groups(self, site: Site) -> tuple[int, int, int]:
        """The fewest, the usual and the most."""
        if self.groups:
            return (min(self.groups, site.width),) * 3
        return -(-site.width // _WIDEST_GROUP), -(-site.width // 2), site.width

    def sizes(self, site: Site) -> tuple[int, int, int]:
        """A size is the number of bits in all the codes."""
        _, usual, most = self._groups(site)
        ids = max(site.ids, 1)
        return 0, int(ids * usual * self._mean_bits) + 1, ids * most * self._code_bits[1]

    def _layout(self, site: Site, size: int) -> tuple[KeyIndex, int, np.ndarray]:
        """The index, the number of groups, and which rows are frequent."""
        fewest, _, most = self._groups(site)
        groups = int(np.clip(size / (max(site.ids, 1) * self._mean_bits), fewest, most))
        count = min(int(size / (groups * self._mean_bits)), site.ids)
        rare_bits, bits = self._code_bits
        spare = max(size // groups - count * rare_bits, 0)
        index = site.index(count)
        frequent = np.zeros(index.rows, bool)
        ranking = np.argsort(-site.counts_by_row(index), kind="stable")
        frequent[ranking[: spare // (bits - rare_bits) if bits > rare_bits else None]] = True
        frequent[index.starts[:-1]] = True
        return index, groups, frequent

    def create(self, site: Site, size: int) -> Embedder:
        index, groups, frequent = self._layout(site, size)
        choices = torch.from_numpy(2 ** np.array(self._code_bits)[frequent.astype(int)])
        layer = ProductQuantizedEmbedding(
            index.rows, site.width, groups=groups, entries=self.entries, choices=choices
        )
        return Embedder(index, layer, self.precision(site.budgeted))

    def claim(self, site: Site, size: int) -> int:
        index, groups, frequent = self._layout(site, size)
        bits = self.precision(site.budgeted)
        template = CodedRows.size_template(frequent, groups, self._code_bits, site.width, bits)
        return packed_size(index, site.width, CodedRows.kind, template)

    def freeze(self, embedder: Embedder) -> Embedder:
        layer = embedder.layer
        assert isinstance(layer, ProductQuantizedEmbedding)
        codes = layer.codes().cpu().numpy()
        frequent = layer.choices.cpu().numpy() == self.entries
        codebook = as_array(layer.codebook)
        packed = CodedRows.pack(codes, frequent, self._code_bits, codebook, embedder.bits)
        return Embedder(embedder.index, TableEmbedding.of(packed), 32)
