"""Decoding speed over a set of prompts."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from jaxinfer.outputs import Completion


@dataclass(frozen=True)
class Speed:
    """Decoding speed and acceptance, summed over requests. Tokens and time count from each request's first token."""

    requests: int = 0
    tokens: int = 0
    seconds: float = 0.0
    steps: int = 0
    ttft_s: float = 0.0
    draft_s: float = 0.0
    offered: Counter[int] = field(default_factory=Counter)  # by depth
    accepted: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, completion: Completion) -> "Speed":
        tokens = len(completion.token_ids) - 1
        stats = completion.stats
        seconds = tokens / stats.decode_tokens_per_s if tokens else 0.0
        offered, accepted = (Counter(dict(enumerate(x, 1))) for x in (stats.offered_by_depth, stats.accepted_by_depth))
        return cls(1, tokens, seconds, stats.steps, stats.ttft_s, stats.draft_share * seconds, offered, accepted)

    def __add__(self, other: "Speed") -> "Speed":
        return Speed(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def acceptance_by_depth(self) -> list[float]:
        return [self.accepted[depth] / offered for depth, offered in sorted(self.offered.items()) if offered]

    @property
    def draft_share(self) -> float:
        return self.draft_s / self.seconds if self.seconds else 0.0

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps if self.steps else 0.0

    @property
    def steps_per_s(self) -> float:
        return self.steps / self.seconds if self.seconds else 0.0

    @property
    def mean_ttft_s(self) -> float:
        return self.ttft_s / self.requests


def by_category(results: Iterable[tuple[str, Speed]]) -> dict[str, Speed]:
    """Sums the speeds by category, in order of appearance, and adds the total as "all"."""
    sums: dict[str, Speed] = {}
    total = Speed()
    for category, speed in results:
        total += speed
        if category != "all":
            sums[category] = sums.get(category, Speed()) + speed
    return sums | {"all": total}
