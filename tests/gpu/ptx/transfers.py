"""Loads, stores and asynchronous copies. A copy moves its data at once; whoever uses it too soon has a data race."""

import functools
from typing import NamedTuple

import numpy as np

from tests.gpu.ptx.faults import require
from tests.gpu.ptx.instruction_set import instruction
from tests.gpu.ptx.machine import THREADS, uniform
from tests.gpu.ptx.memory import swizzle
from tests.gpu.ptx.synchronization import find_mbarrier
from tests.gpu.ptx.values import storage

_ELEMENTS = r"(.v2|.v4|.v8)?.([bsu](8|16|32|64)|f32)"
_CHUNK = 16  # bytes; the unit of `ldmatrix`'s rows, of swizzling, and of TMA


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _global_addresses(warpgroup, operand):
    """[executing lanes, blocks]."""
    addresses = warpgroup.addresses(operand)
    return np.broadcast_to(addresses, (len(addresses), len(warpgroup.cluster.numbers)))


def _distinct_count(addresses):
    """Lanes of a block that name one address share a transfer."""
    in_order = np.sort(addresses, axis=0)
    return addresses.shape[1] + int(np.count_nonzero(in_order[1:] != in_order[:-1]))


def _read_global(warpgroup, operand, size):
    cluster = warpgroup.cluster
    addresses = _global_addresses(warpgroup, operand)
    cluster.counts.read_bytes += size * _distinct_count(addresses)
    return cluster.memory.read(cluster, addresses, size, warpgroup.lane_warps)


@instruction(r"ld.param(::entry)?.b64")
def _load_parameter(warpgroup, current):
    destination, address = current.operands
    value = warpgroup.cluster.launch.host_memory[warpgroup.scalar(address.base, np.uint64) + address.offset]
    warpgroup.write(destination, np.full((1, 1), value, np.uint64))


@instruction(rf"ld(.global(.nc)?)?{_ELEMENTS}")
def _load_global(warpgroup, current):
    """Nothing here makes a generic address of shared memory, so a generic address is global."""
    names = _listed(current.operands[0])
    dtype = storage(current.type)
    data = _read_global(warpgroup, current.operands[1], dtype.itemsize * len(names)).view(dtype)
    for index, name in enumerate(names):
        warpgroup.write_lanes(name, np.ascontiguousarray(data[..., index]))


@instruction(rf"st(.global)?{_ELEMENTS}")
def _store_global(warpgroup, current):
    cluster = warpgroup.cluster
    addresses = _global_addresses(warpgroup, current.operands[0])
    values = [warpgroup.read_lanes(operand, storage(current.type)) for operand in _listed(current.operands[1])]
    data = np.stack([np.broadcast_to(value, addresses.shape) for value in values], axis=-1)
    data = np.ascontiguousarray(data).view(np.uint8)
    cluster.counts.written_bytes += data.shape[-1] * _distinct_count(addresses)
    cluster.memory.write(cluster, addresses, data, warpgroup.lane_warps)


def _access_shared(warpgroup, addresses, size, *, is_write):
    """Checks and records the executing lanes' accesses. Returns their words, [lanes, words]."""
    shared = warpgroup.block.shared
    clocks = warpgroup.cluster.clocks
    words = shared.words_at(addresses, size)
    warps = warpgroup.lane_warps
    access = shared.history.write if is_write else shared.history.read
    access(clocks, words, warps, warps, clocks.now(warps), async_proxy=False)
    return words


def _shared_elements(warpgroup, operand, dtype, count, *, is_write):
    """A view of shared memory, and an index into it for each element of a vector."""
    require(dtype.itemsize <= 4, "64-bit elements in shared memory are not supported")
    addresses = uniform(warpgroup.addresses(operand))
    words = _access_shared(warpgroup, addresses, dtype.itemsize * count, is_write=is_write)
    offsets = [(addresses & 3) + index * dtype.itemsize for index in range(count)]
    indices = [(words[:, 0] + offset // 4, slice(None), offset % 4 // dtype.itemsize) for offset in offsets]
    return warpgroup.block.shared.elements(dtype), indices


def _as_words_if_wide(ptx_type, count):
    dtype = storage(ptx_type)
    return (np.dtype(np.uint32), 2 * count) if dtype.itemsize == 8 else (dtype, count)


@instruction(rf"ld.shared(::cta)?{_ELEMENTS}")
def _load_shared(warpgroup, current):
    names = _listed(current.operands[0])
    dtype, count = _as_words_if_wide(current.type, len(names))
    elements, indices = _shared_elements(warpgroup, current.operands[1], dtype, count, is_write=False)
    values = [elements[index] for index in indices]
    if count > len(names):
        values = [high.astype(np.uint64) << 32 | low for low, high in zip(values[::2], values[1::2], strict=True)]
    for name, value in zip(names, values, strict=True):
        warpgroup.write_lanes(name, value)


@instruction(rf"st.shared(::cta)?{_ELEMENTS}")
def _store_shared(warpgroup, current):
    values = [warpgroup.read_lanes(operand, storage(current.type)) for operand in _listed(current.operands[1])]
    dtype, count = _as_words_if_wide(current.type, len(values))
    if count > len(values):
        values = [(value >> shift).astype(dtype) for value in values for shift in (0, 32)]
    elements, indices = _shared_elements(warpgroup, current.operands[0], dtype, count, is_write=True)
    for index, value in zip(indices, values, strict=True):
        elements[index] = value


def _matrix_rows(warpgroup, operand, count, *, is_write):
    """The words of each 8 x 8 matrix, [count, threads]. Lanes 8i to 8i + 7 of a warp give the rows of matrix i."""
    warpgroup.require_all_threads()
    rows = uniform(warpgroup.addresses(operand)).reshape(4, 32)[:, : 8 * count]
    words = _access_shared(warpgroup, np.tile(rows, 4 // count).ravel(), _CHUNK, is_write=is_write)
    return words.reshape(4, 4, 32)[:, :count].swapaxes(0, 1).reshape(count, THREADS)


def _transposed(words):
    """Transposes each warp's 8 x 8 matrix of 16-bit elements, of which a lane holds two neighbours in a row."""
    elements = words[..., None].view(np.uint16).reshape(4, 8, 4, -1, 2)  # [warp, row, pair, block, element]
    matrices = elements.transpose(0, 2, 4, 1, 3).reshape(4, 8, 4, 2, -1)  # the columns as rows
    return np.ascontiguousarray(matrices.swapaxes(3, 4)).view(np.uint32).reshape(THREADS, -1)


@instruction(r"ldmatrix.sync.aligned.m8n8.x[124](.trans)?.shared.b16")
def _load_matrices(warpgroup, current):
    names, address = current.operands
    for name, words in zip(names, _matrix_rows(warpgroup, address, len(names), is_write=False), strict=True):
        value = warpgroup.block.shared.words[words]
        warpgroup.write(name, _transposed(value) if "trans" in current.modifiers else value)


@instruction(r"stmatrix.sync.aligned.m8n8.x[124](.trans)?.shared.b16")
def _store_matrices(warpgroup, current):
    address, operands = current.operands
    for operand, words in zip(operands, _matrix_rows(warpgroup, address, len(operands), is_write=True), strict=True):
        value = np.ascontiguousarray(warpgroup.read_lanes(operand, np.dtype(np.uint32)))
        warpgroup.block.shared.words[words] = _transposed(value) if "trans" in current.modifiers else value


@instruction(r"cp.async.(cg|ca).shared.global")
def _copy_async(warpgroup, current):
    require(len(current.operands) == 3, "a source size is not supported")
    destination, source, size = current.operands
    shared = warpgroup.block.shared
    words = shared.words_at(uniform(warpgroup.addresses(destination)), size)
    warps = warpgroup.lane_warps
    actors = np.array([queue.actor for queue in warpgroup.copies])[warps - warpgroup.warps[0]]
    times = np.array([queue.issue() for queue in warpgroup.copies])[warps - warpgroup.warps[0]]
    shared.history.write(warpgroup.cluster.clocks, words, warps, actors, times, async_proxy=False)
    shared.words[words] = _read_global(warpgroup, source, size).view(np.uint32).swapaxes(1, 2)


@instruction(r"cp.async.commit_group")
def _commit_copies(warpgroup, current):
    warpgroup.require_all_threads()
    for queue in warpgroup.copies:
        queue.commit()


@instruction(r"cp.async.wait_group")
def _wait_for_copies(warpgroup, current):
    """A warp waits only for its own copies. It takes a barrier to see another's."""
    warpgroup.require_all_threads()
    for warp, queue in zip(warpgroup.warps, warpgroup.copies, strict=True):
        queue.wait(current.operands[0])
        warpgroup.cluster.clocks.observe(warp, queue.actor, queue.completed)


@functools.cache
def _chunk_indices(box, element_bytes):
    """[axes, chunks]: the first element of each chunk of a box, in the order of shared memory."""
    per_chunk = _CHUNK // element_bytes
    indices = np.indices((*box[:-1], box[-1] // per_chunk)).reshape(len(box), -1)
    indices[-1] *= per_chunk
    return indices


class _Chunks(NamedTuple):
    """The chunks of one bulk copy."""

    shared_addresses: np.ndarray  # [chunks]
    global_addresses: np.ndarray  # [chunks, blocks]
    is_inside: np.ndarray  # of the array in global memory


def _tensor_chunks(warpgroup, tensor, shared_address):
    cluster = warpgroup.cluster
    tensor_map = cluster.launch.host_memory[warpgroup.scalar(tensor.tensor_map, np.uint64)]
    start = warpgroup.scalar(shared_address.base) + shared_address.offset
    require(start % max(128, 8 * tensor_map.swizzle) == 0, "a tensor's place in shared memory is misaligned")
    chunks = _chunk_indices(tensor_map.box, tensor_map.element_bytes)
    shared_addresses = swizzle(start + _CHUNK * np.arange(chunks.shape[1]), tensor_map.swizzle)

    corner = [warpgroup.read_lanes(operand, np.dtype(np.int32)) for operand in reversed(tensor.coordinates)]
    addresses = np.full((chunks.shape[1], len(cluster.numbers)), tensor_map.base)
    is_inside = np.ones(addresses.shape, bool)
    for first, offsets, size, stride in zip(corner, chunks, tensor_map.sizes, tensor_map.strides, strict=True):
        indices = offsets[:, None] + first
        addresses += indices * (stride * tensor_map.element_bytes)
        is_inside &= (indices >= 0) & (indices < size)
    return _Chunks(shared_addresses, addresses, is_inside)


def _load_in_bulk(warpgroup, chunks, barrier, receivers):
    """What lies outside the array arrives as zeros. `receivers` has the mask of a multicast's blocks, if it is one."""
    cluster = warpgroup.cluster
    barrier_address = warpgroup.scalar(barrier.base) + barrier.offset
    mask = warpgroup.scalar(receivers[0], np.uint16) if receivers else 1 << warpgroup.block.rank
    require(0 < mask < 1 << len(cluster.blocks), "a multicast to blocks outside the cluster")
    require(np.count_nonzero(warpgroup.lanes) == 1, "several threads issue the same bulk copy")

    data = np.zeros((*chunks.is_inside.shape, _CHUNK), np.uint8)
    if chunks.is_inside.any():
        addresses = np.where(chunks.is_inside, chunks.global_addresses, chunks.global_addresses[chunks.is_inside][0])
        data = cluster.memory.read(cluster, addresses, _CHUNK, warpgroup.lane_warps)
        data[~chunks.is_inside] = 0
    cluster.counts.read_bytes += _CHUNK * int(chunks.is_inside.sum())

    for block in cluster.blocks:
        if mask >> block.rank & 1:
            mbarrier, _ = find_mbarrier(block, barrier_address)
            words = block.shared.words_at(chunks.shared_addresses, _CHUNK)
            time = mbarrier.complete_copy(_CHUNK * len(words))
            history = block.shared.history
            history.write(cluster.clocks, words, warpgroup.lane_warps, mbarrier.actor, time, async_proxy=True)
            block.shared.words[words] = data.view(np.uint32).swapaxes(1, 2)


_TO_SHARED = r"shared::(cta|cluster).global(.tile)?.mbarrier::complete_tx::bytes(.multicast::cluster)?"


@instruction(rf"cp.async.bulk.tensor.[1-5]d.{_TO_SHARED}")
def _load_tensor(warpgroup, current):
    destination, tensor, barrier, *receivers = current.operands
    _load_in_bulk(warpgroup, _tensor_chunks(warpgroup, tensor, destination), barrier, receivers)


@instruction(rf"cp.async.bulk.{_TO_SHARED}")
def _load_contiguous(warpgroup, current):
    destination, source, size, barrier, *receivers = current.operands
    require(warpgroup.scalar(size) % _CHUNK == 0, "a bulk copy's size must be a multiple of 16")
    offsets = np.arange(0, warpgroup.scalar(size), _CHUNK)
    shared_addresses = warpgroup.scalar(destination.base) + destination.offset + offsets
    addresses = _global_addresses(warpgroup, source)[0] + offsets[:, None]
    _load_in_bulk(warpgroup, _Chunks(shared_addresses, addresses, np.ones(addresses.shape, bool)), barrier, receivers)


@instruction(r"cp.async.bulk.tensor.[1-5]d.global.shared::cta(.tile)?.bulk_group")
def _store_tensor(warpgroup, current):
    cluster = warpgroup.cluster
    shared = warpgroup.block.shared
    chunks = _tensor_chunks(warpgroup, *current.operands)
    require(chunks.is_inside.all(), "a bulk store that leaves its array is not supported")
    words = shared.words_at(chunks.shared_addresses, _CHUNK)
    queue = warpgroup.bulk_stores
    shared.history.read(cluster.clocks, words, warpgroup.lane_warps, queue.actor, queue.issue(), async_proxy=True)
    data = np.ascontiguousarray(shared.words[words].swapaxes(1, 2)).view(np.uint8)
    cluster.counts.written_bytes += data.size
    cluster.memory.write(cluster, chunks.global_addresses, data, warpgroup.lane_warps)


@instruction(r"cp.async.bulk.commit_group")
def _commit_stores(warpgroup, current):
    warpgroup.bulk_stores.commit()


@instruction(r"cp.async.bulk.wait_group(.read)?")
def _wait_for_stores(warpgroup, current):
    queue = warpgroup.bulk_stores
    queue.wait(current.operands[0])
    warpgroup.cluster.clocks.observe(warpgroup.executing_warps, queue.actor, queue.completed)
