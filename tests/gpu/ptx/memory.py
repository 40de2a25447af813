"""Global and shared memory. Arrays of addresses and of data end in an axis of the blocks that run in step."""

import numpy as np

from tests.gpu.ptx.faults import require
from tests.gpu.ptx.ordering import ACQUIRED, ORDERED, AccessHistory

SHARED_BASE = 1024  # the driver keeps the first kilobyte
UNWRITTEN = 0xFF  # in every float type, a NaN

_BUFFER_BITS = 40
_SECTOR_BYTES = 32


def buffer_address(index):
    """Buffers lie so far apart that an access outside one is outside all."""
    return (index + 1) << _BUFFER_BITS


class _Buffer:
    def __init__(self, array, is_writable):
        self.bytes = array.reshape(-1).view(np.uint8)
        self.read_sectors = np.zeros(len(self.bytes) // _SECTOR_BYTES + 1, bool)
        # For each byte, the cluster, the warp and the time of its last write. The time is 0 if there was none.
        self.stamps = np.zeros((len(self.bytes), 3), np.int32) if is_writable else None

    def units(self, size):
        return self.bytes[: len(self.bytes) // size * size].reshape(-1, size)


class GlobalMemory:
    """Accesses are lists: of addresses, and for each the warp and the cluster that makes it."""

    def __init__(self, arrays, writable):
        self.buffers = [_Buffer(array, index in writable) for index, array in enumerate(arrays)]

    @property
    def distinct_bytes_read(self):
        return _SECTOR_BYTES * sum(int(buffer.read_sectors.sum()) for buffer in self.buffers)

    def read(self, cluster, addresses, size, warps):
        """`addresses` is [lanes, blocks], and `warps` [lanes, 1]. Returns bytes, [lanes, blocks, size]."""
        data = np.empty((*addresses.shape, size), np.uint8)
        for buffer, inside, offsets in self._locate(addresses, size):
            data[inside] = buffer.units(size).take(offsets // size, axis=0)
            buffer.read_sectors[offsets // _SECTOR_BYTES] = True
            if buffer.stamps is not None:
                is_ordered = _follows_last_write(
                    cluster, buffer, offsets, *_accessors(cluster, warps, addresses, inside)
                )
                require(is_ordered.all(), "a data race: it reads global memory whose last write it has not waited for")
        return data

    def write(self, cluster, addresses, data, warps):
        size = data.shape[-1]
        for buffer, inside, offsets in self._locate(addresses, size):
            require(buffer.stamps is not None, "it writes to an input")
            clusters, lane_warps = _accessors(cluster, warps, addresses, inside)
            units = buffer.units(size)
            is_same = (units[offsets // size] == data[inside]).all(axis=-1)
            is_ordered = _follows_last_write(cluster, buffer, offsets, clusters, lane_warps)
            units[offsets // size] = data[inside]
            is_kept = (units[offsets // size] == data[inside]).all()
            require(is_kept and (is_ordered | is_same).all(), "a data race: two values for one place in global memory")
            stamps = np.stack([clusters, lane_warps, cluster.clocks.now(lane_warps)], axis=-1)
            buffer.stamps[offsets[..., None] + np.arange(size)] = stamps[..., None, :]

    def _locate(self, addresses, size):
        """Yields each buffer that is accessed, with an index of its accesses, and their offsets."""
        require(not (addresses & size - 1).any(), "a misaligned address in global memory")
        indices = (addresses >> _BUFFER_BITS) - 1
        first = indices.min()
        last = indices.max()
        require(first >= 0 and last < len(self.buffers), "an address outside every buffer")
        for index in [first] if first == last else np.unique(indices):
            inside = ... if first == last else indices == index
            offsets = addresses[inside] - buffer_address(int(index))
            require(offsets.max() + size <= len(self.buffers[index].bytes), "an address outside every buffer")
            yield self.buffers[index], inside, offsets


def _accessors(cluster, warps, addresses, inside):
    return (np.broadcast_to(array, addresses.shape)[inside] for array in (cluster.numbers, warps))


def _follows_last_write(cluster, buffer, offsets, clusters, warps):
    writer_clusters, writers, times = np.moveaxis(buffer.stamps[offsets], -1, 0)
    in_same_block = writers // cluster.warps_per_block == warps // cluster.warps_per_block
    known = cluster.clocks.times[warps, np.where(in_same_block, ORDERED, ACQUIRED), writers]
    return (times == 0) | ((writer_clusters == clusters) & (known >= times))


class SharedMemory:
    """That of one block of each cluster that runs in step. They all use the same addresses."""

    def __init__(self, size, blocks):
        self.size = size
        self.words = np.full((-(-size // 4) * blocks * 4), UNWRITTEN, np.uint8).view(np.uint32).reshape(-1, blocks)
        self.history = AccessHistory(len(self.words))

    def words_at(self, addresses, size):
        """The indices of the words that aligned accesses of that size touch: [..., words of an access]."""
        offsets = addresses - SHARED_BASE
        require(not (offsets & size - 1).any(), "a misaligned address in shared memory")
        require(offsets.min() >= 0 and offsets.max() + size <= self.size, "an address outside shared memory")
        return (offsets >> 2)[..., None] + np.arange(max(size // 4, 1))

    def elements(self, dtype):
        """A view of [words, blocks, elements of a word]."""
        return self.words[..., None].view(dtype)


def swizzle(addresses, width):
    """Permutes the 16-byte chunks of rows of that many bytes, as TMA and `wgmma` do, by bits 7 to 9 of the address."""
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4
