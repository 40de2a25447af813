"""What a drafter learns: low-rank factors for its layers' matrices, which are added to its weights for serving."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax

from jaxinfer.backends.reference.lora import Factors
from jaxinfer.decode.drafter import Drafter
from jaxinfer.errors import ModelError
from jaxinfer.loading.weight_update import add_factors
from jaxinfer.models.latent_up import JOINED
from jaxinfer.models.lora import adaptable_specs
from jaxinfer.models.model import Model
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.quant.arrays import Quantized
from jaxinfer.spec.cross_tokenizer import CrossTokenizerDrafter
from jaxinfer.spec.draft_model import ModelDrafter
from jaxinfer.spec.hidden_state import HiddenStateDrafter

Learnable = ModelDrafter | CrossTokenizerDrafter | HiddenStateDrafter

Adapter = Mapping[str, Factors]  # by the keys of `adapted_specs`; each matrix gains b @ a

# No gradient reaches an indexer, and a model does not hold latent attention's joined matrix.
_NOT_ADAPTED = ("index_qk", JOINED)

NEEDS_A_NETWORK = "--learn needs a draft model, a trained drafter or an MTP head; name one with --draft"


def as_learnable(drafter: Drafter) -> Learnable:
    """Returns the drafter, or raises with the reason why it cannot learn."""
    if not isinstance(drafter, Learnable):
        raise ModelError(NEEDS_A_NETWORK)
    network = network_of(drafter)
    for spec in adapted_specs(network).values():
        if not _keeps_small_changes(network.params.get(spec)):
            raise ModelError(
                f"the drafter's weights are {network.quant}, and rounding them would undo what it learns; "
                "--learn needs them in int8 or unquantized, see --draft-quant"
            )
    return drafter


def _keeps_small_changes(weight: Any) -> bool:
    if isinstance(weight, Quantized):
        return weight.format.name == "int8" and weight.order is None
    return isinstance(weight, jax.Array)


def network_of(drafter: Learnable) -> Model:
    return drafter.net.body if isinstance(drafter, HiddenStateDrafter) else drafter.model


def with_network(drafter: Learnable, network: Model) -> Learnable:
    if isinstance(drafter, HiddenStateDrafter):
        return replace(drafter, net=replace(drafter.net, body=network))
    return replace(drafter, model=network)


def adapted_specs(network: Model) -> dict[str, WeightSpec]:
    """The matrices that get factors, by key: those in the layers, but for experts, routers and `_NOT_ADAPTED`."""
    in_layers = (spec for spec in adaptable_specs(network.config) if spec.layer is not None)
    specs = (spec for spec in in_layers if not spec.exact and spec.field not in _NOT_ADAPTED)
    return {f"layers.{spec.layer}.{spec.field}": spec for spec in specs}


def fits(adapter: Adapter, network: Model) -> bool:
    shapes = {key: tuple(network.params.get(spec).shape) for key, spec in adapted_specs(network).items()}
    product_shapes = {key: (len(b), *a.shape[1:]) for key, (a, b) in adapter.items() if b.shape[1:] == a.shape[:1]}
    return product_shapes == shapes


def with_adapter(drafter: Learnable, adapter: Adapter, before_each_matrix: Callable[[], None]) -> Learnable:
    """Returns the drafter with the adapter added to its weights. Programs that were compiled for it still take it."""
    network = network_of(drafter)
    layers = list(network.params.layers)
    for key, spec in adapted_specs(network).items():
        assert spec.layer is not None
        before_each_matrix()
        weight: Any = add_factors(network.params.get(spec), adapter[key], network.route)
        layers[spec.layer] = replace(layers[spec.layer], **{spec.field: weight})
    return with_network(drafter, replace(network, params=replace(network.params, layers=tuple(layers))))
