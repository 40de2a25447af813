"""Builds a prompt from a row's cells."""

import string
from collections.abc import Mapping
from typing import Any

from jaxinfer.batch.cells import as_text
from jaxinfer.errors import RequestError
from jaxinfer.inputs.tables import column_key

_ADVICE = "write a column as {name}, and a brace of the text's own as {{ or }}"


class Template:
    """A text with columns' names in braces. A name is only looked up, and a cell's text is never a template."""

    def __init__(self, text: str) -> None:
        try:
            pieces = list(string.Formatter().parse(text))
        except ValueError as error:
            raise RequestError(f"the template cannot be read ({error}); {_ADVICE}") from None
        for _, name, format_spec, conversion in pieces:
            if name is not None and (not name.strip() or format_spec or conversion):
                raise RequestError(f"the template has braces around more or less than a name, at {name!r}; {_ADVICE}")
        self._pieces = [(literal, name) for literal, name, _, _ in pieces]
        self.columns = list(dict.fromkeys(name for _, name in self._pieces if name is not None))

    def parts(self, cells: Mapping[str, Any]) -> list[tuple[str, str]]:
        """Pairs of the template's own text, and the text of the cell after it. An empty cell adds nothing."""
        texts = {name: _text_of(name, cells) for name in self.columns}
        if texts and not any(texts.values()):
            raise RequestError(f"the row has nothing in {', '.join(map(repr, texts))}")
        return [(literal, "" if name is None else texts[name]) for literal, name in self._pieces]

    def fill(self, cells: Mapping[str, Any]) -> str:
        return "".join(literal + text for literal, text in self.parts(cells))


def _text_of(name: str, cells: Mapping[str, Any]) -> str:
    found = [name] if name in cells else [key for key in cells if column_key(key) == column_key(name)]
    if len(found) > 1:
        raise RequestError(f"the template's {name!r} could be {found[0]!r} or {found[1]!r}")
    return as_text(cells[found[0]]) if found else ""
