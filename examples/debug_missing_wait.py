"""A kernel that reads a tile before its copy has arrived. The simulator names both lines, with no GPU."""

import numpy as np
from tvm.script import tirx as T

import tirx_cuda
from tirx_cuda import sim


def make_reverse(waits: bool):
    @T.prim_func
    def reverse(x: T.Buffer((128,), "float32"), y: T.Buffer((128,), "float32")):
        T.device_entry()
        T.cta_id([1])
        thread = T.thread_id([128])
        tile = T.alloc_buffer((128,), "float32", scope="shared", align=16)
        T.nvvm.cp_async(tile.ptr_to([thread]), x.ptr_to([thread]), size=4)
        T.nvvm.cp_async_commit_group()
        if waits:
            T.nvvm.cp_async_wait_group(pending=0)
        T.nvvm.barrier(0)
        y[thread] = tile[127 - thread]

    return tirx_cuda.compile(reverse, "tirx_cuda/h100")


def main() -> None:
    x, y = np.arange(128, dtype="float32"), np.zeros(128, "float32")
    try:
        make_reverse(waits=False).simulate(x, y)
    except sim.RaceError as report:
        print(report)
    make_reverse(waits=True).simulate(x, y)
    print("With the wait, the result is", "right." if (y == x[::-1]).all() else "wrong.")


if __name__ == "__main__":
    main()
