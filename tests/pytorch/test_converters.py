"""The importer's converters, checks and refusals. These build with LLVM, and compare with eager PyTorch."""

import io
import runpy
from pathlib import Path

import pytest
import tvm

import tirx_cuda
from tirx_cuda.relax import from_torch

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from support import opinfo_samples  # noqa: E402
from support.torch_programs import PRIMITIVE_OPINFOS, Function, assert_drawn_samples_are_right, assert_matches, exported  # noqa: E402
from torch.export import Dim  # noqa: E402

from tirx_cuda.relax.importing import program  # noqa: E402

pytestmark = pytest.mark.skipif(tvm.cuda().exist, reason="With a GPU they would not build with LLVM.")


def without_opinfo(x, n):
    """The primitives that PyTorch has no samples for, or only ones that are refused."""
    z = torch.view_as_complex(x.view(4, 3, 2)) * torch.polar(x[:, :1].abs(), x[:, 1:2]) - torch.complex(
        x[0, :3], x[1, :3]
    )
    image, small = x.view(1, 2, 3, 4), n.to(torch.int8)
    padded = [
        F.pad(y, (1, 2) * (y.ndim - 2), mode)
        for y in (x[None], image, image[None].repeat(1, 1, 2, 1, 1)[:, :, :3])
        for mode in ("reflect", "replicate")
    ]
    normalized = F.batch_norm(image, x[0, :2], x[1, :2].abs(), x[2, :2], x[3, :2]), F.instance_norm(image)
    integers = (
        n << 2,
        n >> 1,
        torch._int_mm(small, small.t()),
        F.one_hot(n[0], 7),
        x.histc(3, -1, 1),
    )
    return (
        torch.view_as_real(z),
        padded,
        normalized,
        integers,
        F.scaled_dot_product_attention(image, image[:, :1], image[:, :1], is_causal=True, enable_gqa=True),
        x.repeat_interleave(torch.arange(4), 0, output_size=6),
        torch.tril_indices(3, 4),
        x.view(torch.int32),
        x.clone().copy_(n),
        x.detach() + torch.tensor([2.0]),
        x * n.max().item(),
    )


def test_a_draw_of_pytorchs_samples_holds_every_converter(monkeypatch):
    converters, reached = dict(program.CONVERTERS), set()

    def recording(converter):
        return lambda *arguments: reached.add(converter) or converter(*arguments)

    for name, converter in converters.items():
        monkeypatch.setitem(program.CONVERTERS, name, recording(converter))
    assert_drawn_samples_are_right(len(PRIMITIVE_OPINFOS), seed=0, with_empty_tensors=False)  # they need no converter
    assert_matches(without_opinfo, torch.randn(4, 6), torch.randint(7, (4, 6)))
    # Our own kernels and the grouped GEMM need a GPU, so the models on the simulated one test them.
    missed = [name for name, converter in converters.items() if converter not in reached]
    assert not [name for name in missed if not name.startswith(("tirx_cuda.", "aten._grouped", "transformers.grouped"))]


def test_the_sweep_reports_a_wrong_converter_and_a_crash(monkeypatch):
    monkeypatch.setitem(program.CONVERTERS, "aten.floor.default", program.CONVERTERS["aten.ceil.default"])
    monkeypatch.setitem(program.CONVERTERS, "aten.sin.default", lambda *_: 1 / 0)
    outcomes = [opinfo_samples.run([opinfo_samples.Case(name, "float32", 0)])[0] for name in ("floor", "sin")]
    assert [outcome.verdict for outcome in outcomes] == ["wrong", "crashed"]


def test_16_bit_floats_accumulate_in_float32_and_integers_are_promoted():
    def function(ones, x, n):
        sums = ones.mean(), ones.cumsum(0), x.var(-1), F.normalize(x, dim=-1), F.group_norm(x[None] / 300 + 100, 1)
        return sums, (ones * 1e-4).expm1() * 1e4, 1.0 / n, n % 2.5, n.clamp(-1.5, 2.5), n**n, ones[:2] / 10 == 0.1

    assert_matches(
        function, torch.ones(2048).bfloat16(), (torch.randn(2, 512) * 30).half(), torch.tensor([-7, -1, 3, 9])
    )


def test_an_integer_linspace_truncates_its_endpoints():
    assert_matches(lambda x: x + torch.linspace(4.3, -3, 50, dtype=torch.int64), torch.zeros(50, dtype=torch.int64))


def test_nearest_resizing_picks_pytorchs_pixels_at_any_size():
    def function(x):
        return F.interpolate(x, size=(10, 10)), F.interpolate(x, scale_factor=1.5), F.interpolate(x, scale_factor=2.0)

    assert_matches(function, torch.randn(1, 2, 7, 6), symbolic=[(2, 3)], others=[(torch.randn(1, 2, 13, 9),)])


N = Dim("n", max=50)


@pytest.mark.parametrize(
    ("function", "axes", "good", "bad", "message"),
    [
        (lambda x: x + torch.arange(8.0)[: x.shape[0]], {0: Dim("n", min=3, max=8)}, (4, 8), (2, 9), "was exported"),
        (lambda x: x.view(-1, 2).sum(1), {0: 2 * N}, (8, 100), (9, 102), "was exported"),
        (lambda x: x * 2 if x.shape[0] % 2 == 0 else x, {0: Dim.AUTO}, (6, 0), (5,), r"shape\[0\] % 2 == 0"),
        (lambda x: x[-1], (0,), (4, 1), (0,), r"aten.select.int at torch_programs.py:\d+"),
        (lambda x: x[:2] * 2, {0: N}, (4, 2), (1,), "aten.slice"),
    ],
    ids=["range", "derived", "guard", "select", "slice"],
)
def test_sizes_are_checked_at_each_call(function, axes, good, bad, message):
    compiled = assert_matches(function, torch.randn(good[0]), symbolic=[axes], others=[(torch.randn(good[1]),)])
    for size in bad:
        with pytest.raises(ValueError, match=message):
            compiled(torch.randn(size))


def test_a_loaded_program_keeps_its_guards():
    class Even(torch.nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] % 2 == 0 else x

    torch.export.save(
        torch.export.export(Even(), (torch.ones(6),), dynamic_shapes=[{0: Dim.AUTO}]), file := io.BytesIO()
    )
    compiled = opinfo_samples.compiled(from_torch(torch.export.load(io.BytesIO(file.getvalue()))))
    assert compiled(torch.ones(4))[0].tolist() == [2] * 4
    with pytest.raises(ValueError, match=r"x.shape\[0\] % 2 == 0"):
        compiled(torch.ones(5))


def test_a_models_own_assertion_and_branches_run():
    def function(x):
        torch._assert_async(x.isfinite().all(), "x must be finite")
        return torch.cond(x.sum() > 0, lambda x: x.sin() + torch.arange(3), lambda x: x * 2, (x,)) + torch.arange(3)

    compiled = assert_matches(function, torch.ones(3), others=[(-torch.ones(3),)])
    with pytest.raises(IndexError, match="x must be finite"):
        compiled(torch.full((3,), torch.inf))


def test_the_module_grows_in_proportion_to_the_graph():
    def size_of(steps):
        def function(x):
            positions = torch.arange(8)
            for _ in range(steps):
                positions = (positions * positions + positions) % 1009
            return x + positions

        assert_matches(function, torch.zeros(8))
        return len(from_torch(exported(function, torch.zeros(8))).script())

    assert size_of(40) < 5 * size_of(10)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.fft.rfft(x).real, r"no converter for aten._fft_r2c.default at torch_programs.py:\d+"),
        (lambda x: x + torch.randn(8), "aten.randn.* random numbers"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), r"attention.default at \S+: it has dropout"),
        (lambda x: x[x > 0], "aten.index.Tensor.* depends on"),
        (torch.nn.BatchNorm1d(8), "Call model.eval"),
    ],
    ids=["fft", "random", "dropout", "mask", "state"],
)
def test_what_cannot_be_imported_is_refused_by_name(function, message):
    with pytest.raises(tirx_cuda.InvalidArgumentError, match=message):
        from_torch(exported(function, torch.zeros(4, 8)))


def test_the_manual_lists_the_accepted_operators():
    folder = Path(__file__).parents[2] / "docs" / "reference"
    page = runpy.run_path(str(folder / "generate_pytorch.py"))["page"]()
    assert (folder / "pytorch-operators.md").read_text() == page, "Run `python docs/reference/generate_pytorch.py`."


def test_a_model_that_is_not_exported_is_refused():
    with pytest.raises(tirx_cuda.InvalidArgumentError, match=r"Pass the result of torch\.export\.export"):
        from_torch(Function(torch.relu))


def test_a_depthwise_convolution_keeps_a_permuted_image_channels_last_and_transposes_its_filters_first():
    """As in ConvNeXt. The filters are then the only tensor that is copied."""

    def block(x, weight):
        image = x.permute(0, 3, 1, 2)
        return (F.conv2d(image, weight, padding=3, groups=96) + image).permute(0, 2, 3, 1)

    mod = from_torch(exported(block, torch.empty(32, 56, 56, 96).half(), torch.empty(96, 1, 7, 7).half()))
    text = str(tirx_cuda.relax.report(mod, "tirx_cuda/h100"))
    assert "transpose (x1): elementwise 4704," in text and "elementwise 9633792" not in text


def test_a_window_that_is_larger_than_the_image_takes_only_its_pixels():
    """EfficientNet's pooling in `transformers` has a window of 1280 x 1280."""

    def pooled(x):
        return (
            F.avg_pool2d(x, 1280, ceil_mode=True),
            F.avg_pool2d(x, 40, padding=3, ceil_mode=True),
            *F.max_pool2d(x, 30, 70, padding=3, dilation=2, ceil_mode=True, return_indices=True),
        )

    assert_matches(pooled, x := torch.randn(2, 8, 7, 6))
    assert "reduction 16 x 42," in str(tirx_cuda.relax.report(from_torch(exported(pooled, x)), "tirx_cuda/h100"))
