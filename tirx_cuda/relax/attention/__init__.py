"""Attention in Relax: its operators, the pattern of a softmax between two products, and the paged KV cache."""

from .kv_cache import adopt_kv_caches
from .operators import LEGALIZATIONS
from .pattern import AttentionFuser

__all__ = ["LEGALIZATIONS", "AttentionFuser", "adopt_kv_caches"]
