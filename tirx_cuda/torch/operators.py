"""`torch.ops.tirx_cuda`: the schemas, what runs, and what tracing sees."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from ..backend import targets
from ..errors import InvalidArgumentError
from ..frontends.calls import depth_of
from ..frontends.matmul import matmul, multiply
from . import gradients

_EPILOGUE = "Tensor? bias, Tensor? b2, Tensor? bias2, Tensor? residual, str? activation, ScalarType? out_dtype"
_SCALES = (
    "Tensor? a_scale, Tensor? b_scale, Tensor? b2_scale, Tensor? a_tensor_scale, Tensor? b_tensor_scale, "
    "Tensor? b2_tensor_scale, str? a_dtype, str? b_dtype, int b_zero_point, bool fast_accumulate"
)
# The names are those of `tirx_cuda.matmul`'s parameters.
_PARAMETERS = {
    "matmul": f"Tensor a, Tensor b, {_EPILOGUE}, bool tf32",
    "scaled_matmul": f"Tensor a, Tensor b, {_SCALES}, {_EPILOGUE}, int? group_size=None",
    "grouped_matmul": f"Tensor a, Tensor b, Tensor group_sizes, {_SCALES}, {_EPILOGUE}, int? group_size=None",
}

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_library = torch.library.Library("tirx_cuda", "DEF")
_simulated: ContextVar[Any] = ContextVar("simulated", default=None)


@contextlib.contextmanager
def simulate(target: Any) -> Iterator[None]:
    """Inside the block, the operators take CPU tensors, and run that target's kernels on the simulator."""
    token = _simulated.set(targets.resolve(target))
    try:
        yield
    finally:
        _simulated.reset(token)


def needs_no_dispatcher(*tensors: Any) -> bool:
    """Whether nothing would see the operator on its way to our code. That way takes longer than a small kernel."""
    if torch.compiler.is_compiling() or _is_watched():
        return False
    needs_graph, is_simulated = torch.is_grad_enabled(), _simulated.get() is not None
    for each in tensors:
        if each is not None and (
            type(each) not in _PLAIN
            or not (each.is_cpu if is_simulated else each.is_cuda)
            or (needs_graph and each.requires_grad)
            or each.is_neg()
            or each.layout is not torch.strided
            or each.is_nested
        ):
            return False
    return True


def _is_watched() -> bool:
    """By a mode, a transform, forward differentiation, a tracer or the profiler."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
    )


def run_directly(a: Any, b: Any, **options: Any) -> Any:
    return matmul(a, b, simulate=_simulated.get(), **options)


def run_linear_directly(x: Any, weight: Any, bias: Any, tf32: bool) -> Any:
    """With no view of the weight, which takes PyTorch a microsecond to make."""
    options = None, None, None, None, 8, None, tf32 and x.dtype is torch.float32, False
    return multiply([x, weight, bias, None], options, None, _simulated.get(), False, True)


def _run(names: tuple[str, ...], *values: Any) -> Any:
    return matmul(**dict(zip(names, values, strict=False)))


def _run_simulated(names: tuple[str, ...], *values: Any) -> Any:
    if (target := _simulated.get()) is None:
        raise InvalidArgumentError(
            'The tensors are on the CPU. Move them to a GPU, or call inside tirx_cuda.torch.simulate("tirx_cuda/h100").'
        )
    return matmul(**dict(zip(names, values, strict=False)), simulate=target)


def _trace(names: tuple[str, ...], *values: Any) -> Any:
    """Extents may be symbolic here, so all checks but that of K wait for the real call."""
    given = dict(zip(names, values, strict=False))
    a, b = given["a"], given["b"]
    depths = depth_of(a, -1, given.get("a_dtype")), depth_of(b, -2, given.get("b_dtype"))
    torch._check(depths[0] == depths[1], lambda: f"a is {a.shape} and b is {b.shape}, but their K differs.")
    batch = a.shape[:-2] if "group_sizes" in given else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), dtype=given["out_dtype"] or _out_dtype(given))


def _out_dtype(given: dict[str, Any]) -> Any:
    dtype = given["a"].dtype
    is_plain = all(given.get(name) is None for name in ("a_scale", "b_scale", "bias", "b2", "residual", "activation"))
    if is_plain and not dtype.is_floating_point:
        return torch.int32
    return torch.bfloat16 if dtype.itemsize == 1 else dtype


def _differentiate(*arguments: Any) -> Any:
    needs_graph = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments)
    if needs_graph or gradients.has_tangent(*arguments):
        return gradients.Dense.apply(*arguments)
    return gradients.without_autograd(torch.ops.tirx_cuda.matmul.default, *arguments)


def _map(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Any, int]:
    """For `torch.vmap`. An axis that only A has joins its rows. Otherwise each index takes a call."""
    operator, (a, b, *rest) = torch.ops.tirx_cuda.matmul.default, arguments
    if all(axis is None for axis in axes[1:]) and b.ndim == 2:
        return operator(a.movedim(axes[0], 0), b, *rest), 0
    pairs = list(zip(arguments, axes, strict=True))
    calls = (
        [each if axis is None else each.select(axis, index) for each, axis in pairs] for index in range(info.batch_size)
    )
    return torch.stack([operator(*each) for each in calls]), 0


def _register(name: str, parameters: str) -> None:
    names = tuple(parameter.split()[1].partition("=")[0] for parameter in parameters.split(","))
    _library.define(f"{name}({parameters}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, functools.partial(_run, names), "CUDA")
    _library.impl(name, functools.partial(_run_simulated, names), "CPU")
    torch.library.register_fake(f"tirx_cuda::{name}", functools.partial(_trace, names), lib=_library)
    if name == "matmul":
        _library.impl(name, _differentiate, "Autograd")
        torch.library.register_vmap(f"tirx_cuda::{name}", _map, lib=_library)
    else:
        torch.library.register_autograd(f"tirx_cuda::{name}", gradients.refuse, lib=_library)


for _name, _parameters in _PARAMETERS.items():
    _register(_name, _parameters)
