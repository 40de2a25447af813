"""The one training loop. What a step does depends on the seed, its number and the total alone, so it can resume."""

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
from jaxinfer.loading.model import Progress
from jaxinfer.ops.placement import WHOLE
from jaxinfer.train.course import Course
from jaxinfer.train.exam import describe, examiner, summary
from jaxinfer.train.lessons import Lesson
from jaxinfer.train.options import Training
from jaxinfer.train.workshop import Workshop

logger = logging.getLogger(__name__)

_ROWS = "rows"  # the mesh's axis
_WARM_UP_STEPS = 20
_SECONDS_PER_LINE = 30


@dataclass
class _Notes:
    """What a checkpoint holds beside its arrays."""

    total: int | None  # steps; under a time budget, it is known only halfway
    step: int = 0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)  # since the last line of progress


def rate_at(step: int, total: int | None) -> float:
    """As a share of the peak, which lasts until halfway. It then falls to zero."""
    return min((step + 1) / _WARM_UP_STEPS, 1.0, 2 * (total - step) / total if total else 1.0)


def train(
    course: Course,
    lessons: Sequence[Lesson],
    held_out: Sequence[Lesson],
    options: Training,
    seconds: float,
    workshop: Workshop,
    progress: Progress,
) -> tuple[Any, dict[str, Any]]:
    """Takes `options.steps`, or twice those that fit half of `seconds`. Returns the parameters, and how it went."""
    assert options.batch and options.learning_rate
    started, mesh = time.monotonic(), options.mesh and Mesh(options.mesh.devices.ravel(), [_ROWS])
    everywhere = mesh and NamedSharding(mesh, WHOLE)
    fixed, update, examine = (
        jax.device_put(course.fixed, everywhere),
        _updater(course, mesh),
        examiner(course, held_out),
    )

    state, notes = jax.device_put(_first_state(course), everywhere), _Notes(options.steps)
    first_marks = examine(state.params, fixed)
    logger.info("Held out, before training: %s", describe(first_marks))
    if found := workshop.restore(state):
        state, notes = found[0], _Notes(**{one.name: found[1][one.name] for one in fields(_Notes)})
        state = jax.device_put(state, everywhere)
        logger.info("Going on from step %d", notes.step)

    started -= notes.seconds
    last_line = last_checkpoint = time.monotonic()
    for batch in _batches(course, lessons, options.batch, options.seed, notes.step):
        state, mean = update(state, fixed, batch, np.float32(options.learning_rate * rate_at(notes.step, notes.total)))
        if not math.isfinite(loss := float(mean)):
            raise ModelError(f"the loss is not finite at step {notes.step + 1}; lower --learning-rate")
        notes.step, notes.seconds, notes.losses = notes.step + 1, time.monotonic() - started, [*notes.losses, loss]
        if notes.total is None and notes.seconds > seconds / 2:
            notes.total = 2 * notes.step

        expected = notes.total or max(round(notes.step * seconds / notes.seconds), 2 * notes.step)
        if notes.step in (1, notes.total) or time.monotonic() > last_line + _SECONDS_PER_LINE:
            of = notes.total or f"about {expected}"
            logger.info("Step %d of %s: loss %.4f", notes.step, of, np.mean(notes.losses))
            last_line, notes.losses = time.monotonic(), []
        if notes.step == notes.total:
            break
        if time.monotonic() > last_checkpoint + 60 * options.checkpoint_minutes:
            workshop.save(state, asdict(notes))
            logger.info("Held out, at step %d: %s", notes.step, describe(examine(state.params, fixed)))
            last_checkpoint = time.monotonic()
        progress(notes.step, expected)

    if options.steps is None and notes.step < _WARM_UP_STEPS:
        logger.warning("The time allowed only %d steps, too few to learn much; raise --minutes", notes.step)
    marks = examine(state.params, fixed)
    progress(notes.step, notes.step)
    rows = itertools.islice(_rows(course, lessons, options.seed), notes.step * options.batch)
    used = {id(lesson): len(lesson.tokens) for row in rows for lesson in row}
    record: dict[str, Any] = {"steps": notes.step, "examples": len(used), "tokens": sum(used.values())}
    record |= {"held_out": summary(first_marks, marks), "seconds": time.monotonic() - started}
    return jax.device_get(state.params), record


def _first_state(course: Course) -> TrainState:
    rate = optax.inject_hyperparams(optax.scale_by_learning_rate, static_args="flip_sign")(learning_rate=0.0)
    steps = optax.chain(optax.clip_by_global_norm(1.0), course.optimizer(), rate)
    return TrainState.create(apply_fn=None, params=course.first_params(), tx=steps).replace(step=jnp.int32(0))


def _updater(course: Course, mesh: Mesh | None) -> Callable[..., tuple[TrainState, Array]]:
    def sums(params: Any, fixed: Any, batch: Any) -> Any:
        own = jax.value_and_grad(course.loss, has_aux=True)(params, fixed, batch)
        return jax.lax.psum(own, _ROWS) if mesh else own

    specs = WHOLE, WHOLE, PartitionSpec(_ROWS)
    shared = jax.shard_map(sums, mesh=mesh, in_specs=specs, out_specs=WHOLE, check_vma=False) if mesh else sums

    def update(state: TrainState, fixed: Any, batch: Any, rate: Array) -> tuple[TrainState, Array]:
        (total, count), gradients = shared(state.params, fixed, batch)
        total, gradients = jax.tree.map(lambda summed: summed / jnp.maximum(count, 1), (total, gradients))
        state = state.replace(opt_state=optax.tree.set(state.opt_state, learning_rate=rate))
        # A loss can be finite where its gradients are not.
        return state.apply_gradients(grads=gradients), total + 0 * optax.tree.norm(gradients)

    return jax.jit(update, donate_argnames="state")


def _rows(course: Course, lessons: Sequence[Lesson], seed: int) -> Iterator[list[Lesson]]:
    orders = (np.random.default_rng([seed, 1, epoch]).permutation(len(lessons)) for epoch in itertools.count())
    return course.group(lessons[at] for order in orders for at in order)


def _batches(course: Course, lessons: Sequence[Lesson], rows: int, seed: int, first_step: int) -> Iterator[Any]:
    groups = itertools.islice(_rows(course, lessons, seed), first_step * rows, None)
    for step in itertools.count(first_step):
        random = np.random.default_rng([seed, 2, step])
        made = [course.row(group, random) for group in itertools.islice(groups, rows)]
        yield jax.tree.map(lambda *each: np.stack(each), *made)
