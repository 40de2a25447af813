"""Agent frameworks, unmodified, against a real model."""

import json
import subprocess
import sys
import tempfile

import pytest

from jaxinfer.defaults import DEFAULT_MODEL
from tests.server import clients
from tests.server.running import KEY, Server
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

SHARED, *RECIPES = [code for page, code in blocks("py") if page.name == "clients.md"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Greedy, as the clients send no temperature and no seed, and a test must be repeatable."""
    options = "--quant", "int8", "--max-batch", 1, "--cache-tokens", 2048, "--temperature", 0
    with Server(tmp_path_factory.mktemp("clients"), DEFAULT_MODEL, *options) as running:
        yield running


def run_python(server, *arguments):
    settings = {"OPENAI_BASE_URL": server.url, "ANTHROPIC_BASE_URL": server.root}
    settings |= {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY, "OPENAI_AGENTS_DISABLE_TRACING": "1"}  # it uploads
    settings |= {"PYTHONPYCACHEPREFIX": sys.pycache_prefix or ""}
    with tempfile.TemporaryDirectory() as home:  # so that no client finds the user's own keys or settings
        output = subprocess.check_output([sys.executable, *arguments], env=settings | {"HOME": home}, timeout=300)
    return json.loads(output)


@pytest.mark.parametrize("mode", ["whole", "streamed"])
@pytest.mark.parametrize("name", clients.CLIENTS)
def test_each_client_finishes_a_tool_loop_with_a_typed_result(server, name, mode):
    assert run_python(server, clients.__file__, name, mode) == [["Lima"], {"city": "Lima", "celsius": 18}]
    assert "unknown field" not in server.log


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.split()[1])
def test_the_docs_recipes_for_clients_run(server, recipe):
    code = f"{SHARED}\n{recipe}\nprint(weather.model_dump_json())".replace('local"', 'm"')
    assert run_python(server, "-c", code) == {"city": "Lima", "celsius": 18}
