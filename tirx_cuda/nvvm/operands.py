"""The kinds of operand that an op can declare, and what its body sees of them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tvm

from ..errors import InvalidArgumentError

Access = Literal["read", "write", "update"]
POINTER = "handle"


@dataclass(frozen=True)
class Register:
    """One operand inside an op's body. In an f-string it stands for its PTX register.

    With `:shared`, `:local` or `:constant`, a pointer stands for its address in that state space.
    """

    name: str
    dtype: str
    constant: int | None = None  # its value, if it is an integer known at compile time
    access: Access = "read"
    shared: bool = False  # a pointer is passed as its 32-bit shared-memory address

    @property
    def bits(self) -> int:
        if self.dtype == POINTER:
            return 32 if self.shared else 64
        return _bits(self.dtype)

    def __format__(self, spec: str) -> str:
        return f"%<{self.name}:{spec}>" if spec else f"%<{self.name}>"


@functools.cache
def _bits(dtype: str) -> int:
    parsed = tvm.DataType(dtype)
    return int(parsed.bits * parsed.lanes)


class Registers(tuple[Register, ...]):
    """A list operand. In an f-string it stands for the PTX vector `{a, b}`, and with `:bare` for `a, b`."""

    @property
    def dtype(self) -> str:
        return self[0].dtype

    def __format__(self, spec: str) -> str:
        listed = ", ".join(format(register) for register in self)
        return listed if spec == "bare" else f"{{{listed}}}"


@dataclass(frozen=True)
class Kind:
    """What a caller may pass for an operand."""

    description: str
    dtypes: tuple[str, ...] = ()  # empty: the op's body decides
    access: Access = "read"
    shared: bool = False
    group: bool = False

    def convert(self, name: str, value: Any, literal_dtype: str | None) -> Any:
        """The caller's value as IR. A Python number takes `literal_dtype` where this kind has no type."""
        if not self.group:
            return self._convert_one(name, value, literal_dtype)
        if tvm.tirx.is_buffer_var(value) and len(value.shape) == 1:
            value = [value[index] for index in range(int(value.shape[0]))]
        elif isinstance(value, tvm.ir.Tuple):
            value = list(value.fields)
        elif isinstance(value, int | float) or dtype_of(getattr(value, "scalar", value)):
            value = [value]
        if not isinstance(value, Sequence) or isinstance(value, str) or not value:
            raise InvalidArgumentError(f"{name} must be {self.description}, but it is {value!r}")
        return tvm.ir.Tuple([self._convert_one(name, item, literal_dtype) for item in value])

    def bind(self, name: str, operand: Any) -> Register | Registers:
        """Check an operand's IR, and describe it to the op's body."""
        if self.group != isinstance(operand, tvm.ir.Tuple):
            raise InvalidArgumentError(f"{name} must be {self.description}")
        if not self.group:
            return self._bind_one(name, name, operand)
        group = Registers(self._bind_one(name, f"{name}{i}", item) for i, item in enumerate(operand.fields))
        if len(dtypes := {register.dtype for register in group}) > 1:
            raise InvalidArgumentError(f"all of {name} must have one type, but it mixes {', '.join(sorted(dtypes))}")
        return group

    def _convert_one(self, name: str, value: Any, literal_dtype: str | None) -> Any:
        value = getattr(value, "scalar", value)  # T.local_scalar wraps its load
        if isinstance(value, tvm.ir.Expr):
            return value
        if not isinstance(value, int | float):
            raise InvalidArgumentError(f"{name} must be {self.description}, but it is {value!r}")
        default = "bool" if isinstance(value, bool) else "int32" if isinstance(value, int) else "float32"
        choices = self.dtypes or ((literal_dtype,) if literal_dtype else (default, "uint32", "int64", "uint64"))
        for dtype in choices:
            if _holds(dtype, value):
                return tvm.tirx.const(value, dtype)
        raise InvalidArgumentError(f"{name} is {value!r}, which does not fit {' or '.join(choices)}")

    def _bind_one(self, name: str, register: str, operand: Any) -> Register:
        dtype = dtype_of(operand)
        if dtype is None or (self.dtypes and dtype not in self.dtypes):
            raise InvalidArgumentError(
                f"{name} must be {self.description}, but its type is {dtype or type(operand).__name__}"
            )
        if self.access != "read" and not isinstance(operand, tvm.ir.TensorLoad):
            raise InvalidArgumentError(f"{name} is written, so it must be a local scalar or an element of a buffer")
        constant = int(operand.value) if isinstance(operand, tvm.tirx.IntImm) else None
        return Register(register, dtype, constant, self.access, self.shared)


def dtype_of(operand: Any) -> str | None:
    """The type of a scalar, vector or pointer expression, and None for anything else."""
    ty = getattr(operand, "ty", None)
    if isinstance(ty, tvm.ir.PointerType):
        return POINTER
    return str(ty.dtype) if isinstance(ty, tvm.ir.PrimType) else None


def _holds(dtype: str, value: float) -> bool:
    if dtype == "bool":
        return isinstance(value, int) and value in (0, 1)
    if "int" not in dtype:
        return "float" in dtype
    bits = tvm.DataType(dtype).bits
    low = 0 if dtype.startswith("u") else -(1 << bits - 1)
    return isinstance(value, int) and low <= value < low + (1 << bits)


def require_range(operand: Register, low: int, high: int, *, multiple: int = 1) -> None:
    """Check an operand whose value is known at compile time. Others are left to the simulator."""
    if operand.constant is not None:
        require_between(operand.name, operand.constant, low, high, multiple=multiple)


def require_between(name: str, value: int, low: int, high: int, *, multiple: int = 1) -> None:
    if not low <= value <= high or value % multiple:
        rule = f"a multiple of {multiple} " if multiple > 1 else ""
        raise InvalidArgumentError(f"{name} is {value}, but it must be {rule}from {low} to {high}")


def require_one_of(name: str, value: object, allowed: Any, why: str = "") -> None:
    if value not in allowed:
        choices = ", ".join(str(choice) for choice in allowed)
        raise InvalidArgumentError(f"{name} is {value}, but {why}{why and ' '}it must be one of {choices}")


def require_absent(why: str, **arguments: object) -> None:
    """Refuse the optional arguments that were given, where `why` says when they have no meaning."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise InvalidArgumentError(f"{name} cannot be given {why}. Leave it out.")


def require_bits(name: str, operand: Register | Registers, *allowed: int) -> int:
    """The width of a value whose bits an instruction moves without reading them."""
    first = operand if isinstance(operand, Register) else operand[0]
    if first.dtype == "bool" or first.bits not in allowed:
        widths = " or ".join(map(str, allowed))
        raise InvalidArgumentError(f"the type of {name} is {first.dtype}, but it must be a number of {widths} bits")
    return first.bits


def require_count(name: str, group: Registers, count: int, why: str) -> None:
    if len(group) != count:
        raise InvalidArgumentError(f"{name} has {len(group)} registers, but {why} takes {count}")


_WORD = ("int32", "uint32")
Bool = Annotated[Register, Kind("a bool", ("bool",))]
B16 = Annotated[Register, Kind("a 16-bit integer", ("uint16", "int16"))]
B32 = Annotated[Register, Kind("a 32-bit integer", _WORD)]
B64 = Annotated[Register, Kind("a 64-bit integer", ("uint64", "int64"))]
F32 = Annotated[Register, Kind("a float32", ("float32",))]
Value = Annotated[Register, Kind("a value")]
Pointer = Annotated[Register, Kind("a pointer or a uint64 address", (POINTER, "uint64"))]
Shared = Annotated[Register, Kind("a pointer to shared memory or a uint32 address", (POINTER, "uint32"), shared=True)]
Address = Annotated[Register, Kind("a pointer or an address", (POINTER, "uint32", "uint64"))]
Out = Annotated[Register, Kind("a destination", access="write")]
B32s = Annotated[Registers, Kind("a list of 32-bit integers", _WORD, group=True)]
B16s = Annotated[Registers, Kind("a list of 16-bit integers", ("uint16", "int16"), group=True)]
Values = Annotated[Registers, Kind("a list of values", group=True)]
Outs = Annotated[Registers, Kind("a list of destinations", access="write", group=True)]
Updated = Annotated[Registers, Kind("a list of registers that are read and written", access="update", group=True)]
