import pytest
import tokenizers

from jaxinfer import SamplingParams
from jaxinfer.decode.sequences import Status
from jaxinfer.engine.output_processor import OutputProcessor
from jaxinfer.engine.request import Request, Token
from jaxinfer.hub import open_source
from jaxinfer.text.parsers.reply import ReplyParser, ReplyParts
from jaxinfer.text.parsers.tool_calls import ToolCall
from jaxinfer.text.tokenizer import require_tokenizer

MARKS = ("start", "end", "message", "channel", "constrain", "call", "return")
THOUGHT = "<|channel|>analysis<|message|>Zürich?<|end|><|start|>assistant"
CALL = ToolCall("weather", '{"city": "Zürich"}')


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Sunny ☀<|return|>", ReplyParts("Zürich?", "Sunny ☀")),
        (
            f"{THOUGHT}<|channel|>commentary to=functions.weather<|constrain|>json<|message|>{CALL.arguments}<|call|>",
            ReplyParts("Zürich?", "", [CALL]),
        ),
        (
            f" to=functions.weather<|channel|>commentary json<|message|>{CALL.arguments}<|call|>",
            ReplyParts("", "", [CALL]),
        ),
        (f"{THOUGHT}<|channel|>fin<|return|>", ReplyParts("Zürich?")),
        (f"{THOUGHT}{THOUGHT}<|channel|>final<|message|>Yes<|return|>", ReplyParts("Zürich?\nZürich?", "Yes")),
        ("No header at all<|return|>", ReplyParts("", "No header at all")),
    ],
)
def test_channels_become_thinking_an_answer_and_calls(editable, written, expected):
    extended = tokenizers.Tokenizer.from_file(str(editable / "tokenizer.json"))
    extended.add_special_tokens([f"<|{mark}|>" for mark in MARKS])
    extended.save(str(editable / "tokenizer.json"))
    tokenizer = require_tokenizer(open_source(editable))
    request, outputs = Request([5], SamplingParams(), 999, (), is_reply=True), []
    OutputProcessor(request, tokenizer, outputs.append).process(
        [Token(one, 0, "", {}) for one in tokenizer.encode(written)], 1, Status.STOPPED
    )
    parser = ReplyParser([{"function": {"name": "weather"}}], thinking=False)
    assert parser.push(outputs[0].completion.text, last=True) == expected
