"""A row's conversation as tokens, for training and for measuring."""

from collections.abc import Sequence

from jaxinfer.errors import RequestError
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.inputs.messages import Message
from jaxinfer.text.chat_template import Ending
from jaxinfer.text.conversation import template_variables
from jaxinfer.text.tokenizer import Tokenizer


def encode_messages(row: DataRow, messages: Sequence[Message], tokenizer: Tokenizer, ending: Ending) -> list[int]:
    """Tokenizes messages through the chat template, with the row's tools and template variables."""
    tools = row.options.get("tools", [])
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RequestError(f'"tools" must be a list of objects, not {tools!r:.80}')
    if row.options.get("continue_final_message") and ending == "new turn":
        ending = "open"
    template_kwargs = row.options.get("chat_template_kwargs")
    variables = template_variables(tokenizer, template_kwargs, row.options.get("reasoning_effort"))
    return tokenizer.encode_chat(messages, tools, variables, ending=ending)
