"""Convolution, as an implicit GEMM on the GEMM kernels."""

from .problem import Conv
from .templates import CONV_TEMPLATES

__all__ = ["CONV_TEMPLATES", "Conv"]
