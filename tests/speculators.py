"""A small target with a DFlash and an EAGLE-3 drafter. NumPy's legacy generator keeps their weights fixed."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.checkpoints import BYTE_TOKENS, edit_tensors, write_byte_tokenizer, write_model
from tests.families import family_config, randomize, write_family

PROMPT = [3, 141, 59, 26, 5, 35, 89, 79, 32, 38, 46, 26, 43, 38, 32, 79, 50, 28, 84, 197, 169]
HIDDEN = 32
LAYERS = 8
SHAPE = {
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
    "DFlash": SHAPE
    | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2}
    | {"block_size": 5, "num_target_layers": LAYERS, "dflash_config": {"mask_token_id": 1}},
    "EAGLE-3": SHAPE
    | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    | {"draft_vocab_size": 100},
}


def write_target(folder):
    write_model(folder, **SHAPE, num_hidden_layers=LAYERS)
    write_byte_tokenizer(folder)
    edit_tensors(folder, lambda all_: all_.update(_random({name: tensor.shape for name, tensor in all_.items()}, 0)))
    return folder


def write_as_saved(folder, saved):
    """A drafter with the config.json and the tensors' shapes that a library saved, and `drafter_tensors` in them."""
    folder.mkdir(exist_ok=True)
    save_file(drafter_tensors(saved["shapes"]), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(saved["config"]))
    return folder


def drafter_tensors(shapes):
    tensors = _random({name: shape for name, shape in shapes.items() if name.endswith(".weight")}, 1)
    tensors["norm.weight"] *= 5  # sure enough of itself to grow a deep tree
    if "d2t" in shapes:
        tokens = np.sort(np.random.RandomState(2).permutation(BYTE_TOKENS)[:100])
        tensors |= {"d2t": tokens - np.arange(100), "t2d": np.isin(np.arange(BYTE_TOKENS), tokens)}
    return {name: tensors[name] for name in shapes}


def write_speculator(folder, kind):
    shapes = {"fc": (HIDDEN, 3 * HIDDEN if kind == "EAGLE-3" else 2 * HIDDEN), "norm": (HIDDEN,)}
    if kind == "EAGLE-3":
        shapes |= _layer("midlayer", 2 * HIDDEN) | {"midlayer.hidden_norm": (HIDDEN,), "lm_head": (100, HIDDEN)}
    else:
        shapes |= _layer("layers.0", HIDDEN) | _layer("layers.1", HIDDEN) | {"hidden_norm": (HIDDEN,)}
        shapes |= {f"layers.{layer}.self_attn.{part}_norm": (16,) for layer in (0, 1) for part in "qk"}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    shapes |= {"d2t": (100,), "t2d": (BYTE_TOKENS,)} if kind == "EAGLE-3" else {}
    return write_as_saved(folder, {"config": CONFIGS[kind], "shapes": shapes})


def write_with_mtp_head(folder, family):
    """A Qwen3.5 whose head is a layer of transformers', joined as in vLLM. Returns the odds after PROMPT and a path."""
    import torch

    target = write_family(folder, family, vocab_size=BYTE_TOKENS)
    config = family_config(family, vocab_size=BYTE_TOKENS, num_hidden_layers=1, layer_types=["full_attention"])
    head = type(target.model)(config)
    hidden = config.hidden_size
    head.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
    head.embed_tokens = None
    head.pre_fc_norm_hidden, head.pre_fc_norm_embedding = (type(head.norm)(hidden, config.rms_norm_eps) for _ in "he")
    randomize(head).norm.weight.data += 4  # sure enough of itself to grow a deep tree
    head_tensors = {f"mtp.{name}": tensor.numpy() for name, tensor in head.state_dict().items()}
    edit_tensors(folder, lambda tensors: tensors.update(head_tensors))

    @torch.no_grad()
    def odds_after(path):
        states = target.model(torch.tensor([PROMPT])).last_hidden_state
        for count in range(1, len(path) + 1):
            embedded = target.model.embed_tokens(torch.tensor([PROMPT[1:] + path[:count]]))
            inputs = head.fc(torch.cat([head.pre_fc_norm_embedding(embedded), head.pre_fc_norm_hidden(states)], -1))
            states = torch.cat([states, head(inputs_embeds=inputs, use_cache=False).last_hidden_state[:, -1:]], 1)
        return target.lm_head(states[0, -1]).softmax(-1).tolist()

    return odds_after


def write_with_mtp_layer(folder, family):
    """As `write_with_mtp_head`, with the head as one more layer, as DeepSeek and GLM store it."""
    import torch
    from transformers.modeling_layers import MtpLayer

    target = write_family(folder, family, vocab_size=BYTE_TOKENS, num_nextn_predict_layers=1)
    body = target.model
    head = randomize(MtpLayer(target.config, type(body.layers[-1]), type(body.norm), len(body.layers) - 1))
    head.post_norm.weight.data += 4  # sure enough of itself to grow a deep tree
    tensors = {"embed_tokens.weight": body.embed_tokens.weight, "shared_head.head.weight": target.lm_head.weight}
    for name, tensor in head.state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        module, _, part = name.rpartition(".")
        if module != "mlp.experts":
            tensors[name] = tensor
            continue
        for expert, matrix in enumerate(tensor):
            halves = zip(("gate", "up"), matrix.chunk(2), strict=True) if part == "gate_up_proj" else [("down", matrix)]
            tensors |= {f"{module}.{expert}.{half}_proj.weight": rows for half, rows in halves}
    stored = {f"model.layers.{len(body.layers)}.{name}": tensor.detach().numpy() for name, tensor in tensors.items()}
    edit_tensors(folder, lambda others: others.update(stored))

    @torch.no_grad()
    def odds_after(path):
        states = body(torch.tensor([PROMPT])).last_hidden_state
        for count in range(1, len(path) + 1):
            embedded = body.embed_tokens(torch.tensor([PROMPT[1:] + path[:count]]))
            positions = torch.arange(states.shape[1])[None]
            mask = torch.full((states.shape[1],) * 2, -torch.inf).triu(1)[None, None]
            outputs = head(embedded, states, body.rotary_emb(states, positions), mask, positions, None)
            states = torch.cat([states, outputs[:, -1:]], 1)
        return target.lm_head(states[0, -1]).softmax(-1).tolist()

    return odds_after


def write_with_mtp_streams(folder, family):
    """As `write_with_mtp_head`, for Qwen4, whose head reads and feeds back all the streams."""
    import torch
    from transformers.masking_utils import create_compression_mask
    from transformers.modeling_layers import MtpLayerHC

    target = write_family(folder, family, vocab_size=BYTE_TOKENS, mtp_num_hidden_layers=1)
    body = target.model
    final = body.hyper_connection_mixer
    head = randomize(MtpLayerHC(target.config, type(body.layers[-1]), type(final.hc_norm), type(final), 3))
    head.hyper_connection_mixer.hc_norm.weight.data += 10  # sure enough of itself to grow a deep tree
    modules = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "mtp_block": "layers.0"}
    modules |= {"e_proj": "fc_embedding", "h_proj": "fc_hidden", "hyper_connection_mixer": "hyper_connection_mixer"}
    stored = {}
    for name, tensor in head.state_dict().items():
        module, _, rest = name.partition(".")
        stored[f"mtp.{modules[module]}.{rest}"] = tensor.numpy()
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    streams = []
    for mixer in (final, head.hyper_connection_mixer):
        mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))

    @torch.no_grad()
    def odds_after(path):
        body(torch.tensor([PROMPT]))
        states = streams.pop()
        for count in range(1, len(path) + 1):
            embedded = body.embed_tokens(torch.tensor([PROMPT[1:] + path[:count]]))
            positions = torch.arange(states.shape[1]).expand(3, 1, -1)
            mask = create_compression_mask(target.config, embedded, None)
            outputs = head(embedded, states, body.rotary_emb(embedded, positions), mask, positions, None)
            states = torch.cat([states, streams.pop()[:, -1:]], 1)
        return target.lm_head(outputs[0, -1]).softmax(-1).tolist()

    return odds_after


def write_with_mtp(folder, family):
    """In the form that the family's checkpoints have."""
    if family.startswith("qwen4"):
        return write_with_mtp_streams(folder, family)
    return (write_with_mtp_head if family.startswith("qwen") else write_with_mtp_layer)(folder, family)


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
