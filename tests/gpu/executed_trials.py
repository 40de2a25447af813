"""Puts a kernel's executed PTX through the trial that it would get on a card."""

import itertools
import random
from typing import NamedTuple
from unittest import mock

import pytest

from jaxinfer.backends.gpu.kernels import Card, Kernel, candidates
from jaxinfer.bench.kernel_trial import compile_trial, tolerance_for
from pallas_kernels import Tiles
from scripts.gpu.cross_compile import CARDS
from tests.gpu.executed import executing

# With so few programs to fill, small shapes take every path that large ones take on a real card.
SMALL_CARD = Tiles(programs=8)
MOST_SPILLED_BYTES = 64  # by a kernel that fills the registers: a large tile by `mma`, or attention with heads of 512


def on_every_card(cases, *, in_ci):
    """Pairs each case with each card. That many of the pairs run in CI."""
    pairs = list(itertools.product(CARDS, cases))
    sample = random.Random(len(pairs)).sample(pairs, in_ci)
    return [
        pytest.param(*pair, id=f"{pair[0]}-{pair[1]}", marks=() if pair in sample else pytest.mark.slow)
        for pair in pairs
    ]


class ExecutedTrial(NamedTuple):
    kernel: str
    error: float
    tolerance: float
    same_bits: bool
    launched: set[str]
    spills: dict[str, int]  # the most bytes, by the kernel's name
    serialized: set[str]  # the kernels whose `wgmma`s ptxas runs one at a time


def execute_trial(card, operation, counts, *, kernel=None, tiles=SMALL_CARD, without=None):
    """By default, of the kernel that the card tries first."""
    from pallas_kernels.mosaic import attention, attention_blocks

    engine_card = Card(CARDS[card].capability)
    kernel = Kernel(kernel or candidates(operation, engine_card)[0].name, tiles)
    with (
        executing(card, without=without) as launches,
        mock.patch.object(attention, "TARGET_PROGRAMS", tiles.programs),
        mock.patch.object(attention_blocks, "TARGET_PROGRAMS", tiles.programs),
    ):
        outcome = compile_trial(operation, kernel.route(engine_card), counts)()
    compiled = sorted((launch.kernel for launch in launches), key=lambda kernel: kernel.spilled_bytes)
    return ExecutedTrial(
        kernel=kernel.name,
        error=outcome.error,
        tolerance=tolerance_for(operation, kernel),
        same_bits=outcome.same_bits,
        launched={kernel.name for kernel in compiled},
        spills={kernel.name: kernel.spilled_bytes for kernel in compiled if kernel.spilled_bytes},
        serialized={kernel.name for kernel in compiled if kernel.serializes_wgmma},
    )
