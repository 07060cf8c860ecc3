"""An author's own template, as the tuner needs it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InvalidArgumentError
from ..schedules.reference import Array


@dataclass(frozen=True, kw_only=True)
class Template:
    """`build` gives the `PrimFunc` for a config of `space`. It writes the last of `arguments`.

    `reference` takes the other arguments, and returns what that one should hold, within `atol + rtol * abs(it)`.
    """

    build: Callable[[Any], Any]
    space: Sequence[Any]
    arguments: Sequence[Any]
    reference: Callable[..., Any]
    rtol: float = 1e-2
    atol: float = 1e-5

    def __post_init__(self) -> None:
        for name in ("space", "arguments"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if not self.space:
            raise InvalidArgumentError("space is empty, but it must have a config to try.")
        for index, argument in enumerate(self.arguments):
            if not isinstance(argument, np.ndarray | int | float):
                raise InvalidArgumentError(
                    f"Argument {index} is a {type(argument).__name__}, but it must be a NumPy array or a number."
                )
        if not (self.arguments and isinstance(self.arguments[-1], np.ndarray)):
            raise InvalidArgumentError("The last of arguments must be the output, a NumPy array.")
        if not (self.rtol >= 0 and self.atol >= 0):
            raise InvalidArgumentError(f"rtol is {self.rtol} and atol {self.atol}, but neither may be negative.")


class TemplateWorkload:
    least_seconds = 0.0

    def __init__(self, template: Template) -> None:
        *inputs, out = template.arguments
        self._expected = np.asarray(template.reference(*inputs)).astype(np.float64)
        if self._expected.shape != out.shape:
            raise InvalidArgumentError(
                f"reference gave the shape {self._expected.shape}, but the output has {out.shape}."
            )
        if not np.isfinite(self._expected).all():
            raise InvalidArgumentError("reference gave a NaN or an infinity. Use arguments whose result is finite.")
        self._rtol, self._atol = template.rtol, template.atol
        # The largest positive bits: a NaN, or far from any likely result. So an unwritten element shows.
        poison = np.full(out.shape, np.iinfo(f"i{out.itemsize}").max, f"i{out.itemsize}").view(out.dtype)
        self.arguments = {f"argument{index}": each for index, each in enumerate([*inputs, poison])}
        digest = hashlib.sha256(f"{self._rtol} {self._atol}".encode())
        for array in map(np.asarray, [*self.arguments.values(), self._expected]):
            digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        self.digest = digest.hexdigest()

    def error(self, out: Array) -> float:
        bound = np.maximum(self._atol + self._rtol * np.abs(self._expected), 1e-200)
        return float(np.max(np.abs(out.astype(np.float64) - self._expected) / bound, initial=0))
