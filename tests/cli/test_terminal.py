"""The commands at a terminal and in pipes."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from pexpect.fdpexpect import fdspawn

from jaxinfer import LLM, SamplingParams
from jaxinfer.cli.main import main
from jaxinfer.cli.output import escape_for_terminal
from tests.checkpoints import SMOLLM

COMMAND = [sys.executable, "-m", "jaxinfer"]


@pytest.fixture(autouse=True)
def in_the_foreground():
    """A shell's background job ignores Ctrl-C, and so would each command that it starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def chatting():
    ours, theirs = os.openpty()
    command = "setsid", "--ctty", *COMMAND, "chat", "-m", SMOLLM, "--quant", "int8", "--max-tokens", "200"
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        yield process, fdspawn(ours, encoding="utf-8", timeout=300)
        process.kill()
    os.close(ours)


def test_chat_edits_lines_and_outlives_ctrl_c(chatting):
    process, terminal = chatting

    def answer(keys):
        terminal.expect_exact("> ")
        terminal.send(keys + "\r")
        terminal.expect(r"\d+ tokens .*first token")
        return terminal.before

    terminal.expect_exact("> ")
    terminal.send("My dog is called Biscuit. Write a very long story about the sea.\r")
    terminal.expect(r"\n(\S+ ){8}")
    terminal.send("\x03")  # Ctrl-C
    terminal.expect_exact("> ")
    assert "first token" not in terminal.before
    terminal.send("a line that is given up")
    terminal.expect_exact("given up")
    terminal.send("\x03")
    assert "Biscuit" in answer("is my dog called? One word.\x01What ")  # Ctrl-A goes to the line's start
    terminal.expect_exact("> ")
    terminal.send("/clear\r")
    recalled = answer("\x1b[A\x1b[A")
    assert "dog called" in recalled and "Biscuit" not in recalled
    terminal.expect_exact("> ")
    terminal.send("\x04")
    assert process.wait(60) == 0


def test_prompts_from_a_pipe_are_answered_as_they_come_until_the_reader_leaves(tiny):
    expected = LLM(tiny).generate("a", SamplingParams(max_tokens=12))[0].token_ids
    command = [*COMMAND, "generate", "-m", tiny, "--prompts", "-", "--raw", "--json", "--max-tokens", "12"]
    with subprocess.Popen(command, bufsize=0, stdin=-1, stdout=-1, stderr=-1) as process:

        def ask(line):
            process.stdin.write(line + b"\n")
            return json.loads(process.stdout.readline())

        assert "not valid JSON" in ask(b'{"prompt": oops}')["error"]
        assert ask(b'{"prompt": "a"}')["token_ids"] == expected
        assert "not valid Unicode" in ask(rb'"\ud800"')["error"]
        assert ask(b'"a"')["token_ids"] == expected
        process.stdout.close()
        process.stdin.write(b'"a"\n')
        assert process.wait(60) == 1
        log = process.stderr.read().decode()
    assert "Error: standard input, line 1: " in log and "standard input, line 4: 12 tokens" in log
    assert not re.search("Traceback|Broken|Fatal", log)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("generat", 2, "No such command"),
        ("--nope", 2, "No such option"),
        ("generate Hi --quant int3", 2, "'int3' is not one of .* generate --help"),
        ("distill drafter", 2, "Missing option '--data'"),
        ("generate --prompts nowhere.txt", 2, "does not exist"),
        ("bench --users 3", 2, "--users has no effect without --load"),
        ("generate Hi --cache-dir-gb 1", 2, "--cache-dir-gb has no effect without --cache-dir"),
        ("generate Hi --top-p nan", 1, "top_p must be from 0 to 1, not nan"),
    ],
)
def test_a_mistake_gets_one_line(line, status, message):
    result = CliRunner().invoke(main, line)
    assert (result.exit_code, result.stdout) == (status, "")
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr)


def test_a_full_disk_gets_one_line():
    result = subprocess.run(["sh", "-c", '"$@" > /dev/full', "sh", *COMMAND, "info"], capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch("Error: .*No space left on device\n", result.stderr)


@pytest.mark.parametrize(
    ("platforms", "status", "message"),
    [
        ("", 0, "JAX runs on the CPU; to use the NVIDIA L4, install jaxinfer with its cuda12 or cuda13 extra\n"),
        ("cuda", 1, "Error: JAX cannot start on cuda .*cuda12 or cuda13 extra\n"),
        ("cpu", 0, ""),
    ],
)
def test_a_card_that_jax_cannot_use_gets_a_hint(tmp_path, platforms, status, message):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA L4")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "JAX_PLATFORMS": platforms}
    result = subprocess.run([*COMMAND, "info"], env=environment, capture_output=True, text=True)
    assert result.returncode == status
    assert re.fullmatch(message, "".join(line for line in result.stderr.splitlines(True) if "JAX" in line))


def test_ctrl_c_ends_a_command_as_the_shell_expects(tiny):
    command = [*COMMAND, "generate", "-m", tiny, "--prompts", "-", "--max-tokens", "1"]
    with subprocess.Popen(command, bufsize=0, stdin=-1, stdout=-1, stderr=-1) as process:
        process.stdin.write(b"Hello\n")
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
        assert b"Traceback" not in process.stderr.read()


def test_a_prompt_that_is_too_long_is_named_before_any_is_timed(tiny, tmp_path, in_this_process):
    (tmp_path / "prompts.txt").write_text("a\n" + "x" * 400)
    for command in ("bench", "bench --load users", "eval consistency"):
        result = CliRunner().invoke(main, f"{command} -m {tiny} --prompts {tmp_path}/prompts.txt")
        assert "prompts.txt, line 2: the prompt has 4" in result.stderr


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, r"\x1b" * 3), (False, "\x1b" * 3)])
def test_a_terminal_is_not_sent_a_reply_s_escape_sequences(monkeypatch, is_terminal, shown):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert escape_for_terminal("a\tb\n" + "\x1b" * 3) == "a\tb\n" + shown
