"""What a GEMM computes, and the templates that compute it."""

from .blackwell import BlackwellConfig
from .blackwell_split import BlackwellSplitConfig
from .epilogue import Epilogue, Input
from .hopper import HopperConfig
from .int4 import pack_int4
from .portable import PortableConfig
from .problem import Gemm
from .quantization import Quantized, dequantize, pack_scales, quantize
from .quantization_kernels import dequantizer, quantizer
from .split import SplitConfig

__all__ = [
    "BlackwellConfig",
    "BlackwellSplitConfig",
    "Epilogue",
    "Gemm",
    "HopperConfig",
    "Input",
    "PortableConfig",
    "Quantized",
    "SplitConfig",
    "dequantize",
    "dequantizer",
    "pack_int4",
    "pack_scales",
    "quantize",
    "quantizer",
]
