import pytest

from jaxinfer.server.errors import ApiError
from jaxinfer.server.response_store import ResponseStore, StoredResponse


def put(store, key, name, size):
    return store.put(key, StoredResponse({"id": name}, [{"content": "x" * size}]))


def test_one_key_cannot_evict_what_another_holds_within_its_share():
    store = ResponseStore(100_000)
    assert put(store, "quiet", "kept", 40_000)
    assert all(put(store, "busy", f"r{number}", 20_000) for number in range(9))
    assert not put(store, "busy", "too large", 90_000)
    assert [store.get(*pair).response["id"] for pair in (("quiet", "kept"), ("busy", "r8"))] == ["kept", "r8"]
    with pytest.raises(ApiError, match="no response 'r0'"):
        store.get("busy", "r0")


def test_a_key_gives_back_what_it_holds_past_its_share():
    store = ResponseStore(100_000)
    assert all(put(store, "first", f"r{number}", 9000) for number in range(10))
    assert put(store, "second", "new", 40_000) and store.get("second", "new") and store.get("first", "r9")
