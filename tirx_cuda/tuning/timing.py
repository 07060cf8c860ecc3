"""The one way in which the tuner and the benchmarks compare kernels."""

import statistics
from collections.abc import Callable, Mapping, Sequence

_COLD_FACTOR = 4  # operands in rotation, as a multiple of the L2
_MAX_SETS = 64
_SAMPLE_SECONDS = 4e-3
_MAX_LAUNCHES = 1024


def set_count(bytes_per_set: int, l2_bytes: int) -> int:
    """Enough copies of the operands that no launch finds its own in L2, unless they are tiny."""
    return min(_MAX_SETS, max(2, -(-_COLD_FACTOR * l2_bytes // max(1, bytes_per_set))))


def launch_count(seconds_each: float, sets: int) -> int:
    """Whole rotations that fill a sample."""
    launches = min(_MAX_LAUNCHES, _SAMPLE_SECONDS / max(seconds_each, 1e-9))
    return sets * max(1, round(launches / sets))


def compare(contenders: Mapping[str, Callable[[], float]], turns: int) -> dict[str, list[float]]:
    """A sample of each contender for each turn.

    The order reverses with each turn, and a first turn is thrown away: a GPU's clock sags under load, so whoever
    runs first looks faster.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(turns + 1):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            samples[name].append(contenders[name]())
    return {name: times[1:] for name, times in samples.items()}


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """The median of their time over ours, turn by turn, and half the distance between its quartiles."""
    low, median, high = statistics.quantiles([b / a for a, b in zip(ours, theirs, strict=True)], method="inclusive")
    return median, (high - low) / 2
