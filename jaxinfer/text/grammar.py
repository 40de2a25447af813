"""Builds a grammar for llguidance, in its dialect of Lark, from schemas, regular expressions and literal text."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from jaxinfer.errors import RequestError, first_line
from jaxinfer.text.grammar_trial import check_compiles_safely
from jaxinfer.text.json_schema import without_annotations
from jaxinfer.text.one_of import with_exclusive_branches
from jaxinfer.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # or an error would quote the reply so far

# JSON on one line, as chat templates write it. Given free whitespace, a small model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GrammarBuilder:
    """Collects rules and subgrammars. Each method returns an expression, and `finish` takes the one for the whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._rules: list[str] = []
        self._subgrammars: list[dict[str, Any]] = []
        self._described: list[tuple[str, dict[str, Any]]] = []

    def rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def literal(self, text: str) -> str:
        """Exactly that text, whatever it spells. Names that come from users go through this."""
        return json.dumps(text)

    def text(self, text: str) -> str:
        """A part of a format, in which a control token's spelling stands for the token."""
        parts = self.tokenizer.split_at_controls(text)
        joined = " ".join(f"<[{one}]>" if isinstance(one, int) else self.literal(one) for one in parts)
        return f"({joined})" if parts else ""

    def text_ending_in(self, tag: str) -> str:
        """Any text, up to and including the first `tag`."""
        if any(isinstance(one, int) for one in self.tokenizer.split_at_controls(tag)):
            return f"({ANY_TEXT} {self.text(tag)})"
        return self.rule(f"{ANY_TEXT} {json.dumps(tag)}", "[lazy]")

    def json(self, schema: Mapping[str, Any], description: str) -> str:
        styled = _styled(schema)
        if '"oneOf"' in json.dumps(styled) and "oneOf" in _fault({"json_schema": styled}, description):
            styled = with_exclusive_branches(styled)
        return self._subgrammar({"json_schema": styled}, description)

    def json_if_possible(self, schema: Mapping[str, Any], description: str, otherwise: Mapping[str, Any]) -> str:
        """Enforces what it can of the schema: the keywords that are supported, or failing that, `otherwise`."""
        lenient = {"json_schema": _styled(schema, lenient=True)}
        return self._subgrammar(
            {"json_schema": _styled(otherwise)} if _fault(lenient, description) else lenient, description
        )

    def regex(self, pattern: str) -> str:
        escaped = llguidance.regex_to_lark(pattern, "d")  # with \d for the ASCII digits alone
        return self._subgrammar({"lark_grammar": f"start: /{escaped}/"}, "the regex")

    def choices(self, choices: Sequence[str]) -> str:
        lark = "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choices))
        return self._subgrammar({"lark_grammar": lark}, "the choices")

    def lark_or_gbnf(self, grammar: str) -> str:
        try:
            lark = any_to_lark(grammar)
        except Exception as error:  # the converter raises nothing narrower
            raise RequestError(f"the grammar is neither Lark nor GBNF: {first_line(error)}") from None
        return self._subgrammar({"lark_grammar": lark}, "the grammar")

    def finish(self, expression: str) -> str:
        top = {"lark_grammar": "\n".join([f"start: {expression}", *self._rules])}
        return json.dumps({"grammars": [top, *self._subgrammars]})

    def explain(self, error: str) -> RequestError:
        """For a grammar that failed to compile: names the first part that fails alone."""
        faults = ((description, _fault(part, description)) for description, part in self._described)
        description, fault = next((pair for pair in faults if pair[1]), ("the constraint", error))
        fault = re.sub("oneOf constraints are not supported.*?with anyOf", "its oneOf may overlap; use anyOf", fault)
        return RequestError(f"{description} cannot be enforced: {' '.join(fault.split()):.300}")

    def _subgrammar(self, grammar: dict[str, Any], description: str) -> str:
        check_compiles_safely(json.dumps({"grammars": [grammar]}), description)
        name = f"part_{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, **grammar})
        self._described.append((description, grammar))
        return self.rule(f"@{name}")


def _styled(schema: Mapping[str, Any], **options: bool) -> dict[str, Any]:
    own = schema.get("x-guidance")
    return without_annotations(schema) | {"x-guidance": _JSON_STYLE | options | (own if isinstance(own, dict) else {})}


def _fault(grammar: Mapping[str, Any], description: str) -> str:
    check_compiles_safely(text := json.dumps({"grammars": [grammar]}), description)
    return llguidance.LLMatcher.validate_grammar(text, limits=LIMITS)
