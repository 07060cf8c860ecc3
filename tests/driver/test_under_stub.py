"""The real launch path, against a stub of the driver."""

from pathlib import Path

import pytest
from support.stub_driver import WITHOUT_PLUGIN, run_python


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("stubbed_*.py")), ids=lambda path: path.stem)
def test_file_passes_under_the_stub(stubbed, path):
    run_python("import pytest; sys.exit(pytest.main(['-q', '-pno:cacheprovider', sys.argv[1]]))", path, env=stubbed)


def test_plugin_loads_the_cuda_runtime_where_tvm_does_not(stubbed):
    code = """
import tvm
assert "tvm_runtime_cuda" not in tvm.base._LOADED_LIBS
print(tvm.cuda(0).exist, *{line.split()[-1] for line in open("/proc/self/maps") if "libcudart" in line})
"""
    exists, runtime = run_python(code, env=stubbed | {"TVM_USE_RUNTIME_LIB": "1"}).split(maxsplit=1)
    assert exists == "True"
    assert runtime.strip().endswith("nvidia/cu13/lib/libcudart.so.13")


def test_stock_target_is_built_and_launched_as_without_the_plugin(stubbed):
    code = """
import numpy as np, tvm
from tvm import te
from support.stub_driver import StubDriver
driver = StubDriver(simulate=False)
x = te.placeholder((4, 64), "float32")
schedule = tvm.s_tir.Schedule(te.create_prim_func([x, te.compute(x.shape, lambda i, j: te.exp(x[i, j]), name="y")]))
for loop, axis in zip(schedule.get_loops("y"), ("blockIdx.x", "threadIdx.x")):
    schedule.bind(loop, axis)
built = tvm.tirx.build(schedule.mod, target={"kind": "cuda", "arch": "sm_90"})
built(*(tvm.runtime.empty((4, 64), "float32", tvm.cuda()) for _ in range(2)))
print("tirx_cuda" in sys.modules, len(driver.launches), driver.launches, driver.calls)
driver.close()
"""
    ours, stock = (run_python(start + code, env=stubbed).split(maxsplit=2) for start in ("", WITHOUT_PLUGIN))
    assert (ours[:2], stock[:2]) == (["True", "1"], ["False", "1"])
    assert ours[2] == stock[2]
