"""From the tensors of an `experts` call to the problem that they pose."""

import math

from ..errors import InvalidArgumentError
from ..schedules.core.operand import Operand
from ..schedules.experts import Experts
from .tensors import Description, dtype_of
from .views import Axis, compact

# The axes of each parameter, as the call gives them. Those of the tokens are m.
_AXES = {"x": "mh", "choices": "mc", "weights": "mc", "out": "mh", "gate": "ehi", "up": "ehi", "down": "eih"}
_AXES |= {"gate_bias": "ei", "up_bias": "ei", "down_bias": "eh"}
_WORDS = {"m": "...", "h": "hidden", "i": "intermediate", "e": "experts", "c": "top_k"}


def pose(given: dict[str, Description], activation: str | None) -> tuple[Experts, dict[str, dict[str, int]]]:
    """The problem, and the strides of each of its operands by axis. `given` goes by the names of the parameters."""
    x = given["x"]
    given = given | {"out": given.get("out") or compact(x.shape, x.dtype, x.gpu)}
    _check_biases(given)
    extents = _extents(given)
    strides = {name: _strides(name, tensor) for name, tensor in given.items()}
    problem = Experts(
        tokens=math.prod(x.shape[:-1]),
        hidden=extents["h"],
        intermediate=extents["i"],
        experts=extents["e"],
        top_k=extents["c"],
        dtype=dtype_of(x),
        choices_dtype=dtype_of(given["choices"]),
        weights_dtype=dtype_of(given["weights"]),
        activation=activation,
        gated="gate" in given,
        bias="up_bias" in given,
        up_layout="kn" if strides["up"]["i"] == 1 else "nk",
        down_layout="kn" if strides["down"]["h"] == 1 else "nk",
        strided=True,
    )
    for operand in problem.operands:
        if (dtype := dtype_of(given[operand.name])) != operand.dtype:
            raise InvalidArgumentError(f"{operand.name} is {dtype}, but like x it must be {operand.dtype}.")
        if problem.tokens and operand.alignment > operand.size:
            _check_rows(problem, operand, given[operand.name], strides[operand.name])
    return problem, strides


def _check_biases(given: dict[str, Description]) -> None:
    wanted = [f"{name}_bias" for name in ("gate", "up", "down") if name in given]
    if (biases := [name for name in given if name.endswith("_bias")]) and biases != wanted:
        raise InvalidArgumentError(
            f"The call has {' and '.join(biases)}, but it needs no bias, or else {' and '.join(wanted)}. "
            "Pass zeros for one that the layer lacks."
        )


def _extents(given: dict[str, Description]) -> dict[str, int]:
    """All but that of the tokens. The first tensor that has an axis settles it."""
    extents, tokens = dict[str, int](), given["x"].shape[:-1]
    for name, tensor in given.items():
        axes = _AXES[name].removeprefix("m")
        leading = tokens if axes != _AXES[name] else ()
        found = dict(zip(axes, tensor.shape[len(leading) :], strict=False)) | extents
        if tensor.shape != (*leading, *map(found.get, axes)):
            wanted = (*leading, *(extents.get(axis, _WORDS[axis]) for axis in axes))
            is_transposed = len(axes) == len(tensor.shape) == 3 and tensor.shape[2] == wanted[1]
            raise InvalidArgumentError(
                f"{name} is {tensor.shape}, but it must be [{', '.join(_WORDS[axis] for axis in _AXES[name])}], "
                f"which here is ({', '.join(map(str, wanted))})." + " Pass its .mT." * is_transposed
            )
        extents = found
    return extents


def _strides(name: str, tensor: Description) -> dict[str, int]:
    if not _AXES[name].startswith("m"):
        return dict(zip(_AXES[name], tensor.strides, strict=True))
    tokens = Axis(1, {})
    for extent, stride in zip(tensor.shape[:-1], tensor.strides, strict=False):
        inner = Axis(extent, {name: stride})
        if tokens.extent > 1 and 0 not in tensor.shape and not tokens.continues(inner):
            raise InvalidArgumentError(
                f"{name} is {tensor.shape} with the strides {tensor.strides}, so its tokens are not evenly spaced. "
                "Pass a contiguous copy."
            )
        tokens = tokens.merged(inner)
    return {"m": tokens.stride(name), _AXES[name][1]: tensor.strides[-1]}


def _check_rows(problem: Experts, operand: Operand, tensor: Description, strides: dict[str, int]) -> None:
    """Rows move in vectors, most of them by TMA."""
    outer = [strides[axis] for axis in operand.axes[:-1] if problem.extents[axis] != 1]
    if strides[operand.axes[-1]] != 1:
        rule = f"its stride along {_WORDS[operand.axes[-1]]} must be 1"
        if len(operand.axes) == 3:
            rule = "one of its last two strides must be 1" + ", and the same one as in up" * (operand.name == "gate")
    elif any(each % operand.alignment for each in (tensor.misalignment, *(stride * operand.size for stride in outer))):
        rule = f"its address and its other strides must be multiples of {operand.alignment} bytes"
    elif min(outer, default=math.inf) < (0 if operand.name == "x" else operand.shape(problem.extents)[-1]):
        rule = "its rows must follow each other, and not overlap"
    else:
        return
    raise InvalidArgumentError(f"{operand.name} has the strides {tensor.strides}, but {rule}. Pass a contiguous copy.")
