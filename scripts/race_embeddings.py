"""Times embedding the texts of a data file, beside sentence-transformers in float32 and ONNX Runtime at int8.

The engines take turns on parts of the texts. Every time includes tokenizing, and leaves out loading and compiling.
Texts past the model's length are truncated. Each peer runs at each batch size, with its texts sorted by length.
"""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click
import numpy as np
import onnxruntime
from sentence_transformers import SentenceTransformer

from jaxinfer import LLM
from jaxinfer.defaults import DEFAULT_EMBEDDING_MODEL
from jaxinfer.host import usable_cpus
from jaxinfer.inputs.prompts import read_prompts

Embed = Callable[[list[str]], np.ndarray]

_PAUSE_S = 0.3  # for the threads of the engine before to stop spinning


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, dir_okay=False))
@click.option("-m", "--model", default=DEFAULT_EMBEDDING_MODEL, help="A model with mean pooling.")
@click.option("--onnx", type=click.Path(exists=True, dir_okay=False), help="The same model, quantized, in ONNX.")
@click.option("--batch-size", "batch_sizes", type=int, multiple=True, default=[8, 32], help="For the peers.")
@click.option("--parts", default=4)
def main(data: str, model: str, onnx: str | None, batch_sizes: tuple[int, ...], parts: int) -> None:
    texts = [str(row.content) for row in read_prompts(data)]
    reference = SentenceTransformer(model, device="cpu")
    engines: dict[str, Embed] = {}
    for size in batch_sizes:
        engines[f"sentence-transformers, float32, batches of {size}"] = functools.partial(
            reference.encode, batch_size=size
        )
    for size in batch_sizes if onnx else ():
        engines[f"ONNX Runtime, int8, batches of {size}"] = _onnx_engine(str(onnx), reference, size)
    for quant in (None, "int8"):
        llm = LLM(model, quant=quant, dtype="float32")
        engines[f"jaxinfer, {llm.encoder.precision}, {llm.encoder.route.name}"] = functools.partial(
            llm.embed, truncate=True
        )
    lengths = [len(ids) for ids in reference.tokenizer(texts, truncation=True)["input_ids"]]
    click.echo(f"{model}: {len(texts)} texts, of {np.mean(lengths):.0f} tokens on average, on {usable_cpus()} threads")

    seconds = dict.fromkeys(engines, 0.0)
    vectors: dict[str, list[np.ndarray]] = {name: [] for name in engines}
    for embed in engines.values():
        embed(texts[:64])
    for part in range(parts):
        for name, embed in engines.items():
            time.sleep(_PAUSE_S)
            started = time.perf_counter()
            vectors[name].append(embed(texts[part::parts]))
            seconds[name] += time.perf_counter() - started

    click.echo("| Engine | Seconds | Texts/s | Lowest cosine with the first |")
    first, *_ = normalized = [_normalized(np.concatenate(vectors[name])) for name in engines]
    for name, result in zip(engines, normalized, strict=True):
        cosine = np.sum(result * first, axis=1).min()
        click.echo(f"| {name} | {seconds[name]:.1f} | {len(texts) / seconds[name]:.1f} | {cosine:.6f} |")


def _onnx_engine(path: str, reference: SentenceTransformer, batch_size: int) -> Embed:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cpus()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def embed(texts: list[str]) -> np.ndarray:
        encoded = reference.tokenizer(texts, truncation=True)
        order = np.argsort([len(ids) for ids in encoded["input_ids"]])
        sums = []
        for start in range(0, len(texts), batch_size):
            rows = {
                name: [values[index] for index in order[start : start + batch_size]] for name, values in encoded.items()
            }
            batch = reference.tokenizer.pad(rows, return_tensors="np")
            states = session.run(None, {node.name: batch[node.name] for node in session.get_inputs()})[0]
            sums.append(np.einsum("btd,bt->bd", states, batch["attention_mask"].astype(np.float32)))
        return np.concatenate(sums)[np.argsort(order)]

    return embed


def _normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)


if __name__ == "__main__":
    main()
