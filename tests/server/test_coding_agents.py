"""Real coding agents, against a steered model of a real architecture with its real chat template.

The templates are those in llama.cpp's source. `test_agent_requests.py` has requests of the same shapes, for CI.
"""

import itertools
import json
import logging
import subprocess
import sys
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

ANSWER = "The file has the new colour."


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


@pytest.mark.slow
@pytest.mark.skipif(not (coding_agents.FOLDER and llama_cpp.SOURCE), reason="needs the agents and llama.cpp's source")
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_edits_a_file_and_pays_for_its_prompt_once(family_folder, tmp_path, agent):
    command = sys.executable, "-m", __name__, agent, *family_folder, tmp_path
    result = subprocess.run(coding_agents.in_network_namespace(*command), stdout=subprocess.PIPE, check=True)
    first, *later = sessions = json.loads(result.stdout)
    print(agent, family_folder[0], sessions)
    for turns in sessions:
        assert all(turn["cached"] >= 0.95 * earlier["tokens"] for earlier, turn in itertools.pairwise(turns))
    for opening, *_ in later:
        assert opening["cached"] >= 0.95 * opening["shared"] > 0.5 * first[0]["tokens"]


def run_sessions(agent, family, model, scratch):
    """Runs a session, a second session, and a third after a restart. Returns each turn's token counts."""
    home = scratch / "home"
    project = scratch / "project"
    home.mkdir()
    project.mkdir()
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
                (scratch / "prompt.txt").write_text(last_prompt)
                assert OLD_TEXT.strip() in last_prompt and "The hall on floor 2 is to be ultramarine." in last_prompt
                sessions.append([_count_tokens(turn, earlier_prompts) for turn in turns])
                earlier_prompts.append(turns[0].prompt_ids)
        llm.engine.scheduler.cache.offloader.folder.flush()
    return sessions


def _count_tokens(turn, earlier_prompts):
    ids = turn.prompt_ids
    differences = (
        [*(a == b for a, b in zip(ids, other, strict=False)), False].index(False) for other in earlier_prompts
    )
    return {"tokens": len(ids), "cached": turn.request.cached_tokens, "shared": max(differences)}


if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("jaxinfer.server").setLevel(logging.INFO)
    print(json.dumps(run_sessions(AGENTS[sys.argv[1]], FAMILIES[sys.argv[2]], Path(sys.argv[3]), Path(sys.argv[4]))))
