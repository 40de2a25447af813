"""Has AutoGPTQ 0.7.1 and AutoAWQ 0.2.9 write the tiny checkpoints beside this file, with the logits that they give.

Neither installs beside today's transformers, so the tests keep their output. To run it, put their two
packages on PYTHONPATH; only their linear layers are imported.
"""

import importlib
import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

SHAPE = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOKENS = [[3, 1, 4, 15, 9, 26, 5]]


def import_alone(name):
    """Without running the __init__ of the packages above it."""
    root, *rest = name.split(".")
    folder = Path(importlib.util.find_spec(root).origin).parent
    for depth in range(len(rest)):
        package = types.ModuleType(".".join([root, *rest[:depth]]))
        package.__path__ = [str(folder.joinpath(*rest[:depth]))]
        sys.modules[package.__name__] = package
    return importlib.import_module(name)


def round_in_place(linear, bits, groups, symmetric):
    """Onto a random grid. Returns its scales and zeros, [outputs, groups]."""
    shape = linear.out_features, int(groups.max()) + 1
    scales = (torch.rand(shape) * 0.3 + 0.2).div(2**bits).half().float()
    zeros = torch.full(shape, 2.0 ** (bits - 1)) if symmetric else torch.randint(5, 11, shape).float()
    linear.weight.data = (torch.randint(0, 2**bits, linear.weight.shape) - zeros[:, groups]) * scales[:, groups]
    return scales, zeros


def by_gptq(linear, bits, group_size, desc_act, sym):
    size = linear.in_features if group_size == -1 else group_size
    groups = (torch.randperm if desc_act else torch.arange)(linear.in_features).int() // size
    packed = GPTQ.QuantLinear(bits, group_size, linear.in_features, linear.out_features, bias=False)
    packed.pack(linear, *round_in_place(linear, bits, groups, sym), groups)
    packed.autogptq_cuda_available = False
    return packed


def by_awq(linear, bits, group_size, **_):
    scales, zeros = round_in_place(linear, bits, torch.arange(linear.in_features) // group_size, symmetric=False)
    return AWQ.WQLinear_GEMM.from_linear(
        linear, bits, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )


def write(name, method, pack, **settings):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SHAPE, initializer_range=0.3)).eval()
    for weight in model.parameters():
        weight.data = weight.data.half().float()
    for path, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.set_submodule(path, pack(module, **settings))
    with torch.no_grad():
        logits = model(torch.tensor(TOKENS)).logits[0, -1]
    folder = Path(__file__).parent / name
    folder.mkdir(exist_ok=True)
    tensors = {key: x.half() if x.is_floating_point() else x for key, x in model.state_dict().items()}
    save_file({key: x.contiguous() for key, x in tensors.items()}, folder / "model.safetensors")
    config = {"model_type": "llama", **SHAPE, "quantization_config": {"quant_method": method, **settings}}
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    (folder / "expected.json").write_text(
        json.dumps({"tokens": TOKENS, "logits": [round(x, 5) for x in logits.tolist()]}) + "\n"
    )


if __name__ == "__main__":
    sys.modules.setdefault("accelerate", types.ModuleType("accelerate"))  # imported by AutoAWQ, and not used here
    GPTQ = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    AWQ = import_alone("awq.modules.linear.gemm")
    write("gptq-4-shuffled", "gptq", by_gptq, bits=4, group_size=32, desc_act=True, sym=False)
    write("gptq-4-whole-rows", "gptq", by_gptq, bits=4, group_size=-1, desc_act=False, sym=True)
    write("gptq-8-shuffled", "gptq", by_gptq, bits=8, group_size=32, desc_act=True, sym=True)
    write("awq", "awq", by_awq, bits=4, group_size=64, zero_point=True, version="gemm")
