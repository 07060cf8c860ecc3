"""Tensor-core GEMMs for Apache TVM."""

from .errors import Error

__all__ = ["Error"]
