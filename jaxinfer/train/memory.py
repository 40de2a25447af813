"""The memory that a training needs."""

from jaxinfer.errors import ModelError
from jaxinfer.host import format_bytes
from jaxinfer.memory import free_memory
from jaxinfer.train.options import Training

_BYTES_PER_WEIGHT = 20  # the weight, its gradient, Adam's two moments, and an update


def spare_memory(options: Training, trained_weights: int, bytes_per_token: int) -> int:
    """The bytes that a step leaves free on each device, which are negative if the step does not fit."""
    return _free(options) - trained_weights * _BYTES_PER_WEIGHT - _activation_bytes(options, bytes_per_token)


def check_memory(options: Training, trained_weights: int, bytes_per_token: int) -> None:
    if spare_memory(options, trained_weights, bytes_per_token) >= 0:
        return
    free = _free(options)
    weight_bytes = trained_weights * _BYTES_PER_WEIGHT
    row_advice = f"lower --batch or --width, or shorten the longest examples; a row has {options.width} tokens"
    advice = "train a smaller model" if weight_bytes > free else row_advice
    raise ModelError(
        f"each device needs {format_bytes(weight_bytes)} to train {trained_weights:,} weights, and about "
        f"{format_bytes(_activation_bytes(options, bytes_per_token))} for its rows, and {format_bytes(free)} are free; "
        f"{advice}"
    )


def _activation_bytes(options: Training, bytes_per_token: int) -> int:
    return (options.batch or 1) // options.devices * options.width * bytes_per_token


def _free(options: Training) -> int:
    return free_memory(options.mesh.local_devices if options.mesh else ())
