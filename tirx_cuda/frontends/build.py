"""The pipeline behind `tvm.build` on our targets."""

from typing import Any

from ..backend.pipeline import lower


def lower_module(mod: Any) -> Any:
    return lower(mod)
