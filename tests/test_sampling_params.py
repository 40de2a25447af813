"""A model's own end tokens and sampling settings."""

import subprocess
import sys

import pytest

from jaxinfer import LLM, ModelError, SamplingParams
from tests.checkpoints import edit_json


def test_the_tokenizer_s_end_token_stops_a_reply_though_generation_config_lists_another(editable):
    edit_json(editable / "generation_config.json", eos_token_id=0)
    edit_json(editable / "tokenizer_config.json", eos_token="</s>")
    llm = LLM(editable, draft="none", max_batch=2)
    for token in (0, 1):
        (reply,) = llm.generate("abc", SamplingParams(max_tokens=9, logit_bias={token: 100}))
        assert (reply.finish_reason, len(reply.token_ids)) == ("stop", 1)
    ignoring, heeding = llm.generate(
        ["abc"] * 2,
        [SamplingParams(max_tokens=9, logit_bias={1: 100}, ignore_eos=ignore_eos) for ignore_eos in (True, False)],
    )
    assert (ignoring.token_ids, heeding.token_ids) == ([1] * 9, [1])


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": True, "top_p": 0.9, "top_k": -1}, {"temperature": 1.0, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"stop_strings": "\n\n", "suppress_tokens": [7]}, {"stop": ["\n\n"], "logit_bias": {7: -1e6}}),
    ],
)
def test_from_model_takes_the_generation_config_s_settings(editable, stated, expected):
    edit_json(editable / "generation_config.json", **stated)
    assert SamplingParams.from_model(editable) == SamplingParams(**expected)
    assert SamplingParams.from_model(editable, temperature=2) == SamplingParams(**expected | {"temperature": 2})


def test_a_bad_or_unsupported_setting_is_named(editable, caplog):
    edit_json(editable / "generation_config.json", top_p=7, num_beams=1, typical_p=0.5)
    with pytest.raises(ModelError, match=r"generation_config\.json .* top_p"):
        SamplingParams.from_model(editable)
    assert caplog.messages[-1].endswith(": typical_p")


@pytest.mark.parametrize(("options", "overrides"), [("", {}), ("--temperature 0", {"temperature": 0})])
def test_chat_uses_the_settings_that_the_user_leaves_out(editable, options, overrides):
    edit_json(editable / "generation_config.json", do_sample=True, temperature=3.0, repetition_penalty=1.5)
    command = f"-m jaxinfer chat -m {editable} --max-tokens 12 --seed 1 --draft none {options}"
    result = subprocess.run([sys.executable, *command.split()], input=b"Hi\n", capture_output=True)
    params = SamplingParams(**{"temperature": 3, "repetition_penalty": 1.5, "max_tokens": 12, "seed": 1} | overrides)
    expected = LLM(editable, draft="none", max_batch=1).chat([{"role": "user", "content": "Hi"}], params)
    assert result.stdout.decode() == expected.text + "\n"
    assert (
        f"generation_config.json: {'temperature 3.0, ' * (not options)}repetition_penalty 1.5" in result.stderr.decode()
    )
