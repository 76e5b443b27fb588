"""A model file as the argument of a bundle's kernels, or the reason why it cannot be one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from leanrec.errors import OptionError
from leanrec.export.bundle import columns, costs
from leanrec.export.bundle.image import Image
from leanrec.features.catalogue import Catalogue
from leanrec.features.examples import Ragged
from leanrec.kernels.bundle import vectors
from leanrec.kernels.bundle.retriever import ID_END, Encoder, Items, Retriever
from leanrec.kernels.bundle.scoring import Scorer
from leanrec.kernels.compiler.lowering import LANES, PORTABLE_WIDE
from leanrec.kernels.forward.joins import JOINED, JoinPlan
from leanrec.kernels.forward.tables.deep_hash import Decoder
from leanrec.kernels.forward.top_k import Tiles
from leanrec.kernels.ids.find import IndexTables
from leanrec.kernels.ids.hashing import AS_WRITTEN, text_keys
from leanrec.modelfile.contents import ModelFile
from leanrec.modelfile.head import kernel_head
from leanrec.modelfile.layers import (
    DEEP_HASH,
    decoder_shapes,
    has_kernels,
    kernel_decoder,
    kernel_layers,
    stored_table,
)
from leanrec.runtime.join_plan import join_plan
from leanrec.runtime.kernel_engine import field_plan
from leanrec.runtime.recommending.retriever import unlisted_score
from leanrec.storage.packed import PackedRows, UniformRows
from leanrec.storage.section import Tree
from leanrec.storage.sparse import SparseRows
from leanrec.storage.tiered import TieredRows
from leanrec.storage.weights import Shapes, weight_factors

_TABLES = (UniformRows, SparseRows, TieredRows, type(None))
_TIERED = {  # the type and the dimensions of each array, in their order
    "words": ("i8", 1),
    "tiers": ("u1", 1),
    "offsets": ("i8", 1),
    "groups": ("i8", 2),
    "bits": ("i8", 2),
    "sizes": ("i8", 1),
    "steps": ("f4", 2),
    "basis": ("f4", 3),
    "centre": ("f4", 2),
    "trellis": ("u1", 1),
}


def _obstacle(model: ModelFile) -> str | None:
    recipe = model.recipe
    if len(model.embedders) > 1:
        return f"a method for each column ({', '.join(model.methods)})"
    if not has_kernels(model) or not isinstance(stored_table(model.embedders[0]), _TABLES):
        return f"--embedding {model.methods[0].partition(':')[0]}"
    if model.catalogue and not model.encoder:
        return f"--model {recipe.model} trained on events"
    if not model.encoder and model.dense.get("sum") is None:
        return f"--model {recipe.model}"
    return None


def check_covered(model: ModelFile) -> None:
    """Raise OptionError, with the name of what a bundle cannot run."""
    if obstacle := _obstacle(model):
        raise OptionError(
            f"A bundle cannot run {obstacle}. It takes lr, fm, mlp, wide-deep, deepfm, pnn or "
            "retriever, with adaptive, table, pep, magnitude, local, residual or dhe. "
            "Train one of those, or export with --onnx."
        )


def _nothing(dtype: Any, dimensions: int = 1) -> np.ndarray:
    return np.empty((0,) * dimensions, dtype)


def _table(image: Image, table: PackedRows | None) -> vectors.Table:
    arrays: dict[str, Any] = dict(table.arrays) if table else {}
    for name in {"offsets", "starts"} & set(arrays):  # `prepare_table` fills them
        arrays[name] = image.blank(arrays[name].shape, arrays[name].dtype)
    values = arrays.get("values", _nothing("i1")).ravel()
    coded = values.dtype == np.int8
    floats: Any = _nothing("f4") if coded else values.astype(np.float32)
    if isinstance(table, UniformRows):
        kind = vectors.CODES if coded else vectors.FLOATS
        floats = image.as_it_is(values) if values.dtype == np.float32 else floats
    elif isinstance(table, SparseRows):
        kind = vectors.SPARSE_CODES if coded else vectors.SPARSE_FLOATS
    else:
        kind = vectors.TIERED if table else vectors.NO_TABLE
    return vectors.Table(
        kind,
        tuple(arrays.get(name, _nothing(*form)) for name, form in _TIERED.items()),
        arrays.get("mask", _nothing("u1", 2)),
        arrays.get("starts", _nothing("i4")),
        values if coded else _nothing("i1"),
        floats,
        arrays.get("scale", np.ones(table.shape[1] if table else 0, np.float32)),
    )


def _dense(image: Image, state: Tree, shapes: Shapes, lay_out: Callable[[Any], Any]) -> Any:
    """The `weights` of what `lay_out` makes of a section's, stored as whole numbers and scales."""
    whole, scales = zip(*weight_factors(state, shapes), strict=True)
    return image.product(lay_out(whole).weights, lay_out(scales).weights)


def _embedding(image: Image, model: ModelFile) -> vectors.Embedding:
    (embedder,) = model.embedders
    decoder = Decoder(_nothing("i8", 2), 0, kernel_layers([]))
    if embedder.kind == DEEP_HASH:
        shapes = decoder_shapes(embedder.settings)
        decoder = kernel_decoder(embedder.settings, [np.zeros(shape, "f4") for shape in shapes])
        weights = _dense(image, embedder.weights, shapes, kernel_layers)
        decoder = decoder._replace(layers=decoder.layers._replace(weights=weights))
    table = _table(image, stored_table(embedder))
    index = embedder.index
    return vectors.Embedding(image.keys(index), index.starts, table, decoder, model.width)


def _joins(image: Image, model: ModelFile) -> tuple[JoinPlan, IndexTables]:
    if not model.side_tables:
        arrays = map(_nothing, (JOINED, JOINED, "u4", "i8", "i8", "f8"))
        return JoinPlan._make([*arrays, 0]), image.keys(None)
    plan, index = join_plan(model)
    # Each column is deflated by itself, as in the file.
    lengths = [len(one.codes) for table in model.side_tables for one in table.columns.values()]
    first_items = plan.offsets[np.unique(plan.ids["values"])]
    stored: dict[str, Any] = {
        "codes": image.store(plan.codes.astype(np.uint32), cuts=np.cumsum(lengths)),
        "items": image.store(plan.items, cuts=first_items),
        "floats": image.store(plan.floats, cuts=np.unique(plan.numbers["values"])),
    }
    return plan._replace(**stored), image.keys(index)


def scorer(image: Image, model: ModelFile) -> Scorer:
    """Of a model that was trained on labels."""
    schema = model.schema
    head = kernel_head(model, PORTABLE_WIDE)
    assert head
    weights = _dense(
        image,
        model.dense,
        model.dense["shapes"],
        lambda own: kernel_head(model, PORTABLE_WIDE, own),
    )
    plan = field_plan(model)
    plan.sources["least"] = plan.sources["most"] = 0  # they do not bear on a score
    continuous = [schema.field_of(column.name) for column in schema.continuous_columns]
    joins, join_keys = _joins(image, model)
    embedding = _embedding(image, model)
    program = Scorer(
        columns.reader(schema),
        costs.of_scorer(schema, embedding, head, joins),
        joins,
        join_keys,
        plan,
        image.keys(model.counters.index if model.counters else None),
        schema.layout.lists,
        plan.sources[plan.fields["first_source"][continuous]],
        embedding,
        head._replace(weights=weights),
        model.objective.links,
    )
    return image.tree(program)


def _items(image: Image, catalogue: Catalogue) -> Items:
    pairs = list(zip(catalogue.ids, catalogue.keys.tolist(), strict=True))
    texts = [b"" if one == key else str(one).encode() for one, key in pairs]
    lengths = np.array(list(map(len, texts)))
    written = Ragged.of(np.frombuffer(b"".join(texts), np.uint8), lengths)
    of_text = np.empty(len(texts), np.int64)
    text_keys(*written, AS_WRITTEN, of_text)
    end = bytes([ID_END])
    features = catalogue.features or Ragged(_nothing("i8"), _nothing("i8"))
    arrays: tuple[Any, ...] = (
        np.frombuffer(end.join(texts) + end, np.uint8),
        image.blank((len(texts) + 1,), np.int64),
        image.store(catalogue.keys - of_text * (lengths > 0), writable=True),
        image.blank((2 * len(texts),), np.int32),
        catalogue.popular_scores,
        features.items.astype(np.int64),
        features.offsets,
    )
    return Items(*arrays)


def retriever(image: Image, model: ModelFile) -> Retriever:
    """Of a model that was trained on events."""
    catalogue = model.catalogue
    encoder = model.encoder
    assert catalogue and encoder
    shapes = [weight.shape for weight in encoder.weights]
    weights = _dense(image, model.dense, shapes, kernel_layers)
    described = Encoder(
        encoder.dim,
        encoder.decays,
        kernel_layers(encoder.weights)._replace(weights=weights),
        encoder.scale,
        encoder.popularity_weight,
        catalogue.history_length * encoder.ordered,
        int(catalogue.repeats),
    )
    embedding = _embedding(image, model)
    tiles = -(-len(catalogue.ids) // LANES)
    blanks: tuple[Any, ...] = (
        image.blank((tiles, -(-encoder.dim // 2), LANES, 2), np.int8),
        image.blank((tiles * LANES,), np.float32),
        image.blank((3, tiles * LANES), np.float32),
        image.blank((costs.of_opening(catalogue, embedding),), np.uint8),
    )
    program = Retriever(
        columns.reader(model.schema),
        costs.of_retriever(catalogue, described),
        _items(image, catalogue),
        embedding,
        _table(image, model.side),
        model.embedders[0].settings.get("side_dim", 0),
        described,
        image.keys(model.users.index if model.users else None),
        _table(image, model.users.tables["table"] if model.users else None),
        Tiles(*blanks[:2]),
        blanks[2],
        unlisted_score(model),
        model.objective.links,
        blanks[3],
    )
    return image.tree(program)
