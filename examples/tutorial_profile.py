"""Estimates each step of the tutorial at 4096 x 4096 x 4096. With a folder, it draws their timelines there."""

import sys
from pathlib import Path

import numpy as np
import tutorial_1_wgmma
import tutorial_2_pipeline
import tutorial_3_persistent
import tutorial_4_cluster
import tutorial_6_tcgen05
import tutorial_7_pair

import tirx_cuda
from tirx_cuda.schedules import HopperConfig

SIZE, TARGET = 4096, "tirx_cuda/h100"


def profiles():
    steps = (tutorial_1_wgmma, tutorial_2_pipeline, tutorial_3_persistent, tutorial_4_cluster)
    kernels = [tirx_cuda.compile(step.gemm(SIZE, SIZE, SIZE), TARGET) for step in steps]
    problem = tirx_cuda.Gemm(m=SIZE, n=SIZE, k=SIZE, dtype="float16", b_layout="nk")
    kernels.append(tirx_cuda.compile(problem, TARGET, HopperConfig(cluster_m=2)))
    kernels += [
        tirx_cuda.compile(step.gemm(SIZE, SIZE, SIZE), "tirx_cuda/b200")
        for step in (tutorial_6_tcgen05, tutorial_7_pair)
    ]
    arrays = [np.empty((SIZE, SIZE), "float16") for _ in range(3)]  # the profiler reads none of them
    return [kernel.profile(*arrays) for kernel in kernels]


if __name__ == "__main__":
    for step, profile in enumerate(profiles(), 1):
        print(f"Step {step}. {profile}\n")
        for folder in sys.argv[1:]:
            profile.save_trace(Path(folder, f"tutorial_{step}.png"))
