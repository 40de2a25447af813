"""Has llama.cpp's converter write GGUF files. JAXINFER_TEST_LLAMA_CPP names its source folder.

Run as a module, it writes the small files in written/gguf again, each with transformers' logits.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.checkpoints import edit_json, torch_logits, write_byte_tokenizer
from tests.families import SETTINGS, family_config, randomize

SOURCE = os.environ.get("JAXINFER_TEST_LLAMA_CPP")
KEPT = Path(__file__).parent / "written/gguf"
TOKENS = [[(37 * index) % 256 for index in range(40)]]

_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
_NOT_CONVERTED = "ministral", "qwen4_text", "qwen4_moe_text"
# GGUF has no place for some settings, so these are as in the published models.
OVERRIDES = {family: {} for family in SETTINGS if family not in _NOT_CONVERTED} | {
    "llama": {"rope_parameters": _LLAMA_3 | {"original_max_position_embeddings": 32}},
    "mistral": {"sliding_window": 512},
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1},
    "gemma3_text": _SIX_LAYERS | {"query_pre_attn_scalar": 16, "vocab_size": 272},  # its tokenizer adds tokens
    "gpt_oss": {"swiglu_limit": 7.0},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"], "mamba_head_dim": 16},
    "lfm2_moe": {"tie_word_embeddings": True},
}
# The converter knows tokenizers by their hashes, and this one is made up.
_WITH_ANY_TOKENIZER = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import TextModel
prepare = TextModel.prepare_metadata
def with_bytes(self, *arguments, **options):
    self.set_vocab, self.get_vocab_base_pre = self._set_vocab_gpt2, lambda tokenizer: "gpt-2"
    prepare(self, *arguments, **options)
TextModel.prepare_metadata = with_bytes
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def convert(folder, out, *options, made_up=False):
    start = ["-c", _WITH_ANY_TOKENIZER, SOURCE] if made_up else [f"{SOURCE}/convert_hf_to_gguf.py"]
    command = [sys.executable, *start, folder, "--outfile", out, "--outtype", "bf16", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return out


def random_model(family, **overrides):
    """Its weights are exact in bfloat16."""
    from transformers import AutoModelForCausalLM

    config = family_config(family, **OVERRIDES[family] | overrides)
    model = randomize(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    for weight in model.parameters():
        weight.data = weight.data.to(torch.bfloat16).float()
    return model


def write_converted(out, family, **overrides):
    """Returns transformers' logits for TOKENS."""
    model = random_model(family, **overrides)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        write_byte_tokenizer(Path(folder))
        if family == "granitemoehybrid":  # the converter knows only the published names of the layers
            edit_json(Path(folder) / "config.json", layer_types=["mamba", "attention", "mamba"])
        may_have_mtp_head = family.startswith(("qwen3_5", "qwen3_next", "qwen4", "glm4"))
        convert(folder, out, *["--no-mtp"] if may_have_mtp_head else [], made_up=True)
    return torch_logits(model, TOKENS)[0][:, :260]  # any further ids only pad the vocabulary


if __name__ == "__main__":
    KEPT.mkdir(exist_ok=True)
    small = {"hidden_size": 32, "head_dim": 8, "intermediate_size": 32}
    for family, shape in {
        "llama": small,
        "gpt_oss": small,
        "gemma4_small": small,
        "qwen3_5_moe_text": {"hidden_size": 32},
    }.items():
        logits = write_converted(KEPT / f"{family}.gguf", family, **shape)[-1]
        (KEPT / f"{family}.json").write_text(json.dumps([round(float(x), 5) for x in logits]) + "\n")
