"""The whole grid's loads: how much each cluster moves, and how much of that the L2 holds already."""

import math
import statistics
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..lanes import Array
from .instrumenting import Instrumented
from .recorder import Recorder
from .survey import Read, Survey
from .trace import Trace

_MOST_CTAS, _MOST_WARPS = 4096, 3  # that are surveyed
_AGREEMENT = 0.9
_MOST_LOOKUPS = 400_000  # in the L2, after which the waves so far stand for the rest


class Misses(NamedTuple):
    """Shares of the bytes that one instruction loads."""

    from_dram: float
    delayed: float  # also those that come with another CTA's miss at the same moment


@dataclass
class Traffic:
    work: Array  # the bytes that each cluster loads
    misses: dict[int, Misses]  # by PTX line
    distinct_share: float  # of all loaded bytes
    is_known: bool  # or else the survey did not get through, and the clusters are taken to be alike


def traffic_of(
    kernel: Instrumented, trace: Trace, recorder: Recorder, resident: int, capacity: float, *, warm: bool
) -> Traffic:
    """`resident` clusters run at a time, and the L2 holds `capacity` bytes of what they share."""
    shape = recorder.shape
    clusters, size = math.prod(shape.clusters), math.prod(shape.cluster)
    loaded = sum((warp.loaded for warp in trace.warps), Counter[int]())
    even = np.full(clusters, trace.loaded_bytes / len(trace.clusters))
    surveyed = min(clusters, max(_MOST_CTAS // size, trace.clusters[0] + 1))
    reads, bytes_per_read, is_complete = _survey(kernel, trace, recorder, surveyed * size, loaded)
    if not reads:
        return Traffic(even, {}, 1, is_complete and not loaded)

    # The traced cluster tells nothing of the lines that it did not run.
    typical = statistics.fmean(bytes_per_read.values() or [1])
    keys, sizes = np.array([read.keys for read in reads]), [bytes_per_read.get(read.line, typical) for read in reads]
    work = (np.array(sizes) @ (keys != 0)).reshape(surveyed, size).sum(axis=1)
    work = np.concatenate([work, np.full(clusters - surveyed, work.mean())])
    if not bytes_per_read:
        return Traffic(work, {}, 1, is_complete)
    _, first = np.unique(keys, return_index=True)
    distinct = np.take(sizes, first // keys.shape[1])[keys.flat[first] != 0].sum() / max(work[:surveyed].sum(), 1)
    misses = _misses(keys, [read.line for read in reads], sizes, resident * size, capacity, warm)
    # The survey cannot follow a tile's index through shared memory. It then disagrees with the trace.
    covered = sum(loaded[line] for line in bytes_per_read)
    share = work[trace.clusters].sum() / covered
    is_known = bool(is_complete and share > _AGREEMENT and (trace.is_cut or share < 1 / _AGREEMENT))
    return Traffic(work * trace.loaded_bytes / covered if is_known else even, misses, float(distinct), is_known)


def _survey(
    kernel: Instrumented, trace: Trace, recorder: Recorder, ctas: int, loaded: Counter[int]
) -> tuple[list[Read], dict[int, float], bool]:
    """The reads of a few warps in order, the bytes that a read stands for by line, and whether those are all reads."""
    timed, bytes_per_read, is_complete = list[tuple[float, Read]](), dict[int, float](), True
    warps = {warp: each for warp, each in recorder.warps.items() if loaded or warp.cta.rank == 0}
    ran = {line for each in trace.warps for line in +each.reads}
    for _ in range(_MOST_WARPS if loaded else len(warps) * bool(kernel.loads)):
        lines = {warp: (+each.loaded).keys() - bytes_per_read.keys() for warp, each in warps.items()}
        warp = max(warps, key=lambda warp: sum(warps[warp].loaded[line] for line in lines[warp]))
        if timed and not lines[warp]:
            break
        survey = Survey(kernel, warp, ctas)
        is_complete &= survey.run()
        counts = sum((each.reads for each in trace.warps if each.index == warp.index), Counter[int]())
        bytes_per_read |= {line: loaded[line] / counts[line] for line in lines[warp]}
        own = [read for read in survey.reads if read.line in lines[warp] or (read.line not in ran and not timed)]
        timed += [(at / len(own), read) for at, read in enumerate(own) if read.keys.any()]
        if len(warps) > 1:
            del warps[warp]
    return [read for _, read in sorted(timed, key=lambda each: each[0])], bytes_per_read, is_complete


def _misses(
    keys: Array, lines: list[int], sizes: list[float], wave: int, capacity: float, warm: bool
) -> dict[int, Misses]:
    """The CTAs of a wave advance in step, and the L2 drops what was used least recently."""
    cached, held = OrderedDict[int, float](), 0.0
    for _ in range(1 + warm):
        reads, missed, delayed, lookups = Counter[int](), Counter[int](), Counter[int](), 0
        for first in range(0, keys.shape[1], wave):
            if lookups > _MOST_LOOKUPS:
                break
            for row, line, size in zip(keys[:, first : first + wave].tolist(), lines, sizes, strict=True):
                readers = Counter(row)
                readers.pop(0, None)
                lookups += len(readers)
                reads[line] += readers.total()
                for key, count in readers.items():
                    if key in cached:
                        cached.move_to_end(key)
                    else:
                        cached[key] = size
                        held += size
                        missed[line] += 1
                        delayed[line] += count
                while held > capacity and cached:
                    held -= cached.popitem(last=False)[1]
    return {line: Misses(missed[line] / count, delayed[line] / count) for line, count in reads.items() if count}
