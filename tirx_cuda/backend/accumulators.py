"""The scopes of the tensor intrinsics' accumulators, whose elements are spread over the threads."""

from typing import Any

import tvm
import tvm_ffi

from ..errors import InvalidArgumentError

WGMMA_SCOPE = "local.wgmma"
MMA_SYNC_SCOPE = "local.mma_sync"


def check_accumulators(func: Any) -> None:
    """TVM takes them for each thread's own arrays, so a block that was not tensorized would compute nonsense."""
    scopes, touched = (WGMMA_SCOPE, MMA_SYNC_SCOPE), []

    def visit(node: Any) -> Any:
        if not isinstance(node, tvm.s_tir.SBlock):
            touched.append(node.buffer if isinstance(node, tvm.tirx.BufferStore) else node.source)
        elif any(each.buffer.scope() in scopes for each in node.match_buffers):
            return tvm_ffi.WalkResult.SKIP
        return None

    kinds = (tvm.s_tir.SBlock, tvm.tirx.BufferStore, tvm.ir.TensorLoad)
    tvm_ffi.structural_walk(func.body, (kinds, visit), order="pre")
    for buffer in touched:
        if tvm.tirx.is_buffer_var(buffer) and buffer.scope() in scopes:
            raise InvalidArgumentError(
                f"{buffer.name} has the scope {buffer.scope()}, which only tensor intrinsics can read or write. "
                "Tensorize all three of its blocks, with init, compute and store."
            )
