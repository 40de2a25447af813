import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from jaxinfer.cli.main import main

QUICK = "--data", "data.txt", "--steps", 2, "--width", 64, "--reply-tokens", 8


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch, in_this_process):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.txt").write_text("".join(f"What is {n} and {n}?\n" for n in range(8)))


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_a_drafter_is_trained_and_used(tiny):
    result = run("distill", "drafter", "-m", tiny, "--guesses", 2, "--layers", 1, *QUICK)
    out = f"checkpoints/{tiny.name}-drafter"
    assert result.stdout.startswith(f"{out}: a drafter of 2 tokens, from 2 steps on 7 examples")
    assert "Held-out accepted to depth 2: " in result.stdout
    assert "already holds a checkpoint" in run("distill", "drafter", "-m", tiny, *QUICK).stderr

    result = run("generate", "-m", tiny, "--draft", out, "--no-draft-lookup", "--max-tokens", 4, "--json", "Hi")
    assert len(json.loads(result.stdout)["token_ids"]) == 4
    assert f"{out} (int8)" in result.stderr
    assert "give it to --draft" in run("generate", "-m", out, "Hi").stderr


def test_a_student_keeps_the_layers_that_are_listed(tiny):
    result = run("distill", "student", "-m", tiny, "--layers", "1,", "--out", "small", *QUICK)
    assert "Held-out top-1 agreement: " in result.stdout
    assert json.loads(Path("small/jaxinfer.json").read_text())["made"]["training"]["layers"] == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("distill", "student", *QUICK), "--student, or the layers to keep with --layers"),
        (("distill", "student", "--layers", "0,2", *QUICK), "from 0 to 1, not 2"),
        (("distill", "drafter", "--minutes", 1, *QUICK), "minutes or steps, not both"),
        (("quantize", "--method", "qat"), "give one with --data"),
        (("quantize", "--method", "gptq", *QUICK), "method gptq does not train"),
        (("generate", "--no-draft-lookup", "Hi"), "to draft without lookup"),
    ],
)
def test_mistakes_get_a_message(tiny, arguments, message):
    result = run(*arguments, "-m", tiny)
    assert result.exit_code == 1
    assert message in result.stderr
