"""Whatever our parsers are given, they return a result or a clear error. `text/test_reply.py` has that of replies."""

import contextlib
import copy
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxinfer
from jaxinfer import LLM, DataFile, JaxinferError
from jaxinfer.hub import open_source
from jaxinfer.kv_cache.snapshots import SnapshotFolder
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.provenance import original_name
from jaxinfer.loading.speculator import SpeculatorSource
from jaxinfer.models.weights import specs
from jaxinfer.server import chat, chat_body, completions, messages, messages_body, responses, responses_body, tokenize
from jaxinfer.server.errors import ApiError
from jaxinfer.server.response_store import ResponseStore
from tests.adapters import random_lora

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
EXAMPLES = settings(max_examples=int(os.environ.get("JAXINFER_FUZZ_EXAMPLES", 60)))

_WORDS = st.sampled_from(
    ["", "text", "user", "assistant", "tool", "function", "object", "type", "\ud800", "\0", "../x"]
)
_NUMBERS = st.sampled_from([-1, 0, 1, 3, 2**31, 2**64, 10**400, 0.5, 1e308, float("nan")])
VALUES = st.recursive(
    st.none() | st.booleans() | _NUMBERS | _WORDS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=4,
)


def mutated(data, valid, more_keys=()):
    """A copy of a JSON value, in which a few parts are replaced, removed or added."""

    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    value = copy.deepcopy(valid)
    for _ in range(data.draw(st.integers(1, 2))):
        every = [*places(value), *((value, key) for key in more_keys)]
        node, key = every[data.draw(st.integers(0, len(every) - 1))]
        node[key] = data.draw(VALUES)
        if len(node) > 1 and data.draw(st.integers(0, 4)) == 0:
            del node[key]
    return value


_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
_FUNCTION = {"name": "f", "description": "d", "parameters": _SCHEMA, "strict": True}
_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ],
    "tools": [{"type": "function", "function": _FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "truncate_prompt_tokens": -1,
}
_RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "2"},
    ],
    "tools": [{"type": "function", **_FUNCTION}],
    "text": {"format": {"type": "json_schema", "name": "n", "schema": _SCHEMA}},
    "truncate_prompt_tokens": -1,
}
_MESSAGES = {
    "max_tokens": 5,
    "system": "Be brief",
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "2"}]},
    ],
    "tools": [{"name": "f", "input_schema": _SCHEMA}],
    "tool_choice": {"type": "any"},
    "truncate_prompt_tokens": -1,
}
_COMPLETION = {"prompt": [[5, 6], "Hi"], "logit_bias": {"5": 1}, "structured_outputs": {"json": _SCHEMA}, "seed": 1}


def _respond(body, inputs, name):
    return responses.ResponsesBuilder(body, inputs, name, store=ResponseStore(100), api_key=None)


_AGENT_TOOLS = [
    {"type": "namespace", "name": "n", "description": "d", "tools": [{"type": "function", **_FUNCTION}]},
    {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}},
    {"type": "tool_search", "execution": "client"},
    {"type": "web_search"},
]
_AGENT_RESPONSES = _RESPONSES | {
    "input": [
        {"type": "custom_tool_call", "call_id": "c", "name": "c", "input": "a"},
        {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "a"}},
        {"type": "tool_search_output", "call_id": "s", "tools": _AGENT_TOOLS[:1]},
    ],
    "tools": _AGENT_TOOLS[1:],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "n"}]},
}
_REFERENCE = {"type": "tool_reference", "tool_name": "f"}
_AGENT_MESSAGES = _MESSAGES | {
    "messages": [
        {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "Hi"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [_REFERENCE]}]},
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"name": "bash"}}]},
    ],
    "tools": [{"name": "f", "input_schema": _SCHEMA, "defer_loading": True}, {"type": "bash_20250124", "name": "bash"}],
}
BODIES = {
    "an agent's responses": (responses_body.ResponsesBody, _respond, _AGENT_RESPONSES),
    "an agent's messages": (messages_body.MessagesBody, messages.MessagesResponseBuilder, _AGENT_MESSAGES),
    "chat": (chat_body.ChatBody, chat.ChatResponseBuilder, _CHAT),
    "completions": (completions.CompletionBody, completions.CompletionResponseBuilder, _COMPLETION),
    "responses": (responses_body.ResponsesBody, _respond, _RESPONSES),
    "messages": (messages_body.MessagesBody, messages.MessagesResponseBuilder, _MESSAGES),
    "tokenize": (tokenize.TokenizeBody, lambda body, inputs, _: tokenize.tokenize(body, inputs), _CHAT),
}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, draft="none", max_batch=1)


@pytest.mark.parametrize("route", BODIES)
def test_a_damaged_request_body_is_served_or_refused_cleanly(llm, route):
    kind, prepare, valid = BODIES[route]
    prepare(kind.parse(valid), llm.engine.inputs, "m")

    @EXAMPLES
    @given(st.data())
    def check(data):
        with contextlib.suppress(ApiError, JaxinferError):
            body = kind.parse(mutated(data, valid, sorted(kind.model_fields)))
            if body.sequences < 100:  # the server refuses more than its queue holds
                for request in getattr(prepare(body, llm.engine.inputs, "m"), "requests", ()):
                    assert request.settings and request.scope is not None

    check()


_ROWS = [{"id": 1, "question": "Why?", "answer": "So"}, {"messages": _CHAT["messages"], "temperature": 1}]
_PIECES = st.sampled_from(
    [*",;\t\"'\n\r[]{}: \ufeff\0", "prompt", "reply", "text", "messages", '{"prompt": "x"}', "1e999"]
)
FILES = st.lists(_PIECES, max_size=14).map("".join).map(str.encode) | st.binary(max_size=20)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet"])
def test_a_damaged_data_file_is_read_or_refused_cleanly(tmp_path, suffix):
    @EXAMPLES
    @given(st.data(), st.booleans(), st.booleans())
    def check(data, is_json, as_prompts):
        lines = "\n".join(map(json.dumps, mutated(data, _ROWS))).encode() if is_json else data.draw(FILES)
        (path := tmp_path / f"data{suffix}").write_bytes(lines)
        with contextlib.suppress(JaxinferError):
            for place, row in DataFile(path).rows(as_prompts=as_prompts):
                assert place and (isinstance(row, JaxinferError) or row.content is not None)

    check()


def _read_checkpoint(folder, model):
    info = CheckpointInfo.read(open_source(folder))
    weights = info.storage.open()
    return original_name(info.source), info.choose_dtype(None), list(weights.pieces(next(specs(weights.config))))


def _read_drafter(folder, model):
    return SpeculatorSource.find(open_source(folder), open_source(CHECKPOINTS / "tiny-v1"))


@pytest.mark.parametrize(
    ("name", "file", "read"),
    [
        ("tiny-v1", "jaxinfer.json", _read_checkpoint),
        ("tiny-v1", "config.json", _read_checkpoint),
        ("tiny-drafter-v1", "jaxinfer-drafter.json", _read_drafter),
        ("tiny-drafter-v1", "config.json", _read_drafter),
        ("adapter", "adapter_config.json", jaxinfer.load_lora),
    ],
)
def test_the_metadata_of_checkpoints(tmp_path, model, name, file, read):
    if name == "adapter":
        jaxinfer.save(random_lora(model, 0, targets="q_proj"), tmp_path)
    else:
        shutil.copytree(CHECKPOINTS / name, tmp_path, dirs_exist_ok=True)
    valid = json.loads((tmp_path / file).read_text())
    assert read(tmp_path, model)

    @EXAMPLES
    @given(st.data())
    def check(data):
        (tmp_path / file).write_text(json.dumps(mutated(data, valid)))
        with contextlib.suppress(JaxinferError):
            read(tmp_path, model)

    check()


def test_a_snapshot_is_read_as_it_was_written_or_not_at_all(tmp_path):
    folder = SnapshotFolder(tmp_path, 10**6)
    content = np.arange(40, dtype=np.uint8)
    folder.save("page", [content], 1)
    folder.flush()
    valid = (path := folder.path / "page.page").read_bytes()

    @EXAMPLES
    @given(st.integers(0, len(valid)), st.integers(0, 9), st.binary(max_size=9))
    def check(start, removed, added):
        path.write_bytes(stored := valid[:start] + added + valid[start + removed :])
        loaded = folder.load("page", len(content))
        assert loaded.tolist() == content.tolist() if stored == valid else loaded is None

    check()
