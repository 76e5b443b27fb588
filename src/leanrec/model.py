"""`Model`: a model file, ready to score raw rows on whichever engine suits it."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Unpack, cast

import numpy as np
import pyarrow as pa

from leanrec.errors import OptionError, extra
from leanrec.features.cells import Cells, in_column
from leanrec.features.names import locate, place_of
from leanrec.host.paging import Data
from leanrec.io import frames
from leanrec.io.sources import Source
from leanrec.keywords import FileKeywords, spelled_out
from leanrec.modelfile import config
from leanrec.modelfile.accounts import accounts
from leanrec.modelfile.contents import RANKED, ModelFile, headline_keys
from leanrec.options import FileOptions, comma_separated
from leanrec.results import (
    TITLES,
    Evaluation,
    Inspection,
    Metrics,
    Recipe,
    Recommendation,
    SimilarItem,
)
from leanrec.runtime.engine import FileEngine
from leanrec.runtime.explanation import Explainer
from leanrec.runtime.kernel_engine import KernelEngine
from leanrec.runtime.recommending.filters import Where
from leanrec.runtime.recommending.pair_ranker import PairRanker
from leanrec.runtime.recommending.recommender import Recommender, Request
from leanrec.runtime.recommending.retriever import RetrieverEngine, table_rows
from leanrec.runtime.scorer import Scorer
from leanrec.sizes import format_size
from leanrec.storage import container, outputs
from leanrec.storage.atomic import replacing
from leanrec.stores import as_path

_PARTS_AT_ONCE = 4_000_000


def _retriever_engine(
    model: ModelFile, device: str | None, engine: Literal["torch"] | None
) -> RetrieverEngine:
    """Ranking is the kernels' work. PyTorch only makes the vectors of a layer with no kernel."""
    if str(device or "auto") not in ("auto", "cpu"):
        from leanrec.ops.hardware import choose_device

        choose_device(device)
    if engine is None and (rows := table_rows(model)):
        return RetrieverEngine(model, rows, "kernel")
    from leanrec.backbones.retriever import ItemTower

    return RetrieverEngine(model, ItemTower.of_stored(model).read, "torch")


def open_engine(
    data: Data, name: str, device: str | None, engine: Literal["torch"] | None = None
) -> FileEngine:
    """The kernels' engine for the file, unless it takes PyTorch's or a GPU is named."""
    model = ModelFile.read(data, name)
    if model.encoder:
        with container.checked(name):
            return _retriever_engine(model, device, engine)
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
        data: Data,
        name: str = "The model",
        device: str | None = None,
        engine: Literal["torch"] | None = None,
    ) -> None:
        chosen = open_engine(data, name, device, engine)
        super().__init__(data, chosen.model.schema, chosen)
        self._file = chosen.model
        self._device = device
        self._recommender = None
        if isinstance(chosen, RetrieverEngine):
            self._recommender = Recommender(self._schema, chosen.retriever)
        elif catalogue := self._file.catalogue:
            self._recommender = Recommender(self._schema, PairRanker(chosen, catalogue))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), bytes(self._data), self._device), {"config": self.config}

    def __repr__(self) -> str:
        recipe = self._file.recipe
        name = self._objective.recorded[0]
        quality = f"validation {TITLES[name]} {self._file.figures['auc']:.4f}"
        size = format_size(self.nbytes)
        return f"<leanrec.Model {recipe.embedding} {recipe.model}, {size}, {quality}>"

    @property
    def metrics(self) -> Metrics:
        """Its quality on the validation rows, from before it learned those rows."""
        figures = self._file.figures
        values = iter(map(figures.__getitem__, headline_keys(self._schema)))
        own = [{name: next(values) for name in part.kept_metrics} for part in self._objective.parts]
        ranked = {name: figures[name] for name in RANKED if name in figures}
        return cast(Metrics, self._objective.grouped(own, rows=int(figures["rows"])) | ranked)

    def _needed(self, source: Source) -> list[str]:
        return self._recommender.needed(source) if self._recommender else super()._needed(source)

    def _complete(self, cells: Cells) -> Cells:
        return self._recommender.complete(cells) if self._recommender else super()._complete(cells)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's file. If that fails, a file already at `path` stays as it was.

        A `MODEL.toml` that described another model at `path` is rewritten, or else removed.
        """
        target = as_path(path)
        unchanged = self.config is None and target.is_file() and target.read_bytes() == self._data
        super().save(path)
        if not unchanged:
            config.refresh_beside(target, self.config)

    def export(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        bundle: str | os.PathLike[str] | None = None,
        target: str | None = None,
    ) -> None:
        """Write the model as ONNX at `path`, which `leanrec.load` also opens, or as a `bundle`.

        A bundle is a folder that scores raw rows with nothing installed. Its `target` is "wasm",
        which is the default, "native" for this machine, or a triple such as "aarch64-linux".
        """
        if path is None and bundle is None:
            raise OptionError("Say what to write, with --onnx FILE or --bundle DIR.")
        if target is not None and bundle is None:
            raise OptionError("--target is for --bundle.")
        if path is not None:
            outputs.check_replaces(path, outputs.EXPORT)
            with extra("onnx"):
                from leanrec.export.onnx.writer import to_onnx
        if bundle is not None:
            with extra("bundle"):
                from leanrec.export.bundle.writer import write_bundle
            write_bundle(self._file, self.nbytes, bundle, "wasm" if target is None else target)
        if path is not None:
            with replacing(path) as stream:
                stream.write(to_onnx(self._file))

    @spelled_out
    def evaluate(
        self,
        rows: Any,
        group: str | None = None,
        *,
        label: str | Sequence[str] | None = None,
        weight: str | None = None,
        by: str | None = None,
        out: str | os.PathLike[str] | None = None,
        events: Any = None,
        exclude: Any = None,
        k: int = 10,
        **file_options: Unpack[FileKeywords],
    ) -> Evaluation:
        """Quality on labelled rows or, for a model trained on events, on held-out events.

        `label` is needed only if the labels have other names here. `by` is a column for whose
        values, or days, the figures are also given, and `out` an HTML page to write.

        Events are ranked among all the items. `events` are the users' earlier ones, which are read
        as `recommend` reads them. The items that a user has in the events `exclude` are only left
        out.
        """
        if self._schema.labels:
            if exclude is not None or events is not None:
                raise OptionError("--events and --exclude are for a model trained on events.")
            return super().evaluate(
                rows, group, label=label, weight=weight, by=by, out=out, **file_options
            )
        if group or label or weight or by or out:
            raise OptionError(
                "--group, --label, --weight, --by and --out are for a model trained on labels."
            )
        dialect = FileOptions.parse(**file_options)
        request = Request(k=k, events=events, exclude=exclude, dialect=dialect)
        return cast(Evaluation, self._events().evaluate(rows, request))

    @property
    def explanation_columns(self) -> list[str]:
        """What `explain` gives: for each output, the baseline and then each column's part."""
        names = [*self._schema.names, *(self._schema.dropped or ())]
        names.insert(0, "baseline" + "_" * ("baseline" in names))
        return [name + output.removeprefix("score") for output in self.outputs for name in names]

    @spelled_out
    def explain_batches(
        self, rows: Any, keep: Sequence[str] | str = (), **file_options: Unpack[FileKeywords]
    ) -> Iterator[pa.RecordBatch]:
        """`explain` in batches, for more rows than memory holds."""
        if self._file.encoder:
            raise OptionError("A retriever's score is one dot product, and has no parts by column.")
        names = self.explanation_columns
        kept = list(dict.fromkeys(comma_separated(keep)))
        titles = [f"{name}_value" if name in names else name for name in kept]
        explainer = Explainer(self._engine)
        unused = len(self._schema.dropped or ())
        step = _PARTS_AT_ONCE // len(names) + 1
        for columns, inputs in self._inputs(rows, kept, FileOptions.parse(**file_options)):
            examples = self._engine.examples(inputs)
            for at in range(0, len(examples), step):
                baseline, parts = explainer.explain(examples.slice(at, at + step))
                parts = np.pad(parts, ((0, 0), (1, unused), (0, 0)))
                parts[:, 0] = baseline
                own = [column[at : at + step] for column in columns]
                yield pa.record_batch([*own, *parts.T.reshape(len(names), -1)], [*titles, *names])

    @spelled_out
    def explain(
        self, rows: Any, keep: Sequence[str] | str = (), **file_options: Unpack[FileKeywords]
    ) -> pa.Table:
        """Why each row scores as it does: a `baseline`, and each column's part.

        They add up to the raw output: a logit, a number in its label's units, or the log of a
        mean. With several outputs, each has its own columns, which end as its name does. A column
        in `keep` that also has a part comes as `NAME_value`.
        """
        if batches := list(self.explain_batches(rows, keep, **file_options)):
            return pa.concat_tables(
                [pa.table(batch) for batch in batches], promote_options="permissive"
            )
        return pa.table({name: np.empty(0) for name in self.explanation_columns})

    def _events(self) -> Recommender:
        if self._recommender is None:
            raise OptionError(
                "This model was trained on labelled rows. Train with --user and --item."
            )
        return self._recommender

    @spelled_out
    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        *,
        history: Any = None,
        events: Any = None,
        candidates: Any = None,
        exclude: Any = None,
        where: Where | None = None,
        **file_options: Unpack[FileKeywords],
    ) -> list[Recommendation]:
        """The `k` best items for one user or for each of many: `user`, `rank`, `item` and `score`.

        `history` is one user's or one session's items, oldest first. `events` are rows with the
        histories of many users, and without `users` all of those get a list. A history replaces
        what the file holds of its user, and its items are left out unless the model was trained
        with `repeats`. Someone of whom nothing is known gets the popular items.

        `candidates` and `where`, such as `{"category": "shoes"}`, limit the choice. `exclude` is a
        list of items or rows of events. Scores rank one user's items, and are not probabilities.
        """
        dialect = FileOptions.parse(**file_options)
        request = Request(users, k, candidates, history, events, exclude, where, dialect)
        return self._events().recommend(request)

    @spelled_out
    def recommend_batches(
        self,
        users: Any = None,
        k: int = 10,
        *,
        history: Any = None,
        events: Any = None,
        candidates: Any = None,
        exclude: Any = None,
        where: Where | None = None,
        **file_options: Unpack[FileKeywords],
    ) -> Iterator[pa.RecordBatch]:
        """`recommend` as Arrow batches, which is quicker and smaller for many users."""
        dialect = FileOptions.parse(**file_options)
        request = Request(users, k, candidates, history, events, exclude, where, dialect)
        return self._events().batches(request)

    def similar(
        self, item: Any, k: int = 10, *, candidates: Any = None, where: Where | None = None
    ) -> list[SimilarItem]:
        """The `k` other items whose vectors are nearest to this item's: `rank`, `item`, `score`."""
        return self._events().similar(item, Request(k=k, candidates=candidates, where=where))

    @property
    def item_ids(self) -> list[Any]:
        """The items that it can recommend, in the order of `item_vectors`."""
        return list(self._events().catalogue.ids)

    def item_vectors(self, items: Any = None) -> np.ndarray:
        """A float32 row for each of `items`, or of `item_ids`, for an index of inner products."""
        recommender = self._events()
        everything = np.arange(len(recommender.catalogue.ids))
        numbers = everything if items is None else recommender.known_items(items)
        return recommender.ranker.item_vectors(numbers)

    @spelled_out
    def query_vectors(
        self,
        users: Any = None,
        *,
        history: Any = None,
        events: Any = None,
        **file_options: Unpack[FileKeywords],
    ) -> np.ndarray:
        """A float32 row for each list that `recommend` would give, in the same order.

        Its dot product with a row of `item_vectors` is that item's score.
        """
        dialect = FileOptions.parse(**file_options)
        request = Request(users, history=history, events=events, dialect=dialect)
        recommender = self._events()
        return recommender.ranker.query_vectors(recommender.askers(request)[1])

    def embeddings(self, column: str, ids: Any) -> np.ndarray:
        """float32 `[len(ids), dim]`: the vector of each of a column's raw values.

        A retriever gives its `query_vectors` and `item_vectors`, which have two more columns.
        """
        if place_of(column, list(self._schema.dropped or ())) is not None:
            return np.zeros((len(ids), self._file.recipe.dim or 1), np.float32)
        feature = self._schema.columns[locate(column, self._schema.names, "the model")]
        if self._file.encoder:
            return self._events().embeddings(feature.name, ids)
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
            "label": ",".join(self.labels) or None,
            "objectives": self.labels,
            "outputs": self.outputs,
            "importance": self._engine.importance(),
            "folded": {join.key: list(join.folded) for join in self._schema.joins or ()},
            "dropped": list(self._schema.dropped or ()),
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
