"""Attention."""

from ..core.registry import Part

ATTENTION_PARTS: tuple[Part, ...] = ()
