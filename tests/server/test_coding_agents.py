"""Real coding agents, against a steered model of a real architecture with its real chat template.

The templates are those in llama.cpp's source. `test_agent_requests.py` has requests of the same shapes, for CI.
"""

import itertools
import json
import logging
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import tokenizers

from jaxinfer import LLM
from jaxinfer.hub import open_source
from tests.checkpoints import SMOLLM
from tests.families import write_family
from tests.loading import llama_cpp
from tests.server import coding_agents
from tests.server.coding_agents import AGENTS, FILE, NEW_TEXT, OLD_TEXT
from tests.server.steered import SteeredServer
from tests.text.replies import HARMONY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (coding_agents.FOLDER and llama_cpp.SOURCE), reason="needs the agents and llama.cpp's source"
    ),
]

ANSWER = "The file has the new colour."
LONG_PREFILL_S = 630  # the agents give up on a silent stream after 300 or 600 s


def _qwen_reply(text, call):
    if call:
        values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in call[1].items()}
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        text += f"\n\n<tool_call>\n<function={call[0]}>\n{parameters}</function>\n</tool_call>"
    return f"One step at a time.\n</think>\n\n{text}"


def _gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_value(inner)}" for key, inner in value.items()) + "}"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _gemma_reply(text, call):
    return f"{text}<|tool_call>call:{call[0]}{_gemma_value(call[1])}<tool_call|>" if call else text


def _harmony_reply(text, call):
    thought = "<|channel|>analysis<|message|>One step at a time.<|end|><|start|>assistant"
    if call:
        return f"{thought}<|channel|>commentary to=functions.{call[0]} json<|message|>{json.dumps(call[1])}"
    return f"{thought}<|channel|>final<|message|>{text}"


class Family(NamedTuple):
    architecture: str
    template: str
    special_tokens: list
    write_reply: object


_GEMMA_TOKENS = [
    token
    for word in ("turn", "tool", "tool_call", "tool_response", "channel")
    for token in (f"<|{word}>", f"<{word}|>")
]
FAMILIES = {
    "Qwen3.5": Family("qwen3_5_text", "Qwen3.5-4B", ["<think>", "</think>"], _qwen_reply),
    "Gemma 4": Family("gemma4_moe", "google-gemma-4-31B-it", [*_GEMMA_TOKENS, '<|"|>', "<|think|>"], _gemma_reply),
    "gpt-oss": Family("gpt_oss", "openai-gpt-oss-120b", HARMONY, _harmony_reply),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family_folder(request, tmp_path_factory):
    """SmolLM2's tokenizer, with the family's own control tokens, gives prompts of about their real length."""
    family = FAMILIES[request.param]
    folder = tmp_path_factory.mktemp("model")
    tokenizer = tokenizers.Tokenizer.from_str(open_source(SMOLLM).read_text("tokenizer.json"))
    tokenizer.add_special_tokens(family.special_tokens)
    write_family(folder, family.architecture, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=32_768)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = Path(llama_cpp.SOURCE, "models", "templates", f"{family.template}.jinja").read_text()
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return request.param, folder


def in_namespace(function, agent, family_folder, scratch):
    """Calls a function of this module in a network namespace, and returns its result."""
    command = sys.executable, "-m", __name__, function.__name__, agent, *family_folder, scratch
    return json.loads(subprocess.check_output(coding_agents.in_network_namespace(*command)))


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_edits_a_file_and_pays_for_its_prompt_once(family_folder, tmp_path, agent):
    first, *later = sessions = in_namespace(run_sessions, agent, family_folder, tmp_path)
    print(agent, family_folder[0], sessions)
    for turns in sessions:
        assert all(turn["cached"] >= 0.95 * earlier["tokens"] for earlier, turn in itertools.pairwise(turns))
    for opening, *_ in later:
        assert opening["cached"] >= 0.95 * opening["shared"] > 0.5 * first[0]["tokens"]


def run_sessions(agent, family, model, scratch):
    """Runs a session, a second session, and a third after a restart. Returns each turn's token counts."""
    home, project = _make_folders(scratch)
    calls = agent.calls(project / FILE)

    def script(conversation):
        step = sum(message["role"] == "assistant" for message in conversation.messages)
        if conversation.tools and step < len(calls):
            return family.write_reply("Now the next step.", calls[step])
        return family.write_reply(ANSWER, None)

    sessions = []
    earlier_prompts = [[]]
    for tasks in (["Paint the hall.", "Find the hall's colour, and write it down."], ["Update the file."]):
        llm = LLM(model, draft="none", max_batch=2, cache_tokens=65_536, cache_dir=scratch / "cache")
        with SteeredServer(llm, script, [agent.model]).running() as server:
            for task in tasks:
                (project / FILE).write_text(OLD_TEXT)
                server.exchanges.clear()
                assert ANSWER in coding_agents.run(agent, server.root, home, project, task)
                assert (project / FILE).read_text() == NEW_TEXT
                turns = [exchange for exchange in server.exchanges if exchange.conversation.tools]
                assert len(turns) == len(calls) + 1
                last_prompt = llm.tokenizer.decode(turns[-1].prompt_ids, skip_special_tokens=False)
                assert OLD_TEXT.strip() in last_prompt and "The hall on floor 2 is to be ultramarine." in last_prompt
                sessions.append([_count_tokens(turn, earlier_prompts) for turn in turns])
                earlier_prompts.append(turns[0].prompt_ids)
        llm.engine.scheduler.cache.offloader.folder.flush()
    return sessions


@pytest.mark.parametrize("family_folder", ["Qwen3.5"], indirect=True)
@pytest.mark.parametrize("agent", ["Codex CLI", "Claude Code", "opencode"])
def test_an_agent_waits_through_a_long_prefill(family_folder, tmp_path, agent):
    assert in_namespace(count_requests_in_long_prefill, agent, family_folder, tmp_path) == 1


def count_requests_in_long_prefill(agent, family, model, scratch):
    llm = LLM(model, draft="none", max_batch=2, cache_tokens=32_768)
    server = SteeredServer(llm, lambda _: family.write_reply(ANSWER, None), [agent.model])
    step = llm.engine.step

    def delayed_step():
        if time.perf_counter() < server.exchanges[0].request.arrived_at + LONG_PREFILL_S:
            return time.sleep(0.5)
        return step()

    llm.engine.step = delayed_step
    with server.running():
        assert ANSWER in coding_agents.run(agent, server.root, *_make_folders(scratch), "Wait.", 2 * LONG_PREFILL_S)
    return sum(bool(exchange.conversation.tools) for exchange in server.exchanges)


@pytest.mark.parametrize("family_folder", ["Qwen3.5"], indirect=True)
def test_claude_code_compacts_a_conversation_that_outgrows_the_context(family_folder, tmp_path):
    lengths = in_namespace(outgrow_the_context, "Claude Code", family_folder, tmp_path)
    assert lengths[-1] < max(lengths) - 1000


def outgrow_the_context(agent, family, model, scratch):
    """Reads files until the prompt is too long. Returns the length of each prompt that was served."""
    home, project = _make_folders(scratch)
    unread = [project / f"{number}.txt" for number in range(8)]
    for path in unread:
        path.write_text("\n".join(f"Wall {number} of {path.name} is grey." for number in range(150)))

    def script(conversation):
        if "<summary>" in "".join(message["content"] for message in conversation.messages[-2:]):
            return family.write_reply("<summary>Some files were read.</summary>", None)
        return family.write_reply(ANSWER, ("Read", {"file_path": str(unread.pop())}) if unread else None)

    llm = LLM(model, draft="none", max_batch=2, cache_tokens=65_536, max_model_len=28_000)
    with SteeredServer(llm, script, [agent.model]).running() as server:
        assert ANSWER in coding_agents.run(agent, server.root, home, project, "Read every file.")
    assert not unread
    return [len(exchange.prompt_ids) for exchange in server.exchanges]


def _make_folders(scratch):
    folders = scratch / "home", scratch / "project"
    for folder in folders:
        folder.mkdir()
    return folders


def _count_tokens(turn, earlier_prompts):
    ids = turn.prompt_ids
    differences = (
        [*(a == b for a, b in zip(ids, other, strict=False)), False].index(False) for other in earlier_prompts
    )
    return {"tokens": len(ids), "cached": turn.request.cached_tokens, "shared": max(differences)}


if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("jaxinfer.server").setLevel(logging.INFO)
    function, agent, family, model, scratch = sys.argv[1:]
    print(json.dumps(globals()[function](AGENTS[agent], FAMILIES[family], Path(model), Path(scratch))))
