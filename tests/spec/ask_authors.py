"""Has the authors' own code run the drafters of tests/speculators.py, and keeps its odds in authors.json.

To run it, put the packages `dflash` (z-lab/dflash, 44947fb) and `eagle` (SafeAILab/EAGLE, cb7e084) on PYTHONPATH.
"""

import json
import tempfile
from pathlib import Path

import torch
from dflash.model import DFlashDraftModel, extract_context_feature
from eagle.model import cnets
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.speculators import CONFIGS, LAYERS, PROMPT, write_speculator, write_target


def likeliest(logits, tokens, count):
    chances, places = logits.softmax(-1).topk(count)
    return {int(tokens[place]): round(float(chance), 6) for place, chance in zip(places, chances, strict=True)}


def ask_dflash(folder, target, states, root):
    """The odds at each place of the block."""
    model = DFlashDraftModel.from_pretrained(folder, attn_implementation="eager").eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    block = torch.tensor([[root] + [model.mask_token_id] * (model.block_size - 1)])
    hidden = model(
        position_ids=torch.arange(len(PROMPT) + model.block_size)[None],
        noise_embedding=target.model.embed_tokens(block),
        target_hidden=extract_context_feature(states, model.target_layer_ids),
        is_causal=False,
    )
    return [likeliest(logits, range(len(logits)), 8) for logits in target.lm_head(hidden[0, 1:])]


def ask_eagle(folder, target, states, root):
    """The odds after each path that has a chance of 1%, by its tokens."""
    config = cnets.EConfig(**CONFIGS["EAGLE-3"])
    vars(config).update(rope_parameters=None, rope_theta=CONFIGS["EAGLE-3"]["rope_theta"])  # as before transformers 5
    model = cnets.Model(config).eval()
    found = {}
    model.load_state_dict(
        load_file(folder / "model.safetensors") | {"embed_tokens.weight": target.model.embed_tokens.weight}
    )

    def visit(path, chance, hidden, tokens, past):
        hidden, past = model(hidden, input_ids=torch.tensor([tokens]), past_key_values=past, use_cache=True)
        odds = likeliest(model.lm_head(model.norm(hidden[0, -1])), model.d2t + torch.arange(len(model.d2t)), 4)
        found[" ".join(map(str, path))] = odds
        for token, given_parent in odds.items():
            if chance * given_parent > 0.01 and len(path) < 8:
                visit([*path, token], chance * given_parent, hidden[:, -1:], [token], past)

    taps = sorted((2, LAYERS // 2, LAYERS - 3))  # where their modeling_llama_kv.py collects states
    visit([root], 1, torch.cat([states[tap] for tap in taps], dim=-1), [*PROMPT[1:], root], None)
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        target = AutoModelForCausalLM.from_pretrained(write_target(Path(name, "target"))).eval()
        output = target(torch.tensor([PROMPT]), output_hidden_states=True)
        given = target, output.hidden_states, int(output.logits[0, -1].argmax())
        askers = {"DFlash": ask_dflash, "EAGLE-3": ask_eagle}
        odds = {kind: ask(write_speculator(Path(name, kind), kind), *given) for kind, ask in askers.items()}
    Path(__file__).with_name("authors.json").write_text(json.dumps(odds) + "\n")
