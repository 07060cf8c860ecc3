"""`matmul`: a product in one call."""

import functools
import logging
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import tvm
from tvm.tirx.script import builder as T

from ..backend import driver, targets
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
from .compiling import cached_kernel, checked_plan
from .tensors import Description, as_array, empty_like, fields_of

_log = logging.getLogger("tirx_cuda")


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
    tensors = {
        "a": a,
        "b": b,
        "b2": b2,
        "a_scale": a_scale,
        "b_scale": b_scale,
        "b2_scale": b2_scale,
        "a_tensor_scale": a_tensor_scale,
        "b_tensor_scale": b_tensor_scale,
        "b2_tensor_scale": b2_tensor_scale,
        "group_sizes": group_sizes,
        "bias": bias,
        "bias2": bias2,
        "residual": residual,
        "out": out,
    }
    given = [(name, fields_of(name, each)) for name, each in tensors.items() if each is not None or name in ("a", "b")]
    options = activation, out_dtype, a_dtype, b_dtype, b_zero_point, group_size, tf32, fast_accumulate
    simulated = None if simulate is None else targets.chip_of(targets.resolve(simulate))
    try:
        prepared = _prepare(tuple(given), options, config, simulated, bool(warm_up), planning.generation())
    except TypeError:
        _require_plain(Options(*options)._asdict() | {"config": config})
        raise
    if out is None:
        out = tensors["out"] = empty_like(a, prepared.out_shape, prepared.out_dtype)
    else:
        note_write(out)
    operands = [tensors[name] if simulated is None else as_array(tensors[name]) for name in prepared.names]
    if kernel := prepared.kernel:
        (kernel if simulated is None else kernel.simulate)(*operands, *prepared.numbers)
    return out


def _require_plain(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if not isinstance(value, Hashable):
            kind = (
                "one of tirx_cuda.schedules' configs, such as HopperConfig(...)"
                if name == "config"
                else "one plain value"
            )
            raise InvalidArgumentError(f"{name} is a {type(value).__name__}, but it must be {kind}.") from None


class _Prepared(NamedTuple):
    names: tuple[str, ...]
    kernel: Kernel | None  # None if there is nothing to do
    numbers: tuple[int, ...]
    out_shape: tuple[int, ...]
    out_dtype: str


@remembered
def _prepare(
    given: tuple[tuple[str, tuple[Any, ...]], ...],
    options: tuple[Any, ...],
    config: Config | None,
    simulated: Chip | None,
    warm_up: bool,
    _generation: int,
) -> _Prepared:
    tensors = {name: Description.of(fields) for name, fields in given}
    problem, views, out_shape = pose(tensors, Options(*options))
    chip = simulated or _chip_of(tensors)
    if problem.is_empty or 0 in out_shape:
        return _Prepared((), None, (), out_shape, problem.out_dtype)
    # The kernel is for any M and batch, so that calls which get the same config share it.
    general = replace(problem, m=None, batch=None)
    if general.ragged_operands():
        general = replace(problem, batch=None)
    # Where K is the rows of both operands, as in a weight's gradient, it counts tokens, and so varies as M does.
    if problem.k and (problem.a_layout[-1], problem.b_layout[-1]) == ("m", "n") and not problem.scale_depth:
        general = replace(general, k=None)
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
    _log.info("matmul %s runs %s", problem, kernel.variants[0])
    sizes = [views.axes[axis].extent for axis, extent in general.extents.items() if extent is None]
    strides = [views.axes[axis].stride(each.name) for each in problem.operands for axis in _free_axes(each)]
    names = tuple(each.name for each in problem.operands)
    loops = [number for loop in views.loops for number in (loop.extent, *map(loop.stride, names))]
    return _Prepared(names, kernel, (*sizes, *strides, *loops), out_shape, problem.out_dtype)


def _has_varying_rows(problem: Gemm, general: Gemm, chip: Chip) -> bool:
    """Whether it looks like a weight that meets many counts of tokens. If a batch or K varies too, M decides little."""
    is_layer = general.m is None and general.k is not None and (problem.grouping or not problem.batched)
    return bool(is_layer) and any(legal_configs(problem.dispatching_at(None), chip))


def _chip_of(tensors: dict[str, Description]) -> Chip:
    gpu = tensors["a"].gpu
    for name, tensor in tensors.items():
        if tensor.gpu is None:
            raise InvalidArgumentError(
                f'{name} is not on a GPU. Move it there, or pass simulate="tirx_cuda/h100" with NumPy arrays.'
            )
        if tensor.gpu != gpu:
            raise InvalidArgumentError(f"a is on GPU {gpu} and {name} on GPU {tensor.gpu}, but they must be on one.")
    return driver.local_chip(gpu)


def _free_axes(operand: Operand) -> str:
    """Those whose stride is not known to be 1."""
    return operand.axes[:-1] if operand.alignment > operand.size else operand.axes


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
