"""How host code gets scratch memory: from the driver, in the order of the caller's stream.

TVM's own workspace pool hands a block to the next call at once, so two streams would share it, and a captured graph
would keep using it. The driver's allocator has neither fault. TVM's runtime has no function for it, so the calls are
in stream_memory.ll, which is linked into the host code. Exported code then has them too.
"""

from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from .calls import with_llvm_for

ALLOCATE, FREE = "tirx_cuda_allocate", "tirx_cuda_free"
KEPT_BYTES = 256 << 20  # that the GPU's pool may hold on to between calls


def allocate(size: Any) -> Any:
    """A pointer, which is null if there is no memory."""
    arguments = [ALLOCATE, size, tirx.const(KEPT_BYTES, "int64")]
    return tvm.ir.Call("tirx.call_extern", arguments, ret_ty=tvm.ir.PointerType(tvm.ir.PrimType("uint8"), "global"))


def free(pointer: Any) -> Any:
    return tirx.call_extern("int32", FREE, pointer)


def link_allocator(host: Any) -> Any:
    return with_llvm_for(ALLOCATE, Path(__file__).with_suffix(".ll"), host)
