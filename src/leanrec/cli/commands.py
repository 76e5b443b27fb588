"""The commands. Each imports what it needs when it runs, so that help is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

import leanrec
from leanrec.cli import show
from leanrec.cli.flags import Discreet, with_flags
from leanrec.cli.process import reconfigure_stdout
from leanrec.errors import OptionError, extra
from leanrec.host.threads import set_for_process
from leanrec.keywords import CompareKeywords
from leanrec.options import UPDATE_OPTIONS, FileOptions, TrainOptions, comma_separated
from leanrec.progress import notes
from leanrec.sizes import parse_size
from leanrec.storage.outputs import check_no_model
from leanrec.stores import Location, as_path

app = typer.Typer(
    cls=Discreet,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Data = Annotated[list[str], typer.Argument(metavar="DATA", help="A file, a folder or a glob.")]
ModelPath = Annotated[Any, typer.Argument(metavar="MODEL", parser=as_path, help="A model file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Seen = Annotated[
    str | None, typer.Option(metavar="DATA", help="Events whose items are left out for their user.")
]
Earlier = Annotated[
    str | None,
    typer.Option(metavar="DATA", help="Events from which each user's history is read."),
]
Candidates = Annotated[
    str | None, typer.Option(metavar="IDS", help="Choose among these comma-separated items.")
]
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="COL=VALUE", help="Only items with this value in a column of --items."),
]
RowsOut = Annotated[
    Any,
    typer.Option(
        metavar="FILE",
        parser=as_path,
        help="A .csv, .tsv, .jsonl or .parquet file, and not stdout.",
    ),
]
Keep = Annotated[
    list[str] | None, typer.Option(metavar="COLS", help="Columns to copy beside the scores.")
]
Device = Annotated[str | None, typer.Option(help=TrainOptions.model_fields["device"].description)]
Threads = Annotated[int | None, typer.Option(min=1, max=1024, help="Processor threads to use.")]


def _column(purpose: str) -> Any:
    return typer.Option(metavar="COL", help=purpose)


def _load_model_file(path: Location, device: str | None = "cpu") -> "leanrec.Model":
    model = leanrec.load(path, device)
    if not isinstance(model, leanrec.Model):
        raise OptionError(f"{path} is an export, which only scores. Use the model file.")
    return model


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
    budget: Annotated[str, typer.Option(metavar="SIZE", help="Each model's budget.")] = "50KB",
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="A new folder in which to keep the files.")
    ] = None,
) -> None:
    """Generate a click log and a shop's events, and train a small model on each."""
    from leanrec.cli.demo import run_demo

    run_demo(rows, budget, out and Path(as_path(out)))  # which refuses a store


@app.command()
@with_flags(TrainOptions.model_fields)
def train(
    data: Data,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="The same options as TOML.")
    ] = None,
    **given: Any,
) -> None:
    """Train the most accurate model that fits the budget."""
    options = TrainOptions.parse(config, **given)  # mistakes are told before the long import
    if options.out is None:
        raise OptionError("Name the model file to write with --out.")
    _report(leanrec.train(data, config=config, **given, distributed=True), options.out)


def _report(model: "leanrec.Model", out: Location) -> None:
    from leanrec.distributed.group import launched

    if not launched().rank:
        show.trained(model.inspect(), out)


@app.command()
@with_flags(UPDATE_OPTIONS)
def update(
    checkpoint: Annotated[
        str,
        typer.Argument(metavar="CHECKPOINT", help="The folder of a finished `train --checkpoint`."),
    ],
    data: Data,
    **given: Any,
) -> None:
    """Learn from new rows with the recipe already chosen. The checkpoint moves on too."""
    if given["out"] is None:
        raise OptionError("Name the model file to write with --out.")
    _report(leanrec.update(checkpoint, data, **given, distributed=True), as_path(given["out"]))


@app.command()
@with_flags({"label", *CompareKeywords.__annotations__} - {"config"})
def compare(
    data: Data,
    budgets: Annotated[str, typer.Option(metavar="SIZES", help="Such as 20KB,40KB.")],
    out: Annotated[
        Any,
        typer.Option(
            metavar="FILE", parser=as_path, help="The HTML page. The JSON is written beside it."
        ),
    ],
    embeddings: Annotated[
        str | None, typer.Option(metavar="NAMES", help="The methods: by default auto,table,hash.")
    ] = None,
    test: Annotated[
        str | None,
        typer.Option(
            metavar="DATA", help="Rows to measure on, and not half of the validation rows."
        ),
    ] = None,
    as_json: AsJson = False,
    **given: Any,
) -> None:
    """Train several methods at several budgets, and report on them."""

    result = leanrec.compare(
        data, budgets=budgets, embeddings=embeddings, test=test, out=out, **given
    )
    if as_json:
        show.as_json(result)
    else:
        show.comparison(result, out)


@app.command()
@with_flags(FileOptions.model_fields)
def predict(
    model: ModelPath,
    data: Data,
    out: RowsOut = None,
    keep: Keep = None,
    device: Device = None,
    threads: Threads = None,
    **given: Any,
) -> None:
    """Score rows: a column `score`, or one for each output, in the input's order."""
    set_for_process(threads)
    from leanrec.io.scores import write_scores

    loaded = leanrec.load(model, device)
    kept = comma_separated(",".join(keep or ()))
    _prepare_rows(out, data, model)
    with notes(True):
        write_scores(loaded.score_batches(data, kept, **given), [*kept, *loaded.score_columns], out)


def _prepare_rows(out: Location | None, *inputs: Any) -> None:
    from leanrec.io.paths import check_output

    if out:
        check_output(out, *inputs)
        check_no_model(out)
    else:
        reconfigure_stdout(encoding="utf-8")  # rows are data, and must lose no character


@app.command()
@with_flags(FileOptions.model_fields)
def explain(
    model: ModelPath,
    data: Data,
    out: RowsOut = None,
    keep: Keep = None,
    device: Device = None,
    threads: Threads = None,
    **given: Any,
) -> None:
    """Say why each row scores as it does: a baseline and each column's part, which add up."""
    set_for_process(threads)
    from leanrec.io.scores import write_scores

    loaded = _load_model_file(model, device)
    kept = comma_separated(",".join(keep or ()))
    _prepare_rows(out, data, model)
    with notes(True):
        batches = loaded.explain_batches(data, kept, **given)
        write_scores(batches, [*kept, *loaded.explanation_columns], out)


@app.command()
@with_flags(FileOptions.model_fields)
def evaluate(
    model: ModelPath,
    data: Data,
    group: Annotated[str | None, _column("Also give the mean AUC within groups (GAUC).")] = None,
    label: Annotated[str | None, _column("The labels, if they have other names here.")] = None,
    weight: Annotated[str | None, _column("Row weights.")] = None,
    by: Annotated[str | None, _column("Also give the figures by its values, or days.")] = None,
    out: Annotated[
        Any, typer.Option(metavar="FILE", parser=as_path, help="An HTML page of quality and drift.")
    ] = None,
    k: Annotated[int, typer.Option("-k", help="For events: the k of recall@k and NDCG@k.")] = 10,
    events: Earlier = None,
    exclude: Seen = None,
    as_json: AsJson = False,
    device: Device = None,
    threads: Threads = None,
    **given: Any,
) -> None:
    """Measure a model on labelled rows, or on held-out events."""
    set_for_process(threads)

    with notes(True):
        if events is None and exclude is None and k == 10:
            loaded = leanrec.load(model, device)
        else:
            loaded = _load_model_file(model, device)
            given |= {"events": events, "exclude": exclude, "k": k}
        result = loaded.evaluate(data, group, label=label, weight=weight, by=by, out=out, **given)
    if as_json:
        show.as_json(result)
    else:
        show.evaluation(result, by)


@app.command()
@with_flags(FileOptions.model_fields)
def recommend(
    model: ModelPath,
    user: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="A user. Repeat it for more.")
    ] = None,
    history: Annotated[
        str | None, typer.Option(metavar="IDS", help="A user's or a session's items, oldest first.")
    ] = None,
    events: Earlier = None,
    k: Annotated[int, typer.Option("-k", help="How many items for each user.")] = 10,
    exclude: Seen = None,
    candidates: Candidates = None,
    where: Where = None,
    out: RowsOut = None,
    as_json: AsJson = False,
    device: Device = None,
    threads: Threads = None,
    **given: Any,
) -> None:
    """The best items for users, for a session, or for every user in a log of events."""
    set_for_process(threads)
    from leanrec.io.scores import write_scores
    from leanrec.runtime.recommending.recommender import COLUMNS

    if out and as_json:
        raise OptionError("--json prints. To write JSON Lines, end the name of --out in .jsonl.")
    if out:
        _prepare_rows(out, model, events, exclude)
    loaded = _load_model_file(model, device)
    given |= {"candidates": comma_separated(candidates), "history": comma_separated(history)}
    given |= {"users": user or None, "k": k, "events": events, "exclude": exclude, "where": where}
    with notes(True):
        if as_json:
            show.as_json(loaded.recommend(**given))
        elif out or (events and not user):
            reconfigure_stdout(encoding="utf-8")
            write_scores(loaded.recommend_batches(**given), COLUMNS, out)
        else:
            show.recommendations(loaded.recommend(**given))


@app.command()
def similar(
    model: ModelPath,
    item: Annotated[str, typer.Option(metavar="ID", help="The item to find others like.")],
    k: Annotated[int, typer.Option("-k", help="How many items.")] = 10,
    candidates: Candidates = None,
    where: Where = None,
    as_json: AsJson = False,
    threads: Threads = None,
) -> None:
    """The items that are most like one item, from a model trained on events."""
    set_for_process(threads)

    loaded = _load_model_file(model)
    result = loaded.similar(item, k, candidates=comma_separated(candidates), where=where)
    if as_json:
        show.as_json(result)
    else:
        show.recommendations(result)


@app.command()
def inspect(model: ModelPath, as_json: AsJson = False) -> None:
    """Show what a model is and where its bytes went."""

    result = _load_model_file(model).inspect()
    if as_json:
        show.as_json(result)
    else:
        show.inspection(result)


@app.command()
def export(
    model: ModelPath,
    onnx: Annotated[
        Any, typer.Option(metavar="FILE", parser=as_path, help="The ONNX file to write.")
    ] = None,
    bundle: Annotated[
        Any,
        typer.Option(
            metavar="DIR", parser=as_path, help="A folder that scores with nothing installed."
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(help="The bundle's: wasm (the default), native, or such as aarch64-linux."),
    ] = None,
) -> None:
    """Write a model as a bundle, for browsers, Node, C and plain Python, or as ONNX."""
    from leanrec.io.paths import check_output

    loaded = _load_model_file(model)
    if onnx:
        check_output(onnx, model)
    with notes(True):
        loaded.export(onnx, bundle=bundle, target=target)
    print(f"Saved {' and '.join(str(path) for path in (bundle, onnx) if path)}.")


@app.command()
def serve(
    model: ModelPath,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, any free port.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="Processes that answer requests.")] = 1,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Processor threads for each worker.")
    ] = None,
    token: Annotated[
        str | None,
        typer.Option(envvar="LEANREC_TOKEN", help="The bearer token that requests must send."),
    ] = None,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="Serve other machines without a token.")
    ] = False,
    max_rows: Annotated[int, typer.Option(min=1, help="The most rows in a request.")] = 10_000,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="The largest request.")] = "10MB",
) -> None:
    """Score rows over HTTP. A replaced model file is picked up without a pause."""
    set_for_process(threads, workers)
    with extra("serve"):
        from leanrec.serving.server import Settings, run_server

    settings = Settings(model=model, token=token, max_rows=max_rows, max_body=parse_size(max_body))
    run_server(settings, host, port, workers, no_token)
