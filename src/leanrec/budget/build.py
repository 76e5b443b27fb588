"""From a raw log to the bytes of a model file."""

import math
from typing import Any

from leanrec.budget import modelfile
from leanrec.budget.modelfile import ModelFile
from leanrec.budget.plan import methods, models, plans
from leanrec.budget.search import search
from leanrec.data.corpus import Corpus, read_corpus
from leanrec.data.events import read_events
from leanrec.errors import OptionError
from leanrec.kernels.tensors import threads
from leanrec.nn import Site
from leanrec.nn.table import Table
from leanrec.options import TrainOptions
from leanrec.training import metrics
from leanrec.training.calibration import calibrate
from leanrec.training.hardware import choose_device
from leanrec.training.progress import progress
from leanrec.training.recipe import Recipe, backbone_named


def _float32_bytes(corpus: Corpus, recipe: Recipe) -> int:
    """The file of the same network with a plain table."""
    site = Site(corpus.dictionary, recipe.width, recipe.min_count, None)
    return modelfile.fixed_bytes(corpus, recipe, 32) + Table().claim(site, site.ids)


def read(data: Any, options: TrainOptions) -> Corpus:
    """The log, with what the chosen methods and backbone need of it."""
    chosen, backbones = methods(options), list(map(backbone_named, models(options)))
    with progress("Reading") as advance:
        if options.user or options.item:
            history = any(m.history for m in chosen) or any(b.has_history for b in backbones)
            return read_events(data, options, advance, history)
        if not options.label:
            raise OptionError("Name the column to predict with --label, or give --user and --item.")
        if options.items is not None:
            raise OptionError("--items is for events. Put a labelled row's features in the row.")
        return read_corpus(data, options, advance, any(method.continuous for method in chosen))


def fit_corpus(corpus: Corpus, options: TrainOptions) -> bytes:
    """The file of the best model found for a log that has been read."""
    plan, fit = search(corpus, plans(corpus, options), options, choose_device(options.device))
    network, recipe, schema = fit.finish(), fit.recipe, corpus.schema
    valid = corpus.valid.translate(corpus.dictionary.keys)
    scale, shift = calibrate(valid.labels, network.logits(valid), valid.weights)
    network.head.rescale(scale, shift + math.log(options.negative_rate))
    sections = modelfile.encode(corpus, network, plan.dense_bits)

    # The figures are those of the file, not of the weights that went into it.
    figures = dict.fromkeys(modelfile.RECORDED, 0.0)
    saved = ModelFile.read(modelfile.write(schema, recipe, figures, sections), "The new model")
    quality = metrics.summary(valid.labels, saved.network.logits(valid), valid.weights)
    figures |= {name: quality[name] or 0 for name in ("rows", "auc", "log_loss")}
    figures |= {"training_rows": len(corpus.train), "float32_bytes": _float32_bytes(corpus, recipe)}
    data = modelfile.write(schema, recipe, figures, sections)
    if options.budget is not None and len(data) > options.budget:
        raise RuntimeError(f"{recipe.embedding} took more bytes than it claimed")
    return data


def build(data: Any, options: TrainOptions) -> bytes:
    """The file of the best model found for a raw log."""
    choose_device(options.device)
    with threads(options.threads):
        return fit_corpus(read(data, options), options)
