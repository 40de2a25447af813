"""Checks that need four devices. They run in a process of their own, as JAX counts its devices once."""

import math
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
from starlette.testclient import TestClient

import jaxinfer
from jaxinfer import LLM, SamplingParams
from jaxinfer.engine import draft_policy, step_costs
from jaxinfer.kv_cache.cache import CacheLayout
from jaxinfer.models.mixers.latent_attention import LatentAttention
from jaxinfer.models.weights import specs
from jaxinfer.server.access import Access
from jaxinfer.server.app import Service, create_app
from jaxinfer.server.limits import ServerLimits
from jaxinfer.spec.hidden_state import HiddenStateDrafter
from tests.adapters import random_lora
from tests.drafting import free_costs
from tests.speculators import write_speculator, write_target

TARGETS = ["lm_head", "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PROMPTS = ["A prompt that is long enough to fill several pages of the cache", "Another"]
TOKENS = np.random.default_rng(0).integers(0, 258, (2, 40))


def engine(folder):
    params = SamplingParams(max_tokens=48)
    mesh = jax.make_mesh((4,), ["x"])
    expected = [completion.token_ids for completion in LLM(folder, draft="none", max_batch=1).generate(PROMPTS, params)]
    draft_policy.measured_costs = free_costs
    draft_policy.measured_plain_step = lambda *_: 1
    with tempfile.TemporaryDirectory() as kept:
        for cached in (0, 48):
            llm = LLM(folder, draft=folder, mesh=mesh, max_batch=1, cache_dir=kept)
            replies = llm.generate(PROMPTS, params)
            llm.engine.scheduler.cache.offloader.folder.flush()
            assert [reply.token_ids for reply in replies] == expected
            assert replies[0].stats.cached_tokens == cached
            assert replies[0].stats.steps < 24

    llm.warm_up()  # the program without room for guesses too
    assert min(step_costs.time_passes(llm.model, 1, 2).values()) > 0

    def share(tree):
        leaves = jax.tree.leaves(tree)
        return sum(leaf.addressable_data(3).nbytes for leaf in leaves)

    whole = jaxinfer.load(folder)
    copied = sum(whole.params.get(spec).nbytes for spec in specs(whole.config) if not spec.is_split(4))
    assert share(llm.model) - copied < 0.33 * (sum(leaf.nbytes for leaf in jax.tree.leaves(whole)) - copied)
    kv_heads = 1 if isinstance(whole.config.blocks[0].mixer, LatentAttention) else 2
    ours, theirs = (without_copied_pools(model.cache_layout) for model in (llm.model, whole))
    assert ours.bytes_per_token <= theirs.bytes_per_token / kv_heads
    assert ours.bytes_per_slot <= theirs.bytes_per_slot / 2


def without_copied_pools(layout):
    """Every device has the whole of Qwen4's histories and index keys."""
    pools = [layout.pools[index] for index in {place.pool for place in layout.places}]
    return CacheLayout(tuple(getattr(pool, "kv", pool) for pool in pools), ())


def functions(folder):
    """Inside the caller's own jit, on a mesh that has another axis too."""
    mesh = jax.make_mesh((2, 2), ["data", "tensor"])
    whole = jaxinfer.load(folder)
    split = jaxinfer.load(folder, mesh=mesh)
    np.testing.assert_allclose(jaxinfer.logits(split, TOKENS), jaxinfer.logits(whole, TOKENS), atol=2e-4)
    by_row = jax.device_put(TOKENS, jax.NamedSharding(mesh, jax.P("data")))
    np.testing.assert_array_equal(jaxinfer.logits(split, by_row), jaxinfer.logits(split, TOKENS))
    generate = jax.jit(lambda model: jaxinfer.generate(model, TOKENS, [40, 9], max_tokens=20, draft=whole).tokens)
    np.testing.assert_array_equal(generate(split), generate(whole))

    gradient = jax.jit(jax.grad(lambda model: jaxinfer.logits(model, TOKENS).var()))
    with jax.set_mesh(mesh):
        ours = jax.device_get(gradient(split).params)
    theirs = gradient(whole).params
    np.testing.assert_allclose(ours.embedding, theirs.embedding, atol=1e-4)
    norms = "attention_norm", "attention_out_norm", "attention_streams_norm"
    norm = next(name for name in norms if getattr(theirs.layers[0], name) is not None)
    np.testing.assert_allclose(getattr(ours.layers[0], norm), getattr(theirs.layers[0], norm), atol=1e-4)


def copied_heads(folder):
    """With more devices than KV heads, training is still one device's.

    The steps are small and plain. Adam would hide a gradient's scale, and with its large steps a random hybrid model
    diverges from itself after a change in the last bit of its weights.
    """

    def loss(model):
        scores = jaxinfer.logits(model, TOKENS[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(scores, TOKENS[:, 1:]).mean()

    gradient = jax.jit(jax.grad(loss))
    start = jaxinfer.load(folder)
    rate = 1e-3 / float(optax.tree.norm(gradient(start)))

    def trained(model):
        for _ in range(3):
            model = jax.tree.map(lambda weight, slope: weight - rate * slope, model, gradient(model))
        return np.asarray(jaxinfer.logits(model, TOKENS))

    expected = trained(start)
    change = np.linalg.norm(expected - np.asarray(jaxinfer.logits(start, TOKENS)))
    mesh = jax.make_mesh((4,), ["x"])
    with jax.set_mesh(mesh):
        actual = trained(jaxinfer.load(folder, mesh=mesh))
    assert np.linalg.norm(actual - expected) < 0.01 * change


def replicas(folder, layout):
    """Along a `data` axis, each replica takes some of the prompts."""
    prompts = [*PROMPTS, "A third"]
    params = SamplingParams(max_tokens=24, temperature=0.5, seed=0, n=2, lora="a")
    whole = jaxinfer.load(folder)
    doubled = jax.tree.map(lambda x: 1.5 * x, whole)
    options = {"loras": {"a": random_lora(whole, 0, targets=TARGETS)}, "max_batch": 2}
    before, after = (
        [completion.token_ids for completion in LLM(model, draft="none", **options).generate(prompts, params)]
        for model in (whole, doubled)
    )
    sizes = {"data": 2, "tensor": 2} if layout == "split" else {"data": 3}
    mesh = jax.make_mesh(tuple(sizes.values()), list(sizes), devices=jax.devices()[: math.prod(sizes.values())])
    llm = LLM(whole, mesh=mesh, draft=folder, **options)
    counts = {}
    assert [completion.token_ids for completion in llm.generate(prompts, params)] == before
    for engine in llm.engines:
        devices = frozenset(jax.tree.leaves(engine.runner.device_state)[0].devices())
        counts[devices] = engine.scheduler.cache.pages.idle
    assert len(counts) == mesh.shape["data"] and all(counts.values())
    llm.update_params(jax.tree.map(lambda x: 1.5 * x, jaxinfer.load(folder, mesh=mesh)))
    assert [completion.token_ids for completion in llm.generate(prompts, params)] == after
    if layout == "whole":
        served_replicas(llm)


def served_replicas(llm):
    """A server uses every replica, and sends a prompt back to the replica that has it."""
    service = Service({"m": llm}, ServerLimits(10_000, 64, 2, 320, 0), {"temperature": 0})
    prompts = [letter * 40 for letter in "abcdef"]
    llm.release_cache()
    with TestClient(create_app(service, Access())) as client, ThreadPoolExecutor(len(prompts)) as users:

        def cached_tokens(prompt):
            usage = client.post("/v1/completions", json={"prompt": prompt, "max_tokens": 200}).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert not any(users.map(cached_tokens, prompts))
        assert all(engine.scheduler.cache.pages.idle for engine in llm.engines)
        assert set(map(cached_tokens, prompts)) == {32}
    service.stop()


def adapters(folder):
    """They train, merge and save as on one device, with more devices than KV heads and with an odd batch."""
    whole = jaxinfer.load(folder)
    tokens = TOKENS[[0, 1, 0]]
    lora = random_lora(whole, 0)
    gradient = jax.jit(jax.grad(lambda lora, model: jaxinfer.logprobs(model, tokens, lora=lora).mean()))
    expected = gradient(lora, whole)
    scores = jaxinfer.logits(whole, tokens, lora=lora)
    for mesh in (jax.make_mesh((2, 2), ["data", "tensor"]), jax.make_mesh((4,), ["tensor"])):
        split = jaxinfer.load(folder, mesh=mesh)
        with jax.set_mesh(mesh):
            jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-3), gradient(lora, split), expected)
        with tempfile.TemporaryDirectory() as out:
            jaxinfer.save(jaxinfer.merge_lora(split, lora), out)
            np.testing.assert_allclose(jaxinfer.logits(jaxinfer.load(out), tokens), scores, atol=1e-3)


def formats(folder):
    """Where the cuts fall between groups, the weights are those of one device."""
    mesh = jax.make_mesh((2,), ["x"], devices=jax.devices()[:2])
    for quant, route in (("int4", "xla"), ("nvfp4", "pallas-interpret"), ("int8", "native")):
        whole, split = (
            jaxinfer.logits(jaxinfer.load(folder, quant, route=route, mesh=devices), TOKENS) for devices in (None, mesh)
        )
        assert np.abs(np.asarray(split) - whole).mean() < (0.05 if quant == "int8" else 1e-4)


def updates(folder):
    """Split weights are rounded as they are in loading."""
    params = SamplingParams(max_tokens=20)
    mesh = jax.make_mesh((2,), ["x"], devices=jax.devices()[:2])
    policy = jaxinfer.load(folder, mesh=mesh)
    for quant in (None, "int8", "nvfp4"):
        llm = LLM(folder, quant=quant, mesh=mesh, draft="none")
        expected = llm.generate(PROMPTS[0], params)[0].logprobs
        llm.update_params(jax.tree.map(lambda x: 2 * x, policy))
        assert llm.generate(PROMPTS[0], params)[0].logprobs != expected
        llm.update_params(policy)
        assert llm.generate(PROMPTS[0], params)[0].logprobs == expected


def trained_drafters(folder, kind):
    """They borrow a table that is split among the devices."""
    params = SamplingParams(max_tokens=48)
    mesh = jax.make_mesh((2,), ["x"], devices=jax.devices()[:2])
    draft_policy.measured_costs = free_costs
    draft_policy.measured_plain_step = lambda *_: 1
    HiddenStateDrafter.with_own_costs = lambda _, budget: budget
    target = write_target(Path(folder, "target"))
    drafter = write_speculator(Path(folder, kind), kind)
    whole, split = (
        LLM(target, draft=drafter, mesh=devices, max_batch=1).generate(PROMPTS, params) for devices in (None, mesh)
    )
    assert [(completion.token_ids, completion.stats.steps) for completion in split] == [
        (completion.token_ids, completion.stats.steps) for completion in whole
    ]


def training(folder):
    """Four devices take the steps that one does."""
    with tempfile.TemporaryDirectory() as work:
        (data := Path(work, "data.txt")).write_text("".join(f"What is {n} and {n}?\n" for n in range(60)))
        for name, train in (
            ("student", partial(jaxinfer.distill_student, layers=1)),
            ("drafter", jaxinfer.distill_drafter),
        ):
            scores = []
            for mesh in (None, jax.make_mesh((2, 2), ["x", "y"])):
                settings = jaxinfer.Training(
                    steps=30, batch=4, width=64, reply_tokens=16, learning_rate=0.005, mesh=mesh
                )
                made = train(folder, data, Path(work, name), training=settings, overwrite=True)
                scores.append(next(iter(made.get("training", made)["held_out"].values())))
            assert abs(scores[1]["after"] - scores[0]["after"]) < 0.02 * abs(scores[0]["after"] - scores[0]["before"])


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    globals()[sys.argv[1]](*sys.argv[2:])
