"""Models of `transformers` under `torch.compile`: our backend beside eager mode and Inductor.

    python benchmarks/compiled_models.py [--dynamic] [MODEL ...]

It needs a GPU, but no network. The weights are random, in bfloat16. The two backends are timed as they are called, and
again as replays of CUDA graphs, which leaves out the host's time.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
import transformers
import typer

from tirx_cuda.backend import driver
from tirx_cuda.suites import model_timing
from tirx_cuda.suites.decoders import DECODERS


class Model(NamedTuple):
    config: dict[str, Any]
    input_shape: tuple[int, ...]  # of the tokens, or of the images


MODELS = {
    "BERT-base": Model({"model_type": "bert"}, (16, 512)),
    "GPT-2": Model({"model_type": "gpt2", "use_cache": False}, (1, 256)),
    "Llama-3.2-1B": Model(DECODERS["Llama-3.2-1B"] | {"use_cache": False}, (1, 2048)),
    "ViT-base": Model({"model_type": "vit"}, (32, 3, 224, 224)),
    "ResNet-50": Model({"model_type": "resnet"}, (32, 3, 224, 224)),
    "ConvNeXt-T": Model({"model_type": "convnext"}, (32, 3, 224, 224)),
}


def model_and_input(name: str) -> tuple[Any, Any]:
    torch.manual_seed(0)
    config, shape = transformers.AutoConfig.for_model(**MODELS[name].config), MODELS[name].input_shape
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
        if model.main_input_name == "input_ids":
            return model, torch.randint(config.vocab_size, shape)
        images = torch.randn(shape, dtype=torch.bfloat16)
    return model.to(memory_format=torch.channels_last), images.to(memory_format=torch.channels_last)


def compiled(model: Any, x: Any, backend: str, *, dynamic: bool) -> tuple[Callable[[], Any], float]:
    """Return a checked call, and the seconds of the first one. With `dynamic`, the length or batch is symbolic."""
    function, x = torch.compile(model, backend=backend), x.clone()
    if dynamic:
        torch._dynamo.mark_dynamic(x, 1 if x.ndim == 2 else 0)
    start = time.perf_counter()
    result = function(x)[0]
    seconds = time.perf_counter() - start
    model_timing.relative_error(result, model(x)[0])
    return lambda: function(x), seconds


def captured(call: Callable[[], Any]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def cell(result: dict[str, float]) -> str:
    return f"{result['ratio']:.2f} ({result['ours_milliseconds']:.2f} ms against {result['peer_milliseconds']:.2f})"


@torch.no_grad()
def main(names: Annotated[list[str] | None, typer.Argument()] = None, dynamic: bool = False) -> None:
    if reason := driver.why_no_timing():
        sys.exit(f"Nothing was measured: {reason}.")
    print("| Model | Over eager mode | Over Inductor | With CUDA graphs | First call, s | Inductor's |")
    for name in names or MODELS:
        model, x = model_and_input(name)
        (ours, our_seconds), (peer, peer_seconds) = (
            compiled(model, x, backend, dynamic=dynamic) for backend in ("tirx_cuda", "inductor")
        )
        pairs = (ours, functools.partial(model, x)), (ours, peer), (captured(ours), captured(peer))
        cells = (cell(model_timing.compare(*pair)) for pair in pairs)
        print(f"| {name} | {' | '.join(cells)} | {our_seconds:.0f} | {peer_seconds:.0f} |", flush=True)
        torch.compiler.reset()


if __name__ == "__main__":
    typer.run(main)
