"""Other libraries' quantized layers, against what those libraries dequantize them to."""

import pickle

import numpy as np
import pytest
from support import checkpoints
from support.gemms import target

import tirx_cuda
from tirx_cuda import InvalidArgumentError, repack

OPTIONS = {"ct_uint4": {"group_size": 48}}
RANDOM = np.random.default_rng(0)


def pruned(*shape, dtype="float16"):
    """Some fours have fewer than two nonzeros."""
    values = RANDOM.integers(-3, 4, (*shape[:-1], shape[-1] // 4, 4))
    return (values * (RANDOM.random(values.shape).argsort() < 2)).reshape(shape).astype(dtype)


@pytest.mark.parametrize("name", checkpoints.LAYERS)
def test_a_layer_means_what_its_library_says(name):
    format, packed_as = checkpoints.LAYERS[name]
    weights, expected = (
        repack(checkpoints.TENSORS, format, prefix=f"{name}.", **OPTIONS.get(name, {})),
        checkpoints.expected(name),
    )
    assert (weights.format, weights.shape) == (packed_as, expected.shape)
    # Both round each weight to 16 bits, some libraries twice.
    np.testing.assert_allclose(weights.dequantize(), expected, rtol=2**-7, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "chip"),
    [("gptq4_act_order", "h100"), ("gpt_oss", "b200"), ("awq", "a100")]
    + [pytest.param(name, "h100", marks=pytest.mark.slow) for name in checkpoints.LAYERS],
)
def test_matmul_takes_it(name, chip):
    weights, expected = (
        repack(checkpoints.layer(name), checkpoints.LAYERS[name][0], **OPTIONS.get(name, {})),
        checkpoints.expected(name),
    )
    x = RANDOM.standard_normal((21, expected.shape[-2])).astype(weights.dtype or "bfloat16")
    options, product = {}, x.astype(float) @ expected
    if expected.ndim == 3:
        sizes = RANDOM.multinomial(len(x), [1 / len(expected)] * len(expected)).astype("int32")
        options, product = {"group_sizes": sizes}, product[np.arange(len(sizes)).repeat(sizes), range(len(x))]
    out = tirx_cuda.matmul(x, weights, out_dtype="float32", simulate=target(chip), **options)
    np.testing.assert_allclose(out, product, rtol=0, atol=product.std() / 50)


@pytest.mark.parametrize("dtype", ["float16", "int8", "float8_e4m3fn"])
def test_sparse_weights_come_back_as_they_were(dtype):
    weights = pruned(3, 130, 160, dtype=dtype)
    np.testing.assert_array_equal(repack({"weight": weights}, "2:4").dequantize(), weights.astype("float32").mT)


def test_a_gated_pair_of_sparse_weights():
    x, gate, up = RANDOM.integers(-2, 3, (2, 5, 64)).astype("float16"), pruned(40, 64), pruned(40, 64)
    scale = 2.0 ** RANDOM.integers(-2, 1, 40).astype("float32")
    b, b2 = (repack({"weight": each, "weight_scale": scale}, "2:4") for each in (gate, up))
    out = tirx_cuda.matmul(x, b, b2=b2, activation="relu", out_dtype="float32", simulate=target())
    np.testing.assert_array_equal(out, np.maximum(x.astype(float) @ gate.T, 0) * (x.astype(float) @ up.T) * scale**2)


def test_stored_layouts_never_change():
    stored = pickle.loads((checkpoints.DATA / "packed.pickle").read_bytes())
    assert len({each.format for each, _ in stored}) == 9
    for weights, values in stored:
        np.testing.assert_array_equal(weights.dequantize(), values)


def changed(name, **changes):
    own = checkpoints.layer(name)
    return {
        key: each
        for key, each in (own | {key: change(own[key]) for key, change in changes.items()}).items()
        if each is not None
    }


@pytest.mark.parametrize(
    ("tensors", "format", "options", "message"),
    [
        (changed("awq", qzeros=lambda _: None), "awq", {}, "qzeros is missing"),
        (changed("ct_uint4"), "compressed-tensors", {}, "may mean 48 or 64. Pass group_size"),
        (changed("awq"), "gptq", {}, "scales is"),
        (changed("awq"), "AWQ", {}, "format is 'AWQ'"),
        (changed("awq"), "awq", {"prefix": "layer."}, "layer.qweight is missing"),
        (changed("awq"), "awq", {"group_size": 48}, "does not fit group_size 48"),
        (changed("awq", scales=lambda each: each * np.nan), "awq", {}, "scales has an infinity or a NaN"),
        (changed("gptq4_act_order", g_idx=lambda each: each + 1), "gptq", {}, "g_idx must give"),
        ({"weight": np.triu(np.ones((2, 32), "float16"), 29)}, "2:4", {}, r"3 nonzeros in \[0, 28:32\]"),
        ({"weight": pruned(8, 40)}, "2:4", {}, "multiple of 32"),
    ],
)
def test_a_wrong_layer_is_refused_by_name(tensors, format, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        repack(tensors, format, **options)


def test_a_wrong_call_is_refused_by_name():
    weights = repack(checkpoints.layer("awq"), "awq")
    x = np.zeros((2, weights.shape[0]), "float16")
    for a, options, message in [
        (x.astype("bfloat16"), {}, "Pass dtype='bfloat16' to repack"),
        (x[:, 8:], {}, "b must have a row for each column of a"),
        (x, {"b_scale": x}, "brings its own scales"),
        (x, {"b2": x}, "Only one of b and b2"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            tirx_cuda.matmul(a, weights, simulate=target(), **options)
