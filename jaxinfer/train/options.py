"""The options of training."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from jaxinfer.errors import RequestError, check_count

if TYPE_CHECKING:
    from jax.sharding import Mesh

DEFAULT_MINUTES = 60.0
SHORTEST_WIDTH = 32


@dataclass(frozen=True, kw_only=True)
class Training:
    """The budget and settings of a training. None leaves a value to the kind of training.

    Args:
        minutes: the budget, the teacher's work included. By default an hour, or for `finetune` three `epochs`.
        steps: a budget that gives the same result on a faster or a slower day.
        epochs: the same, as a number of passes over the examples.
        learning_rate: at its peak. For a student and for QAT it is relative to each weight's RMS.
        batch: the rows of a step, over all devices.
        width: the tokens of a row. It grows to hold the longest example.
        reply_tokens: the most tokens that the teacher writes for a prompt.
        held_out: the examples that are kept for validation, but at most a fifth of all examples.
        seed: for the order of the examples, and for new weights.
        disk_gb: the most that the teacher's states take on disk.
        checkpoint_minutes: the time between checkpoints, each of which is validated.
        mesh: each of its devices takes a share of the rows. The devices must be on one host.
    """

    minutes: float | None = None
    steps: int | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    batch: int | None = None
    width: int = 512
    reply_tokens: int = 256
    held_out: int = 32
    seed: int = 0
    disk_gb: float = 20.0
    checkpoint_minutes: float = 5.0
    mesh: "Mesh | None" = None

    def __post_init__(self) -> None:
        if len(budgets := [name for name in ("minutes", "steps", "epochs") if getattr(self, name) is not None]) > 1:
            raise RequestError(f"give {budgets[0]} or {budgets[1]}, not both")
        for name in ("minutes", "learning_rate", "disk_gb", "checkpoint_minutes"):
            if self._is_given(name):
                check_positive(name, getattr(self, name))
        minimums = {
            "steps": 1,
            "epochs": 1,
            "batch": 1,
            "width": SHORTEST_WIDTH,
            "reply_tokens": 2,
            "held_out": 1,
            "seed": 0,
        }
        for name in filter(self._is_given, minimums):
            check_count(name, getattr(self, name), minimums[name])
        if self.mesh is not None and getattr(self.mesh, "is_multi_process", True):
            raise RequestError(f"mesh must come from jax.make_mesh and lie on one host, and is {self.mesh!r:.80}")
        if self.batch and self.batch % self.devices:
            raise RequestError(f"a batch of {self.batch} rows cannot be shared evenly by {self.devices} devices")

    @property
    def seconds(self) -> float:
        return math.inf if self.steps or self.epochs else 60 * (self.minutes or DEFAULT_MINUTES)

    @property
    def devices(self) -> int:
        return self.mesh.size if self.mesh else 1

    def _is_given(self, name: str) -> bool:
        """Whether the field needs checking. None counts as left out only where None is the default."""
        return getattr(self, name) is not None or getattr(Training, name) is not None


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise RequestError(f"{name} must be a positive number, not {value!r}")


def with_defaults(options: Training | None, learning_rate: float, rows_per_device: int, context: int) -> Training:
    """Fills in what the options leave to the kind of training."""
    if not isinstance(options, Training | None):
        raise RequestError(f"training must be a jaxinfer.Training, not {options!r:.80}")
    options = options or Training()
    return replace(
        options,
        learning_rate=options.learning_rate or learning_rate,
        batch=options.batch or rows_per_device * options.devices,
        width=min(options.width, context),
    )


def count_held_out(options: Training, examples: int) -> int:
    return max(1, min(options.held_out, examples // 5))
