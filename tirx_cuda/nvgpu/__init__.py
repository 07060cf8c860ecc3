"""Tile-level pieces over `T.nvvm`, after MLIR's NVGPU dialect. TVMScript has them as `T.nvgpu`."""

from typing import Any

from .addresses import address_bits
from .barriers import Barriers, Ring, Turns
from .copies import Window, commit_copies, copy_async, copy_out, wait_for_copies
from .cta import Cta, RegisterShares
from .fragments import Fragment
from .launch_control import WorkQueue
from .tensor_core import Scales, TensorSums
from .tensor_memory import SumRing, TensorMemory
from .tiles import Tile, Tiles
from .tma import TensorMap, commit_stores, publish_shared, wait_for_stores
from .warp import Vector, ldmatrix, mma_sync
from .warpgroup import Accumulator, wait_for_products

__all__ = [
    "Accumulator",
    "Barriers",
    "Cta",
    "Fragment",
    "RegisterShares",
    "Ring",
    "Scales",
    "SumRing",
    "TensorMap",
    "TensorMemory",
    "TensorSums",
    "Tile",
    "Tiles",
    "Turns",
    "Vector",
    "Window",
    "WorkQueue",
    "address_bits",
    "commit_copies",
    "commit_stores",
    "copy_async",
    "copy_out",
    "ldmatrix",
    "mma_sync",
    "publish_shared",
    "wait_for_copies",
    "wait_for_products",
    "wait_for_stores",
]


def script_members() -> dict[str, Any]:
    return {name: globals()[name] for name in __all__}
