"""Each paper's comparison, as Markdown tables of test figures over three seeds.

    python benchmarks/papers.py DATA_FOLDER RESULTS_FOLDER [STUDY ...]

The studies are dhe, quarter, side, pep, darts, residual, local and compact.

Within a comparison every method gets the same grid of L2 values, or the baseline a wider one,
and the choice is made on
validation loss. Results are kept in RESULTS_FOLDER, and a run that was cut short resumes.
"""

import argparse
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
from command import table
from study import Study, cell, mean, priors
from torch import nn

import leanrec
from leanrec.backbones import Backbone

TABLE_BYTES = (6040 + 3706) * 32 * 4
"""A 32-d float32 table for the users and films of MovieLens-1M."""


class OneHotNetwork(Backbone, name="one-hot"):
    """A network on one-hot input. Its first layer is a table as wide as that layer, summed."""

    def __init__(self, shape):
        super().__init__(shape)
        widths = [shape.dim, *shape.hidden, 1]
        steps = [(nn.ReLU(), nn.Linear(*sizes)) for sizes in pairwise(widths)]
        self.tower = nn.Sequential(*(step for pair in steps for step in pair))

    def forward(self, fields):
        return self.tower(fields.stacked().sum(1)).squeeze(1)


def tuned(study, task, grid, **options):
    return study.seeds(task, **options | study.tune(task, grid, **options))


def kilobytes(results):
    return f"{np.mean([result['bytes'] for result in results]) / 1000:,.0f}"


EVENTS = {"dim": 32, "negatives": 2, "batch_size": 16_384, "epochs": 6}
BACKBONES = {
    "GMF": {"model": "gmf"},
    "MLP": {"model": "mlp", "hidden": "64,32", "negatives": 1, "batch_size": 8192},
}
DHE = "dhe:bits=32,imitate=400"


def popularity(study):
    """What the model gives a user that it does not know."""
    task = study.task("ml1m-events")
    model = leanrec.train(task.rows, **task.options, model="lr", l2=0, epochs=1, quiet=True)
    test, seen = (
        rows.set_column(0, "user_id", [-rows["user_id"].to_numpy()])
        for rows in (task.test, task.exclude)
    )
    return model.evaluate(test, exclude=seen)


def dhe(study):
    grid, task = priors(3, 10), "ml1m-events"

    def figures(results):
        return f"{cell(results)} / {mean(results, 'ndcg@10'):.3f}"

    def rows(options):
        chosen = study.tune(task, grid, **options, embedding="table")
        full = study.seeds(task, **options, **chosen, embedding="table")
        yield f"32-d table, {kilobytes(full)} KB", "", figures(full), ""
        packed = study.seeds(task, **options, **chosen, embedding="table:bits=8")
        yield "32-d table, int8", "", figures(packed), ""
        # The budgets are for the embedding: the rest of the file comes on top.
        rest = sum(full[0]["parts"][part] for part in ("dense", "catalogue", "header"))
        budgets = [TABLE_BYTES // share + round(rest, -3) for share in (2, 4, 8)]
        # Its L2 acts on the table that it imitates, so it takes that table's.
        yield (
            "dhe",
            *(
                figures(study.seeds(task, **options, **chosen, embedding=DHE, budget=size))
                for size in budgets
            ),
        )
        for name in ("hash", "bloom", "hashemb", "hybrid", "qr"):
            own = options | {"embedding": f"{name}:bits=32"}
            own |= study.tune(task, grid, **own, budget=budgets[1])
            yield name, *(figures(study.seeds(task, **own, budget=size)) for size in budgets)

    for name, backbone in BACKBONES.items():
        table(
            f"Test AUC / NDCG@10 with {name}",
            ["Embedding", "1/2", "1/4", "1/8"],
            rows(EVENTS | backbone),
        )
    print("\nPopularity: {auc:.4f} / {ndcg@10:.3f}".format_map(popularity(study)))


def quarter(study):
    """DHE's longer fits under GMF, in a quarter of the table's bytes, on one seed."""
    ways = {
        "The labels": (
            "dhe:bits=32,imitate=0,width=95",
            {"batch_size": 262_144, "epochs": 60, "lr": 0.01},
        ),
        "A table": ("dhe:depth=8,hashes=320,bits=32,imitate=2000,width=82", {}),
        "A table, with 8-bit weights": ("dhe:bits=8,imitate=400,width=188", {}),
    }

    def rows():
        for name, (embedding, more) in ways.items():
            options = EVENTS | {"model": "gmf", "embedding": embedding, "seed": 0, "threads": 1}
            result = study.tested("ml1m-events", 3, **options | more)
            figures = f"{result['test']['auc']:.4f}", kilobytes([result])
            yield name, embedding, *figures, f"{result['cpu_seconds']:.0f}"

    table("GMF", ["Learned from", "Embedding", "Test AUC", "KB", "CPU seconds"], rows())


def side(study):
    options = {
        "model": "gmf",
        "dim": 16,
        "negatives": 2,
        "batch_size": 4096,
        "prior": 4,
        "epochs": 5,
    }

    def rows():
        for embedding in ("dhe:bits=32,imitate=200,width=64", "adaptive", "hash"):
            without, given = (
                study.seeds("beauty-cold", **options, embedding=embedding, side=side)
                for side in (False, True)
            )
            yield embedding, cell(without), cell(given), kilobytes(given)

    headings = ["Embedding", "Without side features", "With them", "KB"]
    table("AUC among items that were held out of training", headings, rows())


def pep(study):
    grid, epochs = priors(6, 15), {"fm": 10, "deepfm": 10, "autoint": 5}

    def settings(model):
        hidden = {"deepfm": {"hidden": "32,16"}, "autoint": {"hidden": "16"}}.get(model, {})
        return {"model": model, "dim": 32, "batch_size": 4096, "epochs": epochs[model], **hidden}

    def rows():
        for model in epochs:
            pruned = tuned(study, "ml1m", grid, **settings(model), embedding="pep")
            equal = settings(model) | {"budget": round(pruned[0]["bytes"], -3)}
            columns = (
                tuned(study, "ml1m", grid, **settings(model), embedding="table"),
                pruned,
                tuned(study, "ml1m", grid, **equal, embedding="magnitude:bits=32"),
                tuned(study, "ml1m", grid, **equal | {"dim": 4}, embedding="table:bits=32"),
            )
            yield model, *(f"{cell(results)} ({kilobytes(results)} KB)" for results in columns)

    table("Test AUC on ml1m", ["Model", "32-d table", "pep", "magnitude", "4-d table"], rows())

    best = settings("deepfm") | study.tune("ml1m", grid, **settings("deepfm"), embedding="pep")
    train = pq.read_table(study.data / "ml1m" / "train.parquet")
    bands = (2, 30, 100, 300, 1000, np.inf)

    def granularities():
        for name in ("global", "dimension", "feature", "feature-dimension"):
            embedding = "pep" if name == "feature-dimension" else f"pep:granularity={name}"
            results = study.seeds("ml1m", **best, embedding=embedding)
            model, counts, kept = leanrec.load(results[0]["model"]), [], []
            for column in ("user_id", "movie_id"):
                ids, times = np.unique(train[column], return_counts=True)
                vectors, default = model.embeddings(column, ids), model.embeddings(column, [-1])
                kept.append(np.count_nonzero(vectors, 1) * (vectors != default).any(1))
                counts.append(times)
            band, kept = np.digitize(np.concatenate(counts), bands), np.concatenate(kept)
            yield name, cell(results), *(f"{kept[band == b].mean():.1f}" for b in range(1, 6))

    headings = ["2-29", "30-99", "100-299", "300-999", "1,000 or more"]
    title = "DeepFM by granularity, and the dimensions kept by users and films with so many rows"
    table(title, ["Granularity", "AUC", *headings], granularities())


def cpu_seconds(results):
    return np.median([result["cpu_seconds"] for result in results])


def darts(study):
    """PEP beside its main baseline, at the bytes that PEP takes with a tenth of the weights."""
    grid = priors(6, 15)
    options = {"model": "deepfm", "dim": 32, "hidden": "32,16", "batch_size": 4096, "epochs": 10}
    plain = tuned(study, "ml1m", grid, **options, embedding="table")
    pruned = tuned(study, "ml1m", grid, **options, embedding="pep")
    budget = round(pruned[0]["bytes"], -3)
    found = {
        "table": plain,
        "pep": pruned,
        "darts": tuned(study, "ml1m", grid, **options, embedding="darts"),
        "darts, in pep's bytes": tuned(
            study, "ml1m", grid, **options, embedding="darts:bits=32", budget=budget
        ),
    }
    rows = (
        (name, cell(results), kilobytes(results), f"{cpu_seconds(results):.1f}")
        for name, results in found.items()
    )
    table("DeepFM on ml1m", ["Embedding", "Test AUC", "KB", "CPU seconds"], rows)


def compact(study):
    """One fit of each method in 32 KB, on one seed. Nothing is searched for."""

    def rows():
        for name in ("auto", "pep", "pq", "darts", "robe", "tt", "hash"):
            result = study.tested("ml1m", 12, embedding=name, model="deepfm", budget="32KB", seed=0)
            figures = f"{result['test']['auc']:.4f}", kilobytes([result])
            yield name, *figures, f"{result['cpu_seconds']:.1f}"

    table("DeepFM on ml1m in 32 KB", ["Embedding", "Test AUC", "KB", "CPU seconds"], rows())


def residual(study):
    aggregates = ("average", "gcn", "attention")
    options, batches = {"dim": 16, "hidden": "64,32"}, {"pnn": 2048, "mlp": 4096, "din": 4096}
    names = {name: f"residual:aggregate={name}" for name in aggregates}

    def run(task, model, embedding):
        grid = priors(10, 30, 90, 270) if embedding == "table" else priors(10, 30)
        return tuned(
            study,
            task,
            grid,
            **options,
            batch_size=batches[model],
            model=model,
            embedding=embedding,
        )

    def best(model):
        def loss(name):
            return np.mean([r["valid"]["log_loss"] for r in run("beauty", model, names[name])])

        return min(aggregates, key=loss)

    def rows():
        for model in ("pnn", "mlp", "din"):
            results = {name: run("beauty", model, names[name]) for name in aggregates}
            plain = run("beauty", model, "table")
            gain = f"{mean(results[best(model)]) - mean(plain):+.4f} ({best(model)})"
            yield model, cell(plain), *map(cell, results.values()), gain

    table("Test AUC on beauty", ["Model", "table", *aggregates, "Gain of the best"], rows())

    def shares():
        for share in (0.25, 0.5):
            plain, ours = (run(f"beauty@{share}", "pnn", e) for e in ("table", names[best("pnn")]))
            yield share, cell(plain), cell(ours), f"{mean(ours) - mean(plain):+.4f}"

    table("PNN with a share of the rows", ["Share", "table", "residual", "Gain"], shares())


LOCAL_MODELS = {
    "LR": {"embedding": "table", "model": "lr"},
    "LC-DNN": {"embedding": "local", "model": "mlp", "hidden": "16"},
    "LC-W&D": {"embedding": "local", "model": "wide-deep", "hidden": "16"},
    "One-hot network": {"embedding": "table", "model": "one-hot", "dim": 256, "hidden": "128"},
}


def local(study):
    def rows():
        for task in ("ml1m", "frappe"):
            for name, options in LOCAL_MODELS.items():
                results = tuned(study, task, priors(1.5, 6), **options, batch_size=4096)
                report = leanrec.load(results[0]["model"]).inspect()
                inputs = sum(column["ids"] + 1 for column in report["columns"].values())
                recipe, fields = report["recipe"], len(report["columns"])
                first = inputs * max(recipe["dim"], 1)
                first += fields * recipe["hidden"][0] if name.startswith("LC") else 0
                yield task, name, cell(results), f"{first:,}", kilobytes(results)

    table("Test AUC", ["Data", "Model", "AUC", "First-layer weights", "KB"], rows())


STUDIES = {
    study.__name__: study for study in (dhe, quarter, side, pep, darts, residual, local, compact)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("results")
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    arguments = parser.parse_args()
    for name in arguments.studies:
        STUDIES[name](Study(arguments.data, arguments.results))
