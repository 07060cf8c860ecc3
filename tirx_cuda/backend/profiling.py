"""Gives the simulator's timing what it needs from the toolchain, and of the chip."""

import functools
from collections.abc import Sequence
from typing import Any

from ..architectures import parse_arch
from ..errors import InvalidArgumentError, TargetError
from ..sim.launching import Argument
from ..sim.linker import load_program
from ..sim.machine.shape import check_shape
from ..sim.timing.estimating import Estimate
from ..sim.timing.observing import Observed, observe
from ..sim.timing.rates import Rates
from ..sim.timing.sass import MachineCode, parse_sass
from ..sim.timing.tracing import MOST_STEPS, Launch
from .chips import Chip, resident_clusters
from .rates import measured_on, rates_of
from .slow_code import serialised_wgmmas
from .toolchain import assemble, disassemble


def profiler_rates(chip: Chip) -> Rates:
    measured, rates = measured_on(chip), rates_of(chip)
    return Rates(
        chip.part, chip.sms, chip.shared_bytes, chip.l2_bytes, chip.flops_per_second, chip.memory_bytes_per_second,
        chip.tensor_flops_per_cycle(rates["hertz"]),
        lambda size: max(1, int(measured.get(f"resident_clusters_of_{size}") or resident_clusters(chip.sms, size))),
        **rates,
    )  # fmt: skip


def estimate_launch(ptx: str, chip: Chip, **launch: Any) -> Estimate:
    return Estimate(observe_launch(ptx, chip, **launch), profiler_rates(chip))


def observe_launch(
    ptx: str, chip: Chip, *, grid: Sequence[int], block: Sequence[int], cluster: Sequence[int], shared_bytes: int,
    kernel: str | None, args: Sequence[Argument], names: Sequence[str] | None = None, dependent: bool = False,
    max_steps: int = MOST_STEPS, warm_l2: bool = False,
) -> Observed:  # fmt: skip
    program = load_program(ptx, kernel)
    shape, written_for = check_shape(program, grid, block, cluster, shared_bytes), parse_arch(program.target)
    local = parse_arch(chip.arch)
    if not (written_for.runs_on(local) or (not written_for.suffix and written_for.number <= local.number)):
        raise TargetError(f"The PTX is for {program.target}, which the {chip.part.upper()} ({chip.arch}) cannot run.")
    if (shared := program.sizes["shared"] + shared_bytes) > chip.shared_bytes:
        raise InvalidArgumentError(
            f"{program.name} needs {shared} bytes of shared memory, but the chip has {chip.shared_bytes}."
        )
    machine_code, launch = _machine_code(ptx, chip.arch, program.name), Launch(shape, args, names, max_steps)
    return observe(ptx, program.name, machine_code, launch, profiler_rates(chip), dependent=dependent, warm=warm_l2)


@functools.lru_cache(maxsize=8)
def _machine_code(ptx: str, arch: str, kernel: str) -> MachineCode:
    """The line table changes no instruction."""
    binary = assemble(ptx, arch, "--generate-line-info", f"--entry={kernel}")
    listing = disassemble(binary.cubin, "--print-instruction-encoding", "--print-line-info-ptx")
    return MachineCode(parse_sass(listing, kernel), binary.resources(kernel).registers, any(serialised_wgmmas(binary)))
