import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import jaxinfer
from jaxinfer.cli.main import main
from tests.adapters import random_lora
from tests.checkpoints import edit_tensors

QUICK = "--lengths", "170", "--windows", "1", "--draft", "none", "--max-batch", "1", "--max-slowdown", "100"


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch, in_this_process):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("Hello")
    (tmp_path / "problems.jsonl").write_text('{"question": "1 + 1?", "answer": "#### 2"}')
    (tmp_path / "text.txt").write_text("Some words to score. " * 20)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_the_gate_passes_a_fresh_int8_checkpoint_against_its_source(tiny):
    out = f"checkpoints/{tiny.name}-int8-rtn"
    assert run("quantize", "-m", tiny, "--quant", "int8").stdout.startswith(f"{out}: int8 by rtn, 0.2 MB")
    result = run("eval", "gate", "-m", out, "--prompts", "prompts.txt", "--gsm8k", "problems.jsonl", *QUICK)
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith(f"Before: {tiny}: float32, route native-")
    assert "too few to tell" in result.stdout
    assert result.stdout.endswith("Passed, with no verdict on: GSM8K, Facts recalled\n")


def test_the_gate_fails_a_damaged_model(tiny, editable):
    edit_tensors(editable, lambda all_: np.random.default_rng(0).shuffle(all_["model.layers.1.mlp.down_proj.weight"]))
    result = run("eval", "gate", "-m", editable, "--baseline", tiny, "--prompts", "prompts.txt", "--json", *QUICK)
    verdicts = {line["measure"]: line["verdict"] for line in json.loads(result.stdout)["lines"]}
    assert (result.exit_code, verdicts["KL divergence"], verdicts["GSM8K"]) == (1, "FAIL", "not run")
    assert f"jaxinfer eval quality -m {editable}" in json.loads(result.stdout)["next_steps"][0]


def test_a_failed_gate_names_a_command_that_loses_less(tiny):
    result = run("eval", "gate", "-m", tiny, "--quant", "int4", "--prompts", "prompts.txt", "--max-kl", 1e-3, *QUICK)
    assert result.exit_code == 1
    assert f"jaxinfer quantize -m {tiny} --quant int4 --method awq+gptq" in result.stdout


def test_a_checkpoint_from_another_machine_asks_for_its_baseline(tiny, tmp_path, monkeypatch):
    run("quantize", "-m", tiny, "--quant", "int8", "--out", "out")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert f"a folder called {tiny.name}; give it as --baseline" in run("eval", "quality", "-m", "out").stderr


def test_each_evaluation_runs_alone(tiny):
    def report(*arguments):
        return json.loads(run("eval", *arguments, "-m", tiny, "--draft", "none", "--max-batch", 1, "--json").stdout)

    quality = report("quality", "--quant", "int8", "--text", "text.txt")
    assert (quality["positions"], quality["kl_error"], 0 < quality["kl"] < 0.01) == (160, None, True)
    assert report("gsm8k", "problems.jsonl")["problems"] == 1
    assert [trial["depth"] for trial in report("recall", "--lengths", "170")["trials"]] == [0.1, 0.5, 0.9]
    assert report("consistency", "--prompts", "prompts.txt")["without_caching"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quality", "compared with itself"),
        ("quality --quant int8 --text prompts.txt", "has 5 tokens"),
        ("gate --quant int8 --baseline ./nowhere", "the baseline: there is no folder"),
        ("gate --quant int8 --problems 5", "needs --gsm8k"),
        ("recall --lengths 100,x", "'x' is not a valid integer"),
        ("recall --lengths 5000", "past the context"),
        ("recall --lengths 40", "too few to hide"),
    ],
)
def test_a_mistake_is_named(tiny, arguments, message):
    result = run("eval", *arguments.split(), "-m", tiny)
    assert result.exit_code != 0
    assert message in result.stderr


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("command", ["quality", "gate", "generate", "chat", "bench", "batch"])
def test_every_command_takes_an_adapter(tiny, model, pipe_in, command):
    """Each gives what it gives for the model with the adapter merged."""
    lora = random_lora(model, 0)
    jaxinfer.save(lora, "a=b")
    jaxinfer.save(jaxinfer.merge_lora(model, lora), "merged")

    def result(*options):
        small = *options, "--draft", "none", "--max-batch", 1
        if command == "quality":
            baseline = () if "--lora" in options else ("--baseline", tiny)
            return json.loads(run("eval", command, "--text", "text.txt", "--json", *baseline, *small).stdout)["kl"]
        if command == "gate":
            gate = run("eval", command, "--baseline", "merged", "--prompts", "prompts.txt", "--json", *options, *QUICK)
            return json.loads(gate.stdout)["passed"]
        if command == "batch":
            run(command, "prompts.txt", "-o", "out.jsonl", "--overwrite", "--max-tokens", 12, *small)
            return Path("out.jsonl").read_text()
        if command == "bench":
            report = json.loads(run(command, "--prompts", "prompts.txt", "--json", "--max-tokens", 4, *small).stdout)
            return report["lora"]
        pipe_in("Hello\n")
        return run(command, "--max-tokens", 12, *small).stdout

    tuned = result("-m", tiny, "--lora", "a=b")
    if command == "bench":
        assert tuned == "a=b"
    elif command == "quality":
        assert tuned == pytest.approx(result("-m", "merged"), rel=1e-3) and tuned > 0.01
    else:
        assert tuned == result("-m", "merged") != result("-m", tiny)
