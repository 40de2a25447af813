"""Compiles the loop at the Llama-3.1-8B shape for an H100, and prints what a step would launch as JSON."""

import json
import math
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from jaxinfer.evals.synthetic import SHAPES
from jaxinfer.ops.pallas import PallasRoute
from jaxinfer.ops.plans import Tuning
from tests.gpu.compiler import CARDS, compile_for, engine_programs, imaginary_device


class AllGraphed(Tuning):
    def is_one_graph(self, loop):
        return True


ROUTES = {
    "pallas": PallasRoute(),
    "one-graph": PallasRoute(tuning=AllGraphed()),
    "hopper": PallasRoute(hopper=True),
}


def describe(route, quant, layers):
    config = SHAPES["Llama-3.1-8B"]
    config = replace(config, blocks=config.blocks[: int(layers)])
    programs, _ = engine_programs(config, ROUTES[route], "bfloat16", None if quant == "none" else quant, None, "lookup")
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder}
        text = compile_for(imaginary_device(CARDS["sm_90"]), *programs["decode"], options=options).as_text()
        thunks = next(Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")).read_text()
        matmuls = [ptx for ptx in map(Path.read_text, Path(folder).glob("*.ptx")) if f"{quant}_matmul" in ptx]

    outline = re.findall(r"^( *)\d+: k(\w+)(.*)", thunks, re.MULTILINE)
    attentions = [at for at, (*_, rest) in enumerate(outline) if "paged_tree_attention" in rest]
    grids = re.findall(r"_matmul\w* grid: \[(\d+), (\d+), (\d+)\]", thunks)
    sorted_sizes = re.findall(r"= \(?\w+\[([\d,]+)\].* sort\(", text)
    graphs = [at for at, (_, kind, _) in enumerate(outline) if kind == "CommandBuffer"]
    opening = max(at for at in graphs if at < attentions[0])
    return {
        "launches": sum(kind not in ("CommandBuffer", "While", "Conditional") for _, kind, _ in outline),
        "outermost": [kind for indent, kind, _ in outline if not indent],
        "layers_in_one_graph": all(
            len(indent) > len(outline[opening][0]) for indent, *_ in outline[opening + 1 : attentions[-1] + 1]
        ),
        "longest_sort": max(int(size) for sizes in sorted_sizes for size in sizes.split(",")),
        "fewest_programs": min((math.prod(map(int, grid)) for grid in grids), default=None),
        "load_bytes": sorted({int(n, 16) for ptx in matmuls for n in re.findall(r"cp\.async\.c.*?\], (0x\w+)", ptx)}),
        "hopper_kernels": text.count('custom_call_target="mosaic_gpu'),
    }


if __name__ == "__main__":
    print(json.dumps(describe(*sys.argv[1:])))
