"""The enums of MLIR's NVVM and LLVM dialects and of LLVM's NVVM intrinsics."""

from . import intrinsics, llvm, nvvm
from .meaning import convert, require

__all__ = ["convert", "intrinsics", "llvm", "nvvm", "require"]
