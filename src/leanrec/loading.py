"""`load`: a model file or an exported one, told apart by their first bytes."""

import os
from typing import TYPE_CHECKING, cast

from leanrec.errors import ModelFileError, extra
from leanrec.storage import outputs
from leanrec.stores import as_path, shown

if TYPE_CHECKING:
    from leanrec.model import Model


def load(path: str | os.PathLike[str], device: str | None = None) -> "Model":
    """The model in a file. It scores on the processor's kernels if they can run it.

    Other models use PyTorch, on a GPU if there is one. A `device` such as "cuda" is always used.

    A file that `export` wrote is run by ONNX Runtime on the processor, without PyTorch. It only
    scores: it has no `recommend`, `embeddings`, `inspect`, `export`, `metrics` or `config`.
    """
    name = shown(path)
    try:
        data = as_path(path).expanduser().read_bytes()
    except OSError as error:
        raise ModelFileError(f"Cannot read the model {name}: {error.strerror}.") from error
    if outputs.EXPORT.begins(data):
        with extra("onnxruntime"):
            from leanrec.export.runtime import ExportedModel
        return cast("Model", ExportedModel(data, name))
    from leanrec.model import Model

    return Model(data, name, device)
