"""What the Mosaic and the Triton kernels share: tile settings, argument checks, and the grouping of rows by expert."""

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


def check_quantized(
    inputs: int, codes: Array, scales: Array, zeros: Array | None, extra: ExtraFactors, element: str, scale: str
) -> int:
    """Checks the arguments of `quantized_matmul`. Returns the size of a group."""
    if element not in CODES_PER_BYTE or scales.dtype.name != _SCALE_DTYPES.get(scale):
        raise ValueError(f"there is no kernel for {element!r} with {scale!r} scales held in {scales.dtype}")
    groups, outputs = scales.shape
    expected = outputs, inputs // CODES_PER_BYTE[element]
    if codes.shape != expected or codes.dtype != jnp.uint8:
        raise ValueError(f"codes must be uint8 {list(expected)}, not {codes.dtype} {list(codes.shape)}")
    if inputs % 64 or inputs / groups not in (16, 32, 64, 128):
        raise ValueError(f"{inputs} inputs in {groups} groups: it takes a multiple of 64, in groups of 16 to 128")
    if zeros is not None and zeros.shape != (-(-groups // 2), outputs):
        raise ValueError(f"zeros must be {[-(-groups // 2), outputs]}, not {list(zeros.shape)}")
    if extra.minimums is not None and (extra.minimums.shape, extra.minimums.dtype) != (scales.shape, scales.dtype):
        raise ValueError(f"minimums must be like the scales, not {extra.minimums.dtype} {list(extra.minimums.shape)}")
    if any(factor is not None for factor in extra) and (zeros is not None or element not in ("int4", "int8")):
        raise ValueError("only integers without zero points have minimums or blocks")
    if any(factor is not None and factor.shape != (inputs / BLOCK, outputs) for factor in extra[1:]):
        raise ValueError(f"the scales of blocks must be {[inputs // BLOCK, outputs]}, for whole blocks of {BLOCK}")
    return inputs // groups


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
