"""Running a problem on the simulator, against NumPy."""

import numpy as np

import tirx_cuda
from tirx_cuda.schedules.gemm import reference


def target(chip="h100", sms=4):
    """A chip with few SMs, on which small problems already give each CTA several tiles."""
    return {"tag": f"tirx_cuda/{chip}", "keys": ["tirx_cuda", "cuda", "gpu", f"sms={sms}"]}


def assert_exact(problem, config=None, *, chip="h100", sms=4, seed=0, kernel=None, changes=None, **extents):
    """Small-integer inputs must give the rounded float64 result, and leave other rows alone. Returns what ran."""
    kernel = kernel or tirx_cuda.compile(problem, target(chip, sms), config)
    arguments = reference.make_arguments(problem, seed=seed, exact=True, **extents) | (changes or {})
    wanted = exact_output(problem, arguments)
    ran = kernel.simulate(*arguments.values(), seed=seed)
    np.testing.assert_array_equal(arguments["out"].astype(np.float64), wanted)
    return ran


def exact_output(problem, arguments):
    """What `out` must hold after the call, in float64."""
    expected, out = reference.expected(problem, arguments), arguments["out"]
    return np.where(np.isnan(expected), out.astype(np.float64), rounded(np.nan_to_num(expected), out.dtype))


def assert_close(problem, config=None, *, chip="h100", sms=4, seed=0, **extents):
    """For epilogues that round, on normal inputs."""
    arguments = reference.make_arguments(problem, seed=seed, **extents)
    ran = tirx_cuda.compile(problem, target(chip, sms), config).simulate(*arguments.values(), seed=seed)
    assert reference.error_in_tolerances(problem, arguments["out"], reference.expected(problem, arguments)) <= 1
    return ran


@np.errstate(over="ignore")  # a sum may be too large for float16, on a chip too
def rounded(values, dtype):
    return values.astype(dtype).astype(np.float64)
