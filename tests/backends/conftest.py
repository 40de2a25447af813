from dataclasses import replace
from pathlib import Path

import pytest
import simde_py

from jaxinfer.backends.cpu.build import INSTRUCTION_SETS, InstructionSet, supported_instruction_sets
from jaxinfer.backends.cpu.compiler import ZIG
from jaxinfer.backends.cpu.route import NativeRoute
from jaxinfer.backends.gpu.xla import GpuRoute
from jaxinfer.backends.select import choose_route
from tests.marks import slow_unless

# Each instruction set takes half a minute to compile, and over a minute for emulation.
_QUICK = {supported_instruction_sets()[0].name}
NATIVE = [pytest.param(isa.name, marks=slow_unless(isa.name in _QUICK)) for isa in INSTRUCTION_SETS]
NATIVE.append("clang")


def route_named(name):
    """An instruction set that this CPU lacks runs through SIMDe's implementation of its intrinsics.

    "clang" is the CPU's fastest instruction set, as Zig's clang builds it.
    """
    if name == "clang":
        fastest = supported_instruction_sets()[0]
        return NativeRoute(replace(fastest, name=f"{fastest.name}-clang", compiler=ZIG))
    isa = next((isa for isa in INSTRUCTION_SETS if isa.name == name), None)
    if name == "xla-gpu":
        return GpuRoute()
    if isa is None:
        return choose_route(name)
    if isa in supported_instruction_sets():
        return NativeRoute(isa)
    includes = f"-I{Path(__file__).parent / 'emulated'}", f"-I{simde_py.get_include()}"
    return NativeRoute(InstructionSet(f"{name}-emulated", flags=(*isa.flags, *includes, "-O1", "-w", "-Wno-psabi")))


@pytest.fixture(scope="session", params=NATIVE)
def native(request):
    return route_named(request.param)


@pytest.fixture(scope="session", params=[*NATIVE, "xla", "xla-gpu", "pallas-interpret"])
def route(request):
    return route_named(request.param)
