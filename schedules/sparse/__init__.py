"""GEMMs with 2:4 sparse weights."""

from ..core.registry import Part

SPARSE_PARTS: tuple[Part, ...] = ()
