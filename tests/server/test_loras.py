"""Adapters that PEFT wrote, served by a real process to real clients."""

import anthropic

from jaxinfer import LLM, SamplingParams
from tests.adapters import write_adapter
from tests.server.running import KEY, Server


def test_every_protocol_takes_an_adapter_s_name(tiny, tmp_path):
    write_adapter(tiny, tmp_path / "a=b")
    messages = [{"role": "user", "content": "Hi"}]
    llm = LLM(tiny, loras={"tuned": tmp_path / "a=b"})
    tuned, plain = (
        llm.chat(messages, SamplingParams(max_tokens=16, lora=adapter)).content for adapter in ("tuned", None)
    )
    assert tuned != plain
    with Server(tmp_path, tiny, "--lora", f"tuned={tmp_path}/a=b", "--max-batch", 1, "--temperature", 0) as server:
        claude = anthropic.Anthropic(base_url=server.root, api_key=KEY)
        for name, expected in (("tuned", tuned), ("m", plain)):
            chat = server.client.chat.completions.create(model=name, messages=messages, max_tokens=16)
            response = server.client.responses.create(model=name, input="Hi", max_output_tokens=16)
            message = claude.messages.create(model=name, messages=messages, max_tokens=16)
            assert [chat.choices[0].message.content, response.output_text, message.content[0].text] == [expected] * 3
