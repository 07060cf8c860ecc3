"""The cost model that all GEMM templates share. Its constants, in cost.csv, are fitted to measured times for
Hopper, and to the profiler for Blackwell.
"""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import tvm

from ...backend.chips import Chip, resident_clusters
from ...backend.rates import rates_of, read_constants
from ...nvgpu.statements import ceil_div
from ..core.problem import USUAL_EXTENT
from ..elementwise.expressions import name_of, nodes_of
from .codegen.fused_epilogue import epilogue_operands
from .problem import Gemm

SHARED_RATE = 128  # shared memory's bytes per cycle per SM
_L2_BUS = 64  # the L2's bytes per cycle per SM at which the rates give its power
_SECTOR_BYTES, _SMS_PER_GPC = 32, 16
_INSTRUCTIONS = {"erf": 9, "tanh": 14, "exp": 5, "sigmoid": 9, "log": 20, "pow": 60, "sqrt": 8, "rsqrt": 4}


class Constants(NamedTuple):
    """The fitted constants. Times are in SM cycles."""

    sharpness: float  # the exponent of the smooth maximum in `overlapped`
    memory_sharpness: float  # the same, between the memory system and the SMs
    l2_efficiency: float  # the achieved fraction of the profiler's L2 bandwidth
    dram_efficiency: float
    power: float  # the power drawn, relative to the profiler's
    few_sms: float  # the share of the SMs that can just keep DRAM busy
    filled_byte: float  # a byte that TMA fills with zeros, in bytes of L2 traffic
    multicast_byte: float  # a byte that a CTA gets from another's load, in bytes of L2 traffic
    repeated_byte: float  # a byte that another SM of the GPC requests too
    misaligned_byte: float  # the extra traffic for a byte of an operand whose rows do not start at a sector
    start: float  # from the launch to the first MMA
    cluster_start: float
    hidden_start: float  # what PDL saves, if the CTA can start beside the previous kernel's
    late_start: float  # what a large cluster loses by releasing the next kernel only as it exits
    crowding: float  # how much longer a mainloop takes if PDL may put more of its CTAs on an SM than are needed
    restart: float  # from the exit of a CTA until the next one's first MMA
    round_trip: float  # from the release of a stage until it is full again
    multicast_trip: float  # what it adds if both CTAs of a cluster must release the stage
    stage_barriers: float  # the barrier cost per stage that no MMA hides
    least_step: float  # the minimum time of a step, set by the producer's or the consumer's instructions
    tma_row: float
    scale_tile: float  # the copy of one scale tile to TMEM
    promotion: float  # the wait for a wgmma before promotion. `promoted_column` is the cost per column.
    promoted_column: float
    loaded_scale: float  # the cost per column where each thread loads its own block scales
    mma_sync_stalls: float  # the cycles per instruction of the mainloop that decodes weights for mma.sync
    decode: float  # per element of K in a block of weights
    decode_wait: float  # the wait for the loads of a block of weights and its scales
    epilogue: float  # the fixed cost of a tile's epilogue
    shared_columns: float  # the next tile's wait for the TMEM columns that overlapping accumulators share
    epilogue_load: float  # the latency of the epilogue's input loads
    instruction: float  # one epilogue instruction per output, run by one warpgroup
    stored_byte: float
    lone_epilogue: float  # how much faster two warpgroups are than one
    exchange: float  # the fixed cost of exchanging split-K's partial sums
    cluster_exchange: float  # what a cluster's barriers add to that
    exchange_round: float  # a round in which each thread adds and stores four outputs
    remote_sum: float  # what each CTA of the cluster adds to a round
    row_input: float  # what the epilogue's inputs add to a round
    row_instruction: float  # what each instruction adds to a round
    grouped_split: float  # what split-K loses where groups leave some of its CTAs without a tile
    unshared: float  # the extra L2 traffic where CTAs are at different places along K
    written_sum: float
    fixup: float  # the fixed cost of stream-K's fix-up kernel
    partial_byte: float  # per byte of partial sums that one SM adds in the fix-up
    skew: float  # how much slower a step is where CTAs are at different places along K
    copy: float  # the fixed cost of an alignment copy kernel
    copied_element: float  # per element that one SM copies
    launch_control: float  # CLC's cost per tile. Its gain when other work shares the GPU is not modelled.


@functools.cache
def constants_of(chip: Chip) -> tuple[Constants, dict[str, float]]:
    return Constants(**read_constants(Path(__file__).with_suffix(".csv"), chip)), rates_of(chip)


class Sizes(NamedTuple):
    """The extents at which a problem is estimated. Groups are treated as a batch of equal-sized matrices."""

    batch: int
    m: int
    n: int
    k: int


def sizes_of(problem: Gemm) -> Sizes:
    """Dynamic extents are assumed to be large."""
    batch = (problem.batch or 8) if problem.batched else 1
    m, n, k = (USUAL_EXTENT if extent is None else max(1, extent) for extent in (problem.m, problem.n, problem.k))
    if problem.grouping:  # masked groups are half full
        m = ceil_div(m, batch if problem.grouping == "contiguous" else 2)
    return Sizes(batch, m, n, k)


class CostBreakdown(NamedTuple):
    """The totals from which a kernel's time is estimated."""

    cycles: float  # the cycles of the busiest SM, if memory bandwidth were unlimited
    ending: float  # that SM's cycles after the last load arrives
    outputs: float  # the outputs computed, including tile padding
    loaded_bytes: float  # the bytes loaded from L2
    waves: float  # the number of waves, which is fractional if the last is not full
    ctas: int  # the CTAs, if each had one tile


def _smooth_maximum(times: tuple[float, ...], power: float) -> float:
    """Overlapped work takes a little longer than its longest part, most of all in a tie."""
    longest = max(times)
    return float(longest * sum((time / longest) ** power for time in times) ** (1 / power))


class Model:
    """The rates and sizes of one problem on one chip."""

    def __init__(self, problem: Gemm, chip: Chip, repeated_share_of_a: float = 0.0) -> None:
        self.problem, self.chip, self.sizes = problem, chip, sizes_of(problem)
        self.constants, self.rates = constants_of(chip)
        self.products = len(problem.weights)
        flops = chip.tensor_flops_per_cycle(self.rates["hertz"])
        self.multiplies_per_cycle = flops / problem.a.size
        extents = dict(zip("bmnk", self.sizes, strict=True))
        moved: float = sum(math.prod(operand.shape(extents)) * operand.size for operand in problem.operands)
        moved -= math.prod(problem.a.shape(extents)) * problem.a.size * repeated_share_of_a
        if problem.grouping == "contiguous":
            moved += (self.sizes.batch - 1) * self.sizes.m * (self.sizes.k + self.sizes.n) * 2
        self._dram_seconds = moved / (chip.memory_bytes_per_second * self.rates["dram_efficiency"])
        self._l2_rate = self.rates["l2_bytes_per_second_per_sm"] * chip.sms

    def tiles(self, tile_m: int, tile_n: int) -> int:
        """The number of tiles. Real groups are uneven, so each has half a tile of padding on average."""
        m, across = self.sizes.m, self.sizes.batch * ceil_div(self.sizes.n, tile_n)
        return int(round(max(1, m / tile_m + 0.5) * across) if self.problem.grouping else ceil_div(m, tile_m) * across)

    def loaded_bytes(self, tile_m: int, tile_n: int, cluster: int = 1) -> float:
        """The L2 traffic of all tiles of this size, each of which has a `cluster` of CTAs. Padding is not counted.

        The SMs of a GPC share their requests for the same line. Consecutive tiles lie in one column and go to different
        GPCs, so a GPC's tiles have different parts of B, but with few rows of tiles they have the same parts of A.
        That is counted on only where all tiles run at once.
        """
        a, b, (batch, m, n, k) = self.problem.a.as_loaded, self.problem.b.as_loaded, self.sizes
        a_bytes, b_bytes = (matrix.size * matrix.per_block / matrix.block("k") for matrix in (a, b))
        if self.problem.has_repacked_weights:  # in whole blocks, with their scales
            blocks = (operand for operand in (b, b.block_scale) if operand)
            b_bytes = sum(4 * operand.per_block / (operand.block("n") * operand.block("k")) for operand in blocks)
        across = ceil_div(n, tile_n)
        down = self.tiles(tile_m, tile_n) / across
        is_in_step = batch == 1 and down * across * cluster <= self.chip.sms
        repeats = 1 - min(1, down * cluster / _SMS_PER_GPC) if is_in_step else 0
        a_bytes *= 1 - repeats * max(0, 1 - self.constants.repeated_byte)
        return float(k * (batch * m * a_bytes * across + n * self.products * b_bytes * down))

    def awkward_bytes(self, tile_m: int, tile_n: int, is_plain: bool) -> float:
        """The L2 traffic that would take as long as TMA's two slow cases.

        The SMs share the path that fills rows past the end of a tensor with zeros. If all use it, such a row takes
        several times as long as a real one. Rows that start inside a sector are slow too.
        """
        problem, constants, (_, m, n, k) = self.problem, self.constants, self.sizes
        if problem.grouping:
            return 0.0
        # Filled rows of B were measured to cost little beside a plain A, but they slowed a convolution.
        rows = -m % tile_m * ceil_div(n, tile_n) if is_plain else -n % tile_n * ceil_div(m, tile_m) / 2
        filled = rows * k * problem.a.size * self.sizes.batch
        misaligned = self.loaded_bytes(tile_m, tile_n) if is_plain and self._misaligned else 0
        return float(constants.filled_byte * filled + constants.misaligned_byte * misaligned)

    @functools.cached_property
    def _misaligned(self) -> bool:
        a, b, extents = self.problem.a, self.problem.b, dict(zip("bmnk", self.sizes, strict=True))
        return any(matrix.shape(extents)[-1] * matrix.size % _SECTOR_BYTES for matrix in (a, b))

    def overlapped(self, *times: float) -> float:
        return _smooth_maximum(times, self.constants.sharpness)

    def _overlapped_with_memory(self, *times: float) -> float:
        return _smooth_maximum(times, self.constants.memory_sharpness)

    def seconds(self, cost: CostBreakdown, awkward_bytes: float) -> float:
        """The estimated time. As in the profiler, the clock drops until the power draw fits the cap."""
        rates, constants, sms = self.rates, self.constants, self.chip.sms
        busy = constants.start + cost.cycles
        l2 = (cost.loaded_bytes + awkward_bytes) / self._l2_rate / constants.l2_efficiency
        dram = (
            self._dram_seconds
            / constants.dram_efficiency
            * self._overlapped_with_memory(1, constants.few_sms * sms / cost.ctas)
        )
        products = cost.outputs * self.products * self.sizes.k / self.multiplies_per_cycle
        energy = (products + rates["l2_power"] * cost.loaded_bytes / _L2_BUS) / sms
        rest, hertz = cost.ending + rates["launch_seconds"] * rates["hertz"], rates["capped_hertz"]
        for _ in range(3):  # the memory's time in cycles depends on the clock in turn
            cycles = max(busy, max(l2, dram) * min(hertz, rates["capped_hertz"])) + rest
            load = constants.power * (energy + rates["dram_power"] * dram * rates["capped_hertz"]) / cycles
            hertz = min(rates["hertz"], rates["capped_hertz"] * load ** (-1 / rates["power_exponent"]))
            if hertz >= rates["capped_hertz"] or max(l2, dram) * rates["capped_hertz"] <= busy:
                break
        # The last wave takes as many cycles as any other, however little it asks of the memory.
        count = math.ceil(cost.waves)
        last_cycles, last_share = (cost.cycles / count, 1 - (count - 1) / cost.waves) if count > 1 else (busy, 1)
        seconds = self._overlapped_with_memory(last_cycles / hertz, l2 * last_share, dram * last_share)
        if count > 1:
            seconds += self._overlapped_with_memory(
                (busy - last_cycles) / hertz, l2 * (1 - last_share), dram * (1 - last_share)
            )
        gap = rates["pdl_launch_seconds" if self.chip.has_pdl else "launch_seconds"]
        return float(gap + seconds + cost.ending / hertz)

    def step_cycles(
        self, units: tuple[float, ...], stage_bytes: int, stages: float, concurrent: int = 1, *, multicast: bool = False
    ) -> float:
        """The cycles of one mainloop step, from those of each hardware unit, with `concurrent` CTAs on the SM."""
        constants, tma = self.constants, self.constants.tma_row * stage_bytes / SHARED_RATE
        latency = (constants.round_trip + constants.multicast_trip * multicast + tma + max(units)) / max(stages, 1)
        return self.overlapped(*units, tma, constants.least_step / concurrent, latency / concurrent)

    @functools.cached_property
    def instructions_per_output(self) -> float:
        problem, weights = self.problem, [1.5 + 2 * len(epilogue_operands(self.problem))]
        if problem.epilogue:
            value = problem.epilogue([0.0] * self.products, [0] * len(problem.epilogue_inputs), (0, 0, 0))
            weights += [
                _INSTRUCTIONS.get(name_of(node), 2) + 2 for node in nodes_of(value) if isinstance(node, tvm.ir.Call)
            ]
        by_threads = problem.vector(problem.out) * problem.out.size < 16
        return sum(weights) + (12 / problem.vector(problem.out) if by_threads else 0)

    @functools.cached_property
    def has_inputs(self) -> bool:
        return bool(epilogue_operands(self.problem))

    def epilogue_cycles(self, outputs: int, warpgroups: int = 1) -> float:
        constants = self.constants
        issue = (
            constants.instruction * self.instructions_per_output / (constants.lone_epilogue if warpgroups > 1 else 1)
        )
        latency = constants.epilogue + constants.epilogue_load * self.has_inputs
        return latency + outputs * self.overlapped(issue, constants.stored_byte * self.problem.out.size)

    def usable_sms(self, cluster: int) -> int:
        return int(max(1, resident_clusters(self.chip.sms, cluster) * cluster))
