"""LoRA adapters for the tests: some that PEFT writes, and some that are made here."""

import jax
import numpy as np

import jaxinfer


def write_adapter(base, folder, seed=0, save_embedding_layers="auto", **settings):
    """Returns PEFT's model."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager"), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            weight.data.normal_(0, 0.1)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model.eval()


def open_in_peft(base, folder):
    import peft
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    return peft.PeftModel.from_pretrained(base, folder).eval()


def random_lora(model, seed, rank=4, **options):
    rng = np.random.default_rng(seed)
    blank = jax.eval_shape(lambda: jaxinfer.new_lora(model, jax.random.key(0), rank=rank, **options))
    return jax.tree.map(lambda leaf: rng.normal(0, 0.1, leaf.shape).astype(np.float32), blank)
