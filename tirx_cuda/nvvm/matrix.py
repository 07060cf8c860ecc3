"""Moving 8 x 8 matrices between shared memory and a warp's registers."""

from ..enums.nvvm import MMALayout
from ..errors import InvalidArgumentError
from .archs import since
from .asm import Ptx
from .op import op
from .operands import Outs, Registers, Shared, Values


def _qualifiers(registers: Registers, layout: MMALayout) -> str:
    if len(registers) not in (1, 2, 4) or registers[0].bits != 32:
        raise InvalidArgumentError(
            f"registers holds {len(registers)} of {registers.dtype}, but it must hold 1, 2 or 4 of a 32-bit type"
        )
    return f"sync.aligned.m8n8.x{len(registers)}{'.trans' * (layout is MMALayout.col)}.shared.b16"


@op(examples=lambda: [{"registers": ["uint32"] * count} for count in (1, 2, 4)])
def ldmatrix(registers: Outs, row: Shared, *, layout: MMALayout = MMALayout.row) -> Ptx:
    """Load one matrix into each register. Lanes 8i to 8i + 7 give the 16-byte rows of matrix i."""
    return Ptx(f"ldmatrix.{_qualifiers(registers, layout)} {registers}, [{row}];")


@op(needs=since(90), examples=lambda: [{"registers": ["uint32"] * count} for count in (1, 2, 4)])
def stmatrix(row: Shared, registers: Values, *, layout: MMALayout = MMALayout.row) -> Ptx:
    """Store one matrix from each register. Lanes 8i to 8i + 7 give the 16-byte rows of matrix i."""
    return Ptx(f"stmatrix.{_qualifiers(registers, layout)} [{row}], {registers};")
