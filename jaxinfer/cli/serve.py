"""`jaxinfer serve`."""

import atexit
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.cli.devices import join_hosts, make_mesh
from jaxinfer.cli.options import (
    ENCODER_OPTIONS,
    SectionedCommand,
    base_name,
    host_options,
    learn_option,
    lora_arguments,
    named_lora_options,
    refuse_unused,
    was_given,
)
from jaxinfer.cli.startup import (
    collect_garbage_promptly,
    configure_process,
    load_encoder_llm,
    load_llm,
    note,
)
from jaxinfer.defaults import (
    DEFAULT_BODY_MB,
    DEFAULT_BODY_MB_WITH_PICTURES,
    DEFAULT_QUEUE,
    DEFAULT_STORED_MB,
    SERVED_PICTURE_TOKENS,
)
from jaxinfer.errors import needing_extra
from jaxinfer.hub import open_source
from jaxinfer.server.options import ServerOptions
from jaxinfer.tasks import choose_task

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

_COMPILER_PATIENCE_S = 0.5
_SPARE_LORAS = 4
_CACHE_FRACTION = 0.5  # a server has its machine to itself, so the library's cap on a CPU does not apply


class _PatternType(click.types.StringParamType):
    """Text of a given form. An environment variable holds one value on each line."""

    envvar_list_splitter = "\n"

    def __init__(self, pattern: str, complaint: str) -> None:
        self._pattern = pattern
        self._complaint = complaint

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return value if re.fullmatch(self._pattern, value) else self.fail(self._complaint, param, ctx)


_KEY = _PatternType(r"\S(.*\S)?", "it is empty, or has space around it")
_HOST = _PatternType(r"\*|(\*\.)?[\w.-]+|\[[\w:.]+\]", "give a name with no scheme or port, such as llm.example.com")
_IMAGE_HOST = _PatternType(
    r"([\w.-]+|\[[\w:.]+\])(:\d+)?", "give a name with no scheme or path, such as cdn.example.com"
)
_ORIGIN = _PatternType(r"\*|[\w+.-]+://[^/*\s]+", "give a scheme and a host, with no path: http://localhost:3000")


@click.command(cls=SectionedCommand)
@click.argument("model_names", metavar="[MODEL]...", nargs=-1)
@click.option("--host", default="127.0.0.1", help="The address to listen on. 0.0.0.0 lets other machines in.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="The port to listen on. 0 takes a free one.")
@click.option(
    "--api-key",
    "api_keys",
    type=_KEY,
    multiple=True,
    envvar="JAXINFER_API_KEY",
    show_envvar=True,
    help="A key that clients must send. May be given several times; keys share no cache.",
)
@click.option("--allow-host", type=_HOST, multiple=True, help="A further name by which clients may reach the server.")
@click.option("--allow-origin", type=_ORIGIN, multiple=True, help="The origin of a web page that may call the server.")
@click.option(
    "--allow-image-host",
    type=_IMAGE_HOST,
    multiple=True,
    metavar="HOST[:PORT]",
    help="A host from which pictures may be fetched. By default, a picture must be in its request.",
)
@click.option(
    "--allow-image-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder whose pictures requests may name, by file: URLs.",
)
@click.option(
    "--name",
    "names",
    multiple=True,
    help="The first MODEL's name in the API, in place of its own. May be given several times.",
)
@click.option(
    "--lora-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder from which clients may load adapters, by /v1/load_lora_adapter.",
)
@click.option("--max-loras", type=int, help=f"With --lora-dir. By default, those of --lora and {_SPARE_LORAS} more.")
@click.option("--max-lora-rank", type=int, help="With --lora-dir. By default the highest of --lora, or else 16.")
@learn_option
@click.option("--temperature", type=float, help="For requests that give none. By default the model's own, or else 1.")
@click.option("--log-prompts", is_flag=True, help="Put each request's prompt in its line of the log.")
@click.option(
    "--max-queue", default=DEFAULT_QUEUE, type=click.IntRange(min=0), help="Sequences that may wait; more get 429."
)
@click.option(
    "--max-body-mb",
    default=DEFAULT_BODY_MB,
    type=click.FloatRange(0.001, 1000),
    help=f"A larger request gets 413. For a model that reads pictures, the default is {DEFAULT_BODY_MB_WITH_PICTURES}.",
)
@click.option(
    "--max-stored-mb",
    default=DEFAULT_STORED_MB,
    type=click.FloatRange(0, 1e6),
    help="The memory for previous_response_id.",
)
@click.option(
    "--drain-seconds", default=60.0, type=click.FloatRange(0, 1e6), help="The time to finish requests after SIGTERM."
)
@named_lora_options
@host_options
def serve(
    model_names: tuple[str, ...],
    host: str,
    port: int,
    api_keys: tuple[str, ...],
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    allow_image_host: tuple[str, ...],
    allow_image_dir: Path | None,
    names: tuple[str, ...],
    loras: dict[str, str],
    lora_dir: Path | None,
    max_loras: int | None,
    max_lora_rank: int | None,
    learn: Path | None,
    temperature: float | None,
    log_prompts: bool,
    max_queue: int,
    max_body_mb: float,
    max_stored_mb: float,
    drain_seconds: float,
    model: dict[str, Any],
    hosts: dict[str, Any],
) -> None:
    """Serve each MODEL, or the model of -m, with OpenAI's and Anthropic's APIs.

    One MODEL may be generative, and the others are embedding models and rerankers.
    """
    if math.isnan(drain_seconds):
        raise click.UsageError("--drain-seconds must be a number")
    generative_options: dict[str, Any] = lora_arguments(loras) | {"learn": learn}
    if lora_dir:
        refuse_unused("hosts", when="with --lora-dir")
        max_loras = len(generative_options["loras"]) + _SPARE_LORAS if max_loras is None else max_loras
        generative_options |= {"max_loras": max_loras, "max_lora_rank": max_lora_rank}
    else:
        refuse_unused("max_loras", "max_lora_rank", when="without --lora-dir")
    if model_names:
        refuse_unused("model", when="beside the argument MODEL")
    first, *others = dict.fromkeys(model_names or [model["model"]])
    model_by_name = {base_name(name, first, loras): first for name in names or [""]}
    if taken := model_by_name.keys() & others:
        raise click.UsageError(f"--name {min(taken)} is the name of another MODEL")
    model_by_name |= {base_name(None, other, loras): other for other in others}
    options = ServerOptions(
        api_keys=api_keys,
        allow_hosts=allow_host,
        allow_origins=allow_origin,
        allow_image_hosts=allow_image_host,
        allow_image_dir=allow_image_dir,
        lora_dir=lora_dir,
        temperature=temperature,
        log_prompts=log_prompts,
        max_queue=max_queue,
        max_body_mb=max_body_mb if was_given("max_body_mb") else None,
        max_stored_mb=max_stored_mb,
    )
    with needing_extra("serve", "serve"):
        from jaxinfer.engine.async_engine import follow
        from jaxinfer.server.builder import Application, sampling_defaults, warm_up_to_serve
        from jaxinfer.server.process import Server, bind, is_loopback, listen, with_own_names

    server_socket = None if hosts["host_index"] else bind(host, port)
    if server_socket and not (api_keys or is_loopback(server_socket)):
        note(f"Anyone who can reach {host} can use this model; see --api-key")
    if model["cache_tokens"] is None and model["cache_fraction"] is None:
        model["cache_fraction"] = _CACHE_FRACTION
    model["max_picture_tokens"] = model["max_picture_tokens"] or SERVED_PICTURE_TOKENS
    if others:
        refuse_unused("hosts", when="with several models")
    join_hosts(model["tensor_parallel"], **hosts)
    llms, generative = _load_models([first, *others], model, generative_options)
    if server_socket is None:
        assert generative is not None
        warm_up_to_serve(generative, sampling_defaults(generative, options))
        note("Following the first host")
        follow(generative.engine)
        return
    if not (generative and generative.reads_pictures):
        refuse_unused("allow_image_host", "allow_image_dir", when="with a model that reads no pictures")

    by_name = {name: llms[served] for name, served in model_by_name.items()}
    application = Application(by_name, with_own_names(options, server_socket, host))
    server = Server(application.app, application.service, drain_seconds)
    collect_garbage_promptly()
    note(f"Serving at {listen(server_socket)}")
    try:
        server.run([server_socket])
    except BaseException:
        application.stop_warm_up()
        raise
    if not application.stop_warm_up(_COMPILER_PATIENCE_S):
        # Python can crash if it shuts down while XLA compiles. Snapshots are written before this is called.
        atexit.register(os._exit, 0)


def _load_models(
    names: list[str], options: dict[str, Any], generative_options: dict[str, Any]
) -> tuple[dict[str, "LLM"], "LLM | None"]:
    """Returns all the models by name, and the generative model if there is one."""
    configure_process()
    make_mesh(options["tensor_parallel"])  # the number of CPU devices must be set before an encoder starts JAX
    sources = {name: open_source(name) for name in names}
    tasks = {name: choose_task(source) for name, source in sources.items()}
    generative = [name for name in names if tasks[name] == "generate"]
    if len(generative) > 1:
        raise click.UsageError(
            f"{generative[0]} and {generative[1]} are both generative; give each a server of its own"
        )
    if generative:
        # Fewer bits would move the vectors, and make an encoder no faster, as it is bound by arithmetic.
        encoder_options = {"quant": options["quant"] and "int8", "route": options["route"]}
    else:
        unused = options.keys() - {"model", *ENCODER_OPTIONS}
        refuse_unused(
            *unused,
            "loras",
            "lora_dir",
            "learn",
            "temperature",
            "log_prompts",
            "hosts",
            when="without a generative model",
        )
        encoder_options = {name: options[name] for name in ENCODER_OPTIONS}
    # The encoders come first, so that the KV cache is sized by the memory that they leave.
    llms = {
        name: load_encoder_llm(sources[name], tasks[name], encoder_options) for name in names if name not in generative
    }
    for name in generative:
        llms[name] = load_llm(options | generative_options | {"model": name}, sources[name])
    return llms, llms[generative[0]] if generative else None
