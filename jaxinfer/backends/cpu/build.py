"""Compiles the C++ kernels on first use, against the installed jaxlib, and keeps the result."""

import functools
import logging
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
from jaxlib.version import __version__ as jaxlib_version

from jaxinfer.backends.cpu.compiler import BuildError, Compiler, find_compiler
from jaxinfer.cache_files import read_cached, write_cached
from jaxinfer.digests import digest
from jaxinfer.hardware import cpu_flags
from jaxinfer.host import cache_folder
from jaxinfer.quant.formats import LAYOUTS, Format, Planes

logger = logging.getLogger(__name__)


SOURCES = Path(__file__).with_name("kernels")
COMMON_FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "-ffp-contract=off", "-shared", "-fPIC", "-fvisibility=hidden")


class Feature(NamedTuple):
    """A CPU feature that a build of the kernels needs."""

    macro: str  # the macro that the compiler defines for a CPU with the feature
    flag: str  # the compiler flag that turns the feature on
    system_names: tuple[str, ...]  # as `cpu_flags` has it, on Linux and on macOS
    instruction: str = ""  # one to try, if the system's assembler may be too old for its compiler, as on RHEL 9


@dataclass(frozen=True)
class InstructionSet:
    """One build of the C++ kernels, such as AVX2: the features that it needs, and its compiler flags."""

    name: str
    features: tuple[Feature, ...] = ()
    flags: tuple[str, ...] = ()
    compiler: Compiler | None = None  # by default, that of `find_compiler`

    @property
    def all_flags(self) -> tuple[str, ...]:
        return *self.flags, *(feature.flag for feature in self.features)


def _x86(*names: str) -> tuple[Feature, ...]:
    return tuple(Feature(f"__{name.upper()}__", f"-m{name}", (name,)) for name in names)


_AVX2 = _x86("avx2", "fma", "f16c")
_AVX512 = _AVX2 + _x86("avx512f", "avx512bw", "avx512dq", "avx512vl")
_VNNI = _AVX512 + _x86("avx512vnni")
_VNNI_FLAGS = ("-DJAXINFER_AVX512", "-DJAXINFER_VNNI")
_AVX_VNNI = Feature("__AVXVNNI__", "-mavxvnni", ("avxvnni",), "{vex} vpdpbusd %ymm0, %ymm1, %ymm2")
_DOT_PRODUCT = Feature("__ARM_FEATURE_DOTPROD", "-march=armv8.2-a+dotprod", ("asimddp", "featdotprod"))
_I8MM = Feature("__ARM_FEATURE_MATMUL_INT8", "-march=armv8.2-a+dotprod+i8mm", ("i8mm", "feati8mm"))

# Only a Zen 5 or later has both features. Older compilers do not know that CPU by name.
_ZEN_5_MACROS = {"__SSE4A__", "__AVX512VP2INTERSECT__"}

# Fastest first.
INSTRUCTION_SETS = (
    InstructionSet("avx512-bf16", _VNNI + _x86("avx512bf16"), (*_VNNI_FLAGS, "-DJAXINFER_AVX512_BF16")),
    InstructionSet("avx512-vnni", _VNNI, _VNNI_FLAGS),
    InstructionSet("avx512", _AVX512, ("-DJAXINFER_AVX512",)),
    InstructionSet("avx2-vnni", (*_AVX2, _AVX_VNNI), ("-DJAXINFER_AVX2", "-DJAXINFER_VNNI")),
    InstructionSet("avx2", _AVX2, ("-DJAXINFER_AVX2",)),
    InstructionSet("neon-i8mm", (_DOT_PRODUCT, _I8MM), ("-DJAXINFER_NEON", "-DJAXINFER_I8MM")),
    InstructionSet("neon", (_DOT_PRODUCT,), ("-DJAXINFER_NEON",)),
    InstructionSet("portable"),
)


def supported_instruction_sets() -> list[InstructionSet]:
    """Lists the instruction sets that both this CPU and its compiler have, fastest first."""
    return [isa for isa in _instruction_sets_of_cpu() if _can_compile(isa)]


def warn_if_slower(isa: InstructionSet) -> None:
    """Says so if the CPU could run a faster build than `isa`, or if `isa` is tuned for no CPU."""
    if isa != (fastest := _instruction_sets_of_cpu()[0]):
        message = "This CPU could run the faster %s kernels, but %s cannot build them; set CXX to a newer compiler"
        logger.warning(message, fastest.name, find_compiler().name)
    elif not isa.features:
        logger.warning("Using the slow portable kernels, as this CPU has neither AVX2 nor Arm's dot products")


def _instruction_sets_of_cpu() -> list[InstructionSet]:
    """The system is asked too, as a compiler may not know the CPU. Apple's clang never finds its dot products."""
    defined = _native_macros(find_compiler()).split()
    flags = cpu_flags()

    def has(feature: Feature) -> bool:
        return feature.macro in defined or not flags.isdisjoint(feature.system_names)

    return [isa for isa in INSTRUCTION_SETS if all(map(has, isa.features))]


@functools.cache
def _can_compile(isa: InstructionSet) -> bool:
    compiler = find_compiler()
    needed = {feature.macro for feature in isa.features}
    try:
        for feature in isa.features:
            if feature.instruction:
                compiler.assemble(feature.instruction, feature.flag)
        is_native = needed.issubset(_native_macros(compiler).split())
        return is_native or needed.issubset(compiler.macros(*isa.all_flags).split())
    except BuildError:
        return False


def build_library(isa: InstructionSet, *, for_planes: bool = False) -> Path:
    """Returns a shared library for `isa`, compiling it unless an earlier process has.

    One library has the matmul for the formats in planes, and the other has everything else.
    """
    compiler = isa.compiler or find_compiler()
    kinds = [kind for kind in LAYOUTS.values() if bool(kind.planes) == for_planes]
    source = SOURCES / ("bindings_planes.cc" if for_planes else "bindings.cc")
    flags = [*COMMON_FLAGS, layouts_flag(kinds), *isa.all_flags]
    if _ZEN_5_MACROS.issubset(_native_macros(compiler).split()):
        flags.append("-DJAXINFER_ZEN5")
    sources = [path.read_text() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cc")]
    # The macros name both the compiler's version and the CPU.
    key = digest((sources, flags, jaxlib_version, _native_macros(compiler)))
    library = cache_folder() / "kernels" / f"{isa.name}-{key}.so"
    if read_cached(library) is not None:
        return library

    purpose = " for GGUF" if for_planes else ""
    logger.info("Compiling the %s CPU kernels%s with %s; later runs reuse them", isa.name, purpose, compiler.name)
    try:
        with tempfile.TemporaryDirectory() as folder:
            fresh = Path(folder, library.name)
            compiler.run(*flags, "-isystem", jax.ffi.include_dir(), str(source), "-o", str(fresh))
            write_cached(library, fresh.read_bytes())
    except OSError as error:
        raise BuildError(f"cannot write to {library.parent} ({error.strerror}); set XDG_CACHE_HOME") from error
    return library


def layouts_flag(kinds: Iterable[Format]) -> str:
    """The formats to compile a matmul for, as `with_format` in kernels/quantized_linear.h takes them."""
    return f"-DJAXINFER_LAYOUTS={' '.join(map(_layout_macro, kinds))}"


def _layout_macro(kind: Format) -> str:
    planes = kind.planes or Planes((0,))
    low_width, high_width = (*planes.widths, 0)[:2]
    numbers = low_width, high_width, planes.offset, planes.table is not None, planes.vector, planes.signs
    factors = f"{kind.group}, {kind.scale}, {kind.has_minimums:d}, {kind.block}"
    return f'LAYOUT("{kind.layout}", {kind.element}, {factors}, {", ".join(f"{number:d}" for number in numbers)})'


def kernel_names() -> list[str]:
    return re.findall(r"^EXPORT\((\w+),", (SOURCES / "bindings.cc").read_text(), re.MULTILINE)


@functools.cache
def _native_macros(compiler: Compiler) -> str:
    try:
        return compiler.macros("-march=native")
    except BuildError:  # some Arm compilers lack that flag
        return compiler.macros()
