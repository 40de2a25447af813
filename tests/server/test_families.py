import functools
import json

import pytest

from jaxinfer import LLM, SamplingParams
from tests.families import SETTINGS
from tests.server.running import Server

MESSAGES = [{"role": "user", "content": "A question that is long enough to fill some pages of the cache"}]


@pytest.mark.first_case_in_ci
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


@pytest.mark.slow
def test_smollm3_thinks_calls_a_tool_and_uses_its_result(tmp_path):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_temperature", "description": "The temperature in a city now.", "parameters": parameters}
    asked = {"model": "m", "tools": [{"type": "function", "function": function}], "temperature": 0, "max_tokens": 600}
    messages = [{"role": "user", "content": "How warm is it in Lima now?"}]
    options = "--quant", "int8", "--max-batch", 1, "--cache-tokens", 2048
    with Server(tmp_path, "HuggingFaceTB/SmolLM3-3B", *options) as server:
        reply = server.client.chat.completions.create(messages=messages, **asked).choices[0].message
        (call,) = reply.tool_calls
        assert "Lima" in reply.reasoning_content
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_temperature", {"city": "Lima"})
        # The template gives a result as a bare user's turn. After only "18 degrees", the model may call again.
        result = json.dumps({"city": "Lima", "temperature_celsius": 18})
        messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]
        create = functools.partial(server.client.chat.completions.create, messages=messages, **asked)
        answer = create().choices[0].message
        # The model may end its turn inside a thought, so the result may be in either part.
        text = answer.reasoning_content + answer.content
        assert "18" in text and "think>" not in text
        assert "18" in create(reasoning_effort="none").choices[0].message.content
