"""Reasoning efforts, of which each chat template takes only some."""

from collections.abc import Collection

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
HARMONY_EFFORTS = ("low", "medium", "high")  # gpt-oss's template writes any word, and the model knows these


def nearest_effort(effort: str, known: Collection[str]) -> str:
    """The nearest of the `known` efforts, and the higher of two that are as near. Only "none" gives "none"."""
    if effort in known:
        return effort
    highest_first = [level for level in reversed(EFFORTS) if level in known and level != "none"]
    return min(highest_first, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default=effort)
