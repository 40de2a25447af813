"""Test cases that compute the same token alone, in a batch or tree, and in a chunk of prefill, for each operation."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.backends.gpu.operations import Attention, Delta, Index, Matmul, Norm, Operation, Rope, Sampling, Uncached
from jaxinfer.backends.reference.attention import AttentionOptions, PagedInputs, Stored, TreeInputs
from jaxinfer.backends.reference.delta import DeltaInputs, DeltaStates, DeltaSteps
from jaxinfer.backends.reference.layers import SILU, ExpertPicks, LayerNorm, MatmulInput, RopeInputs
from jaxinfer.backends.reference.sampling import RunPlan, SamplingRule
from jaxinfer.backends.route import Route
from jaxinfer.backends.weights import matmul
from jaxinfer.decode.verify import Tree
from jaxinfer.kv_cache.paged import CODE_TYPES, PAGE_SIZE, pages_for
from jaxinfer.models.mixers.delta_net import DeltaNet
from jaxinfer.models.mixers.recurrent import StateLayout
from jaxinfer.quant.arrays import Quantized, QuantizedKV
from jaxinfer.quant.formats import LAYOUTS, Format

TREE = 16
_PATH = np.array([0, 2, 3, 7, 15])  # the tree's nodes from the root to the token that the cases share
_MOST_WEIGHTS = 2**27
_DISTINCT_ROWS = 1021
_MOST_SAMPLED_ROWS = 64
_SEQUENCE = 150  # tokens, which is several blocks of keys
# The batch size of an attention case, by its tokens per row. The engine gives large batches small trees.
_BATCHES = {4: 32, 8: 8, TREE: 2}


def random_tree(rng: np.random.Generator, batch: int, nodes: int) -> Tree:
    """A tree of random shape, with zeros for tokens. The last node of row 0 is padding, unless it is the root."""
    parents = rng.integers(0, np.maximum(np.arange(nodes), 1), (batch, nodes), dtype=np.int32)
    live = np.ones((batch, nodes), bool)
    live[0, -1] = nodes == 1
    return Tree(jnp.zeros((batch, nodes), jnp.int32), jnp.asarray(parents), jnp.asarray(live))


def random_weight(kind: Format, outputs: int, inputs: int) -> Quantized:
    """A weight on the host that holds every finite code, even those that rounding never gives."""
    rng = np.random.default_rng(0)
    arrays = {name: rng.integers(0, 256, shape, np.uint8) for name, (shape, _) in kind.arrays(outputs, inputs).items()}
    if kind.planes:
        arrays["codes"] = rng.integers(0, 2**32, arrays["codes"].shape, np.uint32)
    if kind.element == "e4m3":
        arrays["codes"][arrays["codes"] & 127 == 127] -= 1
    scales = {"float16": arrays["scales"].astype(np.float16) / 64 - 1, "e4m3": arrays["scales"] % 127}
    arrays["scales"] = (scales | {"e8m0": arrays["scales"] % 8 + 120}).get(kind.scale, arrays["scales"])
    float_factors = {"block_scales", "block_minimums"}
    if kind.scale == "float16":
        float_factors.add("minimums")
    for name in arrays.keys() & float_factors:
        arrays[name] = (arrays[name].astype(np.float16) / 128 - 1) * np.float16(4 if "minimums" in name else 1)
    if kind.has_minimums and not kind.block:  # as in a real matrix, a group lies around 0
        arrays["minimums"] -= np.float16(2**kind.bits / 2) * arrays["scales"]
    arrays["row_scales"] = rng.uniform(0.5, 2, outputs).astype(np.float32)
    return Quantized(**arrays, shape=(outputs, inputs), format=kind)


def attention_inputs(
    lengths: list[int], nodes: int, heads: int, kv_heads: int, head_size: int, dtype: str, *, chain: bool = False
) -> tuple[TreeInputs, PagedInputs]:
    """Random attention inputs: for each row a tree, or a prefill chain, after `lengths` cached tokens.

    The cached tokens are in shuffled pages of layer 1.
    """
    rng = np.random.default_rng(0)
    batch = len(lengths)
    pages_per_row = pages_for(max(lengths)) + 1
    page_table = rng.permutation(batch * pages_per_row).reshape(batch, pages_per_row).astype(np.int32)
    pool = np.full((2, 2, kv_heads, batch * pages_per_row, PAGE_SIZE, head_size), np.nan, np.float32)
    for row, length in enumerate(lengths):
        page, offset = np.divmod(np.arange(length), PAGE_SIZE)
        pool[1][:, :, page_table[row, page], offset] = rng.normal(size=(2, kv_heads, length, head_size))

    def to_cache_dtype(x: np.ndarray) -> Stored:
        if dtype in CODE_TYPES:
            return QuantizedKV.of(jnp.asarray(x, jnp.float32), CODE_TYPES[dtype])
        return jnp.asarray(x, dtype)

    query_type = "bfloat16" if dtype in CODE_TYPES else dtype
    queries = jnp.asarray(rng.normal(size=(batch, nodes, heads, head_size)), query_type)
    keys, values = (to_cache_dtype(rng.normal(size=(batch, nodes, kv_heads, head_size))) for _ in range(2))
    mask = jnp.tile(jnp.tri(nodes, dtype=bool), (batch, 1, 1)) if chain else random_tree(rng, batch, nodes).ancestry()
    past = PagedInputs(to_cache_dtype(pool), jnp.int32(1), jnp.asarray(page_table), jnp.asarray(lengths, jnp.int32))
    return TreeInputs(queries.astype(jnp.float32), keys, values, mask), past


def delta_inputs(
    lengths: list[int], nodes: int, shape: DeltaNet, *, chain: bool = False
) -> tuple[DeltaInputs, DeltaStates]:
    """Random Gated DeltaNet inputs: for each row a tree, or a chain, and its cached state.

    The states are in layer 1, and their slots are in reverse order.
    """
    rng = np.random.default_rng(0)
    batch = len(lengths)
    layout = StateLayout(2, shape)

    def normal(*sizes: int) -> Array:
        return jnp.asarray(rng.normal(size=sizes), jnp.float32)

    slots = jnp.arange(batch, 0, -1, dtype=jnp.int32)
    pool = layout.allocate(batch + 1, Route()).matrices + np.nan
    has_state = jnp.array(lengths)[:, None, None, None] > 0
    pool = pool.at[slots, 1].set(jnp.where(has_state, normal(batch, *pool.shape[2:]), np.nan))
    mask = jnp.tile(jnp.tri(nodes, dtype=bool), (batch, 1, 1)) if chain else random_tree(rng, batch, nodes).ancestry()
    qkv = normal(batch, nodes, shape.channels)
    rates = normal(batch, nodes, 2 * shape.heads)
    log_speeds = jnp.linspace(-4, 2, shape.heads)
    earlier_steps = layout.blank_entry(batch, 0).steps
    tree = DeltaInputs(qkv, rates, log_speeds, normal(shape.heads), mask, earlier_steps)
    return tree, DeltaStates(pool, slots, jnp.array(lengths, jnp.int32))


class KernelCase(NamedTuple):
    """A call of one operation, with its arguments."""

    run: Callable[..., Array]  # (route, *arguments) -> [tokens, ...], with the token that the cases share last
    arguments: tuple[Any, ...]


@functools.singledispatch
def cases_for(operation: Operation, counts: Sequence[int]) -> list[KernelCase]:
    """Makes a case for each token count. Where tokens attend to each other, 16 form a tree, other counts a chain."""
    raise NotImplementedError(operation)


def _normal(*shape: int) -> Any:
    """Standard normal values, seeded by the shape. They stay in NumPy, and off the GPU, until they are used."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _slice_cases(
    run: Callable[..., Array], counts: Sequence[int], per_row: Sequence[Any], *shared: Any
) -> list[KernelCase]:
    """Makes a case for each count, from the last `count` rows of each `per_row` array, and all of `shared`."""
    return [KernelCase(run, (*(array[-count:] for array in per_row), *shared)) for count in counts]


def _all_live(x: Array) -> Array:
    return jnp.ones(len(x), bool)


@cases_for.register
def _matmul(operation: Matmul, counts: Sequence[int]) -> list[KernelCase]:
    """Matmul cases, with smaller weights than the model's where that runs the same code.

    A very large matrix is cut to fewer outputs, but keeps too many for a kernel to split its work. Two experts are
    enough to meet every block size.
    """
    inputs = operation.inputs
    experts = min(operation.experts, 2)
    outputs = min(operation.outputs, max(_MOST_WEIGHTS // inputs // 1024, 17) * 1024 + operation.outputs % 1024)
    row_indices = np.arange(outputs * (experts or 1)) % _DISTINCT_ROWS
    weight: Any
    if operation.stored in LAYOUTS:
        weight = random_weight(LAYOUTS[operation.stored], _DISTINCT_ROWS, inputs)
        weight = replace(weight, row_scales=weight.row_scales / np.float32(np.std(weight.dequantize())))
        weight = Route().select_rows(weight, row_indices)  # type: ignore[arg-type]
    else:
        weight = _normal(_DISTINCT_ROWS, inputs).astype(jnp.dtype(operation.stored))[row_indices]

    def run(route: Route, x: Array, residual: Array, chosen: Array, gain: Array, weight: Any) -> Array:
        rows = MatmulInput(x, _all_live(x), gain if operation.normed else None, 1e-5)
        if experts:
            return matmul(route, rows, weight, operation.dtype, ExpertPicks(chosen, chosen, experts))
        rows = rows._replace(output_gate=SILU) if operation.gated else rows
        return matmul(route, rows if operation.normed else rows._replace(residual=residual), weight, operation.dtype)

    chunk = max(counts)
    residual = _normal(chunk, outputs // (1 + operation.gated)) if not operation.normed else np.zeros(chunk, np.float32)
    chosen = np.arange(chunk, dtype=np.int32)[:, None] % 3 % (experts or 1)
    scale = np.float32(inputs**-0.5)
    return _slice_cases(
        run, counts, (_normal(chunk, inputs) * scale, residual, chosen), _normal(inputs) * scale, weight
    )


@cases_for.register
def _index(operation: Index, counts: Sequence[int]) -> list[KernelCase]:
    """The number of keys differs by case, as the page table's width and the tree's size do."""

    def run(route: Route, queries: Array, keys: Array) -> Array:
        batch = min(len(queries), 2)
        in_rows = queries[len(queries) % batch :].reshape(batch, -1, *queries.shape[1:])
        products = route.index_products(in_rows, keys[-batch:], jnp.ones(in_rows.shape[:2], bool))
        return products[-1, ..., -_SEQUENCE:]

    most = max(counts)
    queries = _normal(most, operation.heads, operation.head_size)
    keys = _normal(2, most + _SEQUENCE, operation.head_size).astype(jnp.dtype(operation.dtype))
    return [KernelCase(run, (queries[-count:], keys[:, -count - _SEQUENCE :])) for count in counts]


@cases_for.register
def _rope(operation: Rope, counts: Sequence[int]) -> list[KernelCase]:
    def run(route: Route, qkv: Array, positions: Array, gains: Array) -> Array:
        frequencies = jnp.linspace(0, 1, operation.half)
        rope_inputs = RopeInputs(positions, frequencies, 1.1, *(gains if operation.normed else ()))
        parts = route.split_heads(qkv, operation.kv_heads, rope_inputs, _all_live(qkv), operation.dtype)
        return jnp.concatenate([part.astype(jnp.float32) for part in parts], axis=1)

    chunk = max(counts)
    qkv = _normal(chunk, operation.heads + 2 * operation.kv_heads, operation.head_size)
    return _slice_cases(run, counts, (qkv, np.arange(chunk, dtype=np.int32)), _normal(2, operation.head_size))


@cases_for.register
def _norm(operation: Norm, counts: Sequence[int]) -> list[KernelCase]:
    def run(route: Route, x: Array, gain: Array) -> Array:
        if operation.centred:
            return route.layer_norm(x + 3, gain, LayerNorm(gain, gain[::-1]), 1e-5, _all_live(x))
        return route.prepare(MatmulInput(x, _all_live(x), gain, 1e-5))

    return _slice_cases(run, counts, (_normal(max(counts), operation.width),), _normal(operation.width))


@cases_for.register
def _sampling(operation: Sampling, counts: Sequence[int]) -> list[KernelCase]:
    def run(route: Route, logits: Array, positions: Array) -> Array:
        ones = jnp.ones(1, jnp.float32)
        rule = SamplingRule(ones, jnp.full(1, 50), ones * 0.9, ones * 0, jnp.zeros((1, 2), jnp.uint32))
        tokens = route.sample(logits[None], rule, positions[None], _all_live(logits)[None], RunPlan.everything())[0]
        log_total, _ = route.summarize(logits, 1, _all_live(logits))
        return jnp.stack([log_total, jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]], axis=1)

    counts = [min(count, _MOST_SAMPLED_ROWS) for count in counts]
    rows = max(counts)
    return _slice_cases(run, counts, (3 * _normal(rows, operation.vocab_size), np.arange(rows, dtype=np.int32)))


def _tree_over(length: int) -> tuple[np.ndarray, np.ndarray]:
    """A tree whose path `_PATH` holds the sequence's last tokens. Returns its tokens, as indices, and its mask."""
    tokens = np.arange(TREE)
    mask = np.eye(TREE, dtype=bool)
    tokens[_PATH] = np.arange(length - len(_PATH), length)
    for node in range(1, TREE):
        parent = _PATH[node > _PATH][-1] if node in _PATH else node // 2
        mask[node] |= mask[parent]
    return tokens, mask


def _pass_of(count: int, length: int) -> tuple[int, np.ndarray, np.ndarray]:
    """The cached length, the new tokens and the mask of a pass that ends with the sequence's last token."""
    if count == TREE:
        return length - len(_PATH), *_tree_over(length)
    return length - count, np.arange(length - count, length), np.tri(count, dtype=bool)


@cases_for.register
def _attention(operation: Attention, counts: Sequence[int]) -> list[KernelCase]:
    """Attention cases. The pages are shuffled, and hold NaN wherever the kernel must not read."""
    chunk = max(*counts, TREE)
    length = 4 * chunk + 3
    window = 2 * chunk + 5 if operation.windowed else None
    queries = _normal(length, operation.heads, operation.head_size)
    sides = 1 if operation.latent else 2
    kv = _normal(sides, length + 1, operation.kv_heads, operation.head_size)[:, 1:]
    table = np.random.default_rng(0).permutation(pages_for(length) + 2).astype(np.int32)
    sinks: Any = np.linspace(-2, 4, operation.heads, dtype=np.float32) if operation.sinks else None

    def to_cache_dtype(x: np.ndarray) -> Any:
        if operation.dtype in CODE_TYPES:
            return QuantizedKV.of(jnp.asarray(x), CODE_TYPES[operation.dtype])
        return x.astype(jnp.dtype(operation.dtype))

    def run(route: Route, tree: TreeInputs, past: PagedInputs) -> Array:
        return route.attention(tree, past, AttentionOptions(operation.head_size**-0.5, window, sinks))[-1]

    def case(cached: int, tokens: np.ndarray, mask: np.ndarray) -> KernelCase:
        shape = 2, sides, operation.kv_heads, len(table), PAGE_SIZE, operation.head_size
        pool = np.full(shape, np.nan, np.float32)
        positions = np.arange(max(cached + 1 - window, 0) if window else 0, cached)
        pool[1][:, :, table[positions // PAGE_SIZE], positions % PAGE_SIZE] = kv[:, positions].swapaxes(1, 2)
        batch = _BATCHES.get(len(tokens), 1)  # the other rows have nothing cached

        def batch_of(x: np.ndarray) -> Any:
            return np.stack([x] * batch)

        keys, values = (to_cache_dtype(batch_of(side[tokens])) for side in (kv[0], kv[-1]))
        tree = TreeInputs(batch_of(queries[tokens]), keys, values, batch_of(mask))
        lengths = jnp.array([0] * (batch - 1) + [cached])
        return KernelCase(run, (tree, PagedInputs(to_cache_dtype(pool), jnp.int32(1), batch_of(table), lengths)))

    return [case(*_pass_of(count, length)) for count in counts]


@cases_for.register
def _uncached(operation: Uncached, counts: Sequence[int]) -> list[KernelCase]:
    """Cases that end in the same sequence. Before it are `count` tokens of short sequences and of padding."""
    most = max(counts) + _SEQUENCE
    queries = _normal(most, operation.heads, operation.head_size)
    keys, values = _normal(2, most, operation.kv_heads, operation.head_size)
    sinks: Any = np.linspace(-2, 4, operation.heads, dtype=np.float32) if operation.sinks else None
    scoring = AttentionOptions(operation.head_size**-0.5, _SEQUENCE // 2 if operation.windowed else None, sinks)

    def run(route: Route, queries: Array, keys: Array, values: Array, positions: Array) -> Array:
        arrays = queries[None], keys[None], values[None], positions[None]
        return route.sequence_attention(*arrays, scoring, causal=operation.causal, dtype=operation.dtype)[0]

    def case(count: int) -> KernelCase:
        short = np.resize([*range(5), *range(70), -1, -1, 0], count)
        positions = np.concatenate([short, np.arange(_SEQUENCE)]).astype(np.int32)
        return KernelCase(run, (*(x[-len(positions) :] for x in (queries, keys, values)), positions))

    return list(map(case, counts))


@cases_for.register
def _delta(operation: Delta, counts: Sequence[int]) -> list[KernelCase]:
    """Recurrent cases. The tokens before a pass are first computed as a chunk, and committed to the state."""
    key_heads = operation.key_heads
    key_size = operation.key_size
    heads = operation.heads
    value_size = operation.value_size
    length = max(*counts, TREE) + 3
    qkv = _normal(length, 2 * key_heads * key_size + heads * value_size)
    rates = _normal(length, 2 * heads)
    shapes = (key_heads, key_size), (heads, value_size), (heads,)
    no_steps = DeltaSteps(*(jnp.zeros((1, 0, *shape), jnp.float32) for shape in shapes))

    def inputs(tokens: np.ndarray, mask: Any) -> DeltaInputs:
        speeds = jnp.linspace(-4, 0, heads)
        return DeltaInputs(qkv[None, tokens], rates[None, tokens], speeds, _normal(heads), mask[None], no_steps)

    def run(route: Route, before: DeltaInputs, new: DeltaInputs, states: DeltaStates) -> Array:
        rule = functools.partial(route.delta_rule, layer=jnp.int32(0), mamba=operation.mamba)
        steps = jax.tree.map(lambda part: part[:, None], rule(before, states)[1])
        pool = route.advance_states(states, steps, before.mask.any(axis=-1))
        return rule(new, DeltaStates(pool, states.slots, states.lengths + 1))[0][0]

    def case(cached: int, tokens: np.ndarray, mask: np.ndarray) -> KernelCase:
        before = inputs(np.arange(length), np.tri(length, dtype=bool) & (np.arange(length) < cached)[:, None])
        pool: Any = np.full((2, 1, heads, key_size, value_size), np.nan, np.float32)
        states = DeltaStates(pool, jnp.ones(1, jnp.int32), jnp.zeros(1, jnp.int32))
        return KernelCase(run, (before, inputs(tokens, mask), states))

    return [case(*_pass_of(count, length)) for count in counts]
