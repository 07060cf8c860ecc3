"""Recognising a matmul in a `PrimFunc` by what it computes."""

from .indices import NoMatch
from .match import Match, match
from .resemblance import resembles_matmul

__all__ = ["Match", "NoMatch", "match", "resembles_matmul"]
