"""`jaxinfer info`."""

import math
import platform
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import click

from jaxinfer import __version__
from jaxinfer.cli.options import SectionedCommand, route_option, tensor_parallel_option
from jaxinfer.cli.startup import configure_process
from jaxinfer.errors import ModelError
from jaxinfer.host import cache_folder, format_bytes
from jaxinfer.hub import GgufSource, Source, is_local, open_source
from jaxinfer.quant.formats import FORMATS
from jaxinfer.tasks import BERT_TYPES, KINDS, choose_task

if TYPE_CHECKING:
    from jaxinfer.backends.route import Route

Facts = Iterator[tuple[str, object]]


@click.command(cls=SectionedCommand)
@click.option(
    "-m", "--model", metavar="NAME_OR_DIR", help="Say if this model is supported, and the memory that it needs."
)
@tensor_parallel_option
@route_option
def info(model: str | None, tensor_parallel: int, route: str) -> None:
    """Show the versions, the device and the route; and with -m, the memory that a model needs."""
    configure_process()
    _show(_machine_facts(route))
    if model is not None:
        click.echo()
        _show([("model", model)])
        source = open_source(model)
        raw = source.read_json("config.json")  # an unreadable file is an error, and says nothing about support
        try:
            is_bert = raw.get("model_type") in BERT_TYPES
            facts = list(_bert_facts(source) if is_bert else _decoder_facts(source, tensor_parallel))
        except ModelError as error:
            _show([("supported", f"no: {error}")])
            sys.exit(1)
        _show(facts)


def _show(facts: Iterable[tuple[str, object]]) -> None:
    for name, value in facts:
        click.echo(f"{name:<15}{value}")


def _machine_facts(route: str) -> Facts:
    import jax

    from jaxinfer.backends.cpu.compiler import find_compiler
    from jaxinfer.backends.select import available_routes, choose_route, device_name
    from jaxinfer.memory import free_memory

    chosen = choose_route(route)
    count = f"{jax.device_count()} x " if jax.device_count() > 1 else ""
    yield from {"jaxinfer": __version__, "python": platform.python_version(), "jax": jax.__version__}.items()
    yield "device", f"{count}{device_name()}, {format_bytes(free_memory())} free"
    yield "route", chosen.name
    yield "all routes", ", ".join(available_routes())
    if chosen.name.startswith("native"):
        yield "compiler", find_compiler().name
    yield "compiled code", cache_folder()
    if chosen.name == "pallas":
        yield from _kernels(chosen)


def _kernels(route: "Route") -> Facts:
    """Runs the kernel trials for one operation of each kind, and lists them with every operation tried on this GPU."""
    from jaxinfer.backends.gpu.autotune import choose_kernels
    from jaxinfer.backends.gpu.operations import EXAMPLES, kind_of
    from jaxinfer.backends.gpu.results import TrialResults
    from jaxinfer.backends.gpu.route import PallasRoute

    assert isinstance(route, PallasRoute)
    operations = sorted({*EXAMPLES, *TrialResults.load(route.card).of}, key=str)
    chosen = choose_kernels(operations, route.card)
    trials = TrialResults.load(route.card).of
    varying_kinds = dict.fromkeys(
        kind_of(operation) for operation, result in zip(operations, chosen, strict=True) if not result.same_bits
    )
    varying_kinds.pop("lookup", None)  # a draft changes no result
    yes = "yes: on this card, each kernel gave a row the same bits alone, in a batch, in a tree and in a chunk"
    yield (
        "same tokens",
        f"no: a batch or a draft may change the bits of {', '.join(varying_kinds)}" if varying_kinds else yes,
    )
    yield "", ""
    for operation, result in zip(operations, chosen, strict=True):
        timing = f", {1e6 * result.seconds:.0f} us" if result.seconds < math.inf else ", not checked"
        yield kind_of(operation), f"{str(operation).partition(' ')[2]}: {result.kernel}{timing}"
        yield from (
            ("", f"not {trial.kernel}: {trial.fault}") for trial in trials.get(operation, {}).values() if trial.fault
        )


def _bert_facts(source: Source) -> Facts:
    from jaxinfer.loading.bert import BertInfo
    from jaxinfer.loading.preflight import check_bert_loadable

    info = BertInfo.read(source)
    check_bert_loadable(info)
    yield "supported", f"yes, as {KINDS[info.task]}"
    yield "layers", info.config.layers
    yield (
        "context",
        f"{info.text_settings.max_length:,} tokens, or up to {info.config.context_length:,} with --max-model-len",
    )
    yield "", ""
    yield "format", "memory for the weights"
    yield info.stated_dtype, format_bytes(info.weight_bytes(None, info.stated_dtype))
    for kind in dict.fromkeys(FORMATS.values()):
        yield kind.name, format_bytes(info.weight_bytes(kind, info.stated_dtype))


def _describe_pictures(source: Source) -> str:
    from jaxinfer.loading.checkpoint import tower_of
    from jaxinfer.loading.tower_files import describes_tower
    from jaxinfer.loading.tower_search import find_projector

    if isinstance(source, GgufSource):
        found = find_projector(source)
        return f"yes, with {found.file}" if found else "no"
    # A repository's weights would have to be downloaded to see whether they have the tower.
    return "yes" if (tower_of(source) if is_local(source) else describes_tower(source)) else "no"


def _decoder_facts(source: Source, shards: int) -> Facts:
    from jaxinfer.loading.checkpoint_info import CheckpointInfo
    from jaxinfer.loading.preflight import check_loadable, check_splittable, splittable_counts
    from jaxinfer.loading.sentence_transformers import read_embedding_head
    from jaxinfer.models.encoders.causal import check_can_embed
    from jaxinfer.models.families import text_settings
    from jaxinfer.models.model import cache_layout
    from jaxinfer.models.weights import count_weights

    is_generative = choose_task(source) == "generate"
    info = CheckpointInfo.read(source, needs_head=is_generative)
    if not is_generative:
        check_can_embed(info.config)
        read_embedding_head(source, info.config.hidden_size, "lasttoken")
    check_loadable(info)
    check_splittable(info, shards)
    dtype = info.choose_dtype(info.stated_dtype or "bfloat16")
    config = info.config
    stored_format = info.storage.format
    layout = cache_layout(config, dtype, shards)
    per_device = f" on each of {shards} devices" if shards > 1 else ""

    yield "supported", f"yes, as {text_settings(info.raw)['model_type']}"
    yield "pictures", _describe_pictures(source)
    yield "weights", f"{count_weights(config):,}"
    layers = [
        "that share their cache" if block.mixer.shares_cache else layout.pools[place.pool].description
        for block, place in zip(config.blocks, layout.places, strict=True)
    ]
    yield "layers", ", ".join(f"{count} {words}" for words, count in Counter(layers).items())
    if experts := config.experts:
        yield "experts", f"{experts.picks} of {experts.total} for each token"
    longer_context = f", or up to {config.longest_context:,} with --max-model-len" if config.longest_context else ""
    yield "context", f"{config.context_length:,} tokens{longer_context}"
    yield "splits over", f"{', '.join(map(str, splittable_counts(info)))} devices"

    yield "", ""
    yield "format", f"memory for the weights{per_device}"
    for plain in [dtype] if stored_format else dict.fromkeys([dtype, "float32"]):
        yield (
            f"{stored_format.name}, stored" if stored_format else plain,
            format_bytes(info.weight_bytes(None, plain, shards)),
        )
    for kind in dict.fromkeys(FORMATS.values()) if info.storage.has_plain_matrices else ():
        yield kind.name, format_bytes(info.weight_bytes(kind, dtype, shards))

    if not is_generative:
        return
    yield "", ""
    yield "cache", f"memory for 1k tokens of context{per_device}"
    for label, kv_dtype in {dtype: dtype, "float32": "float32", "int8 or fp8": "int8"}.items():
        layout = cache_layout(config, kv_dtype, shards)
        per_sequence = f", and {format_bytes(layout.bytes_per_slot)} for each sequence" if layout.bytes_per_slot else ""
        yield label, format_bytes(1024 * layout.bytes_per_token) + per_sequence
