"""`generate`: prefill and the whole decoding loop, as one pure function."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxinfer.backends.reference.sampling import RunPlan, SamplingRule
from jaxinfer.decode.budget import Costs
from jaxinfer.decode.drafter import Drafter
from jaxinfer.decode.loop import LoopState, decode, prefill
from jaxinfer.decode.processors import Chain, LogitsProcessor, Processors, check_processors
from jaxinfer.decode.sequences import Penalties, Sequences, Status, check_context, check_token_ids
from jaxinfer.errors import RequestError
from jaxinfer.functional.arguments import (
    RowInterventions,
    as_token_matrix,
    batch_interventions,
    check_lora,
    is_concrete,
    prepare_lora,
)
from jaxinfer.models.hooks import BatchedIntervention
from jaxinfer.models.lora import Adapters, Lora
from jaxinfer.models.model import Model
from jaxinfer.sampling_params import as_processors, check_sampling_value, within_bounds
from jaxinfer.sharding import REPLICATED
from jaxinfer.spec import as_drafter


class Generation(NamedTuple):
    """What `generate` returns. Rows hold zeros past their length."""

    tokens: Array  # [batch, max_tokens]: the new tokens, a final end token included
    logprobs: Array  # [batch, max_tokens]: under the model, before penalties, temperature and filters
    lengths: Array  # [batch]
    stopped: Array  # bool [batch]: the row ended on an end token
    failed: Array  # bool [batch]: its logits or an intervention gave NaN, or a traced argument was out of bounds
    steps: Array  # [batch]: passes of the model after prefill
    sequences: Array  # [batch, width + max_tokens]: each prompt with its new tokens right after it, for `logits`
    generated: Array  # bool, of that shape: where the new tokens are


def generate(
    model: Model,
    tokens: ArrayLike,
    lengths: ArrayLike,
    *,
    key: Array | None = None,
    max_tokens: int = 64,
    temperature: ArrayLike | None = None,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    repetition_penalty: ArrayLike = 1.0,
    frequency_penalty: ArrayLike = 0.0,
    presence_penalty: ArrayLike = 0.0,
    draft: str | Model | Drafter = "auto",
    lora: Lora | None = None,
    logits_processors: Sequence[LogitsProcessor] = (),
    interventions: RowInterventions = (),
) -> Generation:
    """Continues a batch of prompts, speculatively, in one compiled program.

    Args:
        tokens: [batch, width], padded on the right with anything.
        lengths: [batch], the prompts' lengths.
        key: one PRNG key, or a key for each row.
        max_tokens: the most tokens to generate for each row. Static.
        temperature: 1 by default with a key, and 0 (greedy) without. It and the other sampling values
            mean what they do in `SamplingParams`. Each is a scalar or [batch], and may be traced.
        draft: "lookup" (which "auto" means here), "none", a smaller `Model` with the same tokenizer, or a `Drafter`.
        lora: an adapter for the model.
        logits_processors: static; see `SamplingParams`.
        interventions: one or more of `Intervention` for all the rows, or a list with a list for each row.
    """
    check_lora(model, lora)
    original_tokens = tokens
    tokens = as_token_matrix(tokens)
    lengths = jnp.asarray(lengths, jnp.int32)
    batch = len(tokens)
    if lengths.shape != (batch,):
        raise RequestError(f"lengths must have shape {[batch]}, not {list(lengths.shape)}")
    if is_concrete(tokens) and is_concrete(lengths):
        _check_prompts(model, np.asarray(original_tokens), np.asarray(lengths))
    check_sampling_value("max_tokens", max_tokens)
    chain = as_processors(logits_processors)
    check_processors(chain, model.unpadded_vocab_size, tokens.shape[1] + max_tokens)
    if temperature is None:
        temperature = 0.0 if key is None else 1.0
    if key is None and (not is_concrete(temperature) or np.any(temperature)):
        raise RequestError("sampling needs a key; pass key=jax.random.key(0), or leave the temperature out")

    def per_row(name: str, value: ArrayLike, dtype: type = jnp.float32) -> Array:
        if np.shape(value) not in ((), (batch,)):
            raise RequestError(f"{name} must be one value or {batch} of them, not {list(np.shape(value))}")
        if is_concrete(value):
            for number in np.ravel(value).tolist():
                check_sampling_value(name, number)
        return jnp.broadcast_to(jnp.asarray(value, dtype), batch)

    filters = per_row("top_k", top_k, jnp.int32), per_row("top_p", top_p), per_row("min_p", min_p)
    rule = SamplingRule(per_row("temperature", temperature), *filters, _row_seeds(key, batch))
    penalties = Penalties(
        per_row("repetition_penalty", repetition_penalty),
        per_row("frequency_penalty", frequency_penalty),
        per_row("presence_penalty", presence_penalty),
    )
    plan = None
    if model.route.traits.branches_wait_for_host:
        sampled = _may_differ(temperature, 0)
        penalized = any(map(_may_differ, (repetition_penalty, frequency_penalty, presence_penalty), (1, 0, 0)))
        plan = RunPlan(sampled, sampled and _may_differ(top_k, 0), sampled and _may_differ(top_p, 1), penalized)
    rows = _Rows(tokens, lengths, rule, penalties, batch_interventions(model, interventions, batch, lengths))
    return _jit_generate(model, lora, as_drafter(draft), rows, plan, chain, int(max_tokens))


class _Rows(NamedTuple):
    tokens: Array
    lengths: Array
    rule: SamplingRule
    penalties: Penalties
    interventions: tuple[BatchedIntervention, ...]


@functools.partial(jax.jit, static_argnames=["chain", "max_tokens"])
def _jit_generate(
    model: Model, lora: Lora | None, drafter: Drafter, rows: _Rows, plan: RunPlan | None, chain: Chain, max_tokens: int
) -> Generation:
    def shard(model: Model, adapters: Adapters | None, drafter: Drafter, rows: _Rows) -> Generation:
        program = functools.partial(_generate, model.with_adapters(adapters), drafter, plan, chain, max_tokens)
        return model.placement.by_replica(program, rows)

    model, adapters = prepare_lora(model, lora)
    return model.on_each_device(shard, *[REPLICATED] * 3)(adapters, drafter, rows)


def _generate(
    model: Model, drafter: Drafter, plan: RunPlan | None, chain: Chain, max_tokens: int, rows: _Rows
) -> Generation:
    tokens, lengths, rule, penalties, interventions = rows
    batch, width = tokens.shape
    config = model.config
    tokens = jnp.where(jnp.arange(width) < lengths[:, None], tokens, 0)
    valid = (lengths >= 1) & (lengths <= min(width, config.context_length - 1))
    valid &= jnp.all((tokens >= 0) & (tokens < config.vocab_size), axis=1)
    for name in ("temperature", "top_k", "top_p", "min_p"):
        valid &= within_bounds(name, getattr(rule, name))
    for name, values in penalties._asdict().items():
        valid &= within_bounds(f"{name}_penalty", values)
    buffer = jnp.pad(jnp.where(valid[:, None], tokens, 0), [(0, 0), (0, max_tokens)])
    sequences = Sequences.greedy(buffer, lengths, model.end_tokens).with_settings(rule=rule, penalties=penalties)
    sequences = sequences._replace(
        limits=jnp.minimum(lengths + max_tokens, config.context_length),
        status=jnp.where(valid, Status.RUNNING.value, Status.BROKEN.value).astype(jnp.int32),
        plan=plan,
        processors=Processors((chain,), jnp.ones(batch, jnp.int32)) if chain else None,
        interventions=interventions,
    )

    chunk = min(width, model.route.traits.prefill_chunks[-1])
    state = jax.lax.while_loop(
        lambda state: jnp.any(state.sequences.running & (state.sequences.lengths == lengths)),
        lambda state: prefill(model, drafter, state, chunk),
        LoopState.alone(model, drafter, sequences),
    )
    costs = Costs.assumed(model, drafter.timed_model(), batch)  # nothing can be timed inside the caller's jit
    sequences = decode(model, drafter, costs, state, max_tokens).sequences

    new_positions = lengths[:, None] + jnp.arange(max_tokens)
    positions = jnp.arange(width + max_tokens)
    return Generation(
        tokens=sequences.tokens_at(new_positions),
        logprobs=jnp.take_along_axis(sequences.logprobs, new_positions, axis=1, mode="clip"),
        lengths=sequences.lengths - lengths,
        stopped=sequences.status == Status.STOPPED.value,
        failed=sequences.failed,
        steps=sequences.steps,
        sequences=sequences.tokens,
        generated=(positions >= lengths[:, None]) & (positions < sequences.lengths[:, None]),
    )


def _may_differ(value: ArrayLike, neutral: float) -> bool:
    return not is_concrete(value) or bool(np.any(np.asarray(value) != neutral))


def _check_prompts(model: Model, tokens: np.ndarray, lengths: np.ndarray) -> None:
    for row, length in zip(tokens, lengths.tolist(), strict=True):
        if not 1 <= length <= len(row):
            raise RequestError(f"a prompt's length must be from 1 to the width of tokens, {len(row)}, not {length}")
        check_context(length, model.config.context_length, new_tokens=1)
        check_token_ids(row[:length], model.config.vocab_size)


def _row_seeds(key: Array | None, batch: int) -> Array:
    if key is None:
        return jnp.zeros((batch, 2), jnp.uint32)
    if not isinstance(key, jax.Array | np.ndarray):
        raise RequestError(f"key must come from jax.random.key, and is {key!r:.80}")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key.shape not in ((), (batch,)):
        raise RequestError(f"key must be one key or {batch} of them, not {list(key.shape)}")
    keys = key if key.shape else jax.random.split(key, batch)
    return jax.vmap(lambda row_key: jax.random.bits(row_key, (2,), jnp.uint32))(keys)
