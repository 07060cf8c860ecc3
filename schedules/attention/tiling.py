"""`Tiling`: the sizes of one kernel's tiles, and what they ask of shared memory."""

import math
from dataclasses import dataclass

from ...nvgpu.statements import Expr, ceil_div
from .operands import AttentionOperands

STAGING_ROWS, STAGING_BUFFERS = 16, 2  # of each warp that stores
_PANEL = 32  # elements. TMA pads the depths to it with zeros, so that no tile's swizzle is under 64 bytes.
_OTHER_BYTES = 2560  # barriers, and Blackwell's factors


@dataclass(frozen=True)
class Tiling:
    """A tile's rows are `queries` queries, each with `pack` heads that share their keys."""

    problem: AttentionOperands
    rows: int
    keys: int  # in a step of the mainloop
    pack: int
    stages: int  # of K, and as many of V
    storing_warps: int
    query_stages: int = 1

    @property
    def queries(self) -> int:
        return self.rows // self.pack

    @property
    def packs(self) -> int:
        """Of one group of heads. The last may have padding."""
        return int(ceil_div(self.problem.group, self.pack))

    @property
    def depth(self) -> int:
        return int(ceil_div(self.problem.depth, _PANEL) * _PANEL)

    @property
    def value_depth(self) -> int:
        return int(ceil_div(self.problem.value_depth, _PANEL) * _PANEL)

    @property
    def multiplied_depth(self) -> int:
        return int(ceil_div(self.problem.depth, 16) * 16)

    @property
    def chunk(self) -> int:
        """The columns of the output that are stored at a time."""
        return math.gcd(self.value_depth, 64)

    @property
    def box_keys(self) -> int:
        """Those of one copy, which stays within a page."""
        return math.gcd(self.keys, self.problem.page_size or 0)

    @property
    def stage_bytes(self) -> int:
        return 2 * self.keys * (self.depth + self.value_depth)

    @property
    def shared_bytes(self) -> int:
        staging = 2 * self.storing_warps * STAGING_BUFFERS * STAGING_ROWS * self.chunk
        return self.stages * self.stage_bytes + 2 * self.query_stages * self.rows * self.depth + staging + _OTHER_BYTES

    def query_tiles(self, queries: Expr, sequences: Expr) -> Expr:
        """Of each head. Packed sequences get room for any lengths, so some of theirs are empty."""
        if self.problem.query_layout == "packed":
            return queries // self.queries + sequences
        return ceil_div(queries, self.queries) * sequences
