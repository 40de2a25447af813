"""Adapters against PEFT: its files here, ours there, and their gradients."""

import jax
import numpy as np
import optax
import pytest
import torch
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer import ModelError
from tests.adapters import open_in_peft, random_lora, write_adapter
from tests.checkpoints import edit_json, torch_logits, write_model
from tests.families import SETTINGS, family_config, randomize

TOKENS = np.random.default_rng(0).integers(2, 258, (2, 24))


def test_an_adapter_from_peft_gives_its_logits_gradient_and_tokens(tiny, model, tmp_path):
    patterns = {"rank_pattern": {"v_proj": 2, r"1\.mlp\.up_proj": 7}, "alpha_pattern": {"k_proj": 20}}
    oracle = write_adapter(tiny, tmp_path / "peft", use_rslora=True, **patterns)
    lora = jaxinfer.load_lora(tmp_path / "peft", model)
    expected = torch_logits(oracle, TOKENS)
    np.testing.assert_allclose(jaxinfer.logits(model, TOKENS, lora=lora), expected, atol=2e-4)
    np.testing.assert_allclose(jaxinfer.logits(jaxinfer.merge_lora(model, lora), TOKENS), expected, atol=2e-4)
    assert np.abs(jaxinfer.logits(model, TOKENS) - expected).max() > 0.5

    gradient = jax.grad(lambda lora: (jaxinfer.logits(model, TOKENS, lora=lora) ** 2).mean())(lora)
    module = oracle.base_model.model.model.layers[0].self_attn.v_proj
    factors = module.lora_A.default.weight, module.lora_B.default.weight
    theirs = torch.autograd.grad(oracle(torch.tensor(TOKENS)).logits.square().mean(), factors)
    for ours, their in zip(gradient.factors["model.layers.0.self_attn.v_proj"], theirs, strict=True):
        np.testing.assert_allclose(ours, their, atol=1e-5)

    jaxinfer.save(lora, tmp_path / "again")
    np.testing.assert_allclose(torch_logits(open_in_peft(tiny, tmp_path / "again"), TOKENS), expected, atol=1e-5)


def test_generate_takes_an_adapter(tiny, model, tmp_path):
    oracle = write_adapter(tiny, tmp_path, target_modules=["q_proj", "v_proj"])
    result = jaxinfer.generate(model, TOKENS, [24, 24], max_tokens=20, lora=jaxinfer.load_lora(tmp_path, model))
    np.testing.assert_array_equal(result.sequences, oracle.generate(torch.tensor(TOKENS), max_new_tokens=20))


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("family", SETTINGS)
def test_every_family_s_adapters_open_in_peft_and_come_back(written, family, tmp_path):
    folder = written(family)[0]
    lora = random_lora(model := jaxinfer.load(folder), 0)
    jaxinfer.save(lora, tmp_path / "ours")
    oracle = open_in_peft(folder, tmp_path / "ours")
    np.testing.assert_allclose(jaxinfer.logits(model, TOKENS, lora=lora), torch_logits(oracle, TOKENS), atol=1e-3)
    oracle.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)  # "auto" asks the hub
    assert jax.tree.all(jax.tree.map(np.array_equal, jaxinfer.load_lora(tmp_path / "theirs", model), lora))


def test_peft_s_adapter_for_the_joined_matrix_of_latent_attention(written, tmp_path):
    folder = written("deepseek_v3")[0]
    oracle = write_adapter(folder, tmp_path, target_modules=["kv_b_proj"])
    model = jaxinfer.load(folder)
    expected = torch_logits(oracle, TOKENS)
    np.testing.assert_allclose(
        jaxinfer.logits(model, TOKENS, lora=jaxinfer.load_lora(tmp_path, model)), expected, atol=2e-4
    )
    assert np.abs(torch_logits(written("deepseek_v3")[1], TOKENS) - expected).max() > 0.1


def test_a_multimodal_gemma_s_adapter_goes_both_ways(tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=family_config("gemma3_text"), vision_config=vision | {"image_size": 256})
    randomize(Gemma3ForConditionalGeneration(config)).save_pretrained(base := tmp_path / "base")
    lora = random_lora(model := jaxinfer.load(base), 0)
    jaxinfer.save(lora, tmp_path / "ours")
    expected = torch_logits(open_in_peft(base, tmp_path / "ours"), TOKENS)
    np.testing.assert_allclose(jaxinfer.logits(model, TOKENS, lora=lora), expected, atol=1e-3)
    assert jaxinfer.load_lora(tmp_path / "ours", model).factors.keys() == lora.factors.keys()

    oracle = write_adapter(base, tmp_path / "theirs", target_modules=["q_proj"])
    assert any("vision_tower" in name for name in load_file(tmp_path / "theirs/adapter_model.safetensors"))
    theirs = jaxinfer.load_lora(tmp_path / "theirs", model)
    np.testing.assert_allclose(jaxinfer.logits(model, TOKENS, lora=theirs), torch_logits(oracle, TOKENS), atol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"target_modules": ["lm_head", "q_proj"], "bias": "all", "modules_to_save": ["norm"]}),
        ("qwen2", {"init_lora_weights": "pissa", "save_embedding_layers": True}),
        ("qwen2", {"init_lora_weights": "olora"}),
        pytest.param(
            "gemma3_text", {"target_modules": ["lm_head"], "modules_to_save": ["norm"]}, marks=pytest.mark.slow
        ),
        pytest.param("gemma4_small", {}, marks=pytest.mark.slow),
        pytest.param("mixtral", {"target_modules": ["q_proj", "gate"]}, marks=pytest.mark.slow),
    ],
)
def test_an_adapter_as_peft_saves_it_gives_the_logits_that_peft_loads(written, tmp_path, family, settings):
    folder = written(family)[0]
    write_adapter(folder, tmp_path / "peft", **settings)
    expected = torch_logits(open_in_peft(folder, tmp_path / "peft"), TOKENS)
    lora = jaxinfer.load_lora(tmp_path / "peft", model := jaxinfer.load(folder))
    np.testing.assert_allclose(jaxinfer.logits(model, TOKENS, lora=lora), expected, atol=1e-3)
    jaxinfer.save(lora, tmp_path / "ours")
    np.testing.assert_allclose(torch_logits(open_in_peft(folder, tmp_path / "ours"), TOKENS), expected, atol=1e-3)


def test_a_saved_embedding_is_known_for_a_copy_of_a_quantized_one(tiny, tmp_path):
    write_adapter(tiny, tmp_path, save_embedding_layers=True)
    assert jaxinfer.load_lora(tmp_path, jaxinfer.load(tiny, "int4")).rank == 4


def test_the_names_that_training_wrappers_add_are_taken_off(tiny, model, tmp_path):
    write_adapter(tiny, tmp_path)
    expected = jaxinfer.load_lora(tmp_path, model)
    path = tmp_path / "adapter_model.safetensors"
    tensors = load_file(path)
    for old, new in [
        ("base_", "_orig_mod.base_"),
        (".mlp", "._checkpoint_wrapped_module.mlp"),
        ("model.layers", "layers"),
    ]:
        save_file({name.replace(old, new): tensor for name, tensor in tensors.items()}, path)
        assert jax.tree.all(jax.tree.map(np.array_equal, jaxinfer.load_lora(tmp_path, model), expected))


@pytest.mark.parametrize("quant", ["int4", pytest.param("int8", marks=pytest.mark.slow)])
def test_optax_trains_an_adapter_over_a_quantized_base(tiny, tmp_path, quant):
    model = jaxinfer.load(tiny, quant)
    optimizer = optax.adam(1e-2)
    lora = jaxinfer.new_lora(model, jax.random.key(0), rank=4, targets=["o_proj", "mlp.up_proj"])

    @jax.jit
    def step(lora, state):
        loss, gradient = jax.value_and_grad(lambda lora: -jaxinfer.logprobs(model, TOKENS, lora=lora).mean())(lora)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(lora, updates), state, loss

    state = optimizer.init(lora)
    losses = []
    for _ in range(30):
        before = lora
        lora, state, loss = step(lora, state)
        losses.append(loss)
    assert losses[-1] < losses[0] - 1

    jaxinfer.save(model, tmp_path / "base")
    jaxinfer.save(before, tmp_path / "adapter")
    scores = jax.nn.log_softmax(torch_logits(open_in_peft(tmp_path / "base", tmp_path / "adapter"), TOKENS))
    theirs = np.take_along_axis(scores[:, :-1], TOKENS[:, 1:, None], axis=-1)
    assert -float(theirs.sum()) / TOKENS.size == pytest.approx(float(losses[-1]), abs=1e-4)


def test_an_adapter_that_cannot_be_used_is_named(tiny, model, tmp_path):
    def refused(message, folder=tmp_path):
        with pytest.raises(ModelError, match=message):
            jaxinfer.load_lora(folder, model)

    write_model(tmp_path / "other", hidden_size=48)
    write_adapter(tmp_path / "other", tmp_path)
    refused(r"factors for model.layers.0.* at rank 4 this model needs")
    with pytest.raises(ModelError, match="the adapter is for other, whose layers have other shapes"):
        jaxinfer.logits(model, TOKENS, lora=jaxinfer.load_lora(tmp_path, jaxinfer.load(tmp_path / "other")))
    write_adapter(tiny, tmp_path, use_dora=True)
    refused("use_dora")
    write_adapter(tiny, tmp_path, target_modules=["embed_tokens"])
    refused("it adapts model.embed_tokens")
    trained = write_adapter(tiny, tmp_path, modules_to_save=["lm_head"])
    trained.base_model.model.lm_head.modules_to_save.default.weight.data[3, 3] += 1e-3
    trained.save_pretrained(tmp_path)
    refused("its own lm_head.weight, which differs from the base's")
    write_adapter(tiny, tmp_path)
    edit_json(tmp_path / "adapter_config.json", r=8)
    refused(r"are \[4, 100\] and \[72, 4\], and at rank 8")
    edit_json(tmp_path / "adapter_config.json", r="4")
    refused("r must be a positive number")
    edit_json(tmp_path / "adapter_config.json", r=4, init_lora_weights="pissa_niter_4")
    refused("'pissa_niter_4' changes the base")
    edit_json(tmp_path / "adapter_config.json", init_lora_weights=True, kasa_config={"beta": 1})
    refused("kasa_config")
    edit_json(tmp_path / "adapter_config.json", kasa_config=None)
    weights = tmp_path / "adapter_model.safetensors"
    save_file(dict(list(load_file(weights).items())[1:]), weights)
    refused("only one of the two factors")
    weights.write_bytes(weights.read_bytes()[:-9])
    refused("cut off")
    weights.rename(tmp_path / "adapter_model.bin")
    refused("pickle")
    refused("lacks adapter_config.json", tiny)
    with pytest.raises(ModelError, match=r"called 'proj'; choose targets from q_proj, k_proj"):
        jaxinfer.new_lora(model, jax.random.key(0), targets="proj")
