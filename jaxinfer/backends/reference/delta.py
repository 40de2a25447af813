"""Gated DeltaNet (Yang et al., arXiv 2412.06464) and Mamba-2, for a whole chunk or tree at once.

A head's state S is a matrix that maps keys to values. Each token decays S, updates S, and reads S:

    S = exp(decay) * S;   update = strength * (value - key @ S);   S += outer(key, update);   output = query @ S

So a node's S is the decayed initial state plus its ancestors' decayed updates. In that form, the updates are the
solution of one triangular system, and no node's state is materialized.

Mamba-2 (Dao and Gu, arXiv 2405.21060) is the same with update = strength * value. Its C, B and x are the query, the key
and the value, which are not normalized, and its time step is the strength.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_einsum = functools.partial(jnp.einsum, precision="highest")


class DeltaSteps(NamedTuple):
    """The changes that new tokens would make to a Gated DeltaNet state."""

    keys: Array  # [batch, nodes, key_heads, key_size]
    updates: Array  # [batch, nodes, heads, value_size]
    decays: Array  # [batch, nodes, heads]


class DeltaInputs(NamedTuple):
    """Gated DeltaNet's inputs for the new tokens."""

    qkv: Array  # [batch, nodes, queries + keys + values]
    rates: Array  # [batch, nodes, 2 * heads]: the pre-activations of each head's strength, and then of its decay
    log_speeds: Array  # [heads]: decay = -exp(log_speeds) * softplus(rate + rate_bias)
    rate_bias: Array  # [heads]
    mask: Array  # bool [batch, nodes, earlier_nodes + nodes]
    earlier: DeltaSteps  # [batch, earlier_nodes, ...]: the steps of nodes from earlier passes

    def strengths_and_decays(self, mamba: bool) -> tuple[Array, Array]:
        """Each is [batch, nodes, heads]."""
        strength_rates, decay_rates = jnp.split(self.rates, 2, axis=-1)
        strengths = jax.nn.softplus(strength_rates + self.rate_bias) if mamba else jax.nn.sigmoid(strength_rates)
        return strengths, -jnp.exp(self.log_speeds) * jax.nn.softplus(decay_rates + self.rate_bias)


class DeltaStates(NamedTuple):
    """The cached Gated DeltaNet states, and which of them each row starts from."""

    pool: Array  # float32 [slots, layers, heads, key_size, value_size]
    slots: Array  # int32 [batch]
    lengths: Array  # int32 [batch]; a row of length 0 starts from zeros, whatever its slot holds


def convolve(inputs: Array, taps: Array, weights: Array) -> Array:
    """Applies a depthwise convolution. Returns [batch, nodes, channels].

    `inputs` is [batch, any, channels], and `weights` is [taps, channels]. `taps`, [batch, nodes, taps], holds the
    indices into `inputs` that each node reads.
    """
    return (inputs[jnp.arange(len(inputs))[:, None, None], taps] * weights).sum(axis=2)


def delta_rule(tree: DeltaInputs, states: DeltaStates, layer: Array, mamba: bool) -> tuple[Array, DeltaSteps]:
    """Returns the outputs, [batch, nodes, heads, value_size], and the nodes' steps."""
    batch, earlier_nodes, key_heads, key_size = tree.earlier.keys.shape
    _, layers, heads, *_ = states.pool.shape
    start = _or_zeros(states.pool.reshape(-1, *states.pool.shape[2:])[states.slots * layers + layer], states.lengths)

    # A weight of zero does not hide NaN, so non-finite inputs are zeroed. The nodes that see one get NaN at the end.
    finite = jnp.isfinite(tree.qkv.sum(axis=-1) + tree.rates.sum(axis=-1))
    seen_finite = jnp.concatenate([jnp.isfinite(tree.earlier.updates.sum(axis=(2, 3))), finite], axis=1)
    sees_nan = jnp.any(tree.mask & ~seen_finite[:, None], axis=-1)[..., None, None]
    qkv, rates, earlier = jax.tree.map(_finite, (tree.qkv, tree.rates, tree.earlier))

    queries, keys, values = jnp.split(qkv, [key_heads * key_size, 2 * key_heads * key_size], axis=-1)
    queries, keys = (x.reshape(batch, -1, key_heads, key_size) for x in (queries, keys))
    if not mamba:
        queries = _unit_length(queries) * key_size**-0.5
        keys = _unit_length(keys)
    values = values.reshape(batch, qkv.shape[1], heads, -1).swapaxes(1, 2)
    strengths, decays = tree._replace(rates=rates).strengths_and_decays(mamba)
    strengths = strengths.swapaxes(1, 2)[..., None]  # [batch, heads, nodes, 1]
    start_fades, fades = _fades(jnp.concatenate([earlier.decays, decays], axis=1), tree.mask)
    seen_keys = jnp.concatenate([earlier.keys, keys], axis=1)

    def read(probes: Array) -> tuple[Array, Array]:
        """Returns each probe's readout of the state before this pass, and its weight on each of this pass's updates."""
        weights = fades * jnp.repeat(_einsum("bnhk,bmhk->bhnm", probes, seen_keys), heads // key_heads, axis=1)
        readout = start_fades * _einsum("bnhk,bhkv->bhnv", jnp.repeat(probes, heads // key_heads, axis=2), start)
        return readout + _einsum("bhnm,bmhv->bhnv", weights[..., :earlier_nodes], earlier.updates), weights[
            ..., earlier_nodes:
        ]

    def solve_for_updates() -> Array:
        readout, weights = read(keys)
        updates = strengths * (values - readout)
        if qkv.shape[1] == 1:
            return updates
        return _solve_unit_lower(jnp.tril(strengths * weights, -1), updates)

    updates = strengths * values if mamba else solve_for_updates()
    readout, weights = read(queries)
    outputs = readout + _einsum("bhnm,bhmv->bhnv", weights, updates)
    outputs, updates = (jnp.where(sees_nan, jnp.nan, x.swapaxes(1, 2)) for x in (outputs, updates))
    return outputs, DeltaSteps(keys, updates, decays)


def advance_states(states: DeltaStates, steps: DeltaSteps, path: Array) -> Array:
    """Applies the steps on `path`, bool [batch, nodes], to each row's states. Returns the pool.

    The arrays of `steps` are [batch, layers, nodes, ...].
    """

    def of_layer(start: Array, steps: DeltaSteps) -> Array:
        start_fades, fades = _fades(steps.decays, path[:, None])
        keys, updates = (jnp.where(path[..., None, None], x, 0) for x in (steps.keys, steps.updates))
        keys = jnp.repeat(keys, updates.shape[2] // keys.shape[2], axis=2) * fades.transpose(0, 3, 1, 2)
        return start_fades * _or_zeros(start, states.lengths) + _einsum("bnhk,bnhv->bhkv", keys, updates)

    advanced = jax.vmap(of_layer, in_axes=1, out_axes=1)(states.pool[states.slots], steps)
    return states.pool.at[jnp.where(path.any(axis=1), states.slots, len(states.pool))].set(advanced, mode="drop")


def _solve_unit_lower(systems: Array, targets: Array) -> Array:
    """Solves (I + systems) x = targets, for [batch, heads] strictly lower triangular matrices.

    On a CPU, jaxlib's batched solve blocks a thread of XLA's pool until the other threads have done its work. When a
    gradient runs as many solves at once as there are threads, it hangs. So there each matrix is solved alone.
    """
    solve = functools.partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True)
    if jax.default_backend() != "cpu":
        return solve(systems, targets)
    pairs = jax.lax.collapse(systems, 0, 2), jax.lax.collapse(targets, 0, 2)
    return jax.lax.map(lambda pair: solve(*pair), pairs).reshape(targets.shape)


def _fades(decays: Array, mask: Array) -> tuple[Array, Array]:
    """Returns each node's cumulative decay factors for the initial state, and for each update that the node sees.

    The shapes are [batch, heads, nodes, 1] and [batch, heads, nodes, seen]. Each span of decays is summed separately: a
    difference of two long sums would lose the digits that matter.
    """
    on_path = jnp.where(mask[:, None], decays.swapaxes(1, 2)[:, :, None], 0)
    from_here = jax.lax.cumsum(on_path, axis=3, reverse=True)
    after = jnp.pad(from_here[..., 1:], [(0, 0)] * 3 + [(0, 1)])
    return jnp.exp(from_here[..., :1]), jnp.where(mask[:, None], jnp.exp(after), 0)


def _or_zeros(start: Array, lengths: Array) -> Array:
    """Returns the initial states, with zeros for the rows of length 0."""
    return jnp.where(lengths[:, None, None, None] > 0, start, 0)


def _unit_length(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def _finite(x: Array) -> Array:
    """Replaces NaN and infinities with 0."""
    return jnp.where(jnp.isfinite(x), x, 0)
