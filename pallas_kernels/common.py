"""What the Mosaic and the Triton kernels share: tile settings, argument checks, and the grouping of rows by expert."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

TARGET_PROGRAMS = 256  # two for each multiprocessor of a large card
CODES_PER_BYTE = {"int8": 1, "e4m3": 1, "int4": 2, "e2m1": 2}
BLOCK = 256  # inputs; see `ExtraFactors`
_SCALE_DTYPES = {"int8": "uint8", "float16": "float16", "uint8": "uint8", "e4m3": "uint8", "e8m0": "uint8"}


class Tiles(NamedTuple):
    """How a matmul is tiled. The tiling changes the speed, and the order of the sums."""

    outputs: int | None = None  # of each program, a power of two; the kernel has a default
    programs: int = TARGET_PROGRAMS  # the inputs are split until there are about this many
    stages: int = 4  # loads in flight


def pad_to_blocks(x: Array, *blocks: int) -> Array:
    """Pads the last axes with zeros, to multiples of `blocks`."""
    multiples = (1,) * (x.ndim - len(blocks)) + blocks
    padding = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, padding) if any(after for _, after in padding) else x


class ExtraFactors(NamedTuple):
    """The arrays that GGUF's formats have beside codes and scales. A group's weights are code * scale + minimum."""

    minimums: Any = None  # like the scales; they take the place of zero points
    block_scales: Any = None  # float16 [inputs / 256, outputs]: each multiplies the scales of its 256 inputs
    block_minimums: Any = None  # the same for the minimums
    table: Any = None  # int8 [entries, vector], for `BitPlanes` whose codes are indices


class BitPlanes(NamedTuple):
    """An element whose codes are cut into planes of 1, 2, 4 or 8 bits, as uint32 [words, outputs].

    An output's words are a span of 32 codes after another. A span has each plane in turn, and then any sign bits. In a
    plane that is w bits wide, code c is in word c // (32 / w) and in its byte c % 4, from bit c // 4 * w % 8 on. The
    signs are a plane of one bit, with a code for each weight.
    """

    widths: tuple[int, ...]  # of each plane, from a code's lowest bits up
    offset: int = 0  # without a table, a weight is its code less this
    vector: int = 1  # the weights in each entry of the table
    signs: bool = False

    @property
    def span(self) -> int:
        """The inputs of 32 codes."""
        return 32 * self.vector

    @property
    def span_words(self) -> int:
        return sum(self.widths) + (self.vector if self.signs else 0)

    def read_codes(self, read: Callable[[Array], Array], inputs: Array, in_bytes: int = 1) -> Array:
        """The code of each of the `inputs`. `read` takes indices of words, and returns those words as int32.

        `in_bytes` marks the bytes of the result with a 1, if each further byte is to hold the next code.
        """
        codes = None
        first = 0  # a plane takes as many words as it has bits, so this counts both
        for width in self.widths:
            place = (inputs & self.span - 1) >> log2(self.vector)
            bits = self._read_plane(read, inputs, first, width, place) & (2**width - 1) * in_bytes
            codes = bits if codes is None else codes | bits << first
            first += width
        assert codes is not None
        return codes

    def read_signs(self, read: Callable[[Array], Array], inputs: Array, in_bytes: int = 1) -> Array:
        """As `read_codes`: 1 for a negative weight."""
        # A thread's inputs are 8 apart, so its signs share the first shift, and the second is a constant.
        shared = self._read_plane(read, inputs, sum(self.widths), 1, inputs & self.span - 1 & ~24)
        return shared >> (inputs >> 2 & 6) & in_bytes

    def _read_plane(self, read: Callable[[Array], Array], inputs: Array, first: int, width: int, place: Array) -> Array:
        words = read((inputs >> log2(self.span)) * self.span_words + first + (place * width >> 5))
        return words >> (place & 3) * 8 + ((place >> 2) * width & 7)


Element = str | BitPlanes


def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def check_quantized(
    inputs: int, codes: Array, scales: Array, zeros: Array | None, extra: ExtraFactors, element: Element, scale: str
) -> int:
    """Checks the arguments of `quantized_matmul`. Returns the size of a group."""
    is_known = isinstance(element, BitPlanes) or element in CODES_PER_BYTE
    if not is_known or scales.dtype.name != _SCALE_DTYPES.get(scale):
        raise ValueError(f"there is no kernel for {element!r} with {scale!r} scales held in {scales.dtype}")
    groups, outputs = scales.shape
    if isinstance(element, BitPlanes):
        _check_table(element, extra.table)
        expected = (inputs / element.span * element.span_words, outputs), "uint32"
    else:
        expected = (outputs, inputs // CODES_PER_BYTE[element]), "uint8"
    if (codes.shape, codes.dtype.name) != expected:
        raise ValueError(f"codes must be {expected[1]} {list(expected[0])}, not {codes.dtype} {list(codes.shape)}")
    if inputs % 64 or inputs / groups not in (16, 32, 64, 128):
        raise ValueError(f"{inputs} inputs in {groups} groups: it takes a multiple of 64, in groups of 16 to 128")
    if zeros is not None and zeros.shape != (-(-groups // 2), outputs):
        raise ValueError(f"zeros must be {[-(-groups // 2), outputs]}, not {list(zeros.shape)}")
    if extra.minimums is not None and (extra.minimums.shape, extra.minimums.dtype) != (scales.shape, scales.dtype):
        raise ValueError(f"minimums must be like the scales, not {extra.minimums.dtype} {list(extra.minimums.shape)}")
    if any(factor is not None for factor in extra) and (zeros is not None or element in ("e4m3", "e2m1")):
        raise ValueError("only integers without zero points have minimums or blocks")
    if any(factor is not None and factor.shape != (inputs / BLOCK, outputs) for factor in extra[1:3]):
        raise ValueError(f"the scales of blocks must be {[inputs // BLOCK, outputs]}, for whole blocks of {BLOCK}")
    return inputs // groups


def _check_table(planes: BitPlanes, table: Array | None) -> None:
    bits = sum(planes.widths)
    if planes.vector == 1:
        is_valid = not planes.signs and (bits <= 6 if table is None else bits == 4)
    else:
        is_valid = planes.vector in (4, 8) and table is not None
    if not is_valid or not set(planes.widths) <= {1, 2, 4, 8}:
        raise ValueError(f"there is no kernel for {planes} {'without' if table is None else 'with'} a table")
    if table is not None and (table.shape, table.dtype) != ((2**bits, planes.vector), jnp.int8):
        raise ValueError(f"the table must be int8 {[2**bits, planes.vector]}, not {table.dtype} {list(table.shape)}")


def check_attention(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array,
    pool: Array,
    page_table: Array,
    lengths: Array,
    pool_scales: Array | None,
) -> None:
    """Checks the arguments of `paged_tree_attention`."""
    batch, nodes, heads, _ = queries.shape
    kv_heads = pool.shape[2]
    tree = max(keys.shape[1], nodes)
    if heads % kv_heads or not keys.shape == values.shape == (batch, tree, kv_heads, pool.shape[-1]):
        raise ValueError(
            f"queries {queries.shape}, keys {keys.shape} and values {values.shape} do not fit {pool.shape}"
        )
    if (mask.shape, page_table.shape[:-1], lengths.shape) != ((batch, nodes, tree), (batch,), (batch,)):
        shapes = f"mask {mask.shape}, page_table {page_table.shape} and lengths {lengths.shape}"
        raise ValueError(f"{shapes} do not fit {batch} rows of {nodes} nodes")
    if (pool.dtype.itemsize == 1) != (pool_scales is not None and pool_scales.shape == (*pool.shape[:-1], 1)):
        raise ValueError(f"a pool needs pool_scales {[*pool.shape[:-1], 1]} if it has 8 bits, and only then")


def check_heads(qkv: Array, cosines: Array, sines: Array, kv_heads: int) -> tuple[int, int, int]:
    """Checks the arguments of `split_heads`. Returns the numbers of query, key and value heads."""
    rows, all_heads, size = qkv.shape
    half = cosines.shape[-1]
    counts = all_heads - 2 * kv_heads, kv_heads, kv_heads
    if min(counts) < 1 or 2 * half > size or not cosines.shape == sines.shape == (rows, half):
        raise ValueError(f"qkv {qkv.shape} does not fit {kv_heads} KV heads, and angles {cosines.shape}")
    return counts


class ExpertBlocks(NamedTuple):
    """Rows gathered into blocks that each belong to one expert. There are enough blocks for the worst case."""

    x: Array  # [blocks * block_rows, inputs]
    experts: Array  # int32 [blocks]; -1 for an empty block
    places: Array  # int32 [rows]: each row's index in `x`

    @classmethod
    def of(cls, x: Array, experts: Array, count: int, block_rows: int) -> "ExpertBlocks":
        """Groups the rows of x by expert, into blocks of `block_rows`. `count` is the number of experts."""
        rows = len(experts)
        if experts.ndim != 1 or rows % len(x):
            raise ValueError(f"x {x.shape} does not fit experts {experts.shape}")
        blocks = min(rows, (rows + count * (block_rows - 1)) // block_rows)
        running_counts = jnp.cumsum(experts[:, None] == jnp.arange(count), axis=0, dtype=jnp.int32)
        blocks_per_expert = -(-running_counts[-1] // block_rows)
        block_ends = jnp.cumsum(blocks_per_expert)
        places = ((block_ends - blocks_per_expert) * block_rows + running_counts - 1)[jnp.arange(rows), experts]
        places = jnp.where(experts < 0, blocks * block_rows, places)
        sources = jnp.zeros(blocks * block_rows, jnp.int32).at[places].set(jnp.arange(rows), mode="drop")
        block_experts = jnp.sum(block_ends <= jnp.arange(blocks)[:, None], axis=1, dtype=jnp.int32)
        return cls(x[sources // (rows // len(x))], jnp.where(block_experts < count, block_experts, -1), places)

    def ungroup(self, y: Array) -> Array:
        """Puts the blocks' results back in the rows' order. A row with no expert gets zeros."""
        return y.at[self.places].get(mode="fill", fill_value=0)
