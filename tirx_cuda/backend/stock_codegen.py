"""TVM's own CUDA code generator, kept before the plugin takes its name."""

import re
from contextvars import ContextVar
from typing import Any

import tvm

_source_only = ContextVar("source_only", default=False)
_NOTICE = re.compile(r"^#error This library holds source that only tirx-cuda may compile for (sm_\w+)", re.MULTILINE)
build = tvm.get_global_func("target.build.cuda")


def notice(arch: str) -> str:
    """For source that can reach a library. TVM would compile it for any GPU, and with fast math."""
    return (
        f"\n#ifndef TIRX_CUDA\n#error This library holds source that only tirx-cuda may compile for {arch}. "
        "Install tirx-cuda, or export with Kernel.export, or build where there is a driver.\n#endif\n"
    )


def install() -> None:
    """With a driver, the generator also compiles, for the local GPU. Let `generate` skip that, on its thread alone."""
    stock_compile = tvm.get_global_func("tvm_callback_cuda_compile")

    def compile_unless_source_only(source: str, *args: Any) -> Any:
        if _source_only.get():
            return b"\0"
        if not (ours := _NOTICE.search(source)):
            return stock_compile(source, *args)
        from .codegen import compile_exported

        return compile_exported(str(source), ours[1])

    tvm.register_global_func("tvm_callback_cuda_compile", compile_unless_source_only, override=True)


def generate(mod: Any, target: Any) -> Any:
    """A module that is good only for its CUDA source."""
    token = _source_only.set(True)
    try:
        return build(mod, target)
    finally:
        _source_only.reset(token)
