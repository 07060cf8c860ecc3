"""`experts`: a mixture-of-experts layer in one call."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..backend import targets
from ..backend.chips import Chip
from ..backend.kernel import Kernel
from ..backend.launching import note_write
from ..errors import TargetError
from ..planning import choice as planning
from ..schedules.core.checks import require_choice
from ..schedules.core.plan import Plan
from ..schedules.core.registry import remembered, templates_for
from ..schedules.gemm.epilogue import ACTIVATIONS
from .expert_calls import pose
from .matmul import _free_axes, _kernel
from .tensors import Description, as_array, chip_holding, dtype_of, empty_like, fields_of

_log = logging.getLogger("tirx_cuda")
_REQUIRED = ("x", "choices", "weights", "up", "down")


def experts(
    x: Any,
    choices: Any,
    weights: Any,
    gate: Any,
    up: Any,
    down: Any,
    *,
    activation: str | None = "silu",
    gate_bias: Any = None,
    up_bias: Any = None,
    down_bias: Any = None,
    out: Any = None,
    simulate: Any = None,
    warm_up: bool = False,
) -> Any:
    """For each token, the sum over its choices `e` of `weight * (activation(x @ gate[e]) * (x @ up[e])) @ down[e]`.

    `gate` may be None, and `up` then gets the activation. A choice that names no expert adds nothing. `out`,
    `simulate` and `warm_up` are as in `matmul`. docs/experts.md has the rest.
    """
    tensors = {"x": x, "choices": choices, "weights": weights, "gate": gate, "up": up, "down": down}
    tensors |= {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias, "out": out}
    given = [(name, fields_of(name, each)) for name, each in tensors.items() if each is not None or name in _REQUIRED]
    if not isinstance(activation, str | None):  # it may not be hashable
        require_choice("activation", activation, (None, *ACTIVATIONS))
    simulated = None if simulate is None else targets.chip_of(targets.resolve(simulate))
    prepared = _prepare(tuple(given), activation, simulated, bool(warm_up), planning.generation())
    if out is None:
        out = tensors["out"] = empty_like(x, prepared.out_shape, prepared.out_dtype)
    else:
        note_write(out)
    if kernel := prepared.kernel:
        operands = [tensors[name] if simulated is None else as_array(tensors[name]) for name in prepared.names]
        (kernel if simulated is None else kernel.simulate)(*operands, *prepared.numbers)
    return out


class _Prepared(NamedTuple):
    out_shape: tuple[int, ...]
    out_dtype: str
    kernel: Kernel | None = None  # None if there are no tokens
    names: tuple[str, ...] = ()
    numbers: tuple[int, ...] = ()


@remembered
def _prepare(
    given: tuple[tuple[str, tuple[Any, ...]], ...],
    activation: str | None,
    simulated: Chip | None,
    warm_up: bool,
    _generation: int,
) -> _Prepared:
    tensors = {name: Description.of(fields) for name, fields in given}
    problem, strides = pose(tensors, activation)
    chip, x = simulated or chip_holding(tensors), tensors["x"]
    if not templates_for(problem, chip):
        raise TargetError(f"experts needs wgmma or tcgen05, as an H100 or a B200 has, but the chip is {chip.arch}.")
    if not problem.tokens:
        return _Prepared(x.shape, dtype_of(x))
    general: Any = problem.dispatching_at(None)  # so that calls which get the same config share their kernels
    names = tuple(each.name for each in problem.operands)
    ranks = tuple(len(tensors.get(name, x).shape) for name in names)
    others = planning.shared_ranges(problem, chip) if warm_up else ()
    plans = dict.fromkeys([planning.shared_plan(problem, chip), *(Plan(((None, each),)) for _, each in others)])
    with ThreadPoolExecutor() as pool:
        kernel, *_ = (pool.map if others else map)(lambda plan: _kernel(general, plan, chip, ranks, 0), plans)
    _log.info("experts %s runs %s", problem, kernel.variants[0].config)
    free = [strides[each.name][axis] for each in problem.operands for axis in _free_axes(each)]
    return _Prepared(x.shape, dtype_of(x), kernel, names, (problem.tokens, *free))
