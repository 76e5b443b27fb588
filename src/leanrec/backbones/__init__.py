"""The models that turn embedded fields into a logit, and the network that joins the two."""

from leanrec.backbones import deepfm, fm, lr, mlp
from leanrec.backbones.backbone import Backbone, Shape
from leanrec.backbones.network import Network

__all__ = ["Backbone", "Network", "Shape", "deepfm", "fm", "lr", "mlp"]
