"""How a request is sampled, and when it ends."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from jaxinfer.decode.limits import check_sampling_value
from jaxinfer.defaults import DEFAULT_MAX_TOKENS
from jaxinfer.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Penalties apply first, then the temperature, top-k, top-p and min-p. No value here compiles anything.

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

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.name not in ("seed", "stop"):
                check_sampling_value(field.name, getattr(self, field.name))
        if self.seed is not None:
            check_sampling_value("seed", self.seed)
        stop = [self.stop] if isinstance(self.stop, str) else () if self.stop is None else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise RequestError(f"stop must be a string or a list of strings, none of them empty, not {self.stop!r}")
        object.__setattr__(self, "stop", tuple(stop))
