"""The rules for an object's members: in their order, or in any order."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxinfer.text.grammar import GrammarBuilder

_STATE_BITS = 64  # in a rule's parameter


class Member(NamedTuple):
    """A property of an object, or a parameter of a call."""

    expression: str
    is_required: bool


def members_grammar(
    builder: GrammarBuilder, members: Sequence[Member], other: str | None, separator: str, *, any_order: bool
) -> str:
    """Each member at most once, and `other` any number of times, with separators between them.

    If all the members are required, they keep their order even with `any_order`, as none can be lost.
    """
    required = sum(member.is_required for member in members)
    if any_order and required < len(members) and required <= _STATE_BITS:
        return _in_any_order(builder, members, other, separator)
    return _in_order(builder, members, other, separator)


def _in_order(builder: GrammarBuilder, members: Sequence[Member], other: str | None, separator: str) -> str:
    """The first to be written has no separator before it. It is the first required member, or one before that."""

    def later(member: Member) -> str:
        return f"({separator} {member.expression})" + ("" if member.is_required else "?")

    count = next((index + 1 for index, member in enumerate(members) if member.is_required), len(members))
    others = f"({separator} {other})*" if other else '""'
    rest = builder.rule(" ".join([*map(later, members[count:]), others]))
    options = []
    if not any(member.is_required for member in members):
        options = ['""', f"{other} {rest}"] if other else ['""']
    for member in reversed(members[:count]):  # so llguidance knows each rule when it meets it, and does not recurse
        options.append(f"{member.expression} {rest}")
        rest = builder.rule(f"{later(member)} {rest}")
    return builder.rule(" | ".join(options))


def _in_any_order(builder: GrammarBuilder, members: Sequence[Member], other: str | None, separator: str) -> str:
    """The rules have a parameter, with a bit for each member that has come. Members past the last bit may repeat."""
    expressions = [member.expression for member in sorted(members, key=lambda member: not member.is_required)]
    counted, uncounted = expressions[:_STATE_BITS], expressions[_STATE_BITS:] + ([other] if other else [])
    required = sum(member.is_required for member in members)
    end = f'"" %if is_ones([0:{required}])' if required else '""'
    first, rest = builder.new_name(), builder.new_name()
    for name, before in ((first, ""), (rest, separator)):
        options = [
            f"{before} {member} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(counted)
        ]
        options += [f"{before} {member} {rest}::_" for member in uncounted]
        builder.define(f"{name}::_", "\n | ".join([*options, end]))
    return f"{first}::0"
