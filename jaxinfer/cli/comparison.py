"""What the commands that compare two models share: which the baseline is, and the text that both are scored on."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.cli.options import INPUT_FILE, gather, section, single_option
from jaxinfer.cli.startup import configure_process, describe, load_llm, stages
from jaxinfer.defaults import KV_DTYPES
from jaxinfer.errors import ModelError
from jaxinfer.hub import open_source
from jaxinfer.quant.formats import QUANTS

if TYPE_CHECKING:
    import numpy as np

    from jaxinfer.llm import LLM

_BASELINE = section(
    "Baseline",
    baseline=click.option(
        "--baseline", metavar="NAME_OR_DIR", help="The model to compare with. By default, -m before it was quantized."
    ),
    baseline_quant=click.option("--baseline-quant", type=click.Choice(QUANTS), help="Quantize the baseline."),
    baseline_route=click.option("--baseline-route", metavar="NAME", help="The baseline's route. By default, --route."),
    baseline_kv_dtype=click.option("--baseline-kv-dtype", type=click.Choice(KV_DTYPES), help="The baseline's KV type."),
)
baseline_options = gather("baseline", **_BASELINE)
text_options = gather(
    "text",
    text=single_option("--text", type=INPUT_FILE, help="A data file to score. By default, it is generated."),
    windows=click.option("--windows", type=click.IntRange(min=1), default=8, help="The 512-token windows to score."),
)


def baseline_settings(model: Mapping[str, Any], baseline: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `LLM` for the baseline. Checks both models now, as the second loads much later."""
    from jaxinfer.loading.checkpoint_info import CheckpointInfo
    from jaxinfer.loading.draft import first_difference
    from jaxinfer.loading.peft_reader import read_lora
    from jaxinfer.loading.provenance import find_original, original_name
    from jaxinfer.text.tokenizer import require_tokenizer

    configure_process()
    source = open_source(model["model"])
    info = CheckpointInfo.read(source)
    name = baseline["baseline"] or find_original(source)
    if name is None:
        raise ModelError(f"{source.name} was made from a folder called {original_name(source)}; give it as --baseline")
    info.choose_format(model["quant"])
    if model.get("lora"):
        read_lora(model["lora"], info, source.name)
    settings = {"model": name, "quant": baseline["baseline_quant"], "kv_dtype": baseline["baseline_kv_dtype"]}
    settings["lora"] = None
    settings["route"] = baseline["baseline_route"] or model["route"]
    try:
        base_source = open_source(name)
    except ModelError as error:
        raise ModelError(f"the baseline: {error}; see --baseline") from error
    keys = ["kv_dtype", "route", "lora"]
    if info.storage.has_plain_matrices:
        keys.append("quant")
    is_same = base_source.location.samefile(source.location) and all(settings[key] == model.get(key) for key in keys)
    if is_same and not baseline["baseline"]:
        raise click.UsageError(f"{name} would be compared with itself; give --baseline NAME_OR_DIR, --quant or --lora")
    if difference := first_difference(require_tokenizer(source), require_tokenizer(base_source)):
        raise ModelError(f"{source.name} cannot be compared with {name}, as their tokenizers differ ({difference})")
    return {**model, **settings}


def _windows_of_file(model: Mapping[str, Any], text: Mapping[str, Any]) -> "np.ndarray | None":
    from jaxinfer.evals.texts import windows_of_file
    from jaxinfer.loading.checkpoint_info import CheckpointInfo
    from jaxinfer.text.tokenizer import require_tokenizer

    if text["text"] is None:
        return None
    source = open_source(model["model"])
    config = CheckpointInfo.read(source, model["max_model_len"]).config
    return windows_of_file(text["text"], require_tokenizer(source), config.context_length, text["windows"])


def measure_each(
    models: Sequence[Mapping[str, Any]], text: Mapping[str, Any], measure: Callable[["LLM", Any, Any], Any]
) -> tuple[list[str], list[Any]]:
    """Loads and measures the models one at a time. Returns their descriptions and their results.

    Every model gets the same windows of tokens: from the --text file, or else from text that the first model writes.
    """
    from jaxinfer.evals.texts import written_windows

    windows = _windows_of_file(models[-1], text)
    names = []
    results = []
    for options in models:
        llm = load_llm(options)
        with stages() as stage:
            if windows is None:
                windows = written_windows(llm, text["windows"], stage("Writing text"))
            results.append(measure(llm, windows, stage))
        names.append(describe(llm, options))
        del llm  # before the next one loads
    return names, results
