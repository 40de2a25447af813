"""The training loop. What a step does depends only on the seed, its number and the total, so it can resume."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinfer.errors import ModelError
from jaxinfer.progress import Progress
from jaxinfer.sharding import REPLICATED
from jaxinfer.train.objective import Labelled, Objective, describe, summary, validator
from jaxinfer.train.options import Training
from jaxinfer.train.resume import ResumeFolder

logger = logging.getLogger(__name__)


_ROWS = "rows"  # the mesh's axis
_WARM_UP_STEPS = 20
_SECONDS_PER_LINE = 30


@dataclass
class _Progress:
    """The step and time that a training has reached, saved with each checkpoint."""

    total: int | None  # steps; under a time budget, it is known only halfway
    step: int = 0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)  # since the last line of progress


def rate_at(step: int, total: int | None) -> float:
    """The learning rate as a fraction of its peak: a warm-up, the peak until halfway, then a linear fall to zero."""
    return min((step + 1) / _WARM_UP_STEPS, 1.0, 2 * (total - step) / total if total else 1.0)


def train(
    objective: Objective[Labelled],
    outputs: Sequence[Labelled],
    held_out: Sequence[Labelled],
    options: Training,
    seconds: float,
    resume_folder: ResumeFolder | None,
    progress: Progress,
) -> tuple[Any, dict[str, Any]]:
    """Runs the training loop. Returns the parameters, and a record of the steps, data and held-out scores.

    It takes the steps or the epochs of `options`, or else twice as many steps as fit in the first half of `seconds`.
    Without a `resume_folder`, it saves no checkpoints.
    """
    assert options.batch and options.learning_rate
    started = time.monotonic()
    mesh = options.mesh and Mesh(options.mesh.devices.ravel(), [_ROWS])
    replicated = mesh and NamedSharding(mesh, REPLICATED)
    fixed = jax.device_put(objective.fixed, replicated)
    update = _updater(objective, mesh)
    validate = validator(objective, held_out)

    state = jax.device_put(_first_state(objective), replicated)
    counters = _Progress(options.steps or _steps_for_epochs(objective, outputs, options))
    first_scores = validate(state.params, fixed)
    logger.info("Held out, before training: %s", describe(first_scores))
    if resume_folder and (restored := resume_folder.restore(state)):
        state = restored[0]
        counters = _Progress(**{field.name: restored[1][field.name] for field in fields(_Progress)})
        state = jax.device_put(state, replicated)
        logger.info("Going on from step %d", counters.step)

    started -= counters.seconds
    last_line_at = last_checkpoint_at = time.monotonic()
    for batch in _batches(objective, outputs, options.batch, options.seed, counters.step):
        rate = np.float32(options.learning_rate * rate_at(counters.step, counters.total))
        state, mean_loss = update(state, fixed, batch, rate)
        if not math.isfinite(loss := float(mean_loss)):
            raise ModelError(f"the loss is not finite at step {counters.step + 1}; lower --learning-rate")
        counters.step = counters.step + 1
        counters.seconds = time.monotonic() - started
        counters.losses.append(loss)
        if counters.total is None and counters.seconds > seconds / 2:
            counters.total = 2 * counters.step

        expected_steps = counters.total or max(round(counters.step * seconds / counters.seconds), 2 * counters.step)
        if counters.step in (1, counters.total) or time.monotonic() > last_line_at + _SECONDS_PER_LINE:
            total_text = counters.total or f"about {expected_steps}"
            logger.info("Step %d of %s: loss %.4f", counters.step, total_text, np.mean(counters.losses))
            last_line_at = time.monotonic()
            counters.losses = []
        if counters.step == counters.total:
            break
        if resume_folder and time.monotonic() > last_checkpoint_at + 60 * options.checkpoint_minutes:
            resume_folder.save(state, asdict(counters))
            logger.info("Held out, at step %d: %s", counters.step, describe(validate(state.params, fixed)))
            last_checkpoint_at = time.monotonic()
        progress(counters.step, expected_steps)

    if math.isfinite(seconds) and options.steps is None and counters.step < _WARM_UP_STEPS:
        logger.warning("The time allowed only %d steps, too few to learn much; raise --minutes", counters.step)
    scores = validate(state.params, fixed)
    progress(counters.step, counters.step)
    rows = itertools.islice(_rows(objective, outputs, options.seed), counters.step * options.batch)
    tokens_by_example = {id(output): len(output.tokens) for row in rows for output in row}
    record: dict[str, Any] = {
        "steps": counters.step,
        "examples": len(tokens_by_example),
        "tokens": sum(tokens_by_example.values()),
    }
    record |= {"held_out": summary(first_scores, scores), "seconds": time.monotonic() - started}
    return jax.device_get(state.params), record


def _first_state(objective: Objective[Any]) -> TrainState:
    rate = optax.inject_hyperparams(optax.scale_by_learning_rate, static_args="flip_sign")(learning_rate=0.0)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), objective.optimizer(), rate)
    return TrainState.create(apply_fn=None, params=objective.first_params(), tx=optimizer).replace(step=jnp.int32(0))


def _updater(objective: Objective[Any], mesh: Mesh | None) -> Callable[..., tuple[TrainState, Array]]:
    def sums(params: Any, fixed: Any, batch: Any) -> Any:
        on_device = jax.value_and_grad(objective.loss, has_aux=True)(params, fixed, batch)
        return jax.lax.psum(on_device, _ROWS) if mesh else on_device

    specs = REPLICATED, REPLICATED, PartitionSpec(_ROWS)
    run = jax.shard_map(sums, mesh=mesh, in_specs=specs, out_specs=REPLICATED, check_vma=False) if mesh else sums

    def update(state: TrainState, fixed: Any, batch: Any, rate: Array) -> tuple[TrainState, Array]:
        (total, count), gradients = run(state.params, fixed, batch)
        total, gradients = jax.tree.map(lambda summed: summed / jnp.maximum(count, 1), (total, gradients))
        state = state.replace(opt_state=optax.tree.set(state.opt_state, learning_rate=rate))
        # A loss can be finite where its gradients are not. Adding 0 * their norm makes the loss NaN then.
        return state.apply_gradients(grads=gradients), total + 0 * optax.tree.norm(gradients)

    return jax.jit(update, donate_argnames="state")


def _rows(objective: Objective[Labelled], outputs: Sequence[Labelled], seed: int) -> Iterator[list[Labelled]]:
    orders = (np.random.default_rng([seed, 1, epoch]).permutation(len(outputs)) for epoch in itertools.count())
    return objective.group(outputs[index] for order in orders for index in order)


def _steps_for_epochs(objective: Objective[Labelled], outputs: Sequence[Labelled], options: Training) -> int | None:
    """The fewest steps in which every example is seen that many times."""
    if options.epochs is None:
        return None
    assert options.batch
    remaining = dict.fromkeys(map(id, outputs), options.epochs)
    rows = _rows(objective, outputs, options.seed)
    count = 0
    while remaining:
        count += 1
        for example in map(id, next(rows)):
            if (times := remaining.pop(example, 1)) > 1:
                remaining[example] = times - 1
    return -(-count // options.batch)


def _batches(
    objective: Objective[Labelled], outputs: Sequence[Labelled], rows: int, seed: int, first_step: int
) -> Iterator[Any]:
    groups = itertools.islice(_rows(objective, outputs, seed), first_step * rows, None)
    for step in itertools.count(first_step):
        random = np.random.default_rng([seed, 2, step])
        batch_rows = [objective.row(group, random) for group in itertools.islice(groups, rows)]
        yield jax.tree.map(lambda *leaves: np.stack(leaves), *batch_rows)
