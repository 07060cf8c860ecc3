import contextlib

import hypothesis
from hypothesis import strategies as st

from tirx_cuda import Epilogue, Gemm
from tirx_cuda.backend.targets import CHIPS
from tirx_cuda.errors import InvalidArgumentError
from tirx_cuda.tuning import planning

FLOAT8 = {"dtype": "float8_e4m3fn"}
TYPES = [
    {},
    {"out_dtype": "float32"},
    {"dtype": "int8"},
    {"dtype": "float32", "tf32": True},
    {"b_dtype": "int4", "b_scale": "1x128"},
    {**FLOAT8, "out_dtype": "float8_e4m3fn"},
    {**FLOAT8, "a_scale": "1x128", "b_scale": "128x128"},
    {**FLOAT8, "b_dtype": "float6_e2m3fn", "a_scale": "mx", "b_scale": "mx"},
    {"dtype": "float4_e2m1fn", "a_scale": "nvfp4", "b_scale": "nvfp4"},
]
LAYOUTS = [{"b_layout": "nk"}] * 3 + [{}, {"a_layout": "km"}, {"b_layout": "bnk", "batch": 8, "grouping": "contiguous"}]


def outcome(choose):
    with contextlib.suppress(InvalidArgumentError):
        return choose()
    return None


@hypothesis.settings(max_examples=60, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(
    st.sampled_from([1, 24, 100, 4096]),
    st.sampled_from([64, 2112, 50257]),
    st.sampled_from([77, 128, 7168]),
    st.sampled_from(TYPES),
    st.sampled_from(LAYOUTS),
    st.sampled_from([None, Epilogue.named(activation="silu", gated=True)]),
    st.sampled_from(["h100", "b200", "b300", "a100"]),
)
def test_the_quick_choice_is_the_first_of_the_ranking(m, n, k, types, layouts, epilogue, name):
    problem, chip = outcome(lambda: Gemm(m=m, n=n, k=k, epilogue=epilogue, **types, **layouts)), CHIPS[name]
    hypothesis.assume(problem)
    first = outcome(lambda: planning.ranking(problem, chip)[0][1])
    assert outcome(lambda: planning.best_config(problem, chip)) == first
