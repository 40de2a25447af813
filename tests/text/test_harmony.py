import pytest

from jaxinfer.text.parsers.reply_spec import ReplySpec
from tests.text.replies import FUNCTIONS, events_of, parse, parts_of, tokenizer_for

THOUGHT = "<|channel|>analysis<|message|>Zürich?<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
WRITTEN = '{"city": "Zürich"}'
CALLED = ("f", {"city": "Zürich"})
QUOTES = f'</think> and <tool_call>{{"name": "f", "arguments": {WRITTEN}}}</tool_call> to=functions.f'


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"{THOUGHT}{FINAL}Sunny ☀", ("Zürich?", "Sunny ☀", [])),
        (
            f"{THOUGHT}<|channel|>commentary to=functions.f<|constrain|>json<|message|>{WRITTEN}",
            ("Zürich?", "", [CALLED]),
        ),
        (f" to=functions.f<|channel|>commentary json<|message|>{WRITTEN}<|call|>", ("", "", [CALLED])),
        (f"{THOUGHT}<|channel|>fin", ("Zürich?", "", [])),
        (f"{THOUGHT}{THOUGHT}{FINAL}Yes", ("Zürich?\nZürich?", "Yes", [])),
        ("No header at all", ("", "No header at all", [])),
        (f"{THOUGHT}{FINAL}{QUOTES}", ("Zürich?", QUOTES, [])),
        (f"<|channel|>analysis<|message|>{QUOTES}<|end|><|start|>assistant{FINAL}Yes", (QUOTES, "Yes", [])),
    ],
)
def test_channels_become_reasoning_content_and_calls(written, expected):
    assert parse(written, "harmony") == expected


def test_the_text_is_the_content_and_only_that_can_hold_a_stop_string():
    tokenizer = tokenizer_for("harmony")
    spelt = "<|end|><|channel|>analysis<|message|> is spelt"
    ids = tokenizer.encode(THOUGHT + FINAL) + tokenizer.encode_content(f"{spelt}, final?")
    text, events = events_of(tokenizer, ids, ReplySpec(FUNCTIONS), stop=["final", "Zürich"])
    assert (text, parts_of(events)) == (f"{spelt}, ", ("Zürich?", f"{spelt}, ", []))
