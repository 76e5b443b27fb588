"""Scoring with PyTorch: any layer under any backbone, on any device."""

import numpy as np
import torch

from leanrec.backbones.backbone import Shape, backbone_named
from leanrec.backbones.network import Head, Network
from leanrec.features.examples import Examples
from leanrec.host.torch_defaults import usual_defaults
from leanrec.modelfile.contents import ModelFile
from leanrec.modelfile.head import kernel_head
from leanrec.nn import Embedder
from leanrec.nn.mixed import Mixed
from leanrec.nn.quantized import load_weights
from leanrec.nn.side import Side
from leanrec.runtime.engine import FileEngine


def load_network(model: ModelFile) -> Network:
    """The file's network, read-only. Raises ValueError if its parts do not agree."""
    layout = model.schema.layout
    recipe = model.recipe
    backbone = backbone_named(recipe.model)
    with torch.device("meta"):
        head = Head(backbone(Shape(layout, recipe.dim, recipe.hidden, model.objective.outputs)))
    load_weights(head, model.dense)
    embedders = list(map(Embedder.of_stored, model.embedders))
    embedder = Mixed.of(embedders, model.choices)
    side = Side.of_stored(model.side, model.catalogue) if model.side and model.catalogue else None
    width = recipe.dim + backbone.has_linear
    if (
        embedder.shape != (layout.vocabularies, width)
        or backbone.objection(layout)
        or head.backbone.settings != model.dense.get("settings", {})
        or any(part.layer.side_dim not in (0, width if side else 0) for part in embedders)
    ):
        raise ValueError("weights that do not match the columns")
    return Network(embedder, head, side).eval()


class TorchEngine(FileEngine):
    """On the CPU, a backbone that is a simple sum still runs as the kernel engine's does."""

    name = "torch"

    @usual_defaults()
    def __init__(self, model: ModelFile, device: torch.device) -> None:
        super().__init__(model)
        self.network = load_network(model).to(device)
        if self.network.device.type == "cpu":
            self.network.kernel_head = kernel_head(model)

    def raw_of_keys(self, examples: Examples) -> np.ndarray:
        return self.network.raw(examples)

    @usual_defaults()
    @torch.no_grad()
    def embed(self, keys: np.ndarray, starts: np.ndarray) -> np.ndarray:
        asked = torch.from_numpy(keys).to(self.network.device)
        return self.network.embed(asked, starts).cpu().numpy()
