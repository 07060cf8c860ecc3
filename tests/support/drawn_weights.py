"""A problem with repacked weights and a config for it, drawn from a seed, and compared with NumPy on the simulator."""

import random

from support.drawn_kernels import EPILOGUES
from support.gemms import assert_exact

from tirx_cuda import Epilogue, Gemm
from tirx_cuda.backend.targets import CHIPS
from tirx_cuda.schedules import Input
from tirx_cuda.schedules.core.registry import formats, why_not
from tirx_cuda.schedules.formats.packed import PackedFormat
from tirx_cuda.schedules.gemm.sm90.packed import HopperPackedConfig

FORMATS = [each for each in formats().values() if isinstance(each, PackedFormat)]
BY_POSITION = Epilogue(
    lambda x, gain, b, m, n: x * gain + (b + 2 * m - n), {"gain": Input("float32", "m")}, indexed=True
)


def _common(choose):
    return {"tile_k": choose((64, 128, 256)), "stages": choose((2, 3, 4)), "dependent_launch": choose((False, True))}


def _hopper(choose):
    tile_n, consumers = choose([(64, 1), (128, 1), (128, 2), (256, 2)])
    tile_m, split_k = choose((8, 16, 16, 32, 48, 80, 128, 256)), choose((1, 1, 1, 2, 3, 8))
    return HopperPackedConfig(tile_m=tile_m, tile_n=tile_n, consumers=consumers, split_k=split_k, **_common(choose))


KERNELS = [(_hopper, "h100")]


def _problem(choose, format, dtype):
    grouping = choose((None, None, None, "contiguous", "masked"))
    batches = {"contiguous": [("", "b")], "masked": [("b", "b")], None: [("", "")] * 4 + [("b", "b"), ("b", "")]}
    a_batch, b_batch = choose(batches[grouping])
    extents = {"m": choose(range(1, choose((17, 150)))), "b": choose((1, 2, 3)) if a_batch or b_batch else None}
    known = {axis: choose((size, None)) for axis, size in extents.items()}
    step = choose((1, 8, 8, 64))
    problem = Gemm(
        m=known["m"],
        n=choose(range(step, 300, step)),
        k=choose(range(8, 600, 8)),
        batch=known["b"],
        dtype=dtype,
        b_dtype=format.name,
        b_scale=choose(format.block_scales * 2 + (None, "tensor", "row")),
        a_layout=f"{a_batch}mk",
        b_layout=f"{b_batch}nk",
        grouping=grouping,
        reordered_k=choose((False, False, False, True)),
        out_dtype=choose(("", "", "float32")),
        epilogue=choose((*EPILOGUES, None, BY_POSITION)),
    )
    return problem, {axis: size for axis, size in extents.items() if size}


def check_weights(seed):
    """Consecutive seeds go through the formats, and then the kernels. It draws again until the config is legal."""
    choose, (turn, index) = random.Random(seed).choice, divmod(seed, len(FORMATS))
    (draw_config, chip), dtype = KERNELS[turn % len(KERNELS)], ("bfloat16", "float16")[(turn + index) % 2]
    while True:
        try:
            problem, extents = _problem(choose, FORMATS[index], choose((dtype, dtype, dtype, "bfloat16", "float16")))
        except ValueError:
            continue
        if why_not(problem, config := draw_config(choose), CHIPS[chip]) is None:
            break
    ran = assert_exact(problem, config, chip=chip, seed=seed, **extents)
    assert [variant.config for variant in ran] == [config] * (1 + problem.reordered_k)
