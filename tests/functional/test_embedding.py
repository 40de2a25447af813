from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxinfer
from tests.encoders import TEXTS, write_embedder


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_values_and_gradients_are_those_of_torch(tmp_path, family):
    oracle = write_embedder(tmp_path, family, dense=True).eval()
    batch = oracle.preprocess(TEXTS[:5])
    encoder = jaxinfer.load_encoder(tmp_path)
    direction = np.linspace(-1, 1, 40, dtype=np.float32)

    def loss(encoder):
        return jnp.sum(jaxinfer.embed(encoder, batch["input_ids"].numpy(), batch["attention_mask"].numpy()) @ direction)

    value, gradient = jax.value_and_grad(loss)(encoder)
    expected = torch.sum(oracle(dict(batch))["sentence_embedding"] @ torch.tensor(direction))
    expected.backward()
    table = gradient.backbone.embeddings.tokens if family == "bert" else gradient.backbone.params.embedding
    np.testing.assert_allclose(value, expected.item(), atol=1e-4)
    np.testing.assert_allclose(table, oracle[0].auto_model.get_input_embeddings().weight.grad, atol=1e-4)


def test_padding_may_be_anywhere_and_new_weights_serve(embedder):
    encoder = jaxinfer.load_encoder(embedder[0], quant="int8")
    first, second = encoder.head.layers[:2]
    encoder = replace(encoder, head=replace(encoder.head, layers=(replace(first, bias=first.bias + 1), second)))
    actual = jaxinfer.embed(encoder, [[-5, 0, 7, 999, 8, 2]], [[0, 1, 1, 0, 1, 1]])
    np.testing.assert_allclose(actual, jaxinfer.LLM(encoder).embed([[0, 7, 8, 2]]), atol=0.02)


def test_a_reranker_takes_token_types(reranker):
    folder, oracle = reranker
    pair = oracle.tokenizer(["a fox"], ["jumps"], return_tensors="np")
    scores = jaxinfer.embed(jaxinfer.load_encoder(folder), pair["input_ids"], token_types=pair["token_type_ids"])
    np.testing.assert_allclose(scores[:, 0], oracle.predict([("a fox", "jumps")]), atol=1e-5)


def test_a_bad_row_raises_or_gives_nan_if_traced(embedder):
    encoder = jaxinfer.load_encoder(embedder[0])
    tokens = np.array([[0, 7, 2], [0, 999, 2], [0, 7, 2]])
    mask = np.array([[1], [1], [0]]).repeat(3, axis=1)
    with pytest.raises(jaxinfer.RequestError, match="token id 999"):
        jaxinfer.embed(encoder, tokens, mask)
    with pytest.raises(jaxinfer.RequestError, match="row 1 has 0 tokens"):
        jaxinfer.embed(encoder, tokens[::2], mask[::2])
    assert np.isnan(jax.jit(jaxinfer.embed)(encoder, tokens, mask)).any(axis=1).tolist() == [False, True, True]
