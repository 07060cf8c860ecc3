"""The profiler's constants for a chip: rates.csv, where `tirx-cuda selftest` has not measured that part."""

import csv
import functools
from pathlib import Path

from ..sim.timing.rates import Rates
from .chips import Chip, resident_clusters
from .constants import measured_on

_SAME_NAMES = {
    "l1_latency": "l1_latency_cycles", "l2_latency": "l2_latency_cycles", "shared_latency": "shared_latency_cycles",
    "launch_seconds": "launch_seconds", "pdl_launch_seconds": "pdl_launch_seconds", "hertz": "idle_hertz",
}  # fmt: skip
_ROWS_OF_16_KB = 128


def rates_of(chip: Chip) -> Rates:
    """A later row of the file overrides an earlier one. Its chips are architectures or parts."""
    with Path(__file__).with_suffix(".csv").open(encoding="ascii") as file:
        names = {"all", chip.arch, chip.part}
        values = {row["name"]: float(row["value"]) for row in csv.DictReader(file) if names & set(row["chips"].split())}
    measured = measured_on(chip)
    values |= {name: measured[key] for name, key in _SAME_NAMES.items() if key in measured}
    if dram := measured.get("dram_tma_bytes_per_second") or measured.get("dram_read_bytes_per_second"):
        values["dram_efficiency"] = dram / chip.memory_bytes_per_second
    if l2 := measured.get("l2_tma_bytes_per_second") or measured.get("l2_read_bytes_per_second"):
        values["l2_bytes_per_second_per_sm"] = l2 / chip.sms
    if "l2_tma_16kb_cycles" in measured:
        cycles = measured["l2_tma_16kb_cycles"]
        values["tma_latency"] = cycles - _ROWS_OF_16_KB - values["tma_issue"] - values["mbarrier_latency"]
        values["dram_seconds"] = (measured["dram_tma_16kb_cycles"] - cycles) / values["hertz"]
    return Rates(
        chip.part, chip.sms, chip.shared_bytes, chip.l2_bytes, chip.flops_per_second, chip.memory_bytes_per_second,
        functools.partial(_resident_clusters, chip.sms, measured), **values,
    )  # fmt: skip


def _resident_clusters(sms: int, measured: dict[str, float], size: int) -> int:
    return max(1, int(measured.get(f"resident_clusters_of_{size}") or resident_clusters(sms, size)))
