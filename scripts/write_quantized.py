"""Has another tool quantize a model on a CPU, and saves the logits that the tool's own result gives beside it.

Run it where that tool is installed: nvidia-modelopt, llmcompressor, gptqmodel or autoawq. Each wants its own
version of transformers, so none is among the tests' packages. The logits are of the weights alone, with activations
unquantized. To compare jaxinfer's with them: JAXINFER_TEST_WRITTEN=OUT scripts/test -m slow -k other_tools -s
"""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = Path(__file__).parents[1] / "jaxinfer/inputs/prompts.jsonl"

Batches = list[dict[str, Any]]
Writer = Callable[[str, Batches, Path], Any]  # returns a torch model that computes with the quantized weights


def by_modelopt(recipe: str, name: str, batches: Batches, out: Path) -> Any:
    import copy

    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from safetensors.torch import load_file

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    quantization.quantize(model, getattr(quantization, recipe), lambda model: [model(**batch) for batch in batches])
    simulated = copy.deepcopy(model)
    quantization.disable_quantizer(simulated, "*input_quantizer")
    export_hf_checkpoint(model, export_dir=out)
    if "NVFP4" in recipe:  # only a GPU can simulate it, so the tool unpacks what it exported
        simulated = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        stored = load_file(out / "model.safetensors")
        for key, weight in simulated.named_parameters():
            if f"{key}_scale_2" in stored:
                scales = {
                    "scale": stored[f"{key}_scale"],
                    "double_scale": stored[f"{key}_scale_2"],
                    "block_sizes": {-1: 16},
                }
                weight.data = NVFP4QTensor(weight.shape, torch.float32, stored[key]).dequantize(**scales)
    return simulated


def by_llmcompressor(scheme: str, name: str, batches: Batches, out: Path) -> Any:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    if "W4A16" in scheme:  # the preset's groups of 128 do not divide SmolLM2-135M's rows
        weights = {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": "ASYM" not in scheme}
        groups = {"all": {"targets": ["Linear"], "weights": weights}}
        recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head"])
    data = Dataset.from_list([{key: value[0].tolist() for key, value in batch.items()} for batch in batches])
    oneshot(model=model, recipe=recipe, dataset=data, num_calibration_samples=len(batches))
    model.save_pretrained(out, save_compressed=True)
    model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    for module in model.modules():
        if stated_scheme := getattr(module, "quantization_scheme", None):
            stated_scheme.input_activations = None
        if isinstance(module, torch.nn.Linear):  # it unpacks NVFP4 to bfloat16, at the first call
            module.register_forward_pre_hook(lambda layer, inputs: layer.float() and None)
    return model


def by_gptqmodel(name: str, batches: Batches, out: Path) -> Any:
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # with fewer than three cores, its default is too few to load
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(
        name, QuantizeConfig(bits=4, group_size=64, desc_act=True, device="cpu"), dtype=torch.float16
    )
    model.quantize(batches)
    model.save(str(out))
    return GPTQModel.load(str(out), device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.float16).model


def by_autoawq(name: str, batches: Batches, out: Path) -> Any:
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(name, device_map="cpu")
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [batch["input_ids"][0].tolist() for batch in batches[:4]]
    settings = {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}
    model.quantize(tokenizer, settings, calib_data=texts, max_calib_seq_len=sum(map(len, texts)), apply_clip=False)
    model.save_quantized(str(out))
    for key, layer in list(model.model.named_modules()):
        if isinstance(layer, WQLinear_GEMM):  # it multiplies only in float16, so the tool unpacks it
            plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            packed = layer.qweight, layer.qzeros, layer.scales.float()
            plain.weight.data = dequantize_gemm(*packed, layer.w_bit, layer.group_size).T
            model.model.set_submodule(key, plain)
    return model.model.float()


WRITERS: dict[str, Writer] = {
    "modelopt-fp8": partial(by_modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-fp8-rows": partial(by_modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-blocks": partial(by_modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-nvfp4": partial(by_modelopt, "NVFP4_DEFAULT_CFG"),
    **{
        f"llmcompressor-{scheme.lower()}": partial(by_llmcompressor, scheme)
        for scheme in ("W4A16", "W4A16_ASYM", "W8A8", "FP8", "NVFP4")
    },
    "gptqmodel": by_gptqmodel,
    "autoawq": by_autoawq,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("writer", choices=WRITERS)
    parser.add_argument("out", type=Path, help="The checkpoint goes into a folder in this one.")
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    folder = options.out / options.writer
    texts = [json.loads(line)["prompt"] for line in PROMPTS.read_text().splitlines()]
    batches = [dict(tokenizer(text, return_tensors="pt", truncation=True, max_length=128)) for text in texts]

    model = WRITERS[options.writer](options.model, batches, folder)
    tokens = batches[0]["input_ids"]
    with torch.no_grad():
        logits = model(tokens).logits[0, -1].tolist()
    expected = {"tokens": tokens.tolist(), "logits": [round(x, 5) for x in logits]}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
