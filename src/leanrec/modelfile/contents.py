"""A model file as checked plain data and arrays. `docs/file-format.md` has the layout."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from leanrec.errors import ModelFileError
from leanrec.features.catalogue import ITEM, Catalogue
from leanrec.features.counters import Counters
from leanrec.features.schema import Schema
from leanrec.features.side_tables import SideTable
from leanrec.host.paging import Data
from leanrec.modelfile.encoder import RETRIEVER, Encoder
from leanrec.modelfile.migration import from_version_1
from leanrec.modelfile.profile import Profile
from leanrec.modelfile.recipe import StoredRecipe
from leanrec.objectives import Objective, objective_of
from leanrec.storage import container, section
from leanrec.storage.coded import CodedRows  # noqa: F401 (importing a kind of table adds it)
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.packed import PackedRows, UniformRows
from leanrec.storage.projected import ProjectedRows  # noqa: F401
from leanrec.storage.section import Tree
from leanrec.storage.sparse import SparseRows  # noqa: F401
from leanrec.storage.tiered import TieredRows  # noqa: F401

RECORDED = ("rows", "auc", "log_loss", "training_rows", "float32_bytes", "held_out_rows")
"""The figures that a file keeps about its own training. The first three are of validation.

Under another objective, its own two metrics stand for the AUC and the log loss. Those of further
labels follow at the end.
"""

RANKED = ("recall@10", "ndcg@10", "popular_recall@10", "popular_ndcg@10")
"""The further figures of a retriever's validation."""

_RATES = ("lr", "l2")
_PARTS = {
    "about": {"schema", "recipe", "methods", "numbers", "ranked", "profile"},
    "dense": {"bits", "shapes", "codes", "floats", "sum", "settings", "side", "encoder"},
    "embedding": {"layer", "keys", "tables", "weights"},
    "users": {"layer", "keys", "tables"},
    "counters": {"keys", "levels"},
    "joins": {"tables"},
    "catalogue": {
        *("ids", "popularity", "users", "histories", "history_length", "features", "feature_count"),
        *("attributes", "time", "repeats", "leaders"),
    },
}
"""The sections that this release reads, and what each may hold."""


def headline_keys(schema: Schema) -> list[str]:
    """The keys among the figures of each label's two metrics, in the order of the labels."""
    further = range(2, 2 * len(schema.labels))
    return [*RECORDED[1:3], *(f"metric {at}" for at in further)]


def recorded_keys(schema: Schema) -> list[str]:
    """Those of all the figures, but for a retriever's `RANKED`."""
    return [*RECORDED, *headline_keys(schema)[2:]]


def describe(
    schema: Schema,
    recipe: StoredRecipe,
    methods: list[str],
    figures: dict[str, float],
    profile: Tree | None = None,
) -> Tree:
    """The section `about`. `methods` are in the order of their embedders."""
    # Floats go in an array, so that the section's size is known before their values are.
    numbers = [getattr(recipe, name) for name in _RATES]
    numbers += [figures[name] for name in recorded_keys(schema)]
    ranked = [figures[name] for name in RANKED] if recipe.model == RETRIEVER else []
    return {
        "schema": schema.model_dump(exclude_none=True),
        "recipe": recipe.model_dump(exclude_none=True, exclude=set(_RATES)),
        **({"methods": methods} if len(methods) > 1 else {}),
        "numbers": np.array(numbers, np.float64),
        **({"ranked": np.array(ranked, np.float64)} if ranked else {}),
        **({"profile": profile} if profile else {}),
    }


def _refuse_unknown(found: Collection[str], known: Collection[str], name: str) -> None:
    """A part that is passed over might have changed the scores."""
    if unknown := sorted(set(found) - set(known)):
        raise ModelFileError(
            f"{name} has a part called {unknown[0]!r}, which this release cannot read. "
            "Upgrade leanrec."
        )


@dataclass(frozen=True)
class StoredEmbedder:
    """A layer's kind and arguments, the index that feeds it, its tables and its other weights."""

    kind: str
    settings: Tree
    index: KeyIndex
    tables: dict[str, PackedRows]
    weights: Tree

    @classmethod
    def from_state(cls, state: Tree) -> Self:
        """Raises ValueError if the state is inconsistent."""
        kind, settings = state["layer"]
        index = KeyIndex.from_state(state["keys"])
        if settings.get("num_embeddings", index.rows) != index.rows:
            raise ValueError("keys and rows that do not match")
        stored = state["tables"].items()
        tables = {name: PackedRows.kinds[form](**arguments) for name, (form, arguments) in stored}
        return cls(kind, settings, index, tables, state.get("weights", {}))


@dataclass(frozen=True)
class ModelFile:
    """A whole file. An engine checks that the dense weights suit the rest."""

    version: int
    schema: Schema
    recipe: StoredRecipe
    figures: dict[str, float]
    methods: list[str]
    """The embedding method of each of `embedders`."""
    embedders: list[StoredEmbedder]
    dense: Tree
    side: UniformRows | None
    """The vectors of the items' side features."""
    catalogue: Catalogue | None
    counters: Counters | None
    sizes: dict[str, int]
    """The bytes of each section."""
    encoder: Encoder | None
    """A retriever's. Its one embedder takes item numbers for keys."""
    users: StoredEmbedder | None
    """A retriever's query for each known user."""
    side_tables: list[SideTable]
    """Those of the joins that have stored columns."""
    profile: Profile | None

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.schema)

    @cached_property
    def choices(self) -> list[int]:
        """Which embedder serves each vocabulary."""
        return list(map(self.methods.index, self.recipe.method_names(self.schema)))

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        """Each vocabulary's embedder, and its place among those that the embedder serves."""
        return [(choice, self.choices[:at].count(choice)) for at, choice in enumerate(self.choices)]

    @property
    def width(self) -> int:
        """Floats per ID."""
        return self.embedders[0].settings["embedding_dim"]

    def _check_retriever(self) -> None:
        dim = self.recipe.dim
        users = self.users
        if (
            self.catalogue is None
            or self.schema.layout.is_list != (False, False, True)
            or [len(embedder.index.starts) for embedder in self.embedders] != [2]
            or self.width != dim + 1
            or (users and len(users.index.starts) != 2)
            or (users and users.tables["table"].shape != (users.index.rows, dim))
        ):
            raise ValueError("a retriever whose parts do not match")

    def _check(self) -> None:
        layout = self.schema.layout
        side = self.side
        if side and self.catalogue and side.shape != (self.catalogue.feature_count, self.width):
            raise ValueError("side features that do not match the catalogue")
        if self.encoder:
            self._check_retriever()
            return
        served = [self.choices.count(at) for at in range(len(self.methods))]
        if served != [len(embedder.index.starts) - 1 for embedder in self.embedders]:
            raise ValueError("keys that do not match the columns")
        if catalogue := self.catalogue:
            fields = 2 if catalogue.histories is None else 3
            if (len(layout.vocabs), layout.vocabularies) != (fields, 2):
                raise ValueError("a catalogue that does not match the columns")

    @classmethod
    def read(cls, data: Data, name: str) -> Self:
        """The model in the bytes of the file called `name`."""
        sections = container.unwrap(data, name)
        version = container.version_of(data)
        _refuse_unknown(sections, _PARTS, name)
        with container.checked(name):
            embedders = section.decode_all(sections["embedding"])
            trees = {
                key: section.decode(one) for key, one in sections.items() if key != "embedding"
            }
            for key, tree in [*trees.items(), *(("embedding", tree) for tree in embedders)]:
                _refuse_unknown(tree, _PARTS[key], name)
            if version == 1:
                from_version_1(trees)
            about = trees["about"]
            schema = Schema(**about["schema"])
            keys = *_RATES, *recorded_keys(schema)
            numbers = dict(zip(keys, about["numbers"].tolist(), strict=True))
            recipe = StoredRecipe(**about["recipe"], **{key: numbers.pop(key) for key in _RATES})
            catalogue = None
            if "catalogue" in trees:
                catalogue = Catalogue.from_state(trees["catalogue"], schema.columns[ITEM])
            encoder = None
            if recipe.model == RETRIEVER:
                encoder = Encoder.from_state(trees["dense"], recipe.dim, recipe.hidden)
                numbers |= dict(zip(RANKED, about["ranked"].tolist(), strict=True))
            counters = None
            if schema.counters:
                counters = Counters.from_state(trees["counters"], len(schema.counters))
            joins = [join for join in schema.joins or () if join.columns]
            states = zip(trees["joins"]["tables"] if joins else [], joins, strict=True)
            profile = None
            if "profile" in about:
                profile = Profile.from_state(about["profile"], schema, objective_of(schema).outputs)
            has_side = catalogue is not None and catalogue.features is not None
            model = cls(
                version,
                schema,
                recipe,
                numbers,
                about.get("methods") or recipe.method_names(schema)[:1],
                list(map(StoredEmbedder.from_state, embedders)),
                trees["dense"],
                UniformRows(**trees["dense"]["side"]) if has_side else None,
                catalogue,
                counters,
                {key: len(part) for key, part in sections.items()},
                encoder,
                StoredEmbedder.from_state(trees["users"]) if "users" in trees else None,
                [SideTable.from_state(state, join, schema) for state, join in states],
                profile,
            )
            model._check()
        return model
