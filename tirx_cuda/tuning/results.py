"""What `tune` found."""

from dataclasses import dataclass
from typing import Any

from ..schedules import Gemm
from .ranges import Ranges


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One config at one size. `seconds` is a measurement, and `estimated_seconds` is the cost model's."""

    config: Any
    m: int | None = None
    estimated_seconds: float | None = None
    seconds: float | None = None
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """Unless it is `measured`, it is the cost model's ranking, and nothing was stored."""

    problem: Gemm | None  # None for an author's template
    chip: str
    measured: bool
    ranges: Ranges
    trials: tuple[Trial, ...]  # by M, and then best first

    @property
    def config(self) -> Any:
        """The winner. With a symbolic M, that for the most rows."""
        return self.ranges[-1][1]
