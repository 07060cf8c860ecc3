"""Checked NVVM instructions. Importing this package registers each as a TVM op; TVMScript has them as `T.nvvm`."""

from . import (  # noqa: F401
    approximate,
    arithmetic,
    atomic,
    barrier,
    bits,
    bulk,
    cache,
    cluster,
    compare,
    control,
    convert,
    cp_async,
    fence,
    launch_control,
    matrix,
    mbarrier,
    memory,
    mma,
    reflection,
    special,
    tcgen05,
    tcgen05_mma,
    tensormap,
    tma,
    warp,
    wgmma,
    wmma,
)
from .descriptors import check_tensor_map, decode_instr_descriptor, encode_instr_descriptor, encode_smem_descriptor
from .op import OPS, Op

__all__ = ["check_tensor_map", "decode_instr_descriptor", "encode_instr_descriptor", "encode_smem_descriptor"]


def script_members() -> dict[str, Op]:
    return OPS
