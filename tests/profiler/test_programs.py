"""`relax.profile`, and `Kernel.profile` of a function with several launches."""

import json

import numpy as np
import pytest
from tvm.script import ir as I
from tvm.script import relax as R

import tirx_cuda
from tirx_cuda import InvalidArgumentError, relax
from tirx_cuda.backend.targets import CHIPS

H100 = "tirx_cuda/h100"


@I.ir_module
class Model:
    @R.function
    def main(
        ids: R.Tensor(("tokens",), "int32"),
        table: R.Tensor((1 << 22, 1024), "float16"),
        x: R.Tensor((16, 1024), "float16"),
        weights: R.Tuple(R.Tensor((1024, 1024), "float16"), R.Tensor((1024, 1024), "float16")),
    ):
        with R.dataflow():
            rows = R.take(table, ids, axis=0)
            y = R.matmul(R.matmul(x, weights[0]), weights[1])
            R.output(rows, y)
        return rows, y


def test_every_launch_of_a_module_is_listed_without_its_weights(tmp_path):
    profile = relax.profile(Model, H100, inputs={"ids": np.arange(64) * 1000})
    by_kind = {kind: [entry for entry in profile.launches if kind in entry.name] for kind in ("take", "matmul")}
    (take,), (first, second) = by_kind.values()
    assert len(profile.launches) == 3 and profile.seconds == pytest.approx(
        take.seconds + first.seconds + second.seconds
    )
    assert take.dram_bytes == pytest.approx(2 * 64 * 2048, rel=0.01)
    assert first.dram_bytes - second.dram_bytes == pytest.approx(16 * 2048, abs=1)  # the first output is in the L2
    assert all(entry.seconds > entry.floor_seconds > 0 for entry in profile.launches)
    assert take.name in str(profile) and "tokens = 64" in str(profile) and "zeros" not in str(profile)
    assert "Roles" in str(first)

    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = [event for event in events if event["ph"] == "X" and event["tid"] == 1000]
    assert [event["name"] for event in kernels] == [entry.name for entry in profile.launches]
    assert kernels[-1]["ts"] + kernels[-1]["dur"] == pytest.approx(profile.seconds * 1e6, rel=0.01)


def test_an_input_that_steers_a_kernel_and_was_not_given_is_named():
    assert "depend on `ids`, for which zeros were used" in str(relax.profile(Model, H100, sizes={"tokens": 8}))


@I.ir_module
class WithCache:
    @R.function
    def main(cache: R.Any):
        return cache


@pytest.mark.parametrize(
    ("mod", "options", "message"),
    [
        (Model, {"sizes": {"length": 4}}, "'length', but the names in `main` are: tokens"),
        (Model, {"sizes": {"tokens": -1}}, "an integer from 0 up"),
        (Model, {"inputs": {"id": 0}}, "'id', but the names in `main` are: ids, table"),
        (Model, {"inputs": {"x": np.zeros(3)}}, r"has the shape \(3,\), but `main` takes \(16, 1024\)"),
        (Model["main"], {}, "must be an IRModule"),
        (WithCache, {}, "`cache` .* `tirx-cuda simulate --profile`"),
    ],
    ids=range(6),
)
def test_bad_arguments_are_refused(mod, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        relax.profile(mod, H100, **options)


def test_the_routing_of_a_moe_layer_runs_so_that_its_gemms_read_the_chosen_experts():
    problem = tirx_cuda.Experts(tokens=4, hidden=512, intermediate=256, experts=16, top_k=2)
    arguments = problem.placeholders() | {"choices": np.array([[0, 1], [1, 2], [3, 4], [4, 0]], problem.choices_dtype)}
    profile = tirx_cuda.compile(problem, H100).profile(*arguments.values())
    assert sum(entry.dram_bytes for entry in profile.launches) == pytest.approx(5 * 3 * 512 * 256 * 2, rel=0.03)
    assert profile.seconds > problem.work(CHIPS["h100"], arguments).least_seconds(CHIPS["h100"])
