"""The GPUs that the package knows. chips.csv has published peaks, with each architecture's usual part first."""

import csv
import functools
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ..architectures import parse_arch
from ..errors import TargetError

_MIG_EIGHTHS = {1: 1, 2: 2, 3: 4, 4: 4, 7: 8}  # of the memory and the L2, by the slices of compute


class Chip(NamedTuple):
    """What templates and the cost model need to know of a GPU."""

    name: str  # which parts share tuning records, if their counts of SMs agree
    arch: str
    sms: int
    shared_bytes: int  # the most that one CTA may have
    l2_bytes: int
    memory_bytes_per_second: float
    flops_per_second: float  # dense 16-bit, accumulated in float32
    part: str  # the product, which gives the peaks

    @property
    def capability(self) -> int:
        return parse_arch(self.arch).number

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_tcgen05(self) -> bool:
        return self.arch in ("sm_100a", "sm_103a", "sm_110a")

    @property
    def has_tcgen05_int8(self) -> bool:
        return self.has_tcgen05 and self.arch != "sm_103a"

    @property
    def has_float8(self) -> bool:
        return self.capability >= 89

    @property
    def has_sub_byte_floats(self) -> bool:
        """Conversions to and from the 4- and 6-bit types, which only code for one chip or one family may use."""
        return self.capability >= 100 and bool(parse_arch(self.arch).suffix)

    @property
    def has_pdl(self) -> bool:
        """Programmatic dependent launch."""
        return self.capability >= 90

    @property
    def float4_speedup(self) -> int:
        """The peak of 4-bit floats, over that of 8-bit ones."""
        return 3 if self.arch == "sm_103a" else 2

    def tensor_flops_per_cycle(self, hertz: float) -> int:
        """Of one SM, on 16-bit elements. It is a power of two, but the published peak is at a clock of its own."""
        return 1 << round(self.flops_per_second / self.sms / hertz * 1.5).bit_length() - 1

    def with_sms(self, sms: int) -> "Chip":
        """Each is as fast as before."""
        return self._replace(sms=sms, flops_per_second=self.flops_per_second * (sms / self.sms))


def resident_clusters(sms: Any, cluster: int) -> Any:
    """How many run at once, at one CTA for each SM. `sms` may be an expression.

    A cluster stays within a GPC, and chips differ in how many SMs each GPC has. An H100 was measured to hold
    30 clusters of 4 and 15 of 8, so those above 2 are counted on ten elevenths of the SMs.
    """
    return (sms if cluster <= 2 else sms * 10 // 11) // cluster


def _read_parts() -> dict[str, Chip]:
    with Path(__file__).with_suffix(".csv").open(encoding="ascii") as file:
        _, *rows = csv.reader(file)
    return {
        part: Chip(name, arch, int(sms), int(shared) << 10, int(l2) << 20, float(memory) * 1e12, int(peak) * 1e12, part)
        for part, name, arch, sms, shared, l2, memory, peak in rows
    }


PARTS = _read_parts()


@functools.cache
def chip_for(arch: str, product: str = "") -> Chip:
    """The part that a product's name stands for, such as "NVIDIA H100 PCIe". With no name, the usual one."""
    if (capability := parse_arch(arch).number) < 80:
        raise TargetError(f"The target's architecture is {arch}, but tirx-cuda needs sm_80 or later.")
    parts = [chip for chip in PARTS.values() if chip.capability == capability]
    words = re.findall(r"[a-z0-9]+", product.lower().replace("rtx ", "rtx"))
    named = [chip for chip in parts if set(chip.part.split()) <= set(words)]
    chip = max(named, key=lambda chip: len(chip.part), default=parts[0] if parts else PARTS["rtx5090"])
    if not (named or product == chip.part) and (product or not parts):
        warnings.warn(
            f"The peaks of {product or arch} are not known, so configs are chosen by those of an {chip.part.upper()}, "
            "for each SM. `tirx-cuda tune` measures them instead.",
            stacklevel=2,
        )
    if not parse_arch(chip.arch).is_specific:
        chip = chip._replace(arch=arch, name=chip.name if parts else arch)
    if (mig := re.search(r"mig (\d)g", " ".join(words))) and (eighths := _MIG_EIGHTHS.get(int(mig[1]))):
        memory, l2 = chip.memory_bytes_per_second * eighths / 8, chip.l2_bytes * eighths // 8
        chip = chip._replace(part=f"{chip.part} {mig[0]}", memory_bytes_per_second=memory, l2_bytes=l2)
    return chip
