"""A model's shape, in terms that all families share."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxinfer.backends.reference.layers import SILU, GatedActivation


@dataclass(frozen=True)
class Rope:
    """The frequencies of a layer's rotary position embedding."""

    frequencies: tuple[float, ...]  # radians a position, for each pair of dimensions that turns
    magnitude: float = 1.0


@dataclass(frozen=True)
class Attention:
    """The shape and options of an attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope
    window: int | None = None  # a model has one size of window
    qkv_bias: bool = False
    out_bias: bool = False
    normed: bool = False  # each query and key has an RMS norm
    gated: bool = False  # each query is followed by a gate for its head's output
    sinks: bool = False
    normed_across_heads: bool = False  # a token's queries share one RMS norm, and its keys another
    normed_values: bool = False  # each value has an RMS norm with no gain
    # With "qk", values are the keys before their norm and RoPE. With "q", the layer has no cache of its own, and reads
    # the keys and values of the last layer of its kind that has. Such layers come after all the others.
    projections: Literal["qkv", "qk", "q"] = "qkv"

    def shard(self, shards: int) -> "Attention":
        """One device's heads. With more shards than KV heads, several hold the same one."""
        return replace(self, heads=self.heads // shards, kv_heads=max(1, self.kv_heads // shards))


@dataclass(frozen=True)
class DeltaNet:
    """The shape of a Gated DeltaNet (linear attention) layer."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int  # of its convolution

    def shard(self, shards: int) -> "DeltaNet":
        return replace(self, heads=self.heads // shards, key_heads=max(1, self.key_heads // shards))


@dataclass(frozen=True)
class Experts:
    """The shape and options of a mixture-of-experts layer."""

    total: int
    picks: int  # for each token
    size: int
    normalized: bool = True  # the picks' weights add up to 1
    biased: bool = False
    interleaved: bool = False  # an expert's gate and up rows alternate
    sandwiched: bool = False  # they, their router and the MLP beside them have norms of their own, as in Gemma 4

    def fraction_read(self, tokens: Any) -> Any:
        """How much of their weights that many tokens touch, if each picks at random."""
        return 1 - (1 - self.picks / self.total) ** tokens


@dataclass(frozen=True)
class Block:
    """One decoder layer: attention or Gated DeltaNet, and then an MLP, experts, or both."""

    mixer: Attention | DeltaNet
    mlp_size: int  # beside experts it is the shared one's, which the router gates unless they are sandwiched
    experts: Experts | None = None
    gate: GatedActivation = SILU
    norms: Literal["before", "after", "both"] = "before"  # on the inputs of both halves, or on their outputs
    input_size: int = 0  # of its per-layer embedding, if tokens have one for each layer
    scaled: bool = False  # its output is multiplied by a learned number

    def __str__(self) -> str:
        mixer = self.mixer
        experts = self.experts
        if isinstance(mixer, Attention):
            window = f", window {mixer.window}" if mixer.window else ""
            first = f"attention ({mixer.heads} heads of {mixer.head_size}, {mixer.kv_heads} for keys{window})"
        else:
            first = f"Gated DeltaNet ({mixer.heads} heads of {mixer.key_size} x {mixer.value_size})"
        parts = [first]
        if self.mlp_size:
            parts.append(f"MLP ({self.mlp_size})")
        if experts:
            parts.append(f"{experts.picks} of {experts.total} experts ({experts.size})")
        return " + ".join(parts)

    @property
    def shares_kv(self) -> bool:
        return isinstance(self.mixer, Attention) and self.mixer.projections == "q"


@dataclass(frozen=True, repr=False)
class Config:
    """A model's architecture, read from its config.json."""

    vocab_size: int
    hidden_size: int
    context_length: int
    norm_epsilon: float
    tied_head: bool
    blocks: tuple[Block, ...]
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # soft-capping keeps the logits below it
    longest_context: int | None = None  # what `max_model_len` can raise the context to, if that is more
    state_scale: float = 1.0  # transformers' hidden states are ours times this

    @property
    def experts(self) -> Experts | None:
        """The layers that have any have the same."""
        return next((block.experts for block in self.blocks if block.experts), None)

    @property
    def without_context(self) -> "Config":
        """For comparing architectures, whatever `max_model_len` each was loaded with."""
        return replace(self, context_length=0, longest_context=None)

    def __repr__(self) -> str:
        """Caches on disk are keyed by this, so it ends in a digest of everything that it leaves out."""
        digest = hashlib.sha256(repr(vars(self)).encode()).hexdigest()[:16]
        sizes = f"vocab_size={self.vocab_size}, hidden_size={self.hidden_size}, context_length={self.context_length}"
        layers = "".join(f"  {count} x {block}\n" for block, count in Counter(map(str, self.blocks)).items())
        return f"Config(\n  {sizes}, tied_head={self.tied_head}\n{layers}  digest={digest})"
