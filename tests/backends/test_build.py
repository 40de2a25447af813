import os
import platform
import subprocess
import sys

import pytest

from jaxinfer.backends import select
from jaxinfer.backends.cpu.build import INSTRUCTION_SETS, build_library
from jaxinfer.backends.select import available_routes, choose_route
from jaxinfer.errors import ModelError


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.slow
@pytest.mark.parametrize("isa", [isa for isa in INSTRUCTION_SETS if isa.name != "neon"], ids=lambda isa: isa.name)
def test_every_instruction_set_compiles(isa):
    assert b"jaxinfer_quantized_linear" in build_library(isa).read_bytes()


def test_two_processes_build_at_once(tmp_path):
    command = [sys.executable, "-m", "jaxinfer", "info", "--route", "native-portable"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": """sh -c 'c++ "$@" -O0' c++"""}  # quicker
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
