"""The scopes of the tensor intrinsics' accumulators, whose elements are spread over the threads."""

from typing import Any

import tvm
import tvm_ffi

from ..errors import InvalidArgumentError

WGMMA_SCOPE = "local.wgmma"
MMA_SYNC_SCOPE = "local.mma_sync"


def check_accumulators(func: Any) -> None:
    """TVM takes them for each thread's own arrays, so a block that was not tensorized would compute nonsense."""

    def visit(block: Any) -> Any:
        if any(each.buffer.scope() in (WGMMA_SCOPE, MMA_SYNC_SCOPE) for each in block.match_buffers):
            return tvm_ffi.WalkResult.SKIP
        return None

    def refuse(access: Any) -> None:
        buffer = access.buffer if isinstance(access, tvm.tirx.BufferStore) else access.source
        if tvm.tirx.is_buffer_var(buffer) and buffer.scope() in (WGMMA_SCOPE, MMA_SYNC_SCOPE):
            raise InvalidArgumentError(
                f"{buffer.name} has the scope {buffer.scope()}, which only tensor intrinsics can read or write. "
                "Tensorize all three of its blocks, with init, compute and store."
            )

    accesses = (tvm.tirx.BufferStore, tvm.ir.TensorLoad)
    tvm_ffi.structural_walk(func.body, [(tvm.s_tir.SBlock, visit), (accesses, refuse)], order="pre")
