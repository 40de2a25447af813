"""Trains a block drafter on its target's replies and hidden states."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.linen import initializers
from jax import Array

from jaxinfer.backends.reference.layers import apply_soft_cap
from jaxinfer.defaults import DEFAULT_DRAFTER_LAYERS, DEFAULT_GUESSES
from jaxinfer.errors import check_count
from jaxinfer.hub import open_source
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.model import read_tables
from jaxinfer.loading.speculator import build_speculator, parts_of, write_drafter
from jaxinfer.loading.speculator_config import BLOCK_TYPE, MAX_GUESSES, read_speculator_config
from jaxinfer.models.config import Config
from jaxinfer.models.decoder import output_logits
from jaxinfer.models.speculator import cache_context, initial_block_states, run_block
from jaxinfer.progress import Stages
from jaxinfer.train.anchors import AnchorRoute, at_anchors, pick_roots
from jaxinfer.train.objective import Objective, Sums, compute_dtype
from jaxinfer.train.options import Training
from jaxinfer.train.run import TrainingPlan, run_training
from jaxinfer.train.teacher import Teacher, TeacherOutput

_HEAD_SIZE = 64
_COVERAGE = 0.99  # the head has the tokens that make up this share of the replies
_VOCABULARY_STEP = 256
_LABEL_TEMPERATURE = 0.5  # the target mostly picks its favourite
_LEAST_WEIGHT = 0.25  # of a wrong guess; see `loss`
_FIRST_LOGIT_SIZE = 2.0
_SAMPLED_OUTPUTS = 64


def distill_drafter(
    model: str | PathLike[str],
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    guesses: int = DEFAULT_GUESSES,
    layers: int = DEFAULT_DRAFTER_LAYERS,
    teacher_quant: str | None = None,
    training: Training | None = None,
    overwrite: bool = False,
    route: str = "auto",
    progress: Stages | None = None,
) -> dict[str, Any]:
    """Trains a drafter that `LLM(model, draft=out)` uses. Returns the record of how it was made.

    Args:
        model: the target: a Hugging Face repository or a folder.
        data: a file of prompts like those that the drafter will serve. The target writes the replies.
        out: the folder to write. If the call is interrupted, the same call goes on from its last checkpoint.
        guesses: the tokens that one pass proposes.
        layers: the drafter's number of layers.
        teacher_quant: as `quant` in `LLM`, for the target while it teaches.
        training: the budget, and other settings of the loop.
        overwrite: allows replacing a checkpoint at `out`, and dropping an unfinished training with other settings.
        route: which kernels run the target.
        progress: called with the name of a stage, the work done in it, and its total.
    """
    check_count("guesses", guesses, 1, MAX_GUESSES)
    check_count("layers", layers, 1)
    target = CheckpointInfo.read(open_source(model))
    raw_config = drafter_config_for(target.config, guesses, layers)
    config = read_speculator_config("block", raw_config, target.config)
    plan = TrainingPlan(
        Teacher(target, teacher_quant, route, config.taps),
        functools.partial(DrafterObjective, target, raw_config),
        {"guesses": guesses, "layers": layers},
        trained_weights=sum(math.prod(part.spec.shape) for part in parts_of(config, target.config)),
        learning_rate=0.9 / config.body.hidden_size,
        rows_per_device=4,
        prompts_only=True,
        kind="drafter",
    )
    with run_training(plan, data, out, training, overwrite, progress) as (folder, objective, params, record):
        write_drafter(folder, objective.raw, target.config, objective.weights(params, objective.fixed), record)
    return record


def drafter_config_for(target: Config, guesses: int, layers: int) -> dict[str, Any]:
    """The config.json of a drafter for this target."""
    target_layers = len(target.blocks)
    heads = max(1, target.hidden_size // _HEAD_SIZE)
    return {
        "model_type": BLOCK_TYPE,
        "guesses": guesses,
        "taps": sorted({target_layers // 10, 2 * target_layers // 3, target_layers}),
        "num_target_layers": target_layers,
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": 2 * target.hidden_size,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // max(group for group in (1, 2, 3, 4) if heads % group == 0),
        "head_dim": _HEAD_SIZE,
        "rope_theta": 100_000,
        "rms_norm_eps": 1e-6,
    }


class _Row(NamedTuple):
    """One example, with the positions from which the drafter guesses."""

    states: Any  # [width, taps * hidden]
    roots: Any  # [anchors]: the anchors' positions
    embedded: Any  # [anchors, hidden]
    answers: Any  # [anchors, guesses]: the head's row for each token that followed; -1 if the head lacks that token
    asked: Any  # bool [anchors, guesses]: the reply goes on that far


class DrafterObjective(Objective[TeacherOutput]):
    """Trains a block drafter to predict the target's next few tokens from its hidden states."""

    def __init__(
        self, target: CheckpointInfo, raw: Mapping[str, Any], outputs: Sequence[TeacherOutput], options: Training
    ) -> None:
        vocabulary = _common_tokens(outputs, target.config.vocab_size)
        self.raw = {**raw, "draft_vocab_size": len(vocabulary)}
        self._config = read_speculator_config("block", self.raw, target.config)
        self._target = target.config
        self._seed = options.seed
        self._width = max(len(output.tokens) for output in outputs)
        self._embedding, head = read_tables(target)
        self._head_rows = np.full(target.config.vocab_size, -1, np.int32)
        self._head_rows[vocabulary] = np.arange(len(vocabulary))
        head = head[vocabulary].astype(np.float32)
        self.fixed = {"head": head, "vocabulary": vocabulary, "input_scales": 1 / _state_rms(outputs)}

    def first_params(self) -> dict[str, Array]:
        init = initializers.lecun_normal(in_axis=-1, out_axis=-2)
        params = {}
        key = jax.random.key(self._seed)
        for index, part in enumerate(parts_of(self._config, self._target)):
            shape = part.spec.shape
            params[part.key] = init(jax.random.fold_in(key, index), shape) if part.spec.inputs else jnp.ones(shape)
        head = self.fixed["head"]
        params["final_norm"] *= _FIRST_LOGIT_SIZE / np.linalg.norm(head - head.mean(axis=0), axis=1).mean()
        return params

    def optimizer(self) -> optax.GradientTransformation:
        matrix_mask = functools.partial(jax.tree.map, lambda weight: weight.ndim == 2)
        return optax.chain(optax.scale_by_adam(b2=0.98), optax.add_decayed_weights(0.1, matrix_mask))

    def weights(self, params: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
        """The weights for `build_speculator`. `fuse` is learned as if the target's states all had an RMS of 1."""
        return {**params, **fixed, "fuse": params["fuse"] * fixed["input_scales"]}

    def group(self, outputs: Iterable[TeacherOutput]) -> Iterator[list[TeacherOutput]]:
        return ([output] for output in outputs)

    def row(self, outputs: list[TeacherOutput], random: np.random.Generator) -> _Row:
        ((tokens, reply_start, states),) = outputs
        roots = pick_roots(reply_start, len(tokens), random)
        positions = roots[:, None] + 1 + np.arange(self._config.guesses)
        width = max(self._width, len(states))  # a held-out example may be longer
        padded = np.pad(states, [(0, width - len(states)), (0, 0)])
        answers = self._head_rows[tokens.take(positions, mode="clip")]
        return _Row(padded, roots, self._embedding[tokens[roots]].astype(np.float32), answers, positions < len(tokens))

    def logits(self, params: Any, fixed: Any, batch: _Row) -> Array:
        """The drafter's logits, [rows, anchors, guesses, draft vocab], from the functions that inference uses."""
        dtype = compute_dtype()
        rows, width, _ = batch.states.shape
        weights = jax.tree.map(
            lambda weight: weight.astype(dtype) if weight.ndim == 2 else weight, self.weights(params, fixed)
        )
        net = build_speculator(self._config, weights, AnchorRoute(rows), dtype)
        all_live = jnp.ones((rows, width), bool)
        empty_cache = net.body.empty_cache(rows, width)
        context, cache = cache_context(net, batch.states.astype(jnp.float32), all_live, empty_cache)

        latest, cache = at_anchors(context, cache, batch.roots)
        live = jnp.ones(batch.roots.size, bool)
        hidden = run_block(
            net, initial_block_states(net, latest, batch.embedded.reshape(latest.shape), live), live, cache
        )
        return output_logits(net.body, hidden, jnp.ones(hidden.shape[:2], bool)).reshape(*batch.answers.shape, -1)

    def loss(self, params: Any, fixed: Any, batch: _Row) -> Sums:
        """Cross-entropy with the target's distribution. A guess weighs less if earlier guesses are likely wrong."""
        logprobs = jax.nn.log_softmax(self.logits(params, fixed, batch))
        positions = batch.roots[..., None] + jnp.arange(self._config.guesses)
        states = batch.states[..., -self._target.hidden_size :].astype(jnp.float32)
        states = states.at[jnp.arange(len(states))[:, None, None], positions].get(mode="clip")
        target_logits = apply_soft_cap(states * self._target.logit_scale @ fixed["head"].T, self._target.logit_cap)
        labels = jax.nn.softmax(target_logits / _LABEL_TEMPERATURE)

        in_vocabulary = batch.answers >= 0
        chances = jnp.exp(jnp.take_along_axis(jax.lax.stop_gradient(logprobs), batch.answers[..., None], axis=-1))
        path_weights = _LEAST_WEIGHT + (1 - _LEAST_WEIGHT) * chances[..., 0] * in_vocabulary
        weights = jnp.cumprod(path_weights, axis=-1) / path_weights * (batch.asked & in_vocabulary)
        return -jnp.sum(weights * jnp.sum(labels * logprobs, axis=-1)), weights.sum()

    def scores(self, params: Any, fixed: Any, batch: _Row) -> dict[str, Sums]:
        """For each depth, how often the drafter's top guesses are all right up to that depth."""
        right = jnp.cumprod(self.logits(params, fixed, batch).argmax(axis=-1) == batch.answers, axis=-1) * batch.asked
        depths = range(self._config.guesses)
        return {
            f"accepted to depth {index + 1}": (right[..., index].sum(), batch.asked[..., index].sum())
            for index in depths
        }


def _common_tokens(outputs: Sequence[TeacherOutput], vocab_size: int) -> np.ndarray:
    """The drafter's vocabulary: the commonest tokens that cover `_COVERAGE` of the replies, in order of id."""
    counts = np.bincount(
        np.concatenate([output.tokens[output.reply_start :] for output in outputs]), minlength=vocab_size
    )
    ranked = np.argsort(-counts, kind="stable")
    size = np.searchsorted(np.cumsum(counts[ranked]), _COVERAGE * counts.sum()) + 1
    return np.sort(ranked[: size + -size % _VOCABULARY_STEP]).astype(np.int32)


def _state_rms(outputs: Sequence[TeacherOutput]) -> np.ndarray:
    """The RMS of each hidden dimension, over replies only. A text's first token can be a thousand times as large."""
    states = np.concatenate([output.states[output.reply_start :] for output in outputs[:_SAMPLED_OUTPUTS]]).astype(
        np.float32
    )
    rms = np.sqrt(np.mean(np.square(states), axis=0))
    return np.maximum(rms, 1e-4 * np.median(rms) + 1e-20)
