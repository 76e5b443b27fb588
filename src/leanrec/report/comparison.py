"""Training each method at each budget, and measuring it on rows that none of its choices saw."""

import json
import logging
import os
import re
import shlex
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from leanrec.budget.plan import methods
from leanrec.budget.variants import seen_by
from leanrec.dataset.dataset import Dataset
from leanrec.dataset.joins.keeping import keep
from leanrec.errors import BudgetError, DataError, OptionError, extra
from leanrec.features.examples import Examples
from leanrec.features.schema import Schema
from leanrec.features.side_tables import joined
from leanrec.host.torch_defaults import usual_defaults
from leanrec.io.paths import check_output, patterns
from leanrec.io.sources import Source
from leanrec.model import open_engine
from leanrec.modelfile import config
from leanrec.modelfile.accounts import accounts
from leanrec.objectives.inference import check_varied
from leanrec.ops.hardware import choose_device
from leanrec.ops.threads import threads
from leanrec.options import TrainOptions, comma_separated
from leanrec.pipeline.build import fit_dataset, read
from leanrec.progress import notes
from leanrec.report.measures import FREQUENT, familiarity, measure
from leanrec.runtime.evaluation import labelled_rows
from leanrec.sizes import format_size, parse_size
from leanrec.storage import outputs
from leanrec.storage.atomic import replacing
from leanrec.stores import as_path, shown
from leanrec.training.checkpoint.stages import StageCache
from leanrec.training.staged import Run

_EMBEDDINGS = ("auto", "table", "hash")

_log = logging.getLogger(__name__)


def _names(embeddings: str | Sequence[str] | None) -> list[str]:
    """A comma starts another method, unless an option follows it, as in `dhe:depth=3,width=8`."""
    if isinstance(embeddings, str):
        embeddings = re.split(r",(?![^,:]*=)", embeddings)
    return list(dict.fromkeys(name.strip() for name in embeddings or _EMBEDDINGS if name.strip()))


def _halves(dataset: Dataset, seed: int) -> tuple[Dataset, Examples]:
    """The dataset with half of its validation rows, and the other half as keys."""
    strata = dataset.objective.high(dataset.valid.labels)
    random = np.random.default_rng(seed)
    if np.bincount(strata, minlength=2).min() < 2:
        raise DataError("The validation rows need two of each class. Give more rows, or --test.")
    order = np.lexsort((random.random(len(strata)), strata))
    choosing, measuring = (dataset.valid.take(np.sort(order[at::2])) for at in (0, 1))
    keys = measuring.translate(dataset.vocabulary.keys)
    return replace(dataset, valid=choosing, held_out=None), keys


def _read(test: Any, dataset: Dataset, options: TrainOptions) -> Examples:
    """The test rows, as keys."""
    schema = dataset.schema
    names = [*schema.names, *schema.label_names, *filter(None, [options.weight])]
    commas = schema.commas_with(options.weight)
    source = Source(test, names, options, schema.labels[0].name, schema.header, commas=commas)
    decimal = options.decimal or schema.decimal
    tables = keep(dataset, (), False, 1).side_tables
    parts = [
        replace(
            schema.encode(joined(tables, rows.inputs), None),
            labels=rows.labels,
            weights=rows.weights,
        )
        for rows in labelled_rows(schema, source, options.weight, decimal)
    ]
    if not parts:
        raise DataError(f"There are no rows in {source.where}.")
    rows = Examples.join(parts)
    check_varied(dataset.objective, rows.labels, "test", "Give other rows as --test.")
    return rows


def command(data: Any, options: TrainOptions) -> str:
    """The `leanrec train` line for these options, quoted for a shell."""
    given = config.settings(options) | config.paths(options)
    dropped = [name for name in options.drop if name not in (options.fold or ())]
    given["cross"] = [list(pair) for pair in (*options.cross, *options.crossed)]
    given["ignore"] = [*options.ignore, *dropped]
    words = ["leanrec", "train", *(map(shown, patterns(data)) if patterns(data) else ["DATA"])]
    for table in given.pop("join", ()):
        words += ["--join", table]
    for name, value in given.items():
        if isinstance(value, list):
            value = ",".join(":".join(one) if isinstance(one, list) else str(one) for one in value)
        if value != "" and name not in ("crossed", "drop", "optimism", "columns"):
            words += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join([*words, "--out", "model.leanrec"])


def _one(
    dataset: Dataset, base: Schema, test: Examples, options: TrainOptions, run: Run, data: Any
) -> dict[str, Any]:
    _log.info("Training %s at %s.", options.embedding, format_size(options.budget or 0))
    start = time.perf_counter()
    read_before = run.stage_cache.spared
    built = fit_dataset(dataset, options, run)
    seconds = time.perf_counter() - start + run.stage_cache.spared - read_before
    engine = open_engine(built.data, "The new model", "cpu")
    model = engine.model
    raw = engine.raw_of_keys(seen_by(model.schema, model.counters, base, test))
    # The test rows are sampled as the training rows were.
    raw = raw - np.log(options.negative_rate)
    return {
        "embedding": options.embedding,
        "budget": options.budget,
        "bytes": len(built.data),
        "seconds": seconds,
        **measure(dataset.objective, test, raw, familiarity(dataset, test)),
        **accounts(model, len(built.data)),
        "recipe": model.recipe.model_dump(mode="json"),
        "command": command(data, built.options),
    }


@usual_defaults()
def compare(
    data: Any,
    label: str | Sequence[str] | None = None,
    *,
    budgets: str | Sequence[str | int],
    embeddings: str | Sequence[str] | None = None,
    test: Any = None,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train each of `embeddings` at each of `budgets`, with the options of `train`.

    Models are measured on `test`, or else on half of the validation rows, which no choice then
    sees. With `out`, the result is also written as that HTML page, and as JSON beside it.
    """
    given = TrainOptions.parse(label=label, **options)
    if given.user or given.item or given.checkpoint:
        raise OptionError("`compare` takes labelled rows, and keeps no checkpoint.")
    if not (sizes := sorted(set(map(parse_size, comma_separated(budgets))))):
        raise OptionError("Give --budgets, such as 20KB,40KB.")
    each = [given.model_copy(update={"embedding": name}) for name in _names(embeddings)]
    continuous = [methods(one)[0].continuous for one in each]
    if page := as_path(out) if out else None:
        with extra("report"):
            from leanrec.pages.comparison import render
        if page.suffix.lower() == ".json":
            raise OptionError("--out names the HTML page. The JSON is written beside it.")
        for path, kind in ((page, outputs.PAGE), (page.with_suffix(".json"), outputs.COMPARISON)):
            check_output(path, data, given.valid, *given.join, test, options.get("config"))
            outputs.check_replaces(path, kind)

    models = []
    skipped = []
    with notes(not given.quiet), threads(given.threads), tempfile.TemporaryDirectory() as folder:
        dataset = read(data, given, continuous=any(continuous))
        if test is None:
            dataset, rows = _halves(dataset, given.seed)
        else:
            rows = _read(test, dataset, given)
        # The stage cache lets one teacher serve every budget.
        run = Run(choose_device(given.device), given.seed, StageCache(Path(folder), midway=False))
        for one, numbers in zip(each, continuous, strict=True):
            own = dataset if numbers else dataset.without_numbers()
            for budget in sizes:
                sized = one.model_copy(update={"budget": budget})
                try:
                    models.append(_one(own, dataset.schema, rows, sized, run, data))
                except (BudgetError, OptionError) as error:
                    skipped.append(
                        {"embedding": one.embedding, "budget": budget, "reason": str(error)}
                    )
    if not models:
        raise OptionError(f"No model could be trained. {skipped[-1]['reason']}")
    by_auc = dataset.objective.recorded == ["auc", "log_loss"]
    best = min(models, key=lambda m: (round(-m["auc"] if by_auc else m["loss"], 4), m["bytes"]))
    result = {
        "label": ",".join(dataset.schema.label_names),
        "metric": dataset.objective.recorded[0],
        "training_rows": dataset.rows,
        "measured_rows": len(rows),
        "measured_on": "half of the validation rows" if test is None else "the test rows",
        "models": models,
        "skipped": skipped,
        "best": models.index(best),
        "command": best["command"],
    }
    if page:
        texts = {
            page: render(result, dataset.objective, FREQUENT),
            page.with_suffix(".json"): json.dumps(result, indent=2),
        }
        for path, text in texts.items():
            with replacing(path) as stream:
                stream.write(text.encode())
    return result
