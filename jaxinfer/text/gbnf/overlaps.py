"""Finds the lexemes at whose ends llguidance's lexer could go wrong.

That lexer goes on with a lexeme for as long as it can, and never goes back. So it misreads a text in which a character
may either continue a lexeme or begin the next one. This looks for such a text in an automaton that has a state for each
character in the grammar. The automaton has no stack and no counts, so it may find too many overlaps, but misses none.
"""

import bisect
import itertools
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from jaxinfer.text.gbnf.syntax import Characters, Choice, Node, Reference, Repeat, Series


class TooLarge(Exception):
    """The search would take too long."""


@dataclass(eq=False)
class _State:
    lexeme: Node | None  # the lexeme that this state is inside
    characters: Characters | None = None  # this state must read one of these characters to go on
    following: list["_State"] = field(default_factory=list)


def find_overlapping_lexemes(
    rules: Mapping[str, Node], lexemes: Collection[Node], steps: Iterator[object]
) -> set[Node]:
    """Returns the lexemes in which some character may either continue the lexeme or begin the next one.

    `lexemes` are nodes of the rules. Each piece of work takes an item of `steps`, and `TooLarge` is raised when none is
    left.
    """
    return _Automaton(rules, lexemes, steps).find_overlapping_lexemes()


class _Automaton:
    def __init__(self, rules: Mapping[str, Node], lexemes: Collection[Node], steps: Iterator[object]) -> None:
        self._rules = rules
        self._lexemes = lexemes
        self._steps = steps
        self._readers: list[_State] = []
        self._ends = {name: (_State(None), _State(None)) for name in rules}  # each rule's entry and exit
        self._unbuilt = ["root"]
        self._seen = {"root"}
        while self._unbuilt:
            entry, exit = self._ends[name := self._unbuilt.pop()]
            self._add(rules[name], entry, None).following.append(exit)

    def find_overlapping_lexemes(self) -> set[Node]:
        """Returns the overlapping lexemes, found by visiting each set of states that some text leads to."""
        bits = _as_bits([state.characters for state in self._readers if state.characters])
        found: set[Node] = set()
        waiting = [frozenset([self._ends["root"][0]])]
        seen = set(waiting)
        while waiting:
            states = waiting.pop()
            continuing, beginning = self._next_readers(states)
            beginning_bits = 0
            for state in beginning:
                beginning_bits |= bits[state.characters]
            found |= {state.lexeme for state in continuing if state.lexeme and bits[state.characters] & beginning_bits}
            for after in self._by_character(continuing | beginning, bits):
                if after not in seen:
                    seen.add(after)
                    waiting.append(after)
        return found

    def _add(self, node: Node, before: _State, lexeme: Node | None) -> _State:
        """Adds the node's states after `before`, and returns the last state."""
        self._step()
        if lexeme is None and node in self._lexemes:
            self._add(node, before, node).following.append(after := _State(None))
            return after
        after = _State(lexeme)
        match node:
            case Characters():
                self._readers.append(reader := _State(lexeme, node, [after]))
                before.following.append(reader)
            case Reference(name) if lexeme is None:
                entry, exit = self._ends[name]
                before.following.append(entry)
                exit.following.append(after)
                if name not in self._seen:
                    self._seen.add(name)
                    self._unbuilt.append(name)
            case Reference(name):
                self._add(self._rules[name], before, lexeme).following.append(after)
            case Series(parts):
                for part in parts:
                    before = self._add(part, before, lexeme)
                before.following.append(after)
            case Choice(parts):
                for part in parts:
                    self._add(part, before, lexeme).following.append(after)
            case Repeat(part, least, most):
                before.following.append(start := _State(lexeme))
                end = self._add(part, start, lexeme)
                end.following += [after] if most == 1 else [after, start]
                start.following += [] if least else [after]
        return after

    def _next_readers(self, states: Collection[_State]) -> tuple[set[_State], set[_State]]:
        """The states that may read the next character: those within the same lexeme, and those in a new lexeme."""
        waiting = [(state, state.lexeme is None) for state in states]
        seen = set(waiting)
        continuing = set[_State]()
        beginning = set[_State]()
        while waiting:
            self._step()
            state, has_left = waiting.pop()
            if state.characters:
                (beginning if has_left else continuing).add(state)
                continue
            new = {(other, has_left or other.lexeme is None) for other in state.following} - seen
            seen |= new
            waiting += new
        return continuing, beginning

    def _by_character(self, readers: set[_State], bits: Mapping[Characters | None, int]) -> Iterator[frozenset[_State]]:
        """Yields the set of next states for each character that some of the `readers` can read."""
        groups: dict[int, list[_State]] = {-1: []}  # next states, by the bit mask of the characters that lead to them
        for reader in readers:
            for characters in list(groups):
                self._step()
                if shared := characters & bits[reader.characters]:
                    states = groups.pop(characters)
                    groups[shared] = states + reader.following
                    if characters != shared:
                        groups[characters & ~shared] = states
        return (frozenset(states) for states in groups.values() if states)

    def _step(self) -> None:
        if next(self._steps, None) is None:
            raise TooLarge


def _as_bits(sets: Collection[Characters]) -> dict[Characters | None, int]:
    """Returns a bit mask for each set of characters. A bit stands for a run of code points that no set divides."""
    edges = ((first, last + 1) for characters in sets for first, last in characters.ranges)
    starts = sorted({0, sys.maxunicode + 1, *itertools.chain(*edges)})
    bits: dict[Characters | None, int] = {}
    for characters in sets:
        inside = 0
        for first, last in characters.ranges:
            inside |= max((1 << bisect.bisect(starts, last)) - (1 << bisect.bisect_left(starts, first)), 0)
        bits[characters] = ~inside if characters.is_negated else inside
    return bits
