"""A problem and a config of one template, drawn from a seed, and compared with NumPy."""

import random

import numpy as np
from support.gemms import exact_output
from support.machines import SIMULATOR

import tirx_cuda
from tirx_cuda import Epilogue, Gemm
from tirx_cuda.backend import targets
from tirx_cuda.backend.targets import CHIPS
from tirx_cuda.schedules import (
    BlackwellConfig,
    BlackwellRepackConfig,
    BlackwellSplitConfig,
    BlackwellStreamKConfig,
    HopperConfig,
    HopperRepackConfig,
    HopperStreamKConfig,
    PortableConfig,
    SplitConfig,
)
from tirx_cuda.schedules.core.registry import why_not
from tirx_cuda.schedules.gemm import reference

E4M3, E5M2, E2M1, E3M2 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float6_e3m2fn"
DENSE = (
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    {"dtype": "float32"},
    {"dtype": "float32", "tf32": True},
    {"dtype": E4M3, "b_dtype": E5M2, "a_scale": "row", "b_scale": "tensor"},
    {"dtype": "int8"},
    {"dtype": "uint8", "b_dtype": "int8", "a_scale": "row", "b_scale": "row"},
)
HOPPER_FLOAT8 = (
    {"dtype": E4M3, "fast_accumulate": True, "b_scale": "row"},
    {"dtype": E4M3, "a_scale": "1x128", "b_scale": "128x128"},
    {"dtype": E4M3, "a_scale": "1x128", "b_scale": "1x128"},
)
INT4 = tuple(
    {"dtype": dtype, "b_dtype": "int4", "b_scale": group, "b_zero_point": zero}
    for dtype, group, zero in (
        ("float16", None, 8),
        ("bfloat16", "row", 7),
        ("bfloat16", "1x32", 8),
        ("float16", "1x64", 0),
        ("bfloat16", "1x128", 8),
        ("float16", "1x256", 7),
    )
)
BLOCK_SCALED = tuple(
    {"dtype": a, "b_dtype": b, "a_scale": scale, "b_scale": scale}
    for a, b, scale in (
        (E4M3, E5M2, "mx"),
        (E2M1, E2M1, "mx"),
        (E2M1, E2M1, "nvfp4"),
        (E4M3, E2M1, "mx"),
        (E2M1, E3M2, "mx"),
    )
)
EPILOGUES = (
    None,
    Epilogue.named(bias="float16", activation="relu", residual="bfloat16"),
    Epilogue.named(bias="float32", activation="relu", gated=True),
)


def _hopper(choose):
    tile_m, consumers, pingpong = choose(
        [(64, 1, False), (128, 2, False), (192, 3, False), (256, 2, False), (64, 2, True), (128, 2, True)]
    )
    cluster_m, cluster_n = choose([(1, 1), (2, 1), (1, 2), (4, 1)])
    return HopperConfig(
        tile_m=tile_m,
        tile_n=choose((32, 48, 64, 88, 128, 176, 256)),
        tile_k=choose((None, None, 32, 128)),
        stages=choose(range(2, 6)),
        consumers=consumers,
        pingpong=pingpong,
        cluster_m=cluster_m,
        cluster_n=cluster_n,
        band=choose((1, 2, 3)),
        dependent_launch=choose((False, True)),
    )


def _split(choose):
    tile_m, tile_n, consumers, swap = choose(
        [(8, 64, 1, True), (16, 128, 2, True), (48, 128, 1, True), (64, 64, 1, False), (128, 32, 2, False)]
    )
    return SplitConfig(
        tile_m=tile_m,
        tile_n=tile_n,
        tile_k=choose((None, None, 64, 256)),
        stages=choose(range(2, 7)),
        consumers=consumers,
        split_k=choose((1, 2, 3, 8)),
        swap=swap,
        dependent_launch=choose((False, True)),
    )


def _portable(choose):
    tile_m, tile_n, warps_m, warps_n = choose([(16, 64, 1, 4), (64, 48, 2, 1), (96, 64, 3, 2), (128, 128, 2, 4)])
    depth = {"tile_k": choose((None, 32, 96)), "stages": choose((2, 3, 4))}
    return PortableConfig(tile_m=tile_m, tile_n=tile_n, warps_m=warps_m, warps_n=warps_n, **depth)


def _of_blackwell(choose):
    common = {"stages": choose(range(1, 5)), "tile_k": choose((None, None, 128))}
    return choose((64, 128, 192, 256, 16, 32, 48, 80, 96, 240)), common | {"dependent_launch": choose((False, True))}


def _blackwell(choose):
    width, common = _of_blackwell(choose)
    scheduling = {"band": choose((1, 2, 3)), "launch_control": choose((False, True))}
    return BlackwellConfig(tile_m=choose((128, 256)), tile_n=width, **scheduling, **common)


def _blackwell_split(choose):
    (width, common), swap = _of_blackwell(choose), choose((False, True))
    tile_m, tile_n = (width, 128) if swap else (128, width)
    return BlackwellSplitConfig(tile_m=tile_m, tile_n=tile_n, swap=swap, split_k=choose((1, 2, 3)), **common)


def _as(kind, draw_config):
    return lambda choose: kind(**vars(draw_config(choose)))


# Consecutive seeds go through them all: a config's drawer, the chip, the types, and the most rows, columns and K.
KINDS = [
    *((_hopper, "h100", types, (330, 300, 400)) for types in (*DENSE, *HOPPER_FLOAT8)),
    *((_split, "h100", types, (70, 200, 400)) for types in (*DENSE, *HOPPER_FLOAT8, *INT4)),
    *((_portable, "rtx5090" if fields["dtype"] == E4M3 else "a100", fields, (100, 100, 130)) for fields in DENSE),
    *((_blackwell, "b200", types, (400, 400, 640)) for types in (*DENSE[::2], DENSE[3], *BLOCK_SCALED)),
    *((_blackwell_split, "b200", types, (140, 300, 640)) for types in (*DENSE[1::2], *BLOCK_SCALED[::2])),
    *(
        (_as(HopperStreamKConfig, _hopper), "h100", fields, (330, 200, 1200))
        for fields in (*DENSE[::4], *HOPPER_FLOAT8[1:])
    ),
    *(
        (_as(BlackwellStreamKConfig, _blackwell), "b200", fields, (400, 200, 1200))
        for fields in (DENSE[1], BLOCK_SCALED[2])
    ),
    *(
        (_as(HopperRepackConfig, _hopper), "h100", fields, (200, 200, 300))
        for fields in (*DENSE[::2], HOPPER_FLOAT8[1])
    ),
    *((_as(BlackwellRepackConfig, _blackwell), "b200", fields, (200, 200, 300)) for fields in DENSE[1::2]),
]


def _problem(choose, types, limits):
    """With its extents, some of which the problem leaves to the call."""
    grouping = choose((None, None, None, "contiguous", "masked"))
    layouts = {"a_layout": choose(("mk", "km")), "b_layout": choose(("nk", "kn"))}
    batches = {"contiguous": [("", "b")], "masked": [("b", "b")], None: [("", "")] * 3 + [("b", "b"), ("b", "")]}
    a_batch, b_batch = choose(batches[grouping] + [("", "b")] * (grouping is None))
    steps = [choose((1, 2, 16, 16, 32, 128)) for _ in limits]
    extents = {
        axis: choose(range(min(step, 64), most, step)) for axis, step, most in zip("mn", steps, limits, strict=False)
    }
    extents |= {
        "k": choose(range(steps[2], limits[2], steps[2])),
        "b": choose((1, 2, 3)) if a_batch or b_batch else None,
    }
    symbolic = choose(("", "b", "m", "bm")).replace("m", "m" * (layouts["a_layout"] == "mk"))
    known = {axis: None if axis in symbolic else size for axis, size in extents.items()}
    if types in BLOCK_SCALED:
        types = types | {name: choose(("blocked", "plain")) for name in ("a_scale_layout", "b_scale_layout")}
    problem = Gemm(
        batch=known.pop("b"),
        **known,
        a_layout=a_batch + layouts["a_layout"],
        b_layout=b_batch + layouts["b_layout"],
        grouping=grouping,
        out_dtype=choose(("", "float32", "float16")),
        epilogue=choose(EPILOGUES),
        strided=choose((False, True)),
        **types,
    )
    return problem, {axis: size for axis, size in extents.items() if size}


def draw(seed, kinds=KINDS):
    """It draws again until the problem is one, and the config is legal for it."""
    choose, (draw_config, chip, types, limits) = random.Random(seed).choice, kinds[seed % len(kinds)]
    while True:
        try:
            problem, extents = _problem(choose, types, limits)
        except ValueError:
            continue
        # The arrays are contiguous, so their rows must keep a promise of aligned strides.
        aligned = [operand for operand in problem.operands if operand.alignment > 1 and problem.strided]
        config = draw_config(choose)
        breaks_promise = any(
            operand.shape({"b": 1} | extents)[-1] * operand.size % operand.alignment for operand in aligned
        )
        if not breaks_promise and why_not(problem, config, CHIPS[chip]) is None:
            return problem, config, chip, extents


def check_kernel(seed, machine=SIMULATOR):
    """The draw leaves out the kinds of kernel that the machine cannot run."""
    problem, config, chip, extents = draw(seed, _kinds_for(machine))
    kernel = tirx_cuda.compile(problem, machine.target(chip), config)
    assert {variant.config for variant in kernel.variants} == {config}
    arguments = reference.make_arguments(problem, seed=seed, exact=True, **extents)
    wanted = exact_output(problem, arguments)
    machine.run(kernel, *arguments.values(), seed=seed)
    np.testing.assert_array_equal(arguments["out"].astype(np.float64), wanted, err_msg=f"{problem} with {config}")


def _kinds_for(machine):
    def arch(chip):
        return targets.chip_of(targets.resolve(machine.target(chip))).arch

    return [kind for kind in KINDS if kind[0] is _portable or arch(kind[1]) == CHIPS[kind[1]].arch]
