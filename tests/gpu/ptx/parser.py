"""Reads the instructions of a PTX module with one entry."""

import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

from tests.gpu.ptx.faults import require
from tests.gpu.ptx.instruction_set import Definition, look_up

_TYPE = re.compile(r"pred|[bus]\d+|(f32|bf16|f16|e4m3)(x2)?")
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+):(?!:)|(?P<text>[^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>[\w.:]+)(?P<operands>.*)", re.DOTALL)
_OPERAND = re.compile(r"\[.*?\]|\{.*?\}|[^,\s]+", re.DOTALL)


class Address(NamedTuple):
    base: str | int
    offset: int


class TensorAddress(NamedTuple):
    tensor_map: str
    coordinates: list  # the fastest axis first


class Negated(NamedTuple):
    predicate: str


@dataclass
class Instruction:
    """An operand is a name, an integer that holds a constant's bits, a list of those, or one of the records above."""

    text: str
    guard: str | Negated | None
    opcode: str
    operands: list
    definition: Definition

    def __post_init__(self):
        self.name, *self.modifiers = self.opcode.split(".")
        self.types = [modifier for modifier in self.modifiers if _TYPE.fullmatch(modifier)]
        self.type = self.types[-1] if self.types else None


class Code(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]
    parameters: list[str]
    shared_symbols: list[str]


def parse(ptx):
    ptx = re.sub(r"//.*|^\s*\.loc\s.*", "", ptx, flags=re.MULTILINE)
    header, body = ptx[ptx.index(".entry") :].split("{", 1)
    parameters = re.findall(r"\w+_param_\d+", header)
    shared_symbols = re.findall(r"\.shared\s+\.align\s+\d+\s+\.b8\s+(\w+)", ptx)
    require(len(shared_symbols) <= 1, "only one array of shared memory is supported")

    statements, labels = _split_statements(body)
    instructions = [_parse_instruction(text, scopes) for text, scopes in statements]
    return Code(instructions, labels, parameters, shared_symbols)


def _split_statements(body):
    """Returns each instruction's text with the scopes around it, and the labels.

    Inline assembly repeats its names, each time in braces. So a scope maps the names that it declares to unique ones.
    """
    statements = []
    labels = {}
    scopes = [{}]
    numbers = itertools.count()
    for match in _STATEMENT.finditer(body):
        if match["brace"] == "{":
            scopes = [*scopes, {}]
        elif match["brace"] == "}":
            scopes = scopes[:-1]
            if not scopes:
                break
        elif label := match["label"]:
            scopes[-1][label] = f"{label}#{next(numbers)}"
            labels[scopes[-1][label]] = len(statements)
        elif declaration := re.match(r"\.reg\s*\.\w+\s+(.*)", match["text"]):
            for name in _OPERAND.findall(declaration[1]):
                scopes[-1][name] = f"%{name}#{next(numbers)}"
        elif not match["text"].startswith((".shared", ".pragma")):
            statements.append((match["text"], scopes))
    return statements, labels


def _parse_instruction(text, scopes):
    match = _INSTRUCTION.match(text)
    require(match, f"unknown statement {text}")
    guard = _parse_operand(match["guard"], scopes) if match["guard"] else None
    operands = [_parse_operand(operand, scopes) for operand in _OPERAND.findall(match["operands"])]
    return Instruction(" ".join(text.split()), guard, match["opcode"], operands, look_up(match["opcode"]))


def _parse_operand(text, scopes):
    text = text.strip()
    if text.startswith("["):
        inside = text[1:-1]
        if "," in inside:
            return TensorAddress(*(_parse_operand(part, scopes) for part in inside.split(",", 1)))
        base, _, offset = inside.partition("+")
        return Address(_parse_operand(base, scopes), int(offset or 0))
    if text.startswith("{") or "|" in text:
        return [_parse_operand(part, scopes) for part in re.split(r"[,|]", text.strip("{}"))]
    if text.startswith("!"):
        return Negated(_parse_operand(text[1:], scopes))
    if text.startswith("0f"):
        return int(text[2:], 16)
    if re.match(r"-?\d", text):
        return int(text.rstrip("U"), 0)
    return next((scope[text] for scope in reversed(scopes) if text in scope), text)
