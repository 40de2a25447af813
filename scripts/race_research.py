"""Times fine-tuning beside transformers and PEFT, and steering beside transformers with a forward hook.

Both sides compute in float32. It needs the `race` extra.
"""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click
import jax
import numpy as np
import psutil
import torch
from transformers import AutoModelForCausalLM

import jaxinfer
from jaxinfer import LLM, SamplingParams
from jaxinfer.host import keep_all_freed_memory
from scripts.racing.peft_loop import Steps, recorded_steps, train_in_torch

Replies = list[list[int]]


@click.group(help=__doc__)
def main() -> None:
    torch.set_num_threads(psutil.cpu_count(logical=False) or 1)


@main.command()
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--data", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--epochs", default=1)
def finetune(model: str, data: Path, epochs: int) -> None:
    """A LoRA with the default settings. The times include loading and the held-out loss, and ours compiling too."""
    keep_all_freed_memory()  # as `jaxinfer finetune` does
    with tempfile.TemporaryDirectory() as folder, recorded_steps() as ours:
        started = time.perf_counter()
        record = jaxinfer.finetune(model, data, Path(folder, "ours"), training=jaxinfer.Training(epochs=epochs))
        click.echo(f"jaxinfer, route {record['route']}, {record['steps']} steps: {time.perf_counter() - started:.1f} s")

        first_adapter = Path(folder, "first")
        jaxinfer.save(jaxinfer.new_lora(jaxinfer.load(model), jax.random.key(record["seed"])), first_adapter)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, losses, held_out = pool.apply(_time_peft, (model, first_adapter, ours))
    click.echo(f"transformers and PEFT: {seconds:.1f} s")
    click.echo(f"The largest difference in a step's loss: {np.abs(np.subtract(ours.losses, losses)).max():.1e}")
    for when, expected in zip(("before", "after"), held_out, strict=True):
        click.echo(f"The held-out loss {when}: {record['held_out']['loss'][when]:.5f} against {expected:.5f}")


def _time_peft(model: str, first_adapter: Path, steps: Steps) -> tuple[float, list[float], tuple[float, float]]:
    started = time.perf_counter()
    run = train_in_torch(model, first_adapter, steps)
    return time.perf_counter() - started, run.losses, run.held_out


@main.command()
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
@click.option("--prompt", default="Tell me about your weekend.")
@click.option("--vectors", "count", default=32)
@click.option("--max-tokens", default=64)
@click.option("--rounds", default=2)
def steering(model: str, prompt: str, count: int, max_tokens: int, rounds: int) -> None:
    """One prompt under many random vectors, added after the middle layer from the prompt's last token on.

    The times include the prompt, and not compiling. Each round has new vectors.
    """
    llm = LLM(model, dtype="float32", max_batch=count, throughput=True)
    click.echo(f"jaxinfer: route {llm.model.route.description}, draft {llm.draft}")
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ids = llm.tokenizer.encode_chat([{"role": "user", "content": prompt}])
    layer = len(llm.model.config.blocks) // 2
    state = np.asarray(jaxinfer.hidden_states(llm.model, np.array([ids]), layers=layer)[0, -1])

    def ours(settings: Callable[[int, np.ndarray], dict[str, Any]]) -> Callable[[np.ndarray], Replies]:
        def run(vectors: np.ndarray) -> Replies:
            llm.release_cache()  # so that nothing is learned from an earlier run
            params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
            each = [replace(params, **settings(*numbered)) for numbered in enumerate(vectors)]
            return [completion.token_ids for completion in llm.generate([ids] * count, each)]

        return run

    def with_hook(vectors: np.ndarray) -> Replies:
        def add(module: Any, inputs: Any, hidden: torch.Tensor) -> None:
            hidden[:, -1] += torch.tensor(vectors)

        with peer.model.layers[layer - 1].register_forward_hook(add):
            tokens = torch.tensor([ids] * len(vectors))
            options = {"max_new_tokens": max_tokens, "do_sample": False, "eos_token_id": None}
            output = peer.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        return output[:, len(ids) :].tolist()

    runners = {
        "jaxinfer, steered": ours(lambda _, vector: {"interventions": jaxinfer.add_vector(vector, layer, start=-1)}),
        # Greedy replies would all be the same, and lookup would copy them from one another.
        "jaxinfer, sampled with no steering": ours(lambda seed, _: {"temperature": 0.7, "seed": seed}),
        "jaxinfer, greedy with no steering": ours(lambda *_: {}),
        "transformers, one batch": with_hook,
        "transformers, a vector at a time": lambda vectors: [with_hook(vector[None])[0] for vector in vectors],
    }
    seconds = dict.fromkeys(runners, 0.0)
    same = 0
    for seed in range(1, rounds + 1):
        directions = np.random.default_rng(seed).normal(size=(count, len(state))).astype(np.float32)
        vectors = directions * (0.5 * np.linalg.norm(state) / np.linalg.norm(directions, axis=1, keepdims=True))
        replies = {}
        for name, run in runners.items():
            if name.startswith("jaxinfer"):
                run(vectors)  # compiles; the batch sizes that occur depend on the replies, and so on the vectors
            started = time.perf_counter()
            replies[name] = run(vectors)
            seconds[name] += (time.perf_counter() - started) / rounds
        pairs = zip(replies["jaxinfer, steered"], replies["transformers, one batch"], strict=True)
        same += sum(reply == expected for reply, expected in pairs)
    for name, taken in seconds.items():
        click.echo(f"{name}: {taken:.1f} s, {count * max_tokens / taken:.0f} tokens/s")
    click.echo(f"{same} of {rounds * count} steered replies have the tokens of transformers")


if __name__ == "__main__":
    main()
