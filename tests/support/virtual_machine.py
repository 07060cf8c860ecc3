"""Relax modules, compiled with our pipeline and run by TVM's VM. The driver is the stub, so the simulator computes."""

import pickle

import numpy as np
import tvm
from support import stub_driver
from support.gemms import target


def run(executable, device, calls):
    """`calls` has the name of a function and its arguments for each. Returns the list of outputs of each."""
    machine, results = tvm.relax.VirtualMachine(executable, device), []
    for name, arguments in calls:
        result = machine[name](*(tvm.runtime.tensor(a, device) if isinstance(a, np.ndarray) else a for a in arguments))
        results.append([each.numpy() for each in ([result] if isinstance(result, tvm.runtime.Tensor) else result)])
    return results


def run_simulated(mod, calls, folder, **options):
    """As `run`. Also returns the names of the kernels that were launched."""
    path = folder / "job.pickle"
    path.write_bytes(pickle.dumps((mod, calls, options)))
    code = "from support.virtual_machine import _work; _work(sys.argv[1])"
    stub_driver.run_python(code, path, env=stub_driver.environment(folder))
    return pickle.loads(path.read_bytes())


def _work(path):
    with open(path, "rb") as file:
        mod, calls, options = pickle.load(file)
    driver = stub_driver.StubDriver()
    pipeline = tvm.relax.get_pipeline("tirx_cuda", **options) if options else "tirx_cuda"
    try:
        results = run(tvm.compile(mod, tvm.target.Target(target()), relax_pipeline=pipeline), tvm.cuda(), calls)
    finally:
        assert not driver.failures, driver.failures
    with open(path, "wb") as file:
        pickle.dump((results, [launch.name for launch in driver.launches]), file)
