"""What a model is for, as far as its files say."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from jaxinfer.errors import ModelError
from jaxinfer.hub import Source

Task = Literal["generate", "embed", "rerank"]

BERT_TYPES = ("bert", "roberta", "xlm-roberta")
KINDS: dict[Task, str] = {"generate": "a generative model", "embed": "an embedding model", "rerank": "a reranker"}
USES: dict[Task, str] = {
    "generate": "LLM.generate, LLM.chat or `jaxinfer generate`",
    "embed": "LLM.embed, `jaxinfer embed` or `jaxinfer serve`",
    "rerank": "LLM.rerank or `jaxinfer serve`",
}


def choose_task(source: Source, wanted: Task | None = None) -> Task:
    """Returns the model's own task, or `wanted` if the model can do that. A decoder can both generate and embed."""
    if wanted not in (None, *KINDS):
        raise ModelError(f"unknown task {wanted!r:.80}; choose {', '.join(KINDS)}")
    raw = source.read_json("config.json")
    task: Task
    possible: list[Task]
    if raw.get("model_type") in BERT_TYPES:
        task = bert_task(raw)
        possible = [task]
    else:
        task = "embed" if any(kind == "Pooling" for kind, _ in list_modules(source)) else "generate"
        possible = ["generate", "embed"]
    if wanted and wanted not in possible:
        raise wrong_task_error(source.name, task, wanted)
    return wanted or task


def bert_task(raw: Mapping[str, Any]) -> Literal["embed", "rerank"]:
    return "rerank" if "ForSequenceClassification" in str(raw.get("architectures")) else "embed"


def wrong_task_error(name: str, task: Task, wanted: Task) -> ModelError:
    return ModelError(f"{name} is {KINDS[task]}, and cannot {wanted}; use it with {USES[task]}")


def list_modules(source: Source) -> list[tuple[str, str]]:
    """The class and the folder of each module in sentence-transformers' modules.json, if there is that file."""
    if not source.has("modules.json"):
        return []
    text = source.read_text("modules.json")
    try:
        return [(_class_name(module["type"]), module["path"]) for module in json.loads(text)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"modules.json of {source.name} is malformed ({error!r}); download it again") from error


def _class_name(path: str) -> str:
    """Drops the package of one of sentence-transformers' own classes, which differs between its versions."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path
