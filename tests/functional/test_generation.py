import subprocess
import sys
from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxinfer
from tests.checkpoints import torch_logits

PROMPTS = np.tile(np.random.default_rng(0).integers(2, 258, (3, 10)), 15)
LENGTHS = np.array([150, 1, 32])


def test_generate_inside_jit_gives_the_tokens_of_transformers(model, oracle):
    result = jax.jit(lambda *args: jaxinfer.generate(*args, max_tokens=30, repetition_penalty=1.2))(
        model, PROMPTS, LENGTHS
    )
    for prompt, length, tokens, logprobs in zip(PROMPTS, LENGTHS, result.tokens, result.logprobs, strict=True):
        whole = oracle.generate(torch.tensor(prompt[None, :length]), max_new_tokens=30, repetition_penalty=1.2).numpy()
        np.testing.assert_array_equal(tokens, whole[0, length:])
        expected = jax.nn.log_softmax(torch_logits(oracle, whole)[0, length - 1 : -1])[np.arange(30), tokens]
        np.testing.assert_allclose(logprobs, expected, atol=2e-4)
    for prompt, length, whole, new in zip(PROMPTS, LENGTHS, result.sequences, result.generated, strict=True):
        np.testing.assert_array_equal(whole[~new], np.pad(prompt[:length], (0, 150 - length)))
    np.testing.assert_array_equal(result.sequences[result.generated], result.tokens.ravel())


def test_penalties_count_a_node_s_own_ancestors(model, oracle):
    # Negative penalties make repeats, and so long accepted paths.
    result = jaxinfer.generate(model, PROMPTS, LENGTHS, max_tokens=30, frequency_penalty=0.2, presence_penalty=-3.0)
    assert result.steps.sum() < 3 * 29
    for prompt, length, tokens in zip(PROMPTS, LENGTHS, result.tokens.tolist(), strict=True):
        for index, logits in enumerate(torch_logits(oracle, [[*prompt[:length], *tokens]])[0, length - 1 : -1]):
            for token, count in Counter(tokens[:index]).items():
                logits[token] -= 0.2 * count - 3
            assert logits.argmax() == tokens[index]


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("quant", [None, "int8"])
def test_the_pallas_route_gives_the_reference_s_tokens(tiny, quant):
    options = {
        "key": jax.random.key(1),
        "max_tokens": 30,
        "temperature": np.array([0, 0.8, 0.3]),
        "presence_penalty": -2.0,
    }
    expected = jaxinfer.generate(jaxinfer.load(tiny, quant, route="xla"), PROMPTS, LENGTHS, draft="none", **options)
    actual = jaxinfer.generate(jaxinfer.load(tiny, quant, route="pallas-interpret"), PROMPTS, LENGTHS, **options)
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    assert actual.steps.sum() < expected.steps.sum()


def test_the_xla_route_reads_back_its_bfloat16_cache(tiny):
    model = jaxinfer.load(tiny, dtype="bfloat16", route="xla")
    result = jaxinfer.generate(model, PROMPTS[:1], LENGTHS[:1], max_tokens=8, draft="none")
    uncached = jaxinfer.logits(model, np.concatenate([PROMPTS[:1], result.tokens], axis=1))[0, 149:-1]
    np.testing.assert_allclose(
        result.logprobs[0], jax.nn.log_softmax(uncached)[np.arange(8), result.tokens[0]], atol=0.05
    )


def test_a_row_with_its_own_key_is_the_same_alone(model):
    keys = jax.random.split(jax.random.key(0), 3)
    together = jaxinfer.generate(model, PROMPTS, LENGTHS, key=keys, max_tokens=30)
    alone = jaxinfer.generate(model, PROMPTS[2:, :32], LENGTHS[2:], key=keys[2:], max_tokens=30, draft="none")
    np.testing.assert_array_equal(alone.tokens[0], together.tokens[2])
    np.testing.assert_array_equal(alone.logprobs[0], together.logprobs[2])


def test_bad_rows_are_refused_or_under_jit_marked(model):
    tokens = PROMPTS.copy()
    tokens[2, 5] = 258
    with pytest.raises(jaxinfer.RequestError, match=r"258 .* 257"):
        jaxinfer.generate(model, tokens, LENGTHS)
    with pytest.raises(jaxinfer.RequestError, match="needs a key"):
        jaxinfer.generate(model, PROMPTS, LENGTHS, temperature=0.5)
    result = jax.jit(lambda *args: jaxinfer.generate(*args, max_tokens=30))(model, tokens, np.array([150, 0, 32]))
    assert result.failed.tolist() == [False, True, True]
    assert result.lengths.tolist() == [30, 0, 0]
    penalized = jax.jit(lambda x: jaxinfer.generate(model, PROMPTS, LENGTHS, max_tokens=1, repetition_penalty=x))
    assert penalized(np.array([0, 1, np.nan])).failed.tolist() == [True, False, True]


def test_gradients_equal_those_of_torch(model, oracle):
    tokens = PROMPTS[:, :12]
    gradient = jax.grad(lambda model: jnp.mean(jaxinfer.logits(model, tokens) ** 2))(model)
    layer = oracle.model.layers[0]
    weights = layer.mlp.down_proj.weight, layer.self_attn.v_proj.weight, oracle.model.embed_tokens.weight
    expected = torch.autograd.grad(oracle(torch.tensor(tokens)).logits.square().mean(), weights)
    actual = gradient.params.layers[0].down, gradient.params.layers[0].qkv[-32:], gradient.params.embedding
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_padding_of_the_vocabulary_is_never_emitted(model):
    result = jaxinfer.generate(
        replace(model, unpadded_vocab_size=20), PROMPTS, LENGTHS, key=jax.random.key(0), max_tokens=30
    )
    assert 0 < result.tokens.max() < 20


def test_importing_changes_nothing():
    program = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
from jaxinfer import *
assert before == (dict(os.environ), {name: jax.config.values[name] for name in before[1]})
assert not jax._src.xla_bridge.backends_are_initialized()
assert not {"torch", "transformers", "huggingface_hub"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_under_jit_a_bad_id_gives_nan_from_there_on(model):
    tokens = PROMPTS[:, :8].copy()
    tokens[0, 5] = -100
    tokens[1, 2] = 258
    scores = np.asarray(jax.jit(jaxinfer.logits)(model, tokens))
    good = np.arange(8) < np.array([[5], [2], [8]])
    assert np.isnan(scores[~good]).all()
    np.testing.assert_array_equal(scores[good], jax.jit(jaxinfer.logits)(model, PROMPTS[:, :8])[good])
    gradient = jax.jit(jax.grad(lambda model, tokens: jaxinfer.logits(model, tokens).sum()))(model, tokens)
    assert np.isnan(gradient.params.layers[0].down).all()


def test_an_id_past_32_bits_does_not_wrap_around(model):
    with pytest.raises(jaxinfer.RequestError, match=str(2**32 + 5)):
        jaxinfer.logits(model, np.array([[2**32 + 5]]))
