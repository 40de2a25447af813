"""The rules for an object's members: in their order, or in any order."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxinfer.text.grammar import GrammarBuilder

_STATE_BITS = 64  # in a rule's parameter


class Member(NamedTuple):
    """A property of an object, or a parameter of a call."""

    expression: str
    is_required: bool


class Counts(NamedTuple):
    """The minimum and maximum number of members in an object."""

    least: int = 0
    most: int | None = None


_ANY_COUNT = Counts()


def can_count(members: Sequence[Member], other: str | None, counts: Counts, *, any_order: bool) -> bool:
    """Whether `members_grammar` can enforce `counts`.

    Its rules count either the optional members or the repeats of `other`, but not both. The counts must also be
    reachable with these members.
    """
    required = sum(member.is_required for member in members)
    if counts.least <= required and counts.most is None:
        return True
    if counts.most is not None and counts.most < max(required, counts.least):
        return False
    if required == len(members):
        return other is not None or counts.least <= required
    return any_order and other is None and counts.least <= len(members) <= _STATE_BITS and counts.most is None


def members_grammar(
    builder: GrammarBuilder,
    members: Sequence[Member],
    other: str | None,
    separator: str,
    *,
    any_order: bool,
    counts: Counts = _ANY_COUNT,
) -> str:
    """Returns an expression for each member at most once, and `other` any number of times, with separators between.

    If all the members are required, they keep their order even with `any_order`, as the model cannot skip one.
    """
    required = sum(member.is_required for member in members)
    if any_order and required < len(members) and required <= _STATE_BITS:
        return _in_any_order(builder, members, other, separator, counts.least)
    most_others = None if counts.most is None else counts.most - required
    return _in_order(builder, members, other, separator, Counts(max(counts.least - required, 0), most_others))


def _in_order(
    builder: GrammarBuilder, members: Sequence[Member], other: str | None, separator: str, other_counts: Counts
) -> str:
    """Returns an expression for the members in their given order, and then the repeats of `other`.

    The first member written has no separator before it. That is the first required member, or an earlier optional one.
    """

    def after_separator(member: Member) -> str:
        return f"({separator} {member.expression})" + ("" if member.is_required else "?")

    def other_members(written: int) -> str:
        least, most = other_counts
        if other is None or most == written:
            return '""'
        return f"({separator} {other}){{{max(least - written, 0)},{'' if most is None else most - written}}}"

    possible_firsts = next((index + 1 for index, member in enumerate(members) if member.is_required), len(members))
    rest = builder.rule(" ".join([*map(after_separator, members[possible_firsts:]), other_members(0)]))
    options = []
    if not any(member.is_required for member in members):
        options += [] if other_counts.least else ['""']
        options += [f"{other} {other_members(1)}"] if other and other_counts.most != 0 else []
    # In reverse, so that llguidance has seen each rule before the rule is used, and does not recurse.
    for member in reversed(members[:possible_firsts]):
        options.append(f"{member.expression} {rest}")
        rest = builder.rule(f"{after_separator(member)} {rest}")
    return builder.rule(" | ".join(options))


def _in_any_order(
    builder: GrammarBuilder, members: Sequence[Member], other: str | None, separator: str, least: int
) -> str:
    """Returns an expression for the members in any order.

    The rules take a parameter, with a bit for each member that has been written. Members past the last bit may repeat.
    """
    expressions = [member.expression for member in sorted(members, key=lambda member: not member.is_required)]
    counted = expressions[:_STATE_BITS]
    uncounted = expressions[_STATE_BITS:] + ([other] if other else [])
    required = sum(member.is_required for member in members)
    may_end = f"bit_count_ge(_, {least})"
    if required:
        may_end = f"and({may_end}, is_ones([0:{required}]))"
    first = builder.new_name()
    rest = builder.new_name()
    for name, before in ((first, ""), (rest, separator)):
        options = [
            f"{before} {member} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(counted)
        ]
        options += [f"{before} {member} {rest}::_" for member in uncounted]
        builder.define(f"{name}::_", "\n | ".join([*options, f'"" %if {may_end}']))
    return f"{first}::0"
