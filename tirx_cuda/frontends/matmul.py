"""`matmul`: a product in one call."""

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import tvm
from tvm.tirx.script import builder as T

from ..backend import targets
from ..backend.chips import Chip
from ..backend.kernel import Kernel
from ..backend.launching import note_write
from ..errors import InvalidArgumentError
from ..planning import choice as planning
from ..schedules import Gemm
from ..schedules.core.arguments import Arguments, HostLoop, Tensor
from ..schedules.core.host import build_function, pointer_to
from ..schedules.core.operand import Operand
from ..schedules.core.plan import Plan
from ..schedules.core.registry import legal_configs, remembered, why_not
from ..schedules.core.template import Config
from .calls import Options, pose
from .checkpoints.packed_weights import PackedWeights, unpacked_call
from .compiling import cached_kernel, checked_plan
from .tensors import Description, as_array, chip_holding, empty_like, fields_of

_log = logging.getLogger("tirx_cuda")
_TENSORS = (
    *("a", "b", "bias", "out", "b2", "bias2", "residual", "group_sizes"),
    *("a_scale", "b_scale", "b2_scale", "a_tensor_scale", "b_tensor_scale", "b2_tensor_scale"),
    *("b_row_scale", "b2_row_scale", "b_metadata", "b2_metadata", "k_order"),  # those of a `PackedWeights`
)
_OUT = _TENSORS.index("out")


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    b2: Any = None,
    bias2: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    b2_scale: Any = None,
    a_tensor_scale: Any = None,
    b_tensor_scale: Any = None,
    b2_tensor_scale: Any = None,
    group_sizes: Any = None,
    out_dtype: Any = None,
    a_dtype: str | None = None,
    b_dtype: str | None = None,
    b_zero_point: int = 8,
    group_size: int | None = None,
    tf32: bool = False,
    fast_accumulate: bool = False,
    config: Config | None = None,
    simulate: Any = None,
    warm_up: bool = False,
) -> Any:
    """`activation(a @ b + bias) + residual`, with NumPy's shapes and any strides, as a tensor of `a`'s library.

    With `b2` it is `activation(a @ b + bias) * (a @ b2 + bias2) + residual`. `simulate` names a target, and runs
    its kernel on NumPy arrays. `warm_up` also compiles the kernels for every other M. docs/matmul.md has the rest.
    """
    options = activation, out_dtype, a_dtype, b_dtype, b_zero_point, group_size, tf32, fast_accumulate
    tensors = [a, b, bias, out]
    has_no_scale = a_scale is b_scale is b2_scale is a_tensor_scale is b_tensor_scale is b2_tensor_scale is None
    if not (has_no_scale and b2 is bias2 is residual is group_sizes is None):
        tensors += b2, bias2, residual, group_sizes
        tensors += a_scale, b_scale, b2_scale, a_tensor_scale, b_tensor_scale, b2_tensor_scale
    if type(b) is PackedWeights or type(b2) is PackedWeights:
        named = dict(itertools.zip_longest(_TENSORS, tensors))
        packing = unpacked_call(named)
        return multiply([*named.values()], (*options, packing), config, simulate, warm_up)
    return multiply(tensors, options, config, simulate, warm_up)


def multiply(
    tensors: list[Any],
    options: tuple[Any, ...],
    config: Config | None = None,
    simulate: Any = None,
    warm_up: bool = False,
    is_b_transposed: bool = False,
) -> Any:
    """`matmul` by position: the first few of `_TENSORS`, and all `Options`. Each warm call pays for all of this."""
    a, b, bias, out, *rest = tensors
    given: tuple[tuple[Any, ...] | None, ...] = (
        fields_of("a", a),
        fields_of("b", b),
        None if bias is None else fields_of("bias", bias),
        None if out is None else fields_of("out", out),
    )
    if rest:
        named = zip(_TENSORS[len(given) :], rest, strict=False)
        given += tuple([None if each is None else fields_of(name, each) for name, each in named])
    simulated = None if simulate is None else targets.chip_of(targets.resolve(simulate))
    try:
        prepared = _prepare(given, options, config, simulated, warm_up, is_b_transposed, planning.generation())
    except TypeError:
        _require_plain(Options(*options)._asdict() | {"config": config, "warm_up": warm_up})
        raise
    pick, kernel, numbers, out_shape, out_dtype = prepared
    if out is None:
        out = tensors[_OUT] = empty_like(a, out_shape, out_dtype)
    else:
        note_write(out)
    if kernel is not None and simulated is None:
        kernel(*pick(tensors) + numbers)
    elif kernel is not None:
        kernel.simulate(*map(as_array, pick(tensors)), *numbers)
    return out


def _require_plain(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if not isinstance(value, Hashable):
            if name == "b_zero_point":
                raise InvalidArgumentError(
                    "b_zero_point must be one integer. For a zero point in each group, pass the layer's tensors to "
                    "tirx_cuda.repack, and its result as b."
                ) from None
            kind = (
                "one of tirx_cuda.schedules' configs, such as HopperConfig(...)"
                if name == "config"
                else "one plain value"
            )
            raise InvalidArgumentError(f"{name} is a {type(value).__name__}, but it must be {kind}.") from None


class _Prepared(NamedTuple):
    pick: Callable[[list[Any]], tuple[Any, ...]]  # the kernel's tensors, from the call's
    kernel: Kernel | None  # None if there is nothing to do
    numbers: tuple[int, ...]
    out_shape: tuple[int, ...]
    out_dtype: str


@remembered
def _prepare(
    given: tuple[tuple[Any, ...] | None, ...],
    options: tuple[Any, ...],
    config: Config | None,
    simulated: Chip | None,
    warm_up: bool,
    is_b_transposed: bool,
    _generation: int,
) -> _Prepared:
    tensors = {name: Description.of(fields) for name, fields in zip(_TENSORS, given, strict=False) if fields}
    if is_b_transposed:  # the kernel takes only its address
        tensors["b"] = tensors["b"]._replace(shape=tensors["b"].shape[::-1], strides=tensors["b"].strides[::-1])
    problem, views, out_shape = pose(tensors, Options(*options))
    chip = simulated or chip_holding(tensors)
    if problem.is_empty or 0 in out_shape:
        return _Prepared(tuple, None, (), out_shape, problem.out_dtype)
    general = _generalized(problem)
    is_shared = config is None and _has_varying_rows(problem, general, chip)
    plan = checked_plan(problem, chip, config, is_shared=is_shared)
    if any(why_not(general, each, chip) for _, each in plan.ranges):  # an author's template may need every extent
        general = problem
    ranks = tuple(len(tensors[each.name].shape if each.name in tensors else out_shape) for each in problem.operands)
    others = planning.shared_ranges(problem, chip) if warm_up and is_shared else ()
    plans = dict.fromkeys([plan, *(Plan(((None, each),)) for _, each in others if not why_not(general, each, chip))])
    with ThreadPoolExecutor() as pool:  # the toolchain's part of each runs outside Python's lock
        build = functools.partial(_kernel, general, chip=chip, ranks=ranks, loop_count=len(views.loops))
        kernel, *_ = (pool.map if others else map)(build, plans)
    _log.info("matmul %s runs %s", problem, kernel.variants)
    sizes = [views.axes[axis].extent for axis, extent in general.extents.items() if extent is None]
    strides = [views.axes[axis].stride(each.name) for each in problem.operands for axis in _free_axes(each)]
    names = tuple(each.name for each in problem.operands)
    loops = [number for loop in views.loops for number in (loop.extent, *map(loop.stride, names))]
    pick = operator.itemgetter(*map(_TENSORS.index, names))
    return _Prepared(pick, kernel, (*sizes, *strides, *loops), out_shape, problem.out_dtype)


def _has_varying_rows(problem: Gemm, general: Gemm, chip: Chip) -> bool:
    """Whether it looks like a weight that meets many counts of tokens. If a batch or K varies too, M decides little."""
    is_layer = general.m is None and general.k is not None and (problem.grouping or not problem.batched)
    return bool(is_layer) and any(legal_configs(problem.dispatching_at(None), chip))


def _free_axes(operand: Operand) -> str:
    """Those whose stride is not known to be 1."""
    return operand.axes[:-1] if operand.alignment > operand.size else operand.axes


def _generalized(problem: Gemm) -> Gemm:
    """The kernel is for any M and batch, so that calls which get the same config share it."""
    general = replace(problem, m=None, batch=None)
    if general.ragged_operands():
        general = replace(problem, batch=None)
    # Where K is the rows of both operands, as in a weight's gradient, it counts tokens, and so varies as M does.
    if problem.k and (problem.a_layout[-1], problem.b_layout[-1]) == ("m", "n") and not problem.scale_depth:
        general = replace(general, k=None)
    return general


@remembered
def _kernel(problem: Gemm, plan: Plan, chip: Chip, ranks: tuple[int, ...], loop_count: int) -> Kernel:
    def declare() -> Arguments[Gemm]:
        """Tensors of any shape give their addresses, and integers say the rest."""
        buffers = [_any_buffer(each, rank) for each, rank in zip(problem.operands, ranks, strict=True)]
        extents = {axis: _integer(axis) if size is None else size for axis, size in problem.extents.items()}
        strides = [
            dict.fromkeys(each.axes, 1) | {axis: _integer(f"{each.name}_{axis}_stride") for axis in _free_axes(each)}
            for each in problem.operands
        ]
        loops = tuple(
            HostLoop(
                _integer("count"), {each.name: _integer(f"{each.name}_step") * each.size for each in problem.operands}
            )
            for _ in range(loop_count)
        )
        tensors = {
            each.name: Tensor(pointer_to(each.name, buffer), own)
            for each, buffer, own in zip(problem.operands, buffers, strides, strict=True)
        }
        return Arguments(problem, extents, tensors, loops)

    return cached_kernel(
        f"matmul {problem} {plan} {ranks} {loop_count}",
        targets.target_of(chip),
        lambda: build_function("matmul", problem, plan, chip, declare),
        plan.launches(problem),
    )


def _integer(name: str) -> Any:
    return T.arg(name, tvm.tirx.Var(name, "int64"))


def _any_buffer(operand: Operand, rank: int) -> Any:
    shape, strides = ([tvm.tirx.Var(f"{kind}{axis}", "int64") for axis in range(rank)] for kind in ("extent", "stride"))
    return T.arg(operand.name, T.buffer(shape, operand.dtype, strides=strides, align=1, layout=None))
