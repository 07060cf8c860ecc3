"""What selftest brought back from real GPUs."""

import json
from pathlib import Path

import pytest

import tirx_cuda
from tirx_cuda.backend import rates
from tirx_cuda.backend.targets import CHIPS
from tirx_cuda.schedules.core.registry import estimate
from tirx_cuda.schedules.gemm import cost
from tirx_cuda.schedules.gemm.presets.template import Preset
from tirx_cuda.selftest.recordings import Recording

RECORDINGS = sorted(Path(__file__).parents[1].glob("data/chips/*.npz"))


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_the_simulator_does_what_the_chip_did(path):
    recording = Recording.load(path)
    assert recording.device.startswith("NVIDIA"), "a rehearsal is no recording of a chip"
    assert [text for family in recording.cases for text in recording.disagreements(family)] == []


@pytest.mark.parametrize("name", ["backend/constants.jsonl", "planning/shipped.jsonl"])
def test_nothing_that_ships_comes_from_a_rehearsal(name):
    lines = Path(tirx_cuda.__file__).parent.joinpath(name).read_text(encoding="utf-8").splitlines()
    if not lines:
        pytest.skip("nothing of this kind ships yet")
    assert [line for line in lines if not json.loads(line)["device"].startswith("NVIDIA")] == []


def test_measured_constants_reach_the_cost_model_of_that_part_alone(tmp_path, monkeypatch):
    problem, config = tirx_cuda.Gemm(m=8, n=16384, k=8192, b_layout="nk"), tirx_cuda.schedules.SplitConfig()
    row = {"part": "h100", "sms": 132, "values": {"dram_tma_bytes_per_second": 1e11}}
    (path := tmp_path / "constants.jsonl").write_text(json.dumps(row))
    monkeypatch.setattr(rates, "_MEASURED", path)
    monkeypatch.setattr(cost, "constants_of", cost.constants_of.__wrapped__)
    monkeypatch.setattr(Preset, "lowering", Preset.lowering.__wrapped__)
    assert estimate(problem, config, CHIPS["h100"]) == pytest.approx(16384 * 8192 * 2 / 1e11, rel=0.1)
    assert estimate(problem, config, CHIPS["h200"]) < 1e-4
