"""A request's sampling settings: their limits, and the defaults that a model recommends."""

import copy
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from os import PathLike
from typing import Any, Protocol, Self

from jaxinfer.defaults import (
    DEFAULT_MAX_TOKENS,
    MAX_BAD_WORDS,
    MAX_BIASED_TOKENS,
    MAX_SAMPLES,
    MAX_STOP_TOKENS,
    MAX_TOP_LOGPROBS,
)
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.hub import Source, open_source

logger = logging.getLogger(__name__)

_LARGE = 1e6  # far beyond any use, and far from overflowing float32
_INT32_MAX = 2**31 - 1
_SEED_STRIDE = 0x9E3779B97F4A7C15  # between the seeds of a prompt's samples, so that none is a neighbouring seed

# For each setting: its type, the test of its bounds (which takes arrays too), and those bounds in words.
_RULES: dict[str, tuple[type, Callable[[Any], Any], str]] = {
    "n": (Integral, lambda n: 1 <= n <= MAX_SAMPLES, f"a whole number from 1 to {MAX_SAMPLES}"),
    "max_tokens": (Integral, lambda n: n >= 1, "a whole number of at least 1"),
    "min_tokens": (Integral, lambda n: n >= 0, "a whole number of at least 0"),
    "truncate_prompt_tokens": (Integral, lambda n: n == -1 or n >= 1, "a whole number of at least 1, or -1"),
    "temperature": (Real, lambda x: (x >= 0) & (x <= _LARGE), "from 0 to 1e6"),
    "top_k": (Integral, lambda n: (n >= -1) & (n <= _INT32_MAX), f"a whole number from -1 to {_INT32_MAX}"),
    "top_p": (Real, lambda x: (x >= 0) & (x <= 1), "from 0 to 1"),
    "min_p": (Real, lambda x: (x >= 0) & (x <= 1), "from 0 to 1"),
    "repetition_penalty": (Real, lambda x: (x >= 1 / _LARGE) & (x <= _LARGE), "from 1e-6 to 1e6"),
    "frequency_penalty": (Real, lambda x: abs(x) <= _LARGE, "from -1e6 to 1e6"),
    "presence_penalty": (Real, lambda x: abs(x) <= _LARGE, "from -1e6 to 1e6"),
    "logit_bias": (Real, lambda x: abs(x) <= _LARGE, "from -1e6 to 1e6"),
    "top_logprobs": (Integral, lambda n: 0 <= n <= MAX_TOP_LOGPROBS, f"a whole number from 0 to {MAX_TOP_LOGPROBS}"),
    "seed": (Integral, lambda n: 0 <= n < 2**64, "a whole number from 0 to 2**64 - 1"),
}

_UNSUPPORTED_SETTINGS: dict[str, Any] = {  # each with the value that turns it off
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "min_length": 0,
    "top_h": 1,
    "forced_eos_token_id": [],
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}
_FLAGS: tuple[str, ...] = (
    "prompt_logprobs",
    "speculative",
    "ignore_eos",
    "skip_special_tokens",
    "include_stop_str_in_output",
)
_FLAGS += ("prompt_hidden_states",)
# For each list setting: the type of its items, and its greatest length.
_LISTS: dict[str, tuple[type, float]] = {
    "stop": (str, math.inf),
    "choices": (str, math.inf),
    "bad_words": (str, MAX_BAD_WORDS),
    "stop_token_ids": (Integral, MAX_STOP_TOKENS),
    "allowed_token_ids": (Integral, math.inf),
}
GRAMMARS = ("json_schema", "regex", "choices", "grammar")
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")


class HasSamplingDefaults(Protocol):
    """A loaded model that knows its generation_config.json, such as an `LLM`."""

    @property
    def sampling_defaults(self) -> dict[str, Any]: ...


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How a request's tokens are sampled, and when it stops.

    Penalties and biases apply first, then any logits processors, the temperature, top-k, top-p and min-p.

    Attributes:
        max_tokens: the most tokens to generate. The context limit may come first.
        temperature: 0 is greedy.
        top_k: keeps the k likeliest tokens; 0 or -1 keeps all.
        top_p: keeps the fewest tokens whose probabilities add up to p.
        min_p: keeps tokens at least p times as likely as the likeliest.
        repetition_penalty: above 1, discourages any token of the prompt or the output.
        frequency_penalty: is taken off a token's logit for each time that it was generated.
        presence_penalty: is taken off once if the token was generated.
        seed: fixes the output, whatever the drafter and the batch. None draws a new one for each request.
        stop: one or more strings that end the output. The text is cut where the first begins.
        logit_bias: is added to the logits of up to 300 token ids.
        top_logprobs: how many of the likeliest tokens to report at each position, up to 20.
        prompt_logprobs: scores the prompt's tokens too. The prefix cache cannot supply these scores.
        speculative: False verifies no guesses for this request. The output is the same.
        cache_salt: only requests with the same salt share cached pages, snapshots and what lookup has learned.
        ignore_eos: goes on past the model's end tokens, until `max_tokens` or a stop string.
        min_tokens: no end token or stop string ends the output before it has this many tokens.
        stop_token_ids: up to 16 further end tokens.
        include_stop_str_in_output: keeps the stop string, or the end token, in the text.
        skip_special_tokens: False keeps special tokens in the text.
        truncate_prompt_tokens: keeps only the prompt's last tokens. -1 keeps as many as fit with one new token.
        json_schema: the output is JSON that follows this schema: a dict, JSON text or a pydantic class.
        regex: the output matches this pattern.
        choices: the output is one of these texts.
        grammar: the output follows this grammar, in Lark or GBNF.
        allowed_token_ids: no other token is generated.
        bad_words: up to 300 texts whose usual tokens, with or without a space before, are never generated.
        n: how many samples `LLM.generate` draws for the prompt. The first sample is the one that n=1 gives.
        lora: the name of one of the `LLM`'s adapters.
        logits_processors: pure JAX functions from a token's logits and its `TokenPath` to new logits.
        interventions: one or more of `Intervention`, which change the residual stream, in their order.
        hidden_states: a layer or a list of layers, whose states the `Completion` then has; see `Intervention.layers`.
        prompt_hidden_states: returns those layers' states for the prompt too. The prefix cache cannot supply them.
    """

    max_tokens: int = DEFAULT_MAX_TOKENS
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = ()
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    speculative: bool = True
    cache_salt: str | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    stop_token_ids: Sequence[int] | None = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    json_schema: Mapping[str, Any] | str | type | None = field(default=None, hash=False)
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = ()
    n: int = 1
    lora: str | None = None
    logits_processors: Sequence[Callable[..., Any]] | None = field(default=(), repr=False)
    interventions: Any = field(default=(), repr=False)
    hidden_states: int | Sequence[int] | None = None
    prompt_hidden_states: bool = False

    @classmethod
    def from_model(cls, model: HasSamplingDefaults | str | PathLike[str], **overrides: Any) -> Self:
        """The sampling settings of the model's generation_config.json, with `overrides` on top."""
        if isinstance(model, str | PathLike):
            return cls(**merge_with_defaults(overrides, read_sampling_defaults(open_source(model))))
        return cls(**merge_with_defaults(overrides, model.sampling_defaults))

    @property
    def has_grammar(self) -> bool:
        """Whether a schema, a regex, choices or a grammar constrain the output."""
        return any(getattr(self, name) is not None for name in GRAMMARS)

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if name in _FLAGS:
                if not isinstance(value, bool):
                    raise RequestError(f"{name} must be True or False, not {value!r}")
            elif name in ("cache_salt", "regex", "grammar", "lora"):
                if not isinstance(value, str | None):
                    raise RequestError(f"{name} must be text, not {value!r:.80}")
            elif name in _LISTS:
                object.__setattr__(self, name, _as_tuple(name, value))
            elif name == "logits_processors":
                object.__setattr__(self, name, as_processors(value))
            elif name in ("interventions", "hidden_states"):  # a request checks them against its model
                object.__setattr__(self, name, tuple(value) if isinstance(value, Sequence) else value)
            elif name == "json_schema":
                object.__setattr__(self, name, None if value is None else _as_schema(value))
            elif name != "logit_bias" and not (value is None and name in ("seed", "truncate_prompt_tokens")):
                check_sampling_value(name, value)
        self._check_and_copy_bias()
        if self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is {self.min_tokens}, and max_tokens only {self.max_tokens}")
        if self.prompt_hidden_states and self.hidden_states is None:
            raise RequestError("prompt_hidden_states needs hidden_states, which names the layers")
        if self.n > 1 and self.temperature == 0:
            raise RequestError(f"n is {self.n}, and at temperature 0 all would be the same; give a temperature")
        if len(given := [name for name in GRAMMARS if getattr(self, name) is not None]) > 1:
            raise RequestError(f"give {given[0]} or {given[1]}, not both")

    def _check_and_copy_bias(self) -> None:
        if self.logit_bias is None:
            return
        if not isinstance(self.logit_bias, Mapping) or len(self.logit_bias) > MAX_BIASED_TOKENS:
            raise RequestError(
                f"logit_bias must be a dict of at most {MAX_BIASED_TOKENS} token ids, not {self.logit_bias!r:.80}"
            )
        for value in self.logit_bias.values():
            check_sampling_value("logit_bias", value)
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))


def _as_tuple(name: str, given: Any) -> tuple[Any, ...] | None:
    kind, max_length = _LISTS[name]
    may_be_empty = name not in ("choices", "allowed_token_ids")
    if given is None:
        return () if may_be_empty else None
    items = [given] if name == "stop" and isinstance(given, str) else given
    is_list = isinstance(items, Sequence) and not isinstance(items, str) and (may_be_empty or items)
    if not is_list or len(items) > max_length or not all(isinstance(item, kind) and item != "" for item in items):
        count = f"at most {max_length} " if max_length < math.inf else "" if may_be_empty else "one or more "
        what = "strings, none of them empty" if kind is str else "token ids"
        form = "a string or a list" if name == "stop" else "a list"
        raise RequestError(f"{name} must be {form} of {count}{what}, not {given!r:.80}")
    return tuple(items if kind is str else map(int, items))


def as_processors(given: Any) -> tuple[Any, ...]:
    """Checks logits processors, and returns them as a tuple.

    The tuple must be hashable, as a program is compiled for each tuple and looked up by its hash.
    """
    functions = () if given is None else [given] if callable(given) else given
    if not isinstance(functions, Sequence) or not all(map(callable, functions)):
        raise RequestError(f"logits_processors must be a list of functions, not {given!r:.80}")
    try:
        hash(chain := tuple(functions))
    except TypeError as error:
        raise RequestError(f"a logits processor cannot be hashed ({error}); call it from a plain function") from None
    return chain


def params_per_sample(params: SamplingParams, count: int) -> list[SamplingParams]:
    """Copies `params` for each of a prompt's samples. If there is a seed, each copy gets a different one."""
    if params.seed is None:
        return [with_seed(params, None) for _ in range(count)]
    return [with_seed(params, (int(params.seed) + index * _SEED_STRIDE) % 2**64) for index in range(count)]


def with_seed(params: SamplingParams, seed: int | None) -> SamplingParams:
    seeded = copy.copy(params)  # `replace` would copy a large schema too
    object.__setattr__(seeded, "seed", seed)
    return seeded


def _as_schema(given: Any) -> dict[str, Any]:
    """Converts a dict, JSON text or a pydantic class to a JSON schema in a new dict."""
    try:
        schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        schema = json.loads(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"json_schema must be a JSON object or a pydantic class: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError(f"json_schema must be a JSON object or a pydantic class, not {given!r:.80}")
    return _unwrap_openai_schema(schema)


def _unwrap_openai_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Strips the wrappers of OpenAI's API, if present: an object with the schema's name, inside a response format."""
    if schema.get("type") == "json_schema":
        schema = schema["json_schema"] if isinstance(schema.get("json_schema"), dict) else schema
    is_format = schema.get("type", "json_schema") == "json_schema"
    is_wrapper = is_format and schema.keys() <= {"type", "name", "description", "strict", "schema"}
    return schema["schema"] if is_wrapper and isinstance(schema.get("schema"), dict) else schema


def within_bounds(name: str, values: Any) -> Any:
    """Tests values against the bounds of the setting `name`, elementwise. For traced values, which cannot raise."""
    return _RULES[name][1](values)


def check_sampling_value(name: str, value: object) -> None:
    kind, within, bounds = _RULES[name]
    if isinstance(value, bool) or not isinstance(value, kind) or not within(value):
        raise RequestError(f"{name} must be {bounds}, not {value!r}")


def merge_with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the user's settings over the model's defaults.

    The two `logit_bias` dicts are merged too, as the model's bias is how it suppresses tokens.
    """
    settings = {**defaults, **given}
    if isinstance(given.get("logit_bias"), Mapping) and "logit_bias" in defaults:
        settings["logit_bias"] = {**defaults["logit_bias"], **given["logit_bias"]}
    return settings


def describe_sampling_defaults(settings: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{name} {value!r:.80}" for name, value in settings.items())
    return f"Sampling defaults from generation_config.json: {listed}"


def read_sampling_defaults(source: Source) -> dict[str, Any]:
    """The sampling settings that generation_config.json states, as fields of `SamplingParams`."""
    stated = source.read_json("generation_config.json", optional=True)
    settings = {name: stated[name] for name in _SETTINGS if stated.get(name) is not None}
    if settings.get("top_k") == -1:  # vLLM's spelling of off
        settings["top_k"] = 0
    if stated.get("do_sample") is False:
        settings["temperature"] = 0.0
    elif stated.get("do_sample") or settings.keys() & {"top_k", "top_p", "min_p"}:
        settings = {"temperature": 1.0} | settings
    if stops := stated.get("stop_strings"):
        settings["stop"] = [stops] if isinstance(stops, str) else stops
    if unsupported := [name for name, off in _UNSUPPORTED_SETTINGS.items() if stated.get(name) not in (None, off)]:
        logger.warning("jaxinfer cannot apply these settings of generation_config.json: %s", ", ".join(unsupported))
    try:
        if suppressed_tokens := stated.get("suppress_tokens"):
            settings["logit_bias"] = dict.fromkeys(suppressed_tokens, -_LARGE)
        SamplingParams(**settings)
    except (RequestError, TypeError) as error:
        raise ModelError(f"generation_config.json of {source.name}: {error}") from None
    return settings
