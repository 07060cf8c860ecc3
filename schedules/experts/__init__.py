"""A layer of routed experts."""

from ..core.registry import Part
from .problem import Experts
from .template import BLACKWELL_EXPERTS, HOPPER_EXPERTS

__all__ = ["EXPERT_TEMPLATES", "Experts"]

EXPERT_TEMPLATES: tuple[Part, ...] = (HOPPER_EXPERTS, BLACKWELL_EXPERTS)
