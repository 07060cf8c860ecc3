"""GEMMs whose operands are expressions of loads."""

from ..core.registry import Part

COMPUTED_PARTS: tuple[Part, ...] = ()
