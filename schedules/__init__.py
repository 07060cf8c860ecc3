"""What a GEMM computes, and the templates that compute it."""

from .epilogue import Epilogue, Input
from .hopper import HopperConfig
from .int4 import pack_int4
from .portable import PortableConfig
from .problem import Gemm
from .split import SplitConfig

__all__ = ["Epilogue", "Gemm", "HopperConfig", "Input", "PortableConfig", "SplitConfig", "pack_int4"]
