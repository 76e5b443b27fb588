"""The models that turn embedded fields into a raw output, and the network that joins the two."""

from leanrec.backbones import autoint, dcn, deepfm, din, fm, gmf, lr, mlp, pnn, wide_deep  # noqa: F401
from leanrec.backbones.backbone import Backbone, Shape
from leanrec.backbones.network import Network

__all__ = ["Backbone", "Network", "Shape"]
