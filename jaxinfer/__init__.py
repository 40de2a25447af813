"""A JAX inference engine for open language models: speed with unchanged answers."""

from importlib import import_module
from typing import TYPE_CHECKING

from jaxinfer.errors import GenerationError, JaxinferError, ModelError, RequestError
from jaxinfer.version import __version__ as __version__

if TYPE_CHECKING:
    from jaxinfer.decode.budget import Budget
    from jaxinfer.decode.drafter import Drafter, DraftState, Proposal, Seen
    from jaxinfer.decode.sequences import Sequences
    from jaxinfer.decode.tree import Tree
    from jaxinfer.decode.verify import Verdict
    from jaxinfer.engine.completion import Completion, Stats
    from jaxinfer.engine.llm import LLM
    from jaxinfer.engine.params import SamplingParams
    from jaxinfer.engine.stream import Stream
    from jaxinfer.functional import Generation, generate, logits
    from jaxinfer.loading.model import load
    from jaxinfer.loading.tokenizer import Tokenizer
    from jaxinfer.models.model import Model
    from jaxinfer.models.weights import Params
    from jaxinfer.quantizing.run import quantize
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
_HOMES = {
    "LLM": "engine.llm",
    "Budget": "decode.budget",
    "Completion": "engine.completion",
    "Drafter": "decode.drafter",
    "DraftState": "decode.drafter",
    "Generation": "functional",
    "Model": "models.model",
    "Params": "models.weights",
    "Proposal": "decode.drafter",
    "SamplingParams": "engine.params",
    "Seen": "decode.drafter",
    "Sequences": "decode.sequences",
    "Stats": "engine.completion",
    "Stream": "engine.stream",
    "Tokenizer": "loading.tokenizer",
    "Training": "train.options",
    "Tree": "decode.tree",
    "Verdict": "decode.verify",
    "distill_drafter": "train.drafter",
    "distill_student": "train.student",
    "generate": "functional",
    "load": "loading.model",
    "logits": "functional",
    "quantize": "quantizing.run",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxinfer' has no attribute {name!r}")
    return getattr(import_module(f"jaxinfer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
