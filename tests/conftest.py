import functools
import gc
import os
import shlex
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault(  # compiling takes most of the time, so XLA optimises less, and uses its older emitters
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_disable_hlo_passes=while-loop-invariant-code-motion,while-loop-constant-sinking,reshape-mover"
    + (" --xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else ""),
)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's threads spin, and starve the other test worker

import pytest
from hypothesis import settings

from tests.checkpoints import copy_checkpoint, write_byte_tokenizer, write_model
from tests.encoders import write_embedder, write_transformer
from tests.families import write_family
from tests.vision import write_vision_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("first_case_in_ci"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)
        if _needs_clang_s_gguf_kernels(item):
            item.add_marker(pytest.mark.slow)


def _needs_clang_s_gguf_kernels(item):
    """They are a second library, and CI has time to build that only once."""
    from jaxinfer.quant.formats import LAYOUTS

    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = [value for value in values if isinstance(value, str)]
    return "clang" in names and any(name in LAYOUTS and LAYOUTS[name].planes for name in names)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a small random Llama, a tokenizer of bytes, and no end token."""
    folder = tmp_path_factory.mktemp("tiny")
    write_model(folder)
    write_byte_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Gives a family's folder and its torch model."""

    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, write_family(folder, family)

    return write


@pytest.fixture(scope="session", autouse=True)
def untimed_costs():
    """Measured costs would make the size of a tree, and so the number of steps, depend on the machine's load."""
    from jaxinfer.decode.budget import Costs
    from jaxinfer.engine import draft_policy

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            draft_policy, "measured_costs", lambda target, small, batch, _: Costs.assumed(target, small, batch)
        )
        patch.setattr(
            draft_policy, "CostTracker", type("Fixed", (draft_policy.CostTracker,), {"_fit": lambda *_: None})
        )
        patch.setattr(
            draft_policy, "measured_plain_step", lambda model, batch, _: Costs.assumed(model, None, batch).verify[batch]
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def no_programs_on_disk():
    """They would outlive the tests, and hide compilations from those that count them."""
    from jaxinfer.engine.executable_cache import executable_cache

    executable_cache.is_enabled = False


@pytest.fixture(autouse=True)
def room_to_compile():
    """Each kept program holds memory mappings. Linux allows a process 65,530, and XLA crashes when they run out."""
    import jax

    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 40_000:
        gc.unfreeze()
        jax.clear_caches()


@pytest.fixture(autouse=True)
def quick_collections(room_to_compile):
    """JAX's caches grow to millions of objects, which each of the product's garbage collections would walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def in_this_process(monkeypatch):
    """Lets a command run in the tests' process, and leave its settings alone."""
    for module in ("startup", "batch", "comparison", "distill", "finetune", "info", "quantize", "serve"):
        monkeypatch.setattr(f"jaxinfer.cli.{module}.configure_process", lambda: None)
    monkeypatch.setattr("jaxinfer.cli.finetune.keep_all_freed_memory", lambda: None)


@pytest.fixture
def pipe_in(tmp_path):
    """Puts text on file descriptor 0, from which a command in this process reads its standard input."""
    original = os.dup(0)

    def pipe(text):
        (path := tmp_path / "standard-input").write_text(text)
        with path.open() as file:
            os.dup2(file.fileno(), 0)

    yield pipe
    os.dup2(original, 0)
    os.close(original)


@pytest.fixture
def copying_compiler():
    """A value for CXX that builds the CPU kernels at once, by copying the library that the real compiler has built."""
    from jaxinfer.backends.cpu import build

    library = build.build_library(build.supported_instruction_sets()[0])
    script = 'case "$*" in *-shared*) cp "$0" "${@: -1}" ;; *) exec c++ "$@" ;; esac'
    return shlex.join(["bash", "-c", script, str(library)])


@pytest.fixture
def editable(tiny, tmp_path):
    return copy_checkpoint(tiny, tmp_path)


@pytest.fixture(scope="session")
def model(tiny):
    import jaxinfer

    return jaxinfer.load(tiny)


@pytest.fixture(scope="session")
def oracle(tiny):
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM.from_pretrained(tiny).eval()


@pytest.fixture
def compilations():
    """A list that grows with each program that XLA compiles."""
    import jax.monitoring

    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """The folder of a small random BERT with dense layers and prompts, and its `SentenceTransformer`."""
    folder = tmp_path_factory.mktemp("embedder")
    return folder, write_embedder(folder, "bert", dense=True, prompts={"query": "Q: ", "passage": "P: "})


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    """The folder of a small random BERT with one label, and its `CrossEncoder`."""
    from sentence_transformers import CrossEncoder

    folder = write_transformer(tmp_path_factory.mktemp("reranker"), "bert", labels=1)
    return folder, CrossEncoder(str(folder), device="cpu")


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of a small random model that reads pictures."""
    return write_vision_model(tmp_path_factory.mktemp("seeing"))
