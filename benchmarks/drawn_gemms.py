"""The GEMMs to which the cost model is fitted, and the file that holds their configs' times."""

import itertools
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path

from tirx_cuda import Epilogue, Gemm
from tirx_cuda.backend.chips import Chip
from tirx_cuda.planning import keys
from tirx_cuda.schedules.core.problem import Problem, changed_fields
from tirx_cuda.schedules.core.template import Config
from tirx_cuda.schedules.gemm.family import GemmFamily
from tirx_cuda.suites.goals import HOST_SUITE, shipped_shapes

Times = dict[Config, float]
_FLOAT8 = {"dtype": "float8_e4m3fn", "a_scale": "row", "b_scale": "row"}
_MAX_DRAWN = 1000
_MAX_FLOPS = 2e11  # so that a profile takes seconds
_OCTAVES_OF_M = ((0, 6), (6, 9), (3, 8), (9, 12), (7, 11))


def drawn_problems(chip: Chip) -> Iterator[Gemm]:
    """Half are plain, and the rest cycle through the variants. M, N and K are log-uniform."""
    draw = random.Random(chip.name)
    kinds = [{"epilogue": Epilogue.named(bias="bfloat16", activation="gelu")}, _FLOAT8 if chip.has_float8 else {}]
    kinds.append({"epilogue": Epilogue.named(activation="silu", gated=True)})
    if chip.has_wgmma or chip.has_tcgen05:
        kinds.append({"batch": 16, "grouping": "contiguous", "b_layout": "bnk"})
        kinds += [{"b_dtype": "packed_int4", "b_scale": "1x128"}, {"b_dtype": "packed_int8", "b_scale": "row"}]
        kinds.append(
            {"b_dtype": "int4", "b_scale": "1x128"} if chip.has_wgmma else _FLOAT8 | {"a_scale": "mx", "b_scale": "mx"}
        )
    if chip.has_tcgen05:
        kinds.append({"dtype": "float4_e2m1fn", "a_scale": "nvfp4", "b_scale": "nvfp4"})
    for index, kind in enumerate(itertools.cycle([variant for other in kinds for variant in ({}, other)])):
        is_large = "batch" in kind or "nvfp4" in kind.values()
        octaves = (0, 6) if "b_dtype" in kind else (8, 12) if is_large else _OCTAVES_OF_M[index % len(_OCTAVES_OF_M)]
        m, n, k = math.inf, 1, 1
        while 2 * m * n * k > _MAX_FLOPS or n * k * kind.get("batch", 1) > 1 << 27:
            m, n, k = round(2 ** draw.uniform(*octaves)), *(128 * round(2 ** draw.uniform(2.5, 7)) for _ in range(2))
        yield Gemm(m=m, n=n, k=k - 8 * (index % 16 == 8), **{"b_layout": "nk"} | kind)


def suite_problems(chip: Chip) -> list[Problem]:
    """The shapes of the benchmark suites that are one GEMM. They add larger sizes, more formats and convolutions."""
    problems = (shape.problem for shape in shipped_shapes(chip) if shape.suite != HOST_SUITE)
    return [problem for problem in problems if isinstance(problem, Gemm | GemmFamily)]


def read_times(file: Path, chip: Chip) -> dict[Problem, Times]:
    """Each line of the file has a problem's description, and the microseconds of some of its configs."""
    problems = [*suite_problems(chip), *itertools.islice(drawn_problems(chip), _MAX_DRAWN)]
    described, times = {problem.describe(): problem for problem in problems}, dict[Problem, Times]()
    for row in map(json.loads, file.read_bytes().splitlines()):
        if row["chip"] == chip.name:
            own = times.setdefault(described[row["problem"]], {})
            own.update({keys.config_from_json(config): microseconds / 1e6 for config, microseconds in row["times"]})
    return times


def append_times(file: Path, chip: Chip, problem: Problem, times: Times) -> None:
    """A config's fields are left out where they have their defaults."""
    listed = [
        [{"template": type(config).__name__, **changed_fields(config)}, round(seconds * 1e6, 2)]
        for config, seconds in times.items()
    ]
    row = {"chip": chip.name, "problem": problem.describe(), "times": listed}
    with file.open("a", encoding="utf-8") as out:
        out.write(json.dumps(row, separators=(",", ":")) + "\n")
