"""Finds a C++ compiler, and runs it."""

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from jaxinfer.errors import ModelError

_USUAL_NAMES = ("c++", "g++", "clang++")


class BuildError(ModelError):
    """The kernels cannot be compiled on this machine."""


@dataclass(frozen=True)
class Compiler:
    """A command that takes GCC's flags."""

    command: tuple[str, ...]

    @property
    def is_zig(self) -> bool:
        return any(Path(word).stem in ("zig", "ziglang") for word in self.command)

    @property
    def name(self) -> str:
        return "zig c++" if self.is_zig else self.command[0]

    def run(self, *arguments: str) -> str:
        if self.is_zig:  # it has its own names for Arm's architectures
            arguments = tuple(word.replace("-march=armv8.2-a", "-mcpu=generic+v8_2a") for word in arguments)
            arguments = "-g0", *arguments  # unasked, it writes debug information, which slows the build
        command = [*self.command, *arguments]
        # Zig would keep a growing cache in the home folder, which a container may not let it write to.
        with tempfile.TemporaryDirectory() as folder:
            environment = {"ZIG_GLOBAL_CACHE_DIR": folder, **os.environ}
            result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
            raise BuildError(f"{self.name} failed: {next((line for line in lines if 'error' in line), lines[0])}")
        return result.stdout

    def macros(self, *flags: str) -> str:
        """The macros that the compiler defines under these flags. They name both its version and its target."""
        return "\n".join(sorted(self.run(*flags, "-dM", "-E", "-x", "c++", os.devnull).splitlines()))

    def assemble(self, instruction: str, *flags: str) -> None:
        """Raises `BuildError` if the assembler does not know the instruction."""
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "instruction.s")
            source.write_text(f"{instruction}\n")
            self.run(*flags, "-c", str(source), "-o", str(source.with_suffix(".o")))


ZIG = Compiler((sys.executable, "-m", "ziglang", "c++"))


@functools.cache
def find_compiler() -> Compiler:
    """Returns $CXX, or else the system's compiler, or else Zig's."""
    if chosen := os.environ.get("CXX", "").strip():
        if not shutil.which((command := shlex.split(chosen))[0]):
            raise BuildError(f"no C++ compiler was found at CXX, which is {chosen}")
        return Compiler(tuple(command))
    candidates = [Compiler((name,)) for name in _USUAL_NAMES if shutil.which(name)]
    if importlib.util.find_spec("ziglang"):
        candidates.append(ZIG)
    cause = f"no C++ compiler was found (tried {', '.join(_USUAL_NAMES)})"
    for compiler in candidates:
        try:
            # A command may be too old, or lack C++'s headers. On a Mac without Xcode's tools, each is a stub.
            compiler.macros("-std=c++17", "-include", "optional")
            return compiler
        except BuildError as error:
            cause = str(error)
    raise BuildError(f"{cause}; install jaxinfer with its `compiler` extra, or install g++ or clang++")
