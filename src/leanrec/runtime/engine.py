"""What turns a model's inputs into its raw outputs."""

from typing import Literal, Protocol

import numpy as np

from leanrec.features.examples import Batch, Examples
from leanrec.features.rows import PlainRows, RowReader
from leanrec.features.schema import Inputs
from leanrec.kernels.ids.hashing import MISSING
from leanrec.modelfile.contents import ModelFile


class Engine(Protocol):
    """`unseen` is `[2, fields]`. An engine that can adds each field's IDs with no row, and all."""

    def raw(self, inputs: Inputs, unseen: np.ndarray | None) -> np.ndarray:
        """The raw output of each row."""
        ...

    def raw_of_plain(
        self, rows: PlainRows, reader: RowReader, unseen: np.ndarray | None
    ) -> np.ndarray:
        """`raw` for the rows that `reader` gave. An engine may know a shorter way."""
        return self.raw(reader.inputs(rows), unseen)

    def keyless_fields(self) -> list[int]:
        """Those in which no ID has a row of its own, as under hashing or a tight budget."""
        return []


class FileEngine(Engine):
    """An engine that runs a model file itself, and so can also be given keys."""

    name: Literal["kernel", "torch"]

    def __init__(self, model: ModelFile) -> None:
        self.model = model

    def raw_of_keys(self, examples: Examples) -> np.ndarray:
        """The float32 raw output of examples whose IDs are keys."""
        raise NotImplementedError

    def embed(self, keys: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """float32 `[len(keys), width]`, for keys whose vocabularies begin at `starts`."""
        raise NotImplementedError

    def keyless_fields(self) -> list[int]:
        model = self.model
        sizes = [np.diff(model.embedders[one].index.starts)[place] for one, place in model.places]
        return [at for at, vocab in enumerate(model.schema.layout.vocabs) if sizes[vocab] == 1]

    def _count_unseen(self, batch: Batch) -> np.ndarray:
        layout = self.model.schema.layout
        counts = np.zeros((2, len(layout.vocabs)), np.int64)
        for field, vocab in enumerate(layout.vocabs):
            embedder, place = self.model.places[vocab]
            index = self.model.embedders[embedder].index
            keys = batch.ids[batch.starts[field] : batch.starts[field + 1]]
            keys = keys[keys != MISSING]
            counts[:, field] = np.sum(index.find_in(place, keys) == index.starts[place]), len(keys)
        return counts

    def raw(self, inputs: Inputs, unseen: np.ndarray | None) -> np.ndarray:
        examples = self.model.schema.encode(inputs, self.model.counters)
        if unseen is not None:
            unseen += self._count_unseen(examples.batch(np.arange(len(examples))))
        return self.raw_of_keys(examples)
