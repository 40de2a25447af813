"""OLMo 3's calls, which are lines of Python: `<function_calls>f(city="Oslo", days=2)</function_calls>`."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from jaxinfer.text.parsers.call_format import CallParser, Function
from jaxinfer.text.parsers.events import Arguments
from jaxinfer.text.parsers.reader import Parse, Reader, symbol

_OPENING = "<function_calls>"
_CLOSING = "</function_calls>"
_CLOSINGS = symbol(_CLOSING), _CLOSING
_CALL = re.compile(r"([\w.-]+)(\(.*\))")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class PythonCalls(CallParser):
    """Calls with keyword arguments whose values are literals, in Python or in JSON."""

    openings = symbol(_OPENING), _OPENING

    def parse(self, reader: Reader, functions: Mapping[str, Function]) -> Parse[None]:
        if not (yield from reader.take(*self.openings)):
            return
        text, closing = yield from reader.until(*_CLOSINGS)
        try:
            calls = [_parse_call(line.strip()) for line in text.split("\n") if line.strip()]
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return
        reader.consume(len(closing))
        for name, arguments in calls:
            reader.start_call(name)
            reader.emit(Arguments, arguments)
            reader.end_call()


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _parse_call(line: str) -> tuple[str, str]:
    """Returns the function's name, and its arguments as JSON. Nothing is run."""
    if not (found := _CALL.fullmatch(line)):
        raise ValueError(line)
    call: Any = _JsonConstants().visit(ast.parse(f"f{found[2]}", mode="eval").body)
    is_call = isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
    if not is_call or call.args or not all(keyword.arg for keyword in call.keywords):
        raise ValueError(line)
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return found[1], json.dumps(arguments, allow_nan=False)
