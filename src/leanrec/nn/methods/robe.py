"""`robe`: block `b` of a vector is `sign_b(key) * A[h_b(key) : h_b(key) + block]`, of one array.

Desai, Chou and Shrivastava, Random Offset Block Embedding for Compressed Embedding Tables in Deep
Learning Recommendation Systems, MLSys 2022. There is no vocabulary.

The array is circular, and a block may start at any of its floats. It is held as rows of one block's
length, so that a step updates only the two rows under each block.
"""

import torch
from pydantic import Field
from torch import Tensor

from leanrec.nn.embedder import Embedder
from leanrec.nn.layer import Ids, Layer
from leanrec.nn.method import Method, Site
from leanrec.nn.rows import Rows
from leanrec.ops.tables.codes import buckets, family
from leanrec.ops.tables.windows import windows

MAX_BLOCKS = 16_384
_MOST_ROWS = 2**31 - 1


def _usual_block(width: int) -> int:
    return -(-width // 2)


class RandomOffsetEmbedding(Layer):
    """Any int64 ID as blocks of `block` floats, read at hashed offsets of one array.

    The array has `size` floats, rounded down to whole blocks. A block is half a vector by default.
    """

    kind = "RandomOffsetEmbedding"
    keyed = True
    row_family: Tensor
    turn_family: Tensor

    def __init__(
        self,
        size: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        block: int | None = None,
        seed: int = 0,
    ) -> None:
        block = _usual_block(embedding_dim) if block is None else block
        super().__init__(embedding_dim, padding_idx, size=size, block=block, seed=seed)
        if not (0 < block <= embedding_dim and 0 < size // block <= _MOST_ROWS):
            raise ValueError(f"need a block of 1 to {embedding_dim}, and 1 to 2^31 - 1 blocks")
        if (blocks := -(-embedding_dim // block)) > MAX_BLOCKS:
            raise ValueError(f"need at most {MAX_BLOCKS} blocks in a vector, not {blocks}")
        self.table = Rows(size // block, block)
        row_family, turn_family = family(2 * blocks, seed).chunk(2, 1)
        self.register_buffer("row_family", row_family.contiguous())
        self.register_buffer("turn_family", turn_family.contiguous())

    def lookup(self, ids: Ids) -> Tensor:
        count, block = self.table.shape
        rows = buckets(ids.keys, self.row_family, count)
        following = (rows + 1).masked_fill(rows == count - 1, 0)
        pairs = self.table(torch.stack([rows, following], 2).flatten())
        turns = buckets(ids.keys, self.turn_family, 2 * block)
        return windows(pairs.reshape(*rows.shape, 2 * block), turns, self.embedding_dim)


class RandomOffset(Method):
    """All columns share one array, each with its own salt."""

    name = "robe"
    updatable = True
    block: int | None = Field(None, ge=1)
    """Floats that are read together: half of an ID's, and never more than all of them."""

    def _block(self, site: Site) -> int:
        return min(self.block or _usual_block(site.width), site.width)

    def sizes(self, site: Site) -> tuple[int, int, int]:
        if site.earlier:
            return (site.earlier,) * 3
        blocks = site.ids * site.width // self._block(site)
        return 1, max(blocks // 4, 512), min(64 * blocks + 512, _MOST_ROWS)

    def create(self, site: Site, size: int) -> Embedder:
        block = self._block(site)
        layer = RandomOffsetEmbedding(size * block, site.width, block=block)
        return Embedder(site.index(0), layer, self.precision(site.budgeted))
