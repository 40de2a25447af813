"""The table from opcodes to the functions that execute them."""

import functools
import re
from typing import NamedTuple

from tests.gpu.ptx.faults import Fault

BLOCKED = object()  # a function returns this if its warpgroup must wait, and is called again later


class Definition(NamedTuple):
    pattern: re.Pattern
    run: object  # (warpgroup, instruction) -> None or BLOCKED
    registers_only: bool  # then its guard may differ between blocks that run in step


_DEFINITIONS = []


def instruction(pattern, *, registers_only=False):
    """Defines the opcodes that match the pattern in full, so an unknown modifier is an unknown instruction."""

    def define(run):
        _DEFINITIONS.append(Definition(re.compile(pattern.replace(".", r"\.")), run, registers_only))
        return run

    return define


@functools.cache
def look_up(opcode):
    for definition in _DEFINITIONS:
        if definition.pattern.fullmatch(opcode):
            return definition
    raise Fault(f"unknown instruction {opcode}")
