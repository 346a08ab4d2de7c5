"""The parts that policies and critics are built from."""

from alf_async.networks.encoders import make_encoder
from alf_async.networks.images import ImageEncoder
from alf_async.networks.layers import StackedMlp, mlp

__all__ = ["ImageEncoder", "StackedMlp", "make_encoder", "mlp"]
