"""Programs that run models with state on the simulated GPU. The arguments name the checks."""

import copy
import sys
import warnings

import generate
import numpy as np
import torch
import transformers
import tvm
from support import checkpoints, decoders, simulated_gpu
from support.imported import assert_near

import tirx_cuda.relax
import tirx_cuda.torch
from tirx_cuda.backend import targets
from tirx_cuda.backend.launching import as_array

PAGE = 16


def on_gpu(tensor):
    return tvm.runtime.tensor(as_array(tensor.contiguous()), tvm.cuda())


def built(program, **options):
    """The executable, and the weights that it takes."""
    mod, weights = tvm.relax.frontend.detach_params(tirx_cuda.relax.from_torch(program, **options))
    executable = tvm.compile(mod, targets.resolve(None), relax_pipeline="tirx_cuda")
    return executable, [weight.copyto(tvm.cuda()) for weight in weights.get("main", ())]


def main_of(executable):
    return tvm.relax.VirtualMachine(executable, tvm.cuda())["main"]


def run_steps(main, tokens, counts, expected, weights=(), share=0.02):
    start = 0
    for end in np.cumsum(counts):
        (logits,) = main(on_gpu(tokens[:, start:end]), on_gpu(torch.arange(start, end)), *weights)
        assert_near(logits.numpy().astype(float), expected[:, start:end], share)
        start = end


def check_model(name, batch="1"):
    """A prefill that passes the sliding windows, steps, a second prefill, and a step after that.

    With other seeds, a router's logits may tie within bfloat16's rounding, and a token then gets another expert.
    """
    model, counts = decoders.built(name), [10, 1, 1, 2, 1]
    tokens = torch.randint(decoders.VOCABULARY, (int(batch), sum(counts)))
    expected = copy.deepcopy(model).float()(tokens, use_cache=False).logits
    run_steps(main_of(built(decoders.exported(model, int(batch)))[0]), tokens, counts, expected, share=0.03)


def check_graph():
    """One graph serves every position, and other weights get a graph of their own."""
    model = decoders.built("Qwen3", num_hidden_layers=1)
    tokens, layers = torch.randint(decoders.VOCABULARY, (1, 3)), model.config.num_hidden_layers
    executable, weights = built(decoders.exported(model, tokens=1), keep_params_as_input=True)
    main, driver = main_of(executable), simulated_gpu.Recorder()
    run_steps(main, tokens, [1, 1, 1], expected := model.float()(tokens, use_cache=False).logits, weights)
    assert (driver.calls.count("instantiate"), driver.calls.count("replay")) == (1, 2)
    assert all(launch.dependent for launch in driver.launches)
    products = [launch for launch in driver.launches if launch.name.startswith(("chain", "gemm", "attention"))]
    assert len(products) == 2 * (5 * layers + 1)  # they run once, and are then captured
    doubled = tvm.runtime.tensor(2 * weights[-1].numpy(), tvm.cuda())
    run_steps(main, tokens, [1], 2 * expected, [*weights[:-1], doubled])
    driver.close()


def check_generation():
    model = decoders.built("Llama", num_hidden_layers=1, initializer_range=0.1).half()
    theirs = model.generate(torch.tensor([[5, 9, 70]]), max_new_tokens=4, do_sample=False)[0, 3:].tolist()
    assert list(generate.generate(model, [5, 9, 70], 4)) == theirs and len(set(theirs)) > 1


class Growing(torch.nn.Module):
    """It takes each layer's KV cache, and returns the extended one."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, keys, values):
        torch._check(keys.shape[2] == values.shape[2])
        cache = transformers.DynamicCache([(keys, values)])
        return self.model(tokens, past_key_values=cache).logits, cache.layers[0].keys, cache.layers[0].values


def check_growing_cache():
    model, tokens = decoders.built("Llama", num_hidden_layers=1), torch.tensor([[5, 9, 70, 3]])
    example = tokens, *(torch.zeros(1, 2, 3, 64).bfloat16() for _ in range(2))
    sizes = {1: torch.export.Dim.DYNAMIC}, *[{2: torch.export.Dim("past")}] * 2
    main = main_of(built(torch.export.export(Growing(model), example, dynamic_shapes=sizes))[0])
    past, expected = [tvm.runtime.empty((1, 2, 0, 64), "bfloat16", tvm.cuda())] * 2, model.float()(tokens).logits
    for part in (slice(0, 3), slice(3, 4)):
        logits, *past = main(on_gpu(tokens[:, part]), *past)
        assert_near(logits.numpy().astype(float), expected[:, part])


def check_sampling(top_k, top_p):
    """Each token is the one that inverts the distribution of `transformers`' own warpers, at the same draw."""
    model, tokens, options = decoders.built("Llama", num_hidden_layers=1).half(), [5, 9, 70], {"temperature": 0.1}
    warpers = [transformers.TemperatureLogitsWarper(0.1), transformers.TopKLogitsWarper(int(top_k) or 1 << 20)]
    warpers = transformers.LogitsProcessorList([*warpers, transformers.TopPLogitsWarper(float(top_p))])
    random, reference, driver = np.random.default_rng(0), copy.deepcopy(model).float(), simulated_gpu.Recorder()
    ranks = []
    for token in generate.generate(model, list(tokens), 6, top_k=int(top_k), top_p=float(top_p), **options):
        probabilities = warpers(None, reference(torch.tensor([tokens])).logits[:, -1]).softmax(-1)[0]
        before, draw = probabilities[probabilities > probabilities[token]].sum(), random.random((1, 1), np.float32)
        assert probabilities[token] and before - 0.02 <= draw.item() <= before + probabilities[token] + 0.02
        ranks.append(int((probabilities > probabilities[token]).sum()))
        tokens.append(token)
    driver.close()
    assert max(ranks) and driver.calls.count("instantiate") == 1


def check_quantized(name):
    """The expected logits are those of the library that made the checkpoint."""
    folder, tokens = checkpoints.DATA / "folders" / name, torch.tensor([[3, 14, 15, 9, 26, 5, 31, 8]])
    expected, model = torch.from_numpy(np.load(folder / "logits.npy"))[None], generate.load(folder)
    run_steps(main_of(built(decoders.exported(model))[0]), tokens, [5, 1, 1, 1], expected, share=0.04)


class Paged(torch.nn.Module):
    """A paged cache in plain PyTorch, which the caller owns. Each sequence appends one token."""

    def __init__(self, is_head_major=False):
        super().__init__()
        self.is_head_major = is_head_major

    def forward(self, q, k, v, keys, values, table, lengths):
        pages = table.gather(1, lengths[:, None] // PAGE)[:, 0]
        place = (pages, slice(None), lengths % PAGE) if self.is_head_major else (pages, lengths % PAGE)
        keys[place], values[place] = k, v
        gathered = (cache[table].transpose(2, 3) if self.is_head_major else cache[table] for cache in (keys, values))
        own_keys, own_values = (tensor.flatten(1, 2).transpose(1, 2) for tensor in gathered)
        is_seen = torch.arange(own_keys.shape[2]) <= lengths[:, None, None, None]
        return torch.nn.functional.scaled_dot_product_attention(q, own_keys, own_values, is_seen, enable_gqa=True)


class PagedByOperator(Paged):
    def forward(self, q, k, v, keys, values, table, lengths):
        pages = table.gather(1, lengths[:, None] // PAGE)[:, 0]
        keys[pages, lengths % PAGE], values[pages, lengths % PAGE] = k, v
        options = {"page_table": table.int(), "key_lengths": lengths.int() + 1}
        return tirx_cuda.torch.attention(q.transpose(1, 2), keys, values, **options).transpose(1, 2)


def paged_inputs(module):
    torch.manual_seed(0)
    cache = (7, 2, PAGE, 64) if module.is_head_major else (7, PAGE, 2, 64)
    floats = [torch.randn(shape).half() for shape in ((2, 4, 1, 64), *[(2, 2, 64)] * 2, cache, cache)]
    return [*floats, torch.tensor([[4, 0, 6], [2, 5, -1]]), torch.tensor([37, 15])]


def check_paged():
    for module in (Paged(), Paged(is_head_major=True), PagedByOperator()):
        inputs = paged_inputs(module)
        program = torch.export.export(module, tuple(paged_inputs(module)))
        (found,) = tirx_cuda.relax.report(tirx_cuda.relax.from_torch(program), targets.resolve(None))
        assert found.problem.key_layout == "paged" and not found.copies
        main, given = main_of(built(program)[0]), [*map(on_gpu, inputs)]
        wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
        for _ in range(2):
            assert_near(main(*given)[0].numpy().astype(float), Paged(module.is_head_major)(*wide), 0.002)
            assert all((given[at].numpy() == wide[at].numpy()).all() for at in (3, 4))
            wide[-1] += 1
            given[-1] = on_gpu(wide[-1])


class Projections(torch.nn.Module):
    """A drawn program for a chain: a row kernel, projections of its result, and a row kernel after each."""

    BEFORE = ("none", "rms_norm", "layer_norm", "softmax", "gated")
    AFTER = ("none", "head_norm", "rotation", "append", "gelu", "top_k", "reversal")

    def __init__(self, random):
        super().__init__()
        self.rows, self.k = int(random.choice([1, 1, 2, 3, 5, 8, 17, 64])), int(random.choice([64, 136, 256, 1000]))
        self.before, self.head = random.choice(self.BEFORE), int(random.choice([16, 32, 64, 128]))
        self.after, self.returns_input = (
            random.choice(self.AFTER, random.integers(1, 4)).tolist(),
            random.random() < 0.4,
        )
        widths, has_bias = [self.head * int(random.integers(1, 5)) for _ in self.after], random.random() < 0.5
        self.layers = torch.nn.ModuleList(torch.nn.Linear(self.k, width, has_bias) for width in widths)
        self.gain = torch.nn.Parameter(torch.randn(self.k))
        for index, width in enumerate(widths):
            self.register_buffer(f"cache{index}", torch.zeros(width // self.head, 80, self.head))

    def extra_repr(self):
        return f"{self.rows} rows, {self.before}, {self.after}, heads of {self.head}"

    def forward(self, x, residual, positions):
        functional, total = torch.nn.functional, x + residual
        x = {
            "none": lambda: x,
            "rms_norm": lambda: functional.rms_norm(total, [self.k], self.gain, 1e-5),
            "layer_norm": lambda: functional.layer_norm(total, [self.k], self.gain),
            "softmax": lambda: total.softmax(-1) * self.k,
            "gated": lambda: functional.silu(x) * residual,
        }[self.before]()
        outputs = [self.finish(index, layer(x), positions) for index, layer in enumerate(self.layers)]
        return *outputs, *[total, 2 * x] * self.returns_input

    def finish(self, index, y, positions):
        heads, cache = y.view(self.rows, -1, self.head), getattr(self, f"cache{index}")
        first, second = heads.chunk(2, -1)
        return {
            "none": lambda: y,
            "head_norm": lambda: torch.nn.functional.rms_norm(heads, [self.head], eps=1e-5),
            "rotation": lambda: heads + torch.cat([-second, first], -1) * positions[:, None, None].to(y.dtype),
            "append": lambda: cache.index_copy_(1, positions, heads.transpose(0, 1)) + 1,
            "gelu": lambda: torch.nn.functional.gelu(y),
            "top_k": lambda: y.softmax(-1).topk(3).values,
            "reversal": lambda: y.flip(-1).flip(0),
        }[self.after[index]]()


def check_chains(first, count):
    chained = 0
    for seed in range(int(first), int(first) + int(count)):
        torch.manual_seed(seed)
        model = Projections(np.random.default_rng(seed)).half()
        inputs = *(torch.randn(model.rows, model.k).half() for _ in range(2)), torch.randperm(80)[: model.rows]
        print(seed, model.extra_repr(), flush=True)
        executable = built(torch.export.export(model, inputs))[0]
        actual = main_of(executable)(*map(on_gpu, inputs))
        chained += "chain_" in executable.mod["as_text"]()
        for ours, theirs in zip(actual, model.double()(*(x.double() for x in inputs[:2]), inputs[2]), strict=True):
            assert_near(ours.numpy().astype(float), theirs, 0.005)
    assert chained >= int(count) // 3


class Flattening(torch.nn.Linear):
    """A projection whose result is read as one vector, so a step's wide loads may cross its rows."""

    def forward(self, x, is_whole):
        y = super().forward(x)
        return (y.flatten().softmax(0),) if is_whole else (y, y.flatten().sin())


def check_chains_of_odd_widths():
    for rows, width, is_whole in ((8, 7, False), (4, 134, False), (2, 12, True), (8, 7, True)):
        torch.manual_seed(width)
        model, x = Flattening(64, width).half(), torch.randn(rows, 64).half()
        executable = built(torch.export.export(model, (x, is_whole)))[0]
        assert "chain_" in executable.mod["as_text"]()
        for ours, theirs in zip(main_of(executable)(on_gpu(x)), model.double()(x.double(), is_whole), strict=True):
            assert_near(ours.numpy().astype(float), theirs, 0.005)


class Counting(torch.nn.Module):
    """It returns its states before and after their updates, and swaps two of them."""

    def __init__(self):
        super().__init__()
        for name in ("first", "second", "rows"):
            self.register_buffer(name, torch.zeros(4, 8))

    def forward(self, x, total, at):
        before, first = self.rows.clone(), self.first.clone()
        self.rows[at] = x[:1]
        self.first.copy_(self.second + x)
        self.second.copy_(first)
        total[1:3] += x[:2]
        x.mul_(2)
        return before, self.rows, self.first.view(-1), total.sum(0)


def check_states():
    """Outputs never share a state's memory, and each virtual machine has states of its own."""
    example = torch.zeros(4, 8), torch.zeros(4, 8), torch.tensor([0])
    executable = built(torch.export.export(Counting(), example))[0]
    for _ in range(2):
        model, main, total, pairs = Counting(), main_of(executable), torch.ones(4, 8), []
        own_total = on_gpu(total)
        for at in (2, -1, 2):
            x, position = torch.randint(9, (4, 8)).float(), torch.tensor([at])
            ours = main(own_x := on_gpu(x), own_total, on_gpu(position))
            pairs += zip([*ours, own_x], [*map(torch.clone, model(x, total, position)), x], strict=True)
        for actual, expected in (*pairs, (own_total, total)):
            np.testing.assert_array_equal(actual.numpy(), expected)


class Appending(torch.nn.Module):
    def forward(self, first, second, x, positions):
        first.index_copy_(0, positions, x)
        second.index_copy_(0, positions, 2 * x)
        return first.sum() + second.sum()


def check_write_past_the_end():
    """The simulated GPU's memory can still be read after the assertion, as a real one's cannot."""
    inputs = torch.ones(4, 8), torch.ones(4, 8), torch.zeros(2, 8), torch.tensor([3, 4])
    main, given = main_of(built(torch.export.export(Appending(), inputs))[0]), [*map(on_gpu, inputs)]
    try:
        main(*given)[0].numpy()
    except Exception as error:
        print(error)
    else:
        raise AssertionError("Nothing was raised.")
    for tensor in given[:2]:
        assert (np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * 32).from_address(tensor.data_ptr())) == 1).all()


if __name__ == "__main__":
    warnings.simplefilter("error", tirx_cuda.FallbackWarning)
    warnings.simplefilter("error", tirx_cuda.SlowCodeWarning)
    for case in sys.argv[1:]:
        check, *options = case.split("-")
        torch.no_grad()(globals()[f"check_{check}"])(*options)
