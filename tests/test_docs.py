"""The docs' examples run, and their links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import click
import pytest

from jaxinfer.cli.main import main
from tests.checkpoints import write_byte_tokenizer, write_model
from tests.marks import slow_unless
from tests.vision import drawing

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "checkpoints/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [(page, code) for page in PAGES for code in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize(
    "code",
    [pytest.param(code, id=page.stem, marks=slow_unless(page == PAGES[0])) for page, code in blocks("python")],
)
def test_the_python_runs(code):
    assert "assert" in code
    exec(code, {})


COMMANDS = [line for _, code in blocks("sh") for line in re.findall(r"^(?:scripts/)?jaxinfer (.*)", code, re.M)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a model of one layer, and each file that the commands name."""
    folder = tmp_path_factory.mktemp("docs")
    write_model(folder / "model", num_hidden_layers=1, max_position_embeddings=2048)
    write_byte_tokenizer(folder / "model")
    problems = [{"question": f"{n} and {n}?" * 9, "answer": str(2 * n)} for n in range(8)]
    for name in {name for line in COMMANDS for name in re.findall(r"\w+\.(?:jsonl|txt)", line)}:
        (folder / name).write_text("\n".join(map(json.dumps, problems)))
    (folder / "schema.json").write_text('{"type": "object"}')
    drawing(40, 10).save(folder / "photo.jpg")
    return folder


def parse(line):
    command = main
    words = shlex.split(re.sub(r"< (\S+)|> \S+", r"\1", line), comments=True)
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    return command, command.make_context(command.name, words)


def test_every_command_s_options_exist(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert len([parse(line) for line in COMMANDS]) > 30


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.partition("#")[0].strip()[:60])
def test_a_command_runs_in_small(line, folder, tmp_path, in_this_process, pipe_in, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    command, context = parse(line)
    given = context.params
    if command.name == "serve" or given.get("tuning") or given.get("url") or given.get("ray_address"):
        return  # they need a client, a GPU, a server or a cluster, so only their options are checked

    small = {"model": "model", "max_tokens": 4, "windows": 1, "problems": given.get("problems") and 2}
    small |= {"lengths": [300], "context": 300, "max_batch": 1, "max_kl": 9, "max_slowdown": 100}
    small |= {"out": tmp_path / "out", "start": given.get("start") and "model", "calibration_tokens": 512}
    if "/" in given.get("draft", ""):
        small["draft"] = "./model"
    if given.get("images") or command.name == "embed":
        del small["model"]  # the small model can do neither
    if command.name == "batch":
        small["output"] = str(tmp_path / given["output"])
    if command.name == "gate":
        small |= {"quant": "int8", "max_perplexity_rise": 100}
    if command.name in ("drafter", "student") or given.get("method") == "qat":
        small |= {"minutes": None, "steps": 1, "width": 128, "reply_tokens": 8}
    if command.name == "finetune":
        small |= {"steps": 1, "width": 128}
    if command.name == "batch" and not given["score"]:
        context.set_parameter_source("max_tokens", click.core.ParameterSource.COMMANDLINE)
    pipe_in("Hello\n")  # for `chat`
    given.update({name: value for name, value in small.items() if name in given})
    try:
        with context:
            command.invoke(context)
    except SystemExit as exit:
        assert not exit.code
    assert Path(given["output"]).read_bytes() if command.name == "batch" else capsys.readouterr().out


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {file}#{anchor}"
