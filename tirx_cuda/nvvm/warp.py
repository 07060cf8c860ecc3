"""Exchanges between the lanes of a warp."""

from ..enums.nvvm import ShflKind
from ..errors import InvalidArgumentError
from .archs import since
from .asm import RESULT, Ptx
from .op import op
from .operands import B32, Register, Value, require_one_of


def _members(mask: Register | None) -> str:
    return "0xffffffff" if mask is None else f"{mask}"


@op(examples=lambda: [{"value": "float32"}, {"value": "int32", "mask": "uint32", "width": 8}])
def shfl_sync(value: Value, lane: B32, mask: B32 | None = None, *, kind: ShflKind, width: int = 32) -> Ptx:
    """Another lane's 32-bit `value`, within groups of `width` lanes. No `mask` means the whole warp."""
    if value.bits != 32:
        raise InvalidArgumentError(f"value is a {value.dtype}, but it must have 32 bits. Shuffle it in 32-bit parts.")
    require_one_of("width", width, (1, 2, 4, 8, 16, 32))
    clamp = (32 - width) << 8 | (0 if kind is ShflKind.up else 31)
    return Ptx(f"shfl.sync.{kind.name}.b32 {RESULT}, {value}, {lane}, {clamp}, {_members(mask)};", result=value.dtype)


@op(needs=since(90), examples=lambda: [{}, {"mask": "uint32"}])
def elect_sync(mask: B32 | None = None) -> Ptx:
    """True in one lane, which is the same each time for one `mask`."""
    return Ptx(f"elect.sync _|{RESULT}, {_members(mask)};", result="bool")
