"""The weights of a checkpoint in transformers' format: plain, or quantized by another tool."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.hub import Source, is_local
from jaxinfer.loading.foreign.module import MatrixTensors, QuantizationScheme
from jaxinfer.loading.latent_weights import read_half
from jaxinfer.loading.ngram_tables import table_tensors, take_shards
from jaxinfer.loading.safetensors import FLOAT_TYPES, StoredTensor, Tensor, list_tensors, weight_files
from jaxinfer.loading.storage import Storage, WeightReader
from jaxinfer.models.config import Config
from jaxinfer.models.families.common import Family, Names, names_of
from jaxinfer.models.latent_up import HALVES, stored_specs
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.quant.arrays import Quantized, stack
from jaxinfer.quant.formats import Format

logger = logging.getLogger(__name__)


_ACTIVATION_SCALES = re.compile(r".*\.((input|output|activation|kv|[qkv])_(global_)?(scale(_ub)?|zero_point))")
# A multimodal model's other parts, an MTP head (see `mtp`), a table that is computed here, and GPT-2's mask.
NOT_READ = re.compile(
    r"(model\.)?((vision|audio)_(tower|embedder)|embed_(vision|audio)|visual|vision_model|connector"
    r"|(multi_modal|mm)_projector|mtp)\..*|.*rotary_emb\.inv_freq|.*\.attn\.(masked_)?bias"
)


@dataclass(frozen=True)
class TransformersStorage(Storage):
    """Safetensors files under transformers' names. With a `scheme`, another tool has quantized them."""

    source: Source
    family: Family
    config: Config
    scheme: QuantizationScheme | None

    def open(self) -> WeightReader:
        return TransformersWeights(self.source, self.family, self.config, self.scheme)

    @property
    def format(self) -> Format | None:
        return self.scheme.format if self.scheme else None

    def format_of(self, spec: WeightSpec) -> Format | None:
        if self.scheme is None or spec.layer is None or (self.scheme.only_experts and not spec.experts):
            return None
        if spec.field in HALVES:
            return None
        module = names_of(self.family.namings[0], spec)[0].format(0).removesuffix(".weight")
        prefixes = self.family.layers_module, "backbone.layers"  # the second is Nemotron's
        is_plain = any(self.scheme.leaves_plain(f"{prefix}.{spec.layer}.{module}") for prefix in prefixes)
        return None if is_plain else spec.format(self.format)

    @property
    def has_plain_matrices(self) -> bool:
        return self.scheme is None or self.scheme.only_experts

    def tensor_dtype(self) -> str:
        floats = [tensor for tensor in list_tensors(self.source).values() if tensor.dtype in FLOAT_TYPES]
        return FLOAT_TYPES[max(floats, key=lambda tensor: math.prod(tensor.shape)).dtype] if floats else "float32"

    def has_shuffled_inputs(self, spec: WeightSpec) -> bool:
        return self.scheme is not None and self.scheme.is_shuffled

    def check_without_download(self) -> None:
        if self.scheme and self.scheme.is_shuffled and self.config.experts:
            raise ModelError("experts with shuffled inputs (desc_act) are not supported; choose another checkpoint")
        files = weight_files(self.source)
        if missing := [file for file in files if not self.source.has(file)]:
            self.source.path(missing[0])  # raises the error for a missing file
        if is_local(self.source) or all((self.source.folder / file).is_file() for file in files):
            self.open()


class TransformersWeights(WeightReader):
    """Reads the weights of a safetensors checkpoint, after checking their names and shapes against its config."""

    def __init__(
        self,
        source: Source,
        family: Family,
        config: Config,
        scheme: QuantizationScheme | None,
        tensors: Mapping[str, StoredTensor] | None = None,
    ) -> None:
        """`tensors` take the place of the source's own, to read a part of it as a model."""
        self._name = source.name
        self._family = family
        self._scheme = scheme
        tensors = tensors or list_tensors(source)
        self._tensors = {
            canonical_name(name): tensor for name, tensor in tensors.items() if not NOT_READ.fullmatch(name)
        }
        self._ngram_shards = take_shards(source.name, self._tensors, config)
        self._modules: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in self._tensors.items():
            module, _, part = name.rpartition(".")
            self._modules.setdefault(module, {})[part] = tensor

        def count_found(names: Names) -> int:
            return sum(self._has(next(iter(tensor_shapes(family, names, spec)))) for spec in stored_specs(config))

        self._names = max(family.namings, key=count_found)
        if family.may_transpose_experts and self._has_transposed_experts(config):
            self._family = family._replace(transposed=("experts_gate_up", "experts_down"))
        self.config = replace(config, tied_head=config.tied_head and not self._has(self._names["head"][0]))
        self._check()

    def pieces(self, spec: WeightSpec) -> Iterator[np.ndarray | Quantized]:
        if spec.field in HALVES:
            yield read_half(self, spec)
        elif spec.field == "ngram_embeddings":
            yield from (rows for shard in self._ngram_shards for rows in shard.slices())
        elif (order := self._family.row_order(spec, self.config)) is not None:
            whole = stack(list(self._stored_pieces(spec)))
            yield whole.select_rows(order) if isinstance(whole, Quantized) else whole[order]
        else:
            yield from self._stored_pieces(spec)

    def _stored_pieces(self, spec: WeightSpec) -> Iterator[np.ndarray | Quantized]:
        is_transposed = spec.field in self._family.transposed
        for name, shape in tensor_shapes(self._family, self._names, spec).items():
            if self._scheme and (module := self._quantized_module(name, spec)):
                outputs = math.prod(shape) // spec.shape[1]
                yield self._scheme.read(MatrixTensors(module, outputs, spec.shape[1], self._modules[module]))
                continue
            tensor = self._tensors[name]
            for piece in [tensor.read()] if is_transposed and len(shape) == 2 else tensor.slices():
                rows = piece.swapaxes(-1, -2) if is_transposed else piece
                rows = rows.reshape(-1, *spec.shape[1:])
                yield rows.astype(np.float32) + 1 if spec.field in self._family.less_one else rows

    def _has(self, name: str) -> bool:
        return name in self._tensors or name.removesuffix(".weight") in self._modules

    def _has_transposed_experts(self, config: Config) -> bool:
        """Judges by the shapes. An expert's two matrices are never both square."""
        return any(
            len(shape) == 3 and name in self._tensors and self._tensors[name].shape != shape
            for spec in stored_specs(config)
            for name, shape in tensor_shapes(self._family, self._names, spec).items()
        )

    def _quantized_module(self, name: str, spec: WeightSpec) -> str | None:
        """The name of the module that holds the matrix `name`, if that matrix is stored quantized; otherwise None."""
        is_plain = name in self._tensors and self._tensors[name].dtype in FLOAT_TYPES
        module = name.removesuffix(".weight")
        return module if spec.inputs and module in self._modules and not is_plain else None

    def _check(self) -> None:
        unused_prefixes = *unused_kv_prefixes(self.config), *mtp_layer_prefixes(self._tensors)
        unused = {name for name in self._tensors if not name.startswith(unused_prefixes)}
        for spec in stored_specs(self.config):
            if spec.field == "ngram_embeddings":  # `take_shards` has checked it
                continue
            for name, shape in tensor_shapes(self._family, self._names, spec).items():
                if self._scheme and (module := self._quantized_module(name, spec)):
                    unused.difference_update(f"{module}.{part}" for part in self._scheme.parts)
                    bias = self._modules[module].get("bias")
                    if bias and not bias.read().any():  # AutoGPTQ wrote one for every matrix
                        unused.discard(f"{module}.bias")
                else:
                    check_plain(self._name, self._tensors, name, shape)
                    unused.discard(name)

        if self._scheme and (scales := set(filter(_ACTIVATION_SCALES.fullmatch, unused))):
            logger.info("%s has fixed scales for activations or the cache; jaxinfer finds its own", self._name)
            unused -= scales
        if unused:
            raise ModelError(
                f"{self._name} has the tensor {self._tensors[min(unused)].name}, which config.json does not "
                "account for; check that it belongs to these weights"
            )


def check_plain(model: str, tensors: Mapping[str, Tensor], name: str, expected: tuple[int, ...]) -> None:
    """Raises unless the model has a tensor of floats with that name and shape."""
    if (tensor := tensors.get(name)) is None:
        raise ModelError(f"{model} lacks the tensor {name}; check that config.json belongs to these weights")
    if tensor.shape not in (expected, (*expected[:1], 1, *expected[1:])):  # a convolution has a size-1 axis
        raise ModelError(
            f"{tensor.name} has shape {list(tensor.shape)}, and config.json implies {list(expected)}; "
            "check that it belongs to these weights"
        )
    if tensor.dtype not in FLOAT_TYPES:
        raise ModelError(f"{tensor.name} is {tensor.dtype}; choose weights in {', '.join(FLOAT_TYPES.values())}")


def unused_kv_prefixes(config: Config) -> tuple[str, ...]:
    """The name prefixes of the K and V tensors of layers that share another layer's cache.

    Checkpoints keep those tensors, although nothing uses them.
    """
    sharing = [index for index, block in enumerate(config.blocks) if block.mixer.shares_cache]
    return tuple(f"model.layers.{index}.self_attn.{part}_" for index in sharing for part in "kv")


def mtp_layer_prefixes(names: Iterable[str]) -> list[str]:
    """The name prefixes of any MTP heads that are stored as more layers, as DeepSeek's and GLM's are."""
    return sorted(match[1] for name in names if (match := re.fullmatch(r"(model\.layers\.\d+\.)hnorm\.weight", name)))


def tensor_shapes(family: Family, names: Names, spec: WeightSpec) -> dict[str, tuple[int, ...]]:
    """The tensors that stack up to a weight, and the shape of each."""
    rows: Counter[str] = Counter()
    prefix = "" if spec.layer is None else f"{family.layers_module}.{spec.layer}."
    own_names = names_of(names, spec)
    for name, segment in zip(own_names, spec.segments, strict=False):  # a layer may lack values, or keys too
        rows[prefix + name] += segment.units * segment.width
    step = -1 if spec.field in family.transposed else 1
    shapes = {name: (count, *spec.shape[1:])[::step] for name, count in rows.items()}
    if not spec.experts:
        return shapes
    if "{}" in own_names[0]:
        return {name.format(expert): shape for expert in range(spec.experts) for name, shape in shapes.items()}
    return {name: (spec.experts, *shape) for name, shape in shapes.items()}


def tensors_of(
    family: Family, config: Config, spec: WeightSpec, weight: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Splits a weight into transformers' named tensors. It is the inverse of `TransformersWeights.pieces`."""
    if spec.field == "ngram_embeddings":
        yield from table_tensors(config, weight)
        return
    if (order := family.row_order(spec, config)) is not None:
        weight = weight[np.argsort(order)]
    values = (weight.astype(np.float32) - 1 if spec.field in family.less_one else weight).ravel()
    for name, shape in tensor_shapes(family, family.namings[0], spec).items():
        in_tensor, values = np.split(values, [math.prod(shape)])
        if spec.field in family.transposed:
            yield name, in_tensor.reshape(*shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)
        else:
            yield name, in_tensor.reshape((shape[0], 1, shape[1]) if spec.field.endswith("convolution") else shape)


def canonical_name(name: str) -> str:
    """A tensor's name as a text-only model has it, with a dot before each part of a quantized matrix."""
    name = name.removeprefix("language_model.")
    name = re.sub(r"model\.(language|text)_model\.|^backbone\.", "model.", name)
    name = re.sub(r"^(?=(wte|wpe|h|ln_f)\.)", "transformer.", name)  # GPT-2, as it is published
    # A model that was saved without its head has no prefix.
    name = re.sub(r"^(?=(embed_tokens|layers|norm|hyper_connection_mixer)\.)", "model.", name)
    return re.sub(r"(?<=_proj)_(blocks|scales)$", r".\1", name)
