"""These tests need a JAX with Mosaic GPU, and no torch. `scripts/test` runs them in an environment of their own."""

import pytest

from jaxinfer.backends.gpu import results


@pytest.fixture
def unused_card(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "cache_folder", lambda: tmp_path)
    monkeypatch.delenv("JAXINFER_KERNELS", raising=False)
