"""A small target with a DFlash and an EAGLE-3 drafter. NumPy's legacy generator keeps their weights fixed."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.checkpoints import BYTE_TOKENS, edit_tensors, write_byte_tokenizer, write_model

PROMPT = [3, 141, 59, 26, 5, 35, 89, 79, 32, 38, 46, 26, 43, 38, 32, 79, 50, 28, 84, 197, 169]
HIDDEN, LAYERS = 32, 8
_SHAPE = {
    "vocab_size": BYTE_TOKENS,
    "hidden_size": HIDDEN,
    "intermediate_size": 40,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 320,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
}
CONFIGS = {
    "DFlash": _SHAPE
    | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2}
    | {"block_size": 5, "num_target_layers": LAYERS, "dflash_config": {"mask_token_id": 1}},
    "EAGLE-3": _SHAPE
    | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    | {"draft_vocab_size": 100},
}


def write_target(folder):
    write_model(folder, **_SHAPE, num_hidden_layers=LAYERS)
    write_byte_tokenizer(folder)
    edit_tensors(folder, lambda all_: all_.update(_random({name: one.shape for name, one in all_.items()}, 0)))
    return folder


def write_speculator(folder, kind):
    shapes = {"fc": (HIDDEN, 3 * HIDDEN if kind == "EAGLE-3" else 2 * HIDDEN), "norm": (HIDDEN,)}
    if kind == "EAGLE-3":
        shapes |= _layer("midlayer", 2 * HIDDEN) | {"midlayer.hidden_norm": (HIDDEN,), "lm_head": (100, HIDDEN)}
    else:
        shapes |= _layer("layers.0", HIDDEN) | _layer("layers.1", HIDDEN) | {"hidden_norm": (HIDDEN,)}
        shapes |= {f"layers.{layer}.self_attn.{part}_norm": (16,) for layer in (0, 1) for part in "qk"}
    tensors = _random({f"{name}.weight": shape for name, shape in shapes.items()}, 1)
    tensors["norm.weight"] *= 5  # sure enough of itself to grow a deep tree
    if kind == "EAGLE-3":
        tokens = np.sort(np.random.RandomState(2).permutation(BYTE_TOKENS)[:100])
        tensors |= {"d2t": tokens - np.arange(100), "t2d": np.isin(np.arange(BYTE_TOKENS), tokens)}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind]))
    return folder


def _layer(name, inputs):
    attention = {"q_proj": (32, inputs), "k_proj": (16, inputs), "v_proj": (16, inputs), "o_proj": (HIDDEN, 32)}
    mlp = {"gate_proj": (40, HIDDEN), "up_proj": (40, HIDDEN), "down_proj": (HIDDEN, 40)}
    return (
        {f"{name}.self_attn.{part}": shape for part, shape in attention.items()}
        | {f"{name}.mlp.{part}": shape for part, shape in mlp.items()}
        | {f"{name}.{part}_layernorm": (HIDDEN,) for part in ("input", "post_attention")}
    )


def _random(shapes, seed):
    random = np.random.RandomState(seed)
    return {
        name: (random.uniform(0.5, 1.5, shape) if "norm" in name else random.normal(0, 0.2, shape)).astype(np.float32)
        for name, shape in sorted(shapes.items())
    }
