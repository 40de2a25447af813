"""Compiles the engine's programs for an NVIDIA card that is not here, and reports what they hold.

Call these functions through `in_cuda_process`.
"""

import math
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.gpu.kernels import NAMES, Card, Kernel
from jaxinfer.backends.gpu.operations import Attention, Matmul
from jaxinfer.backends.gpu.route import PallasRoute
from jaxinfer.backends.gpu.xla import GpuRoute
from jaxinfer.backends.reference.sampling import RunPlan
from jaxinfer.bench.kernel_cases import cases_for
from jaxinfer.bench.synthetic import SHAPES, random_model
from jaxinfer.decode.budget import Costs
from jaxinfer.decode.loop import LoopState, loop_key, step
from jaxinfer.decode.sequences import Sequences
from jaxinfer.digests import digest
from jaxinfer.engine.batch import BatchShape, pack, padding_request, widths_up_to
from jaxinfer.engine.programs import decode_program, mixed_program, new_device_state, prefill_program
from jaxinfer.kv_cache.paged import pages_for
from jaxinfer.loading.speculator import build_speculator, parts_of
from jaxinfer.loading.speculator_config import read_speculator_config
from jaxinfer.quant.formats import FORMATS
from jaxinfer.spec import as_drafter
from jaxinfer.spec.block import BlockDrafter
from jaxinfer.spec.eagle import EagleDrafter
from jaxinfer.spec.lookup import LookupDrafter
from jaxinfer.train.drafter import drafter_config_for
from scripts.gpu.cross_compile import CARDS, compile_with_kernels, lower_for

POOL_PAGES = 4099  # a number that appears in no other shape, and puts an 8-bit pool past 4 GiB
SLOTS = 32  # as many as an engine has by default
INT4 = FORMATS["int4"].layout
FP8 = FORMATS["fp8"].layout
OPERATIONS = {
    "few": [Matmul(INT4, "bfloat16", 256, 1024), Attention(8, 2, 64, "bfloat16")],
    "one": [Matmul("bfloat16", "bfloat16", 64, 128)],
    "fp8": [Matmul(FP8, "bfloat16", 256, 512)],
    "fp4": [Matmul(FORMATS[name].layout, "bfloat16", 256, 512) for name in ("mxfp4", "nvfp4")],
}


def large_results(text, elements):
    """The instructions outside fusions that make a new array of at least that many elements."""
    found = []
    fused = set(re.findall(r"(?:calls|to_apply)=(%[\w.\-]+)", text))
    for computation in text.split("\n\n"):
        header = re.match(r"\s*(?:ENTRY )?(%[\w.\-]+) \(", computation)
        if header is None or header[1] in fused:
            continue
        for name, shape, operation in re.findall(r"(%[\w.\-]+) = \w+\[([\d,]+)\]\S* ([\w\-]+)\(", computation):
            view = operation in ("parameter", "get-tuple-element", "bitcast")
            if not view and math.prod(map(int, shape.split(","))) >= elements:
                found.append(name)
    return found


def route_for(card, kernels):
    """`kernels` is "best", "xla" for that route, or one name."""
    if kernels == "xla":
        return GpuRoute()
    return PallasRoute(Card(CARDS[card].capability), NAMES if kernels == "best" else (kernels,))


def describe(kernels):
    return [[kernel.name, kernel.spilled_bytes, sorted(kernel.tensor_instructions)] for kernel in kernels]


def operations(card, kernels, names, counts=(1, 16, 512)):
    """The Mosaic kernels of those sets of operations, and the number of Triton ones."""
    found = []
    route = route_for(card, kernels)
    triton = 0
    for operation in (operation for name in names for operation in OPERATIONS[name]):
        for run, arguments in cases_for(operation, counts):
            lowered = lower_for(CARDS[card], jax.jit(lambda *rest, run=run: run(route, *rest)), *arguments)
            found += describe(compile_with_kernels(lowered)[1])
            triton += len(re.findall(r"custom_call @\S*triton", lowered.as_text()))
    return {"mosaic": found, "triton": triton}


def block_scaled(card):
    """The tensor cores' instructions in the PTX of FP4 by FP4."""
    route = Kernel("scaled-dot").route(Card(CARDS[card].capability))
    found = []
    for operation in OPERATIONS["fp4"]:
        [(run, arguments)] = cases_for(operation, [16])
        with tempfile.TemporaryDirectory() as folder:
            lowered = lower_for(CARDS[card], jax.jit(lambda *rest, run=run: run(route, *rest)), *arguments)
            lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": ".*"})
            ptx = "".join(map(Path.read_text, Path(folder).glob("*.ptx")))
        found.append(sorted(set(re.findall(r"\b(?:tcgen05\.mma|mma\.sync)\S*", ptx))))
    return found


def top_tokens_of_a_slice(card):
    program = jax.jit(lambda logits: GpuRoute().summarize(logits[:48], 8, None)[1])
    return lower_for(CARDS[card], program, jax.ShapeDtypeStruct((64, 32_000), "float32")).compile().out_info.shape


def blank_drafter(kind, target):
    raw = drafter_config_for(target.config, guesses=5, layers=1) | {"draft_vocab_size": 32_000}
    config = read_speculator_config(kind, raw, target.config)
    parts = list(parts_of(config, target.config))
    weights = {
        part.key: jnp.zeros(part.spec.shape, "float32" if part.spec.is_float32 else target.dtype) for part in parts
    }
    weights |= {"head": jnp.zeros((32_000, raw["hidden_size"]), target.dtype), "vocabulary": jnp.arange(32_000)}
    net = build_speculator(config, weights, target.route, target.dtype)
    return BlockDrafter(net, guesses=5) if kind == "block" else EagleDrafter(net)


def engine_programs(config, route, quant, kv_dtype, draft, tokens, plan):
    """Each program with its arguments, and the pools. With `tokens`, the cache holds that many, and so does the row."""
    pages = pages_for(tokens) if tokens else POOL_PAGES

    def arguments():
        model = random_model(config, route, "bfloat16", quant, kv_dtype)
        small = None
        if draft in SHAPES:
            shape = replace(SHAPES[draft], blocks=SHAPES[draft].blocks[: len(config.blocks)])
            small = random_model(shape, route, "bfloat16", "int8")
        drafter = blank_drafter(draft, model) if draft in ("block", "EAGLE-3") else as_drafter(small or draft)
        device_state = new_device_state(type(drafter), model, drafter, pages, SLOTS)
        return (model, drafter, device_state), Costs.assumed(model, small, 1)

    common, costs = jax.eval_shape(arguments)
    blank = padding_request(common[0], jax.device_get(common[1].new_row()))
    width = widths_up_to(tokens or 1, config.context_length)[-1]
    programs = {
        "decode": [pack([], BatchShape(1, width, 160), blank, plan), costs, np.int32(1)],
        "plain": [pack([], BatchShape(1, width, 160), blank, plan), Costs.plain(1), np.int32(1)],
        "prefill": [pack([], BatchShape(1, width, 512), blank), 512],
        "mixed": [
            *(pack([], BatchShape(*shape), blank) for shape in ((4, width, 512), (31, width, 1))),
            512,
        ],
    }
    return common, programs, jax.tree.leaves(common[2].pools)


def host_waits(text, thunks):
    """The loops whose count depends on data, and the branches: at each, the host reads a value from the card."""
    loops = [line for line in text.splitlines() if " while(" in line and "known_trip_count" not in line]
    return len(loops) + len(re.findall(r"^ *\d+: kConditional", thunks, re.MULTILINE))


def launches_in_a_step(thunks):
    """In the body of the loop of steps, and the inner loops there, whose launches count once."""
    body = re.search(r"^\d+: kWhile.*?^ *body:$(.*?)(?=^\d+: k|\Z)", thunks, re.MULTILINE | re.DOTALL)
    kinds = re.findall(r"^ *\d+: k(\w+)", body[1], re.MULTILINE) if body else []
    return sum(kind not in ("CommandBuffer", "While") for kind in kinds), kinds.count("While")


def engine(
    card, shape, quant=None, kv_dtype=None, draft="lookup", *, layers=None, tokens=None, kernels="best", **options
):
    config = replace(SHAPES[shape], blocks=SHAPES[shape].blocks[:layers])
    plan = RunPlan.everything() if options.get("sampled") else RunPlan()
    common, programs, pools = engine_programs(config, route_for(card, kernels), quant, kv_dtype, draft, tokens, plan)
    if options.get("one_graph"):
        route = replace(common[0].route, graphed=frozenset([digest(loop_key(*common[:2]))]))
        common = replace(common[0], route=route), *common[1:]
    report = {"pool_bytes": sum(pool.size * pool.dtype.itemsize for pool in pools)}
    for name in options.get("programs", ["decode", "prefill"]):
        program = {"prefill": prefill_program, "mixed": mixed_program}.get(name) or decode_program(*common[:2])
        lowered = lower_for(CARDS[card], program, *common, *programs[name])
        with tempfile.TemporaryDirectory() as folder:
            compiled, mosaic = compile_with_kernels(lowered, {"xla_dump_to": folder})
            thunks = next(Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")).read_text()
        text = compiled.as_text()
        memory = compiled.memory_analysis()
        outline = re.findall(r"^( *)\d+: k(\w+)", thunks, re.MULTILINE)
        report[name] = {
            "mosaic": describe(mosaic),
            "launches": sum(kind not in ("CommandBuffer", "While", "Conditional") for _, kind in outline),
            "step_launches": launches_in_a_step(thunks),
            "graphs": sum(kind == "CommandBuffer" for _, kind in outline),
            "outermost": [kind for indent, kind in outline if not indent],
            "host_waits": host_waits(text, thunks),
            "longest_sort": max(map(int, re.findall(r"(\d+)\][^=]* sort\(", text)), default=0),
            "weight_sized": large_results(text, SHAPES.get(draft, config).hidden_size ** 2),
            "pool_sized": large_results(text, min(pool.size for pool in pools)),
            "pool_copies": sum(
                f"[{','.join(map(str, pool.shape))}]" in made
                for pool in pools
                for made in re.findall(r"= (\S+) copy\(", text)
            ),
            "temp_bytes": memory.temp_size_in_bytes,
            "aliased_bytes": memory.alias_size_in_bytes,
            "total_bytes": sum(getattr(memory, f"{part}_size_in_bytes") for part in ("argument", "output", "temp"))
            - memory.alias_size_in_bytes,
        }
    return report


def lookup_launches(card, shape, quant, *, sampled=False):
    """The launches and the loops that lookup adds to a plain step, and the report of its loop."""
    options = {"layers": 1, "sampled": sampled}
    drafted = engine(card, shape, quant, programs=["decode"], **options)
    plain = engine(card, shape, quant, draft="none", programs=["plain"], **options)
    launches, loops = np.subtract(drafted["decode"]["step_launches"], plain["plain"]["step_launches"]).tolist()
    return launches, loops, drafted


def per_layer(card, shape, quant):
    """The report of a loop with two layers, and the launches that a third adds."""
    two, three = (engine(card, shape, quant, layers=layers, programs=["decode"]) for layers in (2, 3))
    return two | {"launches": three["decode"]["launches"] - two["decode"]["launches"]}


def kernels_in_a_guest_step(card, *, x64, in_shard_map):
    """The number of Mosaic calls in a tiny model's step of two nodes, lowered inside a program with those settings."""
    config = replace(SHAPES["tiny"], blocks=SHAPES["tiny"].blocks[:1])
    model = jax.eval_shape(lambda: random_model(config, route_for(card, "best"), "bfloat16", None))

    def one_step(model):
        sequences = Sequences.greedy(jnp.zeros((1, 32), jnp.int32), jnp.ones(1, jnp.int32))
        state = LoopState.alone(model, LookupDrafter(), sequences)
        return step(model, LookupDrafter(), Costs(np.ones(3, np.float32), np.zeros(3, np.float32)), state)[
            0
        ].draft.shared

    if in_shard_map:
        mesh = jax.sharding.Mesh(jax.devices()[:1], ["tensor"])
        one_step = jax.shard_map(one_step, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    with jax.enable_x64(x64):
        return jax.jit(one_step).trace(model).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")
