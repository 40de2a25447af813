"""A few layers that guess a target's next tokens from its hidden states, and borrow its embedding or its head.

There are two kinds. A block guesses several tokens in one pass (DFlash: Chen et al., arXiv 2602.06036). EAGLE-3
(Li et al., arXiv 2503.01840) guesses one, and its output stands in for the target's states at the next. So does a
multi-token prediction (MTP) head, which differs only in how it takes in the token.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.backends.weights import matmul
from jaxinfer.kv_cache.cache import Cache, PendingEntries
from jaxinfer.kv_cache.paged import KVEntry
from jaxinfer.models.config import Attention
from jaxinfer.models.decoder import embedding_rows, layer_pass, output_logits, run_layer
from jaxinfer.models.layers import attend, feed_forward, project_heads
from jaxinfer.models.model import Model, kind_of
from jaxinfer.quant.arrays import Weight


class Variant(NamedTuple):
    """The ways in which published drafters of one kind differ."""

    normed_residual: bool = False  # EAGLE's layer adds to the state after its norm, and not before
    normed_feedback: bool = False  # an output goes through the final norm before it stands in for the target's states
    causal_layers: tuple[int, ...] = ()  # of a block; in the others, each place sees those after it too


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Speculator:
    """The network of a trained drafter: a few layers that read the target's hidden states."""

    body: Model  # its embedding or its head is None where the target's serves
    fuse: Array  # [hidden, taps * the target's hidden]; in an MTP head, [hidden, 2 * hidden]
    fuse_norm: Array
    taps: tuple[int, ...] = field(metadata={"static": True})  # as in `forward_tapped`
    vocabulary: Array | None = None  # the token of each row of its head, if that has only some
    lead: Weight | None = None  # [guesses * hidden, 2 * hidden]; see `open_block`
    tap_norms: tuple[Array, ...] = ()  # of the target's states: one for all the taps, or one for each
    embedding_norm: Array | None = None  # an MTP head's
    variant: Variant = field(default=Variant(), metadata={"static": True})

    @property
    def is_mtp(self) -> bool:
        return self.embedding_norm is not None

    def fed_back(self, outputs: Array, live: Array) -> Array:
        """What stands in for `fused` states after a guess."""
        return self.normed(outputs, self.body.params.final_norm, live) if self.variant.normed_feedback else outputs

    def fused(self, states: Array, live: Array) -> Array:
        """The target's, [batch, nodes, taps * hidden] -> [batch, nodes, hidden]."""
        if self.tap_norms:
            parts = zip(jnp.split(states, len(self.tap_norms), axis=-1), self.tap_norms, strict=True)
            states = jnp.concatenate([self.normed(part, gain, live) for part, gain in parts], axis=-1)
        return states if self.is_mtp else self.projected(states, live)

    def projected(self, states: Array, live: Array) -> Array:
        rows = MatmulInput(states.reshape(live.size, -1), live.ravel())
        return self.body.route.linear(rows, self.fuse).reshape(*live.shape, -1)

    def normed(self, x: Array, gain: Array | None, live: Array) -> Array:
        rows = MatmulInput(x.reshape(live.size, -1), live.ravel(), gain, self.body.config.norm_epsilon)
        return self.body.route.prepare(rows).reshape(x.shape)

    def embed(self, target: Model, tokens: Array) -> Array:
        if (own := self.body.params.embedding) is None:
            return embedding_rows(target, tokens)
        return embedding_rows(replace(self.body, config=replace(self.body.config, vocab_size=own.shape[0])), tokens)

    def logits(self, target: Model, hidden: Array, live: Array) -> Array:
        """[batch, nodes, hidden] -> [batch, nodes, the rows of the head]."""
        if self.body.params.head is not None:
            return output_logits(self.body, hidden, live)
        params = replace(target.params, final_norm=self.body.params.final_norm)
        config = replace(target.config, logit_scale=1.0, logit_cap=None, norm_epsilon=self.body.config.norm_epsilon)
        return output_logits(replace(target, params=params, config=config), hidden, live)


def cache_context(net: Speculator, states: Array, kept: Array, cache: Cache) -> tuple[Array, Cache]:
    """Caches the context of a block: each layer's keys and values come straight from the target's states.

    `kept`, [batch, nodes], marks the rows' next tokens. Returns the context too, [batch, nodes, hidden].
    """
    body = net.body
    context = net.normed(net.fused(states, kept), net.fuse_norm, kept)
    rows = MatmulInput(context.reshape(kept.size, -1), kept.ravel())
    entries = []
    for at, (block, layer) in enumerate(zip(body.config.blocks, body.params.layers, strict=True)):
        assert isinstance(block.mixer, Attention)
        run = layer_pass(body, layer, cache.layout.index_of(at), in_order(kept), cache)
        (_, keys, values), _ = project_heads(run, block.mixer, rows)
        entries.append(getattr(cache, kind_of(block.mixer)).entry(keys, values))
    return context, cache.commit(body.route, entries, kept)


def open_block(net: Speculator, latest: Array, root: Array, live: Array) -> Array:
    """A block's first states, [batch, guesses, hidden], from the latest context and the root's embedding.

    DFlash starts from the embeddings of the root and of mask tokens, and must learn to fetch both by attention.
    """
    assert net.lead is not None
    inputs = jnp.concatenate([latest, net.normed(root, jnp.ones(root.shape[-1], jnp.float32), live)], axis=-1)
    opened = matmul(net.body.route, MatmulInput(inputs, live), net.lead, net.body.dtype)
    return opened.reshape(len(root), -1, root.shape[-1])


def run_block(net: Speculator, x: Array, live: Array, cache: Cache) -> Array:
    """[batch, size, hidden] -> the same. Each place sees the cached context, and its block."""
    body = net.body
    batch, size, _ = x.shape
    states = x.reshape(-1, x.shape[-1])
    # A kernel may skip the keys after a node, unless there is room for earlier passes.
    pending = cache.layout.new_pending(batch, 2 * size)
    positions = cache.lengths[:, None] + jnp.arange(size)
    for at, (block, layer) in enumerate(zip(body.config.blocks, body.params.layers, strict=True)):
        seen = jnp.tri(size, 2 * size, 0 if at in net.variant.causal_layers else size, bool) & (
            jnp.arange(2 * size) < size
        )
        earlier = pending.entries[at], pending.size
        run = layer_pass(body, layer, cache.layout.index_of(at), live[:, None, None] & seen, cache, earlier, positions)
        states, _ = run_layer(run, block, states)
    return states.reshape(x.shape)


def run_eagle(
    net: Speculator, before: Array, embedded: Array, mask: Array, cache: Cache, pending: PendingEntries | None = None
) -> tuple[Array, list[KVEntry]]:
    """As `forward`, from the state before each token and the token's embedding, both [batch, nodes, hidden]."""
    (block,) = net.body.config.blocks
    (layer,) = net.body.params.layers
    live = mask.any(axis=-1)
    assert isinstance(block.mixer, Attention)
    run = layer_pass(net.body, layer, jnp.int32(0), mask, cache, pending and (pending.entries[0], pending.size))
    state = net.normed(before, net.fuse_norm, live)
    token = net.normed(embedded, net.embedding_norm if net.is_mtp else layer.attention_norm, live)
    both = jnp.concatenate([token, state], axis=-1).reshape(live.size, -1)
    if net.is_mtp:
        x, entry = attend(run, block.mixer, net.projected(both, run.live))
    else:
        residual = state if net.variant.normed_residual else before
        x, entry = attend(run, block.mixer, residual.reshape(live.size, -1), MatmulInput(both, run.live))
    return feed_forward(run, block, x).reshape(before.shape), [entry]


def in_order(kept: Array) -> Array:
    """The mask of a chain of the kept nodes."""
    return jnp.tri(kept.shape[1], dtype=bool) & kept[:, :, None] & kept[:, None, :]
