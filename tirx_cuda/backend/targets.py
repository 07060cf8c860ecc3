"""The chips that have a target tag, and how any CUDA target maps to one."""

from typing import Any, NamedTuple

import tvm

from ..errors import TargetError

KEY = "tirx_cuda"
_SMS_KEY = "sms="  # TVM refuses target attributes that it does not know, but keys are free text


class Chip(NamedTuple):
    """What templates and the cost model need to know. Rates are NVIDIA's published peaks."""

    name: str
    arch: str
    sms: int
    shared_bytes: int  # the most that one CTA may have
    l2_bytes: int
    memory_bytes_per_second: float
    flops_per_second: float  # dense 16-bit, accumulated in float32

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_tcgen05(self) -> bool:
        return self.arch in ("sm_100a", "sm_103a")


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("h100", "sm_90a", 132, 227 << 10, 50 << 20, 3.35e12, 989e12),
        Chip("h200", "sm_90a", 132, 227 << 10, 50 << 20, 4.8e12, 989e12),
        Chip("b200", "sm_100a", 148, 227 << 10, 126 << 20, 7.7e12, 2250e12),
        Chip("b300", "sm_103a", 148, 227 << 10, 126 << 20, 7.7e12, 2250e12),
        Chip("a100", "sm_80", 108, 163 << 10, 40 << 20, 2.04e12, 312e12),
        Chip("rtx5090", "sm_120", 170, 99 << 10, 96 << 20, 1.79e12, 210e12),
    )
}


def _attributes(chip: Chip) -> dict[str, Any]:
    return {
        "kind": "cuda",
        "arch": chip.arch,
        "model": chip.name,
        "keys": [KEY, "cuda", "gpu"],
        "max_shared_memory_per_block": 48 << 10,  # TVM's schedules take this as the limit of static allocations
        "max_threads_per_block": 1024,
        "thread_warp_size": 32,
        "registers_per_block": 1 << 16,
        "l2_cache_size_bytes": chip.l2_bytes,
    }


def register_tags() -> None:
    for chip in CHIPS.values():
        tvm.target.register_tag(f"{KEY}/{chip.name}", _attributes(chip))


def is_ours(target: Any) -> bool:
    return target is not None and KEY in target.keys


def chip_for(arch: str, name: str = "") -> Chip:
    """The chip of that name, else the first with that architecture, else the nearest that takes `mma.sync`."""
    digits = arch.removeprefix("sm_").rstrip("af")
    if not digits.isdigit() or int(digits) < 80:
        raise TargetError(f"The target's architecture is {arch or 'not set'}, but tirx-cuda needs sm_80 or later.")
    matches = [chip for chip in CHIPS.values() if chip.arch.rstrip("a") == f"sm_{digits}"]
    chip = next((chip for chip in matches if chip.name in name.lower()), matches[0] if matches else CHIPS["rtx5090"])
    return chip if chip.arch.endswith("a") else chip._replace(arch=arch, name=chip.name if matches else arch)


def chip_of(target: Any) -> Chip:
    chip = chip_for(str(target.attrs.get("arch", "")), str(target.attrs.get("model", "")))
    for key in target.keys:
        if key.startswith(_SMS_KEY):
            count = key.removeprefix(_SMS_KEY)
            if not count.isdigit() or int(count) < 1:
                raise TargetError(f"The target has the key {key!r}, but the count of SMs must be a positive integer.")
            chip = chip._replace(sms=int(count))
    return chip


def target_of(chip: Chip, host: Any = None) -> Any:
    attributes = _attributes(chip)
    attributes["keys"].append(f"{_SMS_KEY}{chip.sms}")
    return tvm.target.Target(attributes, host=host or "llvm")


def resolve(target: Any) -> Any:
    """Our form of a tag, a dict or a `Target` for CUDA. None stands for the local GPU."""
    if target is None:
        from .driver import local_chip

        return target_of(local_chip())
    tags = ", ".join(f"{KEY}/{name}" for name in CHIPS)
    try:
        given = tvm.target.Target(target)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TargetError(f"{target!r} is not a target. Use one of {tags}, or any CUDA target.") from error
    if given.kind.name != "cuda":
        raise TargetError(f"The target is {given.kind.name}, but tirx-cuda builds for CUDA. Use one of {tags}.")
    return target_of(chip_of(given), given.host)
