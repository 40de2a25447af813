"""What training computes with an adapter is what the drafter computes once that adapter is in its weights."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import jaxinfer
from jaxinfer.backends.reference.lora import Factors
from jaxinfer.decode.drafter import DraftState, Seen
from jaxinfer.learning.adapter import network_of, with_adapter
from jaxinfer.learning.job import Job, portable_drafter
from jaxinfer.learning.target_states import target_states
from jaxinfer.models.decoder import forward_tapped
from jaxinfer.models.layer import Nodes
from jaxinfer.spec.cross_tokenizer import CrossTokenizerDrafter
from jaxinfer.spec.draft_model import ModelDrafter
from jaxinfer.spec.vocabulary import MOST_PIECES, VocabularyMap
from jaxinfer.train.online_objectives import objective_for
from tests.checkpoints import BYTE_TOKENS, write_byte_tokenizer
from tests.learning.made_up import made_up_adapter, made_up_sample
from tests.marks import slow
from tests.speculators import PROMPT, write_speculator, write_target, write_with_mtp


def objective_and_batch(drafter, target, adapter, samples):
    objective = objective_for(Job(portable_drafter(drafter, target, lambda: None), adapter, [], [], steps=1, seed=0))
    row = objective.row([objective.prepare(sample) for sample in samples], np.random.default_rng(0))
    return objective, jax.tree.map(lambda array: array[None], row)


@pytest.mark.parametrize("pieces_per_token", [1, slow(2)])
def test_a_draft_models_loss_is_its_cross_entropy_with_the_recorded_predictions(model, pieces_per_token):
    drafter = ModelDrafter(model)
    pieces = np.arange(BYTE_TOKENS)[:, None]
    if pieces_per_token > 1:
        pieces = np.random.default_rng(0).integers(0, BYTE_TOKENS, (BYTE_TOKENS, MOST_PIECES), np.int32)
        vocabulary = VocabularyMap(pieces, np.full(BYTE_TOKENS, pieces_per_token), np.arange(BYTE_TOKENS))
        drafter = CrossTokenizerDrafter(model, vocabulary=vocabulary, slots=1)
    adapter = made_up_adapter(model)
    samples = [made_up_sample(1), made_up_sample(2, is_greedy=True)]
    objective, batch = objective_and_batch(drafter, model, adapter, samples)
    total, count = jax.jit(objective.loss)(objective.first_params(), objective.fixed, batch)

    merged = network_of(with_adapter(drafter, adapter, lambda: None))
    expected = 0
    for sample, temperature in zip(samples, (1, 0.5), strict=True):
        text = pieces[sample.tokens, :pieces_per_token].ravel()
        logprobs = log_softmax(np.asarray(jaxinfer.logits(merged, text[None])[0]), axis=-1)
        before_each_token = logprobs[sample.reply_start * pieces_per_token - 1 : -1 : pieces_per_token]
        at_labels = np.take_along_axis(before_each_token, pieces[sample.top_tokens, 0], axis=1)
        expected -= np.sum(softmax(sample.top_logprobs / temperature, axis=1) * at_labels)
    np.testing.assert_allclose([total, count], [expected, 14], rtol=1e-4)


def test_a_prompt_of_many_pieces_leaves_half_of_the_row_to_its_reply(model):
    pieces = np.zeros((BYTE_TOKENS, MOST_PIECES), np.int32)
    vocabulary = VocabularyMap(pieces, np.full(BYTE_TOKENS, 4), np.arange(BYTE_TOKENS))
    drafter = CrossTokenizerDrafter(model, vocabulary=vocabulary, slots=1)
    _, batch = objective_and_batch(drafter, model, None, [made_up_sample(1, prompt_tokens=256, reply_tokens=256)])
    assert round(batch.label_weights.sum()) == model.config.context_length // 2 // 4


@pytest.mark.parametrize("size_in_steps", [0.2, 5])
def test_int8_weights_keep_an_adapter_however_small_it_is(tiny, size_in_steps):
    def down_of(model):
        return np.asarray(model.route.unpack(jax.device_get(model.params.layers[1].down)).dequantize())

    model = jaxinfer.load(tiny, quant="int8")
    old = down_of(model)
    adapter = made_up_adapter(model)
    a, b = adapter["layers.1.down"]
    typical_step = np.abs(old).max(axis=1).mean() / 127
    b = b * size_in_steps * typical_step / np.std(b @ a)
    resized_adapter = adapter | {"layers.1.down": Factors(a, b)}
    drafter = with_adapter(ModelDrafter(model), resized_adapter, lambda: None)
    new = down_of(network_of(drafter))

    change = np.asarray(b @ a)
    share_kept = np.sum((new - old) * change) / np.sum(change**2)
    assert share_kept == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(new, old + change, atol=1.01 * np.abs(new).max() / 127)


@pytest.mark.parametrize("kind", ["DFlash", slow("EAGLE-3")])
def test_a_trained_drafters_first_guesses_are_those_that_it_makes_when_drafting(tmp_path, kind):
    llm = jaxinfer.LLM(write_target(tmp_path), draft=write_speculator(tmp_path / "draft", kind), draft_quant=None)
    target = replace(llm.model, files=None)
    adapter = made_up_adapter(network_of(llm.drafter))
    sample = made_up_sample(1, prompt_tokens=20)
    sample = sample._replace(states=target_states(target, llm.drafter.taps, sample.tokens, lambda: None))
    objective, batch = objective_and_batch(llm.drafter, target, adapter, [sample])
    trained = jax.jit(objective.logits)(objective.first_params(), objective.fixed, batch.inputs)[0, 0]
    root = batch.inputs[2][0, 0]

    @jax.jit
    def drafted(drafter, states):
        rows = jax.tree.map(lambda leaf: leaf[None], drafter.new_row())
        state = DraftState(rows=rows, cache=drafter.net.body.empty_cache(1, 32))
        state = drafter.absorb(state, Seen(states, jnp.ones((1, root), bool), sample.tokens[None, 1 : root + 1]))
        hidden = state.rows.latest[:, None]
        if kind == "DFlash":
            hidden = drafter.outputs(state, sample.tokens[None, root], jnp.ones(1, bool))
        return drafter.net.logits(drafter.target, hidden, jnp.ones(hidden.shape[:2], bool))[0]

    merged = with_adapter(llm.drafter, adapter, lambda: None).borrowing(target)
    expected = drafted(merged, sample.states[None, :root].astype(np.float32))
    np.testing.assert_allclose(trained[: len(expected)], expected, atol=2e-3)
    vocabulary = np.arange(BYTE_TOKENS) if kind == "DFlash" else np.asarray(merged.net.vocabulary)
    is_guessable = batch.label_weights[0, 0, 0] > 0
    recorded = sample.top_tokens[root + 1 - sample.reply_start]
    assert vocabulary[batch.label_ids[0, 0, 0][is_guessable]].tolist() == [*recorded[np.isin(recorded, vocabulary)]]


@pytest.mark.parametrize("family", ["qwen3_5_text", slow("glm4_moe_lite"), slow("qwen4_exp_text")])
def test_an_mtp_head_is_trained_on_its_own_outputs_as_transformers_layer_computes_them(tmp_path, family):
    odds_after = write_with_mtp(tmp_path, family)
    write_byte_tokenizer(tmp_path)
    llm = jaxinfer.LLM(tmp_path, draft="mtp", draft_quant=None)
    path = [7, 99, 200]
    tokens = np.array([*PROMPT, *path, 0], np.int32)
    cache = llm.model.empty_cache(1, 0)
    nodes = Nodes.chain(cache.lengths, np.ones((1, len(tokens)), bool))
    states = jax.jit(forward_tapped, static_argnums=4)(llm.model, tokens[None], nodes, cache, llm.drafter.taps)[2][0]
    sample = made_up_sample(1, reply_tokens=4)._replace(tokens=tokens, states=np.asarray(states))
    objective, batch = objective_and_batch(llm.drafter, llm.model, None, [sample])
    logits = jax.jit(objective.logits)(objective.first_params(), objective.fixed, batch.inputs)
    anchor = batch.inputs[2][0].tolist().index(len(PROMPT))
    expected = [odds_after(path[:depth]) for depth in (1, 2, 3)]
    np.testing.assert_allclose(softmax(logits[0, anchor], axis=-1), expected, atol=2e-3)
