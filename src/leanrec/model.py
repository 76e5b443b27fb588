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
from leanrec.errors import ModelFileError, OptionError
from leanrec.options import FileOptions, TrainOptions, comma_separated
from leanrec.recommender import Recommender
from leanrec.sizes import format_size
from leanrec.storage import container
from leanrec.storage.atomic import replacing
from leanrec.training import metrics
from leanrec.training.evaluation import evaluate
from leanrec.training.hardware import choose_device
from leanrec.training.progress import notes, progress
from leanrec.training.ranking import Ranker


class Model:
    """A trained model, exactly as its file holds it. It scores raw rows.

    Rows are a path (a file, a folder or a glob), a pandas, Polars or Arrow table, or a list of
    dicts. Methods that take rows also take `sep`, `encoding`, `decimal` and `date_order`.
    """

    def __init__(self, data: bytes, name: str = "The model", device: str | None = None) -> None:
        self._data, self._file = data, ModelFile.read(data, name)
        self._schema, self._network = (
            self._file.schema,
            self._file.network.to(choose_device(device)),
        )
        self._recommender = None
        if catalogue := self._file.catalogue:
            self._recommender = Recommender(self._schema, Ranker(self._network, catalogue))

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
        dialect = FileOptions.parse(**file_options)
        source, schema = Source(rows, names, dialect), self._schema.written_as(dialect)
        recommender = self._recommender
        names = [*recommender.needed(source), *kept] if recommender else names
        batches = source.batches(names)
        if (label := schema.label) and source.is_text and source.has(label.name):
            # Separators alone, with not even a label, are a spreadsheet's empty row.
            batches = source.filled_batches([*names, label.name], [label.name], strict=False)
        with progress("Scoring") as advance:
            for cells in batches:
                examples = schema.encode(recommender.complete(cells) if recommender else cells)
                scores = metrics.probabilities(self._network.logits(examples))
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
        exclude: Any = None,
        k: int = 10,
        **file_options: Any,
    ) -> dict[str, Any]:
        """Quality on labelled rows or, for a model trained on events, on held-out events.

        `label` is needed only if that column has another name here. Events are ranked among all
        the items but those that the user has in the events `exclude`.
        """
        dialect, known = FileOptions.parse(**file_options), self._schema.label
        if known is None:
            if group or label or weight:
                raise OptionError(
                    "--group, --label and --weight are for a model trained on labels."
                )
            return self._events().evaluate(rows, exclude, k, dialect)
        if exclude is not None:
            raise OptionError("--exclude is for a model trained on events.")
        known = known.model_copy(update={"name": label or known.name})
        source = Source(rows, [*self._schema.names, known.name], dialect)
        return evaluate(
            self._network, self._schema.written_as(dialect), source, known, group, weight
        )

    def _events(self) -> Recommender:
        if self._recommender is None:
            raise OptionError(
                "This model was trained on labelled rows. Train with --user and --item."
            )
        return self._recommender

    def recommend(
        self,
        users: Any,
        k: int = 10,
        *,
        candidates: Any = None,
        history: Any = None,
        exclude: Any = None,
        **file_options: Any,
    ) -> list[dict[str, Any]]:
        """The `k` best items for one user or for each of many: `user`, `rank`, `item` and `score`.

        Scores rank one user's items, and are not probabilities. `candidates` limits the choice.
        `history` is one user's latest items, oldest first; a model that reads histories uses it in
        place of the stored one. Its items are left out, as are those in `exclude`, which is a list
        of items or rows of events. A user of whom nothing is known gets the popular items.
        """
        dialect = FileOptions.parse(**file_options)
        return self._events().recommend(users, k, candidates, history, exclude, dialect)

    def embeddings(self, column: str, ids: Any) -> np.ndarray:
        """float32 `[len(ids), dim]`: the vector of each of a column's raw values."""
        feature = self._schema.columns[locate(column, self._schema.names, "the model")]
        with in_column(feature.name):
            keys = feature.keys(frames.values(ids))[0]
        layout = self._schema.layout
        owner = layout.owners[[field.name for field in self._schema.fields].index(feature.name)]
        starts = np.where(np.arange(layout.vocabularies + 1) > owner, len(keys), 0)
        with torch.no_grad():
            vectors = self._network.embed(torch.from_numpy(keys).to(self._network.device), starts)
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
        check_output(settings.out, data, settings.valid, settings.items, options.get("config"))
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
