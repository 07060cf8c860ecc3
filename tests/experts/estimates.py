"""The profiler's estimates for layers of experts, beside the same layers in separate steps. It needs no GPU.

    python tests/experts/estimates.py [h100 | b200]

The steps are those of PyTorch: two grouped GEMMs, here our own, and around them kernels that take just their launch and
the time of their bytes in DRAM. "Fewest" has one kernel each to sort, gather, activate and scatter. "Eager" has those
of `grouped_mm` in Hugging Face's `transformers`.
"""

import dataclasses
import sys

import numpy as np

import tirx_cuda
from tirx_cuda import sim
from tirx_cuda.backend.profiling import estimate_launch
from tirx_cuda.backend.rates import rates_of
from tirx_cuda.backend.targets import CHIPS

LAYERS = {
    "Qwen3-30B-A3B": tirx_cuda.Experts(tokens=None, hidden=2048, intermediate=768, experts=128, top_k=8),
    "Mixtral-8x7B": tirx_cuda.Experts(tokens=None, hidden=4096, intermediate=14336, experts=8, top_k=2),
}


def whole(problem, chip):
    """With the kernels that serve any count of tokens. The sort really runs, since its tables steer the GEMMs."""
    kernel, seconds = tirx_cuda.compile(dataclasses.replace(problem, tokens=None), f"tirx_cuda/{chip}"), []

    def estimate(ptx, **launch):
        seconds.append(estimate_launch(ptx, CHIPS[chip], **launch).seconds)
        if len(seconds) == 1:
            sim.launch(ptx, checks=False, **launch)

    kernel._simulation.run(list(problem.placeholders().values()), estimate, packs=False)
    return sum(seconds)


def grouped_gemms(problem, chip):
    choices, seconds = problem.placeholders()["choices"], 0
    sizes = np.bincount(choices.ravel(), minlength=problem.experts).astype("int32")
    for n, k in ((2 * problem.intermediate, problem.hidden), (problem.hidden, problem.intermediate)):
        gemm = tirx_cuda.Gemm(m=choices.size, n=n, k=k, batch=problem.experts, b_layout="bnk", grouping="contiguous")
        arguments = gemm.placeholders() | {"group_sizes": sizes}
        seconds += tirx_cuda.compile(gemm, f"tirx_cuda/{chip}").profile(*arguments.values()).seconds
    return seconds


def other_kernels(problem, chip):
    """The seconds of the fewest, and of the eager ones."""
    rates, choices = rates_of(CHIPS[chip]), problem.tokens * problem.top_k
    x, rows, inner = (
        2 * problem.tokens * problem.hidden,
        2 * choices * problem.hidden,
        2 * choices * problem.intermediate,
    )
    fewest = [24 * choices, x + rows, 3 * inner, rows + x]
    # Sort, divide, gather, histogram, running sum, SiLU, product, unsort, weigh, and sum.
    eager = [24 * choices, 16 * choices, x + rows, 4 * choices, 0, 2 * inner, 3 * inner, 2 * rows, 2 * rows, rows + x]
    start, rate = rates["launch_seconds"] + rates["dram_seconds"], CHIPS[chip].memory_bytes_per_second
    return [len(moved) * start + sum(moved) / rate / rates["dram_efficiency"] for moved in (fewest, eager)]


def main(chips):
    print("| Chip | Layer | Tokens | `Experts`, us | Floor, us | Fewest steps, over ours | Eager steps, over ours |")
    for chip in chips:
        for name, layer in LAYERS.items():
            for tokens in (1, 64, 4096):
                problem = dataclasses.replace(layer, tokens=tokens)
                ours, gemms = whole(problem, chip), grouped_gemms(problem, chip)
                work = problem.work(CHIPS[chip], problem.placeholders())
                times = (f"{each * 1e6:,.0f}" for each in (ours, max(work.compute_seconds, work.memory_seconds)))
                ratios = (f"{(gemms + each) / ours:.2f}" for each in other_kernels(problem, chip))
                print("|", " | ".join([chip.upper(), name, f"{tokens:,}", *times, *ratios]), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["h100", "b200"])
