"""A draft model with another tokenizer: the tables between the two, and its cache."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.decode.loop import LoopState, decode, prefill, prefill_chunk
from jaxinfer.hub import open_source
from jaxinfer.spec.cross_tokenizer import CrossTokenizerDrafter
from jaxinfer.spec.vocabulary import MOST_PIECES, VocabularyMap
from jaxinfer.text.tokenizer import require_tokenizer
from tests.checkpoints import SMOLLM, edit_json
from tests.drafting import cpu_like, greedy_rows

WIDTH = 144


def in_pieces(vocabulary, tokens):
    pieces = np.asarray(vocabulary.pieces)
    counts = np.asarray(vocabulary.counts)
    return [piece for token in tokens for piece in pieces[token, : counts[token]].tolist()]


def made_up_vocabulary(size):
    """Each seventh token has three pieces, and ends in its own id."""
    ids = np.arange(size)
    pieces = np.zeros((size, MOST_PIECES), np.int32)
    pieces[:, 0] = ids
    pieces[::7, :3] = np.stack([ids[::7] // 2, ids[::7] // 3, ids[::7]], axis=1)
    return VocabularyMap(jnp.asarray(pieces), jnp.where(ids % 7, 1, 3), jnp.asarray(ids))


def test_the_pieces_spell_the_text_either_way_round(editable):
    edit_json(editable / "tokenizer_config.json", eos_token="</s>")
    words, letters = (require_tokenizer(open_source(name)) for name in (SMOLLM, editable))
    text = "A naïve café,\n\n\tin 1999: 日本語 🙂"
    for target, draft in ((words, letters), (letters, words)):
        vocabulary = VocabularyMap.between(target, draft, target.size + 5, draft.size)
        pieces = in_pieces(vocabulary, target.encode(text, add_special_tokens=False))
        assert draft.decode(pieces) == text
        assert in_pieces(vocabulary, target.end_tokens) == list(draft.end_tokens)
        assert vocabulary.to_tokens(draft.end_tokens[0]) == target.end_tokens[0]
    assert letters.decode([int(vocabulary.to_tokens(words.encode("there")[0]))]) == "t"


@pytest.mark.parametrize("length", [1, 7, 24, 25, 26, 60])
def test_the_window_is_the_end_of_the_text(length):
    vocabulary = made_up_vocabulary(50)
    tokens = np.random.default_rng(0).integers(0, 50, (1, 60))
    pieces, [count] = vocabulary.window(jnp.asarray(tokens), jnp.array([length]), 16, 40)
    whole = in_pieces(vocabulary, tokens[0, :length])
    assert pieces[0, :count].tolist() == whole[-count:]
    assert min(len(whole), 16) <= count < 32
    assert (len(whole) - count) % 16 == 0


@pytest.fixture(scope="module")
def model(model):
    """It goes mostly by its last token, so it guesses well from pieces that end in that token's id."""
    layers = tuple(replace(layer, attention_out=layer.attention_out * 0.02) for layer in model.params.layers)
    return replace(model, params=replace(model.params, layers=layers))


@pytest.fixture(scope="module")
def drafter(model):
    """Its window moves on every 40 pieces."""
    sure = replace(model.params, final_norm=model.params.final_norm * 10)
    small = replace(model, params=sure, config=replace(model.config, context_length=96))
    return CrossTokenizerDrafter(small, vocabulary=made_up_vocabulary(model.config.vocab_size), slots=3)


@jax.jit
def run(model, drafter, sequences, steps, shared):
    state = LoopState.alone(model, drafter, sequences)
    state = prefill(model, drafter, state._replace(draft=state.draft._replace(shared=shared)), 64)
    return decode(model, drafter, cpu_like(2, 0.02), state, steps)


@pytest.mark.parametrize("steps", [4, 12])
def test_a_slot_holds_what_a_prefill_of_its_pieces_would(model, drafter, steps):
    state = run(model, drafter, greedy_rows([list(range(10, 40)), [5, 7]], WIDTH), steps, drafter.new_shared(model))
    slots = state.draft.shared.slots
    assert state.draft.rows.slot.tolist() == [0, 1]
    assert (state.sequences.sources == 2).sum() > 2  # the model's guesses

    text = greedy_rows(slots.pieces.tolist(), drafter.capacity)
    fresh = prefill_chunk(drafter.model, text, drafter.model.empty_cache(3, drafter.capacity), slots.cache.lengths, 96)
    ours, theirs = (
        np.asarray(state.cache.pools[0]).reshape(2, 2, 2, 3, drafter.capacity, -1) for state in (slots, fresh)
    )
    for row, length in enumerate(slots.cache.lengths[:2]):
        np.testing.assert_array_equal(ours[:, :, :, row, :length], theirs[:, :, :, row, :length])
        whole = in_pieces(drafter.vocabulary, state.sequences.tokens[row, : state.sequences.lengths[row]])
        assert length > 8
        assert any(whole[start : start + length] == slots.pieces[row, :length].tolist() for start in range(0, 200, 40))


def test_a_conversation_finds_its_slot_again_but_not_from_another_scope(model, drafter):
    first = list(range(10, 40))
    second = [10, 11, *range(50, 70)]
    shared = run(model, drafter, greedy_rows([first, second], WIDTH), 3, drafter.new_shared(model)).draft.shared
    later = greedy_rows([[*second, 8, 9], [10, 11, 3]], WIDTH)
    assert run(model, drafter, later, 2, shared).draft.rows.slot.tolist() == [1, 2]
    elsewhere = later.with_settings(scopes=later.scopes + 1)
    assert run(model, drafter, elsewhere, 1, shared).draft.rows.slot.tolist() == [2, -1]
