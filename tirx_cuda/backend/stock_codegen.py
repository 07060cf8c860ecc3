"""TVM's own CUDA code generator, kept before the plugin takes its name."""

from contextvars import ContextVar
from typing import Any

import tvm

_source_only = ContextVar("source_only", default=False)
build = tvm.get_global_func("target.build.cuda")


def install() -> None:
    """With a driver, the generator also compiles, for the local GPU. Let `generate` skip that, on its thread alone."""
    stock_compile = tvm.get_global_func("tvm_callback_cuda_compile")

    def compile_unless_source_only(*args: Any) -> Any:
        return b"\0" if _source_only.get() else stock_compile(*args)

    tvm.register_global_func("tvm_callback_cuda_compile", compile_unless_source_only, override=True)


def generate(mod: Any, target: Any) -> Any:
    """A module that is good only for its CUDA source."""
    token = _source_only.set(True)
    try:
        return build(mod, target)
    finally:
        _source_only.reset(token)
