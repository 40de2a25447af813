"""The examples for LangChain and LlamaIndex, with real models, in a network namespace that has only our server.

JAXINFER_TEST_RAG_PYTHON names a Python that has the examples' packages.
"""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxinfer import LLM
from tests.encoders import MINILM, MS_MARCO
from tests.server.coding_agents import in_network_namespace
from tests.server.running import Server

PYTHON = os.environ.get("JAXINFER_TEST_RAG_PYTHON")
EXAMPLES = Path(__file__).parents[2] / "scripts" / "examples"
CHAT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # the 360M model mixes up two retrieved prices, in transformers too

TRADES = "baker smith weaver potter miller tailor cooper mason brewer farmer".split()  # noqa: SIM905
TOWNS = "Lima Oslo Cairo Delhi Quito Perth Turin Lyon Kyoto Accra".split()  # noqa: SIM905
ANIMALS = "goat parrot horse rabbit turtle donkey ferret goose lizard sheep".split()  # noqa: SIM905


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="needs a Python with LangChain and LlamaIndex")
def test_each_framework_indexes_a_thousand_paragraphs_retrieves_and_answers(tmp_path):
    for name in (CHAT, MINILM, MS_MARCO):
        LLM(name, draft="none")  # nothing can be downloaded in the namespace
    command = in_network_namespace(sys.executable, "-m", __name__, tmp_path)
    answers = subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, text=True).split("\0")[:-1]
    print(answers)
    assert ["1357" in answer for answer in answers] == [True, True]


def run_examples(scratch):
    owners = enumerate(itertools.product(TRADES, TOWNS, ANIMALS), start=1000)
    paragraphs = [
        f"The {trade} of {town} keeps a {animal}. That {animal} cost {price} coins."
        for price, (trade, town, animal) in owners
    ]
    (scratch / "facts.txt").write_text("\n\n".join(paragraphs))
    question = "How many coins did the goose of the potter of Perth cost?"
    options = "--name", "local", "--quant", "int8", "--draft", "none", "--cache-tokens", 2048
    with Server(scratch, CHAT, MINILM, MS_MARCO, *options, keys=()) as server:
        for example in ("rag_langchain.py", "rag_llamaindex.py"):
            command = [PYTHON, EXAMPLES / example, server.url, scratch / "facts.txt", question]
            print(subprocess.check_output(command, env={"HOME": str(scratch)}, text=True), end="\0")


if __name__ == "__main__":
    run_examples(Path(sys.argv[1]))
