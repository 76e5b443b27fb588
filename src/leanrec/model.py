"""`Model`: a model file, ready to score raw rows on whichever engine suits it."""

import os
from pathlib import Path
from typing import Any, Literal, Unpack, cast

import numpy as np

from leanrec.errors import OptionError, extra
from leanrec.features.cells import Cells, in_column
from leanrec.features.names import locate
from leanrec.io import frames
from leanrec.io.sources import Source
from leanrec.keywords import FileKeywords, spelled_out
from leanrec.modelfile import config
from leanrec.modelfile.accounts import accounts
from leanrec.modelfile.contents import ModelFile
from leanrec.options import FileOptions
from leanrec.results import Evaluation, Inspection, Metrics, Recipe, Recommendation
from leanrec.runtime.engine import FileEngine
from leanrec.runtime.kernel_engine import KernelEngine
from leanrec.runtime.ranking import Ranker
from leanrec.runtime.recommender import Recommender
from leanrec.runtime.scorer import Scorer
from leanrec.sizes import format_size
from leanrec.storage import container, outputs
from leanrec.storage.atomic import replacing


def open_engine(
    data: bytes, name: str, device: str | None, engine: Literal["torch"] | None = None
) -> FileEngine:
    """The kernels' engine for the file, unless it takes PyTorch's or a GPU is named."""
    model = ModelFile.read(data, name)
    if engine is None and str(device or "auto") in ("auto", "cpu"):
        with container.checked(name):
            if kernels := KernelEngine.of(model):
                return kernels
    from leanrec.backbones.engine import TorchEngine
    from leanrec.ops.hardware import choose_device

    chosen = choose_device(device)
    with container.checked(name):
        return TorchEngine(model, chosen)


class Model(Scorer):
    """A trained model, exactly as its file holds it. It scores raw rows, as `Scorer` describes."""

    config: str | None = None
    """Straight after `train`: the options that make it again without a search, as TOML."""

    _engine: FileEngine

    def __init__(
        self,
        data: bytes,
        name: str = "The model",
        device: str | None = None,
        engine: Literal["torch"] | None = None,
    ) -> None:
        chosen = open_engine(data, name, device, engine)
        super().__init__(data, chosen.model.schema, chosen)
        self._file = chosen.model
        self._device = device
        self._recommender = None
        if catalogue := self._file.catalogue:
            self._recommender = Recommender(self._schema, Ranker(chosen, catalogue))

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
    def metrics(self) -> Metrics:
        """The rows, AUC and log loss of its validation, from before it learned those rows."""
        figures = self._file.figures
        return {
            "rows": int(figures["rows"]),
            "auc": figures["auc"],
            "log_loss": figures["log_loss"],
        }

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

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model as an ONNX file, which `leanrec.load` also opens."""
        outputs.check_replaces(path, outputs.EXPORT)
        with extra("onnx"):
            from leanrec.export.onnx.writer import to_onnx
        with replacing(path) as stream:
            stream.write(to_onnx(self._file))

    @spelled_out
    def evaluate(
        self,
        rows: Any,
        group: str | None = None,
        *,
        label: str | None = None,
        weight: str | None = None,
        exclude: Any = None,
        k: int = 10,
        **file_options: Unpack[FileKeywords],
    ) -> Evaluation:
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
        dialect = FileOptions.parse(**file_options)
        return cast(Evaluation, self._events().evaluate(rows, exclude, k, dialect))

    def _events(self) -> Recommender:
        if self._recommender is None:
            raise OptionError(
                "This model was trained on labelled rows. Train with --user and --item."
            )
        return self._recommender

    @spelled_out
    def recommend(
        self,
        users: Any,
        k: int = 10,
        *,
        candidates: Any = None,
        history: Any = None,
        exclude: Any = None,
        **file_options: Unpack[FileKeywords],
    ) -> list[Recommendation]:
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
        vocab = layout.vocabs[self._schema.field_of(feature.name)]
        starts = np.where(np.arange(layout.vocabularies + 1) > vocab, len(keys), 0)
        return self._engine.embed(keys, starts)[:, : self._file.recipe.dim or 1].copy()

    def inspect(self) -> Inspection:
        """What the model is, and where its bytes went, by part and by column."""
        return {
            "bytes": self.nbytes,
            "float32_bytes": int(self._file.figures["float32_bytes"]),
            "format_version": self._file.version,
            "engine": self._engine.name,
            "label": self._schema.label.name if self._schema.label else None,
            "training_rows": int(self._file.figures["training_rows"]),
            "held_out_rows": int(self._file.figures["held_out_rows"]),
            "validation": self.metrics,
            "recipe": cast(Recipe, self._file.recipe.model_dump(mode="json")),
            **accounts(self._file, self.nbytes),
        }


def _unpickle(kind: type[Model], data: bytes, device: str | None) -> Model:
    """A pickle may open on another machine, which lacks the GPU that it was on."""
    try:
        return kind(data, device=device)
    except OptionError:
        return kind(data)
