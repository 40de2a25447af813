"""The operations for which a GPU kernel is chosen.

No operation includes a number of rows, so no choice of kernel can depend on the batch size.
"""

from dataclasses import asdict, dataclass
from typing import Any, get_args

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.backends.reference.attention import AttentionOptions, PagedInputs, TreeInputs, codes_or_array
from jaxinfer.backends.reference.delta import DeltaStates, DeltaSteps
from jaxinfer.backends.reference.layers import MatmulInput, RopeInputs
from jaxinfer.quant.arrays import Quantized

MOST_GROUPED_HEADS = 64  # of one KV head, in a launch of the Mosaic attention


def _flags(**scores: object) -> str:
    """Returns ", name" for each keyword whose value is true."""
    return "".join(f", {name.replace('_', ' ')}" for name, present in scores.items() if present)


@dataclass(frozen=True)
class Matmul:
    """The shape and format of a matmul, for which a kernel is chosen."""

    stored: str  # a format's layout, or a float type
    dtype: str  # the dtype that the inputs may be rounded to
    outputs: int  # of one matrix
    inputs: int
    normed: bool = False
    gated: bool = False
    experts: int = 0

    @classmethod
    def of(cls, rows: MatmulInput, weight: Array | Quantized, dtype: DTypeLike, experts: int = 0) -> "Matmul":
        if isinstance(weight, Quantized):
            stored = weight.format.layout
            dtype = jnp.dtype(dtype).name
        else:
            stored = dtype = weight.dtype.name
        outputs = weight.shape[0] // (experts or 1)
        inputs = weight.shape[1]
        return cls(stored, dtype, outputs, inputs, rows.gain is not None, rows.output_gate is not None, experts)

    def __str__(self) -> str:
        size = f"{self.outputs} x {self.inputs}"
        if self.experts:
            size = f"{self.experts} experts of {size}"
        kind = self.stored if self.stored == self.dtype else f"{self.stored} by {self.dtype}"
        return f"matmul {size} {kind}" + _flags(norm=self.normed, gate=self.gated)


@dataclass(frozen=True)
class Attention:
    """The shape of an attention layer, for which a kernel is chosen."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: str  # of the pool: a float type, "int8" or "fp8"
    windowed: bool = False
    sinks: bool = False
    latent: bool = False  # the pool holds only keys, which serve as the values too

    @classmethod
    def of(cls, tree: TreeInputs, past: PagedInputs, scoring: AttentionOptions) -> "Attention":
        pool = codes_or_array(past.pool)
        *_, heads, size = tree.queries.shape
        dtype = "fp8" if pool.dtype == jnp.uint8 else pool.dtype.name
        return cls(
            heads, pool.shape[2], size, dtype, bool(scoring.window), scoring.sinks is not None, pool.shape[1] == 1
        )

    def __str__(self) -> str:
        shape = f"{self.heads}/{self.kv_heads} heads of {self.head_size}"
        return f"attention {shape} {self.dtype}" + _flags(window=self.windowed, sinks=self.sinks, latent=self.latent)


@dataclass(frozen=True)
class Uncached:
    """The shape of attention with no cache, as in an encoder, for which a kernel is chosen."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: str  # that the queries, keys and values may be rounded to
    causal: bool = False
    windowed: bool = False
    sinks: bool = False

    @classmethod
    def of(cls, queries: Array, keys: Array, scoring: AttentionOptions, causal: bool, dtype: str) -> "Uncached":
        *_, heads, size = queries.shape
        return cls(heads, keys.shape[2], size, dtype, causal, bool(scoring.window), scoring.sinks is not None)

    def __str__(self) -> str:
        shape = f"{self.heads}/{self.kv_heads} heads of {self.head_size}"
        flags = _flags(causal=self.causal, window=self.windowed, sinks=self.sinks)
        return f"uncached attention {shape} {self.dtype}{flags}"


@dataclass(frozen=True)
class Index:
    """The shape of the products by which sparse attention's indexer scores its keys, for which a kernel is chosen."""

    heads: int
    head_size: int
    dtype: str  # of the keys

    def __str__(self) -> str:
        return f"index {self.heads} heads of {self.head_size} {self.dtype}"


@dataclass(frozen=True)
class Rope:
    """The shape of a layer's query and key norms and RoPE, for which a kernel is chosen."""

    heads: int
    kv_heads: int
    head_size: int
    half: int  # the number of pairs of dimensions that RoPE rotates
    dtype: str  # of the keys and values
    normed: bool = False

    @classmethod
    def of(cls, qkv: Array, kv_heads: int, rope_inputs: RopeInputs, dtype: str) -> "Rope":
        heads = qkv.shape[1] - 2 * kv_heads
        size = qkv.shape[2]
        normed = rope_inputs.query_gain is not None
        return cls(heads, kv_heads, size, len(rope_inputs.frequencies), kv_output_dtype(dtype), normed)

    def __str__(self) -> str:
        return f"rope {self.heads}/{self.kv_heads} heads of {self.head_size} {self.dtype}" + _flags(norm=self.normed)


def kv_output_dtype(pool_dtype: str) -> str:
    """Returns the name of the dtype in which `split_heads` outputs keys and values, for a pool of `pool_dtype`."""
    return pool_dtype if pool_dtype in ("bfloat16", "float16") else "float32"


@dataclass(frozen=True)
class Norm:
    """The width of an RMS norm or a layer norm, for which a kernel is chosen."""

    width: int
    centred: bool = False  # a layer norm

    def __str__(self) -> str:
        return f"norm {self.width} wide" + _flags(centred=self.centred)


@dataclass(frozen=True)
class Delta:
    """The shape of a Gated DeltaNet or Mamba-2 layer, for which a kernel is chosen."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    mamba: bool = False

    @classmethod
    def of(cls, states: DeltaStates, steps: DeltaSteps, mamba: bool = False) -> "Delta":
        *_, heads, key_size, value_size = states.pool.shape
        return cls(steps.keys.shape[-2], heads, key_size, value_size, mamba)

    def __str__(self) -> str:
        shape = f"{self.heads}/{self.key_heads} heads of {self.key_size} x {self.value_size}"
        return f"delta {shape}" + _flags(mamba=self.mamba)


@dataclass(frozen=True)
class Sampling:
    """Sampling over a vocabulary, which is checked on the card like a kernel."""

    vocab_size: int

    def __str__(self) -> str:
        return f"sampling {self.vocab_size} tokens"


@dataclass(frozen=True)
class Lookup:
    """Growing a draft tree by lookup, and updating its tables."""

    def __str__(self) -> str:
        return "lookup trees and tables"


Operation = Matmul | Attention | Uncached | Index | Rope | Norm | Delta | Sampling | Lookup
KINDS = {kind.__name__.lower(): kind for kind in get_args(Operation)}
EXAMPLES = (  # of each kind that most decoders use, at the shapes of Llama-3.1-8B and Qwen3.5-27B
    Matmul("bfloat16", "bfloat16", 4096, 4096),
    Attention(32, 8, 128, "bfloat16"),
    Rope(32, 8, 128, 64, "bfloat16"),
    Norm(128),
    Delta(16, 48, 128, 128),
    Sampling(128_256),
    Lookup(),
)


def kind_of(operation: Operation) -> str:
    return type(operation).__name__.lower()


def to_json(operation: Operation) -> dict[str, Any]:
    return {"kind": kind_of(operation), **asdict(operation)}


def from_json(fields: dict[str, Any]) -> Operation:
    return KINDS[fields["kind"]](**{name: value for name, value in fields.items() if name != "kind"})
