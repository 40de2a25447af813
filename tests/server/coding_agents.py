"""Runs Codex CLI, Claude Code and opencode. JAXINFER_TEST_AGENTS names a folder in which npm has installed them.

Each gets an empty environment, a scratch home and a dummy key. Call `run` only inside `in_network_namespace`.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

FOLDER = os.environ.get("JAXINFER_TEST_AGENTS")
CONTEXT = 32768  # as in the recipes of docs/clients.md
FILE = "paint.txt"
OLD_TEXT = "The hall is to be grey.\n"
NEW_TEXT = "The hall is to be ultramarine.\n"

_MCP_COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
_WALL = {"wall": {"room": "hall", "floor": 2}}


class Agent(NamedTuple):
    model: str
    prepare: Callable  # takes the server's root URL, the model and the home; returns the command and the environment
    calls: Callable  # takes the file's path; returns the calls that read it, ask the MCP server, and edit it


def _program(name):
    return str(Path(FOLDER, "node_modules", ".bin", name))


def _codex(root, model, home):
    (home / ".codex").mkdir(exist_ok=True)
    settings = f"""
        model = "{model}"
        model_provider = "jaxinfer"
        model_context_window = {CONTEXT}
        model_providers.jaxinfer = {{ name = "jaxinfer", base_url = "{root}/v1" }}
        mcp_servers.notes = {{ command = "{_MCP_COMMAND[0]}", args = ["{_MCP_COMMAND[1]}"], required = true }}
    """
    (home / ".codex" / "config.toml").write_text(settings)
    command = [_program("codex"), "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
    return command, {}


def _claude_code(root, model, home):
    servers = {"mcpServers": {"notes": {"command": _MCP_COMMAND[0], "args": _MCP_COMMAND[1:]}}}
    command = [_program("claude"), "--mcp-config", json.dumps(servers), "--allowedTools", "Edit,mcp__notes", "--print"]
    return command, {"ANTHROPIC_BASE_URL": root, "ANTHROPIC_API_KEY": "unused", "ANTHROPIC_MODEL": model}


def _opencode(root, model, home):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{root}/v1", "apiKey": "unused"}}
    settings = {
        "model": f"jaxinfer/{model}",
        "provider": {"jaxinfer": provider | {"models": {model: {"limit": {"context": CONTEXT, "output": 8192}}}}},
        "mcp": {"notes": {"type": "local", "command": _MCP_COMMAND}},
    }
    (home / ".config" / "opencode").mkdir(parents=True, exist_ok=True)
    (home / ".config" / "opencode" / "opencode.json").write_text(json.dumps(settings))
    return [_program("opencode"), "run"], {}


def _patch(path):
    return f"*** Begin Patch\n*** Update File: {path.name}\n@@\n-{OLD_TEXT}+{NEW_TEXT}*** End Patch"


AGENTS = {
    "Codex CLI": Agent(
        "local",
        _codex,
        lambda path: [
            ("exec_command", {"cmd": f"cat {path.name}"}),
            ("mcp__notes__colour_of", _WALL),
            ("exec_command", {"cmd": f"sed -i s/grey/ultramarine/ {path.name}"}),
        ],
    ),
    # For a name that it knows, it defers its MCP tools, and offers a custom tool.
    "Codex CLI, known model": Agent(
        "gpt-5.5",
        _codex,
        lambda path: [
            ("exec_command", {"cmd": f"cat {path.name}"}),
            ("tool_search", {"query": "colour of a wall"}),
            ("mcp__notes__colour_of", _WALL),
            ("apply_patch", {"input": _patch(path)}),
        ],
    ),
    "Claude Code": Agent(
        "local",
        _claude_code,
        lambda path: [
            ("Read", {"file_path": str(path)}),
            ("ToolSearch", {"query": "select:mcp__notes__colour_of", "max_results": 1}),
            ("mcp__notes__colour_of", _WALL),
            ("Edit", {"file_path": str(path), "old_string": "grey", "new_string": "ultramarine"}),
        ],
    ),
    "opencode": Agent(
        "local",
        _opencode,
        lambda path: [
            ("read", {"filePath": str(path)}),
            ("notes_colour_of", _WALL),
            ("edit", {"filePath": str(path), "oldString": "grey", "newString": "ultramarine"}),
        ],
    ),
}


def in_network_namespace(*command):
    """The command, to be run where there is no network but a loopback of its own."""
    return [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
        *map(str, command),
    ]


def run(agent, root, home, project, task, seconds=300):
    """Runs one session in the project's folder, and returns what it printed."""
    assert not any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex())
    command, environment = agent.prepare(root, agent.model, home)
    environment |= {"HOME": str(home), "PATH": f"{Path(shutil.which('node')).parent}:{os.defpath}"}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": seconds}
    session = subprocess.run([*command, task], env=environment, cwd=project, **options)
    assert session.returncode == 0, session.stdout + session.stderr
    return session.stdout
