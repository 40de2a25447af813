"""Interventions, and hidden states that are read while generating. The oracle is transformers with forward hooks."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxinfer import LLM, GenerationError, Intervention, RequestError, SamplingParams, add_vector, project_out
from tests.generating import answers, record_runs, set_traits
from tests.hooked import hooked, vectors_for
from tests.marks import slow

PROMPT = "A prompt that fills some pages of the cache, " * 2
PLAIN = SamplingParams(max_tokens=40, presence_penalty=-3)  # it repeats itself, so that guesses are accepted


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, max_batch=4, throughput=True)  # so that all prompts are prefilled before any is decoded


@pytest.fixture(scope="module")
def vectors(model):
    return vectors_for(model.config.hidden_size, 8)


def steered(*interventions, **settings):
    return replace(PLAIN, interventions=interventions, **settings)


def check_against_hooks(llm, oracle, completion, change, layers):
    ids = torch.tensor([completion.prompt_token_ids + completion.token_ids])
    with hooked(oracle, change), torch.no_grad():
        output = oracle(ids, output_hidden_states=True)
    start = len(completion.prompt_token_ids) - 1
    expected = output.logits[0, start:-1].log_softmax(-1)[range(len(completion.token_ids)), completion.token_ids]
    np.testing.assert_allclose(completion.logprobs, expected, atol=2e-3)
    states = torch.stack([output.hidden_states[layer][0] for layer in layers])
    np.testing.assert_allclose(completion.hidden_states, states[:, start:-1], atol=2e-3, rtol=2e-3)
    np.testing.assert_allclose(completion.prompt_hidden_states, states[:, : start + 1], atol=2e-3, rtol=2e-3)


def test_a_sweep_compiles_once_and_each_request_gets_what_it_gets_alone(llm, vectors, compilations, monkeypatch):
    sweep = [steered(add_vector(vectors[index], index % 3, index / 2)) for index in range(1, 7)]
    alone = [llm.generate(PROMPT, replace(params, speculative=False))[0] for params in sweep[:3]]
    assert [completion.stats.cached_tokens for completion in alone] == [0] * 3
    assert len({completion.text for completion in alone}) == 3

    rows = record_runs(
        monkeypatch,
        "decode",
        lambda batch, *_: int(batch.sequences.interventions[0].layers.sum()) if batch.sequences.interventions else 0,
    )
    *together, plain = llm.generate([PROMPT] * 4, [*sweep[:3], PLAIN])
    assert max(rows) == 3
    assert answers(together) == answers(alone)
    assert all(completion.stats.cached_tokens == 80 and completion.stats.steps < 39 for completion in together)
    assert plain.stats.cached_tokens == 0
    assert answers([plain]) == answers(llm.generate(PROMPT, replace(PLAIN, cache_salt="fresh")))

    compilations.clear()
    llm.generate(PROMPT, replace(sweep[5], speculative=False))
    assert not compilations


def test_tokens_and_states_are_those_of_transformers_with_a_hook(llm, oracle, vectors):
    params = steered(add_vector(vectors[0], 0, 2.0, start=-5), hidden_states=[1, -1], prompt_hidden_states=True)
    llm.generate(PROMPT, PLAIN)  # whose cached prompt has no hidden states
    [completion] = llm.generate(PROMPT, params)
    start = len(completion.prompt_token_ids) - 5

    def change(hidden, layer, positions):
        return hidden + 2 * torch.tensor(vectors[0]) * (positions >= start) * (layer == 0)

    assert completion.stats.steps < 39
    check_against_hooks(llm, oracle, completion, change, [1, -1])

    [cached] = llm.generate(PROMPT, replace(params, prompt_hidden_states=False, stop=completion.text[-3:]))
    assert cached.stats.cached_tokens == 80 and cached.prompt_hidden_states is None
    np.testing.assert_array_equal(cached.hidden_states, completion.hidden_states[:, : len(cached.token_ids)])


def test_a_prefix_is_shared_only_before_an_intervention_starts(llm, vectors):
    llm.generate(PROMPT, replace(PLAIN, cache_salt="start"))
    for start, cached in [(-1, 80), (48, 48), (47, 32)]:
        params = steered(add_vector(vectors[1], 1, 3.0, start=start), cache_salt="start")
        [completion] = llm.generate(PROMPT, params)
        assert completion.stats.cached_tokens == cached
        assert answers([completion]) == answers(llm.generate(PROMPT, replace(params, cache_salt=f"fresh {start}")))


def test_the_order_of_interventions_keeps_their_prefixes_apart(llm, vectors):
    pair = add_vector(vectors[0], 1, start=20), project_out(vectors[0], 1)
    first, second = (llm.engine.inputs.request(PROMPT, steered(*order)) for order in (pair, pair[::-1]))
    first.extend_keys()
    second.extend_keys()
    assert first.keys[1] != second.keys[1] and not first.shares_prefix(second, 32)


def test_a_function_is_known_by_its_code_and_what_it_closes_over(llm, vectors):
    def function_of(params):
        return llm.engine.inputs.request(PROMPT, params).interventions[0]

    def shift(hidden, layer, position):
        return hidden + vector

    seen = []
    for vector in (vectors[0], vectors[1], vectors[0].copy()):  # noqa: B007
        seen.append(function_of(steered(Intervention(shift))))
    assert seen[0].function == seen[2].function != seen[1].function
    assert seen[0].digest == seen[2].digest != seen[1].digest


def test_nan_fails_only_its_own_request_and_fails_it_again(llm, vectors):
    [expected] = llm.generate(PROMPT, PLAIN)
    length = len(expected.prompt_token_ids)
    for start, place in [(3, "in the prompt"), (3, "in the prompt"), (length + 9, f"at position {length + 9}")]:
        with pytest.raises(
            GenerationError, match=f"prompt 0: an intervention returned NaN or infinity {place}"
        ) as error:
            llm.generate([PROMPT] * 2, [steered(add_vector(vectors[0], 1, np.nan, start=start)), PLAIN])
        assert answers(error.value.completions[1:]) == answers([expected])
    past_the_end = steered(add_vector(vectors[0], 1, np.nan, start=length + 39))  # only guesses get there
    assert answers(llm.generate(PROMPT, past_the_end)) == answers([expected])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"interventions": Intervention(lambda h, layer, position: h[:3])},
            r"shape \[\d+\], and returns float32 \[3\]",
        ),
        ({"interventions": Intervention(lambda h, layer, position: None)}, "and returns NoneType"),
        ({"interventions": Intervention(lambda h, layer, position: h if layer == 1 else -h)}, "with `layers=`"),
        ({"interventions": Intervention(lambda h: h)}, "cannot be traced: TypeError"),
        ({"interventions": Intervention(lambda h, layer, position, p: h, "text")}, "cannot be traced"),
        ({"interventions": lambda h, layer, position: h}, "one or more of jaxinfer.Intervention"),
        ({"interventions": add_vector(np.ones(1), 1)}, r"the vector has shape \[1\]"),
        ({"interventions": project_out(np.ones(1), 9)}, "layers must be"),
        ({"interventions": project_out(np.ones(1), start=1.5)}, "start must be a position"),
        ({"interventions": Intervention(lambda h, layer, position, key: h, jax.random.key(0))}, "no typed key"),
        ({"hidden_states": [99]}, "hidden_states: layers must be"),
        ({"hidden_states": True}, "hidden_states: layers must be"),
        ({"prompt_hidden_states": True}, "needs hidden_states"),
    ],
)
def test_a_bad_request_is_refused_before_it_runs(llm, settings, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(PROMPT, SamplingParams(**settings))


def scale_by_position(hidden, layer, position, params):
    return hidden * (1 + params * jnp.sin(position + layer))


@pytest.mark.parametrize(
    "options",
    [
        slow({"traits": {"mixes_passes": True}}),
        slow({"traits": {"branches_wait_for_host": True, "runs_ahead": True}}),
        slow({"route": "xla"}),
        slow({"cache_tokens": 192}),  # requests are preempted
        slow({"draft": "self"}),
        slow({"throughput": True}),
        slow({"settings": {"regex": "[a-z ]{60}"}}),
    ],
    ids=str,
)
def test_every_kind_of_pass_applies_and_reads(tiny, oracle, vectors, options, monkeypatch):
    options = dict(options)
    set_traits(monkeypatch, **options.pop("traits", {}))
    settings = options.pop("settings", {}) | {"hidden_states": [0, -1], "prompt_hidden_states": True}
    llm = LLM(tiny, max_batch=4, **options)
    chain = Intervention(scale_by_position, 0.3), project_out(vectors[2], 1)
    params = [steered(*chain, **settings), steered(*chain[::-1], **settings), steered(**settings)]
    unit = torch.tensor(vectors[2] / np.linalg.norm(vectors[2]))

    def scale(hidden, layer, positions):
        return hidden * (1 + 0.3 * torch.sin(positions + layer)) if layer else hidden

    def project(hidden, layer, positions):
        return hidden - (hidden @ unit)[..., None] * unit * (layer == 1)

    changes = [
        lambda hidden, *place: project(scale(hidden, *place), *place),
        lambda hidden, *place: scale(project(hidden, *place), *place),
        lambda hidden, *place: hidden,
    ]
    for completion, change in zip(llm.generate([PROMPT[:60], "Short.", PROMPT[5:]], params), changes, strict=True):
        check_against_hooks(llm, oracle, completion, change, [0, -1])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite", "gemma3_text", "gemma4_small", "qwen3_5_text", "mixtral", "nemotron_h"])
def test_other_families_steer_as_transformers_does(written, family):
    folder, oracle = written(family)
    llm = LLM(folder, dtype="float32")
    [vector] = vectors_for(llm.model.config.hidden_size, 1)
    params = steered(add_vector(vector, 1), hidden_states=[2, -1], prompt_hidden_states=True)
    [completion] = llm.generate(PROMPT, params)
    check_against_hooks(llm, oracle, completion, lambda h, layer, _: h + torch.tensor(vector) * (layer == 1), [2, -1])


@pytest.mark.slow
def test_a_real_models_steered_reply_has_the_tokens_of_transformers():
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    llm = LLM(name, dtype="float32")
    oracle = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    [vector] = 5 * vectors_for(576, 1)
    messages = [{"role": "user", "content": "Tell me about the sea."}]
    reply = llm.chat(messages, SamplingParams(max_tokens=48, interventions=add_vector(vector, 15)))
    assert reply.token_ids != llm.chat(messages, SamplingParams(max_tokens=48)).token_ids
    with hooked(oracle, lambda hidden, layer, _: hidden + torch.tensor(vector) * (layer == 15)):
        expected = oracle.generate(torch.tensor([reply.prompt_token_ids]), max_new_tokens=48, do_sample=False)
    assert reply.token_ids == expected[0, len(reply.prompt_token_ids) :].tolist()
