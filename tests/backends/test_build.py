import os
import platform
import subprocess
import sys

import pytest

from jaxinfer import hardware, host
from jaxinfer.backends import select
from jaxinfer.backends.cpu import build, compiler
from jaxinfer.backends.cpu.build import INSTRUCTION_SETS, build_library
from jaxinfer.backends.select import available_routes, choose_route
from jaxinfer.errors import ModelError


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.slow
@pytest.mark.parametrize("isa", [isa for isa in INSTRUCTION_SETS if "neon" not in isa.name], ids=lambda isa: isa.name)
def test_every_instruction_set_compiles(isa):
    assert b"jaxinfer_quantized_linear" in build_library(isa).read_bytes()


@pytest.mark.parametrize("really_compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_processes_build_at_once(tmp_path, copying_compiler, really_compiles):
    command = [sys.executable, "-m", "jaxinfer", "info", "--route", "native"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "c++" if really_compiles else copying_compiler}
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert [path.suffix for path in (tmp_path / "jaxinfer" / "kernels").iterdir()] == [".so"]


def test_without_a_compiler_it_says_so_once_and_uses_xla():
    program = "from jaxinfer.backends.select import choose_route as choose; print(choose().name, choose().name)"
    result = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"CXX": "no-such-compiler"}, capture_output=True, text=True
    )
    assert result.stdout == "xla xla\n"
    assert result.stderr.count("no C++ compiler") == 1


@pytest.fixture
def only_commands(tmp_path, monkeypatch):
    """Leaves nothing on the path but the given shell scripts, and forgets what was found before."""

    def forget():
        for function in (compiler.find_compiler, build._native_macros, build._can_compile, hardware._sysctl):
            function.cache_clear()

    def install(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CXX", raising=False)
        forget()

    yield install
    forget()


def test_with_no_working_compiler_zig_s_is_taken_or_its_extra_is_named(only_commands, tmp_path, monkeypatch):
    only_commands(**{"c++": "echo 'xcode-select: error: no developer tools' >&2; exit 1"})
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(compiler.BuildError, match=r"no developer tools; .* `compiler` extra"):
        compiler.find_compiler()
    monkeypatch.delitem(sys.modules, "ziglang")
    (tmp_path / "ziglang.py").write_text("import sys; assert __name__ != '__main__' or sys.argv[1] == 'c++'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert compiler.find_compiler().name == "zig c++"


def test_zig_needs_no_home_folder(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "ZIG_GLOBAL_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert "__clang__" in compiler.ZIG.macros()


def test_a_compiler_that_is_too_old_is_passed_over(only_commands):
    only_commands(**{"c++": 'case "$*" in *c++17*) exit 1;; esac', "clang++": ""})
    assert compiler.find_compiler().name == "clang++"


def test_an_assembler_without_avx_vnni_leaves_avx2(only_commands, monkeypatch):
    macros = "echo __AVX2__ __FMA__ __F16C__ __AVXVNNI__"
    monkeypatch.setattr(hardware, "_cpu_info", lambda: "")
    only_commands(**{"c++": macros})
    assert build.supported_instruction_sets()[0].name == "avx2-vnni"
    only_commands(**{"c++": f'case "$*" in *instruction.s*) exit 1;; esac; {macros}'})
    assert build.supported_instruction_sets()[0].name == "avx2"


@pytest.mark.parametrize(("second_level", "cores"), [("Efficiency", 4), ("Performance", 10)])
def test_a_mac_is_asked_for_its_features_and_its_performance_cores(only_commands, monkeypatch, second_level, cores):
    """Like Apple's clang, this compiler has the dot products only if a flag names them."""
    listings = {
        "hw.optional": "hw.optional.arm.FEAT_DotProd: 1\nhw.optional.arm.FEAT_I8MM: 0",
        "hw": f"hw.perflevel0.logicalcpu: 4\nhw.perflevel1.logicalcpu: 6\nhw.perflevel1.name: {second_level}",
    }
    macros = 'case "$*" in *dotprod*) echo __ARM_FEATURE_DOTPROD __ARM_FEATURE_MATMUL_INT8;; esac'
    sysctl = "\n".join(f'[ "$1" != {prefix} ] || echo "{listing}"' for prefix, listing in listings.items())
    only_commands(**{"c++": macros, "sysctl": sysctl})
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(hardware, "_SYSCTL", "sysctl")
    monkeypatch.setattr(hardware, "_cpu_info", lambda: "")
    monkeypatch.setattr(host, "cpu_quota", lambda: None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    assert [isa.name for isa in build.supported_instruction_sets()] == ["neon", "portable"]
    assert host.usable_cpus() == cores


@pytest.mark.parametrize(
    ("flags", "warning"), [("fp asimd asimddp", "faster neon kernels, but c++ cannot"), ("fp", "slow portable")]
)
def test_a_slow_route_is_not_taken_in_silence(only_commands, monkeypatch, caplog, flags, warning):
    only_commands(**{"c++": 'case "$*" in *dotprod*) exit 1;; esac'})
    monkeypatch.setattr(hardware, "_cpu_info", lambda: f"processor : 0\nFeatures : {flags}\n")
    monkeypatch.setattr(select, "load_kernels", lambda isa: None)
    assert choose_route.__wrapped__("native").name == "native-portable"
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("name", "message"), [("pallas", "NVIDIA GPU"), ("native-sve", "portable"), ("tpu", "unknown")]
)
def test_a_route_that_is_asked_for_is_never_replaced(name, message):
    with pytest.raises(ModelError, match=message):
        choose_route(name)


def test_a_jax_with_neither_back_end_is_named_and_auto_does_without(monkeypatch, caplog):
    monkeypatch.setattr(select, "_has_pallas", lambda: False)
    assert "pallas-interpret" not in available_routes()
    monkeypatch.setattr(select, "_gpu_capability", lambda: 90)
    monkeypatch.setattr(select, "default_backend", lambda: "gpu")
    monkeypatch.setattr(select, "choose_route", choose_route.__wrapped__)
    with pytest.raises(ModelError, match="has neither"):
        select.choose_route("pallas")
    assert select.choose_route("auto").name == "xla"
    assert "has neither" in caplog.text
