import jax
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import jaxinfer
from jaxinfer.decode.tree import Tree
from jaxinfer.evals.prompts import BUILT_IN_PROMPTS, read_prompts
from jaxinfer.models.decoder import forward, output_logits
from tests.checkpoints import SMOLLM, torch_logits, write_model

TOKENS = np.random.default_rng(0).integers(0, 258, (2, 90))
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "llama3-rope": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "dynamic-rope": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    "tied-sharded-bfloat16": {"tie_word_embeddings": True, "shard_size": "30KB", "dtype": "bfloat16"},
    "7-heads-of-80-float16": {
        "hidden_size": 70,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "head_dim": 80,
        "dtype": "float16",
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_those_of_transformers(tmp_path, variant):
    oracle = write_model(tmp_path, **VARIANTS[variant])
    expected = torch_logits(oracle, TOKENS)
    np.testing.assert_allclose(jaxinfer.logits(jaxinfer.load(tmp_path), TOKENS), expected, atol=2e-4)
    if dtype := VARIANTS[variant].get("dtype"):
        as_stored = jaxinfer.load(tmp_path, dtype=None)
        assert as_stored.params.embedding.dtype == dtype
        assert np.abs(jaxinfer.logits(as_stored, TOKENS) - expected).mean() < 0.03


@pytest.mark.parametrize("route", ["native", "xla", "pallas-interpret"])
def test_each_node_of_a_tree_is_scored_as_its_own_path(tiny, oracle, route):
    model, prompt = jaxinfer.load(tiny, route=route), TOKENS[:1, :31]
    tree = Tree(TOKENS[1:, :7], np.array([[0, 0, 0, 1, 2, 3, 2]]), np.ones((1, 7), bool))

    @jax.jit
    def score(model, tree):
        cache = model.empty_cache(1, 31)
        _, entries = forward(model, prompt, np.tri(31, dtype=bool)[None], cache)
        cache = cache.commit(model.route, entries, np.ones((1, 31), bool))
        return output_logits(model, forward(model, tree.tokens, tree.ancestry(), cache)[0], tree.live)[0]

    paths = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 1, 3, 5], [0, 2, 6]]
    expected = [torch_logits(oracle, [[*prompt[0], *tree.tokens[0, path]]])[0, -1] for path in paths]
    np.testing.assert_allclose(score(model, tree), expected, atol=2e-4)


def test_smollm2_in_float32_equals_transformers():
    llm = jaxinfer.LLM(SMOLLM, dtype="float32", cache_tokens=2048)
    oracle = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    chats = [prompt.for_model() for prompt in read_prompts(BUILT_IN_PROMPTS)[:10]]
    completions = llm.generate(chats, jaxinfer.SamplingParams(max_tokens=64))

    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    replies = oracle.generate(**batch, max_new_tokens=64, do_sample=False)[:, batch["input_ids"].shape[1] :].tolist()
    for completion, ids, mask, reply in zip(
        completions, batch["input_ids"], batch["attention_mask"], replies, strict=True
    ):
        end = reply.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in reply else 64
        assert completion.prompt_token_ids == ids[mask == 1].tolist()
        assert completion.token_ids == reply[:end]
        assert completion.text == tokenizer.decode(reply, skip_special_tokens=True)

    tokens = [completions[-1].prompt_token_ids + completions[-1].token_ids]
    error = np.abs(jaxinfer.logits(llm.model, tokens) - torch_logits(oracle, tokens)).max()
    print(f"largest difference in {len(tokens[0])} positions: {error:.1e}")
    assert error < 2e-3
