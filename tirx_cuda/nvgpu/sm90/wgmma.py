"""Hopper's MMA over whole tiles."""

from collections.abc import Sequence

from ...enums.nvvm import MMALayout, WGMMATypes
from ...errors import InvalidArgumentError
from ...workarounds import Piece
from ..cta import Cta
from ..fragments import Fragment, OperandRegisters
from ..statements import Expr, assign, nvvm, registers
from ..tiles import Tile, size_of

_TYPES = {
    "float16": WGMMATypes.f16,
    "bfloat16": WGMMATypes.bf16,
    "float32": WGMMATypes.tf32,
    "float8_e4m3fn": WGMMATypes.e4m3,
    "float8_e5m2": WGMMATypes.e5m2,
    "int8": WGMMATypes.s8,
    "uint8": WGMMATypes.u8,
}
_MIXING = ({"float8_e4m3fn", "float8_e5m2"}, {"int8", "uint8"})
STEP_BYTES = 32  # of K, in one instruction

RegisterOperand = Sequence[Sequence[Sequence[Expr]]]
"""Four registers for each block of 64 rows and each step of K, indexed [block][step]."""


def accumulator_layout(cta: Cta, rows: int, columns: int) -> Fragment:
    """With no registers."""
    return Fragment(None, rows // 64, columns, cta.lane, cta.warp % 4 * 16, 64)


def _fragment(cta: Cta, rows: int, columns: int, dtype: str) -> Fragment:
    return accumulator_layout(cta, rows, columns).like(dtype, "sums")


def zeroed_fragment(cta: Cta, rows: int, columns: int) -> Fragment:
    """Registers with an accumulator's layout, for sums that the threads add up themselves."""
    fragment = _fragment(cta, rows, columns, "float32")
    fragment.fill(0)
    return fragment


class Accumulator(Piece):
    """A warpgroup's sums of `rows` x `columns`. They can be had only through `result`, which waits for them."""

    def __init__(self, cta: Cta, rows: int, columns: int, dtype: str = "float32") -> None:
        if rows < 64 or rows % 64 or columns % 8 or not 8 <= columns <= 256 or dtype not in ("float32", "int32"):
            raise InvalidArgumentError(
                f"The accumulator is {rows} x {columns} of {dtype}, but wgmma needs a multiple of 64 rows, "
                "a multiple of 8 columns up to 256, and float32 or int32."
            )
        self._fragment = _fragment(cta, rows, columns, dtype)

    def multiply(self, a: Tile | Fragment | RegisterOperand, b: Tile, *, accumulate: Expr = True) -> None:
        """Start `sums += a @ b`, or `sums = a @ b`, as one group. `b` is [K, N]: pass `tile.T` for one stored [N, K].

        Its operands must stay as they are until `wait_for_products` or `result` has covered it.
        """
        sums, depth = self._fragment, STEP_BYTES // size_of(b.dtype)
        steps = b.shape[0] // depth
        if isinstance(a, Fragment):
            if a.columns != b.shape[0]:
                raise InvalidArgumentError(f"a has {a.columns} columns, but b has {b.shape[0]} rows.")
            a = [[a.as_operand(block, step, b.dtype) for step in range(steps)] for block in range(a.blocks)]
        a_shape = a.shape if isinstance(a, Tile) else (64 * len(a), depth * len(a[0]))
        if (a_shape, b.shape) != ((64 * sums.blocks, steps * depth), (steps * depth, sums.columns)):
            raise InvalidArgumentError(
                f"{a_shape} @ {b.shape} does not give {64 * sums.blocks} x {sums.columns} in steps of {depth} along K."
            )
        a_dtype = a.dtype if isinstance(a, Tile) else _dtype_of_registers(a, b.dtype)
        if not {a_dtype, b.dtype} <= _TYPES.keys():
            raise InvalidArgumentError(f"wgmma cannot multiply {a_dtype} by {b.dtype}. It takes {', '.join(_TYPES)}.")
        options = {
            "a_type": _TYPES[a_dtype],
            "b_type": _TYPES[b.dtype],
            "d_type": WGMMATypes.s32 if sums.dtype == "int32" else WGMMATypes.f32,
            "a_layout": MMALayout.col if isinstance(a, Tile) and a.transposed else MMALayout.row,
            "b_layout": MMALayout.col if b.transposed else MMALayout.row,
        }
        held: Expr = None if isinstance(a, Tile) else _hold(a)
        nvvm.wgmma_fence(held)
        for step in range(steps):
            for block in range(sums.blocks):
                if isinstance(a, Tile):
                    a_operand = [a.rows(64 * block, 64).columns(step * depth, depth).descriptor()]
                else:
                    a_operand = [held[(block * steps + step) * 4 + at] for at in range(4)]
                per_block = sums.columns // 2
                nvvm.wgmma(
                    [sums.values[block * per_block + at] for at in range(per_block)],
                    a_operand,
                    b.rows(step * depth, depth).T.descriptor(),
                    accumulate if step == 0 else True,
                    **options,
                )
        nvvm.wgmma_commit_group()

    def result(self, pending: int = 0) -> Fragment:
        """Wait for the sums. `pending` is how many groups were started after this accumulator's last."""
        nvvm.wgmma_wait_group(self._fragment.values, pending=pending)
        return self._fragment

    def resume(self) -> None:
        """Call this after changing the `result` in place, before the next `multiply` adds to it."""
        nvvm.wgmma_fence(self._fragment.values)


def _dtype_of_registers(operand: RegisterOperand, b_dtype: str) -> str:
    """Registers that an author packed are taken to hold B's type."""
    steps = [step for block in operand for step in block]
    if {len(step) for step in steps} != {4} or len({len(block) for block in operand}) != 1:
        raise InvalidArgumentError("A in registers needs four for each step, and as many steps in each block.")
    if floats := [word.ty.dtype for step in steps for word in step if "float" in str(getattr(word, "ty", ""))]:
        raise InvalidArgumentError(f"A register of A is {floats[0]}, but it must be a uint32 of bits. Use as_operand.")
    dtypes = {step.dtype if isinstance(step, OperandRegisters) else b_dtype for step in steps}
    mixes = next((each for each in _MIXING if b_dtype in each), {b_dtype})
    if len(dtypes) > 1 or not dtypes <= mixes:
        raise InvalidArgumentError(
            f"A's registers hold {' and '.join(sorted(dtypes))}, but b is {b_dtype}. Pass that type to as_operand."
        )
    return dtypes.pop()


def _hold(operand: RegisterOperand) -> Expr:
    """All registers must be computed before the fence, and none between the instructions."""
    words = [word for block in operand for step in block for word in step]
    held = registers(len(words), "uint32", "operand")
    for at, word in enumerate(words):
        assign(held[at], word)
    return held


def wait_for_products(pending: int) -> None:
    """Wait until at most `pending` of this warpgroup's `multiply`s still read their operands."""
    nvvm.wgmma_wait_group(pending=pending)
