"""The weights of a GGUF file: which tensors hold each, and how to undo what llama.cpp's converter did to them."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import gguf
import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.gguf_files.header import GgufTensor, Header
from jaxinfer.host import format_bytes
from jaxinfer.loading.foreign.ggml import FLOATS, FORMATS_BY_TYPE, read_blocks
from jaxinfer.models.config import Config
from jaxinfer.models.mixers.attention import Attention
from jaxinfer.models.mixers.delta_net import DeltaNet
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import specs
from jaxinfer.quant.arrays import Quantized, quantized_bytes
from jaxinfer.quant.formats import Format

logger = logging.getLogger(__name__)

# For each field of `Params` and `Layer`, the tensors that stack up to it. A bar parts the ways in which files have it.
_NAMES = {
    "embedding": "token_embd",
    "head": "output",
    "final_norm": "output_norm",
    "layer_embeddings": "per_layer_token_embd",
    "layer_projection": "per_layer_model_proj",
    "layer_projection_norm": "per_layer_proj_norm",
    "attention_norm": "attn_norm",
    "qkv": "attn_q attn_k attn_v | attn_qkv",
    "qkv_bias": "attn_q.bias attn_k.bias attn_v.bias | attn_qkv.bias",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "sinks": "attn_sinks",
    "attention_out": "attn_output",
    "attention_out_bias": "attn_output.bias",
    "attention_out_norm": "post_attention_norm",
    "delta_in": "attn_qkv attn_gate | attn_qkv_gate",
    "delta_rates": "ssm_beta ssm_alpha | ssm_beta_alpha",
    "convolution": "ssm_conv1d",
    "log_speeds": "ssm_a",
    "rate_bias": "ssm_dt.bias",
    "delta_norm": "ssm_norm",
    "delta_out": "ssm_out",
    "mlp_norm": "ffn_norm | post_attention_norm",
    "gate_up": "ffn_gate ffn_up | ffn_gate_shexp ffn_up_shexp | ffn_up",
    "down": "ffn_down | ffn_down_shexp",
    "mlp_out_norm": "post_ffw_norm",
    "router": "ffn_gate_inp ffn_gate_inp_shexp",
    "router_bias": "ffn_gate_inp.bias",
    "experts_gate_up": "ffn_gate_exps ffn_up_exps | ffn_gate_up_exps",
    "experts_gate_up_bias": "ffn_gate_exps.bias ffn_up_exps.bias",
    "experts_down": "ffn_down_exps",
    "experts_down_bias": "ffn_down_exps.bias",
    "router_norm": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
    "experts_norm": "pre_ffw_norm_2",
    "experts_out_norm": "post_ffw_norm_2",
    "shared_out_norm": "post_ffw_norm_1",
    "input_gate": "inp_gate",
    "input_out": "proj",
    "input_out_norm": "post_norm",
    "output_scale": "layer_output_scale",
}
_NOT_READ = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight")  # the config has taken these in
_ROTATES_NEIGHBOURS = ("llama", "mistral3", "smollm3", "granite", "granitemoe")  # and not a head's two halves
_VALUES_AT_A_TIME = 2**22


class GgufWeights:
    """Reads a GGUF file's weights, after checking their names and shapes against its config."""

    def __init__(self, header: Header, config: Config) -> None:
        self._header = header
        self.config = config
        names = {spec: self._find(spec) for spec in specs(config)}
        self._tensors = {spec: [header.tensors[name] for name in own] for spec, own in names.items()}
        self._check_nothing_is_left({name for own in names.values() for name in own})
        for kind in self._types_to_widen():
            try:
                gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
            except NotImplementedError:
                raise ModelError(f"{header.path} has {kind.name} tensors, which the gguf package cannot read") from None

    @property
    def format(self) -> Format | None:
        """The format of most of the quantized weights in its layers."""
        sizes = Counter[Format]()
        for tensor in self._layer_matrices():
            sizes.update({kind: tensor.size} if (kind := FORMATS_BY_TYPE.get(tensor.type.name)) else {})
        return sizes.most_common(1)[0][0] if sizes else None

    @property
    def has_plain_matrices(self) -> bool:
        return any(tensor.type.name not in FORMATS_BY_TYPE for tensor in self._layer_matrices())

    def format_of(self, spec: WeightSpec) -> Format | None:
        return None if spec.is_float32 else FORMATS_BY_TYPE.get(self._tensors[spec][0].type.name)

    def has_shuffled_inputs(self, spec: WeightSpec) -> bool:
        return self._value_heads(spec, outputs=False) is not None

    def bytes_of(self, spec: WeightSpec, kind: Format | None, dtype: str) -> int:
        """The memory that a weight takes, if `kind` rounds what has no format of ours."""

        def size(tensor: GgufTensor) -> int:
            if not spec.is_float32 and (used := FORMATS_BY_TYPE.get(tensor.type.name) or spec.format(kind)):
                return quantized_bytes(used, tensor.size // spec.shape[1], spec.shape[1])
            is_kept = not spec.is_float32 and dtype != "float32" and tensor.type.name in FLOATS
            return tensor.size * (FLOATS[tensor.type.name].itemsize if is_kept else 4)

        return sum(map(size, self._tensors[spec]))

    def note_widened(self, total_bytes: int) -> None:
        if types := [kind.name for kind in self._types_to_widen()]:
            message = "No kernels read %s, so those weights are widened to float32, and the model takes %s; see --quant"
            logger.warning(message, ", ".join(types), format_bytes(total_bytes))

    def pieces(self, spec: WeightSpec) -> Iterator[np.ndarray | Quantized]:
        """Runs of a weight's rows, in order."""
        tensors = self._tensors[spec]
        width = spec.inputs or 1
        rows = self._row_order(spec)
        starts = np.cumsum([0, *(tensor.size // width for tensor in tensors)])
        owners = np.searchsorted(starts, rows, "right") - 1
        changes = np.flatnonzero(np.diff(np.array([tensor.type for tensor in tensors])[owners])) + 1
        step = max(_VALUES_AT_A_TIME // width, 1)
        for run in np.split(np.arange(len(rows)), np.union1d(changes, np.arange(step, len(rows), step))):
            parts = []
            places = []
            for owner in np.unique(owners[run]):
                places.append(run[owners[run] == owner])
                own = rows[places[-1]] - starts[owner]
                parts.append(tensors[owner].read_rows(own.min(), np.ptp(own) + 1, width)[own - own.min()])
            stored = parts[0] if len(parts) == 1 else np.vstack(parts)[np.argsort(np.hstack(places))]
            yield self._converted(stored, tensors[owners[run[0]]].type, spec)

    def _converted(
        self, stored: np.ndarray, kind: gguf.GGMLQuantizationType, spec: WeightSpec
    ) -> np.ndarray | Quantized:
        columns = self._value_heads(spec, outputs=False)
        if kind.name in FORMATS_BY_TYPE and not spec.is_float32:
            weight = read_blocks(stored, kind.name, spec.shape[1])
            return weight if columns is None else replace(weight, order=np.argsort(columns).astype(np.int32))
        values = stored.view(FLOATS[kind.name]) if kind.name in FLOATS else gguf.dequantize(stored, kind)
        values = values.reshape(-1, *spec.shape[1:])
        if spec.field == "log_speeds":
            return np.log(-values.astype(np.float32))
        return values if columns is None else values[:, columns]

    def _row_order(self, spec: WeightSpec) -> np.ndarray:
        """For each of a weight's rows, its place among those of its tensors, one after another."""
        rows = np.arange(spec.shape[0])
        if spec.layer is None:
            return rows
        block = self.config.blocks[spec.layer]
        if spec.field in ("qkv", "qkv_bias") and self._header.architecture in _ROTATES_NEIGHBOURS:
            mixer = block.mixer
            assert isinstance(mixer, Attention)
            turned, values = np.split(rows, [(mixer.heads + mixer.kv_heads) * mixer.head_size])
            return np.hstack([turned.reshape(-1, mixer.head_size // 2, 2).swapaxes(1, 2).ravel(), values])
        if block.experts and spec.experts and len(self._tensors[spec]) == 2:  # all the gates come before all the ups
            by_half = rows.reshape(2, spec.experts, -1)
            return by_half.transpose((1, 2, 0) if block.experts.interleaved else (1, 0, 2)).ravel()
        return rows if (regrouped := self._value_heads(spec, outputs=True)) is None else regrouped

    def _value_heads(self, spec: WeightSpec, *, outputs: bool) -> np.ndarray | None:
        """Where Gated DeltaNet's rows or columns are. A file has each key head's first value head, then the second."""
        mixer = None if spec.layer is None else self.config.blocks[spec.layer].mixer
        by_head = ("delta_in", "delta_rates", "convolution", "log_speeds", "rate_bias") if outputs else ("delta_out",)
        if not isinstance(mixer, DeltaNet) or mixer.heads == mixer.key_heads or spec.field not in by_head:
            return None
        runs = spec.segments if outputs else [(mixer.heads, mixer.value_size)]
        places = []
        start = 0
        for units, width in runs:
            own = start + np.arange(units * width)
            places.append(own.reshape(-1, mixer.key_heads, width).swapaxes(0, 1).ravel())
            start += units * width
        return np.hstack(places)

    def _types_to_widen(self) -> list[gguf.GGMLQuantizationType]:
        types = {one.type for own in self._tensors.values() for one in own}
        return sorted(kind for kind in types if kind.name not in {*FLOATS, *FORMATS_BY_TYPE})

    def _layer_matrices(self) -> Iterator[GgufTensor]:
        for spec, tensors in self._tensors.items():
            yield from tensors if spec.layer is not None and not spec.is_float32 else ()

    def _find(self, spec: WeightSpec) -> list[str]:
        prefix = "" if spec.layer is None else f"blk.{spec.layer}."
        tensors = self._header.tensors

        def full(name: str) -> str:
            is_complete = "." in name or name == "ssm_a"
            return prefix + name if is_complete else f"{prefix}{name}.weight"

        ways = [list(map(full, way.split()))[: len(spec.segments)] for way in _NAMES[spec.field].split("|")]
        names = next((way for way in ways if way[0] in tensors), ways[0])
        if missing := [name for name in names if name not in tensors]:
            raise ModelError(f"{self._header.path} lacks the tensor {missing[0]}; convert the model again")
        self._check_shapes(spec, names)
        return names

    def _check_shapes(self, spec: WeightSpec, names: Sequence[str]) -> None:
        tensors = [self._header.tensors[name] for name in names]
        fits = all(one.shape[-1] == spec.inputs if spec.inputs else one.type.name in FLOATS for one in tensors)
        rows = [one.size // (spec.inputs or 1) for one in tensors]
        by_run = [max(spec.experts, 1) * units * width for units, width in spec.segments]
        if not fits or sum(rows) != spec.shape[0] or (len(rows) == len(by_run) and rows != by_run):
            found = ", ".join(
                f"{name} is {one.type.name} {list(one.shape)}" for name, one in zip(names, tensors, strict=True)
            )
            raise ModelError(f"in {self._header.path}, {found}, and its metadata implies {list(spec.shape)} in all")
        if spec.experts and len({one.type for one in tensors}) > 1:
            raise ModelError(f"in {self._header.path}, {' and '.join(names)} differ in type, which is not supported")

    def _check_nothing_is_left(self, used: set[str]) -> None:
        blocks = self.config.blocks
        idle = [f"blk.{at}.attn_{part}" for at, block in enumerate(blocks) if block.mixer.shares_cache for part in "kv"]
        idle += [
            f"blk.{len(blocks) + at}." for at in range(min(self._header.get("nextn_predict_layers", 0), len(blocks)))
        ]
        for name in sorted(self._header.tensors.keys() - used):
            if not (_NOT_READ.fullmatch(name) or name.startswith(tuple(idle))):
                raise ModelError(
                    f"{self._header.path} has the tensor {name!r:.80}, which is not supported in its architecture"
                )
