"""The known GPUs. chips.csv has their published peaks, and lists each architecture's default product first."""

import csv
import functools
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ..architectures import parse_arch
from ..errors import TargetError

# Maps a MIG instance's compute slices to its eighths of the memory and L2.
_MIG_EIGHTHS = {1: 1, 2: 2, 3: 4, 4: 4, 7: 8}


class Chip(NamedTuple):
    """The properties of a GPU that templates and the cost model use."""

    name: str  # products with the same name and SM count share tuning records
    arch: str
    sms: int
    shared_bytes: int  # the limit of shared memory per CTA
    l2_bytes: int
    memory_bytes_per_second: float
    flops_per_second: float  # for dense 16-bit operands with float32 accumulation
    part: str  # the product name, which determines the peaks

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
    def has_block_scaled_mma_sync(self) -> bool:
        return parse_arch(self.arch).family == 12

    @property
    def has_float8(self) -> bool:
        return self.capability >= 89

    @property
    def has_sub_byte_floats(self) -> bool:
        """True if the 4- and 6-bit conversions exist. They need an architecture-specific or family-specific target."""
        return self.capability >= 100 and bool(parse_arch(self.arch).suffix)

    @property
    def has_pdl(self) -> bool:
        """True if the chip supports programmatic dependent launch."""
        return self.capability >= 90

    @property
    def float4_speedup(self) -> int:
        """The ratio of the FP4 peak to the FP8 peak."""
        return 3 if self.arch == "sm_103a" else 2

    def tensor_flops_per_cycle(self, hertz: float) -> int:
        """Return one SM's 16-bit FLOPs per cycle.

        The true value is a power of two, so this rounds to one: the published peak may assume a different clock.
        """
        return 1 << round(self.flops_per_second / self.sms / hertz * 1.5).bit_length() - 1

    def with_sms(self, sms: int) -> "Chip":
        """Return the same chip with another number of SMs, each as fast as before."""
        return self._replace(sms=sms, flops_per_second=self.flops_per_second * (sms / self.sms))


# GPC sizes that give the resident clusters measured on an H100. Its other 8 SMs take only clusters of up to 2.
_H100_GPCS, _H100_SMS = (18, 18, 16, 16, 16, 16, 16, 8), 132


def resident_clusters(sms: Any, cluster: int) -> Any:
    """Return how many clusters run at once with one CTA per SM. `sms` may be an expression.

    A cluster must fit in one GPC, and the number of SMs per GPC varies between chips. For clusters larger than 2, every
    chip is assumed to lose the same share of its SMs as an H100 does.
    """
    return sms // cluster if cluster <= 2 else sms * sum(gpc // cluster for gpc in _H100_GPCS) // _H100_SMS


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
    """Return the chip for a product name such as "NVIDIA H100 PCIe", or the architecture's default if there is none."""
    if (capability := parse_arch(arch).number) < 80:
        raise TargetError(f"The target's architecture is {arch}, but tirx-cuda needs sm_80 or later.")
    parts = [chip for chip in PARTS.values() if chip.capability == capability]
    words = re.findall(r"[a-z0-9]+", product.lower().replace("rtx ", "rtx"))
    named = [chip for chip in parts if set(chip.part.split()) <= set(words)]
    chip = max(named, key=lambda chip: len(chip.part), default=parts[0] if parts else PARTS["rtx5090"])
    if not (named or product == chip.part) and (product or not parts):
        warnings.warn(
            f"The peaks of {product or arch} are not known, so configs are chosen by those of an {chip.part.upper()}, "
            "per SM. `tirx-cuda tune` measures them instead.",
            stacklevel=2,
        )
    if not parse_arch(chip.arch).is_specific:
        # Code for the family runs on the same chips, and only it has the block-scaled MMAs.
        for_family = "f" * (parse_arch(arch).family == 12 and not parse_arch(arch).suffix)
        chip = chip._replace(arch=arch + for_family, name=chip.name if parts else arch.removesuffix("f"))
    if (mig := re.search(r"mig (\d)g", " ".join(words))) and (eighths := _MIG_EIGHTHS.get(int(mig[1]))):
        memory, l2 = chip.memory_bytes_per_second * eighths / 8, chip.l2_bytes * eighths // 8
        chip = chip._replace(part=f"{chip.part} {mig[0]}", memory_bytes_per_second=memory, l2_bytes=l2)
    return chip
