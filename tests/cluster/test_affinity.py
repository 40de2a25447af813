"""What needs no Ray."""

import json
import subprocess
import sys

import pytest

from jaxinfer.cluster.affinity import Affinity, affinity_of


def of(path, **body):
    return affinity_of(f"/v1/{path}", json.dumps(body).encode())


def test_every_turn_of_a_conversation_has_one_key():
    first = {"role": "user", "content": "Hi"}
    marked = {"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]}
    later = [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "More"}]
    key = of("chat/completions", messages=[{"role": "system", "content": "S"}, first]).conversation
    assert key == of("messages", messages=[marked, *later], system="T").conversation
    assert key == of("responses", input="Hi").conversation == of("responses", input=[first, *later]).conversation
    assert key != of("chat/completions", messages=later).conversation
    assert (
        of("completions", prompt="a" * 300)
        == of("completions", prompt="a" * 300 + "b")
        != of("completions", prompt="b")
    )
    assert of("embeddings", input="Hi") == Affinity(None, None)


def test_a_stored_id_is_found_wherever_a_request_may_give_it():
    assert affinity_of("/v1/responses/resp_abc1", b"").stored_id == "abc1"
    assert of("responses", previous_response_id="resp_abc1", input="Hi").stored_id == "abc1"
    assert of("responses", input=[{"type": "item_reference", "id": "msg_abc1_0"}]).stored_id == "abc1_0"


@pytest.mark.parametrize(
    "body", [b"", b"\xff", b"[" * 100_000, b"[1]", b'{"messages": [1], "previous_response_id": 2}']
)
def test_a_bad_body_is_left_to_the_replica(body):
    assert affinity_of("/v1/responses", body) == Affinity(None, None)


def test_a_share_bounds_the_cores_and_the_memory():
    code = "from jaxinfer.host import *; take_share(1, 1e9); assert usable_cpus() == 1 < available_memory() < 1e9"
    subprocess.run([sys.executable, "-c", code], check=True)
