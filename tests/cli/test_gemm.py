import sys

import pytest

from tirx_cuda import Kernel, cli
from tirx_cuda.backend import toolchain


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tirx-cuda", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, " ".join(capsys.readouterr().out.split())

    return run


def test_gemm_builds_simulates_checks_and_writes_its_code(command, tmp_path):
    code, shown = command("gemm", "100x72X136", "--simulate", "--target", "tirx_cuda/h100", "--emit", tmp_path / "new")
    assert code == 0
    for part in ("Config(tile_m=", "0 bytes spilled", "runs on the simulator", "against float64", "result right"):
        assert part in shown
    for name, part in (("gemm.py", "T.nvvm.wgmma"), ("gemm.cu", "__global__"), ("gemm.ptx", ".target sm_90a")):
        assert part in (tmp_path / "new" / name).read_text()


def test_profile_reports_an_estimate_and_writes_the_timeline(command, tmp_path):
    code, shown = command("profile", "100x72x136", "--target", "tirx_cuda/h100", "--trace", tmp_path / "trace.json")
    assert code == 0 and "Estimate for gemm_kernel on the H100" in shown and "limit" in shown
    assert "traceEvents" in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize("fault", [lambda value: value + 1, lambda value: float("nan")])
def test_one_wrong_element_fails(command, monkeypatch, fault):
    simulate = Kernel.simulate

    def spoiled(kernel, *arrays, **options):
        simulate(kernel, *arrays, **options)
        arrays[-1][3, 5] = fault(arrays[-1][3, 5])

    monkeypatch.setattr(Kernel, "simulate", spoiled)
    code, shown = command("gemm", "100x72x136", "--simulate", "--target", "tirx_cuda/h100")
    assert (code, shown[-12:]) == (1, "result WRONG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["1024x1024"], "MxNxK"),
        (["8x8x8", "--dtype", "half"], "'float16'"),
        (["8x8x8", "--target", "h100"], "tirx_cuda/h100"),
        (["8x8x99999999999"], "from 0 to"),
    ],
)
def test_bad_input_gets_one_line(command, arguments, message):
    code, _ = command("gemm", *arguments)
    assert code.startswith("error: ") and message in code


def test_doctor_names_what_is_broken_and_the_cure(command, monkeypatch, tmp_path):
    code, shown = command("doctor")
    assert code == 0 and "ptxas ok 13.2" in shown
    monkeypatch.setattr(toolchain, "cuda_home", lambda: tmp_path)
    code, shown = command("doctor")
    assert code == 1 and "ptxas broken" in shown and "Reinstall" in shown
