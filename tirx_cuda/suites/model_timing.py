"""Times a model of `transformers` through `from_torch` and our pipeline, beside `torch.compile` with CUDA graphs."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
import tvm
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from ..backend import driver, targets
from ..relax import from_torch
from ..tuning import timing
from ..tuning.worker import Failure
from .decoders import CACHE_LENGTH, CACHED_TOKENS

_TURNS, _CALLS = 9, 10
_TOLERANCE = 0.1  # of the error's norm, after dozens of layers in 16 bits


def with_static_cache(model: Any, batch: int, length: int) -> Any:
    model.generation_config.cache_implementation = "static"
    return TorchExportableModuleWithStaticCache(model, batch, length)


def compiled(program: Any, inputs: Mapping[str, Any], target: Any, pipeline: str = "tirx_cuda") -> Callable[[], Any]:
    """A call of the program that reads PyTorch's weights in place, and returns its first output."""
    mod = tvm.relax.frontend.detach_params(from_torch(program, keep_params_as_input=True))[0]
    main = tvm.relax.VirtualMachine(tvm.compile(mod, target, relax_pipeline=pipeline), tvm.cuda())["main"]
    tensors = [*inputs.values(), *(program.state_dict[name] for name in program.graph_signature.parameters)]
    arguments = [tvm.runtime.from_dlpack(tensor.detach()) for tensor in tensors]
    if driver.is_simulated():  # PyTorch cannot see that GPU
        arguments = [argument.copyto(tvm.cuda()) for argument in arguments]
    return lambda: main(*arguments)[0]


def relative_error(ours: Any, theirs: Any) -> float:
    """Raises `Failure` unless our tensor, which is TVM's or PyTorch's, agrees with PyTorch's own result."""
    on_host = ours.cpu() if torch.is_tensor(ours) else torch.from_dlpack(ours.copyto(tvm.cpu()))
    actual, expected = on_host.float(), theirs.float().cpu()
    if not (error := float((actual - expected).norm() / expected.norm())) <= _TOLERANCE:
        raise Failure(f"wrong result: its relative error is {error:.3g}")
    return error


def compare(ours: Callable[[], Any], theirs: Callable[[], Any]) -> dict[str, float]:
    """A sample is the wall time of a few calls, so it includes the host's work where the GPU has to wait for that."""

    def seconds(call: Callable[[], Any]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / _CALLS

    samples = timing.compare({"ours": lambda: seconds(ours), "peer": lambda: seconds(theirs)}, _TURNS)
    ratio, spread = timing.speedup(samples["ours"], samples["peer"])
    times = {f"{name}_milliseconds": statistics.median(values) * 1e3 for name, values in samples.items()}
    return times | {"ratio": ratio, "spread": spread}


def decode_step(config: Mapping[str, Any], batch: int = 1) -> dict[str, float]:
    """Check and time one token after the cached ones. On the simulated GPU it is only checked."""
    torch.manual_seed(0)
    with torch.device("cpu" if driver.is_simulated() else "cuda"):
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
        step = with_static_cache(model.eval().requires_grad_(False), batch, CACHE_LENGTH)
        inputs = {"input_ids": torch.arange(batch)[:, None] + 1, "cache_position": torch.tensor([CACHED_TOKENS])}
    for layer in step.static_cache.layers:
        layer.keys.normal_()
        layer.values.normal_()
    ours = compiled(torch.export.export(step, (), inputs), inputs, targets.resolve(None))
    ours()  # the second call replays the graph
    result = {"relative_error": relative_error(ours(), step(**inputs))}
    if driver.is_simulated():
        return result
    peer = torch.compile(step, mode="reduce-overhead", dynamic=False)
    return result | compare(ours, lambda: peer(**inputs))
