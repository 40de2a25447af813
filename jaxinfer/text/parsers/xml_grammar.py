"""The grammar of a call's parameters in Qwen's XML. A string is written bare, and any other value as JSON."""

import json
import re
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.grammar import ANY_TEXT, GrammarBuilder
from jaxinfer.text.parsers.call_format import Function
from jaxinfer.text.schema.flatten import NotFlat, Plain, flattened, patterns_of
from jaxinfer.text.schema.lark import JsonGrammar, properties_and_required, without
from jaxinfer.text.schema.members import Member, members_grammar
from jaxinfer.text.schema.patterns import as_whole_match
from jaxinfer.text.schema.reading import KEYWORDS_BY_TYPE, TYPES, listed_values, types_of

PARAMETER = "<parameter="
END_PARAMETER = "</parameter>"
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # which the templates write

_CLOSING = f"\n{END_PARAMETER}"
# The keywords that XML's rules lack at the top of a schema.
UNSUPPORTED = KEYWORDS_BY_TYPE["object"] - {"properties", "required", "additionalProperties"} | {"enum", "const"}


def _without_closing_tag() -> str:
    """Any text in which no line begins with the tag. llguidance runs out of fuel on a plain negation."""
    line = ""
    for letter in reversed(END_PARAMETER):
        spelled = re.escape(letter).replace("/", r"\/")
        same_start = f"|{spelled}{line}" if line else ""
        line = rf"([^\n{spelled}][^\n]*{same_start})?"
    return rf"/[^\n]*(\n{line})*/"


def parameters_grammar(builder: GrammarBuilder, function: Function) -> str:
    return _Parameters(builder, function).whole()


class _Parameters:
    def __init__(self, builder: GrammarBuilder, function: Function) -> None:
        self._builder = builder
        self._function = function
        self._json = JsonGrammar(builder, function.parameters, f"the parameters of {function.name}", any_order=True)
        self._closing = builder.literal(_CLOSING)

    def whole(self) -> str:
        self._check_name(self._function.name)
        objects = [plain for plain in self._alternatives(self._json.root) if "object" in types_of(plain)]
        if not (options := [option for plain in objects if (option := self._object(plain))]):
            raise self._builder.refusal(f"the parameters of {self._function.name}", "no value fits them")
        return f"({' | '.join(options)})"

    def _object(self, plain: Plain) -> str | None:
        if unsupported := plain.keys() & UNSUPPORTED:
            self._refuse_if_strict(min(unsupported))
        if "patternProperties" in plain:
            plain = plain | {"additionalProperties": True}
        schemas, required = properties_and_required(plain)
        members = []
        for name, schema in schemas.items():
            self._check_name(name)
            if value := self._value(schema):
                members.append(Member(f'{self._opening(name)} {value} "\\n"', name in required))
            elif name in required:
                return None
        # A model knows of no parameter but those listed, unless the schema speaks of others.
        other = self._value(plain.get("additionalProperties", "properties" not in plain))
        if other:
            any_opening = without(rf"/{PARAMETER}[^>\n]+>\n/", list(map(self._opening, schemas)))
            other = f'{self._builder.terminal(any_opening)} {other} "\\n"'
        return members_grammar(self._builder, members, other, "", any_order=True)

    def _opening(self, name: str) -> str:
        return self._builder.literal(f"{PARAMETER}{name}>\n")

    def _value(self, schema: Any) -> str | None:
        """With its closing tag. None if no value fits."""
        texts = []
        others = []
        alternatives = self._alternatives(schema)
        for plain in alternatives:
            if plain.keys() & {"enum", "const"}:
                values = self._json.values_listed_in(plain)
                texts += [json.dumps(text) for text in values if isinstance(text, str) and _CLOSING not in text]
            else:
                values = [value for value in PYTHON_CONSTANTS.values() if _type_name(value) in types_of(plain)]
                texts += self._string(plain) if "string" in types_of(plain) else []
            others += [json.dumps(name) for name, value in PYTHON_CONSTANTS.items() if any(v is value for v in values)]
            others += self._json.options(plain, TYPES - {"string"})
        options = []
        if ANY_TEXT in texts:
            options.append(self._builder.text_ending_in(_CLOSING))
        elif texts:
            # The lexer would read an array or an object as the start of a string, and so hold it to a string's limits.
            types = {name for plain in alternatives if not listed_values(plain) for name in types_of(plain)}
            no_bracket = r" & ~/[\[{](?s:.*)/" if types & {"array", "object"} else ""
            text = self._builder.terminal(f"({' | '.join(texts)}){no_bracket}")
            options.append(self._builder.rule(f"{text} {self._closing}", "[lazy]"))
        if others:
            options.append(f"({' | '.join(others)}) {self._closing}")
        return self._builder.rule(" | ".join(options)) if options else None

    def _string(self, plain: Plain) -> list[str]:
        """A value ends at the first closing tag that follows a valid string. No other closing tag may be in it."""
        least = plain.get("minLength", 0)
        most = plain.get("maxLength")
        patterns = [self._builder.pattern(as_whole_match(pattern)) for pattern in patterns_of(plain)]
        if most is not None and least > most:
            return []
        text = f"/(?s:.{{{least},{'' if most is None else most}}})/" if least or most is not None else ANY_TEXT
        return [" & ".join([*patterns, text, _without_closing_tag()]) if least or patterns else text]

    def _alternatives(self, schema: Any) -> list[Plain]:
        try:
            return flattened(schema, self._json.root)
        except NotFlat:
            self._refuse_if_strict("references or combinations that are too involved")
            return [{}]

    def _refuse_if_strict(self, cause: str) -> None:
        if self._function.strict:
            where = f"the parameters of {self._function.name} cannot be enforced in this model's XML"
            raise RequestError(f"{where}: they have {cause}")

    def _check_name(self, name: str) -> None:
        if ">" in name or "\n" in name:
            raise RequestError(f"this model's XML cannot hold the name {name!r:.80}")


def _type_name(constant: bool | None) -> str:
    return "null" if constant is None else "boolean"
