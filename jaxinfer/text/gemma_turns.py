"""Corrects the turns that Gemma 4's chat templates render around tool calls.

The model writes its text and then its calls, and goes on in the same turn after their results. Its templates put the
text after the results, and close the turn there without opening another. No arrangement of messages avoids that, so
the text passes through the template inside the first call's name, and is then moved in front of the call.
"""

import re
import secrets

from jaxinfer.text.messages import Message

GEMMA_CALL = "<|tool_call>call:"

_START = secrets.token_hex(8)
_END = secrets.token_hex(8)
_CARRIED_TEXT = re.compile(f"(?P<opening>{re.escape(GEMMA_CALL)})?{_START}(?P<text>.*?){_END}", re.DOTALL)


def with_text_in_call_name(message: Message) -> Message:
    match message:
        case {"content": str(text), "tool_calls": [{"function": {"name": str(name)} as function} as first, *rest]}:
            carrier = {**first, "function": {**function, "name": f"{_START}{text.strip()}{_END}{name}"}}
            return {**message, "content": "", "tool_calls": [carrier, *rest]}
    return message


def with_corrected_turns(prompt: str) -> str:
    """Moves each text out of its call's name, and closes a turn that a new turn interrupts after a result."""
    # A result repeats its call's name, and there the text is dropped.
    prompt = _CARRIED_TEXT.sub(lambda found: found["text"] + found["opening"] if found["opening"] else "", prompt)
    return prompt.replace("<tool_response|><|turn>", "<tool_response|><turn|>\n<|turn>")
