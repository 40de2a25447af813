"""Turns prompts into requests."""

import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxinfer.decode.processors import check_processors
from jaxinfer.decode.sequences import check_context, check_token_ids
from jaxinfer.engine.batch import widths_up_to
from jaxinfer.engine.constraints import ConstraintCompiler
from jaxinfer.engine.interventions import InterventionTracer
from jaxinfer.engine.lora_bank import LoraBank
from jaxinfer.engine.pictures import PictureEncoder, open_all
from jaxinfer.engine.request import Request
from jaxinfer.errors import ContextError, RequestError, prefix_errors_with
from jaxinfer.models.config import Config
from jaxinfer.models.hooks import layers_to_read
from jaxinfer.pictures import Picture
from jaxinfer.sampling_params import SamplingParams, params_per_sample
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.length_limit import LengthLimit
from jaxinfer.text.messages import Message, split_off_pictures, with_marks_replaced
from jaxinfer.text.parsers.reply_spec import ReplySpec
from jaxinfer.text.tokenizer import PictureTexts, Tokenizer, check_unicode

Prompt = str | Sequence[int] | Sequence[Message]  # raw text, token ids, or a conversation

TOKENIZING = threading.Semaphore(4)  # tokenizing a long prompt takes a hundred times its size in memory
_SHORTEST_SHARED_PREFIX = 512  # tokens; a shorter prefix is not worth a state checkpoint of its own


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def is_prompt_list(prompts: object) -> bool:
    """Whether `prompts` is a list of prompts, rather than one prompt given as a list of ids or of messages."""
    if isinstance(prompts, np.ndarray | jax.Array):
        return prompts.ndim > 1
    is_list = isinstance(prompts, list | tuple) and len(prompts) > 0
    return is_list and (isinstance(first := prompts[0], Sequence) or np.ndim(first) > 0)  # type: ignore[index]


@dataclass(frozen=True)
class InputProcessor:
    """Tokenizes a prompt of any form, checks it against the model's limits, and makes a `Request` of it."""

    config: Config
    unpadded_vocab_size: int
    end_tokens: tuple[int, ...]
    tokenizer: Tokenizer
    max_sequence_length: int  # the model's context length, or less if the cache is smaller
    constraints: ConstraintCompiler
    loras: LoraBank
    has_slots: bool  # the model has windows or recurrent layers, and reuses a prefix only up to a state checkpoint
    pictures: PictureEncoder | None  # None if the model reads only text

    def request(self, prompt: Any, params: SamplingParams | None) -> Request:
        if isinstance(params, SamplingParams) and params.n > 1:
            raise RequestError(f"n is {params.n}, and only `generate` returns several samples; give it [prompt]")
        return self.group(prompt, params)[0]

    def group(self, prompt: Any, params: SamplingParams | None) -> list[Request]:
        """A request for each of the prompt's `n` samples."""
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"params must be SamplingParams, not {params!r:.80}")
        params = params or SamplingParams()
        return self.requests(prompt, params_per_sample(params, params.n))

    def requests(
        self, prompt: Any, settings: Sequence[SamplingParams], reply: ReplySpec | None = None
    ) -> list[Request]:
        """Makes a request for each of `settings`, which may differ only in their seeds.

        `reply` is for a prompt of token ids. A conversation brings its own `ReplySpec`.
        """
        params = settings[0]
        prompt = Conversation(prompt) if is_conversation(prompt) else prompt
        shared_lengths = []
        pictures: list[Picture] = []
        if isinstance(prompt, Conversation):
            prompt, pictures = self.open_pictures(prompt)
        with TOKENIZING:
            if isinstance(prompt, Conversation):
                ids, reply = prompt.encode(self.tokenizer_for(params), params.json_schema)
                shared_lengths = [] if pictures else self._shared_lengths(prompt, ids, params)
            else:
                ids = self._encode(prompt, params)
        if tokens_to_keep := params.truncate_prompt_tokens:
            if pictures:
                raise RequestError("truncate_prompt_tokens could cut a picture; leave out the earlier messages instead")
            ids = ids[-(self.max_sequence_length - 1 if tokens_to_keep == -1 else tokens_to_keep) :]
        self._check(ids, params)
        ids = list(map(int, ids))
        constraint = self.constraints.compile(params, reply)
        interventions = self._tracer.for_request(params.interventions, len(ids))
        with prefix_errors_with("hidden_states"):
            read_layers = () if params.hidden_states is None else layers_to_read(params.hidden_states, self.config)
        limits = (self.max_sequence_length, self.end_tokens)
        lora = self.loras.find(params.lora)
        if pictures and lora and lora.changes_tower:
            advice = "for pictures, merge it into the model with PEFT"
            raise RequestError(f"the request's adapter changes the vision tower, so it takes only text; {advice}")
        requests = [
            Request(ids, params, *limits, reply, constraint and constraint.copy(), lora, len(settings) > 1)
            for params in settings
        ]
        spans = self.pictures.spans(ids, pictures, requests[0].scope) if self.pictures and pictures else []
        for request in requests:
            request.shared_lengths = shared_lengths
            request.pictures = spans
            request.interventions = interventions
            request.read_layers = read_layers
        return requests

    def open_pictures(self, conversation: Conversation) -> tuple[Conversation, list[Picture]]:
        """Returns the conversation with each picture's text in its place, and the pictures."""
        messages, sources = split_off_pictures(conversation.messages)
        if not sources:
            return conversation, []
        if self.pictures is None:
            raise RequestError("a message has a picture, and this model reads only text here")
        vision = self.pictures.vision
        pictures, replacements = open_all(sources, vision, self.max_sequence_length)
        texts = PictureTexts(vision.placeholder, [vision.prompt_text(picture.size) for picture in pictures])
        messages = with_marks_replaced(messages, replacements)
        return replace(conversation, messages=messages, picture_texts=texts), pictures

    def tokenizer_for(self, params: SamplingParams | None = None) -> Tokenizer:
        """Returns a tokenizer that is limited to the context length.

        The tokenizer refuses a prompt that is far past the context, or keeps only its end if `params` ask to truncate.
        """
        return self._limited_tokenizers[bool(params and params.truncate_prompt_tokens)]

    @functools.cached_property
    def _tracer(self) -> InterventionTracer:
        return InterventionTracer(self.config)

    @functools.cached_property
    def _limited_tokenizers(self) -> dict[bool, Tokenizer]:
        return {
            truncates: self.tokenizer.limited_to(LengthLimit(self.max_sequence_length, truncates))
            for truncates in (False, True)
        }

    def scoring(self, text: Any, after: Any = None, lora: str | None = None) -> Request:
        """Makes a request that scores `text`: `Completion.prompt_logprobs` will have the text's log-probabilities."""
        params = SamplingParams(max_tokens=1, prompt_logprobs=True, lora=lora)
        if after is None:
            return self.request(text, params)
        if not (context := self._encode(after)):
            raise RequestError("`after` has 0 tokens and needs at least 1; no start token stands in for it")
        if is_conversation(text):
            raise RequestError("what follows `after` is text or token ids, not messages")
        request = self.request(context + self._encode_continuation(text, after), params)
        request.unscored = len(context)
        return request

    def _shared_lengths(self, conversation: Conversation, ids: list[int], params: SamplingParams) -> list[int]:
        if not self.has_slots or len(ids) < _SHORTEST_SHARED_PREFIX or params.truncate_prompt_tokens:
            return []
        lengths = conversation.shared_lengths(ids, self.tokenizer, params.json_schema)
        return [length for length in lengths if length >= _SHORTEST_SHARED_PREFIX]

    def _check(self, ids: Sequence[Any], params: SamplingParams) -> None:
        if not ids:
            raise RequestError("the prompt has 0 tokens and needs at least 1; no start token stands in for it")
        limit = self.max_sequence_length - 1
        if self.max_sequence_length <= len(ids) < self.config.context_length:
            holds = f"the cache holds {self.max_sequence_length}"
            raise ContextError(f"the prompt has {len(ids)} tokens, and {holds}; raise --cache-tokens", len(ids), limit)
        if self.config.context_length <= len(ids) < (self.config.longest_context or 0):
            holds = f"the context holds {self.config.context_length}"
            raise ContextError(f"the prompt has {len(ids)} tokens, and {holds}; raise --max-model-len", len(ids), limit)
        check_context(len(ids), self.config.context_length, new_tokens=1)
        check_token_ids(ids, self.config.vocab_size)
        for width in widths_up_to(len(ids) + params.max_tokens, self.max_sequence_length):
            check_processors(params.logits_processors or (), self.unpadded_vocab_size, width)
        with prefix_errors_with("stop"):
            check_unicode("".join(params.stop or ()))
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            with prefix_errors_with(name):
                check_token_ids(getattr(params, name) or (), self.unpadded_vocab_size)

    def _encode_continuation(self, text: Any, after: Any) -> list[Any]:
        if not isinstance(text, str):
            return self._encode(text)
        after_text = self.tokenizer.render_chat(after) if is_conversation(after) else after
        return self.tokenizer_for().encode_continuation(text, after_text if isinstance(after_text, str) else None)

    def _encode(self, prompt: Any, params: SamplingParams | None = None) -> list[Any]:
        if isinstance(prompt, str):
            return self.tokenizer_for(params).encode(prompt)
        if is_conversation(prompt):
            return self.tokenizer_for(params).encode_chat(prompt)
        if isinstance(prompt, np.ndarray | jax.Array) and prompt.ndim == 1:
            return prompt.tolist()
        if isinstance(prompt, Sequence) and not isinstance(prompt, bytes):
            return list(prompt)
        raise RequestError(f"a prompt is text, a list of token ids or a list of messages, not {prompt!r:.80}")
