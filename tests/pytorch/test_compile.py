"""`torch.compile(..., backend="tirx_cuda")` on the simulator, against eager mode."""

import copy
import gc
import warnings
import weakref

import pytest

import tirx_cuda

torch = pytest.importorskip("torch")

from support import simulated_gpu  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

import tirx_cuda.torch as ours  # noqa: E402
from tirx_cuda.torch.compiler import machines, memory  # noqa: E402

slow = pytest.mark.slow


@pytest.fixture
def kernels(monkeypatch):
    """The names of the kernels that run. The test is an inference on the simulator, and a fallback in it an error."""
    names, simulate = [], machines.SimulatedMachine._simulate
    monkeypatch.setattr(
        machines.SimulatedMachine, "_simulate", lambda self, *call: names.append(str(call[0])) or simulate(self, *call)
    )
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad(), ours.simulate("tirx_cuda/h100"), warnings.catch_warnings():
        warnings.simplefilter("error", tirx_cuda.FallbackWarning)
        yield names


def compiled(function, **options):
    return torch.compile(function, backend="tirx_cuda", **options)


def integers(*shape):
    return torch.randint(-2, 3, shape).half()


def layout(tensors):
    """Which tensors share memory, and the strides that matter."""
    tensors = [tensor for tensor in tree_leaves(tensors) if isinstance(tensor, torch.Tensor) and tensor.numel()]
    starts = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    strides = [[step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in tensors]
    return [*map(starts.index, starts)], strides


def assert_as_eager(function, candidate, make_arguments, tolerance=0.0):
    """The results, the arguments afterwards, their aliasing and their strides."""
    outcomes = []
    for callee in (candidate, function):
        torch.manual_seed(1)
        arguments = make_arguments()
        outcomes.append((arguments, callee(*arguments)))
    torch.testing.assert_close(*outcomes, atol=tolerance, rtol=tolerance)
    assert layout(outcomes[0]) == layout(outcomes[1])


def test_one_graph_serves_any_count_of_rows_and_reads_the_current_weights(kernels):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU()).half()
    candidate = compiled(model, dynamic=True, fullgraph=True)
    for rows, stance in ((5, "default"), (9, "fail_on_recompile")):
        for parameter in model.parameters():
            parameter.copy_(integers(*parameter.shape))
        with torch.compiler.set_stance(stance):
            assert_as_eager(model, candidate, lambda rows=rows: [integers(rows, 64)])
    assert kernels == ["gemm_linear_add_relu"] * 2


def test_a_depthwise_convolution_and_global_pooling_are_compiled_whole(kernels):
    """Pooling of a channels-last image ends with an `as_strided`, which is otherwise left to PyTorch."""

    def block(x, weight):
        y = functional.conv2d(x.permute(0, 3, 1, 2), weight, padding=1, groups=32)
        return y, functional.adaptive_avg_pool2d(y, 1)

    assert_as_eager(block, compiled(block, fullgraph=True), lambda: [integers(2, 8, 8, 32), integers(32, 1, 3, 3)])
    assert len(kernels) == 2


def test_results_alias_and_inputs_change_as_in_eager_mode(kernels):
    def function(x, cache, rows):
        cache[rows] = x
        doubled = x * 2
        x.add_(1)
        return doubled, doubled[1:], doubled.clone(), x[0], cache, torch.ones(3), doubled.t() + 1

    assert_as_eager(function, compiled(function), lambda: [integers(2, 8), integers(6, 8), torch.tensor([4, 1])])
    assert not any("copy" in name for name in kernels)  # the cache is written in place


def test_what_is_refused_stays_with_pytorch_and_is_named(kernels):
    def function(x):
        return torch.special.i0(x + 1).t() * 2 + torch.rand(8, 4)

    with pytest.warns(tirx_cuda.FallbackWarning) as caught:
        assert_as_eager(function, compiled(function), lambda: [integers(4, 8).float()])
    first, second = (str(warning.message) for warning in caught if warning.category is tirx_cuda.FallbackWarning)
    assert "aten.i0.default at test_compile.py:" in first and "no converter" in first
    assert "aten.rand.default" in second and "random numbers" in second
    assert len(kernels) == 2


def test_a_graph_that_needs_gradients_stays_with_pytorch(kernels):
    x = integers(3).requires_grad_()
    with torch.enable_grad(), pytest.warns(tirx_cuda.FallbackWarning, match=r"needs gradients.*torch\.no_grad"):
        compiled(lambda x: (x * 3).sum())(x).backward()
    assert x.grad.tolist() == [3, 3, 3] and not kernels


def test_misuse_is_refused_with_the_way_out():
    torch._dynamo.reset()
    with pytest.raises(RuntimeError, match="takes no mode and no options"):
        compiled(lambda x: x + 1, mode="reduce-overhead")(torch.ones(3))
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match=r"on the CPU.*tirx_cuda\.torch\.simulate"):
            compiled(lambda x: x + 1)(torch.ones(3))


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def append(cache, x, start):
    cache[:, start : start + x.shape[1]] = x
    return cache[:, : start + x.shape[1]].sum(1)


def read_around_an_update(cache, rows, x):
    before = cache.sum(0)
    cache[rows] = x
    return before, cache[2], cache * 2, cache.clone()


def overlapping(a, b):
    a.mul_(2)
    return a + b


def with_strides(x, y):
    x[1:3] = y
    return x.as_strided((2, 2), (3, 1)) + 1


def with_a_graph_break(x):
    y = x * 2
    torch._dynamo.graph_break()
    return y.view(-1)[:3] - 1


def with_compound_sizes(x):
    rows = torch.special.i0(x.reshape(-1, 8).float() + 1)
    return (rows * 2).view(x.shape[0], -1) * x.shape[1], rows.shape[0], x.shape[0] > 3


def with_dropout(q):
    return functional.scaled_dot_product_attention(q + 1, q, q, dropout_p=0.5) * 2


def rows():
    return torch.tensor([3, 5])


# The function, the arguments of each call, and the warning that it must give, if any.
CASES = {
    "swap": (lambda a, b: (swap(a, b), a + 1)[1], [lambda: (integers(4, 8), integers(4, 8))], None),
    "append": (append, [lambda at=at: (integers(2, 16, 8), integers(2, 2, 8), at) for at in (0, 3, 6)], None),
    "read around an update": (read_around_an_update, [lambda: (integers(16, 8), rows(), integers(2, 8))], None),
    "transposed cache": (read_around_an_update, [lambda: (integers(8, 16).t(), rows(), integers(2, 8))], None),
    "misaligned cache": (read_around_an_update, [lambda: (integers(17, 8)[1:], rows(), integers(2, 8))], "copies"),
    "transposed and broadcast": (torch.mul, [lambda: (integers(8, 4).t(), integers(8).expand(4, 8))], None),
    "gaps": (torch.mul, [lambda: (integers(4, 16)[:, :8], integers(4, 8))], "copies a tensor of"),
    "overlapping inputs": (overlapping, [lambda: ((x := integers(10, 8))[:6], x[4:])], "as_strided|copies"),
    "as_strided": (with_strides, [lambda: (integers(6, 16)[1:, :8], integers(2, 8))], "strides|copies"),
    "numbers": (
        lambda x, n, factor: (x[:n] * factor + n, n + 1),
        [lambda n=n: (integers(9, 8), n, n / 4) for n in (3, 4, 5, -2)],
        None,
    ),
    "compound sizes": (with_compound_sizes, [lambda n=n: (integers(n, n + 2, 8),) for n in (3, 4, 5)], "aten.i0"),
    "no inputs": (lambda: (torch.arange(5) * 2, torch.tensor([1.0, 2.0]) + 1), [tuple], None),
    "several outputs": (lambda x: (*(x + 1).chunk(2, 1), *x.max(0), x > 0), [lambda: (torch.randn(4, 8),)], None),
    "graph break": (with_a_graph_break, [lambda: (integers(4, 8),)], None),
    "refused argument": (with_dropout, [lambda: (integers(1, 2, 4, 8),)], "attention.* it has dropout"),
    "complex": (lambda x: torch.fft.fft(x + 1).real * 2, [lambda: (integers(4, 8).float(),)], "_fft_r2c|complex"),
}


@slow
@pytest.mark.parametrize(("function", "calls", "warning"), CASES.values(), ids=CASES)
def test_case(kernels, function, calls, warning):
    candidate = compiled(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", f".*({warning})", tirx_cuda.FallbackWarning)
        for make_arguments in calls:
            assert_as_eager(function, candidate, make_arguments)
    assert any(each.category is tirx_cuda.FallbackWarning for each in caught) == bool(warning)
    assert kernels


@slow
def test_sizes_that_depend_on_values_stay_with_pytorch(kernels):
    def function(x):
        return (x * 2)[x > 0].sum() + 1

    with pytest.warns(tirx_cuda.FallbackWarning, match="depends on the values in a tensor"):
        assert_as_eager(function, compiled(function, fullgraph=True), lambda: [integers(16, 8)])
    assert len(kernels) == 3


@slow
def test_an_encoder_layer_compiles_once_its_fast_path_is_off(kernels):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).half().eval()
    with pytest.warns(tirx_cuda.FallbackWarning, match=r"set_fastpath_enabled\(False\)"):
        compiled(layer)(integers(2, 5, 64))
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert_as_eager(layer, compiled(layer), lambda: [integers(2, 5, 64)], tolerance=0.01)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert any(name.startswith("attention") for name in kernels)


@slow
def test_attention_between_operators_that_stay_with_pytorch(kernels):
    """Llama 4's rotary embedding is complex. Tracing the region again gives its attention other strides."""
    from support import imported, models

    model = models.built("Llama4")
    given = models.MODELS["Llama4"].inputs(2, 9, model.dtype)
    with pytest.warns(tirx_cuda.FallbackWarning, match="complex"):
        actual = compiled(model, dynamic=True)(**given)[0]
    imported.assert_near(actual.double().numpy(), model.float()(**given)[0])
    assert sum(name.startswith("attention") for name in kernels) == 2


@slow
def test_a_bad_index_is_reported_and_the_function_still_works(kernels):
    candidate, table = compiled(lambda table, rows: table[rows]), integers(6, 8)
    with pytest.raises(tirx_cuda.sim.SimulationError, match="out of range"):
        candidate(table, torch.tensor([3, 6]))
    assert torch.equal(candidate(table, rows()), table[rows()])


@slow
def test_each_call_takes_the_target_of_its_block(kernels, monkeypatch):
    sources, build = [], machines.artifact.build
    monkeypatch.setattr(machines.artifact, "build", lambda *given: sources.append(build(*given)) or sources[-1])
    candidate = compiled(functional.linear)
    for chip in ("h100", "b200"):
        with ours.simulate(f"tirx_cuda/{chip}"):
            assert_as_eager(functional.linear, candidate, lambda: [integers(130, 64), integers(64, 64)])
    assert ["tcgen05" in source.code.binary.ptx for source in sources] == [False, True]


@slow
def test_results_own_the_memory_that_was_allocated_for_them_and_the_rest_is_freed(kernels, monkeypatch):
    blocks, allocate = [], memory.Allocator.allocate

    def recording(self, size):
        blocks.append(weakref.ref((block := allocate(self, size)).untyped_storage()))
        return block

    monkeypatch.setattr(memory.Allocator, "allocate", recording)
    out = compiled(lambda x, w: functional.linear(x.cumsum(0), w))(integers(8, 64), integers(32, 64))
    gc.collect()  # the simulator's state has cycles
    assert len(blocks) > 1
    assert [block().data_ptr() for block in blocks if block() is not None] == [out.data_ptr()]
    assert out.resize_(1000).numel() == 1000


@slow
@pytest.mark.parametrize("name", ["Llama", "Mixtral", "Bert", "ViT"])
def test_model_with_dynamic_shapes(kernels, name):
    from support import imported, models

    model = models.built(name)
    candidate, reference = compiled(model, dynamic=True), copy.deepcopy(model).float()
    for size, stance in (((2, 9), "default"), ((3, 11), "fail_on_recompile")):
        given = models.MODELS[name].inputs(*size, model.dtype)
        with torch.compiler.set_stance(stance):
            actual = candidate(**given)[0]
        wide = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in given.items()}
        imported.assert_near(actual.double().numpy(), reference(**wide)[0])
    assert sum(name.startswith("attention") for name in kernels) == 2


@slow
@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize("attention", ["sdpa", "tirx_cuda"])
def test_generate_with_padding(kernels, attention, cache):
    import transformers
    from support import imported, models

    sizes = {"use_cache": True, "eos_token_id": None, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**models.DECODER | sizes | {"head_dim": 32})
    model = transformers.LlamaForCausalLM(config).eval().half()
    tokens, mask = torch.randint(3, 96, (2, 5)), (torch.arange(5) >= torch.tensor([[2], [0]])).long()
    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(tokens, attention_mask=mask, **options).logits
    model.set_attn_implementation(attention)
    model.forward = compiled(model.forward)
    actual = model.generate(tokens, attention_mask=mask, cache_implementation=cache, **options).logits
    imported.assert_near(torch.stack(actual).double().numpy(), torch.stack(expected), share=0.005)
    assert sum(name.startswith("attention") for name in kernels) == 4


ON_THE_SIMULATED_GPU = """
import numpy as np, tvm
from support import virtual_machine
from support.simulated_gpu import Recorder
from tirx_cuda.backend import targets
from tirx_cuda.torch.compiler.machines import Machine

driver, blocks = Recorder(), []
body = lambda builder, a, b: (tvm.relax.op.max(tvm.relax.op.matmul(a, b), axis=1),)
mod = virtual_machine.module(main=(body, (("rows", 64), "float16"), ((64, 32), "float16")))
machine = Machine(mod, targets.resolve(None), 0, tf32=False)
a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype("float16") for shape in ((40, 64), (64, 32)))
tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in (a, b)]
driver.calls.clear()
allocate = lambda size: blocks.append(tvm.runtime.empty([size], "uint8", tvm.cuda())) or blocks[-1]
(out,) = machine.run(tensors, allocate, stream=80)
assert driver.calls.count("allocate") == len(blocks) and "wait" not in driver.calls
assert out.data_ptr() in [block.data_ptr() for block in blocks]
assert [launch.stream for launch in driver.launches] == [80, 80]
print((out.numpy() == (a.astype(np.float64) @ b).max(1)).all())
driver.close()
"""


@slow
def test_a_gpu_gets_the_callers_stream_and_memory():
    """PyTorch cannot see the simulated GPU, so this stands in for it."""
    code = f"del sys.modules['torch']{ON_THE_SIMULATED_GPU}"
    assert simulated_gpu.run_python(code, env=simulated_gpu.environment()) == "True\n"
