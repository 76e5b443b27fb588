"""Every choice that one fit needs."""

from collections.abc import Sequence
from dataclasses import replace

from leanrec.backbones import Shape
from leanrec.backbones.backbone import backbone_named
from leanrec.backbones.network import Head
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.graph import histories_of
from leanrec.features.examples import Ragged
from leanrec.features.schema import Schema
from leanrec.modelfile.encoder import RETRIEVER
from leanrec.modelfile.recipe import StoredRecipe
from leanrec.nn.method import Method, Site, parse_method
from leanrec.nn.sharded import ShardSite
from leanrec.objectives import objective_of


class Recipe(StoredRecipe):
    """A stored recipe, and the parts of a network that follow from it."""

    def methods(self, schema: Schema) -> tuple[list[str], list[int]]:
        """The methods in use, and which of them each vocabulary has.

        Their order is that of their stages and of their sections in the file.
        """
        named = self.method_names(schema)
        order = sorted(dict.fromkeys(named), key=lambda text: parse_method(text).last)
        return order, [order.index(text) for text in named]

    def sites(self, dataset: Dataset, budgets: Sequence[int] | None) -> list[tuple[Method, Site]]:
        """Each method, with what it is to embed in its share of the bytes."""
        methods, choices = self.methods(dataset.schema)
        vocabulary = dataset.owned
        sites = []
        has_side = dataset.catalogue is not None and dataset.catalogue.features is not None
        for at, method in enumerate(map(parse_method, methods)):
            vocabs = [vocab for vocab, choice in enumerate(choices) if choice == at]
            own = vocabulary if len(methods) == 1 else vocabulary.select(vocabs)
            histories = []
            for vocab, (items, offsets) in histories_of(dataset) if method.history else ():
                if vocab in vocabs:
                    shift = own.starts[vocabs.index(vocab)] - vocabulary.starts[vocab]
                    histories.append(Ragged(items + shift, offsets))
            budget = None if budgets is None else budgets[at]
            site = Site(own, self.width, self.min_count, budget, histories, self.width * has_side)
            if dataset.sharded:
                site = ShardSite(**vars(site), world=dataset.world)
            if method.takes_bases:
                bases = {at: dataset.bases[v] for at, v in enumerate(vocabs) if v in dataset.bases}
                site = replace(site, bases=bases)
            sites.append((method, site))
        return sites

    @property
    def width(self) -> int:
        """Floats per ID."""
        return self.dim + (self.model == RETRIEVER or backbone_named(self.model).has_linear)

    def head(self, schema: Schema) -> Head:
        """An untrained backbone."""
        shape = Shape(schema.layout, self.dim, self.hidden, objective_of(schema).outputs)
        return Head(backbone_named(self.model)(shape))

    def __str__(self) -> str:
        dim = f", dim {self.dim}" if self.dim else ""
        hidden = f", hidden {','.join(map(str, self.hidden))}" if self.hidden else ""
        return f"{self.model}{dim}{hidden}, l2 {self.l2:g}"
