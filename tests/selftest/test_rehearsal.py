"""The command on the simulated GPU, with a few items of each step. docs/selftest.md has the whole rehearsal."""

import json
import os
from pathlib import Path

import pytest
from support import simulated_gpu

from tirx_cuda import Gemm
from tirx_cuda.backend.targets import CHIPS
from tirx_cuda.schedules.core.registry import templates
from tirx_cuda.schedules.formats.block_scaled import FORMATS
from tirx_cuda.selftest import constants, instructions, kernels, probes
from tirx_cuda.selftest.recordings import Recording

# It reaches the workers too. The GPU hangs on one kernel, faults on another, and loses the stores of a third.
SITE = """
import sys; sys.modules["torch"] = None
import itertools, time
from tirx_cuda.selftest import benchmark, kernels, probes, session
from tirx_cuda.simulated_gpu import device

cases, shapes, launch, timeout = kernels.cases, benchmark._shapes, device.launch_on_device, session.Session.timeout
kept = ("tf32, Hopper", "int8, Hopper", "float8 e5m2, fast, Hopper", "int4")
kernels.cases = lambda *args, **kw: {name: each for name, each in cases(*args, **kw).items() if name.startswith(kept)}
benchmark._shapes = lambda *args: dict(itertools.islice(shapes(*args).items(), 1))
for name, family in list(probes.FAMILIES.items()):
    probes.FAMILIES[name] = lambda *args, family=family: itertools.islice(family(*args), 0, None, 23)
session.Session.timeout = lambda self, seconds: 10 if seconds == kernels._HANG_SECONDS else timeout(self, seconds)

def faulty(program, *args, **options):
    text = " ".join(each.statement.opcode for each in program.code) if program.name.startswith("gemm") else ""
    if ".tf32" in text:
        time.sleep(600)
    if ".s8" in text:
        raise RuntimeError("an illegal address")
    if ".e5m2" not in text:
        launch(program, *args, **options)

device.launch_on_device = faulty
"""


def test_it_goes_through_every_step_whatever_fails_and_resumes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    (cache := tmp_path / "cache").mkdir()
    env = simulated_gpu.environment() | {"PYTHONPATH": str(tmp_path)}
    env["TIRX_CUDA_CACHE"], out = str(cache), tmp_path / "a folder"

    def selftest(budget, env=env):
        return simulated_gpu.run_command(env, "selftest", "--budget", budget, "--output", out, "--jobs=1")

    done = selftest(0)
    assert (done.returncode, done.stdout.split(".")[0]) == (0, "Nothing failed, of 0 items done"), done.stderr
    assert "are left" in done.stdout

    done = selftest(3000)
    steps = json.loads((out / "selftest.json").read_text())["steps"]
    failures = {name: each["failure"] for step in steps.values() for name, each in step.items() if "failure" in each}
    assert done.returncode == 1, done.stderr
    assert {name: text.split(":")[0] for name, text in failures.items()} == {
        "tf32, HopperConfig": "hang",
        "int8, HopperConfig": "RuntimeError",
        "float8 e5m2, fast, HopperConfig": "wrong result eagerly",
    }, failures
    assert {name: len(step) for name, step in steps.items()} == {
        "kernels": 4,
        "instructions": 5,
        "constants": 4,
        "benchmark": 1,
        "tuning": 3,
    }
    summary = (out / "summary.md").read_text()
    assert all(text in summary for text in ("A rehearsal", "3 FAILED", "an illegal address", "its tuned kernels"))
    assert json.loads((out / "constants.jsonl").read_text())["values"]["resident_clusters_of_2"] == 2
    assert len(json.loads((out / "bench.json").read_text())["rows"]) == 1
    assert (
        "Imported 2 records"
        in simulated_gpu.run_command(
            os.environ | {"TIRX_CUDA_CACHE": str(tmp_path / "other")}, "tune", "--import", out / "records.jsonl"
        ).stdout
    )
    assert "Exported 0 records" in simulated_gpu.run_command(env, "tune", "--export", tmp_path / "own.jsonl").stdout

    recording = Recording.load(out / "instructions.npz")
    for family in probes.FAMILIES:
        case = recording.cases[family][0]
        case["after"] = case["before"]
        assert [each.split(":")[0] for each in recording.disagreements(family)] == [case["name"]]

    assert selftest(3000).stdout.startswith("3 FAILED, of 17 items done. The summary")
    other = simulated_gpu.environment("h200") | {"TIRX_CUDA_CACHE": str(cache)}
    assert "has a run in format 1 on Simulated NVIDIA H100. Use another folder" in selftest(1, other).stderr


def test_every_template_and_format_has_a_case():
    cases = [case for chip in ("h100", "b200") for case in kernels.cases(CHIPS[chip], tiny=False).values()]
    assert {type(case.config).__name__ for case in cases} == set(templates())
    dtypes = {"float16", "bfloat16", "float32", "int8", "int4", *(each.dtype for each in FORMATS.values())}
    dtypes |= {f"packed_{each}" for each in ("int4", "uint4", "mxfp4", "nvfp4")} | {"sparse_bfloat16", "sparse_int8"}
    assert {case.problem.b_dtype for case in cases if isinstance(case.problem, Gemm)} >= dtypes


@pytest.mark.parametrize("chip", ["h100", "b200", "a100"])
def test_the_probes_and_the_microbenchmarks_assemble(chip):
    families = [instructions._Family(name, CHIPS[chip]) for name in probes.FAMILIES]
    for code in [constants._compile(CHIPS[chip]), *(family() for family in families if family.probes())]:
        assert code.binary.log.count("Compiling entry function") >= 3


def test_it_needs_a_gpu_and_says_how_to_rehearse(tmp_path):
    done = simulated_gpu.run_command(
        os.environ | {"CUDA_VISIBLE_DEVICES": ""}, "selftest", "--output", tmp_path / "out"
    )
    assert "tirx-cuda simulate" in done.stderr
    assert not Path(tmp_path, "out").exists()
