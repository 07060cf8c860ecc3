"""The formats and templates of repacked weights."""

from .core.registry import Part
from .formats.packed_floats import PACKED_FLOATS
from .formats.packed_integers import PACKED_INTEGERS
from .gemm.sm90.packed import HopperPackedTemplate

WEIGHT_ONLY_PARTS: tuple[Part, ...] = (*PACKED_INTEGERS, *PACKED_FLOATS, HopperPackedTemplate())
