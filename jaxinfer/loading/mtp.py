"""Loads a model's multi-token prediction (MTP) head as a drafter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxinfer.backends.weights import place
from jaxinfer.errors import ModelError
from jaxinfer.host import format_bytes
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.joining import join
from jaxinfer.loading.model import drafter_with_chosen_kernels
from jaxinfer.loading.mtp_weights import MtpWeights, read_mtp_weights
from jaxinfer.loading.storage import as_floats
from jaxinfer.memory import free_memory
from jaxinfer.models.decoder import BEFORE_FINAL_NORM
from jaxinfer.models.model import Model
from jaxinfer.models.speculator import Speculator, Variant
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import build_params, count_weights
from jaxinfer.quant.formats import FORMATS
from jaxinfer.spec.eagle import EagleDrafter
from jaxinfer.spec.hidden_state import HiddenStateDrafter


@dataclass(frozen=True)
class MtpSource:
    """An MTP head that has been checked against its model, and is not yet on the device."""

    weights: MtpWeights

    @classmethod
    def open(cls, info: CheckpointInfo, file: Path | None = None) -> "MtpSource":
        return cls(read_mtp_weights(info, file))

    def read(self, quant: str | None, target: Model, *, learns: bool = False) -> HiddenStateDrafter:
        """A head that is stored quantized stays so; but one that `learns` takes `quant`, except for its experts."""
        layer = self.weights.layer
        config = layer.config
        kind = FORMATS[quant] if quant else None
        weights = count_weights(config) - config.vocab_size * config.hidden_size
        needed = weights * (kind.bits if kind else 8 * jnp.dtype(target.dtype).itemsize) // 8
        if needed > (free := free_memory(target.placement.local_devices)):
            raise ModelError(f"the MTP head needs about {format_bytes(needed)}, and {format_bytes(free)} are free")

        def weight(spec: WeightSpec) -> Any:
            if spec.field == "embedding":
                return None  # it is the target's
            pieces = map(as_floats, layer.pieces(spec)) if learns and not spec.experts else layer.pieces(spec)
            return place(join(pieces, spec, kind, target.dtype), target.route)

        net = Speculator(
            Model(build_params(config, weight), config, target.route, target.dtype, (), config.vocab_size),
            fuse=place(self.weights.fuse.astype(target.dtype), target.route),
            fuse_norm=jnp.asarray(self.weights.state_norm),
            taps=(BEFORE_FINAL_NORM if config.streams else len(target.config.blocks),),
            embedding_norm=jnp.asarray(self.weights.embedding_norm),
            variant=Variant(normed_feedback=config.streams is None),
        )
        return drafter_with_chosen_kernels(EagleDrafter(net), target)
