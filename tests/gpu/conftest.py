"""These tests need a JAX with Mosaic GPU, and no torch. `scripts/test` runs them in an environment of their own."""

import os

os.environ.setdefault("PJRT_NPROC", "10")  # with enough threads, the interpreter runs the kernels' clusters too

import pytest

from jaxinfer.backends.gpu import results


@pytest.fixture
def unused_card(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "cache_folder", lambda: tmp_path)
    monkeypatch.delenv("JAXINFER_KERNELS", raising=False)
