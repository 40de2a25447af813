import pytest

from jaxinfer import ModelError
from jaxinfer.models.families import read_family

BASE = {
    "model_type": "llama",
    "vocab_size": 9,
    "hidden_size": 64,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
MODERN = BASE | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500}, "dtype": "bfloat16"}


@pytest.mark.parametrize(
    "spelling",
    [
        BASE | {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2}, "torch_dtype": "bfloat16"},
        BASE
        | {"rope_theta": 500, "rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 2}, "head_dim": None},
        {"model_type": "wrapper", "text_config": MODERN},
    ],
)
def test_spellings_of_one_model(spelling):
    assert read_family(spelling) == read_family(MODERN) != read_family(BASE)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mscale": 3}}, "mscale"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(change, named):
    with pytest.raises(ModelError, match=named):
        read_family(BASE | change)


def test_an_unknown_key_is_named(caplog):
    read_family(BASE | {"logit_scale": 3, "use_cache": True})
    assert caplog.messages[0].endswith(": logit_scale")
