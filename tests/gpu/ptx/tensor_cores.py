"""`mma` and `wgmma`, with float32 accumulators.

The ISA describes a fragment by a lane's group, `lane // 4`, and its place in the group, `lane % 4`. Warp w of a
warpgroup holds rows 16w to 16w + 15. A register has as many neighbours along k as fit 32 bits.
"""

import functools

import numpy as np

from tests.gpu.ptx.faults import require
from tests.gpu.ptx.instruction_set import instruction
from tests.gpu.ptx.machine import THREADS, as_dtype
from tests.gpu.ptx.memory import swizzle
from tests.gpu.ptx.values import FLOATS

_WORD = np.dtype(np.uint32)
_FLOAT = np.dtype(np.float32)
_SWIZZLES = {1: 128, 2: 64, 3: 32}  # by the top bits of a descriptor


@functools.cache
def _value_table(element_type):
    dtype = np.dtype(FLOATS[element_type])
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float64)


def _elements(words, element_type):
    """uint32 [..., n] -> float64 [..., n * elements of a word]. In float64, a product's few sums are all but exact."""
    codes = np.ascontiguousarray(words).view(f"u{np.dtype(FLOATS[element_type]).itemsize}")
    return _value_table(element_type).take(codes)


def _stacked(warpgroup, values):
    """[registers, threads, blocks]."""
    stacked = np.empty((len(values), THREADS, len(warpgroup.cluster.numbers)), values[0].dtype)
    for index, value in enumerate(values):
        stacked[index] = value
    return stacked


def _left_from_registers(warpgroup, operands, element_type):
    """[blocks, 64, k]. The registers hold rows `group` and `group + 8` of the first half of k, then of the second."""
    words = _stacked(warpgroup, [warpgroup.read(operand, _WORD) for operand in operands])
    words = words.reshape(2, 2, 4, 8, 4, -1)  # [half of k, half of the rows, warp, group, place, block]
    return _elements(words.transpose(5, 2, 1, 3, 0, 4).reshape(-1, 64, 8), element_type)


def _as_accumulators(product):
    """[blocks, 64, n] -> [n / 2, threads, blocks]. Of each 8 columns, a lane has two in each of its two rows."""
    blocks = len(product)
    product = product.reshape(blocks, 4, 2, 8, -1, 4, 2)  # [block, warp, half of the rows, group, 8 columns, place, 2]
    return product.transpose(4, 2, 6, 1, 3, 5, 0).reshape(-1, THREADS, blocks)


@instruction(r"mma.sync.aligned.(m16n8k16.row.col.f32.(bf16.bf16|f16.f16)|m16n8k32.row.col.f32.e4m3.e4m3).f32")
def _multiply_in_warps(warpgroup, current):
    warpgroup.require_all_threads()
    results, left_operands, right_operands, addends = current.operands
    element_type = current.types[1]
    left = _left_from_registers(warpgroup, left_operands, element_type)
    blocks, _, depth = left.shape
    # Each warp has a right operand of its own. A lane holds column `group`: of the first half of k, then the second.
    words = _stacked(warpgroup, [warpgroup.read(operand, _WORD) for operand in right_operands])
    words = words.reshape(2, 4, 8, 4, blocks)  # [half of k, warp, group, place, block]
    right = _elements(words.transpose(4, 1, 2, 0, 3).reshape(blocks, 4, 8, 8), element_type)
    product = left.reshape(blocks, 4, 16, depth) @ right.swapaxes(2, 3)

    sums = _as_accumulators(product) + _stacked(warpgroup, [warpgroup.read(addend, _FLOAT) for addend in addends])
    for name, value in zip(results, sums.astype(np.float32), strict=True):
        warpgroup.write(name, value)
    warpgroup.cluster.counts.tensor_operations += 2 * product.size * depth


@functools.cache
def _descriptor_addresses(descriptor, size, is_transposed):
    """The words of a matrix of `size` rows or columns, by the ISA's canonical layouts.

    Returns [size, 8] if k is the fast axis, as it is unless the operand is transposed, and else [16, size / 2].
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    require(descriptor >> 62 and not descriptor >> 49 & 7, "only swizzled matrices with no base offset are supported")
    width = _SWIZZLES[descriptor >> 62]
    if is_transposed:
        k, offset = np.ogrid[:16, : 2 * size : 4]
        addresses = start + offset // width * leading + offset % width + k // 8 * stride + k % 8 * width
    else:
        row, offset = np.ogrid[:size, :32:4]
        addresses = start + row // 8 * stride + row % 8 * width + offset
    return swizzle(addresses, width)


def _matrix_from_shared(warpgroup, operand, size, element_type, is_transposed):
    """[blocks, size, k]."""
    shared = warpgroup.block.shared
    queue = warpgroup.products
    addresses = _descriptor_addresses(warpgroup.scalar(operand, np.uint64), size, is_transposed)
    words = shared.words_at(addresses, 4)[..., 0]
    warps = warpgroup.warps[:, None, None]
    shared.history.read(warpgroup.cluster.clocks, words, warps, queue.actor, queue.issue(), async_proxy=True)
    matrix = _elements(np.moveaxis(shared.words[words], -1, 0), element_type)
    return matrix.swapaxes(1, 2) if is_transposed else matrix


@instruction(r"wgmma.mma_async.sync.aligned.m64n\d+(k16.f32.(bf16.bf16|f16.f16)|k32.f32.e4m3.e4m3)")
def _multiply_in_warpgroup(warpgroup, current):
    warpgroup.require_all_threads()
    accumulators, left_operand, right_operand, accumulates, left_sign, right_sign, *transposes = current.operands
    element_type = current.type
    left_registers = left_operand if isinstance(left_operand, list) else []
    require(warpgroup.unfenced.isdisjoint(accumulators + left_registers), "no wgmma.fence since an operand was written")

    if left_registers:
        left = _left_from_registers(warpgroup, left_registers, element_type)
    else:
        left = _matrix_from_shared(warpgroup, left_operand, 64, element_type, transposes[:1] == [1])
    right = _matrix_from_shared(warpgroup, right_operand, 2 * len(accumulators), element_type, transposes[-1:] == [1])
    product = left * (left_sign * right_sign) @ right.swapaxes(1, 2)

    sums = _as_accumulators(product)
    if warpgroup.scalar(accumulates, bool):
        sums = sums + _stacked(warpgroup, [as_dtype(warpgroup.peek(name), _FLOAT) for name in accumulators])
    warpgroup.registers.update(zip(accumulators, sums.astype(np.float32, order="C"), strict=True))
    warpgroup.in_flight.update(dict.fromkeys(accumulators, warpgroup.products.open_group))
    warpgroup.being_read.update(dict.fromkeys(left_registers, warpgroup.products.open_group))
    warpgroup.cluster.counts.tensor_operations += 2 * product.size * left.shape[-1]


@instruction(r"wgmma.fence.sync.aligned")
def _fence(warpgroup, current):
    warpgroup.require_all_threads()
    warpgroup.unfenced.clear()


@instruction(r"wgmma.commit_group.sync.aligned")
def _commit(warpgroup, current):
    warpgroup.require_all_threads()
    warpgroup.products.commit()


@instruction(r"wgmma.wait_group.sync.aligned")
def _wait(warpgroup, current):
    warpgroup.require_all_threads()
    queue = warpgroup.products
    queue.wait(current.operands[0])
    warpgroup.cluster.clocks.observe(warpgroup.warps, queue.actor, queue.completed)
    warpgroup.in_flight = {name: group for name, group in warpgroup.in_flight.items() if group > queue.completed}
    warpgroup.being_read = {name: group for name, group in warpgroup.being_read.items() if group > queue.completed}
