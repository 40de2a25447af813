"""`logits`, `logprobs` and `hidden_states`, with padding and packed sequences, against transformers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxinfer
from jaxinfer.backends.reference import blockwise
from jaxinfer.functional import head
from jaxinfer.models.mixers import recurrent
from tests.families import SETTINGS
from tests.marks import slow_unless

TOKENS = np.random.default_rng(0).integers(2, 258, (2, 50))
# The first row has three sequences and a hole; the second is padded on both sides.
SEGMENTS = np.array([[7] * 30 + [3] * 1 + [7] * 19, [0] * 50])
MASK = np.array([[1] * 12 + [0] * 2 + [1] * 36, [0] * 9 + [1] * 38 + [0] * 3])
PLACES = [(0, np.r_[:12, 14:30]), (0, np.r_[30:31]), (0, np.r_[31:50]), (1, np.r_[9:47])]
PADDED = np.where(MASK, TOKENS, -100)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK", 16)
    monkeypatch.setattr(recurrent, "_CHUNK_TOKENS", 8)
    monkeypatch.setattr(head, "_LOGITS_AT_ONCE", 258 * 17)


def each_alone(oracle):
    """transformers' log-probabilities of each sequence by itself, in the tokens' places; and its outputs."""
    scores = torch.zeros(TOKENS.shape)
    outputs = []
    for row, places in PLACES:
        ids = torch.tensor(TOKENS[row, places])
        outputs.append(oracle(ids[None], output_hidden_states=True, use_cache=False))
        scores[row, places[1:]] = outputs[-1].logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return scores, outputs


@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=slow_unless(family == "qwen3_5_text")) for family in SETTINGS]
)
def test_packed_and_padded_rows_have_the_scores_and_the_gradient_of_each_sequence_alone(written, family):
    folder, oracle = written(family)
    model = jaxinfer.load(folder)
    expected, outputs = each_alone(oracle)

    def loss(model):
        scores = jaxinfer.logprobs(model, PADDED, MASK, segments=SEGMENTS)
        return scores.mean(), scores

    gradient, scores = jax.jit(jax.grad(loss, has_aux=True))(model)
    np.testing.assert_allclose(scores, expected.detach(), atol=2e-4)
    [theirs] = torch.autograd.grad(expected.mean(), oracle.get_input_embeddings().weight)
    np.testing.assert_allclose(gradient.params.embedding, theirs, atol=1e-3 * float(theirs.abs().max()))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))

    read = functools.partial(jaxinfer.hidden_states, model, PADDED, MASK, segments=SEGMENTS)
    states = [*read(layers=[0, 1]), read(layers=-1)] if model.config.streams else read(layers=[0, 1, -1])
    for (row, places), output in zip(PLACES, outputs, strict=True):
        for ours, layer in zip(states, (0, 1, -1), strict=True):
            np.testing.assert_allclose(ours[row, places], output.hidden_states[layer][0].detach(), atol=2e-4, rtol=2e-4)
    assert not any(state[MASK == 0].any() for state in states)


def test_left_padding_does_not_move_the_logits(model, oracle):
    actual = jax.jit(jaxinfer.logits)(model, PADDED[1:], MASK[1:])[0]
    np.testing.assert_allclose(actual[9:47], each_alone(oracle)[1][-1].logits[0].detach(), atol=2e-4)
    assert not actual[:9].any()


def test_the_last_hidden_state_comes_from_the_kernels_too(model, oracle):
    expected = oracle.model(torch.tensor(TOKENS)).last_hidden_state.detach()
    np.testing.assert_allclose(jaxinfer.hidden_states(model, TOKENS), expected, atol=2e-4)


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("options", [{"quant": "int4"}, {"dtype": "bfloat16"}, {"kv_dtype": "int8"}], ids=str)
def test_the_trainer_s_scores_are_the_sampler_s(tiny, options):
    model = jaxinfer.load(tiny, route="xla", **options)
    sampled = jaxinfer.generate(model, TOKENS, [50, 50], key=jax.random.key(0), max_tokens=20)
    scores = jaxinfer.logprobs(model, sampled.sequences)
    np.testing.assert_allclose(scores[:, 50:], sampled.logprobs, atol=1e-3 if "quant" in options else 0.1)


@pytest.mark.parametrize("family", ["gpt_oss", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_no_array_of_a_gradient_grows_faster_than_the_length_or_spans_the_vocabulary(written, family):
    model = jaxinfer.load(written(family)[0])

    def sizes(length):
        gradient = jax.jit(jax.grad(lambda model, tokens: jaxinfer.logprobs(model, tokens, segments=tokens).sum()))
        text = gradient.lower(model, np.ones((1, length), np.int32)).as_text()
        return [list(map(int, shape.split("x"))) for shape in set(re.findall(r"tensor<([\dx]+)x[a-z]", text))]

    short = sizes(2**16)
    long = sizes(2**17)
    assert max(map(np.prod, long)) <= 2.01 * max(map(np.prod, short))
    assert max(np.prod(shape) for shape in long if 260 in shape) == 260 * 64  # the head itself


def test_bad_arguments_are_named(model):
    for message, call in {
        r"mask must have the tokens' shape, \[2, 50\], not \[50\]": lambda: jaxinfer.logits(model, TOKENS, MASK[0]),
        "go in `segments`": lambda: jaxinfer.logprobs(model, TOKENS, SEGMENTS),
        "-100 is outside": lambda: jaxinfer.logprobs(model, PADDED),
        "from -3 to 2, not 3": lambda: jaxinfer.hidden_states(model, TOKENS, layers=3),
        "has 321 tokens": lambda: jaxinfer.logprobs(model, jnp.ones((1, 400), int), segments=np.r_[:400][None] > 320),
    }.items():
        with pytest.raises(jaxinfer.RequestError, match=message):
            call()
