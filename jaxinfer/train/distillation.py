"""Knowledge distillation of a whole model, which students and QAT share."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxinfer.backends.reference.layers import apply_soft_cap
from jaxinfer.backends.route import Route
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.model import read_tables
from jaxinfer.models.config import Config
from jaxinfer.models.decoder import forward, output_logits
from jaxinfer.models.layer import Nodes
from jaxinfer.models.model import Model
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import build_params
from jaxinfer.text.tokenizer import require_tokenizer
from jaxinfer.train.objective import Objective, Sums, compute_dtype, pack_rows
from jaxinfer.train.teacher import STATE_TYPE, TeacherOutput


class _Row(NamedTuple):
    """Examples packed end to end. Each field is [width, ...]."""

    tokens: Any
    firsts: Any  # where each token's example starts; past the row's end for padding
    following: Any  # -1 after an example's last token
    in_reply: Any  # whether the following token is part of the reply
    states: Any


class DistillationObjective(Objective[TeacherOutput]):
    """Trains a whole model to predict as its teacher does. Subclasses say how its weights arise."""

    def __init__(
        self, config: Config, teacher: CheckpointInfo, width: int, temperature: float, hard_share: float
    ) -> None:
        self.config = config
        self._width = width
        self._temperature = temperature
        self._hard_share = hard_share
        self._teacher = teacher.config
        count = min(config.vocab_size, teacher.config.vocab_size, require_tokenizer(teacher.source).size)
        self.fixed = {"teacher_head": read_tables(teacher)[1][:count].astype(compute_dtype())}

    @abstractmethod
    def weight(self, spec: WeightSpec, params: Any, fixed: Any) -> Array:
        """One weight in float32, as training sees it."""

    def final_weight(self, spec: WeightSpec, params: Any, fixed: Any) -> Array:
        """One weight as it will be stored."""
        return self.weight(spec, params, fixed)

    def optimizer(self) -> optax.GradientTransformation:
        # Families differ tenfold in the magnitude of their weights, so each step is relative to its weight's RMS.
        return optax.chain(optax.scale_by_adam(b2=0.99), optax.scale_by_param_block_rms())

    def group(self, outputs: Iterable[TeacherOutput]) -> Iterator[list[TeacherOutput]]:
        return pack_rows(outputs, self._width)

    def row(self, outputs: list[TeacherOutput], random: np.random.Generator) -> _Row:
        width = self._width
        start = 0
        tokens, firsts, following = (np.full(width, blank, np.int32) for blank in (0, width, -1))
        states = np.zeros((width, outputs[0].states.shape[1]), STATE_TYPE)
        row = _Row(tokens, firsts, following, np.zeros(width, bool), states)
        for output in outputs:
            positions = np.arange(len(output.tokens))
            in_reply = (positions + 1 >= output.reply_start) & (positions + 1 < len(positions))
            output_fields = (
                output.tokens,
                np.full(len(positions), start),
                np.append(output.tokens[1:], -1),
                in_reply,
                output.states,
            )
            for row_field, part in zip(row, output_fields, strict=True):
                row_field[start : start + len(part)] = part
            start += len(positions)
        return row

    def loss(self, params: Any, fixed: Any, batch: _Row) -> Sums:
        """Hinton et al., arXiv 1503.02531: KL from the teacher at a temperature, and cross-entropy with the text."""
        student, teacher = self._logits(lambda spec: self.weight(spec, params, fixed), fixed, batch)
        losses = self._temperature**2 * _divergence(teacher / self._temperature, student / self._temperature)
        if self._hard_share:
            labels = jnp.clip(batch.following, 0, student.shape[-1] - 1)
            cross_entropy = optax.losses.softmax_cross_entropy_with_integer_labels(student, labels)
            losses += self._hard_share * (cross_entropy - losses)
        return jnp.sum(losses, where=batch.following >= 0), jnp.sum(batch.following >= 0)

    def scores(self, params: Any, fixed: Any, batch: _Row) -> dict[str, Sums]:
        """KL and top-1 agreement on replies alone. A template's tokens are learned at once, and would flatter both."""
        student, teacher = self._logits(lambda spec: self.final_weight(spec, params, fixed), fixed, batch)
        by_token = {
            "KL": _divergence(teacher, student),
            "top-1 agreement": student.argmax(axis=-1) == teacher.argmax(axis=-1),
        }
        return {
            name: (jnp.sum(values, where=batch.in_reply), batch.in_reply.sum()) for name, values in by_token.items()
        }

    def _logits(self, weight: Any, fixed: Any, batch: _Row) -> tuple[Array, Array]:
        """Returns the student's logits and the teacher's. `weight` gives the student's weight for each spec."""
        dtype = compute_dtype()
        head = fixed["teacher_head"]
        rows, width = batch.tokens.shape
        params = build_params(self.config, lambda spec: weight(spec).astype("float32" if spec.is_float32 else dtype))
        model = Model(params, self.config, Route(), "float32", (), len(head))
        mask = jnp.tri(width, dtype=bool) & (jnp.arange(width) >= batch.firsts[..., None])
        nodes = Nodes(jnp.arange(width) - batch.firsts, mask.any(axis=-1), mask)
        hidden, _ = forward(model, batch.tokens, nodes, model.empty_cache(rows, 0))
        student_logits = output_logits(model, hidden, jnp.ones((rows, width), bool))[..., : len(head)]
        teacher_logits = jnp.einsum("rwh,vh->rwv", batch.states.astype(dtype), head, preferred_element_type=jnp.float32)
        return student_logits, apply_soft_cap(teacher_logits * self._teacher.logit_scale, self._teacher.logit_cap)


def default_rows() -> int:
    """The default batch size for each device: 1 on a CPU, to fit more steps in the time."""
    return 1 if jax.default_backend() == "cpu" else 4


def bytes_per_token(config: Config) -> int:
    """Estimates a step's memory per token: both models' logits and probabilities, and a few dozen states a layer."""
    return 4 * (4 * config.vocab_size + 32 * config.hidden_size * len(config.blocks))


def _divergence(reference: Array, logits: Array) -> Array:
    return optax.losses.kl_divergence_with_log_targets(jax.nn.log_softmax(logits), jax.nn.log_softmax(reference))
