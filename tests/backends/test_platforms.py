"""The kernels on machines other than this one: with many cores, with Arm's instructions, and on other systems."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from jaxinfer.backends.cpu.build import INSTRUCTION_SETS, SOURCES, build_library, kernel_names, layouts_flag
from jaxinfer.backends.cpu.compiler import ZIG, Compiler
from jaxinfer.quant.formats import INT8, LAYOUTS

ISAS = {isa.name: isa for isa in INSTRUCTION_SETS}
GCC = Compiler(("g++",))
ARM_COMPILERS = {
    "gcc": Compiler(("aarch64-linux-gnu-g++", "-static")),
    "clang": Compiler((*ZIG.command, "-target", "aarch64-linux-musl")),
}


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def build_standalone(path, compiler, isa, kinds, *flags):
    source = Path(__file__).with_name("standalone.cc")
    common = "-std=c++17", "-ffp-contract=off", "-pthread", f"-I{SOURCES}", layouts_flag(kinds)
    compiler.run(*common, *isa.all_flags, *flags, str(source), "-o", str(path))
    return path


def results(*command, threads=1, callers=1):
    process = subprocess.run([*command, str(threads), str(callers)], capture_output=True, timeout=600)
    assert process.returncode == 0, process.stderr.decode()[-4000:]
    values = np.frombuffer(process.stdout, np.float32).reshape(callers, -1)
    assert np.isfinite(values).all() and values.std() > 0.1
    return values


@needs("g++", "setarch")
def test_64_threads_and_several_callers_have_no_data_race_and_change_no_bit(tmp_path):
    program = build_standalone(tmp_path / "kernels", GCC, ISAS["portable"], [INT8], "-Og", "-fsanitize=thread")
    command = "setarch", "--addr-no-randomize", program  # ThreadSanitizer needs room at fixed addresses
    alone = results(*command)
    assert (results(*command, threads=64) == alone).all()
    assert (results(*command, threads=7, callers=3) == alone).all()


@pytest.fixture(scope="module")
def portable_results(tmp_path_factory):
    path = tmp_path_factory.mktemp("portable") / "kernels"
    return results(build_standalone(path, GCC, ISAS["portable"], LAYOUTS.values(), "-O1"))


@pytest.mark.slow
@needs("g++", "aarch64-linux-gnu-g++", "qemu-aarch64")
@pytest.mark.parametrize("compiler", ARM_COMPILERS)
def test_arm_code_gives_the_portable_results_and_i8mm_changes_no_bit(tmp_path, compiler, portable_results):
    def run(name, cpu):
        program = build_standalone(tmp_path / name, ARM_COMPILERS[compiler], ISAS[name], LAYOUTS.values(), "-O3")
        return results("qemu-aarch64", "-cpu", cpu, program, threads=3)

    dot_products = run("neon", "neoverse-n1")  # it has no i8mm
    np.testing.assert_allclose(dot_products, portable_results, atol=1e-5)
    assert (run("neon-i8mm", "max") == dot_products).all()


def exported_names(library):
    options = {b"MZ": ["llvm-readobj", "--coff-exports"], b"\x7fE": ["llvm-nm", "--dynamic", "--defined-only"]}
    command = options.get(library.read_bytes()[:2], ["llvm-nm", "--extern-only", "--defined-only"])
    words = subprocess.check_output([*command, library], text=True).split()
    return {word.removeprefix("_") for word in words}  # macOS adds the underscore


@pytest.mark.slow
@needs("llvm-nm", "llvm-readobj")
@pytest.mark.parametrize(
    ("target", "name"),
    [("aarch64-macos", "neon-i8mm"), ("aarch64-linux-gnu", "neon"), ("x86_64-windows-gnu", "avx2-vnni")],
)
def test_the_libraries_cross_compile_and_export_their_kernels(target, name):
    isa = replace(ISAS[name], name=f"{name}-{target}", compiler=Compiler((*ZIG.command, "-target", target)))
    for for_planes, kernels in {False: kernel_names(), True: ["planes_linear"]}.items():
        wanted = {f"jaxinfer_{kernel}" for kernel in (*kernels, "limit_threads", "helpers", "use_helpers")}
        assert wanted <= exported_names(build_library(isa, for_planes=for_planes))


def test_the_code_for_a_mac_compiles(tmp_path):
    """The small case of the test above: one format, and no linking."""
    from jax.ffi import include_dir

    flags = "-target", "aarch64-macos", "-std=c++17", "-O0", *ISAS["neon-i8mm"].all_flags, layouts_flag([INT8])
    ZIG.run(*flags, "-isystem", include_dir(), "-c", str(SOURCES / "bindings.cc"), "-o", str(tmp_path / "kernels.o"))
    assert b"_jaxinfer_zeros" in (tmp_path / "kernels.o").read_bytes()
