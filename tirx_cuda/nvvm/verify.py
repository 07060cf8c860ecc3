"""Checking the ops of a function against its target."""

from typing import Any

import tvm
import tvm_ffi

from .op import op_of


def verify(func: Any, arch: str) -> None:
    """Raise on the first `T.nvvm` call that is malformed, or that `arch` cannot run."""

    def visit(call: Any) -> None:
        if declared := op_of(call):
            declared.parse(call).verify(arch)

    tvm_ffi.structural_walk(func.body, (tvm.ir.Call, visit))
