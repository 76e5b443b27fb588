"""One fit of one recipe to labelled rows."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from leanrec.backbones import Network
from leanrec.backbones.lr import LogisticRegression
from leanrec.backbones.network import Head
from leanrec.dataset.dataset import Dataset
from leanrec.nn import Stage
from leanrec.nn.mixed import Mixed
from leanrec.nn.sharded import gathered
from leanrec.nn.side import Side
from leanrec.training.ablation import ablations
from leanrec.training.checkpoint.keys import stage_key
from leanrec.training.checkpoint.shards import TABLE, KeyedRows
from leanrec.training.hooks import FitHooks
from leanrec.training.loader import Loader
from leanrec.training.recipe import Recipe
from leanrec.training.staged import Part, Run, StagedFit
from leanrec.training.warm_start import Anchored, Prior


class Fit(StagedFit):
    """A backbone and its embedders, learning labelled rows."""

    network: Network

    def __init__(
        self, dataset: Dataset, recipe: Recipe, budgets: Sequence[int] | None, run: Run
    ) -> None:
        super().__init__(recipe, budgets, run, dataset.world)
        self.dataset = dataset
        self.soft_labels: tuple[Dataset, list[np.ndarray]] | None = None
        """Once a method asks for them: the rows to train on, and each shard's targets."""
        earlier = len(run.earlier.vectors) if run.earlier else 0
        steps = (recipe.epochs or math.inf) * dataset.rows / recipe.batch_size
        sites = [
            (
                method,
                replace(site, earlier=earlier, steps=steps, bases={} if earlier else site.bases),
            )
            for method, site in recipe.sites(dataset, budgets)
        ]
        self._choices = recipe.methods(dataset.schema)[1]
        with self._seeded(*[0, rank] if (rank := dataset.world.rank) else []):  # shards differ
            self._parts = [Part(method, site, method.build(site)) for method, site in sites]
            head = recipe.head(dataset.schema)
            side = None
            if dataset.catalogue and dataset.catalogue.features:
                side = Side(dataset.catalogue, recipe.width, self.random)
        head.rescale(1, dataset.objective.baseline(dataset.mean_targets))
        if run.earlier:
            head.load_state_dict(run.earlier.head)
        self.initial_head = copy.deepcopy(head)
        embedder = Mixed.of([part.embedder for part in self._parts], self._choices)
        self.network = Network(embedder, head, side)

    @property
    def known_rows(self) -> float:
        """How many rows the model stands on: its own and, in an update, what is left of the old."""
        earlier = self.run.earlier
        dataset = self.dataset
        own = dataset.only_held_out().rows if self.run.resumes else dataset.rows
        return own + (earlier.rows if earlier else 0)

    @property
    def _dense_share(self) -> float:
        """Of the learning rate, for an update's dense weights.

        Nothing anchors them, so a few new rows must not move them as far as all the old ones did.
        """
        old = self.run.earlier.rows if self.run.earlier else 0
        return max(min((self.known_rows - old) / max(old, 1), 1) ** 2, 1e-6)

    @property
    def _penalty(self) -> float:
        """The L2 penalty on the summed loss."""
        return self.recipe.l2 * self.dataset.rows

    def _hooks(self) -> FitHooks:
        return FitHooks(self)

    def _run_linear(self, stage: Stage) -> None:
        network = self.network
        head = network.head
        network.dim = self.recipe.width - 1
        shape = replace(head.backbone.shape, dim=network.dim, hidden=())
        network.head = Head(LogisticRegression(shape))
        network.head.rescale(1, head.bias.detach())
        self._run_stage(stage, math.inf)
        network.head = head
        network.dim = self.recipe.dim

    def _key(self, stage: Stage) -> str:
        shared = self._stage == 1 and stage.kind != "search"  # serves any budget that it suits
        shared &= all(part.method.shares_first_fit for part in self._parts)
        dataset = self.dataset
        rows = self._rows
        weights = self.network.parameters()
        shapes = [rows.whole_shape if rows and w is rows.weight else w.shape for w in weights]
        key = stage_key(
            self.recipe,
            self.run.seed,
            self._stage,
            shapes=shapes if shared else None,
            budgets=self._budgets,
            fields=dataset.schema.fields,
            rows=dataset.rows,
            counter_bytes=len(dataset.counters.encoded) if dataset.counters else None,
            pull=self.run.pull if self.run.earlier else None,
        )
        # How a table is rounded depends on which rank has which rows.
        ranks = dataset.world.size
        return f"ranks {ranks} {key}" if dataset.split and ranks > 1 and not shared else key

    def _agree(self, first: bool) -> None:
        if not self.dataset.sharded:
            super()._agree(first)
        elif first:  # later, the shards have been rounded to one table on every rank
            own = self.network.state_dict()
            if self._parts[0].embedder.world:
                del own[TABLE]
            self.network.load_state_dict(self._world.broadcast(own), strict=False)

    def _begin(self) -> None:
        _, site, embedder = self._parts[0]
        if self.run.earlier:
            linear = self.recipe.width > self.recipe.dim
            self.run.earlier.anchor(embedder, site, self._penalty, linear, self.run.pull)
        if self.dataset.split:
            self._rows = KeyedRows(embedder, site)

    def _task(self, first: bool) -> tuple[Loader, Recipe]:
        dataset, targets = self.soft_labels or (self.dataset, None)
        if first and self.run.resumes:
            dataset = dataset.only_held_out()
        dropout = None if self.soft_labels else self.recipe.dropout
        self._loader = Loader(dataset, self.network, self.seed, self.random, targets, dropout)
        recipe = self.recipe
        if self.run.resumes and not self.soft_labels:
            # The penalty on the summed loss stays as it was.
            recipe = recipe.model_copy(update={"l2": self._penalty / dataset.rows})
        if isinstance(table := getattr(self._parts[0].embedder.layer, "table", None), Anchored):
            recipe = recipe.model_copy(update={"lr": recipe.lr * self._dense_share})
            table.rate = 1 / self._dense_share
        return self._loader, recipe

    def _end(self, first: bool, fisher: torch.Tensor) -> None:
        method, _, embedder = self._parts[0]
        if isinstance(table := getattr(embedder.layer, "table", None), Anchored):
            embedder.layer.table, fisher = table.folded(fisher)
        has_table = not embedder.costly  # DHE can be told to train no table
        if self.run.keep_prior and first and method.updatable and has_table:
            self._keep_prior(fisher)

    def _keep_prior(self, fisher: torch.Tensor) -> None:
        _, site, embedder = self._parts[0]
        self.prior = Prior.of(self.network.head, embedder, site, fisher, self.known_rows)

    def predictions(self) -> list[np.ndarray]:
        """`Loader.predictions`, after the last stage that was run."""
        return self._loader.predictions(self.network.eval())

    def valid_raw(self) -> np.ndarray:
        """The raw outputs of the validation rows, after the last stage that was run."""
        return self._loader.valid_raw(self.network)

    def ablations(self) -> np.ndarray:
        """`[fields, rows]`: about how much some validation rows' loss would rise without each."""
        return ablations(self.network, self.dataset.objective, self._loader.valid, self.valid_raw())

    def finish(self) -> Network:
        """Run the remaining stages, and give the network in the form that is saved."""
        while self.advance():
            pass
        network = self.network.eval().cpu()
        frozen = [method.freeze(gathered(embedder, site)) for method, site, embedder in self._parts]
        return Network(Mixed.of(frozen, self._choices), network.head, network.side).eval()
