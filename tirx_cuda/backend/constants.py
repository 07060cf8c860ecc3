"""What the cost model knows of a chip beyond its peaks. constants.jsonl has what `tirx-cuda selftest` measured."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from .chips import Chip

FORMAT = 1
HERTZ = 1.75e9  # the model's unit of time. Every rate is converted to it, so it need not be the chip's clock.
_MEASURED = Path(__file__).with_suffix(".jsonl")


class Constants(NamedTuple):
    dram_rate: float  # bytes in a cycle
    l2_rate: float  # the same for each SM, while all load
    load_latency: float  # cycles until a stage has come from DRAM
    launch: float  # cycles


def measured_on(chip: Chip) -> dict[str, float]:
    rows = map(json.loads, _MEASURED.read_bytes().splitlines())
    return {
        name: value
        for row in rows
        if (row["part"], row["sms"]) == (chip.part, chip.sms)
        for name, value in row["values"].items()
    }


@functools.cache
def constants_of(chip: Chip) -> Constants:
    """Rules of thumb stand in for what has not been measured on that part."""
    values = measured_on(chip)
    dram = values.get("dram_tma_bytes_per_second") or values.get("dram_read_bytes_per_second")
    l2 = values.get("l2_tma_bytes_per_second")
    return Constants(
        dram_rate=(dram or 0.9 * chip.memory_bytes_per_second) / HERTZ,
        l2_rate=l2 / chip.sms / HERTZ if l2 else 42,
        load_latency=values.get("dram_tma_16kb_cycles", 1400),
        launch=values.get("launch_seconds", 0) * HERTZ or 2500,
    )
