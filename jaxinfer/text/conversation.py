"""Turns a conversation, its tools and its options into a prompt, and says what the reply may be."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.chat_template import Ending
from jaxinfer.text.common_prefix import common_prefix_length
from jaxinfer.text.efforts import EFFORTS, HARMONY_EFFORTS, nearest_effort
from jaxinfer.text.messages import Message, normalized
from jaxinfer.text.parsers.call_format import Function
from jaxinfer.text.parsers.harmony import uses_harmony
from jaxinfer.text.parsers.reply_spec import END_THINK, THINK, ReplySpec
from jaxinfer.text.tokenizer import PictureTexts, Tokenizer
from jaxinfer.text.tool_schemas import Tool

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_ENDING_TOKENS = 16  # of a prompt: enough to spell a thought's tag and the space after it
_OTHER_TEXT = "\ue000"  # a private-use character, with which no real message starts


@dataclass(frozen=True)
class Conversation:
    """Messages, with the tools and the template's arguments that `LLM.chat` documents."""

    messages: Sequence[Message]
    tools: Sequence[Tool] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    _: KW_ONLY  # users set none of the fields below
    loaded_tools: Sequence[Tool] = ()  # that may be called, and that the template does not show
    user_preamble: str = ""  # the start of the last user message, if a client put it before the user's own words
    picture_texts: PictureTexts | None = None  # for messages that come from `split_off_pictures`

    def encode(self, tokenizer: Tokenizer, answer_schema: Any = None) -> tuple[list[int], ReplySpec]:
        """Returns the prompt's token ids, and what the reply may be.

        `answer_schema` is the JSON Schema, if any, of an answer that calls no tool.
        """
        functions, must_call = self._callable_functions()
        # To the model, a strict tool is like any other.
        tools = [{**tool, "function": _without(tool["function"], "strict")} for tool in self.tools or () if functions]
        demand = "call" if must_call else "text" if answer_schema is None or not tools else answer_schema
        variables = template_variables(tokenizer, self.chat_template_kwargs, self.reasoning_effort)
        ids = tokenizer.encode_chat(
            self.messages, tools, variables, ending=self._ending(), demand=demand, pictures=self.picture_texts
        )
        if self.continue_final_message:
            written = normalized(self.messages[-1:])[0]["content"]
            is_thinking = written.rfind(THINK) > written.rfind(END_THINK)
        else:
            written = b"".join(map(tokenizer.spell, ids[-_ENDING_TOKENS:])).decode(errors="replace").rstrip()
            is_thinking = written.removesuffix("thought").endswith((THINK, *tokenizer.thought_tokens[:1]))
        has_thought = self.continue_final_message or written.endswith((END_THINK, *tokenizer.thought_tokens[1:]))
        starts_in: Any = "reasoning" if is_thinking else "content" if has_thought else "turn"
        is_restricted = isinstance(self.tool_choice, Mapping)
        is_named = is_restricted and "function" in self.tool_choice
        begun = written.rpartition(END_THINK)[2].lstrip("\n") if self.continue_final_message and not is_thinking else ""
        parallel_calls = self.parallel_tool_calls and not is_named
        return ids, ReplySpec(functions, must_call, parallel_calls, starts_in, begun, is_restricted and bool(functions))

    def shared_lengths(self, ids: list[int], tokenizer: Tokenizer, answer_schema: Any = None) -> list[int]:
        """The lengths of the prefixes of the prompt, `ids`, with which other conversations are likely to start.

        One prefix ends at the first user message, and one at the user's own words. Only a first turn gives any.
        """
        roles = [message["role"] for message in self.messages]
        if "assistant" in roles or "user" not in roles:
            return []
        users = [index for index, role in enumerate(roles) if role == "user"]
        places = {(users[0], ""), (users[-1], self.user_preamble)}  # a message, and the text that is kept of it
        lengths = []
        for index, preamble in sorted(places):
            other_question = {"role": "user", "content": preamble + _OTHER_TEXT}
            other = replace(self, messages=[*self.messages[:index], other_question])
            other_ids, _ = other.encode(tokenizer, answer_schema)
            lengths.append(common_prefix_length(ids, other_ids))
        return lengths

    def _callable_functions(self) -> tuple[list[Function], bool]:
        """Returns the functions that `tool_choice` allows, and whether the reply must call one."""
        if not isinstance(self.tools, list | tuple | None):
            raise RequestError(f"tools must be a list, not {self.tools!r:.80}")
        functions = list(map(_function_of, [*(self.tools or ()), *self.loaded_tools]))
        match self.tool_choice:
            case "none":
                return [], False
            case "auto" | "required":
                if self.tool_choice == "required" and not functions:
                    raise RequestError("tool_choice requires a call, and there are no tools")
                return functions, self.tool_choice == "required"
            case {"function": {"name": str()}} as chosen:
                return _find_functions(functions, [chosen]), True
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
                if mode == "required" and not allowed:
                    raise RequestError("tool_choice requires a call, and allows no tool that can be called")
                return _find_functions(functions, allowed), mode == "required"
        forms = '"auto", "none", "required", {"type": "function", "function": {"name": ...}} or of type allowed_tools'
        raise RequestError(f"tool_choice must be {forms}, not {self.tool_choice!r:.80}")

    def _ending(self) -> Ending:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
        return (
            "open" if self.continue_final_message else "closed" if self.add_generation_prompt is False else "new turn"
        )


def template_variables(tokenizer: Tokenizer, given: Any, effort: Any) -> dict[str, Any]:
    """The chat template's variables, from `chat_template_kwargs` (`given`) and `reasoning_effort` (`effort`)."""
    if not isinstance(given, Mapping | None):
        raise RequestError(f"chat_template_kwargs must be a dict, not {given!r:.80}")
    if effort is None:
        return dict(given or {})
    if effort not in EFFORTS:
        raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.80}")
    template_effort = nearest_effort(effort, HARMONY_EFFORTS if uses_harmony(tokenizer) else tokenizer.efforts)
    return {"reasoning_effort": template_effort, "enable_thinking": effort != "none", **(given or {})}


def _find_functions(functions: Sequence[Function], chosen: Sequence[Any]) -> list[Function]:
    by_name = {function.name: function for function in reversed(functions)}
    names = dict.fromkeys(_function_of(tool).name for tool in chosen)
    if unknown := [name for name in names if name not in by_name]:
        raise RequestError(f"tool_choice names {unknown[0]!r:.80}, which is not among the tools")
    return [by_name[name] for name in names]


def _function_of(tool: Any) -> Function:
    match tool:
        case {"function": {"name": str(name), **rest}} if name and isinstance(rest.get("parameters") or {}, Mapping):
            parameters: Any = rest.get("parameters")
            return Function(name, parameters or _NO_PARAMETERS, bool(rest.get("strict")))
    form = '{"type": "function", "function": {"name": ..., "parameters": a JSON Schema}}'
    raise RequestError(f"a tool must be {form}, not {tool!r:.80}")


def _without(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}
