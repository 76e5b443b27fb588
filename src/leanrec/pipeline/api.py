"""`train` and `update`: the options checked, a model built, and its file written."""

import os
from pathlib import Path
from typing import Any

from leanrec.distributed.group import launched
from leanrec.errors import OptionError, choices
from leanrec.host.torch_defaults import usual_defaults
from leanrec.io.sources import check_output
from leanrec.model import Model
from leanrec.modelfile import config
from leanrec.options import UPDATE_OPTIONS, TrainOptions
from leanrec.pipeline.build import Built, build, rebuild
from leanrec.progress import notes
from leanrec.storage import outputs


@usual_defaults()
def train(data: Any, label: str | None = None, **options: Any) -> Model:
    """The most accurate model found for a log, within `budget` if one is given.

    `data` is a path, a pandas, Polars or Arrow table, or a list of dicts. The options are those of
    `leanrec train`, with underscores for hyphens; `leanrec.options.TrainOptions` lists them.
    """
    settings = TrainOptions.parse(label=label, **options)
    leads = _prepare(settings, data, options.get("config"))
    with notes(leads and not settings.quiet):
        model = _deliver(build(data, settings), settings, leads)
        if leads and settings.out and (settings.model == "auto" or settings.l2 is None):
            config.save_beside(settings.out, str(model.config))
    return model


@usual_defaults()
def update(checkpoint: str | os.PathLike[str], data: Any, **options: Any) -> Model:
    """The model of a finished `train(checkpoint=...)` after it has also learned from `data`.

    The checkpoint moves on too, ready for the next rows. The recipe stays as it was, so the options
    are only those of `leanrec.options.UPDATE_OPTIONS`.
    """
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - UPDATE_OPTIONS:
        raise OptionError(f"An update has no option {name!r}. {choices(name, UPDATE_OPTIONS)}")
    settings = TrainOptions.parse(**given)
    leads = _prepare(settings, data)
    with notes(leads and not settings.quiet):
        return _deliver(rebuild(Path(checkpoint), data, given), settings, leads, updated=True)


def _prepare(options: TrainOptions, *inputs: Any) -> bool:
    """Check the output before any work. Gives whether this process is the one to write it."""
    leads = not (options.distributed and launched().rank)
    if leads and options.out:
        check_output(options.out, options.valid, options.items, *inputs)
        outputs.check_replaces(options.out, outputs.MODEL)
    return leads


def _deliver(built: Built, options: TrainOptions, leads: bool, updated: bool = False) -> Model:
    model = Model(built.data, device=options.device)
    model.config = config.as_toml(built.options)
    if leads and options.out:
        if updated:
            model.config = config.after_update(options.out, model.config)
        model.save(options.out)
    return model
