"""Whether to draft at all, where the mere room for a tree can cost more than its guesses gain."""

from dataclasses import dataclass

_START, _MOST = 4.0, 16.0
_INCOME = 0.03  # from each plain step, so that drafting is tried again; it bounds what a useless drafter can waste


@dataclass
class Allowance:
    """The time that drafting has saved and may still lose, in plain steps."""

    plain_step_s: float
    balance: float = _START

    @property
    def may_draft(self) -> bool:
        return self.balance > 0

    def book(self, tokens: float, seconds: float) -> None:
        """A run in which the average row gained that many tokens."""
        earned = tokens - seconds / self.plain_step_s if self.may_draft else _INCOME * tokens
        self.balance = min(self.balance + earned, _MOST)
