"""A program that runs a small model through `from_torch` on the simulated GPU."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
import tvm
from support import models

import tirx_cuda.relax
from tirx_cuda.backend import targets
from tirx_cuda.backend.launching import as_array

ROOT = Path(__file__).parents[2]
SHARES = {"Qwen3.5": 0.6}  # its linear attention multiplies in float32, which is left to TVM


class Positional(torch.nn.Module):
    """The ONNX exporter would pass every default of `forward` too."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, pixel_values):
        return self.model(pixel_values).to_tuple()


def imported(name, shapes="symbolic"):
    """The model and its module. With "ONNX", that is ViT in float16, through TVM's own importer."""
    if name != "ONNX":
        model = models.built(name)
        return model, tirx_cuda.relax.from_torch(models.exported(name, model, shapes))
    import onnx
    from tvm.relax.frontend.onnx import from_onnx

    model, file = models.built("ViT", torch.float16), io.BytesIO()
    example, axes = models.MODELS["ViT"].inputs(2, 9, model.dtype), {0: "batch"} if shapes == "symbolic" else {}
    options = {"input_names": ["pixel_values"], "dynamic_axes": {"pixel_values": axes}}
    torch.onnx.export(Positional(model), tuple(example.values()), file, dynamo=False, **options)
    return model, from_onnx(onnx.load_from_string(file.getvalue()))


def run(mod, *calls):
    """The outputs of each call."""
    executable = tvm.compile(mod, targets.resolve(None), relax_pipeline="tirx_cuda")
    function = tvm.relax.VirtualMachine(executable, tvm.cuda())["main"]
    for tensors in calls:
        results = function(*(tvm.runtime.tensor(as_array(tensor.contiguous()), tvm.cuda()) for tensor in tensors))
        yield [tensor.numpy().astype(float) for tensor in ([results] if hasattr(results, "numpy") else results)]


def simulate(script, *arguments, chip="h100"):
    """What a script prints on the simulated GPU."""
    command = [Path(sys.executable).with_name("tirx-cuda"), "simulate", "--target", f"tirx_cuda/{chip}", script]
    folders = [str(ROOT / folder) for folder in ("tests", "examples")]
    paths = os.pathsep.join([*folders, os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [*command, *arguments], env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_near(actual, expected, share=0.02):
    expected = expected.detach().double().numpy()
    assert actual.shape == expected.shape
    assert (error := np.linalg.norm(actual - expected) / np.linalg.norm(expected)) <= share, error


def check_model(name, shapes):
    model, mod = imported(name, shapes)
    found = tirx_cuda.relax.report(mod, targets.resolve(None))
    assert found.share > SHARES.get(name, 0.99), found
    sizes = ((3, 11), (1, 2)) if shapes == "symbolic" else ((2, 9),)
    calls = [models.MODELS["ViT" if name == "ONNX" else name].inputs(*size, model.dtype) for size in sizes]
    for given, (actual, *_) in zip(calls, run(mod, *(given.values() for given in calls)), strict=True):
        wide = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in given.items()}
        assert_near(actual, model.float()(**wide)[0])


def check_left_padding():
    """Where attention has no template, the padding's queries see no key, and the next layer reads their results."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**models.DECODER | {"num_hidden_layers": 2})).eval()
    tokens, mask = torch.randint(models.VOCABULARY, (2, 8)), (torch.arange(8) >= torch.tensor([[3], [0]])).long()
    ((logits, *_),) = run(
        tirx_cuda.relax.from_torch(torch.export.export(model.bfloat16(), (tokens, mask))), [tokens, mask]
    )
    assert_near(logits, model.float()(tokens, mask).logits, share=0.03)


class Operators(torch.nn.Module):
    """Ours, and those of PyTorch whose types TVM's importer gets wrong."""

    def __init__(self):
        from support import checkpoints

        import tirx_cuda.torch as ours

        super().__init__()
        tensors = {name: torch.from_numpy(tensor) for name, tensor in checkpoints.layer("gptq4_act_order").items()}
        self.ours, self.quantized = ours, ours.QuantizedLinear(tirx_cuda.repack(tensors, "gptq"))
        self.first = torch.nn.Linear(32, self.quantized.in_features).half()
        self.register_buffer("matrices", torch.randn(3, 2, 32, 32).half() / 6)
        self.register_buffer("bytes", torch.randint(-9, 9, (16, 32)).to(torch.int8))
        blocks, scales = torch.randint(256, (3, 2, 32, 1, 16)).byte(), torch.randint(121, 125, (3, 2, 32, 1)).byte()
        self.packed = [tirx_cuda.repack({"blocks": own, "scales": scales[0]}, "mxfp4") for own in blocks]
        self.grouped = ours.quantized.GroupedQuantizedLinear(self.packed[0], None)
        ours.swap_linear(self)

    def forward(self, x):
        weights, choices = x[:, :2].float().softmax(-1).topk(1)
        scaled = self.ours.scaled_matmul((x * 8).to(torch.int8), self.bytes.t(), x[:, 0].float(), activation="relu")
        counted = torch.add(choices * 0.5, x[:, -1:], alpha=2) + (choices > 0.5) + x.shape[0]
        heads, is_near = x.view(1, -1, 2, 16), x[:, :1] < x[:, 0] + 1
        attended = self.ours.attention(heads, heads, heads, causal=True, mask=is_near)
        capped = self.ours.attention(heads, heads, heads, soft_cap=2.0, sinks=x[0, :2].float(), return_lse=True)
        mixed = self.ours.experts(x, choices, weights, *self.matrices)
        packed = self.ours.experts(x, choices, weights, *self.packed, swiglu_limit=0.5, shared_experts=1)
        grouped = self.grouped(x, torch.tensor([2, 1 << 20], dtype=torch.int32))
        return self.quantized(self.first(x)), mixed, packed, grouped, scaled, counted, attended, *capped


def check_operators():
    torch.manual_seed(0)
    model, x = Operators().requires_grad_(False), torch.randn(7, 32).half()
    program = torch.export.export(model, (x[:4],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    with model.ours.simulate(targets.resolve(None)):
        expected = model(x)
    for pair in zip(next(run(tirx_cuda.relax.from_torch(program), [x])), expected, strict=True):
        assert_near(*pair, share=0.002)


if __name__ == "__main__":
    case, *options = sys.argv[1].split("-")
    check_model(case, *options) if case[0].isupper() else globals()[f"check_{case}"]()
