"""A model's shape, in terms that all families share."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxinfer.backends.reference.layers import SILU, GatedActivation
from jaxinfer.digests import digest
from jaxinfer.kv_cache.pool import PoolLayout
from jaxinfer.models.hyper_connections import Streams
from jaxinfer.models.mixers.base import Mixer
from jaxinfer.models.ngrams import Ngrams


@dataclass(frozen=True)
class Router:
    """How a router like DeepSeek's departs from a plain softmax and top-k."""

    sigmoid: bool = False  # an expert's score is the sigmoid of its logit
    choice_bias: bool = False  # see `Layer.choice_bias`
    groups: int = 1  # of consecutive experts
    picked_groups: int = 1  # a token picks its experts from its best groups
    scale: float = 1.0  # of the picks' weights
    epsilon: float = 1e-20  # added to the sum of the picks' sigmoids, if they are normalized


@dataclass(frozen=True)
class Experts:
    """The shape and options of a mixture-of-experts layer."""

    total: int  # experts in the layer
    picks: int  # experts per token (top-k)
    size: int  # the width of each expert's MLP
    normalized: bool = True  # the picks' weights add up to 1
    biased: bool = False
    interleaved: bool = False  # an expert's gate and up rows alternate
    sandwiched: bool = False  # as in Gemma 4: the experts, the router and the shared MLP each have their own norms
    gates_shared: bool = False  # the router has a row that gates the shared expert
    router: Router = Router()
    latent_size: int = 0  # if set, the experts' inputs and outputs are this wide, and not as wide as the hidden state

    def fraction_read(self, tokens: Any) -> Any:
        """The expected fraction of the experts' weights that `tokens` tokens read, if each token picks at random."""
        return 1 - (1 - self.picks / self.total) ** tokens


@dataclass(frozen=True)
class Block:
    """One decoder layer: a mixer, such as attention, and then an MLP, experts, both or neither."""

    mixer: Mixer
    mlp_size: int  # in an MoE layer, the shared expert's size
    experts: Experts | None = None
    gate: GatedActivation = SILU
    norms: Literal["before", "after", "both"] = "before"  # on the inputs of both halves, or on their outputs
    input_size: int = 0  # the size of a token's per-layer embedding, or 0 if the model has none
    scaled: bool = False  # the layer's output is multiplied by a learned scalar
    activation: str | None = None  # a name in `ACTIVATIONS`, which takes the place of `gate`
    biased: bool = False  # the MLP has biases
    streams: Streams | None = None  # hyper-connections, which take the place of the norms and the residual
    ngrams: Ngrams | None = None  # they are added before the mixer

    @property
    def histories(self) -> dict[str, PoolLayout]:
        return {**self.mixer.histories, **(self.ngrams.histories if self.ngrams else {})}

    @property
    def has_feed_forward(self) -> bool:
        return bool(self.mlp_size or self.experts)

    def __str__(self) -> str:
        experts = self.experts
        parts = [str(self.mixer)]
        if self.ngrams:
            parts.insert(0, "n-gram embeddings")
        if self.mlp_size:
            parts.append(f"MLP ({self.mlp_size})")
        if experts:
            parts.append(f"{experts.picks} of {experts.total} experts ({experts.size})")
        return " + ".join(parts)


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
    scales_input_embeddings: bool = False  # transformers applies that scale to `inputs_embeds`, and not in the lookup
    logit_scale: float = 1.0
    logit_cap: float | None = None  # soft-capping keeps the logits below this value
    longest_context: int | None = None  # what `max_model_len` can raise the context to, if above `context_length`
    state_scale: float = 1.0  # transformers' hidden states are ours times this
    learned_positions: int = 0  # the rows of a table of position embeddings, if the model has one
    layer_norms: bool = False  # the norms before the mixers, the MLPs and the head are layer norms, with biases

    @property
    def experts(self) -> Experts | None:
        """The experts' shape and options, which are the same in every MoE layer. None for a dense model."""
        return next((block.experts for block in self.blocks if block.experts), None)

    @property
    def streams(self) -> Streams | None:
        """The shape of the hyper-connections, which is the same in every layer."""
        return self.blocks[0].streams

    @property
    def state_size(self) -> int:
        """The width of the states between the layers."""
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @property
    def ngrams(self) -> dict[int, Ngrams]:
        """By layer."""
        return {layer: block.ngrams for layer, block in enumerate(self.blocks) if block.ngrams}

    @property
    def without_context(self) -> "Config":
        """This config with its context lengths cleared, to compare architectures regardless of `max_model_len`."""
        return replace(self, context_length=0, longest_context=None)

    def __repr__(self) -> str:
        """A summary that ends in a digest of all the fields, because caches on disk are keyed by this string."""
        sizes = f"vocab_size={self.vocab_size}, hidden_size={self.hidden_size}, context_length={self.context_length}"
        layers = "".join(f"  {count} x {block}\n" for block, count in Counter(map(str, self.blocks)).items())
        return f"Config(\n  {sizes}, tied_head={self.tied_head}\n{layers}  digest={digest(vars(self))})"
