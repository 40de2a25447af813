"""The options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from jaxinfer.defaults import DEFAULT_CACHE_DIR_GB, DEFAULT_MAX_BATCH, DEFAULT_MAX_TOKENS, DEFAULT_MODEL, KV_DTYPES
from jaxinfer.quant.formats import QUANTS

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

model_option = click.option(
    "-m", "--model", default=DEFAULT_MODEL, metavar="NAME_OR_DIR", help="A hub name or a folder."
)
route_option = click.option(
    "--route", default="auto", metavar="NAME", help="Which kernels run: auto, native, pallas or xla. See `info`."
)
tensor_parallel_option = click.option(
    "--tensor-parallel", default=1, type=click.IntRange(min=1), metavar="N", help="Split the model over N devices."
)


def was_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE


def refuse_unused(*names: str, when: str) -> None:
    """Fails if one of these options was given."""
    for option in click.get_current_context().command.params:
        if option.name in names and was_given(option.name):
            raise click.UsageError(f"{option.opts[0]} has no effect {when}")


def gather(into: str, **options: Decorator) -> Decorator:
    """Adds the options to a command, which gets their values as one dict."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**values: Any) -> None:
            group = {name: values.pop(name) for name in options}
            command(**values, **{into: group})

        wrapped: Command = gathered
        for option in reversed(options.values()):
            wrapped = option(wrapped)
        return wrapped

    return decorate


# The arguments of `LLM`; `load_llm` makes the mesh.
model_options = gather(
    "model",
    model=model_option,
    quant=click.option("--quant", type=click.Choice(QUANTS), help="Round the weights as they load; fp4 is nvfp4."),
    dtype=click.option(
        "--dtype",
        type=click.Choice(["bfloat16", "float16", "float32"]),
        help="Of the cache and of unquantized weights; the checkpoint's by default.",
    ),
    kv_dtype=click.option("--kv-dtype", type=click.Choice(KV_DTYPES), help="Keep the cache in 8 bits."),
    draft=click.option(
        "--draft",
        default="auto",
        metavar="NAME_OR_DIR",
        help="auto, lookup, none, a trained drafter, or a smaller model with the same tokenizer. Output is the same.",
    ),
    draft_quant=click.option(
        "--draft-quant",
        type=click.Choice([*QUANTS, "none"]),
        default="int8",
        callback=lambda context, option, value: None if value == "none" else value,
        help="Of the draft model; int8 by default.",
    ),
    draft_lookup=click.option(
        "--draft-lookup/--no-draft-lookup", default=True, help="Merge its guesses with lookup's, or measure it alone."
    ),
    max_batch=click.option("--max-batch", default=DEFAULT_MAX_BATCH, help="The most prompts that run together."),
    cache_tokens=click.option("--cache-tokens", type=int, help="The cache's size; from free memory by default."),
    cache_fraction=click.option("--cache-fraction", type=float, help="The same, as a share of free memory."),
    prefix_cache=click.option(
        "--prefix-cache/--no-prefix-cache",
        default=True,
        help="Reuse the work on prompts with the same start.",
    ),
    cache_dir=click.option(
        "--cache-dir", type=click.Path(file_okay=False, path_type=Path), help="Keep that on disk, across restarts."
    ),
    cache_dir_gb=click.option("--cache-dir-gb", default=DEFAULT_CACHE_DIR_GB, help="The most that it takes there."),
    route=route_option,
    tensor_parallel=tensor_parallel_option,
)

host_options = gather(
    "hosts",
    coordinator=click.option(
        "--coordinator", metavar="HOST:PORT", help="Span several hosts: the first one's address, the same on all."
    ),
    hosts=click.option("--hosts", type=click.IntRange(min=2), help="How many run this command."),
    host_index=click.option("--host-index", type=click.IntRange(min=0), help="This one's number, from 0."),
)


def sampling_options(max_tokens: int = DEFAULT_MAX_TOKENS) -> Decorator:
    """The arguments of `SamplingParams`."""
    return gather(
        "sampling",
        max_tokens=click.option("--max-tokens", default=max_tokens, help="The most tokens to generate."),
        temperature=click.option("--temperature", default=0.0, help="0 is greedy."),
        top_k=click.option("--top-k", default=0, help="Keep the K likeliest tokens; 0 keeps all."),
        top_p=click.option("--top-p", default=1.0, help="Keep the fewest tokens that add up to P."),
        min_p=click.option("--min-p", default=0.0, help="Keep tokens at least P times as likely as the best."),
        repetition_penalty=click.option("--repetition-penalty", default=1.0, help="Above 1 discourages repeats."),
        frequency_penalty=click.option("--frequency-penalty", default=0.0, help="Taken off for each earlier use."),
        presence_penalty=click.option("--presence-penalty", default=0.0, help="Taken off for any earlier use."),
        seed=click.option("--seed", type=int, help="Makes sampling repeatable."),
        stop=click.option("--stop", multiple=True, help="End at this text. May be given several times."),
    )
