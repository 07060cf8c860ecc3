"""The pipeline behind `tvm.build` on our targets."""

from typing import Any

import tvm

from ..backend import targets
from ..backend.pipeline import lower
from .scheduling import decide


def lower_module(mod: Any, claim_all: bool) -> Any:
    """Schedule and lower the functions whose target is ours, or with `claim_all`, any CUDA target."""
    functions = dict(mod.functions_items())
    for name, func in functions.items():
        given = func.attrs.get("target")
        if not (targets.is_ours(given) or (claim_all and given is not None and given.kind.name == "cuda")):
            continue
        target = targets.resolve(given)
        if given.host is None:  # a device function, which kernels call
            functions[name] = func.with_attr("target", tvm.target.Target(_without_host(target)))
            continue
        decision = decide(func.with_attr("target", target), name.name_hint, target)
        decision.warn()
        functions[name] = decision.scheduled()
    return lower(tvm.IRModule(functions, attrs=mod.attrs))


def _without_host(target: Any) -> dict[str, Any]:
    return {key: value for key, value in target.export().items() if key != "host"}
