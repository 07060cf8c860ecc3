"""A layer of routed experts."""

from ..core.registry import Part

EXPERT_TEMPLATES: tuple[Part, ...] = ()
