"""A few layers that guess a target's next tokens from its hidden states, and borrow its embedding or its head.

There are two kinds. A block guesses several tokens in one pass (DFlash: Chen et al., arXiv 2602.06036). EAGLE-3
(Li et al., arXiv 2503.01840) guesses one token per pass, and its output stands in for the target's states in the next
pass. A multi-token prediction (MTP) head works as EAGLE-3 does, and differs only in how it takes in the token.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.backends.weights import matmul
from jaxinfer.kv_cache.cache import Cache, Entries, Entry, PendingEntries
from jaxinfer.models.decoder import embedding_rows, layer_context, output_logits, run_layer
from jaxinfer.models.feed_forward import feed_forward
from jaxinfer.models.hyper_connections import norm_each_stream
from jaxinfer.models.layer import LayerContext, Nodes, histories_of
from jaxinfer.models.mixers.attention import Attention
from jaxinfer.models.model import Model
from jaxinfer.quant.arrays import Weight


class Variant(NamedTuple):
    """The ways in which published drafters of one kind differ."""

    normed_residual: bool = False  # EAGLE's layer adds to the state after its norm, and not before
    normed_feedback: bool = False  # an output goes through the final norm before it stands in for the target's states
    causal_layers: tuple[int, ...] = ()  # of a block drafter; its other layers attend in both directions


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Speculator:
    """The network of a trained drafter: a few layers that read the target's hidden states."""

    body: Model  # its embedding or head is None if the target's is used
    fuse: Array  # [hidden, taps * the target's hidden]; in an MTP head, [hidden, 2 * hidden]
    fuse_norm: Array
    taps: tuple[int, ...] = field(metadata={"static": True})  # as in `forward_tapped`
    vocabulary: Array | None = None  # the token id of each row of the head, if the head has a reduced vocabulary
    lead: Weight | None = None  # [guesses * hidden, 2 * hidden]; see `initial_block_states`
    tap_norms: tuple[Array, ...] = ()  # of the target's states: one for all the taps, or one for each
    embedding_norm: Array | None = None  # an MTP head's
    variant: Variant = field(default=Variant(), metadata={"static": True})

    @property
    def is_mtp(self) -> bool:
        return self.embedding_norm is not None

    def feedback_states(self, outputs: Array, live: Array) -> Array:
        """Converts the drafter's outputs to the states that stand in for `fused` states in the next pass."""
        return self.normed(outputs, self.body.params.final_norm, live) if self.variant.normed_feedback else outputs

    def fuse_taps(self, states: Array, live: Array) -> Array:
        """Fuses the target's tapped states: [batch, nodes, taps * hidden] -> [batch, nodes, hidden]."""
        if self.tap_norms:
            parts = zip(jnp.split(states, len(self.tap_norms), axis=-1), self.tap_norms, strict=True)
            states = jnp.concatenate([self.normed(part, gain, live) for part, gain in parts], axis=-1)
        return states if self.is_mtp else self.apply_fuse(states, live)

    def apply_fuse(self, states: Array, live: Array) -> Array:
        rows = MatmulInput(states.reshape(live.size, -1), live.ravel())
        return self.body.route.linear(rows, self.fuse).reshape(*live.shape, -1)

    def normed(self, x: Array, gain: Array | None, live: Array) -> Array:
        rows = MatmulInput(x.reshape(live.size, -1), live.ravel(), gain, self.body.config.norm_epsilon)
        return self.body.route.prepare(rows).reshape(x.shape)

    def embed(self, target: Model, tokens: Array) -> Array:
        if (table := self.body.params.embedding) is None:
            return embedding_rows(target, tokens)
        return embedding_rows(replace(self.body, config=replace(self.body.config, vocab_size=table.shape[0])), tokens)

    def logits(self, target: Model, hidden: Array, live: Array) -> Array:
        """[batch, nodes, hidden] -> [batch, nodes, the rows of the head]."""
        if self.body.params.head is not None:
            return output_logits(self.body, hidden, live)
        params = replace(self.body.params, embedding=target.params.embedding, head=target.params.head)
        config = replace(self.body.config, vocab_size=target.config.vocab_size, logit_scale=1.0, logit_cap=None)
        return output_logits(replace(target, params=params, config=config), hidden, live)


def cache_context(net: Speculator, states: Array, kept: Array, cache: Cache) -> tuple[Array, Cache]:
    """Caches the context of a block: each layer's keys and values come straight from the target's states.

    `kept`, [batch, nodes], marks the tokens to append to each row. Returns the context, [batch, nodes, hidden], and the
    updated cache.
    """
    body = net.body
    context = net.normed(net.fuse_taps(states, kept), net.fuse_norm, kept)
    rows = MatmulInput(context.reshape(kept.size, -1), kept.ravel())
    nodes = Nodes.chain(cache.lengths, kept)
    entries = {}
    for layer, place in enumerate(cache.layout.places):
        (_, keys, values), _ = _attention(net, layer).project_heads(_context(net, layer, nodes, cache), rows)
        past = cache.past(place.pool, jnp.int32(place.layer))
        entries[place] = Entry(past.layout.view(past.pool, past.rows).entry(keys, values), jnp.float32(0))
    return context, cache.commit(body.route, entries, kept)


def initial_block_states(net: Speculator, latest: Array, root: Array, live: Array) -> Array:
    """A block's first states, [batch, guesses, hidden], from the latest context and the root's embedding.

    DFlash starts from the embeddings of the root and of mask tokens, and must learn to fetch both by attention.
    """
    assert net.lead is not None
    inputs = jnp.concatenate([latest, net.normed(root, jnp.ones(root.shape[-1], jnp.float32), live)], axis=-1)
    first_states = matmul(net.body.route, MatmulInput(inputs, live), net.lead, net.body.dtype)
    return first_states.reshape(len(root), -1, root.shape[-1])


def run_block(net: Speculator, x: Array, live: Array, cache: Cache) -> Array:
    """Runs the drafter's layers on x, [batch, size, hidden]. Each position attends to the cache and to its block."""
    body = net.body
    batch, size, _ = x.shape
    states = x.reshape(-1, x.shape[-1])
    # A kernel may skip the keys after a node, unless the mask also has columns for pending nodes. So add such columns.
    pending = cache.layout.new_pending(batch, 2 * size)
    positions = cache.lengths[:, None] + jnp.arange(size)
    is_new = jnp.arange(2 * size) < size
    for layer, block in enumerate(body.config.blocks):
        lookahead = 0 if layer in net.variant.causal_layers else size  # how many later positions a position attends to
        mask = live[:, None, None] & jnp.tri(size, 2 * size, lookahead, bool) & is_new
        nodes = Nodes(positions, mask.any(axis=-1), mask)
        states, _ = run_layer(_context(net, layer, nodes, cache, pending), block, states)
    return states.reshape(x.shape)


def run_eagle(
    net: Speculator, before: Array, embedded: Array, nodes: Nodes, cache: Cache, pending: PendingEntries | None = None
) -> tuple[Array, Entries]:
    """As `forward`, from the state before each token and the token's embedding, both [batch, nodes, hidden]."""
    (block,) = net.body.config.blocks
    context = _context(net, 0, nodes, cache, pending)
    if net.is_mtp:
        x, entry = run_layer(context, block, _mtp_inputs(net, context, before, embedded))
    else:
        state = net.normed(before, net.fuse_norm, nodes.live)
        token = net.normed(embedded, context.weights.attention_norm, nodes.live)
        token_and_state = jnp.concatenate([token, state], axis=-1).reshape(nodes.live.size, -1)
        residual = (state if net.variant.normed_residual else before).reshape(nodes.live.size, -1)
        x, entry = _attention(net, 0).apply(context, residual, MatmulInput(token_and_state, context.live))
        x = feed_forward(context, block, x)
    return x.reshape(before.shape), cache.layout.entries_of(0, entry)


def _mtp_inputs(net: Speculator, context: LayerContext[Any], before: Array, embedded: Array) -> Array:
    """Fuses each token's embedding with the state before it, or with each of that state's streams."""
    rows = context.live.size
    token = net.normed(embedded, net.embedding_norm, context.live).reshape(rows, -1)
    if (streams := net.body.config.streams) is None:
        state = net.normed(before, net.fuse_norm, context.live).reshape(rows, -1)
        return net.apply_fuse(jnp.concatenate([token, state], axis=1), context.live)
    state = norm_each_stream(context.route, streams.count, context.normed(before.reshape(rows, -1), net.fuse_norm))
    by_stream = jnp.concatenate([token.repeat(streams.count, axis=0), state.reshape(-1, token.shape[1])], axis=1)
    return net.apply_fuse(by_stream, context.live.repeat(streams.count)).reshape(rows, -1)


def _attention(net: Speculator, layer: int) -> Attention:
    mixer = net.body.config.blocks[layer].mixer
    assert isinstance(mixer, Attention), "a trained drafter has no other mixer"
    return mixer


def _context(
    net: Speculator, layer: int, nodes: Nodes, cache: Cache, pending: PendingEntries | None = None
) -> LayerContext[Any]:
    place = cache.layout.places[layer]
    body = net.body
    factors = body.adapters.layers[layer] if body.adapters else None
    context = layer_context(body, body.params.layers[layer], nodes, cache, place.pool, jnp.int32(place.layer), factors)
    histories = histories_of(cache.layout, layer, pending)
    return replace(context, pending=pending.of_layer(place) if pending else None, histories=histories)
