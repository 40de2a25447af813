import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer.decode.verify import Tree
from jaxinfer.models.decoder import forward, output_logits
from jaxinfer.models.layer import Nodes
from tests.checkpoints import torch_logits, write_model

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
    model = jaxinfer.load(tiny, route=route)
    prompt = TOKENS[:1, :31]
    tree = Tree(TOKENS[1:, :7], np.array([[0, 0, 0, 1, 2, 3, 2]]), np.ones((1, 7), bool))

    @jax.jit
    def score(model, tree):
        cache = model.empty_cache(1, 31)
        _, entries = forward(model, prompt, Nodes.chain(cache.lengths, np.ones((1, 31), bool)), cache)
        cache = cache.commit(model.route, entries, np.ones((1, 31), bool))
        nodes = Nodes.tree(cache.lengths, np.array([[0, 1, 1, 2, 2, 3, 2]]), tree.ancestry())
        return output_logits(model, forward(model, tree.tokens, nodes, cache)[0], tree.live)[0]

    paths = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 1, 3, 5], [0, 2, 6]]
    expected = [torch_logits(oracle, [[*prompt[0], *tree.tokens[0, path]]])[0, -1] for path in paths]
    np.testing.assert_allclose(score(model, tree), expected, atol=2e-4)
