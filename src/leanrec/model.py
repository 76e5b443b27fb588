"""`train`, `load` and `Model`: the library's face, and all that the commands use."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from leanrec.budget.accounts import accounts
from leanrec.budget.build import build
from leanrec.budget.modelfile import ModelFile
from leanrec.data import frames
from leanrec.data.names import locate
from leanrec.data.sources import Source, check_output, in_column
from leanrec.errors import DataError, ModelFileError, OptionError
from leanrec.options import FileOptions, TrainOptions, comma_separated
from leanrec.sizes import format_size
from leanrec.storage import container
from leanrec.storage.atomic import replacing
from leanrec.training import metrics
from leanrec.training.evaluation import evaluate
from leanrec.training.hardware import choose_device
from leanrec.training.progress import notes, progress


class Model:
    """A trained model, exactly as its file holds it. It scores raw rows.

    Rows are a path (a file, a folder or a glob), a pandas, Polars or Arrow table, or a list of
    dicts. For text files, methods that take rows also take `sep` and `encoding`.
    """

    def __init__(self, data: bytes, name: str = "The model", device: str | None = None) -> None:
        self._data, self._file = data, ModelFile.read(data, name)
        self._schema, self._network = (
            self._file.schema,
            self._file.network.to(choose_device(device)),
        )

    def __reduce__(self) -> tuple[type["Model"], tuple[bytes]]:
        return Model, (self._data,)

    def __repr__(self) -> str:
        recipe, auc = self._file.recipe, self.metrics["auc"]
        size = format_size(self.nbytes)
        return (
            f"<leanrec.Model {recipe.embedding} {recipe.model}, {size}, validation AUC {auc:.4f}>"
        )

    @property
    def nbytes(self) -> int:
        """The size of its file."""
        return len(self._data)

    @property
    def roles(self) -> dict[str, str]:
        """The columns that it reads, and the role of each."""
        return {column.name: column.role for column in self._schema.columns}

    @property
    def metrics(self) -> dict[str, float]:
        """The rows, AUC and log loss of its validation."""
        figures = self._file.figures
        return {
            "rows": int(figures["rows"]),
            "auc": figures["auc"],
            "log_loss": figures["log_loss"],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's file. If that fails, a file already at `path` stays as it was."""
        with replacing(path) as stream:
            stream.write(self._data)

    def score_batches(
        self, rows: Any, keep: Sequence[str] | str = (), **file_options: Any
    ) -> Iterator[pa.RecordBatch]:
        """The columns `keep` and then `score`, batch by batch, for more rows than memory holds."""
        kept = list(dict.fromkeys(comma_separated(keep)))
        if "score" in kept:
            raise OptionError("A column called 'score' cannot be kept beside the scores.")
        names = [*self._schema.names, *kept]
        source = Source(rows, names, FileOptions.parse(**file_options))
        with progress("Scoring") as advance:
            for cells in source.batches(names):
                scores = metrics.probabilities(self._network.logits(self._schema.encode(cells)))
                yield pa.record_batch([*(cells[name] for name in kept), scores], [*kept, "score"])
                advance(len(scores))

    def predict(self, rows: Any, **file_options: Any) -> np.ndarray:
        """The probability of the positive class for each row, in order, as float64."""
        batches = self.score_batches(rows, **file_options)
        return np.concatenate([np.empty(0), *(batch["score"].to_numpy() for batch in batches)])

    def evaluate(
        self,
        rows: Any,
        group: str | None = None,
        *,
        label: str | None = None,
        weight: str | None = None,
        **file_options: Any,
    ) -> dict[str, Any]:
        """Quality on labelled rows. `label` is needed only if the column has another name here."""
        if self._schema.label is None:
            raise DataError("The model was trained without a label.")
        known = self._schema.label.model_copy(update={"name": label or self._schema.label.name})
        source = Source(rows, [*self._schema.names, known.name], FileOptions.parse(**file_options))
        return evaluate(self._network, self._schema, source, known, group, weight)

    def embeddings(self, column: str, ids: Any) -> np.ndarray:
        """float32 `[len(ids), dim]`: the vector of each of a column's raw values."""
        feature = self._schema.columns[locate(column, self._schema.names, "the model")]
        with in_column(feature.name):
            cells = frames.column([ids] if isinstance(ids, str | int) else ids)
            keys = feature.keys(pa.chunked_array([cells]).combine_chunks())[0]
        layout = self._schema.layout
        owner = layout.owners[[field.name for field in self._schema.fields].index(feature.name)]
        starts = np.where(np.arange(layout.vocabularies + 1) > owner, len(keys), 0)
        with torch.no_grad():
            vectors = self._network.embedder(
                torch.from_numpy(keys).to(self._network.device), starts
            )
        return vectors[:, : self._network.dim or 1].contiguous().cpu().numpy()

    def inspect(self) -> dict[str, Any]:
        """What the model is, and where its bytes went, by part and by column."""
        return {
            "bytes": self.nbytes,
            "float32_bytes": int(self._file.figures["float32_bytes"]),
            "format_version": container.VERSION,
            "label": self._schema.label and self._schema.label.name,
            "training_rows": int(self._file.figures["training_rows"]),
            "validation": self.metrics,
            "recipe": self._file.recipe.model_dump(mode="json"),
            **accounts(self._file, self.nbytes),
        }


def train(data: Any, label: str | None = None, **options: Any) -> Model:
    """The most accurate model found for a log, within `budget` if one is given.

    `data` is a path, a pandas, Polars or Arrow table, or a list of dicts. The options are those of
    `leanrec train`, with underscores for hyphens; `leanrec.options.TrainOptions` lists them.
    """
    settings = TrainOptions.parse(label=label, **options)
    if settings.out:
        check_output(settings.out, data, settings.valid, options.get("config"))
    with notes(not settings.quiet):
        model = Model(build(data, settings), device=settings.device)
    if settings.out:
        model.save(settings.out)
    return model


def load(path: str | os.PathLike[str], device: str | None = None) -> Model:
    """The model in a file. It scores on a GPU if there is one, unless `device` says otherwise."""
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ModelFileError(f"Cannot read the model {path}: {error.strerror}.") from None
    return Model(data, str(path), device)
