"""The commands. Each imports what it needs when it runs, so that help is quick."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import leanrec
from leanrec.cli.flags import with_flags
from leanrec.errors import OptionError
from leanrec.options import FileOptions, TrainOptions, comma_separated

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Data = Annotated[list[str], typer.Argument(metavar="DATA", help="A file, a folder or a glob.")]
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Seen = Annotated[
    str | None, typer.Option(metavar="DATA", help="Events whose items are left out for their user.")
]
Device = Annotated[str | None, typer.Option(help=TrainOptions.model_fields["device"].description)]


def _column(purpose: str) -> Any:
    return typer.Option(metavar="COL", help=purpose)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"leanrec {leanrec.__version__}")
        raise typer.Exit


@app.callback()
def _leanrec(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    """Click and recommendation models that fit a byte budget."""


@app.command()
def demo(
    rows: Annotated[int, typer.Option(min=1000, help="Training rows to generate.")] = 200_000,
    budget: Annotated[str, typer.Option(metavar="SIZE", help="The model's budget.")] = "50KB",
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="A new folder in which to keep the files.")
    ] = None,
) -> None:
    """Generate a click log, train a small model on it, and score new rows."""
    from leanrec.cli.demo import run_demo

    run_demo(rows, budget, out)


@app.command()
@with_flags(TrainOptions)
def train(
    data: Data,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The same options as TOML.")
    ] = None,
    **given: Any,
) -> None:
    """Train the most accurate model that fits the budget."""
    if (out := TrainOptions.parse(config, **given).out) is None:
        raise OptionError("Name the model file to write with --out.")
    from leanrec.cli import show

    show.trained(leanrec.train(data, config=config, **given).inspect(), out)


@app.command()
@with_flags(FileOptions)
def predict(
    model: ModelPath,
    data: Data,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .csv, .tsv, .jsonl or .parquet file, and not stdout."),
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLS", help="Columns to copy beside the scores.")
    ] = None,
    device: Device = None,
    **given: Any,
) -> None:
    """Score rows: a column `score`, in the input's order."""
    from leanrec.data.scores import write_scores
    from leanrec.data.sources import check_output
    from leanrec.training.progress import notes

    loaded, kept = leanrec.load(model, device), comma_separated(",".join(keep or ()))
    if out:
        check_output(out, data, model)
    with notes(True):
        write_scores(loaded.score_batches(data, kept, **given), [*kept, "score"], out)


@app.command()
@with_flags(FileOptions)
def evaluate(
    model: ModelPath,
    data: Data,
    group: Annotated[str | None, _column("Also give the mean AUC within groups (GAUC).")] = None,
    label: Annotated[str | None, _column("The label, if it has another name here.")] = None,
    weight: Annotated[str | None, _column("Row weights.")] = None,
    k: Annotated[int, typer.Option("-k", help="For events: the k of recall@k and NDCG@k.")] = 10,
    exclude: Seen = None,
    as_json: AsJson = False,
    device: Device = None,
    **given: Any,
) -> None:
    """Measure a model on labelled rows, or on held-out events."""
    from leanrec.cli import show
    from leanrec.training.progress import notes

    with notes(True):
        result = leanrec.load(model, device).evaluate(
            data, group, label=label, weight=weight, exclude=exclude, k=k, **given
        )
    print(json.dumps(result, indent=2)) if as_json else show.evaluation(result)


@app.command()
@with_flags(FileOptions)
def recommend(
    model: ModelPath,
    user: Annotated[list[str], typer.Option(metavar="ID", help="A user. Repeat it for more.")],
    k: Annotated[int, typer.Option("-k", help="How many items for each user.")] = 10,
    exclude: Seen = None,
    candidates: Annotated[
        str | None, typer.Option(metavar="IDS", help="Choose among these comma-separated items.")
    ] = None,
    history: Annotated[
        str | None, typer.Option(metavar="IDS", help="The user's latest items, oldest first.")
    ] = None,
    as_json: AsJson = False,
    device: Device = None,
    **given: Any,
) -> None:
    """The best items for users, from a model trained on events."""
    from leanrec.cli import show

    lists = {"candidates": comma_separated(candidates), "history": comma_separated(history)}
    result = leanrec.load(model, device).recommend(user, k, exclude=exclude, **lists, **given)
    print(json.dumps(result, indent=2)) if as_json else show.recommendations(result)


@app.command()
def inspect(model: ModelPath, as_json: AsJson = False) -> None:
    """Show what a model is and where its bytes went."""
    from leanrec.cli import show

    result = leanrec.load(model, "cpu").inspect()
    print(json.dumps(result, indent=2)) if as_json else show.inspection(result)
