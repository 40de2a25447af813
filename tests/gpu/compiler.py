"""Compiles the engine's programs for an NVIDIA card that is not here, and prints what they hold as JSON.

Run as a process of its own, with JAX's CUDA plugin on the path: a compiler error can abort it.
"""

import json
import math
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, SingleDeviceSharding, use_abstract_mesh

import pallas_kernels
from jaxinfer.cache.paged import pages_for
from jaxinfer.decode.costs import Costs
from jaxinfer.decode.ledger import Ledger
from jaxinfer.draft import as_drafter
from jaxinfer.draft.block import BlockDrafter
from jaxinfer.draft.eagle import EagleDrafter
from jaxinfer.engine.batch import Shape, pack, widths_up_to
from jaxinfer.engine.programs import decode_program, new_resident, prefill_program
from jaxinfer.engine.request import Notes
from jaxinfer.evals.kernels import attention_inputs, random_weight
from jaxinfer.evals.synthetic import SHAPES, random_model
from jaxinfer.formats import FP8, INT8, LAYOUTS
from jaxinfer.loading.speculator import build_speculator, parts_of
from jaxinfer.loading.speculator_config import read_speculator_config
from jaxinfer.ops.attention import Scoring
from jaxinfer.ops.experts import Picks
from jaxinfer.ops.heads import Turn
from jaxinfer.ops.pallas import PallasRoute
from jaxinfer.ops.rows import Rows
from jaxinfer.quant.weight import matmul
from jaxinfer.train.drafter import shape_for

POOL_PAGES = 4099  # a number that appears in no other shape, and puts an 8-bit pool past 4 GiB
SLOTS = 32  # as many as an engine has by default


class Card(NamedTuple):
    name: str
    major: int
    shared_bytes: int


CARDS = {
    "sm_80": Card("NVIDIA A100", 8, 166_912),
    "sm_90": Card("NVIDIA H100", 9, 232_448),
    "sm_100": Card("NVIDIA B200", 10, 232_448),
    "sm_120": Card("NVIDIA RTX PRO 6000", 12, 101_376),
}


def as_textproto(fields):
    return " ".join(
        f"{key} {{ {as_textproto(value)} }}" if isinstance(value, dict) else f"{key}: {value}"
        for key, value in fields.items()
    )


def imaginary_device(card):
    capability = {"major": card.major} | ({"feature_extension": "ACCELERATED_FEATURES"} if card.major >= 9 else {})
    limits = {
        "cuda_compute_capability": capability,
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        **dict.fromkeys(["registers_per_block_limit", "registers_per_core_limit"], 2**16),
        **{f"block_dim_limit_{axis}": 2**bits - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)},
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": card.shared_bytes,
        "shared_memory_per_core": card.shared_bytes + 1024,
        "l2_cache_size": 50 * 2**20,
        "device_memory_size": 85 * 10**9,
        "memory_bandwidth": 3350 * 10**9,
        **dict.fromkeys(["driver_version", "runtime_version"], '"13.0.0"'),
    }
    target = {
        "platform_name": '"CUDA"',
        "device_description_str": f'"{card.name}"',
        "gpu_device_info": limits,
        "runtime_version": {"major": 13},
        "dnn_version_info": {"major": 9, "minor": 10},
    }
    jax.devices()  # loads the plugin
    return topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=as_textproto(target)).devices[
        0
    ]


def large_results(text, elements):
    """The instructions outside fusions that make a new array of at least that many elements."""
    found, fused = [], set(re.findall(r"(?:calls|to_apply)=(%[\w.\-]+)", text))
    for computation in text.split("\n\n"):
        header = re.match(r"\s*(?:ENTRY )?(%[\w.\-]+) \(", computation)
        if header is None or header[1] in fused:
            continue
        for name, shape, operation in re.findall(r"(%[\w.\-]+) = \w+\[([\d,]+)\]\S* ([\w\-]+)\(", computation):
            view = operation in ("parameter", "get-tuple-element", "bitcast")
            if not view and math.prod(map(int, shape.split(","))) >= elements:
                found.append(name)
    return found


def compile_for(device, program, *arguments, options=None):
    def placed(leaf):
        is_array = hasattr(leaf, "shape")
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=SingleDeviceSharding(device)) if is_array else leaf

    with use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice(device.device_kind, None, "cuda"))):
        lowered = program.trace(*jax.tree.map(placed, arguments)).lower(lowering_platforms=("cuda",))
    return lowered.compile(options)


def count_kernels(text):
    return len(re.findall(r'custom_call_target="[^"]*triton', text))


def compile_kernels(card):
    """Every layout's matmul for a tree and for prefill, the integer, grouped and float ones, and both 8-bit caches."""
    weights = [random_weight(kind, 1000, 1024) for kind in LAYOUTS.values()]
    xs = [jnp.ones((count, 1024)) for count in (16, 512)]
    caches = [attention_inputs([100], 16, 32, 8, 128, dtype) for dtype in ("int8", "fp8")]

    @jax.jit
    def program(weights, xs, caches):
        rows = [Rows(x, jnp.ones(len(x), bool)) for x in xs]
        route, rounding = PallasRoute(), PallasRoute(int8_activations=True)
        products = [route.quantized_linear(rows[0], weight, "bfloat16") for weight in weights]
        products += [rounding.quantized_linear(rows[1], weight, "bfloat16") for weight in weights[:5]]
        for each, weight in zip(rows, (weights[3], xs[1].astype(jnp.bfloat16)), strict=True):
            products.append(
                route.grouped_linear(each, Picks(each.x[:, :2].astype(jnp.int32), None, 8), weight, "bfloat16")
            )
        products.append(pallas_kernels.float_matmul(xs[0].astype(jnp.bfloat16), xs[1].astype(jnp.bfloat16)))
        turn = Turn(jnp.arange(16), xs[0][0, :20], query_gain=xs[0][1, :80], key_gain=xs[0][2, :80])
        products.append(route.split_heads(xs[0][:, :720].reshape(16, 9, 80), 1, turn, rows[0].live))
        scorings = Scoring(0.1), Scoring(0.1, 50, xs[0][0, :32])
        return products, [route.attention(*cache, scoring) for cache, scoring in zip(caches, scorings, strict=True)]

    return count_kernels(compile_for(imaginary_device(card), program, weights, xs, caches).as_text())


def compile_hopper():
    """For a tree and for prefill. Returns the tensor cores' instructions, and any copies of a weight."""
    route, xs = PallasRoute(hopper=True), [jnp.ones((count, 1024)) for count in (16, 512)]
    weights = [*(random_weight(kind, 4096, 1024) for kind in (FP8, INT8)), jnp.ones((4096, 1024), jnp.bfloat16)]

    @jax.jit
    def program(weights, xs):
        return [matmul(route, Rows(x, jnp.ones(len(x), bool)), one, "bfloat16") for one in weights for x in xs]

    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"MOSAIC_GPU_DUMP_TO": folder, "MOSAIC_GPU_DUMP_PTX": "1"}
        text = compile_for(imaginary_device(CARDS["sm_90"]), program, weights, xs).as_text()
        ptx = "".join(map(Path.read_text, Path(folder).glob("*.ptx")))
    copies = re.findall(r"= \w+\[4096,1024\]\S* (?:fusion|copy)\(", text)
    return sorted(set(re.findall(r"wgmma\.mma_async\S*k\d+\.(\S+)", ptx))), copies


def blank_drafter(kind, target):
    raw = shape_for(target.config, guesses=5, layers=1) | {"draft_vocab_size": 32_000}
    config = read_speculator_config(kind, raw, target.config)
    parts = list(parts_of(config, target.config))
    weights = {
        part.key: jnp.zeros(part.spec.shape, "float32" if part.spec.is_float32 else target.dtype) for part in parts
    }
    weights |= {"head": jnp.zeros((32_000, raw["hidden_size"]), target.dtype), "vocabulary": jnp.arange(32_000)}
    net = build_speculator(config, weights, target.route, target.dtype)
    return BlockDrafter(net, guesses=5) if kind == "block" else EagleDrafter(net)


def engine_programs(config, route, dtype, quant, kv_dtype, draft, tokens=None):
    """Each program with its arguments, and the pools. With `tokens`, the cache holds that many, and so does the row."""
    pages = pages_for(int(tokens)) if tokens else POOL_PAGES

    def arguments():
        model = random_model(config, route, dtype, quant, kv_dtype)
        small = random_model(SHAPES[draft], route, dtype, "int8") if draft in SHAPES else None
        drafter = blank_drafter(draft, model) if draft in ("block", "EAGLE-3") else as_drafter(small or draft)
        resident = new_resident(type(drafter), model, drafter, pages, SLOTS)
        return (model, drafter, resident), Costs.assumed(model, small, 1)

    common, costs = jax.eval_shape(arguments)
    blank = Notes(jax.device_get(common[1].new_row()), Ledger.new_row())
    width = widths_up_to(int(tokens or 1), config.context_length)[-1]
    decoding, prefilling = (pack([], Shape(1, width, window, config.vocab_size), blank) for window in (160, 512))
    programs = {
        "decode": (decode_program(*common[:2]), *common, decoding, costs, np.int32(1)),
        "prefill": (prefill_program, *common, prefilling, 512),
    }
    return programs, jax.tree.leaves(common[2].pools)


def compile_programs(card, shape, dtype, quant, kv_dtype, draft, tokens=None):
    device, config = imaginary_device(card), SHAPES[shape]
    programs, pools = engine_programs(config, PallasRoute(), dtype, quant, kv_dtype, draft, tokens)
    report = {"pool_bytes": sum(pool.size * pool.dtype.itemsize for pool in pools)}
    for name, program in programs.items():
        compiled = compile_for(device, *program)
        text, memory = compiled.as_text(), compiled.memory_analysis()
        report[name] = {
            "kernels": count_kernels(text),
            "weight_sized": large_results(text, SHAPES.get(draft, config).hidden_size ** 2),
            "pool_sized": large_results(text, min(pool.size for pool in pools)),
            "temp_bytes": memory.temp_size_in_bytes,
            "aliased_bytes": memory.alias_size_in_bytes,
            "total_bytes": sum(getattr(memory, f"{part}_size_in_bytes") for part in ("argument", "output", "temp"))
            - memory.alias_size_in_bytes,
        }
    return report


if __name__ == "__main__":
    card, *settings = sys.argv[1:]
    settings = [None if word == "none" else word for word in settings]
    if card == "hopper":
        print(json.dumps(compile_hopper()))
    else:
        print(json.dumps(compile_programs(CARDS[card], *settings) if settings else compile_kernels(CARDS[card])))
