"""The inner loop of a matmul: sums of products over the steps of a pipeline, in a warpgroup's registers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.matmul_plan import Plan
from pallas_kernels.mosaic.pipeline import Pipeline
from pallas_kernels.mosaic.registers import ACCUMULATOR, Ref, full, load
from pallas_kernels.mosaic.tensor_cores import dot, load_right, mma, term_pairs
from pallas_kernels.mosaic.weights import OUTPUTS, Factor, Float8Weight, FloatWeight, Piece, Weight

_MMA_ROWS = 16  # rows of activations that are in registers at once


class Slab(NamedTuple):
    """One step's part of the weight, for 64 outputs."""

    stored: Ref  # [64, stored columns], or None
    factors: dict[str, Factor]


class Stage(NamedTuple):
    """What a warpgroup multiplies in one step."""

    slabs: list[Slab]
    x: Sequence[Ref]  # the terms of [rows, step_inputs]
    first_input: Array


def sum_products(
    plan: Plan, weight: Weight, pipeline: Pipeline, first_step: Array | int, stage_of: Callable[[Array, Array], Stage]
) -> list[Array]:
    """Runs the steps of one split. Returns each slab's sums, [64, rows]. `stage_of` takes a step and its stage."""
    if plan.target.wgmma and not isinstance(weight, Float8Weight):
        return _sum_asynchronously(plan, weight, pipeline, first_step, stage_of)
    add_stage = _add_scaled_products if isinstance(weight, Float8Weight) else _add_products

    def advance(index: Array, totals: list[Array]) -> list[Array]:
        step = first_step + index
        totals = add_stage(plan, weight, stage_of(step, pipeline.wait(step)), totals)
        pipeline.release(step)
        return totals

    return lax.fori_loop(0, plan.split_steps, advance, zero_sums(plan))


def zero_sums(plan: Plan) -> list[Array]:
    return [full((OUTPUTS, plan.rows), 0, ACCUMULATOR)] * plan.slabs


def _pieces(plan: Plan, weight: Weight, stage: Stage) -> list[tuple[list[Piece], list[Ref]]]:
    """Splits a step into pieces of 64 inputs. Returns, for each, every slab's `Piece` and the activations' terms."""
    stored = [None if slab.stored is None else load(slab.stored, weight.stored_layout) for slab in stage.slabs]
    found = []
    for start in range(0, plan.step_inputs, weight.piece_inputs):
        pieces = [
            Piece(codes, slab.factors, stage.first_input, plan.step_inputs, start)
            for codes, slab in zip(stored, stage.slabs, strict=True)
        ]
        found.append((pieces, [term.at[:, pl.ds(start, weight.piece_inputs)] for term in stage.x]))
    return found


def _add_products(plan: Plan, weight: Weight, stage: Stage, totals: list[Array]) -> list[Array]:
    """Adds one stage's products to `totals`, by `mma`.

    A few rows of the activations at a time are loaded into registers, and multiplied by every slab.
    """
    target = plan.target
    count = min(plan.rows, _MMA_ROWS)
    firsts = range(0, plan.rows, count)
    parts = [[total[:, first : first + count] for first in firsts] for total in totals]
    for pieces, x in _pieces(plan, weight, stage):
        lefts = [weight.unpack(target, piece) for piece in pieces]
        for index, first in enumerate(firsts):
            right = [load_right(target, term.at[pl.ds(first, count)].T) for term in x]
            for slab_parts, left in zip(parts, lefts, strict=True):
                for a, b in term_pairs(left, right):
                    slab_parts[index] = mma(target, slab_parts[index], a, b)
    return [jnp.concatenate(slab_parts, axis=1) for slab_parts in parts]


def _add_scaled_products(plan: Plan, weight: Any, stage: Stage, totals: list[Array]) -> list[Array]:
    """Adds one stage's FP8 by FP8 products to `totals`, and applies the scales to each piece's sums.

    Adding each piece in float32 also limits the error of Hopper's FP8 accumulation, which has reduced precision.
    """
    target = plan.target
    totals = list(totals)
    for pieces, x in _pieces(plan, weight, stage):
        for index, piece in enumerate(pieces):
            sums = dot(target, zero_sums(plan)[index], weight.unpack(target, piece), [term.T for term in x])
            scaled = sums * weight.scales_of_sums(target, piece, sums.shape)
            if target.interpret:
                # This no-op stops XLA's CPU backend from using an FMA. It uses an FMA at some shapes only,
                # so the rounding would depend on the batch size.
                scaled = jnp.where(jnp.isnan(scaled), jnp.nan, scaled)
            totals[index] += scaled
    return totals


def _sum_asynchronously(
    plan: Plan, weight: Weight, pipeline: Pipeline, first_step: Array | int, stage_of: Callable[[Array, Array], Stage]
) -> list[Array]:
    """`sum_products` by `wgmma`. The tensor cores work on one piece while the next is unpacked, also across steps."""
    target = plan.target
    needs_unpacking = not isinstance(weight, FloatWeight) or weight.x_type[1] > 1
    reads_in_place = not needs_unpacking and plan.is_streamed(weight)
    # A piece's registers are reused in the next step, so the piece's product must have finished by then.
    # Likewise, a stage's products must have finished before the stage is refilled.
    # A step loads all of its pieces first. Without unpacking, that load overwrites the last product's operand.
    has_spare_registers = reads_in_place or (needs_unpacking and plan.slabs * plan.step_inputs > weight.piece_inputs)
    overlaps_steps = has_spare_registers and plan.stages > 2

    def multiply(stage: Stage, accumulators: Sequence[Ref]) -> None:
        if reads_in_place:
            for accumulator, slab in zip(accumulators, stage.slabs, strict=True):
                plgpu.wgmma(accumulator, slab.stored, stage.x[0].T)
            plgpu.wgmma_wait(plan.slabs)
            return
        for pieces, x in _pieces(plan, weight, stage):
            for accumulator, piece in zip(accumulators, pieces, strict=True):
                pairs = term_pairs(weight.unpack(target, piece), x)
                for a, b in pairs:
                    plgpu.wgmma(accumulator, plgpu.layout_cast(a, ACCUMULATOR), b.T)
                plgpu.wgmma_wait(len(pairs))

    def accumulate(*accumulators: Ref) -> list[Array]:
        @pl.loop(0, plan.split_steps)
        def advance(index: Array) -> None:
            step = first_step + index
            multiply(stage_of(step, pipeline.wait(step)), accumulators)
            if overlaps_steps:
                pl.when(index > 0)(lambda: pipeline.release(step - 1))
            else:
                plgpu.wgmma_wait(0)
                pipeline.release(step)

        sums = [plgpu.layout_cast(accumulator[...], ACCUMULATOR) for accumulator in accumulators]
        if overlaps_steps:
            pipeline.release(jnp.int32(first_step + plan.split_steps - 1))
        return sums

    return pl.run_scoped(accumulate, *[plgpu.ACC((OUTPUTS, plan.rows), jnp.float32)] * plan.slabs)
