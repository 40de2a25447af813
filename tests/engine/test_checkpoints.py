"""State checkpoints that a long prompt leaves for a new conversation, and for itself if it is aborted."""

import pytest

from jaxinfer import LLM, SamplingParams
from tests.families import write_family
from tests.generating import answers

RULES = {"role": "system", "content": "Be careful with every file that you change. " * 21}
PARAMS = SamplingParams(max_tokens=3)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    write_family(folder, "qwen3_5_text", max_position_embeddings=4096)
    return folder


def load(folder, **options):
    return LLM(folder, draft="none", max_batch=1, **options)


def asking(task):
    return [RULES, {"role": "user", "content": f"{task}, and take your time. " * 4}]


def test_a_new_conversation_skips_the_system_prompt_in_memory_and_after_a_restart(hybrid, tmp_path):
    llm = load(hybrid, cache_dir=tmp_path)
    llm.chat(asking("Paint"), PARAMS)
    llm.engine.scheduler.cache.offloader.folder.flush()
    replies = [model.chat(asking("Sand"), PARAMS) for model in (load(hybrid, cache_dir=tmp_path), llm)]
    assert all(reply.stats.cached_tokens >= len(RULES["content"]) - 16 for reply in replies)
    assert answers(replies) == answers([load(hybrid, prefix_cache=False).chat(asking("Sand"), PARAMS)]) * 2


def test_a_long_conversation_does_not_evict_the_system_prompt(hybrid):
    llm = load(hybrid)
    messages = [*asking("Paint"), {"role": "user", "content": "Start with the hall, and then do the stairs."}]
    for _ in range(2 * llm.engine.runner.slots):
        messages += [llm.chat(messages, PARAMS).message, {"role": "user", "content": "Go on with the next room."}]
    assert llm.chat(asking("Sand"), PARAMS).stats.cached_tokens >= len(RULES["content"]) - 16


def test_an_aborted_prefill_goes_on_from_near_where_it_stopped(hybrid):
    llm = load(hybrid)
    engine = llm.engine
    prompt = [token % 251 + 2 for token in range(4000)]
    request = engine.inputs.request(prompt, PARAMS)
    engine.add_request(request, lambda _: None)
    while request.blocks.cached < 3700:
        engine.step()
    stopped_at = request.blocks.cached
    engine.abort(request)
    (reply,) = llm.generate([prompt], PARAMS)
    assert stopped_at - 512 <= reply.stats.cached_tokens <= stopped_at
    assert answers([reply]) == answers(load(hybrid, prefix_cache=False).generate([prompt], PARAMS))
