"""A row's conversation as tokens, for training and for measuring."""

from collections.abc import Sequence
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.inputs.messages import Message
from jaxinfer.text.chat_template import Ending
from jaxinfer.text.conversation import template_variables
from jaxinfer.text.tokenizer import Tokenizer


def encode_messages(row: DataRow, messages: Sequence[Message], tokenizer: Tokenizer, ending: Ending) -> list[int]:
    """Tokenizes messages through the chat template, with the row's tools and template variables."""
    if row.options.get("continue_final_message") and ending == "new turn":
        ending = "open"
    return tokenizer.encode_chat(messages, *template_arguments(row, tokenizer), ending=ending)


def template_arguments(row: DataRow, tokenizer: Tokenizer) -> tuple[list[Any], dict[str, Any]]:
    """The row's tools, and its variables for the chat template."""
    tools = row.options.get("tools", [])
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RequestError(f'"tools" must be a list of objects, not {tools!r:.80}')
    template_kwargs = row.options.get("chat_template_kwargs")
    return tools, template_variables(tokenizer, template_kwargs, row.options.get("reasoning_effort"))
