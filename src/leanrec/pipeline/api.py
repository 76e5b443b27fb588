"""`train` and `update`: the options checked, a model built, and its file written."""

import os
from collections.abc import Sequence
from typing import Any, Unpack

from leanrec.distributed.group import launched
from leanrec.errors import OptionError, choices
from leanrec.host import paging
from leanrec.host.torch_defaults import usual_defaults
from leanrec.io.paths import check_output
from leanrec.keywords import TrainKeywords, UpdateKeywords, spelled_out
from leanrec.model import Model
from leanrec.modelfile import config
from leanrec.options import UPDATE_OPTIONS, TrainOptions
from leanrec.pipeline.build import Built, build, rebuild
from leanrec.progress import notes
from leanrec.storage import outputs
from leanrec.stores import as_path


@usual_defaults()
@spelled_out
def train(
    data: Any, label: str | Sequence[str] | None = None, **options: Unpack[TrainKeywords]
) -> Model:
    """The most accurate model found for a log, within `budget` if one is given.

    `data` is a path, a pandas, Polars or Arrow table, or a list of dicts. The options are those of
    `leanrec train`, with underscores for hyphens; `leanrec.options.TrainOptions` describes them.
    `config` is a TOML file of options, which those given here override.
    """
    settings = TrainOptions.parse(label=label, **options)
    writes = _prepare(settings, data, options.get("config"))
    with notes(writes and not settings.quiet), paging.scope():
        model = _deliver(build(data, settings), settings, writes)
        if writes and settings.out and (settings.model == "auto" or settings.l2 is None):
            config.save_beside(settings.out, str(model.config))
    return model


@usual_defaults()
@spelled_out
def update(
    checkpoint: str | os.PathLike[str], data: Any, **options: Unpack[UpdateKeywords]
) -> Model:
    """The model of a finished `train(checkpoint=...)` after it has also learned from `data`.

    The checkpoint moves on too, ready for the next rows. The recipe stays as it was, so the options
    are only those of `leanrec.options.UPDATE_OPTIONS`.
    """
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if unknown := given.keys() - UPDATE_OPTIONS:
        name = min(unknown)
        raise OptionError(f"An update has no option {name!r}. {choices(name, UPDATE_OPTIONS)}")
    settings = TrainOptions.parse(**given)
    writes = _prepare(settings, data)
    with notes(writes and not settings.quiet), paging.scope():
        return _deliver(rebuild(as_path(checkpoint), data, given), settings, writes, updated=True)


def _prepare(options: TrainOptions, *inputs: Any) -> bool:
    """Check the output before any work. Gives whether this process is the one to write it."""
    writes = not (options.distributed and launched().rank)
    if writes and options.out:
        check_output(options.out, options.valid, options.items, *options.join, *inputs)
        outputs.check_replaces(options.out, outputs.MODEL)
    return writes


def _deliver(built: Built, options: TrainOptions, writes: bool, updated: bool = False) -> Model:
    paging.release()
    model = Model(built.data, device=options.device)
    paging.release()
    model.config = config.as_toml(built.options)
    if writes and options.out:
        if updated:
            model.config = config.after_update(options.out, model.config)
        model.save(options.out)
        paging.release()
    return model
