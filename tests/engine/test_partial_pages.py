import pytest

from jaxinfer import LLM, SamplingParams
from tests.generating import answers

START = "Twenty-seven tokens, shared"


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize(("family", "kv_dtype"), [("llama", None), ("llama", "int8"), ("deepseek_v3", None)])
def test_a_prefix_is_reused_to_its_last_token_within_a_scope_and_changes_no_bit(tiny, written, family, kv_dtype):
    folder = tiny if family == "llama" else written(family)[0]
    prompts = [f"{START}{end}" for end in ("a and more after it", "b and more after it", "b and most", "c", "c")]
    params = [
        SamplingParams(max_tokens=40, temperature=1, seed=n, cache_salt="x" if n == 4 else None) for n in range(5)
    ]
    options = {"draft": "none", "max_batch": 8, "kv_dtype": kv_dtype}
    completions = LLM(folder, throughput=True, **options).generate(prompts, params)
    assert answers(completions) == answers(LLM(folder, prefix_cache=False, **options).generate(prompts, params))
    cached = [completion.stats.cached_tokens for completion in completions]
    assert sorted(cached[:4]) == [0, 27, 27, 35] and cached[4] == 0
