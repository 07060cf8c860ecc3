"""Small PyTorch functions on which imports go wrong, each compared with eager PyTorch.

As a program under `tirx-cuda simulate`, it runs the checks that its arguments name, and prints what failed as JSON.
"""

import json
import math
import sys
import traceback
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import opinfo_samples
from torch.export import Dim

import tirx_cuda
from tirx_cuda.relax import from_torch, report

NAN, INF = math.nan, math.inf
SPECIAL = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, 2.5, -2.5, 1e-8, 6e4, -3])
CHECKS = {}
# The OpInfos that test the converters: those of Core ATen, less what is refused, and those of the other primitives.
_REFUSED = (
    "fft.",
    "nonzero",
    "resize_",
    "as_strided.partial",
    "nn.functional.batch_norm",
    "nn.functional.instance",
    "item",
)
_OTHERS = """
    __rpow__ addbmm addmv baddbmm bitwise_left_shift bitwise_right_shift bucketize copysign cummax cummin cumprod
    diagonal_scatter dot erfc exp2 fmax fmin hypot index_add index_copy index_reduce.amax kthvalue lgamma linspace
    matmul median mv nn.functional.adaptive_max_pool2d nn.functional.adaptive_max_pool3d nn.functional.linear
    nn.functional.rms_norm nn.functional.silu searchsorted signbit
    torch.ops.aten._safe_softmax.default unfold var_mean vdot
"""
PRIMITIVE_OPINFOS = sorted(
    {name for name in opinfo_samples.core_operators() if not name.startswith(_REFUSED)} | {*_OTHERS.split()}
)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, *inputs, symbolic=None):
    """`symbolic` has, for each input, its symbolic axes or a dict of their `Dim`s."""
    sizes = symbolic and tuple(
        axes if isinstance(axes, dict) else dict.fromkeys(axes, Dim.DYNAMIC) for axes in symbolic
    )
    return torch.export.export(Function(function), inputs, dynamic_shapes=sizes and [sizes])


def assert_matches(function, *inputs, symbolic=None, others=(), tolerance=None):
    """On the example inputs and on the `others`, in shape, type and value. It returns the compiled function."""
    compiled = opinfo_samples.compiled(from_torch(exported(function, *inputs, symbolic=symbolic)))
    for given in (inputs, *others):
        expected = torch.utils._pytree.tree_leaves(function(*given))
        for output, (ours, theirs) in enumerate(zip(compiled(*given), map(torch.as_tensor, expected), strict=True)):
            bound = (tolerance or opinfo_samples.TOLERANCES.get(theirs.dtype, 0)) * theirs.is_floating_point()
            assert ours.dtype == theirs.dtype, f"output {output}"
            torch.testing.assert_close(
                ours.double(),
                theirs.double(),
                rtol=bound,
                atol=bound / 4,
                equal_nan=True,
                msg=f"output {output}: {{}}".format,
            )
    return compiled


def assert_drawn_samples_are_right(count, seed, *, with_empty_tensors=True):
    """Two may be refused, as a sample that changes its weights is."""

    def is_wanted(case):
        sample = opinfo_samples.samples_of(case.operator, case.dtype)[case.number]
        return with_empty_tensors or all(x.numel() for x in (sample.input, *sample.args) if torch.is_tensor(x))

    groups = opinfo_samples.drawn(
        [list(filter(is_wanted, group)) for group in opinfo_samples.cases_of(PRIMITIVE_OPINFOS)], count, seed
    )
    others = [
        found for found in opinfo_samples.run([case for group in groups for case in group]) if found.verdict != "right"
    ]
    assert len(others) <= 2 and all(found.verdict == "refused" for found in others), "\n".join(map(str, others))


def check(function):
    CHECKS[function.__name__] = function
    return function


def _special_values(dtype):
    def function(a, b):
        comparisons = ~(a < b), ~(a >= b), a == a, torch.where(a < 0, a >= 0, a >= 0), a.bool()
        folded = a * 0, 0 / a, a / 0, a * torch.zeros_like(a), a - a
        limits = torch.maximum(a, b), torch.minimum(a, b), a.clamp(b, b + 1), a.relu(), F.relu6(a)
        rounded = a % b, a // b, a**b, a.round(), a.sign()
        return [torch.stack(torch.broadcast_tensors(*group)) for group in (comparisons, folded, limits, rounded)]

    assert_matches(function, SPECIAL.to(dtype)[:, None].clone(), SPECIAL.to(dtype)[None].clone())


@check
def special_values_in_bfloat16():
    _special_values(torch.bfloat16)


@check
def special_values_in_other_types():
    for dtype in (torch.float16, torch.float32, torch.float64):
        _special_values(dtype)
    narrow = (torch.float8_e5m2, torch.float8_e4m3fn)
    assert_matches(lambda x: [x.to(dtype) for dtype in narrow], torch.cat([SPECIAL, torch.tensor([7e4, -7e4, 500])]))


@check
def nan_in_reductions_sorts_and_pools():
    x = torch.randn(6, 40)
    x[1, 3], x[2], x[3, 5], x[4, 7], x[4, 9], x[5, 2], x[5, 30] = NAN, -INF, INF, 9, 9, NAN, NAN

    def function(x):
        pooled = F.max_pool2d(x[None], 3, 2, 1, return_indices=True)
        return x.amin(0), x.max(1), x.argmin(), x.sort(dim=1, stable=True), x.log_softmax(1), pooled

    assert_matches(function, x)


@check
def nan_in_an_epilogue():
    def function(x, weight):
        return torch.maximum(F.linear(x, weight).relu().clamp(max=1), x.flip(0))

    x, weight = torch.randn(16, 32).half(), torch.randn(32, 32).half() / 4
    x[3, 4] = NAN
    (entry,) = report(from_torch(exported(function, x, weight)))
    assert entry.problem and {"relu", "clamp", "maximum"} <= set(entry.ops)
    assert_matches(function, x, weight)


@check
def queries_that_see_no_key():
    def function(q, k, v, mask):
        late = torch.arange(8) <= torch.arange(12)[:, None] - 4
        return F.scaled_dot_product_attention(q, k, v, mask), F.scaled_dot_product_attention(q[0], k[0], v[0], late)

    left_padded = torch.ones(12, 8).tril().bool() & (torch.arange(8) >= 3)
    assert_matches(function, *(torch.randn(2, 2, length, 16) for length in (12, 8, 8)), left_padded)


@check
def indices_out_of_range():
    table, pair, many = torch.randn(12, 32).half(), torch.tensor([1, 11]), torch.arange(10)
    for function, indices, bad in [
        (lambda x, i: F.embedding(i, x), pair, (1, -2)),
        (lambda x, i: F.linear(F.embedding(i, x), x), pair, (1,)),
        (lambda x, i: x[i], pair - 12, (13, -2)),
        (lambda x, i: x.index_copy(0, i, x[:2] * 2), pair, (1, -2)),
        (lambda x, i: x.index_copy(0, i, x[:10] * 2), many, (3, -1)),
        (lambda x, i: x.index_add(0, i, x[:2]), pair, (1, -2)),
    ]:
        compiled = assert_matches(function, table, indices)
        for shift in bad:
            with pytest.raises(
                tirx_cuda.sim.TrapError, match=r"index of aten.* at torch_programs.py:\d+ is out of range"
            ):
                compiled(table, indices + shift)


@check
def scatters_with_duplicate_indices():
    def function(x, index, values):
        reduced = [x.scatter_reduce(1, index, values, kind, include_self=False) for kind in ("prod", "amin")]
        return x.scatter(1, index, values), x.bfloat16().index_add(1, index[0], values.bfloat16()), reduced

    assert_matches(function, torch.randn(3, 5), torch.randint(5, (3, 12)), torch.randn(3, 12))


@check
def sizes_of_zero_and_one():
    def function(x):
        return x * 2, x.sum(0), x.cumsum(0)[:, :2], x[:, :0]

    others = [(torch.randn(rows, 1024),) for rows in (0, 1)]
    assert_matches(function, torch.randn(2, 1024), symbolic=[(0,)], others=others)


@check
def long_rows():
    x = torch.randn(2, 1500)
    x[0, 5], x[1, 100:200] = NAN, 1
    assert_matches(lambda x: (x.t().sort(dim=0, descending=True, stable=True), x.topk(5)[0], (x > 0).cumsum(1)), x)
    others = [(torch.randn(2, 520).round(),), (torch.randn(1, 1),), (torch.randn(2, 0),)]
    assert_matches(
        lambda x: (x.sort(dim=1, stable=True), x.cumsum(1)), torch.randn(2, 9), symbolic=[(0, 1)], others=others
    )


@check
def kinds_of_convolution():
    def function(x, grouped, depthwise, transposed):
        upsampled = F.conv_transpose2d(x, transposed, transposed[0, :, 0, 0], stride=2, padding=1, output_padding=1)
        return F.conv2d(x, grouped, groups=2), F.conv2d(x, depthwise, groups=16, padding=1), upsampled

    weights = [torch.randn(16, channels, 3, 3).half() / 9 for channels in (8, 1, 8)]
    assert_matches(function, torch.randn(2, 16, 8, 8).half(), *weights, tolerance=0.01)


@check
def pytorchs_samples():
    assert_drawn_samples_are_right(20, seed=1)


def main(names):
    failures = {}
    warnings.simplefilter("ignore", tirx_cuda.FallbackWarning)
    for name in names:
        torch.manual_seed(0)
        try:
            CHECKS[name]()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))


if __name__ == "__main__":
    main(sys.argv[1:])
