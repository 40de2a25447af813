"""Has other libraries save and run drafters, and keeps their configs, shapes and odds in libraries.json.

Run it once with the argument `speculators` (0.9.0) and once with `modelopt` (0.49), each with that package installed.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.speculators import PROMPT, SHAPE, drafter_tensors, write_target

SLIDING = {"use_sliding_window": True, "sliding_window": 7}


def likeliest(logits, offsets, count):
    chances, rows = logits.softmax(-1).topk(count)
    tokens = rows if offsets is None else rows + offsets[rows]
    return {int(token): round(float(chance), 6) for token, chance in zip(tokens, chances, strict=True)}


def tree_of(odds_after, path, chance=1):
    """The odds after each path that has a chance of 2%, by its tokens."""
    found = {" ".join(map(str, path)): (odds := odds_after(path))}
    for token, given_parent in odds.items():
        found |= (
            tree_of(odds_after, [*path, token], chance * given_parent)
            if chance * given_parent > 0.02 and len(path) < 9
            else {}
        )
    return found


def saved_in(folder):
    """What a library wrote, and the weights that the tests will put there."""
    config = json.loads((folder / "config.json").read_text().replace(str(folder.parent), "."))
    shapes = {name: list(tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}
    weights = {name: torch.tensor(array) for name, array in drafter_tensors(shapes).items()}
    return {"config": config, "shapes": shapes}, weights


def from_speculators(folder, config_class, model_class, layer, **options):
    from speculators import SpeculatorsConfig, VerifierConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    verifier = VerifierConfig.from_pretrained(str(folder / "target"))
    proposals = {"proposal_methods": [GreedyTokenProposalConfig()], "default_proposal_method": "greedy"}
    about = SpeculatorsConfig(algorithm=config_class().speculators_model_type, verifier=verifier, **proposals)
    layers = AutoConfig.for_model(**SHAPE | layer, attn_implementation="eager")
    model = model_class(
        config_class(transformer_layer_config=layers, speculators_config=about, draft_vocab_size=100, **options)
    )
    model.save_pretrained(folder / "drafter")
    saved, weights = saved_in(folder / "drafter")
    model.load_vocab_mappings(weights["t2d"], weights["d2t"])
    model.load_verifier_weights()
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model.eval(), saved


def ask_eagle(folder, states, root, layer, **options):
    """The library's training pass gives the logits after each token of a path, a step at a time."""
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    layer = {"num_hidden_layers": 1} | layer
    model, saved = from_speculators(folder, Eagle3SpeculatorConfig, Eagle3DraftModel, layer, **options)
    tapped = torch.cat([states[tap] for tap in options.get("eagle_aux_hidden_state_layer_ids", (2, 4, 5))], -1)
    logits = []
    model.lm_head.register_forward_hook(lambda *call: logits.append(call[-1]))

    def odds_after(path):
        tokens = torch.tensor([PROMPT[1:] + path])
        padded = torch.nn.functional.pad(tapped, (0, 0, 0, len(path) - 1))
        model(padded, tokens, torch.zeros_like(tokens), ttt_steps=len(path))
        return likeliest(logits[-1][0, len(PROMPT) - 1], model.d2t, 4)

    return saved | {"odds": tree_of(odds_after, [root])}


def ask_dflash(folder, states, root):
    """A sliding layer, which is causal, and a full one. The window moves with the query, as vLLM serves it."""
    from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig

    layer = {"model_type": "qwen3", "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    options = {"block_size": 5, "mask_token_id": 1, "aux_hidden_state_layer_ids": [1, 6]}
    model, saved = from_speculators(folder, DFlashSpeculatorConfig, DFlashDraftModel, layer | SLIDING, **options)
    tokens = torch.tensor([[*PROMPT, root, 0, 0, 0, 0]])
    tapped = torch.nn.functional.pad(torch.cat([states[1], states[6]], -1), (0, 0, 0, 5))
    anchor = (torch.tensor([len(PROMPT)]), torch.tensor([True]))
    build_masks = model._build_attention_mask

    def masks(*arguments):
        full, sliding, *rest = build_masks(*arguments)
        for place in range(5):
            sliding[..., place, : len(PROMPT) + place + 1 - SLIDING["sliding_window"]] = -torch.inf
        return full, sliding, *rest

    model._build_attention_mask = masks
    with mock.patch("speculators.models.dflash.core.select_anchors", return_value=anchor):
        inputs = tapped, tokens, torch.ones_like(tokens), tapped[..., :32], torch.zeros_like(tokens)
        logits = model._backbone_forward(*inputs, max_anchors=1)[1]
    return saved | {"odds": [likeliest(place, model.d2t, 8) for place in logits[0, 1:]]}


def ask_speculators(folder, target):
    output = target(torch.tensor([PROMPT]), output_hidden_states=True)
    given = folder, output.hidden_states, int(output.logits[0, -1].argmax())
    newer = {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [1, 3, 6, 7]}
    return {
        "speculators EAGLE-3": ask_eagle(
            *given, {"model_type": "llama"}, norm_before_residual=True, norm_before_fc=True
        ),
        "speculators EAGLE-3.1": ask_eagle(*given, {"model_type": "qwen3"}, **newer),
        "speculators DFlash": ask_dflash(*given),
    }


def ask_modelopt(folder, target):
    """Its own generation, made to follow the path."""
    import modelopt.torch.speculative as speculative
    from modelopt.torch.export import export_speculative_decoding

    shape = {key: SHAPE[key] for key in ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")}
    architecture = shape | {"use_aux_hidden_state": True, "use_last_layernorm": True, "torch_dtype": "float32"}
    # By default its export states another RoPE than the one that it runs.
    config = {"eagle_architecture_config": architecture | {"has_lm_head": True}, "eagle_export_rope_scaling": {}}
    speculative.convert(target, [("eagle", config)])
    export_speculative_decoding(target, export_dir=folder / "drafter")
    saved, weights = saved_in(folder / "drafter")
    target.eagle_module.load_state_dict(weights)
    forward = target._eagle_forward
    prompt = torch.tensor([PROMPT])

    def odds_after(path):
        found = []

        def steered(*arguments):
            after_norm, before_norm, logits, cache = forward(*arguments)
            found.append(likeliest(logits[0, -1], None, 4))
            logits[0, -1, path[len(found) % len(path)]] = torch.inf
            return after_norm, before_norm, logits, cache

        with mock.patch.object(target, "_eagle_forward", steered):
            target.pseudo_speculative_generate(prompt, len(path))
        return found[-1]

    root = int(target.pseudo_speculative_generate(prompt, 0)[0])
    return {"ModelOpt EAGLE-3": saved | {"odds": tree_of(odds_after, [root])}}


if __name__ == "__main__":
    path = Path(__file__).with_name("libraries.json")
    ask = {"speculators": ask_speculators, "modelopt": ask_modelopt}
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(write_target(Path(name, "target"))).eval()
        answers = ask[sys.argv[1]](Path(name), model)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | answers) + "\n")
