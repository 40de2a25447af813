"""Two processes on loopback, through the command line."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import psutil
import pytest
from click.testing import CliRunner

from jaxinfer import LLM, SamplingParams
from jaxinfer.cli.main import main
from tests.server.running import Server, wait_until
from tests.vision import data_url, noise
from tests.vision_families import write_vision_family

PROMPT = "A prompt that is long enough to fill several pages of the cache"


def options_for(model, draft):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = "--coordinator", address, "--hosts", 2, "--host-index"
    return ["-m", model, "--draft", draft, "--max-batch", 1, "--tensor-parallel", 2, *hosts]


@pytest.fixture
def options(written):
    folder, _ = written("gpt_oss")
    return options_for(folder, folder)


@pytest.fixture
def expected(written):
    return LLM(written("gpt_oss")[0], draft="none").generate(PROMPT, SamplingParams(max_tokens=48))[0]


@contextlib.contextmanager
def host(*arguments):
    with subprocess.Popen([sys.executable, "-m", "jaxinfer", *map(str, arguments)], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def test_two_processes_give_one_device_s_tokens_with_a_drafter(options, expected):
    command = "generate", PROMPT, "--raw", "--json", "--max-tokens", 48, *options
    with host(*command, 0) as first, host(*command, 1) as second:
        for process in (first, second):
            reply = json.loads(process.communicate(timeout=600)[0])
            assert (process.returncode, reply["token_ids"]) == (0, expected.token_ids)
            assert sum(reply["stats"]["accepted_by_depth"]) > 0


def test_different_prompts_fail_on_every_host(tiny):
    options = options_for(tiny, "none")
    with host("generate", "one", *options, 0) as first, host("generate", "two", *options, 1) as second:
        assert [process.wait(300) for process in (first, second)] == [1, 1]


def test_the_second_host_follows_the_server_through_a_cancellation_to_its_end(options, expected, tmp_path):
    with host("serve", *options, 1) as second:
        with Server(tmp_path, *options, 0) as server:
            connection = server.abandonable({"prompt": "x", "max_tokens": 400, "n": 9, "stream": True, "stop": "zzz"})
            connection.getresponse().read(1)
            connection.close()
            server.wait_for_sequences(0, 0)
            server.client.completions.create(model="m", prompt="unseeded", max_tokens=20, logit_bias={"5": 2})
            reply = server.client.completions.create(model="m", prompt=PROMPT, max_tokens=48, temperature=0)
            assert reply.choices[0].text == expected.text
            parameters = {"properties": {"on": {"const": True}}, "required": ["on"], "additionalProperties": False}
            tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
            asked = {"messages": [{"role": "user", "content": "x"}], "tools": tools, "parallel_tool_calls": False}
            asked["extra_body"] = {"truncate_prompt_tokens": 100}  # the tools' text nearly fills this context
            called = server.client.chat.completions.create(model="m", **asked, tool_choice="required", temperature=0)
            assert called.choices[0].message.tool_calls[0].function.arguments == '{"on": true}'
        assert second.wait(60) == 0


@pytest.mark.slow
def test_the_second_host_follows_a_conversation_with_pictures(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_vision_family(folder, "qwen3_vl")
    options = options_for(folder, folder)
    parts = [{"type": "image_url", "image_url": {"url": data_url(noise(50, 70))}}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": parts}]
    expected = LLM(folder, draft="none").chat(messages, SamplingParams(max_tokens=12))
    with host("serve", *options, 1) as second:
        with Server(tmp_path, *options, 0) as server:
            for samples in (2, 1):
                asked = {"messages": messages, "max_tokens": 12, "temperature": 0, "n": samples, "logprobs": True}
                choice = server.client.chat.completions.create(model="m", **asked).choices[-1]
                logprobs = [token.logprob for token in choice.logprobs.content]
                assert logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert second.wait(60) == 0


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("name", ["127.0.0.1", socket.gethostname()], ids=["loopback", "own name"])
def test_hosts_listen_only_on_the_coordinator_s_interface(tiny, tmp_path, name):
    options = options_for(tiny, "none")
    address = socket.gethostbyname(name)
    index = options.index("--coordinator") + 1
    options[index] = options[index].replace("127.0.0.1", address)
    with host("serve", *options, 1) as second, Server(tmp_path, *options, 0) as server:
        sockets = [
            connection
            for process in (server.process, second)
            for connection in psutil.Process(process.pid).net_connections()
        ]
        listening = [
            connection.laddr
            for connection in sockets
            if connection.status == "LISTEN" and f":{connection.laddr.port}/" not in server.url
        ]
        assert len(listening) >= 3  # the coordinator, and each host's collectives
        assert {address.ip.removeprefix("::ffff:") for address in listening} == {address}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hosts 2", "go together"),
        ("--hosts 2 --host-index 0 --coordinator nowhere", "HOST:PORT"),
        ("--hosts 2 --host-index 2 --coordinator 127.0.0.1:1", "below --hosts"),
        ("--hosts 2 --host-index 1 --coordinator 127.0.0.1:1 --tensor-parallel 3", "cannot be 3"),
    ],
)
def test_mistakes_are_named_before_anything_waits(arguments, message):
    result = CliRunner().invoke(main, ["generate", "x", *arguments.split()])
    assert (result.exit_code, message in result.stderr) == (2, True)


_FAILING = """
import sys
from jaxinfer.cli.main import main
from jaxinfer.engine import model_runner

decode = model_runner.ModelRunner.decode
model_runner.ModelRunner.decode = lambda *given: decode(*given) if sys.argv[-1] not in "{}" else 1 / 0
main()
"""


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("failing", ["0", "1", "01"])
def test_a_step_that_fails_on_any_host_ends_all_with_one_message(tiny, tmp_path, failing):
    options = options_for(tiny, "none")
    logs = [tmp_path / f"{index}.log" for index in range(2)]
    command = [sys.executable, "-c", _FAILING.format(failing), "serve", "--port", "0", *map(str, options)]
    with contextlib.ExitStack() as stack:
        hosts = [
            subprocess.Popen([*command, str(index)], stderr=stack.enter_context(logs[index].open("w")))
            for index in (0, 1)
        ]
        for process in hosts:
            stack.callback(process.kill)
        wait_until(lambda: "Serving at" in logs[0].read_text(), seconds=600)
        url = logs[0].read_text().partition("Serving at")[2].split()[0]
        response = httpx2.post(f"{url}/completions", json={"prompt": "x"}, trust_env=False, timeout=120)
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
        assert [process.wait(60) for process in hosts] == [1, 1]
    for log in map(Path.read_text, logs):
        assert log.count("Error: this host or another has failed") == 1 and "Traceback" not in log, log
