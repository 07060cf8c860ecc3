"""The families of a mixture of experts: the whole layer, one product with indexed matrices, and a gradient."""

from ..core.registry import Part
from .gradient.template import GRADIENT_TEMPLATES
from .indexed.template import INDEXED_TEMPLATES
from .problem import Experts
from .template import BLACKWELL_EXPERTS, HOPPER_EXPERTS

__all__ = ["EXPERT_TEMPLATES", "Experts"]

EXPERT_TEMPLATES: tuple[Part, ...] = (HOPPER_EXPERTS, BLACKWELL_EXPERTS, *INDEXED_TEMPLATES, *GRADIENT_TEMPLATES)
