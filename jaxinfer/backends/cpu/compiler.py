"""Finds a C++ compiler, and runs it."""

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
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
        command = [*self.command, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode != 0:
            lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
            raise BuildError(f"{self.name} failed: {next((line for line in lines if 'error' in line), lines[0])}")
        return result.stdout

    def macros(self, *flags: str) -> str:
        """The macros that the compiler defines under these flags. They name both its version and its target."""
        return "\n".join(sorted(self.run(*flags, "-dM", "-E", "-x", "c++", os.devnull).splitlines()))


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
            compiler.macros()  # a Mac without Xcode's tools has these commands, and they fail
            return compiler
        except BuildError as error:
            cause = str(error)
    raise BuildError(f"{cause}; install jaxinfer with its `compiler` extra, or install g++ or clang++")
