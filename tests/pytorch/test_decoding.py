"""Models with state: decoders with a static cache, paged caches and mutated inputs."""

import numpy as np
import pytest

import tirx_cuda.relax

torch = pytest.importorskip("torch")

from support import decoders, decoding  # noqa: E402
from support.imported import simulate  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::tirx_cuda.FallbackWarning")

SLOW = [(f"model-{name}", chip) for name in decoders.CONFIGS for chip in ("h100", "b200")]
SLOW += [("model-Llama-3", "h100"), ("model-GptOss", "a100"), ("model-Gemma3-2", "a100"), ("paged", "b200")]
SLOW += [("chains-0-12", "h100"), ("chains-100-12", "b200"), ("chains_of_odd_widths", "h100")]
SLOW += [(case, "h100") for case in ("generation", "growing_cache", "sampling-8-0.9", "sampling-0-0.8")]
SLOW += [(f"quantized-{name}", "h100") for name in ("auto_awq", "gpt_oss", "ct_mixtral", "fp8_blocks")]


def test_steps_update_their_state_in_place():
    printed = simulate(decoding.__file__, "graph", "paged", "states", "write_past_the_end")
    assert "An index of aten.index_copy.default at decoding.py" in printed


@pytest.mark.slow
@pytest.mark.parametrize(("case", "chip"), SLOW)
def test_it_matches_pytorch_on_the_simulated_gpu(case, chip):
    simulate(decoding.__file__, case, chip=chip)


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        ("GptOss", 6),
        *(pytest.param(name, 5, marks=pytest.mark.slow) for name in ("Llama", "Qwen3", "Gemma3")),
        pytest.param("Qwen3Moe", 6, marks=pytest.mark.slow),
    ],
)
def test_a_layer_takes_few_launches_and_reads_only_the_cached_keys(name, launches):
    length, position = 2048, 20
    program = decoders.exported(model := decoders.built(name), tokens=1, length=length)
    inputs = {"cache_position": np.array([position])}
    profile = tirx_cuda.relax.profile(tirx_cuda.relax.from_torch(program), "tirx_cuda/h100", inputs=inputs)
    names = [launch.name for launch in profile.launches if not launch.name.startswith("key_lengths")]
    first, second = (at for at, launch in enumerate(names) if launch.startswith("attention"))
    assert second - first == launches, names
    weights = sum(parameter.nbytes for parameter in model.parameters())
    one_cache = 2 * length * model.config.num_key_value_heads * model.config.head_dim
    assert sum(launch.dram_bytes for launch in profile.launches) < weights + one_cache / 4


def test_the_profile_counts_the_weights_of_each_joined_projection():
    class Projections(torch.nn.Module):
        def forward(self, x, *weights):
            return [x @ weight.t() for weight in weights]

    tensors = [torch.zeros(rows, 1024).half() for rows in (1, 1024, 256, 512)]
    mod = tirx_cuda.relax.from_torch(torch.export.export(Projections(), tuple(tensors)))
    (launch,) = tirx_cuda.relax.profile(mod, "tirx_cuda/h100").launches
    assert launch.dram_bytes == pytest.approx(sum(tensor.nbytes for tensor in tensors), rel=0.01)


@pytest.mark.slow
def test_the_profile_spreads_tokens_over_the_experts():
    model = decoders.built("Qwen3Moe", num_hidden_layers=1, num_experts=32, hidden_size=1024)
    mod = tirx_cuda.relax.from_torch(decoders.exported(model, batch=8, tokens=1), keep_params_as_input=True)
    launches = tirx_cuda.relax.profile(mod, "tirx_cuda/h100").launches
    one_expert = 3 * 1024 * model.config.moe_intermediate_size * 2
    # 8 tokens with 2 choices each are expected to reach 12.9 of 32 experts.
    assert 10 < sum(launch.dram_bytes for launch in launches if "experts" in launch.name) / one_expert < 17


def test_pages_that_are_copied_get_a_warning():
    class Unmasked(torch.nn.Module):
        def forward(self, q, cache, table):
            keys = cache[table].flatten(1, 2).transpose(1, 2)
            return torch.nn.functional.scaled_dot_product_attention(q, keys, keys)

    example = torch.zeros(2, 2, 3, 64).half(), torch.zeros(7, 16, 2, 64).half(), torch.zeros(2, 3).long()
    with pytest.warns(tirx_cuda.FallbackWarning, match="copies the pages that it gathers: only one query"):
        tirx_cuda.relax.from_torch(torch.export.export(Unmasked(), example))
