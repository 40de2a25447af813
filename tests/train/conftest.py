import json

import pytest


@pytest.fixture(scope="session")
def sums(tmp_path_factory):
    """Questions with answers."""
    path = tmp_path_factory.mktemp("data") / "sums.jsonl"
    pairs = [(a, b) for a in range(10, 18) for b in range(20, 25)]
    lines = ({"question": f"{a} + {b}?", "answer": f"{a} and {b} make {a + b}."} for a, b in pairs)
    path.write_text("\n".join(map(json.dumps, lines)))
    return path
