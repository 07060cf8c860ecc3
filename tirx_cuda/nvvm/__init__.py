"""Checked NVVM instructions. Importing this package registers each as a TVM op; TVMScript has them as `T.nvvm`."""

from . import barrier, cluster, control, convert, fence, matrix, mbarrier, tma, warp, wgmma  # noqa: F401

__all__: list[str] = []
