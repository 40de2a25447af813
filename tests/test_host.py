"""Compiled code is loaded only from where no other user could have put it."""

import stat

import pytest

from jaxinfer.host import cache_folder


@pytest.fixture
def wanted(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "jaxinfer"


def test_a_new_cache_folder_is_private(wanted):
    assert cache_folder() == wanted
    assert stat.S_IMODE(wanted.stat().st_mode) == 0o700


@pytest.mark.parametrize("exposed", ["..", ".", "kernels", "kernels/planted.so"])
def test_a_cache_folder_that_others_can_write_is_not_used(wanted, caplog, exposed):
    (wanted / "kernels").mkdir(parents=True)
    (wanted / "kernels" / "planted.so").touch()
    (wanted / exposed).chmod(0o777)
    assert list(cache_folder().iterdir()) == []
    assert f"another user can write to {(wanted / exposed).resolve()}" in caplog.text


def test_a_cache_folder_inside_a_sticky_folder_is_used(wanted):
    wanted.parent.mkdir()
    wanted.parent.chmod(0o1777)
    assert cache_folder() == wanted
