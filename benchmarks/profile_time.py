"""The CPU time and the memory that a profile takes, with its tools. It needs no GPU."""

import os
import resource

import tirx_cuda

for target in ("h100", "b200"):
    for m, n, k in ((16, 4096, 14336), (8192, 8192, 8192)):
        problem = tirx_cuda.Gemm(m=m, n=n, k=k, b_layout="nk")
        kernel, start = tirx_cuda.compile(problem, f"tirx_cuda/{target}"), sum(os.times()[:4])
        str(kernel.profile(*problem.placeholders().values()))
        seconds, peak = sum(os.times()[:4]) - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"{m} x {n} x {k} on the {target}: {seconds:.1f} s; the process has had at most {peak} MB")
