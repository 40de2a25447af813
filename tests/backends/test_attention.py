import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.backends.gpu.kernels import Card
from jaxinfer.backends.gpu.route import PallasRoute
from jaxinfer.backends.reference.attention import AttentionOptions
from jaxinfer.backends.reference.sparse import Selection
from jaxinfer.backends.route import Route
from jaxinfer.bench.kernel_cases import attention_inputs
from jaxinfer.kv_cache.paged import PAGE_SIZE, PagedKV, PagedLayout
from jaxinfer.quant.arrays import QuantizedKV
from pallas_kernels import has_triton

CASES = [  # lengths, nodes, heads, KV heads, head size, dtype
    ([0, 16, 301], 7, 6, 2, 64, "float32"),
    ([47], 1, 7, 1, 96, "bfloat16"),
    ([5, 130], 70, 2, 2, 32, "float16"),
    ([0, 37], 5, 4, 2, 64, "int8"),
    ([0, 70], 3, 3, 1, 96, "fp8"),
]


def floats(stored):
    if not isinstance(stored, QuantizedKV):
        return np.asarray(stored).astype(np.float64)
    codes = np.asarray(stored.codes)
    return (codes if codes.dtype == np.int8 else codes.view("float8_e4m3fn")).astype(np.float64) * np.asarray(
        stored.scales
    )


def attend(route, tree, past, *scoring):
    return jax.jit(lambda *inputs: route.attention(*inputs, AttentionOptions(*scoring)))(tree, past)


def attend_by_hand(tree, past, scale, window=999, sinks=None):
    queries, keys, values, pool = (floats(x) for x in (*tree[:3], past.pool))
    mask = np.asarray(tree.mask)
    page_table = np.asarray(past.page_table)
    output = np.zeros(queries.shape)
    group = queries.shape[2] // keys.shape[2]
    for row, node, head in np.ndindex(queries.shape[:3]):
        if mask[row, node].any():
            cached = pool[1, :, head // group][:, page_table[row]].reshape(2, -1, pool.shape[-1])[
                :, : int(past.lengths[row])
            ]
            seen_keys = np.concatenate([cached[0], keys[row, mask[row, node], head // group]])[-window:]
            seen_values = np.concatenate([cached[1], values[row, mask[row, node], head // group]])[-window:]
            weights = np.exp(seen_keys @ queries[row, node, head] * scale)
            output[row, node, head] = (
                weights @ seen_values / (weights.sum() + (0 if sinks is None else np.exp(sinks[head])))
            )
    return output


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[-1])
def test_attention_over_shuffled_and_poisoned_pages(route, case):
    inputs = attention_inputs(*case, chain=case[1] > 32)
    actual = attend(route, *inputs, 0.2)
    # Tensor cores round the softmax weights to the cache's type.
    rounds_weights = route.name.startswith("pallas") and case[-1] != "float32"
    np.testing.assert_allclose(actual, attend_by_hand(*inputs, 0.2), atol=1e-2 if rounds_weights else 1e-5)


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("case", [CASES[3], *CASES[:3], CASES[4]], ids=lambda case: case[-1])
def test_sparse_attention_reads_the_listed_keys(route, case):
    """Each node lists the last 21 keys that it sees, so the oracle is a window."""
    tree, past = attention_inputs(*case, chain=case[1] > 32)
    mask = np.asarray(tree.mask)
    sources = np.zeros((*mask.shape[:2], 21), np.int32)
    counts = np.zeros(mask.shape[:2], np.int32)
    for row, node in zip(*np.nonzero(mask.any(axis=2)), strict=True):
        page, offset = np.divmod(np.arange(past.lengths[row]), PAGE_SIZE)
        listed = [*np.asarray(past.page_table)[row, page] * PAGE_SIZE + offset, *~np.flatnonzero(mask[row, node])][-21:]
        counts[row, node] = len(listed)
        sources[row, node, : len(listed)] = listed
    actual = jax.jit(lambda *inputs: route.sparse_attention(*inputs, 0.2))(tree, past, Selection(sources, counts))
    rounds_weights = route.name.startswith("pallas") and case[-1] != "float32"
    np.testing.assert_allclose(actual, attend_by_hand(tree, past, 0.2, 21), atol=1e-2 if rounds_weights else 1e-5)


@pytest.mark.parametrize(("window", "nodes"), [(37, 9), (2, 40)])
def test_a_window_reads_nothing_older_and_a_sink_takes_its_share(route, window, nodes):
    lengths = [0, 20, 52, 301]
    sinks = np.array([-30, 0, 2, 9], np.float32)
    tree, past = attention_inputs(lengths, nodes, 4, 2, 32, "float32", chain=nodes > 32)
    pool = np.array(past.pool)
    for table, length in zip(np.asarray(past.page_table), lengths, strict=True):
        page, offset = np.divmod(np.arange(length + 1 - window), PAGE_SIZE)
        pool[:, :, :, table[page], offset] = np.nan
    actual = attend(route, tree, past._replace(pool=pool), 0.2, window, sinks)
    np.testing.assert_allclose(actual, attend_by_hand(tree, past, 0.2, window, sinks), atol=1e-5)


def test_a_few_nodes_query_a_larger_tree(route):
    tree, past = attention_inputs([20, 3], 70, 4, 2, 32, "float32")
    some = tree._replace(queries=tree.queries[:, 63:68], mask=tree.mask[:, 63:68])
    actual = attend(route, some, past, 0.2)
    np.testing.assert_allclose(actual, attend_by_hand(some, past, 0.2), atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "window"),
    [("float32", None), ("bfloat16", None), ("int8", None), ("fp8", None), ("float32", 13), ("int8", 2)],
)
def test_a_token_gets_the_same_bits_in_prefill_alone_and_in_a_tree(native, dtype, window):
    rng = np.random.default_rng(0)
    length = 45
    parts = [jnp.asarray(rng.normal(size=(1, length, heads, 80)), jnp.float32) for heads in (3, 1, 1)]

    @jax.jit
    def run(cache, tokens, mask, path):
        queries, keys, values = (part[:, tokens] for part in parts)
        entry = cache.entry(keys, values)
        output = cache.attend(native, jnp.int32(0), queries, entry, mask[None], AttentionOptions(0.1, window))
        return output[0], PagedKV(cache.commit(native, [entry], path[None]), cache.table, cache.lengths + path.sum())

    def chain(cache, start, end):
        return run(cache, np.arange(start, end), np.tri(end - start, dtype=bool), np.ones(end - start, bool))

    empty = PagedKV(
        PagedLayout(1, 1, 80, dtype).allocate(3, native), jnp.arange(1 if window else 3)[None], jnp.zeros(1, jnp.int32)
    )
    expected, _ = chain(empty, 0, length)
    _, cache = chain(empty, 0, 30)

    # Tokens 30, 31 and 32 form a path, with strangers between them.
    path = np.array([1, 0, 1, 0, 1], bool)
    mask = np.array([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [1, 1, 0, 1, 0], path], bool)
    output, cache = run(cache, np.array([30, 3, 31, 7, 32]), mask, path)
    np.testing.assert_array_equal(output[path], expected[30:33])
    for token in range(33, length):
        output, cache = chain(cache, token, token + 1)
        np.testing.assert_array_equal(output[0], expected[token])


def test_only_the_given_slots_are_written(route):
    pool = np.random.default_rng(0).normal(size=(2, 2, 3, 4, PAGE_SIZE, 32)).astype(np.float32)
    entries = np.random.default_rng(1).normal(size=(2, 2, 3, 3, 32)).astype(np.float32)
    written = jax.jit(route.write_pages)(pool, entries, np.array([63, -1, 16], np.int32))
    expected = pool.copy()
    expected[:, :, :, 3, 15] = entries[:, :, 0]
    expected[:, :, :, 1, 0] = entries[:, :, 2]
    np.testing.assert_array_equal(written, expected)


@pytest.mark.parametrize("size", [3, (33 << 20) + 5])
def test_a_new_pool_is_zero_whatever_its_memory_held(native, size):
    def dirty_and_allocate(found, _):
        pool = native.zeros((size,), np.uint8)
        return found | pool.any(), jax.lax.optimization_barrier(pool + 1 + found)[-1]

    found, last = jax.jit(lambda: jax.lax.scan(dirty_and_allocate, False, length=2))()
    assert not found and last.tolist() == [1, 1]


def test_a_length_that_would_overflow_is_refused(native):
    tree, past = attention_inputs([20], 1, 1, 1, 32, "float32")
    with pytest.raises(jax.errors.JaxRuntimeError, match="INT32_MAX"):
        attend(native, tree, past._replace(lengths=jnp.full(1, 2**31 - 1)), 1.0, 8).block_until_ready()


def test_a_page_outside_the_pool_is_refused(native):
    tree, past = attention_inputs([20], 1, 1, 1, 32, "float32")
    with pytest.raises(jax.errors.JaxRuntimeError, match="page < dim"):
        native.attention(
            tree, past._replace(page_table=past.page_table + 99), AttentionOptions(1.0)
        ).block_until_ready()


@pytest.mark.parametrize(("dtype", "error"), [(np.int8, 0.5 / 127), (np.uint8, 16 / 448)])
def test_a_vector_in_8_bits_is_within_half_a_step_and_keeps_nan(dtype, error):
    x = (np.random.default_rng(0).normal(size=(5, 64)) * [[1], [1e-9], [1e9], [0], [1]]).astype(np.float32)
    x[4, 7] = np.nan
    back = floats(QuantizedKV.of(jnp.asarray(x), np.dtype(dtype)))
    assert np.all(np.abs(back - x)[:4] <= 1.001 * error * np.abs(x[:4]).max(axis=1, keepdims=True))
    assert np.isnan(back[4]).all()


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_an_8_bit_pool_holds_nearly_twice_the_tokens(dtype):
    wide, narrow = (PagedLayout(2, 3, 64, stored) for stored in ("bfloat16", dtype))
    size = sum(leaf.nbytes for leaf in narrow.allocate(5, Route()))
    assert size == 5 * PAGE_SIZE * narrow.bytes_per_token <= wide.allocate(5, Route()).nbytes / 1.88


@pytest.mark.skipif(not has_triton(), reason="this JAX has no Pallas Triton")
def test_a_gpu_s_pool_of_bytes_is_kept_out_of_the_range_where_offsets_overflow():
    layout = PagedLayout(32, 8, 128, "int8")  # 1 MiB of codes a page
    route = PallasRoute(Card(80, True), ("triton",))
    assert [layout.usable_pages(pages, route) for pages in (2048, 2049, 4096, 5000)] == [2048, 4097, 4097, 5000]
    tree, past = attention_inputs([20], 1, 8, 8, 128, "int8")
    with pytest.raises(ValueError, match="up to 2 GiB or over 4 GiB"):
        jax.eval_shape(
            lambda: route.attention(tree, past._replace(pool=layout.allocate(3000, route)), AttentionOptions(1.0))
        )
