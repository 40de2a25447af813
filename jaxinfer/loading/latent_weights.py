"""Reads latent attention's two halves from their joined matrix, and back; see `models.latent_up`."""

import numpy as np

from jaxinfer.loading.storage import WeightReader
from jaxinfer.models.latent_up import HALVES, JOINED, cut_half, joined_spec, mixer_of
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import specs


def read_half(reader: WeightReader, spec: WeightSpec) -> np.ndarray:
    """Reads `key_up` or `value_up`. It gives floats, as groups cannot be transposed."""
    return cut_half(reader.floats(joined_spec(spec, reader.config)), spec, reader.config)


def stored_floats(reader: WeightReader, spec: WeightSpec) -> np.ndarray:
    """The weight for one of `stored_specs`."""
    if spec.field != JOINED:
        return reader.floats(spec)
    mixer = mixer_of(spec, reader.config)
    halves = [half for half in specs(reader.config) if half.layer == spec.layer and half.field in HALVES]
    keys, values = (reader.floats(half).reshape(mixer.heads, -1, half.shape[1]) for half in halves)
    return np.concatenate([keys.swapaxes(1, 2), values], axis=1).reshape(spec.shape)
