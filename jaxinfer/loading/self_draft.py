"""Rounds a loaded model to the four-bit copy that drafts for it."""

from dataclasses import replace
from typing import Any

import jax

from jaxinfer.backends.weights import place
from jaxinfer.loading.model import with_chosen_kernels
from jaxinfer.models.model import Model
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import build_params, specs
from jaxinfer.quant.arrays import quantized_bytes
from jaxinfer.quant.formats import INT4
from jaxinfer.quant.rounding import round_to_nearest

_QUICK_INT4 = replace(INT4, trials=(0.93,))  # searching for each group's scale would take several times as long


def can_draft_for_itself(is_quantized: bool, mesh: object) -> bool:
    """Whether a model can use a four-bit copy of itself as its drafter: only if unquantized, and not on a mesh.

    On a mesh, the copy would have to be split as the cache is, and a drafter runs whole on each device.
    """
    return not is_quantized and mesh is None


def four_bit_copy_bytes(target: Model) -> int:
    """What `four_bit_copy` adds to the memory in use."""
    matrix_shapes = [spec.shape for spec in specs(target.config) if spec.layer is not None and spec.format(INT4)]
    head = target.config.vocab_size, target.config.hidden_size
    return sum(quantized_bytes(INT4, *shape) for shape in [*matrix_shapes, head])


def four_bit_copy(target: Model) -> Model:
    """Rounds the layers' matrices and the head. The embedding and the small weights stay the target's own arrays."""

    def to_int4(weight: Any) -> Any:
        return place(jax.device_get(replace(round_to_nearest(weight, _QUICK_INT4), format=INT4)), target.route)

    def take(spec: WeightSpec) -> Any:
        weight = target.params.get(spec)
        return to_int4(weight) if spec.layer is not None and spec.format(INT4) else weight

    params = replace(build_params(target.config, take), head=to_int4(target.head))
    return with_chosen_kernels(replace(target, params=params))
