"""The kernel behind every matmul. Weights stream through shared memory, and are the tensor cores' left operand.

A program takes a block of rows and a few slabs of 64 outputs. The inputs are cut into splits, by the weight's shape
alone, and a result is ((split 0 + split 1) + split 2) + ... With few rows each split has a program of its own, to
fill the card; with many, one program takes them in turn. So a row gets the same bits however many run beside it.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.common import Tiles, pad_to_blocks
from pallas_kernels.mosaic.pipeline import Pipeline, publish_shared, swizzled
from pallas_kernels.mosaic.registers import (
    ACCUMULATOR,
    Ref,
    add_up,
    by_rows,
    deinterleave,
    full,
    iota,
    load,
    load_spread,
    spread,
    store,
)
from pallas_kernels.mosaic.target import LARGEST_CLUSTER, Target
from pallas_kernels.mosaic.tensor_cores import FLOAT32_TERMS, split_into_terms
from pallas_kernels.mosaic.weights import OUTPUTS, Slab, Weight

_STEP_BYTES = 128  # of a weight's row in one copy, at most
_SLAB_INPUTS = 128  # at most
_FEWEST_STEPS = 2  # in a split
_X_IN_REGISTERS = 4096  # activations of a slab; more would spill
_FP8_LARGEST = 448


class Fused(NamedTuple):
    """What the kernel does around the product: residual + gate(row_scales * (rms_norm(x, gain) @ weight.T))."""

    gain: Any = None  # float32 [inputs]
    row_scales: Any = None  # float32 [outputs]
    residual: Any = None  # float32, like the result


class _Operands(NamedTuple):
    x: Any
    weight: Weight
    fused: Fused
    experts: Any  # int32 [blocks of rows], or None


def _most_step_inputs(weight: Weight) -> int:
    return _STEP_BYTES // weight.stored.dtype.itemsize * weight.inputs_per_element


def block_rows_for(rows: int, weight: Weight) -> int:
    most = _X_IN_REGISTERS // min(_most_step_inputs(weight), _SLAB_INPUTS)
    most //= 4 if weight.x_type[1] == FLOAT32_TERMS else 1
    return max(8, min(pl.next_power_of_2(rows), most))


@dataclass(frozen=True)
class _Plan:
    target: Target
    outputs: int  # of one matrix; with a gate, of each half
    gate: Callable[[Array, Array], Array] | None
    norm: tuple[int, float] | None  # the inputs before padding, and epsilon
    rows: int  # of a block
    slabs: int  # side by side in a program
    slab_inputs: int
    step_inputs: int
    steps: int  # of a split
    splits: int
    parallel: bool  # whether each split has its own program
    stages: int
    streamed: bool  # copies need a multiple of 8 rows; other weights are read in place

    @property
    def block_outputs(self) -> int:
        return OUTPUTS * self.slabs // (2 if self.gate else 1)

    @property
    def sums_shape(self) -> tuple[int, ...]:
        """Each slab's sums. With a norm, each row's sum of squares follows, in every column."""
        return self.slabs + bool(self.norm), self.rows, OUTPUTS

    def first_outputs(self, operands: _Operands) -> tuple[list[Array], list[Array]]:
        """Where the slabs start in their matrix, and in the weight. The last block may overlap the one before."""
        first = jnp.minimum(lax.axis_index("output") * self.block_outputs, self.outputs - self.block_outputs)
        in_matrix = [first + offset for offset in range(0, self.block_outputs, OUTPUTS)]
        in_weight = in_matrix + [start + self.outputs for start in in_matrix] if self.gate else in_matrix
        if operands.experts is not None:
            expert = operands.experts[lax.axis_index("row")]
            in_weight = [start + expert * self.outputs for start in in_weight]
        return in_matrix, [pl.multiple_of(start, 8) if self.streamed else start for start in in_weight]


def multiply(
    target: Target,
    x: Array,
    weight: Weight,
    fused: Fused,
    tiles: Tiles,
    *,
    epsilon: float = 0.0,
    gate: Callable[[Array, Array], Array] | None = None,
    result_dtype: DTypeLike = jnp.float32,
    experts: Array | None = None,
    matrices: int = 1,
) -> Array:
    """With `experts`, each block of rows meets that one of the weight's `matrices`. A block of -1 is not written."""
    (rows, true_inputs), parts = x.shape, matrices * (2 if gate else 1)
    true_outputs = len(weight.stored) // parts
    weight, fused = _padded(weight, fused, parts)
    outputs, inputs = len(weight.stored) // parts, weight.stored.shape[1] * weight.inputs_per_element
    block_rows = block_rows_for(rows, weight) if experts is None else rows // len(experts)
    x = pad_to_blocks(x, block_rows if rows > 8 else 1, inputs)
    fused = fused._replace(
        gain=None if fused.gain is None else pad_to_blocks(fused.gain, inputs),
        residual=None if fused.residual is None else pad_to_blocks(fused.residual, len(x), outputs),
    )

    step_inputs = math.gcd(inputs, _most_step_inputs(weight))
    slabs = 2 if gate else math.gcd(outputs // OUTPUTS, min(tiles.outputs or 128, 128) // OUTPUTS or 1)
    grid = {"row": pl.cdiv(len(x), block_rows), "output": pl.cdiv(outputs * (2 if gate else 1), slabs * OUTPUTS)}
    most = min(LARGEST_CLUSTER, tiles.programs // grid["output"], inputs // step_inputs // _FEWEST_STEPS)
    splits = max(count for count in range(1, max(most, 1) + 1) if inputs // step_inputs % count == 0)
    steps = inputs // step_inputs // splits
    busy_blocks = grid["row"] if experts is None or block_rows > 8 else 1  # with few rows, most may be empty
    plan = _Plan(
        target,
        outputs,
        gate,
        None if fused.gain is None else (true_inputs, epsilon),
        block_rows,
        slabs,
        min(step_inputs, _SLAB_INPUTS),
        step_inputs,
        steps,
        splits,
        parallel=splits > 1 and 2 * busy_blocks * grid["output"] <= tiles.programs,
        stages=min(tiles.stages, steps),
        streamed=outputs % 8 == 0,
    )
    result = jax.ShapeDtypeStruct((len(x), grid["output"] * plan.block_outputs), result_dtype)
    y = _launch(plan, grid, _Operands(x, weight, fused, experts), result)
    if rest := outputs % plan.block_outputs:
        y = jnp.concatenate([y[:, : outputs - rest], y[:, -rest:]], axis=1)
    return y[:rows, :true_outputs]


def _padded(weight: Weight, fused: Fused, parts: int) -> tuple[Weight, Fused]:
    """Copies a weight with under 64 outputs, or with odd inputs, into a larger one. A router is such a weight."""
    if weight.stored.shape[1] % 32:
        weight = replace(weight, stored=pad_to_blocks(weight.stored, 32))
    if len(weight.stored) // parts >= OUTPUTS:
        return weight, fused

    def widened(array: Array, axis: int = -1) -> Array:
        array = jnp.moveaxis(array, axis, -1)
        by_part = pad_to_blocks(array.reshape(*array.shape[:-1], parts, -1), OUTPUTS)
        return jnp.moveaxis(by_part.reshape(*array.shape[:-1], -1), -1, axis)

    others = jax.tree.map(widened, replace(weight, stored=None))
    row_scales = jax.tree.map(widened, fused.row_scales)
    return replace(others, stored=widened(weight.stored, 0)), fused._replace(row_scales=row_scales)


def _launch(plan: _Plan, grid: dict[str, int], operands: _Operands, result: jax.ShapeDtypeStruct) -> Array:
    target, weight = plan.target, operands.weight
    name, splits = f"{weight.name}_matmul", {"split": plan.splits}
    pipeline = Pipeline(target, plan.stages, copies=plan.slabs)
    x_dtype, terms = weight.x_type
    stored_shape = plan.stages, plan.slabs, OUTPUTS, plan.step_inputs // weight.inputs_per_element
    scratch = _Scratch(
        swizzled(stored_shape, weight.stored.dtype) if plan.streamed else None,
        pipeline.barriers() if plan.streamed else [],
        [weight.factors_type(plan.slab_inputs)] * plan.slabs,
        [swizzled((plan.rows, plan.slab_inputs), x_dtype)] * terms,
        plgpu.SMEM((plan.rows,), jnp.float32) if x_dtype == jnp.float8_e4m3fn else None,
        plgpu.SMEM(plan.sums_shape, jnp.float32),
    )
    partials = jax.ShapeDtypeStruct((*grid.values(), plan.splits, *plan.sums_shape), jnp.float32)

    def unless_empty(body: Callable[..., None]) -> Callable[..., None]:
        def kernel(operands: _Operands, *refs: Any) -> None:
            has_rows = True if operands.experts is None else operands.experts[lax.axis_index("row")] >= 0
            pl.when(has_rows)(lambda: body(operands, *refs))

        return kernel

    def own(partials: Ref) -> Ref:
        return partials.at[lax.axis_index("row"), lax.axis_index("output")]

    def in_turn(operands: _Operands, out: Ref, scratch: _Scratch) -> None:
        for index in range(plan.sums_shape[0]):
            store(scratch.sums.at[index], full(plan.sums_shape[1:], 0, by_rows(plan.rows, OUTPUTS)))
        pl.loop(0, plan.splits)(lambda split: _add_split(plan, pipeline, operands, scratch, split, scratch.sums, True))
        _finish(plan, operands, [scratch.sums], out)

    def one_split(operands: _Operands, partials: Ref, scratch: _Scratch) -> None:
        split = lax.axis_index("split")
        _add_split(plan, pipeline, operands, scratch, split, own(partials).at[split], False)

    def join(operands: _Operands, partials: Ref, out: Ref) -> None:
        _finish(plan, operands, [own(partials).at[split] for split in range(plan.splits)], out)

    def in_cluster(operands: _Operands, partials: Ref, out: Ref, scratch: _Scratch, barrier: Ref) -> None:
        one_split(operands, partials, scratch)
        _cluster_fence(target)
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
        _cluster_fence(target)
        pl.when(lax.axis_index("split") == 0)(lambda: join(operands, partials, out))

    if not plan.parallel:
        return target.kernel(unless_empty(in_turn), name, grid, out_type=result, scratch_types=[scratch])(operands)
    if target.has_clusters:
        types = {
            "out_type": (partials, result),
            "scratch_types": [scratch, plgpu.ClusterBarrier(collective_axes=("split",))],
        }
        return target.kernel(unless_empty(in_cluster), name, grid, splits, **types)(operands)[1]
    sums = target.kernel(unless_empty(one_split), name, grid | splits, out_type=partials, scratch_types=[scratch])
    return target.kernel(unless_empty(join), "join_splits", grid, out_type=result)(operands, sums(operands))


class _Scratch(NamedTuple):
    stored: Any
    barriers: Any
    factors: Any
    x: Any
    x_scales: Any
    sums: Any


def _add_split(
    plan: _Plan, pipeline: Pipeline, operands: _Operands, scratch: _Scratch, split: Array, sums: Ref, add: bool
) -> None:
    """Multiplies over one split of the inputs, and stores the result in `sums` or adds it to them."""
    target, weight, (_, firsts) = plan.target, operands.weight, plan.first_outputs(operands)
    slabs_in_step, first_step = plan.step_inputs // plan.slab_inputs, split * plan.steps
    step_width, slab_width = (size // weight.inputs_per_element for size in (plan.step_inputs, plan.slab_inputs))
    last_index = (first_step + plan.steps) * slabs_in_step - 1

    def source(step: Array, first: Array) -> Ref:
        return weight.stored.at[pl.ds(first, OUTPUTS), pl.ds((first_step + step) * step_width, step_width)]

    def copies(step: Array, slot: Array) -> list[tuple[Ref, Ref]]:
        return [(source(step, first), scratch.stored.at[slot, at]) for at, first in enumerate(firsts)]

    def fetch(index: Array) -> Any:
        """The small operands skip shared memory, and wait in registers for one slab's time."""
        return _fetch_x(plan, operands, index), [weight.fetch(first, index, plan.slab_inputs) for first in firsts]

    def body(step: Array, slot: Array | None, carry: Any) -> Any:
        totals, squares, ((x, gain), fetched) = carry
        for part in range(slabs_in_step):
            index = (first_step + step) * slabs_in_step + part
            squares = _stage_x(plan, weight, scratch, x, gain, squares)
            for factors, own in zip(scratch.factors, fetched, strict=True):
                weight.stage(factors, own, index, plan.slab_inputs)
            if target.wgmma:
                publish_shared(target)
            (x, gain), fetched = fetch(jnp.minimum(index + 1, last_index))
            for at, first in enumerate(firsts):
                stored = source(step, first) if slot is None else scratch.stored.at[slot, at]
                stored = stored.at[:, pl.ds(part * slab_width, slab_width)]
                slab = Slab(stored, scratch.factors[at], scratch.x, scratch.x_scales)
                totals[at] = weight.multiply(target, totals[at], slab)
        return totals, squares, ((x, gain), fetched)

    squares_shape = plan.rows, plan.slab_inputs // 4
    squares = full(squares_shape, 0, by_rows(*squares_shape, vector=1)) if plan.norm else None
    carry = [full((OUTPUTS, plan.rows), 0, ACCUMULATOR) for _ in firsts], squares, fetch(first_step * slabs_in_step)
    if plan.streamed:
        totals, squares, _ = pipeline.run(scratch.barriers, plan.steps, copies, body, carry)
    else:
        totals, squares, _ = lax.fori_loop(0, plan.steps, lambda step, carry: body(step, None, carry), carry)

    for at, total in enumerate(totals):
        total, place = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED), sums.at[at].T
        store(place, load(place, plgpu.Layout.WGMMA_TRANSPOSED) + total if add else total)
    if squares is not None:
        layout, place = by_rows(plan.rows, plan.slab_inputs // 4, vector=1), sums.at[plan.slabs]
        total = spread(add_up(target, squares), place.shape, 0, layout)
        store(place, load(place, layout) + total if add else total)


def _fetch_x(plan: _Plan, operands: _Operands, index: Array) -> tuple[list[Array], Array | None]:
    """A slab of the activations and of the gain. Under 8 rows come one by one, as there is no whole tile to load."""
    columns, layout = pl.ds(index * plan.slab_inputs, plan.slab_inputs), by_rows(plan.rows, plan.slab_inputs)
    gain = None if operands.fused.gain is None else load(operands.fused.gain.at[columns], layout.reduce(0))
    if (rows := operands.x.shape[0]) < plan.rows:
        return [load(operands.x.at[row, columns], layout.reduce(0)) for row in range(rows)], gain
    return [load(operands.x.at[pl.ds(lax.axis_index("row") * plan.rows, plan.rows), columns], layout)], gain


def _stage_x(
    plan: _Plan, weight: Weight, scratch: _Scratch, fetched: list[Array], gain: Array | None, squares: Any
) -> Any:
    """Puts the activations in shared memory, as the weight wants them. The norm's division waits for `_finish`."""
    target, shape = plan.target, (plan.rows, plan.slab_inputs)
    layout = by_rows(*shape)
    x, *others = (part if part.ndim == 2 else spread(part, shape, 1, layout) for part in fetched)
    for row, other in enumerate(others, 1):
        x = jnp.where(iota(shape, 0, layout) == row, other, x)
    x = x.astype(jnp.float32)
    if gain is not None:
        for part in deinterleave(target, x, 4):
            squares += part * part
        x *= spread(gain, shape, 1, layout)
    if scratch.x_scales is not None:
        peaks = jnp.maximum(jnp.abs(x).max(axis=1), 1e-25)
        store(scratch.x_scales, peaks * (1 / _FP8_LARGEST))
        x *= spread(_FP8_LARGEST / peaks, shape, 0, layout)
    planes = deinterleave(target, x, weight.planes)
    for place, term in zip(scratch.x, split_into_terms(jnp.concatenate(planes, axis=1), *weight.x_type), strict=True):
        store(place, term)
    return squares


def _finish(plan: _Plan, operands: _Operands, splits: list[Ref], out: Ref) -> None:
    """Adds up the splits in order, applies what is fused after the product, and writes the result."""
    (in_matrix, in_weight), fused = plan.first_outputs(operands), operands.fused
    shape = min(plan.rows, out.shape[0]), OUTPUTS
    layout = by_rows(*shape, vector=1)  # a residual's row may start at any address
    rows = pl.ds(lax.axis_index("row") * shape[0], shape[0])

    def total(at: int) -> Array:
        return functools.reduce(jnp.add, (load(split.at[at, pl.ds(0, shape[0])], layout) for split in splits))

    ys = [total(at) * operands.weight.result_factor for at in range(plan.slabs)]
    if plan.norm:
        inputs, epsilon = plan.norm
        factor = lax.rsqrt(total(plan.slabs) * (1 / inputs) + epsilon)
        ys = [y * factor for y in ys]
    if fused.row_scales is not None:
        scales = (fused.row_scales.at[pl.ds(first, OUTPUTS)] for first in in_weight)
        ys = [y * load_spread(own, shape, 1, layout) for y, own in zip(ys, scales, strict=True)]
    for at, y in enumerate([plan.gate(*ys)] if plan.gate else ys):
        if fused.residual is not None:
            y += load(fused.residual.at[rows, pl.ds(in_matrix[at], OUTPUTS)], layout)
        first = lax.axis_index("output") * plan.block_outputs + at * OUTPUTS
        store(out.at[rows, pl.ds(first, OUTPUTS)], y.astype(out.dtype))


def _cluster_fence(target: Target) -> None:
    """A cluster's barrier orders memory only within a program. The splits' sums cross from one to another."""

    @plgpu.inline_mgpu()
    def fence(_: Any) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], "fence.acq_rel.cluster;", "~{memory}", has_side_effects=True)

    if not target.interpret:
        fence()
