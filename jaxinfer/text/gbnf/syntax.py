"""Parses a grammar in GBNF."""

import re
import sys
from dataclasses import dataclass

from jaxinfer.errors import RequestError

_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_NAME = re.compile(r"[\w-]+")
_CHARACTER = re.compile(r"\\x([0-9a-fA-F]{2})|\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})|\\([trn\\\"\[\]-])|([^\\])")
_COUNTS = re.compile(r"[*+?]|\{\s*([0-9]{1,9})\s*(?:(,)\s*([0-9]{1,9})?\s*)?\}")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True, eq=False)
class Characters:
    """One character out of a set."""

    ranges: tuple[tuple[int, int], ...]  # inclusive ranges of code points
    is_negated: bool = False


@dataclass(frozen=True, eq=False)
class Reference:
    """The name of a rule."""

    name: str


@dataclass(frozen=True, eq=False)
class Series:
    """Its parts, one after another."""

    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Choice:
    """Any one of its parts."""

    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    """Its part, several times."""

    part: "Node"
    least: int
    most: int | None


Node = Characters | Reference | Series | Choice | Repeat


def parse_gbnf(text: str) -> dict[str, Node]:
    """Returns each rule's body by its name."""
    return _Parser(text).rules()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._referenced = {"root"}

    def rules(self) -> dict[str, Node]:
        rules = {}
        self._match(_SPACE_AND_LINES)
        while self._position < len(self._text):
            name = self._expect(_NAME, "a rule's name")[0]
            self._match(_SPACE)
            self._expect(re.compile("::="), "::=")
            rules[name] = self._choice(_SPACE)
            self._expect(re.compile(r"[\r\n]|\Z"), "the end of the line")
            self._match(_SPACE_AND_LINES)
        if missing := self._referenced - rules.keys():
            raise RequestError(f"the grammar has no rule {min(missing)!r:.80}")
        return rules

    def _choice(self, space: re.Pattern[str]) -> Node:
        options = [self._series(space)]
        while self._take("|"):
            options.append(self._series(space))
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def _series(self, space: re.Pattern[str]) -> Node:
        parts = []
        self._match(_SPACE_AND_LINES)
        while part := self._item():
            self._match(space)
            while counts := self._match(_COUNTS):
                part = self._repeat(part, counts)
                self._match(space)
            parts.append(part)
        return parts[0] if len(parts) == 1 else Series(tuple(parts))

    def _item(self) -> Node | None:
        if self._take('"'):
            letters = []
            while not self._take('"'):
                letters.append(self._character())
            return Series(tuple(Characters(((letter, letter),)) for letter in letters))
        if self._take("["):
            return self._character_class()
        if self._take("."):
            return Characters((), is_negated=True)
        if self._take("("):
            inside = self._choice(_SPACE_AND_LINES)
            self._expect(re.compile(r"\)"), ")")
            return inside
        if name := self._match(_NAME):
            self._referenced.add(name[0])
            return Reference(name[0])
        return None

    def _character_class(self) -> Characters:
        is_negated = self._take("^")
        ranges = []
        while not self._take("]"):
            first = self._character()
            is_range = not self._text.startswith("-]", self._position) and self._take("-")
            ranges.append((first, self._character() if is_range else first))
        return Characters(tuple(ranges), is_negated)

    def _character(self) -> int:
        found = self._expect(_CHARACTER, "a character or a known escape")
        if digits := found[1] or found[2] or found[3]:
            return min(int(digits, 16), sys.maxunicode)
        return ord(_ESCAPES.get(found[4], found[4]) if found[4] else found[5])

    def _repeat(self, part: Node, counts: re.Match[str]) -> Repeat:
        if counts[0] in _OPERATORS:
            return Repeat(part, *_OPERATORS[counts[0]])
        most = counts[3] if counts[2] else counts[1]
        return Repeat(part, int(counts[1]), None if most is None else int(most))

    def _take(self, text: str) -> bool:
        is_next = self._text.startswith(text, self._position)
        self._position += len(text) if is_next else 0
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._position):
            self._position = found.end()
        return found

    def _expect(self, pattern: re.Pattern[str], wanted: str) -> re.Match[str]:
        if found := self._match(pattern):
            return found
        line = self._text.count("\n", 0, self._position) + 1
        rest = self._text[self._position : self._position + 20]
        raise RequestError(f"the grammar is neither Lark nor GBNF: line {line} needs {wanted} at {rest!r}")
