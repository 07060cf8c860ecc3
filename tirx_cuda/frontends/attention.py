"""`attention`: prefill or decode in one call."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..backend import targets
from ..backend.chips import Chip
from ..backend.kernel import Kernel
from ..backend.launching import note_write
from ..errors import InvalidArgumentError, TargetError
from ..planning import choice as planning
from ..schedules import ScoreFunction
from ..schedules.core.registry import remembered, templates_for
from ..schedules.core.template import Config
from .attention_calls import Options, pose
from .matmul import _free_axes, _kernel, _require_plain
from .tensors import Description, as_array, chip_holding, empty_like, fields_of

_log = logging.getLogger("tirx_cuda")


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    window: int | None = None,
    scale: float | None = None,
    mask: Any = None,
    soft_cap: float | None = None,
    alibi_slopes: Any = None,
    score: ScoreFunction | None = None,
    score_inputs: Mapping[str, Any] | None = None,
    key_lengths: Any = None,
    query_starts: Any = None,
    key_starts: Any = None,
    page_table: Any = None,
    return_lse: bool = False,
    out: Any = None,
    config: Config | None = None,
    simulate: Any = None,
) -> Any:
    """`softmax(q @ k.T * scale + mask) @ v` for each head, on tensors of [batch, tokens, heads, depth].

    A causal mask is aligned to the last query. With `return_lse` it gives the output and the log-sum-exp. `out`,
    `config` and `simulate` are as in `matmul`. docs/attention.md has the rest.
    """
    optional = {"mask": mask, "alibi_slopes": alibi_slopes, "key_lengths": key_lengths, "query_starts": query_starts}
    optional |= {"key_starts": key_starts, "page_table": page_table, "out": out}
    tensors = {"q": q, "k": k, "v": v} | {name: each for name, each in optional.items() if each is not None}
    if score is not None or score_inputs:
        tensors |= _checked_inputs(score, score_inputs or {}, soft_cap is None and alibi_slopes is None)
    given = tuple((name, fields_of(name, each)) for name, each in tensors.items())
    simulated = None if simulate is None else targets.chip_of(targets.resolve(simulate))
    try:
        if soft_cap is not None or alibi_slopes is not None:
            score = ScoreFunction.named(soft_cap=soft_cap, alibi=alibi_slopes is not None)
        options = Options(causal, window, scale, score, bool(return_lse))
        prepared = _prepare(given, options, config, simulated, planning.generation())
    except TypeError:
        _require_plain({"causal": causal, "window": window, "scale": scale, "soft_cap": soft_cap, "config": config})
        raise
    if out is not None:
        note_write(out)
    tensors |= {name: empty_like(q, shape, dtype) for name, shape, dtype in prepared.made}
    if kernel := prepared.kernel:
        operands = [tensors[name] if simulated is None else as_array(tensors[name]) for name in prepared.names]
        (kernel if simulated is None else kernel.simulate)(*operands, *prepared.numbers)
    return (tensors["out"], tensors["lse"]) if return_lse else tensors["out"]


def _checked_inputs(score: Any, inputs: Mapping[str, Any], is_alone: bool) -> Mapping[str, Any]:
    if not isinstance(score, ScoreFunction):
        raise InvalidArgumentError(f"score is {score!r}, but it must be a tirx_cuda.schedules.ScoreFunction.")
    if not is_alone:
        raise InvalidArgumentError("score excludes soft_cap and alibi_slopes. Write them into its function.")
    if inputs.keys() != score.inputs.keys():
        raise InvalidArgumentError(f"score_inputs has {list(inputs)}, but the function takes {list(score.inputs)}.")
    for name, spec in score.inputs.items():
        if spec.axes is None:
            raise InvalidArgumentError(
                f'{name} is a number, which only compile takes. Give it the axes "", as a tensor.'
            )
        if name in ("q", "k", "v", "mask", "out", "lse", "key_lengths", "query_starts", "key_starts", "page_table"):
            raise InvalidArgumentError(f"{name} is one of attention's own arguments. Rename the score's input.")
    return inputs


class _Prepared(NamedTuple):
    made: tuple[tuple[str, tuple[int, ...], str], ...]  # the outputs that the call lacks, with their shapes and types
    kernel: Kernel | None = None  # None if there are no queries
    names: tuple[str, ...] = ()
    numbers: tuple[int, ...] = ()


@remembered
def _prepare(
    given: tuple[tuple[str, tuple[Any, ...]], ...],
    options: Options,
    config: Config | None,
    simulated: Chip | None,
    _generation: int,
) -> _Prepared:
    tensors = {name: Description.of(fields) for name, fields in given}
    problem, strides = pose(tensors, options)
    chip, extents = simulated or chip_holding(tensors), problem.extents
    if not templates_for(problem, chip):
        raise TargetError(f"attention needs wgmma or tcgen05, as an H100 or a B200 has, but the chip is {chip.arch}.")
    made = tuple((each.name, each.shape(extents), each.dtype) for each in problem.outputs if each.name not in tensors)
    if problem.is_empty:
        return _Prepared(made)
    # The kernel is for any lengths and batch, so that calls which get the same config share it.
    any_keys = replace(problem, batch=None, keys=None, pages=None)
    config = config or planning.recorded_config(problem, chip) or planning.recorded_config(any_keys, chip)
    general: Any = any_keys.dispatching_at(None)
    ranks = tuple(len(tensors[each.name].shape if each.name in tensors else each.axes) for each in problem.operands)
    kernel = _kernel(general, planning.plan(problem, chip, config), chip, ranks, 0)
    _log.info("attention %s runs %s", problem, kernel.variants[0].config)
    sizes = [extents[axis] or 0 for axis, size in general.extents.items() if size is None]
    free = [strides[each.name][axis] for each in problem.operands for axis in _free_axes(each)]
    return _Prepared(made, kernel, tuple(each.name for each in problem.operands), (*sizes, *free))
