"""A reward model in Flax NNX: a jaxinfer model, a LoRA and a head of its own, checkpointed with Orbax."""

import tempfile
from pathlib import Path
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax import Array

import jaxinfer

TEXTS = ["I loved it", "What a fine day this is", "It was awful", "I hate waiting in the rain"]
LABELS = np.array([1, 1, 0, 0])


class Pytree(nnx.Module):  # type: ignore[misc]
    """Holds any pytree's leaves as variables of one kind, so that NNX can train or checkpoint them."""

    def __init__(self, tree: Any, kind: type[nnx.Variable]) -> None:
        leaves, self.structure = jax.tree.flatten(tree)
        self.leaves = nnx.List(map(kind, leaves))

    def __call__(self) -> Any:
        return jax.tree.unflatten(self.structure, [leaf[...] for leaf in self.leaves])


class RewardModel(nnx.Module):  # type: ignore[misc]
    def __init__(self, model: jaxinfer.Model, rngs: nnx.Rngs) -> None:
        self.model = Pytree(model, nnx.Variable)  # as nnx.Param, all of it would be trained
        self.lora = Pytree(jaxinfer.new_lora(model, rngs.params(), rank=4), nnx.Param)
        self.head = nnx.Linear(model.config.hidden_size, 1, rngs=rngs)

    def __call__(self, tokens: Array, mask: Array) -> Array:
        """For texts that are padded on the left."""
        return self.head(jaxinfer.hidden_states(self.model(), tokens, mask, lora=self.lora())[:, -1])[:, 0]


@nnx.jit  # type: ignore[untyped-decorator]
def train_step(module: RewardModel, optimizer: nnx.Optimizer, tokens: Array, mask: Array) -> None:
    def loss(module: RewardModel) -> Array:
        return optax.sigmoid_binary_cross_entropy(module(tokens, mask), LABELS).mean()

    optimizer.update(module, nnx.grad(loss)(module))


def train_and_restore(name: str, steps: int, folder: Path) -> tuple[Array, Array]:
    """The rewards of the trained module, and of a new one that is filled from its checkpoint."""
    llm = jaxinfer.LLM(name, dtype="float32", draft="none")
    texts = list(map(llm.tokenizer.encode, TEXTS))
    tokens = jnp.array([[-1] * (max(map(len, texts)) - len(ids)) + ids for ids in texts])

    module = RewardModel(llm.model, nnx.Rngs(0))
    optimizer = nnx.Optimizer(module, optax.adam(2e-3), wrt=nnx.Param)
    for _ in range(steps):
        train_step(module, optimizer, tokens, tokens >= 0)

    restored = RewardModel(llm.model, nnx.Rngs(1))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, nnx.state(module))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(folder, nnx.state(restored)))
    return module(tokens, tokens >= 0), restored(tokens, tokens >= 0)


@click.command(help=__doc__)
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--steps", default=10)
def main(model: str, steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for text, reward, again in zip(TEXTS, *train_and_restore(model, steps, Path(folder, "state")), strict=True):
            click.echo(f"{reward:+.2f}, and {again:+.2f} from the checkpoint: {text}")


if __name__ == "__main__":
    main()
