"""/load_lora_adapter and /unload_lora_adapter, as vLLM has them. Adapters come from one folder alone."""

import logging
import threading
from pathlib import Path

from pydantic import Field

from jaxinfer.errors import ModelError
from jaxinfer.loading.peft_reader import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jaxinfer.server.errors import ApiError
from jaxinfer.server.schema import Body
from jaxinfer.server.served_models import ServedModels

logger = logging.getLogger(__name__)


class UnloadLoraBody(Body):
    """The body of a request to /unload_lora_adapter."""

    lora_name: str = Field(min_length=1, max_length=256)

    unused = {"lora_int_id", "lora_path"}

    @property
    def sequences(self) -> int:
        return 0  # a full queue does not refuse it


class LoadLoraBody(UnloadLoraBody):
    """The body of a request to /load_lora_adapter."""

    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


class LoraFolder:
    """Loads and unloads the generative model's adapters. Each method returns the text of its response."""

    def __init__(self, folder: Path, models: ServedModels) -> None:
        if not folder.is_dir():
            raise ModelError(f"there is no folder {folder} of adapters")
        llm = models.generative
        if llm is None or not llm.engine.runner.has_adapters:
            raise ModelError("a folder of adapters needs a generative model that has room for them; give it max_loras")
        if llm.engine.placement.spans_hosts:
            raise ModelError("a model on several hosts cannot load adapters while it serves; give them with --lora")
        self._folder = folder.resolve()
        self._models = models
        self._llm = llm
        self._lock = threading.Lock()

    def load(self, body: LoadLoraBody) -> str:
        name = body.lora_name
        if not name.isprintable():
            raise ApiError(400, "lora_name has a character that cannot be printed", param="lora_name")
        if not self._models.is_adapter(name):
            raise ApiError(400, f"{name!r} is the name of a model; give the adapter another", param="lora_name")
        path = self._find(body.lora_path)
        with self._lock:
            if name in self._llm.loras and not body.load_inplace:  # clients look for these words
                message = f"the adapter {name!r} has already been loaded; set load_inplace to replace it"
                raise ApiError(400, message, param="lora_name")
            try:
                self._llm.set_lora(name, path)
            except ModelError as error:
                raise ApiError(400, str(error).replace(f"{self._folder}/", ""), param="lora_path") from None
        logger.info("Loaded the adapter %a", name)
        return f"Success: LoRA adapter '{name}' added successfully."

    def unload(self, body: UnloadLoraBody) -> str:
        name = body.lora_name
        with self._lock:
            if name not in self._llm.loras:
                raise ApiError(404, f"there is no adapter {name!r:.80} here", param="lora_name", code="model_not_found")
            self._llm.remove_lora(name)
        logger.info("Unloaded the adapter %a", name)
        return f"Success: LoRA adapter '{name}' removed successfully."

    def _find(self, given: str) -> Path:
        """The error is the same for a path outside the folder, so that clients learn nothing of other files."""
        try:
            path = (self._folder / given).resolve()
            files = [(path / name).resolve() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
            if all(file.is_relative_to(self._folder) for file in (path, *files)) and files[0].is_file():
                return path
        except (OSError, ValueError, RuntimeError):  # too long, a null character, or a loop of links
            pass
        raise ApiError(404, f"the server's folder of adapters has no adapter {given!r:.80}", param="lora_path")
