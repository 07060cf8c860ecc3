"""`tune` ranks by the profiler, and the cost model stays near it."""

import numpy as np
import pytest
from tvm.script import tirx as T

import tirx_cuda
from tirx_cuda import tuning


def test_the_best_few_are_ranked_and_nothing_is_stored(tmp_path):
    problem = tirx_cuda.Gemm(m=24, n=2048, k=1024, b_layout="nk")
    result = tirx_cuda.tune(problem, "tirx_cuda/h100", top=3, profile=True, jobs=1)
    times = [trial.profiled_seconds for trial in result.trials]
    assert len(times) == 3 and times == sorted(times) and result.config == result.trials[0].config
    assert not result.measured and all(trial.seconds is None for trial in result.trials)
    # The cost model follows the chip, on which such short kernels take up to a quarter longer than the profiler says.
    assert [trial.estimated_seconds for trial in result.trials] == pytest.approx(times, rel=0.4)
    tuning.export_records(tmp_path / "records.jsonl")
    assert '"n": 2048' not in (tmp_path / "records.jsonl").read_text()
    with pytest.raises(tirx_cuda.InvalidArgumentError, match="one at a time"):
        tirx_cuda.tune(problem, profile=True, dry_run=True)


def test_an_authors_space_is_ranked():
    def build(stride):
        if not stride:
            raise ValueError("no such stride")

        @T.prim_func
        def copy(x: T.Buffer((1 << 20,), "float32"), y: T.Buffer((1 << 20,), "float32")):
            for block in T.thread_binding(1024, "blockIdx.x"):
                for thread in T.thread_binding(1024, "threadIdx.x"):
                    y[block * 1024 + thread * stride % 1024] = x[block * 1024 + thread * stride % 1024]

        return copy

    x = np.zeros(1 << 20, "float32")
    template = tuning.Template(build=build, space=[33, 0, 1], arguments=[x, x.copy()], reference=lambda x: x)
    result = tirx_cuda.tune(template, "tirx_cuda/h100", profile=True, jobs=1)
    assert [(trial.config, bool(trial.failure)) for trial in result.trials] == [(1, False), (33, False), (0, True)]
