"""Counts the matmul's instructions for each weight, in the SASS of its inner loop. It needs no GPU.

An H100 at full bandwidth has time for about 5 at four bits, and 10 at eight.
"""

import argparse
import functools
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import jax.numpy as jnp

from jaxinfer.backends.gpu.kernels import Card, Kernel, candidates
from jaxinfer.backends.gpu.operations import Matmul
from jaxinfer.backends.reference.layers import SILU, MatmulInput
from jaxinfer.quant.arrays import Quantized
from jaxinfer.quant.formats import FORMATS, Format
from scripts.gpu.cross_compile import CARDS, compile_with_kernels, lower_for

# A tree by the gate and up matrices of Llama-3.1-8B, with the norm before them.
ROWS = 16
OUTPUTS = 28_672
INPUTS = 4096
THREADS = 128


def inner_loop(sass: str) -> list[str]:
    """The opcodes of the shortest loop that uses the tensor cores."""
    opcodes: list[str] = []
    labels = {}
    loops = []
    for line in sass.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.search(r"/\*[0-9a-f]+\*/\s+(?:@\S+ )?(\S+)(.*)", line):
            opcodes.append(instruction[1])
            goal = re.search(r"\.L_x_\d+", instruction[2])
            if instruction[1].startswith("BRA") and goal and goal[0] in labels:
                loops.append(opcodes[labels[goal[0]] :])
    return min((loop for loop in loops if any("MMA" in opcode for opcode in loop)), key=len)


def weights_in(loop: list[str], terms: int) -> float:
    """For each thread, going by the shapes of the tensor cores' instructions."""
    products = 0
    for opcode in loop:
        if shape := re.match(r".GMMA\.(\d+)x(\d+)x(\d+)", opcode):
            products += int(shape[1]) * int(shape[2]) * int(shape[3])
        elif shape := re.match(r".MMA\.168(\d+)", opcode):
            products += 4 * 16 * 8 * int(shape[1])  # each of four warps runs it
    return products / ROWS / terms / THREADS


def count(card: str, kind: Format, kernel: Kernel) -> float:
    route = kernel.route(Card(CARDS[card].capability))
    arrays = {name: jax.ShapeDtypeStruct(*spec) for name, spec in kind.arrays(OUTPUTS, INPUTS).items()}
    weight = Quantized(**arrays, shape=(OUTPUTS, INPUTS), format=kind)

    @jax.jit
    def program(x: jax.Array, gain: jax.Array, weight: Quantized) -> jax.Array:
        return route.quantized_linear(
            MatmulInput(x, jnp.ones(ROWS, bool), gain, 1e-5, output_gate=SILU), weight, "bfloat16"
        )

    floats = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    lowered = lower_for(CARDS[card], program, floats((ROWS, INPUTS)), floats((INPUTS,)), weight)
    [matmul] = [kernel for kernel in compile_with_kernels(lowered, sass=True)[1] if kernel.name.endswith("matmul")]
    loop = inner_loop(matmul.sass)
    return len(loop) / weights_in(loop, getattr(route, "fp8_terms", 0) or 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("--all", action="store_true", help="every Mosaic kernel of a format, and not only the first")
    options = parser.parse_args()
    for kind in dict.fromkeys(FORMATS.values()):
        usable = candidates(Matmul(kind.layout, "bfloat16", OUTPUTS, INPUTS), Card(CARDS[options.card].capability))
        for kernel in [kernel for kernel in usable if kernel.name.startswith("mosaic")][: None if options.all else 1]:
            print(f"{kind.name} {kernel} {count(options.card, kind, kernel):.2f}", flush=True)


if __name__ == "__main__":
    main()
