"""A JAX inference engine for open language models: speed with unchanged answers."""

from importlib import import_module
from typing import TYPE_CHECKING

from jaxinfer.errors import GenerationError, JaxinferError, ModelError, RequestError
from jaxinfer.version import __version__ as __version__

if TYPE_CHECKING:
    from jaxinfer.compress.quantize import quantize
    from jaxinfer.decode.budget import Budget
    from jaxinfer.decode.drafter import Drafter, DraftState, Proposal, Seen
    from jaxinfer.decode.sequences import Sequences
    from jaxinfer.decode.verify import Tree, Verdict
    from jaxinfer.functional import Generation, generate, logits
    from jaxinfer.llm import LLM, Stream
    from jaxinfer.loading.model import load
    from jaxinfer.models.model import Model
    from jaxinfer.models.weights import Params
    from jaxinfer.outputs import Completion, Stats
    from jaxinfer.sampling_params import SamplingParams
    from jaxinfer.text.tokenizer import Tokenizer
    from jaxinfer.train.drafter import distill_drafter
    from jaxinfer.train.options import Training
    from jaxinfer.train.student import distill_student

__all__ = [
    "LLM",
    "Budget",
    "Completion",
    "DraftState",
    "Drafter",
    "Generation",
    "GenerationError",
    "JaxinferError",
    "Model",
    "ModelError",
    "Params",
    "Proposal",
    "RequestError",
    "SamplingParams",
    "Seen",
    "Sequences",
    "Stats",
    "Stream",
    "Tokenizer",
    "Training",
    "Tree",
    "Verdict",
    "distill_drafter",
    "distill_student",
    "generate",
    "load",
    "logits",
    "quantize",
]

# Imported on first use, so that `jaxinfer --help` does not wait for JAX.
_NAMES_BY_MODULE = {
    "compress.quantize": ["quantize"],
    "decode.budget": ["Budget"],
    "decode.drafter": ["Drafter", "DraftState", "Proposal", "Seen"],
    "decode.sequences": ["Sequences"],
    "decode.verify": ["Tree", "Verdict"],
    "functional": ["Generation", "generate", "logits"],
    "llm": ["LLM", "Stream"],
    "loading.model": ["load"],
    "models.model": ["Model"],
    "models.weights": ["Params"],
    "outputs": ["Completion", "Stats"],
    "sampling_params": ["SamplingParams"],
    "text.tokenizer": ["Tokenizer"],
    "train.drafter": ["distill_drafter"],
    "train.options": ["Training"],
    "train.student": ["distill_student"],
}


def __getattr__(name: str) -> object:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"jaxinfer.{module}"), name)
    raise AttributeError(f"module 'jaxinfer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
