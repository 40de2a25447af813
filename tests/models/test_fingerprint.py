"""Snapshots on disk are named by a model's fingerprint. A setting that it left out would load the wrong keys."""

from dataclasses import fields, is_dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.backends.route import Route
from jaxinfer.bench.synthetic import SHAPES
from jaxinfer.models.decoder import forward
from jaxinfer.models.fingerprint import fingerprint
from jaxinfer.models.layer import Nodes
from jaxinfer.models.mixers.attention import QueryGrowth
from jaxinfer.models.model import Model
from jaxinfer.models.weights import build_params

LLAMA = replace(SHAPES["tiny"], blocks=SHAPES["tiny"].blocks[:1])
CONFIGS = {"llama": LLAMA, "hybrid": SHAPES["tiny-hybrid"], "experts": SHAPES["tiny-experts"]}
CONFIGS["sparse"] = SHAPES["tiny-sparse"]
OTHER_WORDS = {"qkv": "qk", "before": "after"}
IN_PLACE_OF_NONE = {"activation": "relu2", "query_growth": QueryGrowth(0.1, 8)}
PARTS = {"experts", "streams", "indexer", "ngrams"}  # that one config lacks, and another has
NOT_IN_THE_CACHE = {"context_length", "longest_context", "logit_scale", "logit_cap", "state_scale"}
NOT_IN_THE_CACHE |= {"scales_input_embeddings"}  # a token's embedding is scaled once either way


def variants(value, name=""):
    """Yields (name, value) with one setting changed, for every field at any depth. A new field needs no entry here."""
    if is_dataclass(value):
        for field in fields(value):
            for path, changed in variants(getattr(value, field.name), field.name):
                yield path, replace(value, **{field.name: changed})
    elif hasattr(value, "_fields"):
        for field in value._fields:
            for path, changed in variants(getattr(value, field), field):
                yield path, value._replace(**{field: changed})
    elif isinstance(value, tuple):
        for index in {0, len(value) - 1}:
            for path, changed in variants(value[index], name):
                yield path, (*value[:index], changed, *value[index + 1 :])
    elif isinstance(value, bool):
        yield name, not value
    elif isinstance(value, str):
        yield name, OTHER_WORDS[value]
    elif name in IN_PLACE_OF_NONE:
        yield name, IN_PLACE_OF_NONE[name]
    elif value is not None or name not in PARTS:
        yield name, 2 * value if value and np.isfinite(value) else 8


def model_of(config, make=np.ones):
    return Model(build_params(config, lambda spec: make(spec.shape, np.float32)), config, Route(), "float32", (), 131)


def fingerprint_of(config):
    return fingerprint(jax.device_put(model_of(config)))


@pytest.mark.parametrize("name", CONFIGS)
def test_every_setting_that_reaches_the_cache_changes_the_fingerprint(name):
    usual = fingerprint_of(CONFIGS[name])
    ignored = {setting for setting, config in variants(CONFIGS[name]) if fingerprint_of(config) == usual}
    assert ignored == NOT_IN_THE_CACHE


def test_the_settings_that_the_fingerprint_leaves_out_change_no_hidden_state():
    def hidden_states(config):
        model = model_of(config, np.random.default_rng(0).standard_normal)
        cache = model.empty_cache(1, 0)
        return jax.jit(forward)(model, jnp.arange(4)[None], Nodes.chain(cache.lengths, jnp.ones((1, 4), bool)), cache)[
            0
        ]

    changed = replace(LLAMA, **dict.fromkeys(NOT_IN_THE_CACHE, 3))
    np.testing.assert_array_equal(hidden_states(changed), hidden_states(LLAMA))
