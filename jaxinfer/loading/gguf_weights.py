"""The weights of a GGUF file: which tensors hold each, and how to undo what llama.cpp's converter did to them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import gguf
import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.gguf_files.header import GgufTensor, Header
from jaxinfer.loading.foreign.ggml import FLOATS, FORMATS_BY_TYPE, read_blocks
from jaxinfer.loading.latent_weights import read_half
from jaxinfer.loading.storage import Storage, WeightReader
from jaxinfer.models.config import Config
from jaxinfer.models.families.common import Family
from jaxinfer.models.latent_up import stored_specs
from jaxinfer.models.mixers.attention import Attention
from jaxinfer.models.mixers.delta_net import DeltaNet
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import specs
from jaxinfer.quant.arrays import Quantized, quantized_bytes
from jaxinfer.quant.formats import Format

# RoPE's factors are in the config, and the kernels find their own scales for activations and for the cache. Some files
# have latent attention's halves both joined and apart.
_NOT_READ = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight|.*\.(input|k|v)_scale|.*\.attn_kv_b\.weight")
_VALUES_AT_A_TIME = 2**22


def check_type(header: Header, name: str) -> None:
    if (kind := header.tensors[name].type.name) not in {*FLOATS, *FORMATS_BY_TYPE}:
        raise ModelError(f"in {header.path}, {name!r:.80} is {kind}, which is not supported")


class GgufWeights(Storage, WeightReader):
    """Reads a GGUF file's weights, after checking their names and shapes against its config."""

    keeps_float_types = True

    def __init__(self, header: Header, family: Family, config: Config) -> None:
        self._family = family
        self._header = header
        self.config = config
        # Older files keep latent attention's two halves in one matrix, as transformers does.
        is_joined = "blk.0.attn_kv_b.weight" in header.tensors and "blk.0.attn_k_b.weight" not in header.tensors
        self._names = {spec: self._find(spec) for spec in (stored_specs if is_joined else specs)(config)}
        self._tensors = {spec: [header.tensors[name] for name in names] for spec, names in self._names.items()}
        used = {name for names in self._names.values() for name in names}
        scale_names = {name: name.replace(".weight", ".scale") for name in used}
        self._scale_names = {
            name: scale_name
            for name, scale_name in scale_names.items()
            if header.tensors[name].type.name == "NVFP4" and scale_name in header.tensors.keys() - used
        }
        self._check_nothing_is_left({*used, *self._scale_names.values()})
        for name in header.tensors:
            check_type(header, name)

    @property
    def format(self) -> Format | None:
        sizes = Counter[Format]()
        for tensor in self._layer_matrices():
            sizes.update({kind: tensor.size} if (kind := FORMATS_BY_TYPE.get(tensor.type.name)) else {})
        return sizes.most_common(1)[0][0] if sizes else None

    @property
    def has_plain_matrices(self) -> bool:
        return any(tensor.type.name not in FORMATS_BY_TYPE for tensor in self._layer_matrices())

    def format_of(self, spec: WeightSpec) -> Format | None:
        is_plain = spec.is_float32 or spec not in self._tensors
        return None if is_plain else FORMATS_BY_TYPE.get(self._tensors[spec][0].type.name)

    def has_shuffled_inputs(self, spec: WeightSpec) -> bool:
        return self._value_head_order(spec, outputs=False) is not None

    def bytes_of(self, spec: WeightSpec, kind: Format | None, dtype: str) -> int:
        def size(tensor: GgufTensor) -> int:
            if not spec.is_float32 and (weight_format := FORMATS_BY_TYPE.get(tensor.type.name) or spec.format(kind)):
                return quantized_bytes(weight_format, tensor.size // spec.shape[1], spec.shape[1])
            is_kept = not spec.is_float32 and dtype != "float32" and tensor.type.name in FLOATS
            return tensor.size * (FLOATS[tensor.type.name].itemsize if is_kept else 4)

        return sum(map(size, self._tensors[spec])) if spec in self._tensors else super().bytes_of(spec, kind, dtype)

    def open(self) -> WeightReader:
        return self

    def pieces(self, spec: WeightSpec) -> Iterator[np.ndarray | Quantized]:
        if spec not in self._tensors:
            yield read_half(self, spec)
            return
        tensors = self._tensors[spec]
        width = spec.inputs or 1
        rows = self._row_order(spec)
        factors = self._factors_of_rows(spec)
        starts = np.cumsum([0, *(tensor.size // width for tensor in tensors)])
        owners = np.searchsorted(starts, rows, "right") - 1
        changes = np.flatnonzero(np.diff(np.array([tensor.type for tensor in tensors])[owners])) + 1
        step = max(_VALUES_AT_A_TIME // width, 1)
        for piece in np.split(np.arange(len(rows)), np.union1d(changes, np.arange(step, len(rows), step))):
            parts = []
            places = []
            for owner in np.unique(owners[piece]):
                places.append(piece[owners[piece] == owner])
                in_tensor = rows[places[-1]] - starts[owner]
                parts.append(
                    tensors[owner].read_rows(in_tensor.min(), np.ptp(in_tensor) + 1, width)[in_tensor - in_tensor.min()]
                )
            stored = parts[0] if len(parts) == 1 else np.vstack(parts)[np.argsort(np.hstack(places))]
            weight = self._convert_rows(stored, tensors[owners[piece[0]]].type, spec)
            if isinstance(weight, Quantized) and factors is not None:
                weight = replace(weight, row_scales=weight.row_scales * factors[rows[piece]])
            yield weight

    def _factors_of_rows(self, spec: WeightSpec) -> np.ndarray | None:
        """The second scale that an NVFP4 tensor may have, for itself or each expert, by the stored rows."""
        tensors = self._header.tensors
        if not any(name in self._scale_names for name in self._names[spec]):
            return None
        factors = []
        for name in self._names[spec]:
            scales = tensors[self._scale_names[name]].floats() if name in self._scale_names else np.ones(1, np.float32)
            if len(scales) not in (1, spec.experts):
                raise ModelError(f"in {self._header.path}, {name} has {len(scales)} scales; convert the model again")
            factors.append(scales.repeat(tensors[name].size // spec.shape[1] // len(scales)))
        return np.concatenate(factors)

    def _convert_rows(
        self, stored: np.ndarray, kind: gguf.GGMLQuantizationType, spec: WeightSpec
    ) -> np.ndarray | Quantized:
        """Converts rows of raw GGUF bytes to a `Quantized`, or to floats."""
        columns = self._value_head_order(spec, outputs=False)
        if kind.name in FORMATS_BY_TYPE and not spec.is_float32:
            weight = read_blocks(stored, kind.name, spec.shape[1])
            return weight if columns is None else replace(weight, order=np.argsort(columns).astype(np.int32))
        values = stored.view(FLOATS[kind.name]) if kind.name in FLOATS else gguf.dequantize(stored, kind)
        values = values.reshape(-1, *spec.shape[1:])
        if spec.field == "log_speeds":
            return np.log(-values.astype(np.float32))
        return values if columns is None else values[:, columns]

    def _row_order(self, spec: WeightSpec) -> np.ndarray:
        """For each of a weight's rows, the row's index in the concatenation of the weight's GGUF tensors."""
        rows = np.arange(spec.shape[0])
        if spec.layer is None:
            return rows
        block = self.config.blocks[spec.layer]
        if spec.field in ("qkv", "qkv_bias") and self._family.gguf_rotates_neighbours:
            mixer = block.mixer
            assert isinstance(mixer, Attention)
            queries_and_keys, values = np.split(rows, [(mixer.heads + mixer.kv_heads) * mixer.head_size])
            return np.hstack([queries_and_keys.reshape(-1, mixer.head_size // 2, 2).swapaxes(1, 2).ravel(), values])
        order = self._family.row_order(spec, self.config)
        if order is not None and len(self._tensors[spec]) == 1:  # the converter has left the tensor as it was
            return order
        if block.experts and spec.experts and len(self._tensors[spec]) == 2:  # all the gates come before all the ups
            by_half = rows.reshape(2, spec.experts, -1)
            return by_half.transpose((1, 2, 0) if block.experts.interleaved else (1, 0, 2)).ravel()
        return rows if (regrouped := self._value_head_order(spec, outputs=True)) is None else regrouped

    def _value_head_order(self, spec: WeightSpec, *, outputs: bool) -> np.ndarray | None:
        """For each row of a Gated DeltaNet weight (or each column, if not `outputs`), its index in the file.

        A file has the first value head of every key head, then the second of every key head, and so on. Returns None if
        the weight needs no reordering.
        """
        if spec.layer is None or not self._family.gguf_tiles_value_heads:
            return None
        mixer = self.config.blocks[spec.layer].mixer
        by_head = ("delta_in", "delta_rates", "convolution", "log_speeds", "rate_bias") if outputs else ("delta_out",)
        if not isinstance(mixer, DeltaNet) or mixer.heads == mixer.key_heads or spec.field not in by_head:
            return None
        segments = spec.segments if outputs else [(mixer.heads, mixer.value_size)]
        places = []
        start = 0
        for units, width in segments:
            segment_rows = start + np.arange(units * width)
            places.append(segment_rows.reshape(-1, mixer.key_heads, width).swapaxes(0, 1).ravel())
            start += units * width
        return np.hstack(places)

    def _layer_matrices(self) -> Iterator[GgufTensor]:
        for spec, tensors in self._tensors.items():
            yield from tensors if spec.layer is not None and not spec.is_float32 else ()

    def _find(self, spec: WeightSpec) -> list[str]:
        prefix = "" if spec.layer is None else f"blk.{spec.layer}."
        tensors = self._header.tensors

        def full(name: str) -> str:
            is_complete = "." in name or name in ("ssm_a", "ssm_d")
            return prefix + name if is_complete else f"{prefix}{name}.weight"

        stated = self._family.gguf_names[spec.field].split("|")
        namings = [list(map(full, naming.split()))[: len(spec.segments)] for naming in stated]
        names = next((naming for naming in namings if naming[0] in tensors), namings[0])
        if missing := [name for name in names if name not in tensors]:
            raise ModelError(f"{self._header.path} lacks the tensor {missing[0]}; convert the model again")
        self._check_shapes(spec, names)
        return names

    def _check_shapes(self, spec: WeightSpec, names: Sequence[str]) -> None:
        tensors = [self._header.tensors[name] for name in names]
        if spec.inputs:  # a matrix
            is_valid = all(tensor.shape[-1] == spec.inputs for tensor in tensors)
        else:  # a vector, which is never quantized
            is_valid = all(tensor.type.name in FLOATS for tensor in tensors)
        rows = [tensor.size // (spec.inputs or 1) for tensor in tensors]
        segment_rows = [max(spec.experts, 1) * units * width for units, width in spec.segments]
        has_tensor_per_segment = len(rows) == len(segment_rows)
        if not is_valid or sum(rows) != spec.shape[0] or (has_tensor_per_segment and rows != segment_rows):
            found = ", ".join(
                f"{name} is {tensor.type.name} {list(tensor.shape)}"
                for name, tensor in zip(names, tensors, strict=True)
            )
            raise ModelError(f"in {self._header.path}, {found}, and its metadata implies {list(spec.shape)} in all")
        if spec.experts and len({tensor.type for tensor in tensors}) > 1:
            raise ModelError(f"in {self._header.path}, {' and '.join(names)} differ in type, which is not supported")

    def _check_nothing_is_left(self, used: set[str]) -> None:
        blocks = self.config.blocks
        ignored_prefixes = [
            f"blk.{index}.attn_{part}"
            for index, block in enumerate(blocks)
            if block.mixer.shares_cache
            for part in "kv"
        ]
        ignored_prefixes += [
            f"blk.{len(blocks) + index}."
            for index in range(min(self._header.get("nextn_predict_layers", 0), len(blocks)))
        ]
        for name in sorted(self._header.tensors.keys() - used):
            if not (_NOT_READ.fullmatch(name) or name.startswith(tuple(ignored_prefixes))):
                raise ModelError(
                    f"{self._header.path} has the tensor {name!r:.80}, which is not supported in its architecture"
                )
