"""A request's sampling settings: their limits, and the defaults that a model recommends."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

from jaxinfer.defaults import DEFAULT_MAX_TOKENS, MAX_BIASED_TOKENS, MAX_TOP_LOGPROBS
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.hub import Source, open_source

logger = logging.getLogger(__name__)

_LARGE = 1e6  # far beyond any use, and far from overflowing float32
_INT32_MAX = 2**31 - 1

# Each value's kind, its test (which takes arrays too), and the same in words.
_RULES: dict[str, tuple[type, Callable[[Any], Any], str]] = {
    "max_tokens": (Integral, lambda n: n >= 1, "a whole number of at least 1"),
    "temperature": (Real, lambda x: (x >= 0) & (x <= _LARGE), "from 0 to 1e6"),
    "top_k": (Integral, lambda n: (n >= 0) & (n <= _INT32_MAX), f"a whole number from 0 (off) to {_INT32_MAX}"),
    "top_p": (Real, lambda x: (x > 0) & (x <= 1), "above 0 and at most 1"),
    "min_p": (Real, lambda x: (x >= 0) & (x <= 1), "from 0 to 1"),
    "repetition_penalty": (Real, lambda x: (x >= 1 / _LARGE) & (x <= _LARGE), "from 1e-6 to 1e6"),
    "frequency_penalty": (Real, lambda x: abs(x) <= _LARGE, "from -1e6 to 1e6"),
    "presence_penalty": (Real, lambda x: abs(x) <= _LARGE, "from -1e6 to 1e6"),
    "logit_bias": (Real, lambda x: abs(x) <= _LARGE, "from -1e6 to 1e6"),
    "top_logprobs": (Integral, lambda n: 0 <= n <= MAX_TOP_LOGPROBS, f"a whole number from 0 to {MAX_TOP_LOGPROBS}"),
    "seed": (Integral, lambda n: 0 <= n < 2**64, "a whole number from 0 to 2**64 - 1"),
}

_UNSUPPORTED_SETTINGS: dict[str, Any] = {  # each with its value for off
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")

if TYPE_CHECKING:
    from jaxinfer.llm import LLM


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How a request's tokens are sampled, and when it stops.

    Penalties and biases apply first, then the temperature, top-k, top-p and min-p.

    Attributes:
        max_tokens: the most tokens to generate. The context limit may come first.
        temperature: 0 is greedy.
        top_k: keeps the k likeliest tokens; 0 keeps all.
        top_p: keeps the fewest tokens whose probabilities add up to p.
        min_p: keeps tokens at least p times as likely as the likeliest.
        repetition_penalty: above 1, discourages any token of the prompt or the output.
        frequency_penalty: is taken off a token's logit for each time that it was generated.
        presence_penalty: is taken off once if the token was generated.
        seed: fixes the output, whatever the drafter and the batch. None draws a new one for each request.
        stop: one or more strings that end the output. The text is cut where the first begins.
        logit_bias: is added to the logits of up to 300 token ids.
        top_logprobs: how many of the likeliest tokens to report at each position, up to 20.
        prompt_logprobs: scores the prompt's tokens too. The prefix cache cannot supply those.
        speculative: False verifies no guesses for this request. The output is the same.
        cache_salt: only requests with the same one share cached pages, snapshots and what lookup has learned.
        ignore_eos: goes on past the model's end tokens, until `max_tokens` or a stop string.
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

    @classmethod
    def from_model(cls, model: "LLM | str | PathLike[str]", **overrides: Any) -> Self:
        """The sampling settings of the model's generation_config.json, with `overrides` on top."""
        if isinstance(model, str | PathLike):
            return cls(**read_sampling_defaults(open_source(model)) | overrides)
        return cls(**model.sampling_defaults | overrides)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("prompt_logprobs", "speculative", "ignore_eos"):
                if not isinstance(value, bool):
                    raise RequestError(f"{name} must be True or False, not {value!r}")
            elif name == "cache_salt":
                if not isinstance(value, str | None):
                    raise RequestError(f"cache_salt must be text, not {value!r:.80}")
            elif name not in ("stop", "logit_bias") and (name, value) != ("seed", None):
                check_sampling_value(name, value)
        self._settle_stop()
        self._settle_bias()

    def _settle_bias(self) -> None:
        if self.logit_bias is None:
            return
        if not isinstance(self.logit_bias, Mapping) or len(self.logit_bias) > MAX_BIASED_TOKENS:
            raise RequestError(
                f"logit_bias must be a dict of at most {MAX_BIASED_TOKENS} token ids, not {self.logit_bias!r:.80}"
            )
        for value in self.logit_bias.values():
            check_sampling_value("logit_bias", value)
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))

    def _settle_stop(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else () if self.stop is None else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise RequestError(f"stop must be a string or a list of strings, none of them empty, not {self.stop!r}")
        object.__setattr__(self, "stop", tuple(stop))


def within_bounds(name: str, values: Any) -> Any:
    """Whether values are valid, as an array: for traced values, which cannot raise."""
    return _RULES[name][1](values)


def check_sampling_value(name: str, value: object) -> None:
    kind, within, bounds = _RULES[name]
    if isinstance(value, bool) or not isinstance(value, kind) or not within(value):
        raise RequestError(f"{name} must be {bounds}, not {value!r}")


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
        if suppressed := stated.get("suppress_tokens"):
            settings["logit_bias"] = dict.fromkeys(suppressed, -_LARGE)
        SamplingParams(**settings)
    except (RequestError, TypeError) as error:
        raise ModelError(f"generation_config.json of {source.name}: {error}") from None
    return settings
