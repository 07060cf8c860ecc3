"""SmolLM2-135M, with its real weights. The references are those of Hugging Face's model in PyTorch."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import tvm
from support import virtual_machine

import tirx_cuda.relax
from tirx_cuda.backend import targets

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::tirx_cuda.FallbackWarning")

llama = runpy.run_path(Path(__file__).parents[2] / "examples" / "relax_llama.py")
TOKENS = np.array([504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 3575, 282, 7158, 314, 7268, 30, 378], np.int32)


@pytest.fixture(scope="module")
def pretrained():
    try:
        return llama["load"]()
    except OSError as error:
        pytest.skip(f"{llama['MODEL']} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def reference(pretrained):
    """In float32, on the same bfloat16 weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(llama["MODEL"], dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor(TOKENS[None].astype(np.int64)), output_hidden_states=True)


def relative_error(actual, expected):
    """Of the worst token."""
    return np.max(np.linalg.norm(actual.astype(np.float64) - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


def test_every_matmul_is_claimed_and_assembles(pretrained):
    mod, _ = llama["export"](llama["Llama"](pretrained[0]), ["tokens"], "int32", "bfloat16")
    dispatch = tirx_cuda.relax.DispatchMatmuls("tirx_cuda/h100")
    lowered, entries = dispatch(tvm.relax.transform.LegalizeOps()(mod)), dispatch.report
    ops = [op for each in entries for op in each.ops]
    assert sum(op.startswith("matmul") for op in ops) == mod.script().count("R.matmul(") == 30 * 9 + 1
    assert all(each.problem and each.problem.m is None and not each.reason for each in entries)
    assert sum(bool(each.problem.epilogue and each.problem.epilogue.gated) for each in entries) == 30
    names = {name.name_hint for name in lowered.get_global_vars()}
    assert {name for name in names if "matmul" in name} == {each.kernel for each in entries}
    for name in {each.kernel for each in entries}:
        kernel = tirx_cuda.compile(lowered[name], "tirx_cuda/h100")
        assert kernel.cubin
        assert "wgmma.mma_async" in kernel.ptx
        assert not any(each.spill_bytes for each in kernel.variants)


def test_one_layer_on_the_simulator(pretrained, reference, tmp_path):
    (config, weights), layer = pretrained, 5
    mod, names = llama["export"](llama["Layer"](config), ["tokens", config["hidden_size"]], "bfloat16", "bfloat16")
    before, after = (each[0].numpy() for each in reference.hidden_states[layer : layer + 2])
    own = [weights[f"layers.{layer}.{name}"] for name in names]
    [[actual]], launched = virtual_machine.run_simulated(
        mod, [("forward", [before.astype("bfloat16"), *own])], tmp_path
    )
    assert sum(name.startswith("gemm_") for name in launched) == 8
    assert relative_error(actual, after) < 2**-6 < relative_error(before, after) / 10


@pytest.mark.gpu
def test_the_logits_match_pytorch(pretrained, reference):
    config, weights = pretrained
    mod, names = llama["export"](llama["Llama"](config), ["tokens"], "int32", "bfloat16")
    executable = tvm.compile(mod, targets.resolve(None), relax_pipeline="tirx_cuda")
    calls = [("forward", [TOKENS, *(weights[name] for name in names)])]
    ((logits,),) = virtual_machine.run(executable, tvm.cuda(), calls)
    assert_logits_match(logits, reference.logits[0].numpy())


def assert_logits_match(logits, expected):
    """Within the rounding of 30 layers in bfloat16, and with a choice of token that is as good as PyTorch's."""
    assert relative_error(logits, expected) < 0.1
    chosen = np.take_along_axis(expected, logits.astype(np.float32).argmax(-1)[:, None], -1)[:, 0]
    assert np.all(chosen > expected.max(-1) - 0.5)
