"""The formats and templates of repacked weights."""

from .core.registry import Part

WEIGHT_ONLY_PARTS: tuple[Part, ...] = ()
