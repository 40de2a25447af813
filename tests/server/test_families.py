import pytest

from jaxinfer import LLM, SamplingParams
from tests.families import SETTINGS
from tests.server.running import Server

MESSAGES = [{"role": "user", "content": "A question that is long enough to fill some pages of the cache"}]


@pytest.mark.slow
@pytest.mark.parametrize("family", SETTINGS)
def test_every_family_is_served_and_cached(written, tmp_path, family):
    folder, _ = written(family)
    expected = LLM(folder, quant="int8", draft="none").chat(MESSAGES, SamplingParams(max_tokens=40))
    with Server(tmp_path, "-m", folder, "--quant", "int8", "--max-batch", 1) as server:
        for cached in (0, 64):
            reply = server.client.chat.completions.create(model="m", messages=MESSAGES, max_tokens=40, temperature=0)
            assert reply.choices[0].message.content == expected.text
            assert reply.usage.prompt_tokens_details.cached_tokens >= cached
        assert server.metric("jaxinfer_compilations_total") == 0
