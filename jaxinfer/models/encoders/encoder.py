"""An encoder: its weights, and everything static that is needed to run them."""

from dataclasses import dataclass, field
from typing import Literal

import jax

from jaxinfer.backends.route import Route
from jaxinfer.models.encoders.backbone import Backbone
from jaxinfer.models.encoders.head import Head
from jaxinfer.quant.arrays import formats_in
from jaxinfer.text.encoder_tokenizer import EncoderTokenizer


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Encoder:
    """An embedding model or a reranker: a pytree whose leaves are its weights."""

    backbone: Backbone
    head: Head
    name: str = field(metadata={"static": True})
    task: Literal["embed", "rerank"] = field(metadata={"static": True})
    dimensions: int = field(metadata={"static": True})  # of the result; 1 for a reranker
    tokenizer: EncoderTokenizer = field(metadata={"static": True})
    route: Route = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})  # of matrices that are not quantized

    def __repr__(self) -> str:
        return f"Encoder({self.name}, to {self.task}, {self.precision}, route {self.route.name})"

    @property
    def precision(self) -> str:
        """The format of the layers' matrices."""
        narrowest = min(formats_in(self.backbone), key=lambda kind: (kind.bits, kind.name), default=None)
        return narrowest.name if narrowest else self.dtype
