"""Translates GBNF into llguidance's Lark.

GBNF has no lexer, so a lexeme for each character would keep its meaning. But masks are up to a hundred times quicker
inside a long lexeme. So each part that is regular starts as one lexeme, and is split only if it overlaps the next.
"""

import contextlib
import graphlib
import itertools
from collections.abc import Iterator, Mapping

from jaxinfer.text.gbnf.overlaps import TooLarge, find_overlapping_lexemes
from jaxinfer.text.gbnf.syntax import Characters, Choice, Node, Reference, Repeat, Series, parse_gbnf

_MOST_STEPS = 500_000  # of the search for overlaps: about half a second
_SURROGATES = range(0xD800, 0xE000)


def gbnf_as_lark(text: str, *, with_lexemes: bool) -> str:
    """Translates a GBNF grammar into Lark. Without `with_lexemes`, the meaning is the same, but masks are slower."""
    return _Translation(parse_gbnf(text), with_lexemes).lark()


class _Translation:
    def __init__(self, rules: Mapping[str, Node], with_lexemes: bool) -> None:
        self._rules = rules
        self._regular_rules = _regular_rules(rules) if with_lexemes else set()
        self._numbers = {name: number for number, name in enumerate(rules)}  # GBNF's names may differ only in case
        self._lexemes = self._choose_lexemes() if with_lexemes else set()
        self._terminals: list[str] = []

    def lark(self) -> str:
        lines = [f"start: rule_{self._numbers['root']}"]
        for name, body in self._rules.items():
            lines.append(f"rule_{self._numbers[name]}: {self._expression(body, in_lexeme=False)}")
            if name in self._regular_rules:
                lines.append(f"RULE_{self._numbers[name]}: {self._expression(body, in_lexeme=True)}")
        return "\n".join(lines + self._terminals)

    def _choose_lexemes(self) -> set[Node]:
        """Returns the nodes that each become one lexeme. Any character outside these nodes is a lexeme of its own."""
        if "root" in self._regular_rules:
            return {self._rules["root"]}
        lexemes = {part for body in self._rules.values() for part in self._largest_regular_parts(body)}
        steps = itertools.repeat(True, _MOST_STEPS)
        with contextlib.suppress(TooLarge, RecursionError):
            while too_long := find_overlapping_lexemes(self._rules, lexemes, steps):
                lexemes = (lexemes - too_long) | {part for lexeme in too_long for part in _parts(lexeme)}
            return lexemes
        return set()

    def _largest_regular_parts(self, node: Node) -> Iterator[Node]:
        if _references(node) <= self._regular_rules:
            yield node
        else:
            for part in _parts(node):
                yield from self._largest_regular_parts(part)

    def _expression(self, node: Node, *, in_lexeme: bool) -> str:
        if not in_lexeme and node in self._lexemes:
            name = f"LEXEME_{len(self._terminals)}"
            self._terminals.append(f"{name}: {self._expression(node, in_lexeme=True)}")
            return name
        parts = [self._expression(part, in_lexeme=in_lexeme) for part in _parts(node)]
        match node:
            case Characters():
                return _character_class(node)
            case Reference(name):
                return f"{'RULE' if in_lexeme else 'rule'}_{self._numbers[name]}"
            case Series(()) | Repeat(most=0):
                return '""'
            case Series():
                return f"({' '.join(parts)})"
            case Choice():
                return f"({' | '.join(parts)})"
            case Repeat(_, least, most):
                return f"({parts[0]}){{{least},{'' if most is None else most}}}"


def _parts(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Series | Choice):
        return node.parts
    return (node.part,) if isinstance(node, Repeat) else ()


def _references(node: Node) -> set[str]:
    return {node.name} if isinstance(node, Reference) else set().union(*map(_references, _parts(node)))


def _regular_rules(rules: Mapping[str, Node]) -> set[str]:
    """The names of the rules from which no chain of references leads into a cycle."""
    sorter = graphlib.TopologicalSorter({name: _references(body) for name, body in rules.items()})
    with contextlib.suppress(graphlib.CycleError):  # it still gives the rules that no cycle blocks
        sorter.prepare()
    regular: set[str] = set()
    while ready := sorter.get_ready():
        regular.update(ready)
        sorter.done(*ready)
    return regular


def _character_class(characters: Characters) -> str:
    """A regex for the set of characters, without surrogates: no text holds one, and a regex cannot name one."""
    ranges = [
        (_SURROGATES.stop if first in _SURROGATES else first, _SURROGATES.start - 1 if last in _SURROGATES else last)
        for first, last in characters.ranges
    ]
    inside = "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in ranges if first <= last)
    if not inside:
        return "/(?s:.)/" if characters.is_negated else r"/[^\x00-\x{10ffff}]/"
    return f"/[^{inside}]/" if characters.is_negated else f"/[{inside}]/"
