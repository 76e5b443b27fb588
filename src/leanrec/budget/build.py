"""From a raw log to the bytes of a model file."""

import math
from typing import Any

from leanrec.budget import modelfile
from leanrec.budget.modelfile import ModelFile
from leanrec.budget.plan import check_names, plans
from leanrec.budget.search import search
from leanrec.data.corpus import Corpus, read_corpus
from leanrec.kernels.tensors import threads
from leanrec.nn import Site, Table
from leanrec.options import TrainOptions
from leanrec.storage import section
from leanrec.training import metrics
from leanrec.training.calibration import calibrate
from leanrec.training.hardware import choose_device
from leanrec.training.progress import progress
from leanrec.training.recipe import Recipe


def _float32_bytes(corpus: Corpus, recipe: Recipe) -> int:
    """The file of the same network with a plain table."""
    site, table = Site(corpus.dictionary, recipe.width, recipe.min_count, None), Table()
    return modelfile.fixed_bytes(corpus.schema, recipe, 32) + table.claim(
        site, table.sizes(site)[1]
    )


def fit_corpus(corpus: Corpus, options: TrainOptions) -> bytes:
    """The file of the best model found for a log that has been read."""
    plan, fit = search(corpus, plans(corpus, options), options, choose_device(options.device))
    network, recipe, schema = fit.finish().eval(), fit.recipe, corpus.schema
    valid = corpus.valid.translate(corpus.dictionary.keys)
    scale, shift = calibrate(valid.labels, network.logits(valid), valid.weights)
    network.head.rescale(scale, shift + math.log(options.negative_rate))
    parts = (
        modelfile.encode_head(network, plan.dense_bits),
        section.encode(network.embedder.state()),
    )

    # The figures are those of the file, not of the weights that went into it.
    figures = dict.fromkeys(modelfile.RECORDED, 0.0)
    saved = ModelFile.read(modelfile.write(schema, recipe, figures, *parts), "The new model")
    quality = metrics.summary(valid.labels, saved.network.logits(valid), valid.weights)
    figures |= {name: quality[name] or 0 for name in ("rows", "auc", "log_loss")}
    figures |= {"training_rows": len(corpus.train), "float32_bytes": _float32_bytes(corpus, recipe)}
    data = modelfile.write(schema, recipe, figures, *parts)
    if options.budget is not None and len(data) > options.budget:
        raise RuntimeError(f"{recipe.embedding} took more bytes than it claimed")
    return data


def build(data: Any, options: TrainOptions) -> bytes:
    """The file of the best model found for a raw log."""
    check_names(options)
    choose_device(options.device)
    with threads(options.threads):
        with progress("Reading") as advance:
            corpus = read_corpus(data, options.valid, options, advance)
        return fit_corpus(corpus, options)
