import json

import numpy as np
import pytest
from click.testing import CliRunner

from jaxinfer.cli.main import main

pytestmark = pytest.mark.usefixtures("in_this_process")


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def test_a_bad_row_keeps_its_place(embedder, tmp_path):
    folder, oracle = embedder
    (data := tmp_path / "rows.csv").write_text(f"id,text,author\n1,a fox,x\n2,{'b' * 999},y\n3,jumps,z\n")
    result = run("embed", "-m", folder, "--data", data, "--prompt-name", "query")
    first, second, third = map(json.loads, result.stdout.splitlines())
    assert (result.exit_code, second["id"]) == (1, "2")
    assert "the model takes 600" in second["error"]
    assert "rows.csv, line 3" in result.stderr and "Ignoring 'author'" in result.stderr
    np.testing.assert_allclose(
        [first["embedding"], third["embedding"]], oracle.encode_query(["a fox", "jumps"]), atol=1e-5
    )
    assert run("embed", "-m", folder, "--data", data, "--truncate").exit_code == 0


def test_no_other_column_joins_the_text(embedder, tmp_path):
    folder, oracle = embedder
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"context": "a", "question": "fox", "text": "b"}))
    assert "see --field" in run("embed", "-m", folder, "--data", data).stderr
    line = json.loads(run("embed", "-m", folder, "--data", data, "--field", "question").stdout)
    np.testing.assert_allclose(line["embedding"], oracle.encode("fox"), atol=1e-5)


def test_quantize_refuses_a_decoder_that_embeds(editable, tmp_path):
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    (editable / "modules.json").write_text(json.dumps(modules))
    assert (
        "is an embedding model" in run("quantize", "-m", editable, "--quant", "int8", "--out", tmp_path / "out").stderr
    )


def test_texts_as_arguments(embedder):
    result = run("embed", "-m", embedder[0], "--dimensions", 3, "a", "b")
    assert [len(json.loads(line)["embedding"]) for line in result.stdout.splitlines()] == [3, 3]


def test_each_command_knows_the_kind_of_model(embedder, reranker, tiny, editable):
    assert "yes, as a reranker" in run("info", "-m", reranker[0]).stdout
    assert "`jaxinfer embed`" in run("generate", "-m", embedder[0], "a").stderr
    assert "is a reranker, and cannot embed" in run("embed", "-m", reranker[0], "a").stderr
    assert "are both generative" in run("serve", "--port", 0, tiny, editable).stderr
    assert "no effect without a generative model" in run("serve", "--port", 0, embedder[0], "--draft", "none").stderr
