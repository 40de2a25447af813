"""The cache folder, after crashes and over time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from jaxinfer.backends.cpu import build
from jaxinfer.backends.cpu.compiler import Compiler
from jaxinfer.cache_files import read_cached, write_cached
from jaxinfer.cli.main import main
from jaxinfer.host import cache_folder

DAMAGES = {
    "cut": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeros": lambda data: data[:3] + bytes(4) + data[7:],
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return cache_folder()


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_kernel_library_is_compiled_again(folder, monkeypatch, caplog, damage):
    built = []
    isa = build.supported_instruction_sets()[0]
    monkeypatch.setattr(Compiler, "run", lambda *words: built.append(Path(words[-1]).write_text("x" * 99)))
    whole = (path := build.build_library(isa)).read_bytes()
    assert (build.build_library(isa), len(built)) == (path, 1)
    path.write_bytes(damage(whole))
    assert (build.build_library(isa).read_bytes(), len(built)) == (whole, 2)
    assert f"{path} is damaged" in caplog.text


def test_a_command_mends_every_file_that_a_power_cut_has_left_short(tiny, copying_compiler, folder):
    def run():
        command = [sys.executable, "-m", "jaxinfer", "generate", "-m", tiny, "--max-tokens", "8", "Hello"]
        environment = os.environ | {"CXX": copying_compiler}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    expected = run().stdout
    for path in folder.glob("*/*"):
        path.write_bytes(DAMAGES["cut"](path.read_bytes()))
    mending = run()
    mended = run()
    assert mending.stdout == mended.stdout == expected
    assert all(kind in mending.stderr for kind in ("/kernels/", "/costs/", "/programs/", "The compiled program"))
    assert "route native" in mending.stderr and "damaged" not in mended.stderr


def test_a_file_reaches_the_disk_before_its_name_does(folder, monkeypatch):
    synced = []
    path = folder / "costs" / "a"
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    write_cached(path, b"content")
    assert synced == [(path.stat().st_ino, False), (path.parent.stat().st_ino, True)]


def test_the_least_recently_used_go_and_the_command_shows_and_clears_the_rest(folder, monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE_GB", "0.0035")
    for age, name in enumerate(["sources/kept", "programs/used", "xla/old", "kernels/newer"]):
        write_cached(folder / name, bytes(10**6))
        os.utime(folder / name, (age, age))
    assert read_cached(folder / "programs/used") == bytes(10**6)
    write_cached(folder / "programs/newest", bytes(10**6))
    assert {path.name for path in folder.glob("*/*")} == {"kept", "used", "newer", "newest"}

    shown = CliRunner().invoke(main, ["cache"]).output
    assert "2.0 MB  prefill and the loop" in shown and f"3.0 MB  in {folder}, of at most 3.5 MB" in shown
    assert "Deleted 3.0 MB" in CliRunner().invoke(main, ["cache", "--clear"]).output
    assert [path.name for path in folder.glob("*/*")] == ["kept"]
    monkeypatch.setenv("JAXINFER_CACHE_GB", "lots")
    assert "JAXINFER_CACHE_GB must be a number of gigabytes" in CliRunner().invoke(main, ["cache"]).output
