"""The step `constants`: the chip's bandwidths, latencies, launch costs and resident clusters."""

import ctypes
import functools
import json
import re
import statistics
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from ..backend import driver
from ..backend.artifact import DEPENDENT_TAG, SHARED_TAG
from ..backend.chips import Chip, resident_clusters
from ..backend.codegen import DeviceCode, Signature, compile_source
from ..backend.rates import FORMAT
from ..tuning.harness import Harness
from ..tuning.worker import Failure
from .session import Result, Session

NAME = "constants"
Values = dict[str, float]

_HANG_SECONDS = 30.0
_SAMPLES = 5
_LINE_WORDS = 32  # 4-byte words per cache line
_CHUNK_BYTES, _STAGES = 16 << 10, 6  # must match microbenchmarks.cu


def _compile(chip: Chip) -> DeviceCode:
    source = Path(__file__).with_name("microbenchmarks.cu").read_text(encoding="ascii")
    names, dtypes = ["memory", "size", "count", "out"], ["handle", "int32", "int32", "handle"]
    signatures = {
        name: Signature(
            names, dtypes, ["blockIdx.x", "threadIdx.x", *[DEPENDENT_TAG] * ("dependent" in name), SHARED_TAG]
        )
        for name in re.findall(r"^KERNEL\((\w+)", source, re.MULTILINE)
    }
    return compile_source(source, chip.arch, signatures)


class _Bench:
    """The microbenchmarks and their memory, in the worker that owns the GPU. Each public method is one item."""

    def __init__(self, chip: Chip, tiny: bool) -> None:
        self._chip, self._tiny, self._code = chip, tiny, _compile(chip)
        self._sms = 2 if tiny else chip.sms
        # One size is much larger than L2, and one fits well inside it. Both give each SM a whole number of chunks.
        step = self._sms * _CHUNK_BYTES
        self._large, self._small = (
            (step, step) if tiny else (20 * chip.l2_bytes // step * step, max(1, chip.l2_bytes // 4 // step) * step)
        )
        self._memory, self._out = (tvm.runtime.empty((size,), "uint8", tvm.cuda()) for size in (self._large, 24))
        self._flush()

    def _launcher(
        self, name: str, size: int, count: int, ctas: int, threads: int, memory: Any = None
    ) -> Callable[[], None]:
        shared = _STAGES * (_CHUNK_BYTES + 8) if name.startswith("copy") else 256
        first, out = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (memory or self._memory, self._out))
        return functools.partial(self._code.load()[name], first, size, count, out, ctas, threads, shared)

    def _flush(self) -> None:
        """Evict earlier data from L2, by writing the whole buffer."""
        self._launcher("write", self._large // 16, 1, 4 * self._sms, 512)()

    def _seconds(self, launch: Callable[[], None]) -> float:
        from ..tuning import gpu

        launch()  # the first launch loads the code
        graph = gpu.Graph(lambda count: gpu.capture(launch, [()] * count), 1)
        return statistics.median(graph.seconds() for _ in range(1 if self._tiny else _SAMPLES))

    def _counters(self, launch: Callable[[], None]) -> list[int]:
        launch()
        return list(self._out.numpy().view(np.uint64).tolist())

    def bandwidth(self) -> Values:
        passes, values = 2 if self._tiny else 64, {}
        for label, name, size, count in (
            ("dram_read", "read", self._large, 1),
            ("dram_write", "write", self._large, 1),
            ("l2_read", "read", self._small, passes),
        ):
            launch = self._launcher(name, size // 16, count, 4 * self._sms, 512)
            values[f"{label}_bytes_per_second"] = size * count / self._seconds(launch)
        for label, size, count in (("dram", self._large, 1), ("l2", self._small, passes)) if self._has_tma else ():
            launch = self._launcher("copy_streaming", size // _CHUNK_BYTES, count, self._sms, 1)
            values[f"{label}_tma_bytes_per_second"] = size * count / self._seconds(launch)
        return values

    def latency(self) -> Values:
        values, lines = dict[str, float](), 64 if self._tiny else 1 << 14  # 2 MB, which exceeds any L1
        for label, count, warm in (("l1", 64, 64), ("l2", lines, lines), ("dram", lines, 0)):
            order = np.random.default_rng(0).permutation(count) * _LINE_WORDS
            chain = np.zeros(count * _LINE_WORDS, np.uint32)
            chain[order] = np.roll(order, -1)
            memory = tvm.runtime.tensor(chain, tvm.cuda())
            self._flush()
            cycles, nanoseconds, _ = self._counters(self._launcher("follow_global", warm, lines, 1, 1, memory))
            values |= {f"{label}_latency_cycles": cycles / lines, "idle_hertz": cycles / max(nanoseconds, 1) * 1e9}
        values["shared_latency_cycles"] = self._counters(self._launcher("follow_shared", 64, lines, 1, 1))[0] / lines
        chunks = min(64, self._small // _CHUNK_BYTES)
        self._flush()
        for label in ("dram", "l2") if self._has_tma else ():  # the first run leaves the chunks in the L2
            values[f"{label}_tma_16kb_cycles"] = (
                self._counters(self._launcher("copy_one_by_one", chunks, 1, 1, 1))[0] / chunks
            )
        return values

    def launch(self) -> Values:
        kernels = {"launch_seconds": "empty"} | ({"pdl_launch_seconds": "empty_dependent"} if self._has_tma else {})
        return {label: self._seconds(self._launcher(name, 0, 0, self._sms, 128)) for label, name in kernels.items()}

    def clusters(self) -> Values:
        """Query how many clusters are resident at once, with enough shared memory that an SM holds one CTA."""
        from cuda.bindings import driver as cuda

        function = driver.call(cuda.cuModuleGetFunction, driver.call(cuda.cuModuleLoadData, self._code.image), b"empty")
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.call(cuda.cuFuncSetAttribute, function, limit, self._chip.shared_bytes)
        values = {}
        for size in (2, 3, 4, 6, 8):
            config, cluster = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute()
            cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = size, 1, 1
            config.gridDimX, config.gridDimY, config.gridDimZ = size * self._chip.sms, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = 128, 1, 1
            config.sharedMemBytes, config.attrs, config.numAttrs = self._chip.shared_bytes, [cluster], 1
            values[f"resident_clusters_of_{size}"] = driver.call(cuda.cuOccupancyMaxActiveClusters, function, config)
        return values

    @property
    def _has_tma(self) -> bool:
        return self._chip.capability >= 90


def _measure(name: str, chip: Chip, tiny: bool) -> Values:
    return dict(getattr(_Bench(chip, tiny), name)())


def items(session: Session) -> list[str]:
    return ["bandwidth", "latency", "launch"] + ["clusters"] * (session.chip.capability >= 90)


def run(session: Session, names: list[str]) -> None:
    chip = session.chip
    with closing(Harness(builders=session.builders)) as harness:
        for name in names:
            session.check_time()
            try:
                result: Result = {
                    "values": harness.call(session.timeout(_HANG_SECONDS), _measure, name, chip, session.is_rehearsal)
                }
            except Failure as failure:
                result = {"failure": str(failure)}
            for size in (2, 4):  # the cluster sizes of the persistent templates
                resident = result.get("values", {}).get(f"resident_clusters_of_{size}")
                launched = resident_clusters(chip.sms, size)
                if resident is not None and resident < launched:
                    result["failure"] = (
                        f"a persistent grid has {launched} clusters of {size}, but only {resident} run at once"
                    )
            session.finish(NAME, name, result)


def save(session: Session) -> None:
    results = session.results(NAME).values()
    if values := {name: value for result in results for name, value in result.get("values", {}).items()}:
        chip, machine = session.chip, session.machine
        head = {"format": FORMAT, "part": chip.part, "sms": chip.sms, "device": machine["gpu"]["name"]}
        session.write("constants.jsonl", json.dumps(head | {"date": machine["date"], "values": values}) + "\n")
