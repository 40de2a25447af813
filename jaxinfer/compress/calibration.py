"""Calibrated quantization, a layer at a time.

The calibration text goes through the model once. Each matrix is quantized at the moment when its inputs
are known, and then used, so later matrices see the errors of earlier matrices. Only one layer at a time is in memory
unquantized.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.backends.reference.layers import ExpertPicks, GatedActivation, MatmulInput
from jaxinfer.backends.route import Route
from jaxinfer.backends.weights import matmul, place
from jaxinfer.compress.gptq import gptq_round
from jaxinfer.compress.scaling import awq_factors, energies, smoothing_factors
from jaxinfer.kv_cache.cache import Cache, CacheLayout
from jaxinfer.kv_cache.pool import PoolLayout
from jaxinfer.models.config import Block, Config
from jaxinfer.models.decoder import embed, ngram_rows, run_layer
from jaxinfer.models.layer import LayerContext, Nodes, histories_of
from jaxinfer.models.mixers.attention import Attention
from jaxinfer.models.model import Model
from jaxinfer.models.weights import specs
from jaxinfer.quant.arrays import Quantized, stack
from jaxinfer.quant.formats import Format
from jaxinfer.quant.rounding import round_to_nearest
from jaxinfer.sharding import Placement

_BALANCING = {"awq": awq_factors, "awq+gptq": awq_factors, "smoothquant": smoothing_factors}

# Each matrix's feeder: the norm, or the matrix whose last rows, scale its inputs. AWQ's and SmoothQuant's factors are
# folded into the feeder.
_FEEDERS = {"qkv": "attention_norm", "attention_out": "qkv", "gate_up": "mlp_norm", "down": "gate_up"}
_FEWEST_EXPERT_TOKENS = 16  # an expert that saw fewer is rounded to nearest


@dataclass
class Calibration:
    """Runs calibration text through a model one layer at a time, and quantizes each layer by its inputs."""

    config: Config
    route: Route
    dtype: str
    kind: Format
    method: str
    hidden: Array  # [windows, width, hidden]: the inputs of the next layer
    layer_inputs: Array | None  # [windows * width, layers, input_size]
    tokens: Array  # [windows * width]
    look_up_ngrams: Callable[[Array], Array]
    entries: dict[PoolLayout, Any] = field(default_factory=dict)  # each pool's latest KV, for layers that share KV

    @classmethod
    def start(cls, model: Model, kind: Format, method: str, windows: np.ndarray) -> "Calibration":
        """Embeds the calibration windows. `model` needs only the weights outside its layers, on the host."""
        on_device = replace(model, params=jax.tree.map(jnp.asarray, replace(model.params, head=None)), route=Route())
        nodes = Nodes(jnp.indices(windows.shape)[1], jnp.ones(windows.shape, bool))
        embedded = embed(on_device, jnp.asarray(windows), nodes)
        inputs = embedded.x, embedded.layer_inputs, embedded.tokens, functools.partial(ngram_rows, on_device)
        return cls(model.config, model.route, model.dtype, kind, method, *inputs)

    def quantize_layer(self, index: int, plain: Mapping[str, Any]) -> dict[str, Any]:
        """Quantizes layer `index`, and advances `hidden` through it.

        Takes and returns the fields of a `Layer`, on the host.
        """
        windows, width, _ = self.hidden.shape
        fields = dict(plain)
        block = self.config.blocks[index]
        one_layer_config = replace(self.config, blocks=(block,))
        unquantized_fields = {spec.field for spec in specs(one_layer_config) if spec.exact}

        def project(name: str, rows: MatmulInput, picks: ExpertPicks | None = None) -> Array:
            if name in unquantized_fields:
                return self.route.linear(rows, jnp.asarray(plain[name]))
            inputs = _inputs(rows.x, rows.gain, rows.epsilon, rows.gate)
            clipped_inputs = _clip_token_norms(inputs)
            if picks:
                fields[name] = self._round_experts(plain[name], clipped_inputs, picks)
                return matmul(self.route, rows, place(fields[name], self.route), self.dtype, picks)
            weight = jnp.asarray(plain[name])
            if self.method in _BALANCING and _can_balance(block, name):
                ties = _ties(block, name, weight.shape[1])
                factors = _BALANCING[self.method](weight, self.kind, clipped_inputs, ties)
                weight = weight * factors
                inputs = inputs / factors
                clipped_inputs = clipped_inputs / factors
                first_of_each_tie = np.unique(ties, return_index=True)[1]
                for feeder in fields.keys() & {_FEEDERS[name], f"{_FEEDERS[name]}_bias"}:
                    fields[feeder] = _divide_last_rows(fields[feeder], np.asarray(factors)[first_of_each_tie])
            fields[name] = self._round(weight, clipped_inputs)
            by_window = inputs.reshape(windows, width, -1)
            return rows.finish(_multiply(self.route, by_window, place(fields[name], self.route), self.dtype))

        pool_layout = block.mixer.pool_layout(self.route.pool_dtype(self.dtype))
        cache = Cache.empty(CacheLayout.of([pool_layout], histories=[block.histories]), self.route, windows, 0)
        vectors = {name: jnp.asarray(weight) for name, weight in plain.items() if weight.ndim == 1}
        context = LayerContext(
            epsilon=self.config.norm_epsilon,
            route=self.route,
            dtype="float32",
            placement=Placement(),
            nodes=Nodes.chain(cache.lengths, jnp.ones((windows, width), bool)),
            cache=cache,
            weights=block.mixer.weights_type(**{**plain, **vectors}),
            project=project,
            pool=cache.layout.places[0].pool,
            index=jnp.int32(0),
            shared=self.entries[pool_layout] if block.mixer.shares_cache else None,
            layer_input=None if self.layer_inputs is None else self.layer_inputs[:, index],
            histories=histories_of(cache.layout, 0),
            tokens=self.tokens,
            look_up_ngrams=self.look_up_ngrams,
        )
        x, entry = run_layer(context, block, self.hidden.reshape(windows * width, -1))
        self.hidden = x.reshape(self.hidden.shape)
        if self.config.blocks[-1].mixer.shares_cache:
            self.entries[pool_layout] = entry.content
        return fields

    def _round(self, weight: Array, evidence: Array) -> Quantized:
        if self.method.endswith("gptq"):
            return jax.device_get(gptq_round(weight, self.kind, evidence))
        return jax.device_get(round_to_nearest(weight, self.kind, energies(evidence)))

    def _round_experts(self, matrices: np.ndarray, evidence: Array, picks: ExpertPicks) -> Quantized:
        """Calibrates each expert on its own tokens, repeated up to a power of two so that few shapes compile."""
        experts = np.asarray(picks.experts).ravel()
        quantized = []
        for expert, weight in enumerate(map(jnp.asarray, np.split(matrices, picks.num_experts))):
            token_indices = np.flatnonzero(experts == expert) // (len(experts) // len(evidence))
            if len(token_indices) < _FEWEST_EXPERT_TOKENS:
                quantized.append(jax.device_get(round_to_nearest(weight, self.kind)))
            else:
                quantized.append(
                    self._round(weight, evidence[np.resize(token_indices, 1 << (len(token_indices) - 1).bit_length())])
                )
        return stack(quantized)


def _can_balance(block: Block, name: str) -> bool:
    """Whether AWQ or SmoothQuant can scale this matrix: it has a feeder that reaches its inputs and nothing else."""
    if name == "attention_out":
        return isinstance(mixer := block.mixer, Attention) and mixer.projections == "qkv" and not mixer.normed_values
    if name == "gate_up" and block.experts:  # the norm before a shared expert feeds the routed experts too
        return False
    if name == "down":
        return block.activation is None  # a factor would not pass through an activation
    return name in _FEEDERS and block.norms != "after" and not block.streams


def _ties(block: Block, name: str, inputs: int) -> np.ndarray:
    """The index of the scaling factor that each input takes. Query heads that share a KV head share factors."""
    if name != "attention_out" or not isinstance(shape := block.mixer, Attention):
        return np.arange(inputs)
    head, dimension = np.divmod(np.arange(inputs), shape.head_size)
    return head // (shape.heads // shape.kv_heads) * shape.head_size + dimension


def _divide_last_rows(feeder: Any, factors: np.ndarray) -> Any:
    """Divides the last `len(factors)` outputs of a norm, a bias or a quantized matrix by the factors."""
    divisors = np.pad(factors, (feeder.shape[0] - len(factors), 0), constant_values=1)
    if isinstance(feeder, Quantized):
        return replace(feeder, row_scales=feeder.row_scales / divisors)
    return feeder / divisors


@functools.partial(jax.jit, static_argnames=["epsilon", "gate"])
def _inputs(x: Array, gain: Array | None, epsilon: float, gate: GatedActivation | None) -> Array:
    return MatmulInput(x, jnp.ones(len(x), bool), gain, epsilon, gate).inputs()


@jax.jit
def _clip_token_norms(inputs: Array) -> Array:
    """Scales each token's input down to at most three times the median norm.

    A text's first token can have a thousand times the norm of the rest, and would dominate the fit.
    """
    norms = jnp.linalg.norm(inputs, axis=1, keepdims=True)
    return inputs * jnp.minimum(1, 3 * jnp.median(norms) / (norms + 1e-20))


@functools.partial(jax.jit, static_argnames=["route", "dtype"])
def _multiply(route: Route, windows: Array, weight: Quantized, dtype: str) -> Array:
    """Multiplies by the weight one window at a time, as the kernels are made for that many rows."""
    live = jnp.ones(windows.shape[1], bool)
    products = jax.lax.map(lambda x: matmul(route, MatmulInput(x, live), weight, dtype), windows)
    return products.reshape(-1, weight.shape[0])
