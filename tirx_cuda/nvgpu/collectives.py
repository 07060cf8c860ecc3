"""Reductions and scans across threads: by shuffles in a warp, and through shared memory in a CTA and a cluster."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T
from tvm.tirx.script.builder import frame

from ..enums.nvvm import NVVMMemorySpace, ShflKind
from ..errors import InvalidArgumentError
from ..workarounds import Piece
from .cta import Cta
from .packing import load_shared
from .statements import Expr, assign, cast, nvvm, variable, when
from .tiles import size_of

Combine = Callable[[Expr, Expr], Expr]
"""An associative and commutative operation."""


def shuffle(value: Expr, lane: Expr, kind: ShflKind, width: int = 32) -> Expr:
    """`shfl_sync` of a value of 32 or 64 bits, in a new variable."""
    dtype = str(value.ty.dtype)
    if value.ty.dtype.bits == 32:
        return variable(nvvm.shfl_sync(value, lane, kind=kind, width=width), "other")
    bits, shift = variable(T.reinterpret("uint64", value), "bits"), cast(32, "uint64")
    low, high = (cast(shuffle(cast(half, "uint32"), lane, kind, width), "uint64") for half in (bits, bits >> shift))
    return variable(T.reinterpret(dtype, low | high << shift), "other")


def butterfly(values: Sequence[Expr], combines: Sequence[Combine], lane_masks: Sequence[int]) -> list[Expr]:
    """Combine each value over the lanes whose numbers differ only in those bits, into new variables."""
    totals = [variable(value, "total") for value in values]
    for mask in lane_masks:
        for total, combine in zip(totals, combines, strict=True):
            assign(total, combine(total, shuffle(total, mask, ShflKind.bfly)))
    return totals


@dataclass(frozen=True)
class ThreadGroup(Piece):
    """Divides a CTA into groups of `size` threads that lie `stride` apart.

    All threads of the CTA must call each method together. Values have 32 or 64 bits, and each has its own operation.
    They are combined in a fixed order, so every thread gets the same bits on every run.
    """

    cta: Cta
    size: int
    stride: int = 1

    def __post_init__(self) -> None:
        span = self.size * self.stride
        if (
            min(self.size, self.stride) < 1
            or self.cta.threads % span
            or any(32 % n and n % 32 for n in (span, self.stride))
        ):
            raise InvalidArgumentError(
                f"The group has {self.size} threads that lie {self.stride} apart. The stride, and its product with the "
                f"size, must each divide 32 or be a multiple of it, and the product must divide {self.cta.threads}."
            )

    @property
    def rank(self) -> Expr:
        """The thread's place in its group."""
        return cast(self._thread // self.stride % self.size, "int32")

    @property
    def index(self) -> Expr:
        """The group's place in the CTA."""
        return cast(self._thread // (self.size * self.stride) * self.stride + self._thread % self.stride, "int32")

    @property
    def count(self) -> int:
        """The number of groups in the CTA."""
        return self.cta.threads // self.size

    @property
    def _thread(self) -> Expr:
        return cast(self.cta.thread, "uint32")

    @property
    def _lanes(self) -> int:
        """The number of a group's threads in one warp."""
        return min(self.size, max(1, 32 // self.stride))

    @property
    def _distances(self) -> list[int]:
        return [1 << power for power in range(self._lanes.bit_length() - 1)]

    def reduce(self, values: Sequence[Expr], combines: Sequence[Combine]) -> list[Expr]:
        """Combine each value over the group. All its threads get the result."""
        totals = butterfly(values, combines, [distance * self.stride for distance in self._distances])
        return _folded(self._of_each_warp(totals), combines)

    def scan(
        self, values: Sequence[Expr], combines: Sequence[Combine], identities: Sequence[Expr]
    ) -> tuple[list[Expr], list[Expr]]:
        """Return the exclusive prefix of each value by rank, and its total over the group."""
        lane, width = variable(self.rank % self._lanes, "lane"), min(32, self._lanes * self.stride)
        running = [variable(value, "running") for value in values]
        for distance in self._distances:
            for value, combine in zip(running, combines, strict=True):
                lower = shuffle(value, distance * self.stride, ShflKind.up, width)
                assign(value, T.Select(lane >= distance, combine(lower, value), value))
        before = list(identities)
        if self._lanes > 1:
            lower = [shuffle(value, self.stride, ShflKind.up, width) for value in running]
            before = [T.Select(lane > 0, *pair) for pair in zip(lower, identities, strict=True)]
        if self._lanes == self.size > 1:
            last = cast(self._thread % self.stride, "int32") + width - self.stride
            running = [shuffle(value, last, ShflKind.idx, width) for value in running]
        parts = self._of_each_warp(running)
        earlier = prefixes(parts, self.rank // self._lanes, combines, identities)
        exclusive = [
            variable(combine(*pair), "before") for combine, *pair in zip(combines, earlier, before, strict=True)
        ]
        return exclusive, _folded(parts, combines)

    def _of_each_warp(self, values: Sequence[Expr]) -> list[list[Expr]]:
        """Exchange the values through shared memory, and return that of the group's last thread in each warp."""
        warps = self.size // self._lanes
        if warps == 1:
            return [[value] for value in values]
        first = variable(self.index // self.stride * (warps * self.stride) + self.index % self.stride, "slot")
        buffers = [_scratch(self.count * warps, value) for value in values]
        if _is_in_loop():  # the last iteration's reads come first
            self.cta.sync_threads()
        with when(self._lanes == 1 or self.rank % self._lanes == self._lanes - 1):
            for buffer, value in zip(buffers, values, strict=True):
                assign(buffer[first + self.rank // self._lanes * self.stride], value)
        self.cta.sync_threads()

        def read(buffer: Expr) -> Iterator[Expr]:
            dtype = str(buffer.dtype)
            vector = math.gcd(warps, 16 // size_of(dtype)) if self.stride == 1 else 1
            for warp in range(0, warps, vector):
                yield from load_shared(buffer.ptr_to([first + warp * self.stride]), vector, dtype)

        return [list(read(buffer)) for buffer in buffers]

    def across_cluster(self, values: Sequence[Expr]) -> list[list[Expr]]:
        """Exchange values that are uniform in a group, and return that of the same group in each CTA by rank."""
        if self.cta.cluster == 1:
            return [[value] for value in values]
        buffers = [_scratch(self.count, value) for value in values]
        if _is_in_loop():
            self.cta.sync()
        # If the index were first computed in the branch, NVRTC 13.2 would take its division for exact in all threads.
        index = variable(self.index, "group")
        with when(self.rank == 0):
            for buffer, value in zip(buffers, values, strict=True):
                assign(buffer[index], value)
        self.cta.sync_shared()

        def of_peer(buffer: Expr, rank: int) -> Expr:
            address = nvvm.mapa(buffer.ptr_to([index]), rank)
            return load_shared(address, 1, str(buffer.dtype), NVVMMemorySpace.SharedCluster)[0]

        return [[of_peer(buffer, rank) for rank in range(self.cta.cluster)] for buffer in buffers]


def prefixes(
    parts: Sequence[Sequence[Expr]], count: Expr, combines: Sequence[Combine], identities: Sequence[Expr]
) -> list[Expr]:
    """For each list of parts, combine the first `count`, which is less than their number."""
    chosen = [
        [identity, *(T.Select(count > at, part, identity) for at, part in enumerate(own[:-1]))]
        for own, identity in zip(parts, identities, strict=True)
    ]
    return _folded([own[1:] or own for own in chosen], combines)


def fold(values: Sequence[Expr], combine: Combine) -> Expr:
    """Combine the values in order, with one statement for each.

    `combine` may repeat an operand, as a maximum that keeps NaNs does, so a nested expression would grow exponentially.
    """
    total = variable(values[0], "total")
    for value in values[1:]:
        assign(total, combine(total, value))
    return total


def _folded(parts: Sequence[Sequence[Expr]], combines: Sequence[Combine]) -> list[Expr]:
    return [fold(own, combine) for own, combine in zip(parts, combines, strict=True)]


def _scratch(count: int, like: Expr) -> Expr:
    return IRBuilder.name("partials", T.alloc_buffer((count,), str(like.ty.dtype), scope="shared", align=16))


def _is_in_loop() -> bool:
    return any(isinstance(block, frame.ForFrame | frame.WhileFrame) for block in IRBuilder.current().frames)
