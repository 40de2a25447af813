"""transformers at its fastest on a GPU: a static cache, and each step compiled into a CUDA graph."""

import time
from typing import Any

from jaxinfer.models.config import Config
from jaxinfer.models.mixers.attention import Attention


def time_compiled_steps(shape: Config, device: str, context: int, steps: int) -> tuple[float, float]:
    """Seconds a greedy step of a Llama with random weights, and how far the last logits are from an uncached pass's."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

    block = shape.blocks[0]
    on_gpu = device == "cuda"
    assert isinstance(block.mixer, Attention)
    config = LlamaConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=block.mlp_size,
        num_hidden_layers=len(shape.blocks),
        num_attention_heads=block.mixer.heads,
        num_key_value_heads=block.mixer.kv_heads,
        max_position_embeddings=shape.context_length,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    cache = StaticCache(config=config, max_cache_len=context + 2 * steps)

    def step(tokens: Any, positions: Any) -> Any:
        return model(tokens, position_ids=positions, past_key_values=cache, logits_to_keep=1).logits

    options = {"mode": "reduce-overhead"} if on_gpu else {"backend": "eager"}
    compiled = torch.compile(step, fullgraph=True, **options)
    with torch.no_grad():
        positions = torch.arange(context + 2 * steps, device=device)[None]
        tokens = [positions[:, :context] % shape.vocab_size]
        logits = step(tokens[0], positions[:, :context])
        place = positions[:, context : context + 1].clone()
        for _ in range(2):  # the first round compiles
            started = time.perf_counter()
            for _ in range(steps):
                tokens.append(logits.argmax(dim=-1))
                logits = compiled(tokens[-1], place)
                place = place + 1
            logits = logits.float().cpu().to(device)  # waits for the card
            seconds = (time.perf_counter() - started) / steps
        expected = model(torch.cat(tokens, dim=1), use_cache=False, logits_to_keep=1).logits.float()
    return seconds, float((logits - expected).norm() / expected.norm())
