"""`compile`."""

from typing import Any

import tvm

from ..backend import artifact, targets
from ..backend.kernel import Kernel


def compile(source: Any, target: Any = None, config: Any = None) -> Kernel:
    target = targets.resolve(target)
    return Kernel(artifact.build(tvm.ir.save_json(source), target, lambda: source), lambda: source)
