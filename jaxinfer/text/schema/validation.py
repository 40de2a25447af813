"""Validates a finished value with `jsonschema`, in case the masks let a wrong one through.

Schemas come from clients, so nothing here fetches a reference, and no schema takes exponential time.
"""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import llguidance

from jaxinfer.errors import first_line
from jaxinfer.text.json_schema import map_schemas


class Validator:
    """Checks values against one normalized schema, or against a part of it."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema = schema
        self._matchers: dict[str, llguidance.LLMatcher] = {}

    def fault_in_text(self, text: str) -> str | None:
        """Why the text is not JSON that fits the schema. None if it is."""
        try:
            return self.fault(json.loads(text, parse_constant=int))  # `int` refuses NaN and Infinity
        except (ValueError, RecursionError) as error:
            return f"it is not JSON: {first_line(error)}"

    def fault(self, value: Any) -> str | None:
        """Why the value does not fit the schema. None if it fits."""
        try:
            error = next(self._new_validator().iter_errors(value), None)
        except Exception as failure:  # a faulty schema makes jsonschema raise almost anything
            return f"it could not be validated: {first_line(failure)}"
        return None if error is None else f"at {error.json_path:.100}, {error.message:.200}"

    def filter_valid(self, values: Sequence[Any], part: Any) -> list[Any]:
        """Returns the values that fit `part`, which is a part of the schema."""
        validator = self._new_validator().evolve(schema=_without_version(part))
        try:
            return list(filter(validator.is_valid, values))
        except Exception:
            return []

    def _new_validator(self) -> Any:
        import jsonschema  # it takes 50 ms
        import referencing

        base_class = jsonschema.validators.validator_for(self._schema, jsonschema.Draft202012Validator)
        invalid = jsonschema.ValidationError
        verdicts = dict[tuple[int, int], Any]()

        def reference(validator: Any, target: str, value: Any, schema: Any) -> Iterator[Any]:
            """Checks `$ref` and caches the verdict.

            Without the cache, each branch of a recursive `anyOf` would walk the whole value.
            """
            if (key := (id(schema), id(value))) not in verdicts:
                verdicts[key] = invalid("the references form a cycle")
                verdicts[key] = next(base_class.VALIDATORS["$ref"](validator, target, value, schema), None)
            if error := verdicts[key]:
                yield invalid(error.message, path=error.path)

        def pattern(validator: Any, regex: str, value: Any, schema: Any) -> Iterator[Any]:
            if isinstance(value, str) and not self.matches(regex, value):
                yield invalid(f"{value!r:.80} does not match {regex!r:.80}")

        def pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[Any]:
            for name in value if isinstance(value, dict) else ():
                for regex in (regex for regex in patterns if self.matches(regex, name)):
                    yield from validator.descend(value[name], patterns[regex], path=name)

        def additional_properties(validator: Any, others: Any, value: Any, schema: Any) -> Iterator[Any]:
            for name in value.keys() - schema.get("properties", {}).keys() if isinstance(value, dict) else ():
                if not any(self.matches(regex, name) for regex in schema.get("patternProperties", ())):
                    yield from validator.descend(value[name], others, path=name)

        def multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Any]:
            """Checks `multipleOf` in decimal, as in binary 0.07 is no multiple of 0.01."""
            if validator.is_type(value, "number") and step and Fraction(str(value)) % Fraction(str(step)):
                yield invalid(f"{value} is not a multiple of {step}")

        def items(validator: Any, given: Any, value: Any, schema: Any) -> Iterator[Any]:
            """Checks `items`. Schemas write a tuple in the old way or the new, whatever version they name."""
            source = jsonschema.Draft7Validator if isinstance(given, list) else jsonschema.Draft202012Validator
            return source.VALIDATORS["items"](validator, given, value, schema)

        keywords = {"$ref": reference, "pattern": pattern, "multipleOf": multiple_of, "items": items}
        keywords |= {"patternProperties": pattern_properties, "additionalProperties": additional_properties}
        newer = ("const", "prefixItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
        keywords |= {name: jsonschema.Draft202012Validator.VALIDATORS[name] for name in newer}
        return jsonschema.validators.extend(base_class, keywords)(self._bare_schema, registry=referencing.Registry())

    @functools.cached_property
    def _bare_schema(self) -> Any:
        return _without_version(self._schema)

    def matches(self, regex: str, text: str) -> bool:
        """Whether the regex matches the text, by Rust's engine, which takes linear time and agrees with the masks."""
        if regex not in self._matchers:
            grammar = llguidance.LLMatcher.grammar_from_json_schema({"type": "string", "pattern": regex})
            self._matchers[regex] = llguidance.LLMatcher(_byte_tokenizer(), grammar, log_level=0)
        data = json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f").encode()
        return self._matchers[regex].deep_copy().try_consume_tokens(list(data)) == len(data)


def _without_version(schema: Any) -> Any:
    """Removes every `$schema`, at which jsonschema would go back to that version's own keyword checks."""
    return map_schemas(lambda inner: {key: value for key, value in inner.items() if key != "$schema"}, schema)


@functools.cache
def _byte_tokenizer() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
