"""`Model`: a model file, ready to score raw rows on whichever engine suits it."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from leanrec.errors import OptionError, extra
from leanrec.features.cells import Cells, in_column
from leanrec.features.names import locate
from leanrec.features.rows import PlainRows
from leanrec.features.schema import Inputs
from leanrec.host.torch_defaults import usual_defaults
from leanrec.io import frames
from leanrec.io.sources import Source
from leanrec.modelfile import config
from leanrec.modelfile.accounts import accounts
from leanrec.modelfile.contents import ModelFile
from leanrec.ops.hardware import choose_device
from leanrec.options import FileOptions
from leanrec.runtime import kernel_engine
from leanrec.runtime.ranking import Ranker
from leanrec.runtime.recommender import Recommender
from leanrec.runtime.scorer import Scorer
from leanrec.sizes import format_size
from leanrec.storage import container, outputs
from leanrec.storage.atomic import replacing


class Model(Scorer):
    """A trained model, exactly as its file holds it. It scores raw rows, as `Scorer` describes."""

    config: str | None = None
    """Straight after `train`: the options that make it again without a search, as TOML."""

    @usual_defaults()
    def __init__(self, data: bytes, name: str = "The model", device: str | None = None) -> None:
        self._file = ModelFile.read(data, name)
        super().__init__(data, self._file.schema)
        self._device = device
        self._network = self._file.network.to(choose_device(device))
        self._network.fuse()
        self._recommender = None
        if catalogue := self._file.catalogue:
            self._recommender = Recommender(self._schema, Ranker(self._network, catalogue))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self._data, self._device), {"config": self.config}

    def __repr__(self) -> str:
        recipe = self._file.recipe
        auc = self.metrics["auc"]
        size = format_size(self.nbytes)
        return (
            f"<leanrec.Model {recipe.embedding} {recipe.model}, {size}, validation AUC {auc:.4f}>"
        )

    @property
    def metrics(self) -> dict[str, float]:
        """The rows, AUC and log loss of its validation, from before it learned those rows."""
        figures = self._file.figures
        return {
            "rows": int(figures["rows"]),
            "auc": figures["auc"],
            "log_loss": figures["log_loss"],
        }

    def _logits(self, inputs: Inputs, unseen: np.ndarray | None) -> np.ndarray:
        examples = self._schema.encode(inputs, self._file.counters)
        if unseen is not None:
            unseen += self._network.unseen(examples)
        return self._network.logits(examples)

    @cached_property
    def _quick(self) -> tuple[kernel_engine.Quick | None, np.ndarray]:
        """The quick form, and counts that nobody reads."""
        form = kernel_engine.compile_quick(
            self._schema, self._reader, self._network, self._file.counters
        )
        return form, np.zeros((2, len(self.fields)), np.int64)

    def _plain(self, rows: PlainRows, unseen: np.ndarray | None) -> np.ndarray:
        form, spare = self._quick
        if form is None or rows.size > kernel_engine.MOST_ROWS:
            return super()._plain(rows, unseen)
        return form(rows, spare if unseen is None else unseen)

    def _needed(self, source: Source) -> list[str]:
        return self._recommender.needed(source) if self._recommender else self._schema.names

    def _complete(self, cells: Cells) -> Cells:
        return self._recommender.complete(cells) if self._recommender else cells

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's file. If that fails, a file already at `path` stays as it was.

        A `MODEL.toml` that described another model at `path` is rewritten, or else removed.
        """
        target = Path(path)
        unchanged = self.config is None and target.is_file() and target.read_bytes() == self._data
        super().save(path)
        if not unchanged:
            config.refresh_beside(target, self.config)

    @usual_defaults()
    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model as an ONNX file, which `leanrec.load` also opens."""
        outputs.check_replaces(path, outputs.EXPORT)
        with extra("onnx"):
            from leanrec.export.onnx.writer import to_onnx
        with replacing(path) as stream:
            stream.write(to_onnx(ModelFile.read(self._data, "The model")))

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
        if self._schema.label:
            if exclude is not None:
                raise OptionError("--exclude is for a model trained on events.")
            return super().evaluate(rows, group, label=label, weight=weight, **file_options)
        if group or label or weight:
            raise OptionError("--group, --label and --weight are for a model trained on labels.")
        return self._events().evaluate(rows, exclude, k, FileOptions.parse(**file_options))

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

    @usual_defaults()
    def embeddings(self, column: str, ids: Any) -> np.ndarray:
        """float32 `[len(ids), dim]`: the vector of each of a column's raw values."""
        feature = self._schema.columns[locate(column, self._schema.names, "the model")]
        with in_column(feature.name):
            keys = feature.keys(frames.values(ids))[0]
        layout = self._schema.layout
        vocab = layout.vocabs[self._schema.field_of(feature.name)]
        starts = np.where(np.arange(layout.vocabularies + 1) > vocab, len(keys), 0)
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
            "held_out_rows": int(self._file.figures["held_out_rows"]),
            "validation": self.metrics,
            "recipe": self._file.recipe.model_dump(mode="json"),
            **accounts(self._file, self.nbytes),
        }


def _unpickle(kind: type[Model], data: bytes, device: str | None) -> Model:
    """A pickle may open on another machine, which lacks the GPU that it was on."""
    try:
        choose_device(device)
    except OptionError:
        device = None
    return kind(data, device=device)
