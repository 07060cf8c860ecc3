"""A chip's rates and latencies: the values in rates.csv, overridden by any that `tirx-cuda selftest` has measured."""

import csv
import json
from pathlib import Path

from .chips import Chip

FORMAT = 1  # the format version of constants.jsonl, which holds selftest's measurements
_MEASURED = Path(__file__).with_name("constants.jsonl")
_SAME_NAMES = {
    "l1_latency": "l1_latency_cycles", "l2_latency": "l2_latency_cycles", "shared_latency": "shared_latency_cycles",
    "launch_seconds": "launch_seconds", "pdl_launch_seconds": "pdl_launch_seconds", "hertz": "idle_hertz",
}  # fmt: skip
_ROWS_OF_16_KB = 128


def measured_on(chip: Chip) -> dict[str, float]:
    rows = map(json.loads, _MEASURED.read_bytes().splitlines())
    matching = (row for row in rows if (row["part"], row["sms"]) == (chip.part, chip.sms))
    return {name: value for row in matching for name, value in row["values"].items()}


def read_constants(path: Path, chip: Chip) -> dict[str, float]:
    """Read the constants that apply to a chip. A later row of the file overrides an earlier one.

    The column `chips` lists architectures and product names, with underscores for spaces. A MIG instance uses the
    constants of its GPU.
    """
    names = {"all", chip.arch.removesuffix("f"), chip.part.partition(" mig ")[0].replace(" ", "_")}
    with path.open(encoding="ascii") as file:
        return {row["name"]: float(row["value"]) for row in csv.DictReader(file) if names & set(row["chips"].split())}


def rates_of(chip: Chip) -> dict[str, float]:
    """Return a chip's rates by name. sim/timing/rates.py describes each of them.

    The measured L2 bandwidth is not used. It is for lines that one SM reads, and a GEMM's SMs share many requests.
    """
    values = read_constants(Path(__file__).with_suffix(".csv"), chip)
    measured = measured_on(chip)
    values |= {name: measured[key] for name, key in _SAME_NAMES.items() if key in measured}
    if dram := measured.get("dram_tma_bytes_per_second") or measured.get("dram_read_bytes_per_second"):
        values["dram_efficiency"] = dram / chip.memory_bytes_per_second
    if "l2_tma_16kb_cycles" in measured:
        cycles = measured["l2_tma_16kb_cycles"]
        values["tma_latency"] = cycles - _ROWS_OF_16_KB - values["tma_issue"] - values["mbarrier_latency"]
        values["dram_seconds"] = (measured["dram_tma_16kb_cycles"] - cycles) / values["hertz"]
    return values
