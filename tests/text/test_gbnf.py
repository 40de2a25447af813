"""GBNF means what it does in llama.cpp: a grammar of characters, with no lexer. The oracle derives every sentence."""

import itertools
import random

import pytest

from jaxinfer.text.gbnf.lark import gbnf_as_lark
from tests.text.constraints import allows, constraint_for

LETTERS = "abc"
LONGEST = 5
TEXTS = ["".join(letters) for size in range(LONGEST + 1) for letters in itertools.product(LETTERS, repeat=size)]
JSON = r"""
root   ::= object  # a comment
value  ::= object | array | string | number | ("true" | "false" | "null") ws
object ::=
  "{" ws (
            string ":" ws value
    ("," ws string ":" ws value)*
  )? "}" ws
array  ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" ([^"\\] | "\\" ["\\n])* "\"" ws
number ::= "-"? [0-9]{1,16} ws
ws     ::= | " " | "\n" [ \t]{0,20}
"""


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first + second) <= LONGEST}


def random_expression(rng, depth):
    """Its GBNF, and a function from each rule's sentences to its own."""
    kind = rng.choice(["text", "class", "rule"] + ["series", "series", "choice", "repeat"] * depth)
    if kind == "rule":
        name = rng.choice(["root", "x", "X"])
        return name, lambda known: known[name]
    if kind in ("text", "class"):
        letters = "".join(rng.choices(LETTERS, k=rng.randint(1, 3)))
        return (f'"{letters}"', lambda _: {letters}) if kind == "text" else (f"[{letters}]", lambda _: set(letters))
    left, of_left = random_expression(rng, depth - 1)
    right, of_right = random_expression(rng, depth - 1)
    if kind == "series":
        return f"{left} {right}", lambda known: joined(of_left(known), of_right(known))
    if kind == "choice":
        return f"({left} | {right})", lambda known: of_left(known) | of_right(known)
    operator, least, most = rng.choice([("*", 0, LONGEST), ("+", 1, LONGEST), ("?", 0, 1), ("{1,2}", 1, 2)])

    def repeated(known):
        powers = itertools.accumulate([of_left(known)] * most, joined, initial={""})
        return set().union(*itertools.islice(powers, least, None))

    return f"({left}){operator}", repeated


@pytest.mark.parametrize("seed", range(60))
def test_a_random_grammar_allows_just_its_sentences(seed):
    rng = random.Random(seed)
    rules = {name: random_expression(rng, 2) for name in ("root", "x", "X")}
    known = {name: {"c"} for name in rules}
    earlier = None
    while known != earlier:
        earlier = known
        known = {name: {"c"} | derive(known) for name, (_, derive) in rules.items()}
    grammar = "\n".join(f'{name} ::= {text} | "c"' for name, (text, _) in rules.items())
    constraint = constraint_for("no tools", grammar=grammar)
    assert {text for text in TEXTS if allows(constraint, text)} == known["root"], grammar


@pytest.mark.parametrize(
    ("grammar", "sentences", "others"),
    [
        ('root ::= word "s" | "(" root ")"\nword ::= [a-z]+', ["cats", "((ss))"], ["s", "cat", "(cats"]),
        ('root ::= a | b\na ::= "GET" " /"\nb ::= "GET /"', ["GET /"], ["GET"]),
        ("root ::= .{2}", ["a\n", "é🙂"], ["a"]),
        (r'root ::= "\u00e9\x41\U0001F642" [&&~\-\]^/-]+', ["éA🙂&~-]^/"], ["éA🙂a"]),
        (r"root ::= [^\x00-\U0000FFFF] | [\uD800-\uE000]", ["🙂", "\ue000"], ["a"]),
        (JSON, ['{"a": [1, {"b\\n": true}]\n  }'], ['{"a": [1,]}']),
    ],
)
def test_a_grammar_accepts_just_its_sentences(grammar, sentences, others):
    constraint = constraint_for("no tools", grammar=grammar)
    assert [text for text in sentences + others if allows(constraint, text)] == sentences


def test_a_json_string_stays_one_lexeme_for_quick_masks():
    lines = gbnf_as_lark(JSON, with_lexemes=True).splitlines()
    (string,) = [line for line in lines if line.startswith("rule_4:")]
    assert string.removeprefix("rule_4: ").isidentifier()
