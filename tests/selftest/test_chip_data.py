"""What selftest brought back from real GPUs."""

import importlib
import json
import statistics
from pathlib import Path

import pytest

import tirx_cuda
from tirx_cuda.backend import rates
from tirx_cuda.backend.chips import resident_clusters
from tirx_cuda.backend.targets import CHIPS
from tirx_cuda.schedules.core.registry import estimate
from tirx_cuda.schedules.gemm import cost
from tirx_cuda.schedules.gemm.presets.template import Preset
from tirx_cuda.selftest import benchmark
from tirx_cuda.selftest.recordings import Recording
from tirx_cuda.suites import goals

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


def test_every_shipped_shape_is_an_item_of_the_benchmark():
    shapes = goals.shipped_shapes(CHIPS["h100"])
    assert list(benchmark.named(shapes).values()) == list(shapes)


def test_the_resident_clusters_are_those_of_the_chip():
    measured = rates.measured_on(CHIPS["h100"])
    for size in (2, 3, 4, 6, 8):
        assert resident_clusters(132, size) == measured[f"resident_clusters_of_{size}"]


def test_the_cost_model_chooses_configs_that_were_fast_on_the_chip(monkeypatch):
    """The times are stored ones, so nothing is timed here."""
    folder = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(folder)
    fitting = importlib.import_module("cost_model_fit")
    cases = fitting.cases_in(folder / "measured" / "h100.jsonl", CHIPS["h100"]).values()
    regrets = [fitting.regret(case, cost.constants_of(CHIPS["h100"])[0]) for case in cases]
    assert statistics.geometric_mean(regrets) < 1.04 and max(regrets) < 1.35
