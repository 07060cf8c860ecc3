"""GEMMs whose operands are expressions of loads, which warps evaluate on the way into the stages."""

from .problem import ComputedGemm
from .prologue import Prologue, Source
from .templates import COMPUTED_TEMPLATES

__all__ = ["COMPUTED_TEMPLATES", "ComputedGemm", "Prologue", "Source"]
