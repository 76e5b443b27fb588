"""What turns a model's inputs into its raw outputs."""

from typing import Literal, Protocol

import numpy as np

from leanrec.features.examples import Examples, Ragged
from leanrec.features.rows import PlainRows, RowReader
from leanrec.features.schema import Inputs
from leanrec.features.side_tables import joined
from leanrec.kernels.ids.hashing import MISSING
from leanrec.modelfile.contents import ModelFile
from leanrec.modelfile.profile import Profile


class Engine(Protocol):
    """`unseen` is `[2, fields]`. An engine that can adds each field's IDs with no row, and all.

    In a field of numbers, it counts those outside the range of training.
    """

    profile: Profile | None = None

    def joined(self, inputs: Inputs) -> Inputs:
        """The inputs, with what side tables give where a row has no value of its own."""
        return inputs

    def importance(self) -> dict[str, float]:
        """Each column's share of what moves the outputs, the largest first, if that is known."""
        return {}

    def raw(self, inputs: Inputs, unseen: np.ndarray | None) -> np.ndarray:
        """`[rows]` raw outputs, or `[rows, outputs]` if there are several."""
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
        self.profile = model.profile

    def joined(self, inputs: Inputs) -> Inputs:
        return joined(self.model.side_tables, inputs)

    def importance(self) -> dict[str, float]:
        if not (profile := self.profile):
            return {}
        schema = self.model.schema
        shares = profile.importance / max(profile.importance.sum(), 1e-9)
        pairs = sorted(zip(schema.names, shares.tolist(), strict=True), key=lambda pair: -pair[1])
        return dict(pairs) | dict.fromkeys(schema.dropped or (), 0.0)

    def examples(self, inputs: Inputs) -> Examples:
        """The inputs as the keys of each field."""
        return self.model.schema.encode(self.joined(inputs), self.model.counters)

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

    def rowless(self, field: int, keys: np.ndarray) -> np.ndarray:
        """A mask of a field's keys that have no row of their own."""
        embedder, place = self.model.places[self.model.schema.layout.vocabs[field]]
        index = self.model.embedders[embedder].index
        return index.find_in(place, keys) == index.starts[place]

    def _count_unseen(self, inputs: Inputs, examples: Examples) -> np.ndarray:
        schema = self.model.schema
        counts = np.zeros((2, len(schema.fields)), np.int64)
        for at, field in enumerate(schema.fields):
            keys = examples.field(at)
            keys = keys.items if isinstance(keys, Ragged) else keys
            keys = keys[keys != MISSING]
            if column := schema.number_of(field):
                least, most = column.span or (-np.inf, np.inf)
                unseen = (inputs[column.name] < least) | (inputs[column.name] > most)
            else:
                unseen = self.rowless(at, keys)
            counts[:, at] = np.count_nonzero(unseen), len(keys)
        return counts

    def raw(self, inputs: Inputs, unseen: np.ndarray | None) -> np.ndarray:
        inputs = self.joined(inputs)
        examples = self.model.schema.encode(inputs, self.model.counters)
        if unseen is not None:
            unseen += self._count_unseen(inputs, examples)
        return self.raw_of_keys(examples)
