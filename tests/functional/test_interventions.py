"""Interventions and embeddings in the pure functions, against transformers with hooks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxinfer
from jaxinfer import RequestError, add_vector, project_out
from tests.hooked import hooked, vectors_for
from tests.marks import slow

TOKENS = np.random.default_rng(1).integers(0, 200, (2, 12))


@pytest.fixture(scope="module")
def vectors(model):
    return vectors_for(model.config.hidden_size, 2)


def test_gradients_reach_an_interventions_arrays_and_the_embeddings(model, oracle, vectors):
    where = np.arange(12) % 3 > np.arange(2)[:, None]
    embeddings = jaxinfer.token_embeddings(model, TOKENS)

    def total(intervention, embeddings):
        return jaxinfer.logprobs(model, TOKENS, where=where, embeddings=embeddings, interventions=intervention).sum()

    steering = add_vector(vectors[0], 1, 0.5, start=2)
    value, (of_steering, of_embeddings) = jax.value_and_grad(total, (0, 1))(steering, embeddings)

    vector = torch.tensor(vectors[0], requires_grad=True)
    inputs = oracle.get_input_embeddings()(torch.tensor(TOKENS)).detach().requires_grad_()
    with hooked(oracle, lambda hidden, layer, positions: hidden + 0.5 * vector * (layer == 1) * (positions >= 2)):
        scores = oracle(inputs_embeds=inputs).logits[:, :-1].log_softmax(-1)
    expected = scores.gather(2, torch.tensor(TOKENS[:, 1:, None]))[..., 0][torch.tensor(where[:, 1:])].sum()
    expected_gradients = torch.autograd.grad(expected, [vector, inputs])
    np.testing.assert_allclose(value, expected.item(), rtol=1e-4)
    for ours, theirs in zip([of_steering.params["vector"], of_embeddings], expected_gradients, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * theirs.abs().max().item())


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("left_padding", [0, 3])
def test_each_row_of_logits_has_its_own_interventions(model, oracle, vectors, left_padding):
    by_row = [
        [add_vector(vectors[0], -1, start=4)],
        [add_vector(vectors[1], [0, 1]), add_vector(vectors[0], 1, np.nan, start=9)],
    ]
    padding = [(0, 0), (left_padding, 0)]
    mask = np.pad(np.ones_like(TOKENS), padding) if left_padding else None
    logits = jaxinfer.logits(model, np.pad(TOKENS, padding), mask, interventions=by_row)[:, left_padding:]

    def change(hidden, layer, positions):
        first = torch.tensor(vectors[0]) * (layer == len(model.config.blocks)) * (positions >= 4)
        return hidden + torch.stack([first, torch.tensor(vectors[1]).expand_as(first) * (layer < 2)])

    with hooked(oracle, change), torch.no_grad():
        expected = oracle(torch.tensor(TOKENS)).logits.numpy()
    expected[1, 9:] = np.nan
    np.testing.assert_allclose(logits, expected, atol=2e-3)


def test_generate_steers_each_row_and_fails_only_the_row_with_nan(model, oracle, vectors):
    by_row = [[add_vector(vectors[0], 1, start=-1)], [add_vector(vectors[1], 1, np.inf, start=14)]]
    result = jaxinfer.generate(model, TOKENS, jnp.array([12, 12]), max_tokens=8, interventions=by_row)
    assert result.failed.tolist() == [False, True] and result.lengths.tolist() == [8, 3]
    with hooked(oracle, lambda h, layer, positions: h + torch.tensor(vectors[0]) * (layer == 1) * (positions >= 11)):
        logits = oracle(torch.tensor(np.array(result.sequences[:1]))).logits
    assert logits[0, 11:-1].argmax(-1).tolist() == result.tokens[0].tolist()


@pytest.mark.parametrize("family", [slow("granite"), slow("gemma3_text"), slow("gpt2"), slow("gemma4_small")])
def test_embeddings_are_transformers_inputs_embeds(written, family):
    folder, oracle = written(family)
    model = jaxinfer.load(folder)
    embeddings = jaxinfer.token_embeddings(model, TOKENS)
    with torch.no_grad():
        np.testing.assert_allclose(embeddings, oracle.get_input_embeddings()(torch.tensor(TOKENS)), rtol=1e-5)
        if model.config.blocks[0].input_size:
            with pytest.raises(RequestError, match="give tokens beside the embeddings"):
                jaxinfer.logits(model, embeddings=embeddings)
            return
        expected = oracle.eval()(inputs_embeds=torch.tensor(np.array(embeddings * 0.7))).logits
    np.testing.assert_allclose(jaxinfer.logits(model, embeddings=embeddings * 0.7), expected, atol=2e-3)


def test_bad_arguments_are_refused(model, vectors):
    for arguments, message in [
        ({}, "give tokens or embeddings"),
        ({"embeddings": np.zeros((2, 12, 3))}, "embeddings must have shape"),
        ({"tokens": TOKENS, "embeddings": np.zeros((2, 5, len(vectors[0])))}, r"the tokens are \[2, 12\]"),
        ({"tokens": TOKENS, "interventions": [[]]}, "2 rows, and 1 lists"),
        ({"tokens": TOKENS, "interventions": project_out(vectors[0], start=-1)}, "only for generating"),
        ({"tokens": TOKENS, "interventions": project_out(vectors)}, "the vector has shape"),
    ]:
        with pytest.raises(RequestError, match=message):
            jaxinfer.logits(model, **arguments)
