"""Adapters that PEFT wrote, served by a real process to real clients."""

import shutil

import anthropic
import httpx

from jaxinfer import LLM, SamplingParams
from tests.adapters import write_adapter
from tests.server.running import KEY, Server


def test_every_protocol_takes_an_adapter_s_name_and_clients_load_adapters_from_one_folder(tiny, tmp_path):
    write_adapter(tiny, tmp_path / "a=b")
    messages = [{"role": "user", "content": "Hi"}]
    llm = LLM(tiny, loras={"tuned": tmp_path / "a=b"})
    tuned, plain = (
        llm.chat(messages, SamplingParams(max_tokens=16, lora=adapter)).content for adapter in ("tuned", None)
    )
    assert tuned != plain
    folder = tmp_path / "adapters"
    shutil.copytree(tmp_path / "a=b", folder / "new")
    (folder / "link").symlink_to(tmp_path / "a=b")
    (folder / "cut").mkdir()
    shutil.copy(folder / "new" / "adapter_config.json", folder / "cut")
    options = "--lora", f"tuned={tmp_path}/a=b", "--lora-dir", folder, "--max-batch", 1, "--temperature", 0
    with Server(tmp_path, tiny, *options) as server:
        claude = anthropic.Anthropic(base_url=server.root, api_key=KEY)
        for name, expected in (("tuned", tuned), ("m", plain)):
            chat = server.client.chat.completions.create(model=name, messages=messages, max_tokens=16)
            response = server.client.responses.create(model=name, input="Hi", max_output_tokens=16)
            message = claude.messages.create(model=name, messages=messages, max_tokens=16)
            assert [chat.choices[0].message.content, response.output_text, message.content[0].text] == [expected] * 3

        def post(route, key=KEY, **body):
            headers = {"Authorization": f"Bearer {key}"}
            return httpx.post(f"{server.root}/v1/{route}_lora_adapter", json=body, headers=headers, trust_env=False)

        assert post("load", "wrong", lora_name="new", lora_path="new").status_code == 401
        for outside in ("../a=b", str(tmp_path / "a=b"), "link", "owner/repository", "new\0"):
            assert post("load", lora_name="new", lora_path=outside).status_code == 404
        damaged = post("load", lora_name="new", lora_path="cut")
        assert damaged.status_code == 400 and str(folder) not in damaged.text
        assert post("load", lora_name="m", lora_path="new").status_code == 400
        assert post("load", lora_name="new", lora_path="new").text == "Success: LoRA adapter 'new' added successfully."
        assert "has already been loaded" in post("load", lora_name="new", lora_path="new").text
        assert post("load", lora_name="new", lora_path=str(folder / "new"), load_inplace=True).status_code == 200
        assert [post("unload", lora_name="tuned").status_code for _ in range(2)] == [200, 404]
        assert [model.id for model in server.client.models.list()] == ["m", "new"]
        chat = server.client.chat.completions.create(model="new", messages=messages, max_tokens=16)
        assert chat.choices[0].message.content == tuned
