"""Quantized layers of other libraries' checkpoints, in the order in which the kernels read them."""

from .packed_weights import PackedWeights
from .repacking import repack

__all__ = ["PackedWeights", "repack"]
