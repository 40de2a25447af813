"""The server's models, by the names that requests give them."""

from collections.abc import Mapping

from jaxinfer.errors import ModelError
from jaxinfer.llm import LLM
from jaxinfer.server.errors import ApiError
from jaxinfer.server.fields import Json
from jaxinfer.tasks import KINDS, Task

_ROUTES: dict[Task, str] = {"generate": "/v1/chat/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


class ServedModels:
    """At most one generative model, with its adapters, and any number of embedding models and rerankers."""

    def __init__(self, by_name: Mapping[str, LLM]) -> None:
        """A model may have several names."""
        self._by_name = by_name
        generative = {llm for llm in by_name.values() if llm.task == "generate"}
        if len(generative) > 1:
            raise ModelError("a server takes one generative model")
        self.generative = next(iter(generative), None)
        self.encoders = [llm for llm in dict.fromkeys(by_name.values()) if llm.task != "generate"]

    @property
    def names(self) -> list[str]:
        return [*self._by_name, *(self.generative.loras if self.generative else ())]

    def is_adapter(self, name: str) -> bool:
        return name not in self._by_name

    def find(self, name: str) -> LLM:
        llm = self._by_name.get(name, self.generative)
        if llm is None or name not in self.names:
            known = ", ".join(map(repr, self.names))
            message = f"there is no model {name!r:.80} here; this server has {known}, and --name adds a name"
            raise ApiError(404, message, param="model", code="model_not_found")
        return llm

    def choose(self, name: str | None, task: Task) -> str:
        """Returns the name of the model for a request. A request that names none gets the first model for its route."""
        suitable = [known for known, llm in self._by_name.items() if llm.task == task]
        needed = f"this route needs {KINDS[task]}"
        if not suitable:
            message = f"{needed}, and this server has none; add one to `jaxinfer serve`"
            raise ApiError(400, message, param="model", code="wrong_model_type")
        if not name:
            return suitable[0]
        if (found := self.find(name).task) != task:
            message = f"{name!r} is {KINDS[found]}, for {_ROUTES[found]}, and {needed}; give the model {suitable[0]!r}"
            raise ApiError(400, message, param="model", code="wrong_model_type")
        return name

    def describe(self, name: str) -> Json:
        """The fields of a model's card that depend on the model."""
        llm = self.find(name)
        facts: Json = {"task": llm.task, "max_model_len": llm.context_length}
        if llm.task != "generate":
            encoder = llm.encoder
            facts |= {"precision": encoder.precision, "route": encoder.route.name}
            return facts | ({"dimensions": encoder.dimensions} if llm.task == "embed" else {})
        facts |= {"precision": llm.model.precision, "route": llm.model.route.name, "draft": llm.draft}
        facts["input_modalities"] = ["text", "image"] if llm.reads_pictures else ["text"]
        return facts | ({"parent": self.choose(None, "generate")} if self.is_adapter(name) else {})
