"""A pretrained Llama model in Relax, built with one line changed.

    pip install huggingface-hub safetensors
    python examples/relax_llama.py [MODEL, on Hugging Face or in a folder]

It prints what became of each matmul, and compiles the model. On a GPU it also runs a prompt of random tokens.
"""

import json
import sys
from pathlib import Path

import numpy as np
import tvm
from tvm import relax, te
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op

import tirx_cuda.relax

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rotate(x, theta):
    """Rotary embedding of [tokens, heads, width]."""

    def compute(x):
        half = x.shape[2] // 2

        def element(token, head, at):
            angle = token.astype("float32") / te.power(float(theta), (at % half).astype("float32") / int(half))
            other = x[token, head, (at + half) % x.shape[2]].astype("float32") * te.if_then_else(at < half, -1.0, 1.0)
            return (x[token, head, at].astype("float32") * te.cos(angle) + other * te.sin(angle)).astype(x.dtype)

        return te.compute(x.shape, element)

    return op.tensor_expr_op(compute, "rotate", [x])


def causal(scores):
    def compute(scores):
        hidden = tvm.tirx.min_value(scores.dtype)
        return te.compute(scores.shape, lambda head, i, j: te.if_then_else(j <= i, scores[head, i, j], hidden))

    return op.tensor_expr_op(compute, "causal", [scores])


class Attention(nn.Module):
    def __init__(self, config):
        size, self.heads = config["hidden_size"], config["num_attention_heads"]
        self.width, self.shared = size // self.heads, config["num_key_value_heads"]
        self.theta = config["rope_theta"]
        self.q_proj = nn.Linear(size, size, bias=False)
        self.k_proj = nn.Linear(size, self.shared * self.width, bias=False)
        self.v_proj = nn.Linear(size, self.shared * self.width, bias=False)
        self.o_proj = nn.Linear(size, size, bias=False)

    def forward(self, x):
        tokens, repeats = x.shape[0], self.heads // self.shared
        q = rotate(op.reshape(self.q_proj(x), (tokens, self.heads, self.width)), self.theta)
        k = rotate(op.reshape(self.k_proj(x), (tokens, self.shared, self.width)), self.theta)
        v = op.reshape(self.v_proj(x), (tokens, self.shared, self.width))
        k, v = op.repeat(k, repeats, axis=1), op.repeat(v, repeats, axis=1)
        scores = op.matmul(op.permute_dims(q, [1, 0, 2]), op.permute_dims(k, [1, 2, 0]), out_dtype="float32")
        weights = op.softmax(causal(scores * self.width**-0.5)).astype(x.dtype)
        mixed = op.matmul(weights, op.permute_dims(v, [1, 0, 2]))
        return self.o_proj(op.reshape(op.permute_dims(mixed, [1, 0, 2]), x.shape))


class FeedForward(nn.Module):
    def __init__(self, config):
        size, inner = config["hidden_size"], config["intermediate_size"]
        self.gate_proj = nn.Linear(size, inner, bias=False)
        self.up_proj = nn.Linear(size, inner, bias=False)
        self.down_proj = nn.Linear(inner, size, bias=False)

    def forward(self, x):
        return self.down_proj(op.silu(self.gate_proj(x)) * self.up_proj(x))


def norm(config):
    return nn.RMSNorm(config["hidden_size"], -1, config["rms_norm_eps"], bias=False)


class Layer(nn.Module):
    def __init__(self, config):
        self.input_layernorm, self.self_attn = norm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = norm(config), FeedForward(config)

    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """From the tokens of a prompt to the logits after each."""

    def __init__(self, config):
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.ModuleList([Layer(config) for _ in range(config["num_hidden_layers"])])
        self.norm = norm(config)
        if not config["tie_word_embeddings"]:
            self.lm_head = nn.Linear(config["hidden_size"], config["vocab_size"], bias=False)

    def forward(self, x):
        x = self.embed_tokens(x)
        for layer in self.layers:
            x = layer(x)
        return op.matmul(self.norm(x), op.permute_dims(getattr(self, "lm_head", self.embed_tokens).weight))


def export(model, shape, input_dtype, dtype):
    """The module, whose `forward` takes the input and then the weights, and the names of those."""
    model.to(dtype)
    mod, parameters = model.export_tvm({"forward": {"x": nn.spec.Tensor(shape, input_dtype)}})
    return mod, [name for name, _ in parameters]


def load(model=MODEL):
    """The configuration, and the weights as NumPy arrays by name."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file

    is_local = Path(model).is_dir()
    folder = Path(model if is_local else snapshot_download(model, allow_patterns=["config.json", "*.safetensors"]))
    weights = {name: array for file in folder.glob("*.safetensors") for name, array in load_file(file).items()}
    return json.loads((folder / "config.json").read_text()), {
        name.removeprefix("model."): array for name, array in weights.items()
    }


def main(model=MODEL):
    config, weights = load(model)
    mod, names = export(Llama(config), ["tokens"], "int32", "bfloat16")
    gpu = tvm.cuda()
    target = tvm.target.Target.from_device(gpu) if gpu.exist else "tirx_cuda/h100"
    print(tirx_cuda.relax.report(mod, target))
    executable = tvm.compile(mod, target=target, relax_pipeline="tirx_cuda")
    if not gpu.exist:
        print("Compiled for an H100. There is no GPU here to run it on.")
        return
    tokens = np.random.default_rng(0).integers(0, config["vocab_size"], 64, np.int32)
    arguments = [tokens, *(weights[name].astype("bfloat16") for name in names)]
    logits = relax.VirtualMachine(executable, gpu)["forward"](*(tvm.runtime.tensor(each, gpu) for each in arguments))
    print("The next token is", logits.numpy()[-1].argmax())


if __name__ == "__main__":
    main(*sys.argv[1:])
