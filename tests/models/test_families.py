import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer.models.decoder import forward, output_logits
from jaxinfer.models.layer import Nodes
from tests.checkpoints import torch_logits
from tests.families import SETTINGS
from tests.marks import slow_unless

TOKENS = np.random.default_rng(0).integers(0, 258, 120)
NODES = 40
PATHS = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 1, 3, 5], [0, 2, 6], [0, 1, 3, 5, 7], [0, 1, 3, 5, 7, 8]]
# Windows, sinks and experts; DeltaNet; latent attention. CI runs the other families on the native route alone.
ON_ALL_ROUTES = ("gpt_oss", "qwen3_5_moe_text", "deepseek_v3")
ALIKE = (
    "glm4_moe_lite",
    "glm4_moe",
    "lfm2",
    "granite",
    "ministral",
    "olmo2",
    "qwen4_text",
    "qwen4_exp_text",
)  # a family in CI has all their features


@jax.jit
def run(model, cache, tokens, mask, path):
    hidden, entries = forward(model, tokens, Nodes.tree(cache.lengths, mask.sum(axis=-1) - 1, mask), cache)
    return output_logits(model, hidden, mask.any(axis=-1))[0], cache.commit(model.route, entries, path)


def take(model, cache, tokens, paths, accepted):
    """One pass, padded to one shape."""
    mask = np.zeros((1, NODES, NODES), bool)
    path = np.zeros((1, NODES), bool)
    for node, seen in enumerate(paths):
        mask[0, node, seen] = True
    path[0, accepted] = True
    logits, cache = run(model, cache, np.resize(tokens, (1, NODES)), mask, path)
    return logits[: len(paths)], cache


@pytest.mark.parametrize(
    ("family", "route"),
    [
        pytest.param(
            family, route, marks=slow_unless(family in ON_ALL_ROUTES or (route == "native" and family not in ALIKE))
        )
        for family in SETTINGS
        for route in ("native", "xla", "pallas-interpret")
    ],
)
def test_prefill_decoding_and_trees_equal_transformers(written, caplog, family, route):
    folder, oracle = written(family)
    caplog.clear()  # transformers may warn, once in a process, as it writes the model
    model = jaxinfer.load(folder, route=route)
    text = []
    worst = 0
    assert not caplog.text
    cache = jax.tree.map(lambda x: x + np.nan if x.dtype == np.float32 else x, model.empty_cache(1, 128))

    for count in (NODES, 5, 1, 1, "tree", 1, 27, "tree", 1):  # the trees start at 47 and 79, and so cross a page's edge
        paths = PATHS if count == "tree" else [list(range(end + 1)) for end in range(count)]
        tokens = TOKENS[len(text) :][: len(paths)]
        accepted = PATHS[5] if count == "tree" else paths[-1]
        logits, cache = take(model, cache, tokens, paths, accepted)
        if count == "tree":
            expected = [torch_logits(oracle, [[*text, *tokens[path]]])[0, -1] for path in paths]
        else:
            expected = torch_logits(oracle, [[*text, *tokens]])[0, len(text) :]
        np.testing.assert_allclose(logits, expected, atol=2e-4)
        text = [*text, *tokens[accepted]]
        worst = max(worst, np.abs(logits - np.array(expected)).max())
    print(f"largest difference: {worst:.1e}")
