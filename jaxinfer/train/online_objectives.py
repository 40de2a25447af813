"""The objectives of `--learn`: LoRA on a drafter's layers, trained on the target's recorded predictions."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxinfer.backends.reference.lora import Factors
from jaxinfer.backends.route import Route
from jaxinfer.decode.drafter import DraftState
from jaxinfer.kv_cache.cache import Cache
from jaxinfer.kv_cache.uncached import NoCache
from jaxinfer.learning.adapter import Adapter, Learnable, adapted_specs, network_of, with_network
from jaxinfer.learning.job import Job
from jaxinfer.learning.rounds import AGREEMENT, CROSS_ENTROPY
from jaxinfer.learning.samples import MAX_SAMPLE_TOKENS, Sample
from jaxinfer.models.config import Block
from jaxinfer.models.decoder import forward, output_logits
from jaxinfer.models.layer import Nodes
from jaxinfer.models.lora import Adapters
from jaxinfer.models.mixers.attention import Attention
from jaxinfer.models.mixers.sparse_attention import SparseAttention
from jaxinfer.models.speculator import cache_context, run_eagle
from jaxinfer.quant.arrays import Quantized
from jaxinfer.spec.block import BlockDrafter
from jaxinfer.spec.cross_tokenizer import CrossTokenizerDrafter
from jaxinfer.spec.hidden_state import HiddenStateDrafter, HiddenStateRow
from jaxinfer.spec.passes import HitCounts
from jaxinfer.train.anchors import AnchorRoute, at_anchors, pick_roots
from jaxinfer.train.objective import Objective, Sums, compute_dtype, pack_rows

_RANK = 32
_FIRST_A_SIZE = 0.04
_ADAPTER_SCALE = 8.0  # times the RMS of each matrix, as families differ tenfold in the magnitude of their weights
_GREEDY_LABEL_TEMPERATURE = 0.5  # a greedy target picks its favourite, and its near ties still teach something
_EAGLE_DEPTH = 3
_WEIGHT_PER_DEPTH = 0.8  # a guess counts only if the guesses before it are right


class Example(NamedTuple):
    """A sample in the drafter's own tokens. The labels at a position are for the token at that position."""

    tokens: np.ndarray  # [tokens]
    reply_start: int
    label_ids: np.ndarray  # [tokens, count]: rows of the drafter's head, the target's favourite first
    label_weights: np.ndarray  # [tokens, count]: 0 in the prompt, and for a token that the drafter cannot guess
    states: np.ndarray | None = None  # see `Sample`


class _Row(NamedTuple):
    inputs: Any  # what the objective's `logits` reads
    label_ids: Any  # [..., count], for each of the logits' positions
    label_weights: Any


class _Fixed(NamedTuple):
    drafter: Learnable
    scales: dict[str, Array]  # of each matrix's factor b


def objective_for(job: Job) -> "AdapterObjective":
    return _HeadObjective(job) if isinstance(job.drafter, HiddenStateDrafter) else _LanguageModelObjective(job)


class AdapterObjective(Objective[Example]):
    """Cross-entropy between the target's predictions and those of the drafter with an adapter."""

    def __init__(self, job: Job) -> None:
        self._first_adapter = job.adapter
        self._seed = job.seed
        self._network = network_of(job.drafter)
        self._specs = adapted_specs(self._network)
        drafter = jax.tree.map(_in_compute_dtype, job.drafter, is_leaf=lambda node: isinstance(node, Quantized))
        scales = {key: _ADAPTER_SCALE * _rms(self._network.params.get(spec)) for key, spec in self._specs.items()}
        self.fixed = _Fixed(drafter, scales)

    @abstractmethod
    def prepare(self, sample: Sample) -> Example: ...

    @abstractmethod
    def logits(self, params: Adapter, fixed: _Fixed, inputs: Any) -> Array:
        """The drafter's logits at the positions of a batch's labels."""

    def first_params(self) -> Adapter:
        if self._first_adapter:
            scales = self.fixed.scales
            return {key: Factors(jnp.array(a), b / scales[key]) for key, (a, b) in self._first_adapter.items()}
        random = np.random.default_rng(self._seed)
        params = {}
        for key, spec in self._specs.items():
            outputs, inputs = self._network.params.get(spec).shape
            a = _FIRST_A_SIZE * random.standard_normal((_RANK, inputs), np.float32)
            params[key] = Factors(jnp.array(a), jnp.zeros((outputs, _RANK), jnp.float32))
        return params

    def optimizer(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(b2=0.99)

    def adapter(self, params: Adapter, fixed: _Fixed) -> Adapter:
        """The factors whose products are added to the weights."""
        return {key: Factors(a, b * fixed.scales[key]) for key, (a, b) in params.items()}

    def adapted_drafter(self, params: Adapter, fixed: _Fixed, route: Route) -> Learnable:
        dtype = compute_dtype()
        factors = {
            self._specs[key]: Factors(a[None].astype(dtype), b[None].astype(dtype))
            for key, (a, b) in self.adapter(params, fixed).items()
        }
        network = network_of(fixed.drafter)
        adapters = Adapters.of(network.config, factors)
        return with_network(fixed.drafter, replace(network, route=route, dtype=dtype, adapters=adapters))

    def loss(self, params: Adapter, fixed: _Fixed, batch: _Row) -> Sums:
        return _cross_entropy(self.logits(params, fixed, batch.inputs), batch)

    def scores(self, params: Adapter, fixed: _Fixed, batch: _Row) -> dict[str, Sums]:
        logits = self.logits(params, fixed, batch.inputs)
        can_be_guessed = batch.label_weights[..., 0] > 0
        is_right = can_be_guessed & (logits.argmax(axis=-1) == batch.label_ids[..., 0])
        return {CROSS_ENTROPY: _cross_entropy(logits, batch), AGREEMENT: (is_right.sum(), can_be_guessed.sum())}


class _LanguageModelObjective(AdapterObjective):
    """For a draft model, with the target's tokenizer or another. A row holds several examples."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._vocabulary = job.drafter.vocabulary if isinstance(job.drafter, CrossTokenizerDrafter) else None
        self._width = min(MAX_SAMPLE_TOKENS, self._network.config.context_length)

    def prepare(self, sample: Sample) -> Example:
        """With another tokenizer, each token becomes its pieces, and its labels stand at the first of those pieces."""
        if self._vocabulary is None:
            pieces = sample.tokens
            starts = np.arange(len(pieces))
            label_pieces = sample.top_tokens
        else:
            counts = self._vocabulary.counts[sample.tokens]
            padded_pieces = self._vocabulary.pieces[sample.tokens]
            pieces = np.concatenate([row[:count] for row, count in zip(padded_pieces, counts, strict=True)])
            starts = np.cumsum(counts) - counts
            label_pieces = np.asarray(self._vocabulary.pieces[sample.top_tokens, 0])
        known_pieces = np.where(label_pieces < self._network.config.vocab_size, label_pieces, -1)
        reply_positions = starts[sample.reply_start :]
        label_ids, label_weights = _labels(sample, known_pieces, reply_positions, len(pieces))
        reply_start = int(reply_positions[0])
        # If the pieces overflow a row, the prompt loses its start, until it has only half of the row.
        first = max(min(len(pieces) - self._width, reply_start - self._width // 2), 0)
        kept = slice(first, first + self._width)
        return Example(pieces[kept], reply_start - first, label_ids[kept], label_weights[kept])

    def group(self, outputs: Iterable[Example]) -> Iterator[list[Example]]:
        return pack_rows(outputs, self._width)

    def row(self, outputs: list[Example], random: np.random.Generator) -> _Row:
        def joined(parts: Iterable[np.ndarray], padding: int = 0) -> np.ndarray:
            return _padded(np.concatenate(list(parts)), self._width, padding)

        tokens = joined(example.tokens for example in outputs)
        positions = joined((np.arange(len(example.tokens), dtype=np.int32) for example in outputs), padding=-1)
        # The logits at a position are for the next token. An example's first token has no labels.
        label_ids = joined(np.roll(example.label_ids, -1, axis=0) for example in outputs)
        label_weights = joined(np.roll(example.label_weights, -1, axis=0) for example in outputs)
        return _Row((tokens, positions), label_ids, label_weights)

    def logits(self, params: Adapter, fixed: _Fixed, inputs: Any) -> Array:
        tokens, positions = inputs
        model = network_of(self.adapted_drafter(params, fixed, Route()))
        live = positions >= 0
        tokens = jnp.minimum(tokens, model.config.vocab_size - 1)
        nodes = Nodes(jnp.maximum(positions, 0), live)
        hidden, _ = forward(model, tokens, nodes, NoCache(model.cache_layout, positions))
        return output_logits(model, hidden, live)


class _HeadObjective(AdapterObjective):
    """For a drafter that reads the target's states. A row holds one example, with guesses from each of its anchors."""

    def __init__(self, job: Job) -> None:
        assert isinstance(job.drafter, HiddenStateDrafter)
        super().__init__(replace(job, drafter=_with_full_attention(job.drafter)))
        self._depth = job.drafter.guesses if isinstance(job.drafter, BlockDrafter) else _EAGLE_DEPTH
        vocab_size = job.drafter.target.config.vocab_size
        vocabulary = job.drafter.net.vocabulary
        head_tokens = np.arange(vocab_size) if vocabulary is None else np.asarray(vocabulary)
        self._head_rows = np.full(vocab_size, -1, np.int32)  # of each token
        self._head_rows[head_tokens] = np.arange(len(head_tokens))

    def prepare(self, sample: Sample) -> Example:
        length = len(sample.tokens)
        labels = _labels(sample, self._head_rows[sample.top_tokens], np.arange(sample.reply_start, length), length)
        return Example(sample.tokens, sample.reply_start, *labels, sample.states)

    def group(self, outputs: Iterable[Example]) -> Iterator[list[Example]]:
        return ([example] for example in outputs)

    def row(self, outputs: list[Example], random: np.random.Generator) -> _Row:
        [example] = outputs
        assert example.states is not None
        roots = pick_roots(example.reply_start, len(example.tokens), random)
        depths = np.arange(self._depth)
        guessed = roots[:, None] + 1 + depths
        width = MAX_SAMPLE_TOKENS + self._depth
        depth_weights = (_WEIGHT_PER_DEPTH**depths).astype(np.float32)[:, None]
        inputs = _padded(example.tokens, width), _padded(example.states, MAX_SAMPLE_TOKENS), roots
        label_ids = _padded(example.label_ids, width)[guessed]
        return _Row(inputs, label_ids, _padded(example.label_weights, width)[guessed] * depth_weights)

    def logits(self, params: Adapter, fixed: _Fixed, inputs: Any) -> Array:
        """[rows, anchors, depth, the rows of the head], from the functions that inference uses."""
        tokens, states, roots = inputs
        drafter = self.adapted_drafter(params, fixed, AnchorRoute(len(tokens)))
        assert isinstance(drafter, HiddenStateDrafter)
        cache = drafter.net.body.empty_cache(len(tokens), MAX_SAMPLE_TOKENS)
        if isinstance(drafter, BlockDrafter):
            hidden = _block_outputs(drafter, tokens, states.astype(jnp.float32), roots, cache)
        else:
            hidden = _eagle_outputs(drafter, tokens, states.astype(jnp.float32), roots, cache)
        logits = drafter.net.logits(drafter.target, hidden, jnp.ones(hidden.shape[:2], bool))
        return logits.reshape(*roots.shape, self._depth, -1)


def _block_outputs(drafter: BlockDrafter, tokens: Array, states: Array, roots: Array, cache: Cache) -> Array:
    """[rows * anchors, guesses, hidden]."""
    context, cache = cache_context(drafter.net, states, jnp.ones(states.shape[:2], bool), cache)
    latest, cache = at_anchors(context, cache, roots)
    state = DraftState(rows=HiddenStateRow(latest, HitCounts.blank()), cache=cache)
    root_tokens = jnp.take_along_axis(tokens, roots, axis=1).ravel()
    return drafter.outputs(state, root_tokens, jnp.ones(roots.size, bool))


def _eagle_outputs(drafter: HiddenStateDrafter, tokens: Array, states: Array, roots: Array, cache: Cache) -> Array:
    """[rows * anchors, depth, hidden]. Past the first depth, the drafter reads its own outputs, as when it drafts."""
    net = drafter.net
    live = jnp.ones(states.shape[:2], bool)
    embedded = net.embed(drafter.target, tokens[:, 1:])  # the token after each position
    whole_rows = Nodes.chain(cache.lengths, live)
    outputs, entries = run_eagle(net, net.fuse_taps(states, live), embedded[:, : live.shape[1]], whole_rows, cache)
    latest, cache = at_anchors(outputs, cache.commit(net.body.route, entries, live), roots)

    hidden = latest[:, None]
    for depth in range(1, _EAGLE_DEPTH):
        path_live = jnp.ones((roots.size, depth), bool)
        positions = (roots[..., None] + jnp.arange(depth)).reshape(len(roots), -1, 1)
        path_embedded = jnp.take_along_axis(embedded, positions, axis=1).reshape(roots.size, depth, -1)
        path = Nodes.chain(cache.lengths, path_live)
        path_outputs, _ = run_eagle(net, net.feedback_states(hidden, path_live), path_embedded, path, cache)
        hidden = jnp.concatenate([latest[:, None], path_outputs], axis=1)
    return hidden


def _with_full_attention(drafter: HiddenStateDrafter) -> Learnable:
    """`AnchorRoute` has no sliding windows and no indexer. A sample is shorter than published drafters look back."""

    def with_full_attention(block: Block) -> Block:
        mixer = block.mixer.attention if isinstance(block.mixer, SparseAttention) else block.mixer
        return replace(block, mixer=replace(mixer, window=None)) if isinstance(mixer, Attention) else block

    body = drafter.net.body
    config = replace(body.config, blocks=tuple(map(with_full_attention, body.config.blocks)))
    return with_network(drafter, replace(body, config=config))


def _labels(sample: Sample, ids: np.ndarray, positions: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns an `Example`'s `label_ids` and `label_weights`, with the reply's labels at `positions`.

    `ids` are the sample's `top_tokens` as rows of the drafter's head, or -1 where that head has no row for a token.
    """
    temperature = _GREEDY_LABEL_TEMPERATURE if sample.is_greedy else 1.0
    odds = np.exp((sample.top_logprobs - sample.top_logprobs[:, :1]) / temperature)
    label_ids = np.zeros((length, ids.shape[1]), np.int32)
    label_weights = np.zeros(label_ids.shape, np.float32)
    label_ids[positions] = np.maximum(ids, 0)
    label_weights[positions] = odds / odds.sum(axis=1, keepdims=True) * (ids >= 0)
    return label_ids, label_weights


def _cross_entropy(logits: Array, batch: _Row) -> Sums:
    label_logits = jnp.take_along_axis(logits, batch.label_ids, axis=-1)
    losses = jax.nn.logsumexp(logits, axis=-1, keepdims=True) - label_logits
    return jnp.sum(losses * batch.label_weights), batch.label_weights.sum()


def _padded(array: np.ndarray, length: int, padding: int = 0) -> np.ndarray:
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1), constant_values=padding)


def _in_compute_dtype(weight: Any) -> Any:
    is_narrow_float = not isinstance(weight, Quantized) and weight.dtype in (jnp.bfloat16, jnp.float16)
    return weight.astype(compute_dtype()) if is_narrow_float else weight


@jax.jit
def _rms(weight: Array | Quantized) -> Array:
    values = weight.dequantize() if isinstance(weight, Quantized) else weight.astype(jnp.float32)
    return jnp.maximum(jnp.sqrt(jnp.mean(jnp.square(values))), 1e-6)
