"""The profiler on the package's own kernels."""

import itertools
import json
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

import tirx_cuda
from tirx_cuda import Gemm, InvalidArgumentError
from tirx_cuda.backend import targets
from tirx_cuda.backend.chips import PARTS
from tirx_cuda.backend.profiling import profiler_rates
from tirx_cuda.schedules import BlackwellConfig, HopperConfig, PortableConfig, Quantize, SplitConfig
from tirx_cuda.sim.timing import recorder

ROOT = Path(__file__).parents[2]
DENSE = Gemm(m=None, n=2048, k=512, b_layout="nk")


def profile(problem, chip, config=None, **extents):
    kernel = tirx_cuda.compile(problem, f"tirx_cuda/{chip}", config)
    return kernel.profile(*problem.with_extents(**extents).placeholders().values())


@pytest.mark.parametrize(
    ("chip", "config", "tile"),
    [
        ("h100", HopperConfig(cluster_m=2), (256, 256)),
        ("h100", HopperConfig(tile_n=128, pingpong=True), (128, 128)),
        ("h100", SplitConfig(tile_m=64, tile_n=64, split_k=2), (64, 64)),
        ("b200", BlackwellConfig(), (256, 256)),
        ("b200", BlackwellConfig(tile_m=128, tile_n=128, launch_control=True), (128, 128)),
        ("a100", PortableConfig(), (128, 128)),
    ],
    ids=str,
)
def test_the_machine_code_that_is_walked_does_the_problems_work_and_no_more(chip, config, tile):
    m, n, k = 4096, DENSE.n, DENSE.k
    report = profile(DENSE, chip, config, m=m)
    (launch,) = report._launches
    estimate = launch.estimate
    assert estimate.mma_cycles * estimate.rates.tensor_flops_per_cycle == pytest.approx(2 * m * n * k, rel=0.001)
    assert estimate.bytes.loaded == pytest.approx(2 * m * n * k * (1 / tile[0] + 1 / tile[1]), rel=0.001)
    assert estimate.bytes.compulsory == pytest.approx(2 * (m * k + n * k + m * n), rel=0.001)
    assert report.seconds > DENSE.with_extents(m=m).work(targets.CHIPS[chip], {}).least_seconds(targets.CHIPS[chip])
    assert not re.search("note|bank conflict|spill|serialised", str(report))
    assert str(report).startswith("Estimate for") and "Profile: an estimate" in repr(report)


@pytest.mark.filterwarnings("ignore::tirx_cuda.FallbackWarning")
@pytest.mark.parametrize(("chip", "dtype", "k"), [("h100", "bfloat16", 255), ("rtx5090", "int8", 256)])
def test_the_walk_runs_each_access_as_often_as_the_simulator_did(chip, dtype, k):
    estimate = profile(Gemm(m=2048, n=2048, k=k, dtype=dtype, b_layout="nk"), chip)._launches[-1].estimate
    walker, warp = estimate.record.path_finder, estimate.record.trace.warps[0]
    walked = Counter(
        sass.line for step in walker.walk(warp) for at in step.path if (sass := walker.code[at]).has_effect
    )
    assert {line: walked[line] for line in warp.accesses} == {
        line: stats.visits for line, stats in warp.accesses.items()
    }
    assert not estimate.record.trace.used_data


def test_the_busiest_cta_of_uneven_groups_decides():
    problem = Gemm(m=512, n=1024, k=1024, batch=32, grouping="masked", a_layout="bmk", b_layout="bnk")
    kernel, arguments = tirx_cuda.compile(problem, "tirx_cuda/h100", HopperConfig()), problem.placeholders()

    def products(sizes):
        (launch,) = kernel.profile(*(arguments | {"group_sizes": np.array(sizes, np.int32)}).values())._launches
        return launch.estimate.mma_cycles / (128 * 256 * 1024 * 2 / 4096), launch.seconds

    (_, nothing), (few, one_wave), (many, two_waves) = map(products, ([0] * 32, [128] * 32, [129] + [128] * 30 + [256]))
    assert (few, many) == pytest.approx((128, 136), rel=0.001)
    assert nothing < one_wave / 4 and 1.2 * one_wave < two_waves < 2 * one_wave


def test_a_trace_that_is_truncated_gives_nearly_the_same_time(monkeypatch):
    small = {"tag": "tirx_cuda/h100", "keys": ["tirx_cuda", "cuda", "gpu", "sms=2"]}
    problem = Gemm(m=512, n=1024, k=1024, b_layout="nk")
    kernel = tirx_cuda.compile(problem, small, HopperConfig(tile_m=64, consumers=1))
    monkeypatch.setattr(recorder, "_TRUNCATE_AFTER_PHASES", 10**6)
    whole = kernel.profile(*problem.placeholders().values())
    monkeypatch.setattr(recorder, "_TRUNCATE_AFTER_PHASES", 200)
    cut = kernel.profile(*problem.placeholders().values())
    assert [result._launches[0].estimate.record.trace.is_truncated for result in (whole, cut)] == [False, True]
    assert cut.seconds == pytest.approx(whole.seconds, rel=0.05)


def test_another_family_and_a_call_with_no_launch():
    assert re.search(r"busy .*DRAM (9\d|100)%", str(profile(Quantize("mxfp8", rows=8192, k=8192), "b200")))
    empty = profile(DENSE, "h100", HopperConfig(cluster_m=2), m=0)
    assert (empty.seconds, str(empty)) == (0, "Estimate for 0 launches: 0.0 us")
    with pytest.raises(InvalidArgumentError):
        tirx_cuda.compile(DENSE, "tirx_cuda/h100", HopperConfig(cluster_m=2)).profile(*[np.empty((4, 4))] * 3)


def test_the_timeline(tmp_path):
    estimate = profile(DENSE, "h100", HopperConfig(cluster_m=2), m=4096)
    estimate.save_trace(tmp_path / "trace.json")
    events, tracks = json.loads((tmp_path / "trace.json").read_text())["traceEvents"], defaultdict(list)
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    for event in (event for event in events if event["ph"] == "X"):
        tracks[event["tid"]].append((round(event["ts"] * 1000), round((event["ts"] + event["dur"]) * 1000)))
    assert all(before[1] <= after[0] for spans in tracks.values() for before, after in itertools.pairwise(spans))
    assert max(spans[-1][1] for spans in tracks.values()) == pytest.approx(estimate.seconds * 1e9, rel=0.15)
    assert {"warp 0 (wgmma, stores)", "warp 8 (TMA loads)", "tensor cores", "TMA"} <= set(names.values())
    assert any(
        event["name"] == "waits for `stages.pipeline.full`" and ".py:" in event["args"]["line"] for event in events
    )

    estimate.save_trace(tmp_path / "trace.png")
    assert (tmp_path / "trace.png").read_bytes().startswith(b"\x89PNG")
    for path, message in (("trace.txt", "must end in .json"), ("none/trace.json", "does not exist")):
        with pytest.raises(InvalidArgumentError, match=message):
            estimate.save_trace(tmp_path / path)


@pytest.mark.parametrize("chip", PARTS.values(), ids=PARTS)
def test_every_part_has_all_constants_and_can_reach_its_peak(chip):
    rates = profiler_rates(chip)
    assert 0.75 < rates.tensor_flops_per_cycle * rates.sms * rates.hertz / chip.flops_per_second < 1.35


def test_each_constant_has_a_source():
    rows = (ROOT / "tirx_cuda/backend/rates.csv").read_text().splitlines()
    assert all(len(row.split(",")) == 4 and row.split(",")[3] for row in rows)


def test_hopper_attention_is_no_faster_than_the_best_published_kernels():
    """FlashAttention-3 and cuDNN reach 648 to 702 TFLOP/s with this design."""
    problem = tirx_cuda.Attention(queries=128, keys=8192, heads=132, kv_heads=1, depth=128)
    assert 620e12 < 4 * 128 * 8192 * 132 * 128 / profile(problem, "h100").seconds < 720e12


def test_a_chain_of_launches_that_prefetch_under_pdl_is_no_faster_than_dram():
    """TMA alone was measured to read 3.16 TB/s on an H100."""
    report = profile(Gemm(m=1, n=6144, k=4096, b_layout="nk"), "h100")
    assert report._launches[0].overlap_seconds and report.launches[0].dram_bytes / report.seconds < 3.16e12
