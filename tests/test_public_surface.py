"""What callers rely on. Any change to public_surface.txt but a gain needs an upgrade step in CHANGELOG.md."""

import inspect
from pathlib import Path
from unittest.mock import Mock

import click

import jaxinfer
import pallas_kernels
from jaxinfer.cli.main import main
from jaxinfer.server.access import Access
from jaxinfer.server.app import Service, create_app
from jaxinfer.server.chat_body import ChatBody
from jaxinfer.server.completions import CompletionBody
from jaxinfer.server.encoding import EmbeddingsBody, RerankBody
from jaxinfer.server.lora_routes import LoadLoraBody, UnloadLoraBody
from jaxinfer.server.messages_body import MessagesBody
from jaxinfer.server.responses_body import ResponsesBody
from jaxinfer.server.tokenize import DetokenizeBody, TokenizeBody

# Of these, only the members that the docs name are public, and callers do not construct them.
PARTLY_PUBLIC = {
    "AsyncStream": "completion",
    "Budget": "nodes prices trust tokens_per_s costs",
    "Encoder": "backbone head dimensions precision task",
    "Lora": "factors rank",
    "Model": "params config dtype quant kv_dtype precision end_tokens",
    "Sequences": "tokens lengths prompt_lengths last_tokens running tokens_at page_table rule scopes before_pause",
    "Stream": "close source completion",
    "Tokenizer": "encode encode_chat decode size",
    "Tree": "tokens parents live",
}
BODIES = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/embeddings": EmbeddingsBody,
    "/v1/rerank": RerankBody,
    "/v1/load_lora_adapter": LoadLoraBody,
    "/v1/unload_lora_adapter": UnloadLoraBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
INTERNAL = {"DraftState.own_cache", "LLM.engine", "Training.devices", "Training.seconds", "SamplingParams.has_grammar"}
INTERNAL |= {"LLM.engines", "LLM.runner_to", "DataFile.is_parquet", "DataFile.records", "ServerOptions.body_bytes"}
INTERNAL |= {f"BatchSettings.{name}" for name in ("params", "wanted_columns", "check_columns", "check_fits")}


def signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def members(name, kind):
    fields = list(inspect.get_annotations(kind))
    if name in PARTLY_PUBLIC:
        chosen = PARTLY_PUBLIC[name].split()
    else:
        chosen = [
            member for member in {*vars(kind), *fields} if member[0] != "_" and f"{name}.{member}" not in INTERNAL
        ]
        bases = ", ".join(base.__name__ for base in kind.__bases__)
        yield f"{name}({bases})" if issubclass(kind, Exception) else name + signature(kind)
    for member in chosen:
        value = None if member in fields else getattr(kind, member)
        yield f"{name}.{member}" + (signature(value) if callable(value) and inspect.isroutine(value) else "")


def names():
    for package in (jaxinfer, pallas_kernels):
        for name in set(package.__all__) - {"__version__"}:
            value = getattr(package, name)
            lines = members(name, value) if inspect.isclass(value) else [name + signature(value)]
            yield from (f"{package.__name__}.{line}" for line in lines)


def flags(command, path):
    yield path
    for parameter in command.params:
        default = parameter.to_info_dict()["default"] or None
        choices = f" {'|'.join(sorted(parameter.type.choices))}" if isinstance(parameter.type, click.Choice) else ""
        yield f"{path} {' '.join(parameter.opts + parameter.secondary_opts)}{choices}" + f" = {default}" * (
            default is not None
        )
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def routes():
    handlers = dict.fromkeys(filter(lambda name: name[0] != "_", vars(Service)), lambda: None)
    paths = create_app(Mock(**handlers), Access()).openapi()["paths"]
    found = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    for path, body in BODIES.items():
        off = [name for name, value in body.unsupported.items() if value is not None]
        found.update(f"POST {path} {field}" for field in (*body.model_fields, *body.unused, *off))
    return found


def test_the_public_surface_is_as_pinned():
    pinned = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines())
    present = {*names(), *flags(main, "jaxinfer"), *routes()}
    assert not pinned - present, "this would break callers"
    assert not present - pinned, "pin what is new"
