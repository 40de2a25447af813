"""The options that several commands share."""

import functools
import json
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from jaxinfer.defaults import DEFAULT_CACHE_DIR_GB, DEFAULT_MAX_TOKENS, DEFAULT_MODEL, KV_DTYPES, SERVED_PICTURE_TOKENS
from jaxinfer.errors import prefix_errors_with
from jaxinfer.inputs.data_file import DataFile
from jaxinfer.inputs.files import format_suffix, read_text
from jaxinfer.inputs.layouts import COLUMNS
from jaxinfer.quant.formats import QUANTS
from jaxinfer.sampling_params import SamplingParams

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
INPUT_FILE_OR_DASH = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)

model_option = click.option(
    "-m",
    "--model",
    default=DEFAULT_MODEL,
    metavar="NAME_OR_DIR",
    help="A Hugging Face name, a folder, a GGUF file, or REPO:QUANT.",
)
route_option = click.option(
    "--route", default="auto", metavar="NAME", help="The kernels to use: auto, native (CPU), pallas (GPU) or xla."
)
tensor_parallel_option = click.option(
    "--tensor-parallel", default=1, type=click.IntRange(min=1), metavar="N", help="Split the model over N devices."
)
image_option = click.option(
    "--image", "images", type=INPUT_FILE, multiple=True, help="A picture to show the model. May be given several times."
)
learn_option = click.option(
    "--learn",
    type=click.Path(file_okay=False, path_type=Path),
    help="Train the drafter on the replies while idle. This folder keeps what it learns, and users' recent text.",
)


class SectionedCommand(click.Command):
    """A command whose help lists its own options first, and then each section of shared options."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                sections.setdefault(getattr(option, "section", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def section(title: str, **options: Decorator) -> dict[str, Decorator]:
    """Puts the options under that title in the help."""

    def add_with_title(option: Decorator, command: Any) -> Command:
        command = option(command)
        command.__click_params__[-1].section = title
        return command

    return {name: functools.partial(add_with_title, option) for name, option in options.items()}


def was_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE


def refuse_unused(*names: str, when: str) -> None:
    """Raises a usage error if any of these options was given. `when` ends the message, "X has no effect ..."."""
    for option in click.get_current_context().command.params:
        if option.name in names and was_given(option.name):
            raise click.UsageError(f"{option.opts[0]} has no effect {when}")


def single_option(*names: str, **settings: Any) -> Decorator:
    """Like `click.option`, but raises if the option is given twice. Click would drop all but the last value."""

    def only_value(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
        if len(values) > 1:
            raise click.UsageError(f"{option.opts[0]} is given {len(values)} times, and takes one value")
        return values[0] if values else None

    return click.option(*names, multiple=True, callback=only_value, **settings)


def _name_and_folder(value: str) -> tuple[str, str]:
    """Splits NAME=DIR. A folder alone, which may have an equals sign, gets an empty name."""
    name, _, folder = ("", "", value) if "=" not in value or Path(value).is_dir() else value.partition("=")
    if not folder or not (name or folder == value):
        raise click.BadParameter("give an adapter as DIR, or as NAME=DIR")
    return name, folder


def _parse_lora(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(values) > 1:
        raise click.UsageError(f"--lora is given {len(values)} times, and this command takes one adapter")
    return _name_and_folder(values[0])[1] if values else None


def _parse_loras(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    loras = dict(map(_name_and_folder, values))
    if len(loras) < len(values):
        raise click.BadParameter("give each adapter a name of its own, as NAME=DIR")
    return loras


def lora_arguments(loras: Mapping[str, str]) -> dict[str, Any]:
    """Turns the adapters of `named_lora_options` into the arguments of `LLM`."""
    return {"lora": loras.get(""), "loras": {name: folder for name, folder in loras.items() if name}}


def base_name(name: str | None, model: str, loras: Container[str]) -> str:
    """The name by which a request asks for the model with no adapter."""
    if (name := name or model) in loras:
        raise click.UsageError(f"{name} is the model's own name; give the adapter another")
    return name


def _read_chat_template(context: click.Context, option: click.Parameter, path: Path | None) -> str | None:
    """Reads a Jinja file, or the `chat_template` in a JSON file such as tokenizer_config.json."""
    if path is None:
        return None
    text = read_text(path)
    if format_suffix(path) != ".json":
        return text
    try:
        template = json.loads(text)["chat_template"]
    except (ValueError, KeyError, TypeError):
        template = None
    if not isinstance(template, str):
        raise click.BadParameter('a JSON file must be an object with the template\'s text under "chat_template"')
    return template


chat_template_option = click.option(
    "--chat-template",
    type=INPUT_FILE,
    callback=_read_chat_template,
    help="A Jinja file to use in place of the model's own chat template.",
)


def read_schema(path: Path) -> Any:
    """Reads and checks the file of --json-schema."""
    with prefix_errors_with(str(path)):
        return SamplingParams(json_schema=read_text(path)).json_schema


def gather(into: str, **options: Decorator) -> Decorator:
    """Adds the options to a command, which gets their values as one dict."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_group(**values: Any) -> None:
            group = {name: values.pop(name) for name in options}
            command(**values, **{into: group})

        wrapped: Command = with_group
        for option in reversed(options.values()):
            wrapped = option(wrapped)
        return wrapped

    return decorate


fields_option = click.option(
    "--field",
    "fields",
    metavar="NAME",
    multiple=True,
    help=f"The data file's main column, or PART=NAME for any of {', '.join(COLUMNS)}. May be given several times.",
)


def read_fields(fields: tuple[str, ...]) -> dict[str, str]:
    """Turns the values of --field into the arguments of `DataFile`."""
    pairs = (pair.partition("=")[::2] if "=" in pair else ("field", pair) for pair in fields)
    if len(columns := dict(pairs)) < len(fields):
        raise click.UsageError("--field names one part twice; write them as prompt=NAME and reply=NAME")
    return columns


def field_option(*files: str) -> Decorator:
    """Adds --field, and turns the paths of the options named in `files` into `DataFile`s.

    This decorator must stand above those options.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_fields(fields: tuple[str, ...], **values: Any) -> None:
            if not any(values[name] for name in files):
                refuse_unused("fields", when="without a data file")
            columns = read_fields(fields)
            for name in filter(values.get, files):
                paths = values[name]
                is_several = isinstance(paths, tuple)
                values[name] = (
                    [DataFile(path, **columns) for path in paths] if is_several else DataFile(paths, **columns)
                )
            command(**values)

        return fields_option(with_fields)

    return decorate


_MODEL = section(
    "Model",
    model=model_option,
    quant=click.option("--quant", type=click.Choice(QUANTS), help="Quantize the weights as they load. fp4 is nvfp4."),
    dtype=click.option(
        "--dtype",
        type=click.Choice(["bfloat16", "float16", "float32"]),
        help="The type of the KV cache and of unquantized weights. By default, the checkpoint's.",
    ),
    max_model_len=click.option(
        "--max-model-len", type=int, help="The most tokens in a prompt and its reply. By default, the model's limit."
    ),
    chat_template=chat_template_option,
    mmproj=click.option(
        "--mmproj", type=INPUT_FILE, help="The file with a GGUF model's vision tower, if it is not found by itself."
    ),
    max_picture_tokens=click.option(
        "--max-picture-tokens",
        type=click.IntRange(min=1),
        help=f"For Qwen: scale a larger picture down. By default, the model's limit; {SERVED_PICTURE_TOKENS} in serve.",
    ),
    route=route_option,
    tensor_parallel=tensor_parallel_option,
)
_DRAFTING = section(
    "Speculative decoding",
    draft=click.option(
        "--draft",
        default="auto",
        metavar="NAME_OR_DIR",
        help="What guesses tokens ahead: auto, lookup, self, mtp, none, a drafter or a model. Output is the same.",
    ),
    draft_quant=click.option(
        "--draft-quant",
        type=click.Choice([*QUANTS, "none"]),
        default="int8",
        callback=lambda context, option, value: None if value == "none" else value,
        help="The format of the draft model's weights.",
    ),
    draft_lookup=click.option(
        "--draft-lookup/--no-draft-lookup", default=True, help="Merge the draft model's guesses with prompt lookup's."
    ),
)
_CACHE = section(
    "Batching and KV cache",
    max_batch=click.option(
        "--max-batch", type=int, help="The most requests that run together.  [default: 8; 32 on a GPU]"
    ),
    cache_tokens=click.option("--cache-tokens", type=int, help="The KV cache's size. By default, from free memory."),
    cache_fraction=click.option("--cache-fraction", type=float, help="The fraction of free memory for the KV cache."),
    kv_dtype=click.option("--kv-dtype", type=click.Choice(KV_DTYPES), help="Keep the KV cache in 8 bits."),
    prefix_cache=click.option(
        "--prefix-cache/--no-prefix-cache", default=True, help="Reuse the KV cache of prompts that start alike."
    ),
    cache_dir=click.option(
        "--cache-dir", type=click.Path(file_okay=False, path_type=Path), help="Keep the prefix cache in this folder."
    ),
    cache_dir_gb=click.option("--cache-dir-gb", default=DEFAULT_CACHE_DIR_GB, help="The size limit of --cache-dir."),
)
_HOSTS = section(
    "Several hosts",
    coordinator=click.option("--coordinator", metavar="HOST:PORT", help="Host 0's address, the same on every host."),
    hosts=click.option("--hosts", type=click.IntRange(min=2), help="The number of hosts that run this command."),
    host_index=click.option("--host-index", type=click.IntRange(min=0), help="This host's number, from 0."),
)

_LORA = section(
    "Model",
    lora=click.option(
        "--lora", metavar="DIR", multiple=True, callback=_parse_lora, help="A LoRA adapter, as PEFT saves it."
    ),
)

# The arguments of `LLM`; `load_llm` makes the mesh.
model_options = gather("model", **_MODEL, **_LORA, **_DRAFTING, **_CACHE)
_options_without_lora = gather("model", **_MODEL, **_DRAFTING, **_CACHE)
_loras_option = click.option(
    "--lora",
    "loras",
    metavar="[NAME=]DIR",
    multiple=True,
    callback=_parse_loras,
    help="A LoRA adapter for the requests that give its NAME; with no NAME, for all others. May be repeated.",
)


def named_lora_options(command: Command) -> Command:
    """As `model_options`, for a command whose requests can name an adapter. The command also gets `loras`."""
    return _loras_option(_options_without_lora(command))


ENCODER_OPTIONS = ("quant", "dtype", "max_model_len", "route")
encoder_options = gather("options", **{name: _MODEL[name] for name in ENCODER_OPTIONS})
host_options = gather("hosts", **_HOSTS)


def sampling_options(max_tokens: int = DEFAULT_MAX_TOKENS) -> Decorator:
    """Adds the sampling options, which the command gets as `sampling`: a dict of `SamplingParams` arguments."""
    options = section(
        "Sampling",
        max_tokens=click.option("--max-tokens", default=max_tokens, help="The most tokens to generate."),
        temperature=click.option("--temperature", default=0.0, help="The sampling temperature. 0 is greedy."),
        seed=click.option("--seed", type=int, help="Make sampling repeatable."),
        stop=click.option("--stop", multiple=True, help="End the reply at this text. May be given several times."),
        top_k=click.option("--top-k", default=0, help="Sample from the K likeliest tokens. 0 keeps all."),
        top_p=click.option("--top-p", default=1.0, help="Sample from the fewest tokens whose probabilities sum to P."),
        min_p=click.option("--min-p", default=0.0, help="Sample from tokens at least P times as likely as the best."),
        repetition_penalty=click.option("--repetition-penalty", default=1.0, help="Above 1, discourage repeats."),
        frequency_penalty=click.option("--frequency-penalty", default=0.0, help="Lower a logit for each earlier use."),
        presence_penalty=click.option("--presence-penalty", default=0.0, help="Lower the logit of any used token."),
    )
    return gather("sampling", **options)
