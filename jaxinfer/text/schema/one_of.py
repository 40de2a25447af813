"""Makes a JSON Schema's `oneOf` enforceable.

A grammar cannot check that a value fits only one branch, so llguidance takes a `oneOf` only if it can prove that the
branches never overlap. Objects often differ in what they require. If each branch then leaves out a property that the
other requires, no value fits two, and `anyOf` will do. Some valid values are lost, and no invalid one is gained.
"""

from collections.abc import Mapping
from typing import Any

from jaxinfer.text.json_schema import as_list, follow_references, listed_values, map_schemas

_ANY_TYPE = {"object", "array", "string", "number", "boolean", "null"}
_MOST_BRANCHES = 100  # every pair is compared


def with_exclusive_branches(root: Mapping[str, Any]) -> dict[str, Any]:
    def rewrite(schema: Mapping[str, Any]) -> Mapping[str, Any]:
        branches = schema.get("oneOf")
        if not isinstance(branches, list) or len(branches) > _MOST_BRANCHES or "anyOf" in schema:
            return schema
        summaries = [_Branch(branch, schema, root) for branch in branches]
        narrowed = [
            summary.narrow_to_exclude([other for other in summaries if other is not summary]) for summary in summaries
        ]
        return (
            schema if None in narrowed else {key: schema[key] for key in schema if key != "oneOf"} | {"anyOf": narrowed}
        )

    return map_schemas(rewrite, root)


class _Branch:
    """What is certain of every value that fits one branch."""

    def __init__(self, given: Any, parent: Mapping[str, Any], root: Mapping[str, Any]) -> None:
        self._given = given
        self._root = root
        schema = _without_siblings(given, root)
        self._types = _types(schema) & _types(parent)
        self._values = _values(schema)
        self._required = [name for name in as_list(schema.get("required")) if isinstance(name, str)]
        self._parent_required = as_list(parent.get("required"))
        self._properties = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
        if self._types == _ANY_TYPE and (self._required or self._properties):
            self._written_types = {"object"}  # which is what such a branch means
        else:
            self._written_types = self._types

    def narrow_to_exclude(self, others: list["_Branch"]) -> Any:
        """Returns the branch's schema, narrowed so that its values fit no other branch. None if no way is found."""
        left_out = set()
        for other in others:
            if not (shared_types := self._written_types & other._types) or _are_disjoint(self._values, other._values):
                continue
            if shared_types != {"object"}:
                return None
            if any(_are_disjoint(self._values_of(name), other._values_of(name)) for name in self._required):
                continue
            if not (extra := [name for name in other._required if name not in self._required + self._parent_required]):
                return None
            # Prefer a property that this branch does not list.
            left_out.add(min(extra, key=self._properties.__contains__))
        narrowing: dict[str, Any] = {"type": "object"} if self._written_types != self._types else {}
        narrowing |= {"properties": dict.fromkeys(sorted(left_out), False)} if left_out else {}
        return {"allOf": [self._given, narrowing]} if narrowing else self._given

    def _values_of(self, name: str) -> list[Any] | None:
        return _values(_without_siblings(self._properties.get(name), self._root))


def _without_siblings(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follows a reference, and drops the keywords beside it, as older versions of JSON Schema ignore those keywords."""
    return follow_references(schema, root, keeps_siblings=False)


def _types(schema: Mapping[str, Any]) -> set[str]:
    stated = [schema["type"]] if isinstance(schema.get("type"), str) else as_list(schema.get("type"))
    return {"number" if type_name == "integer" else str(type_name) for type_name in stated} or _ANY_TYPE


def _values(schema: Mapping[str, Any]) -> list[Any] | None:
    return listed_values(schema) or None


def _are_disjoint(ours: list[Any] | None, theirs: list[Any] | None) -> bool:
    return ours is not None and theirs is not None and not any(value in theirs for value in ours)
