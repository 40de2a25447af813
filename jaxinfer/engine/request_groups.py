"""Turns the arguments of the library's calls into requests, in a group for each prompt."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from jaxinfer.engine.input_processor import InputProcessor, Prompt, is_conversation, is_prompt_list
from jaxinfer.engine.request import Request
from jaxinfer.errors import RequestError, prefix_errors_with
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.conversation import Conversation


def generation_groups(
    inputs: InputProcessor, prompts: str | Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None
) -> list[list[Request]]:
    prompts = as_list(prompts)
    settings = params if isinstance(params, Sequence) else [params] * len(prompts)
    if len(settings) != len(prompts):
        raise RequestError(f"there are {len(prompts)} prompts and {len(settings)} SamplingParams")
    return _make_groups(inputs.group, prompts, settings)


def scoring_groups(
    inputs: InputProcessor, texts: str | Iterable[Prompt], after: Prompt | Sequence[Prompt] | None, lora: str | None
) -> list[list[Request]]:
    texts = as_list(texts)
    contexts = list(after) if after is not None and is_prompt_list(after) else [after] * len(texts)
    if len(contexts) != len(texts):
        raise RequestError(f"there are {len(texts)} texts, and {len(contexts)} prompts in `after`")
    return _make_groups(lambda text, before: [inputs.scoring(text, before, lora)], texts, contexts)


def as_conversation(messages: Any, options: Mapping[str, Any]) -> Conversation:
    if not is_conversation(messages):
        raise RequestError(f"messages must be a list of dicts with a role and a content, not {messages!r:.80}")
    known = [field.name for field in fields(Conversation) if field.name != "messages" and not field.kw_only]
    if unknown := [name for name in options if name not in known]:
        raise RequestError(
            f"a chat has no option {unknown[0]!r}, only {', '.join(known)}; sampling settings go in SamplingParams"
        )
    return Conversation(messages, **options)


def as_list(prompts: str | Iterable[Prompt]) -> list[Prompt]:
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise RequestError(f"prompts must be a text or a list of prompts, not {prompts!r:.80}")
    return [prompts] if isinstance(prompts, str) else list(prompts)


def _make_groups(
    make: Callable[[Prompt, Any], list[Request]], prompts: Sequence[Prompt], settings: Sequence[Any]
) -> list[list[Request]]:
    """Makes each prompt's group of requests up front, so that every request is checked before any runs."""
    groups = []
    for index, (prompt, setting) in enumerate(zip(prompts, settings, strict=True)):
        with prefix_errors_with(f"prompt {index}" if len(prompts) > 1 else ""):
            groups.append(make(prompt, setting))
    return groups
