"""The packed table of product quantisation: each row is a few entries of a codebook."""

from typing import Self

import numpy as np

from leanrec.kernels.forward.tables.codebooks import decode
from leanrec.kernels.ids import bits as packing
from leanrec.storage.packed import Bits, PackedRows, UniformRows
from leanrec.storage.section import Tree, blank, expect

MAX_CODE_BITS = 8


def column_groups(width: int, groups: int) -> np.ndarray:
    """The group of each column. The groups are as even as they can be."""
    if not 0 < groups <= width:
        raise ValueError(f"need 1 to {width} groups, not {groups}")
    return np.arange(width) * groups // width


def _code_bits(frequent: np.ndarray, groups: int, bits: list[int]) -> np.ndarray:
    return np.repeat(np.array(bits, np.uint8)[frequent], groups)


class CodedRows(PackedRows, kind="coded"):
    """A row has a code for each group of columns, of `bits[frequent[row]]` bits.

    `codebook` is a uniform table with a row for each entry. In memory a code takes a byte.
    """

    def __init__(
        self, groups: int, bits: list[int], frequent: np.ndarray, codes: np.ndarray, codebook: Tree
    ) -> None:
        least, most = bits
        self._book = UniformRows(**codebook)
        entries, width = self._book.shape
        self.frequent = expect(frequent, "u1", -1)
        self.shape = len(frequent), width
        if not 0 < least <= most <= MAX_CODE_BITS or entries != 2**most or frequent.max() > 1:
            raise ValueError("codes that do not match their codebook")
        columns = column_groups(width, groups)
        self._bits = bits
        unpacked = packing.unpack(expect(codes, "u1", -1), _code_bits(frequent, groups, bits))
        self.arrays = {
            "codes": unpacked.astype(np.uint8).reshape(-1, groups),
            "codebook": self._book.read(np.arange(entries)),
            "groups": columns,
        }

    @staticmethod
    def size_template(
        frequent: np.ndarray, groups: int, code_bits: list[int], width: int, bits: Bits
    ) -> Tree:
        """A state of the right size, whatever the codes and the codebook will be."""
        frequent = frequent.astype(np.uint8)
        size = packing.byte_count(_code_bits(frequent, groups, code_bits))
        return {
            "groups": groups,
            "bits": code_bits,
            "frequent": frequent,
            "codes": blank("u1", size),
            "codebook": UniformRows.size_template(2 ** code_bits[1], width, bits),
        }

    @classmethod
    def pack(
        cls,
        codes: np.ndarray,
        frequent: np.ndarray,
        code_bits: list[int],
        codebook: np.ndarray,
        bits: Bits,
    ) -> Self:
        """`[rows, groups]` codes, and their codebook rounded to `bits`."""
        frequent = frequent.astype(np.uint8)
        groups = codes.shape[1]
        packed = packing.pack(codes.ravel(), _code_bits(frequent, groups, code_bits))
        return cls(groups, code_bits, frequent, packed, UniformRows.pack(codebook, bits).state())

    def read(self, rows: np.ndarray, alone: bool = False) -> np.ndarray:
        codes, codebook, groups = self.arrays.values()
        out = np.empty((len(rows), self.shape[1]), np.float32)
        decode(codes.take(rows, 0), codebook, groups, out, few=alone)
        return out

    def state(self) -> Tree:
        codes = self.arrays["codes"]
        groups = codes.shape[1]
        return {
            "groups": groups,
            "bits": self._bits,
            "frequent": self.frequent,
            "codes": packing.pack(codes.ravel(), _code_bits(self.frequent, groups, self._bits)),
            "codebook": self._book.state(),
        }

    def row_bits(self) -> np.ndarray:
        return np.array(self._bits)[self.frequent] * self.arrays["codes"].shape[1] + 1
