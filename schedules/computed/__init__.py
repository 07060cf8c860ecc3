"""GEMMs whose operands are expressions of loads."""

from ..core.registry import Part

COMPUTED_TEMPLATES: tuple[Part, ...] = ()
