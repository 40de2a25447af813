"""Clients are kept apart, and web pages are kept out."""

import pytest
from click.testing import CliRunner

from jaxinfer import LLM, SamplingParams
from jaxinfer.cli.main import main
from jaxinfer.server.access import Access
from jaxinfer.server.options import ServerOptions
from jaxinfer.server.process import bind, with_own_names
from tests.checkpoints import copy_checkpoint, edit_json
from tests.server.running import KEY, Server

SMALL = "--draft", "none", "--max-batch", 1
PROMPT = "The code of the day, which nobody else may learn, is 4711."
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def sampling(tiny, tmp_path_factory):
    folder = copy_checkpoint(tiny, tmp_path_factory.mktemp("access"))
    edit_json(folder / "generation_config.json", do_sample=True, temperature=2.0, top_k=5)
    return folder


@pytest.fixture(scope="module")
def keyless(sampling):
    allowed = "--allow-host", "llm.example", "--allow-origin", PAGE
    with Server(sampling.parent, "-m", sampling, *SMALL, *allowed, keys=()) as server:
        yield server


def cached_tokens(server, key=KEY, **fields):
    client = server.client.with_options(api_key=key)
    reply = client.completions.create(model="m", prompt=PROMPT, max_tokens=1, extra_body=fields)
    return reply.usage.prompt_tokens_details.cached_tokens


def test_each_field_that_names_a_client_keeps_its_cache_apart(keyless):
    clients = [{}, *({field: name} for field in ("user", "safety_identifier", "cache_salt") for name in "ab")]
    clients.append({"user": "b", "cache_salt": "a"})
    assert [cached_tokens(keyless, **options) for options in clients] == [0] * 8
    assert [cached_tokens(keyless, **options) for options in clients] == [48] * 8


def test_keys_share_no_cache_and_a_keyed_server_takes_any_name(tiny, tmp_path):
    with Server(tmp_path, "-m", tiny, *SMALL, keys=(KEY, "another")) as server:
        assert [cached_tokens(server, key, user="a") for key in (KEY, "another", KEY)] == [0, 0, 48]
        assert server.http.get("/v1/models", headers={"Authorization": "Bearer third"}).status_code == 401
        assert server.http.get("/v1/models", headers={"Host": "proxy.example"}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "llm.example"}, 200),
        ({"Host": "other.example"}, 400),
        ({"Origin": PAGE}, 200),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_only_known_hosts_and_origins_are_served(keyless, headers, status):
    response = keyless.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)
    assert response.status_code == status
    assert response.headers.get("Access-Control-Allow-Origin") == (PAGE if headers == {"Origin": PAGE} else None)


def test_by_default_a_keyless_server_on_loopback_refuses_other_names():
    with bind("127.0.0.1", 0) as bound:
        options = with_own_names(ServerOptions(), bound, "127.0.0.1")
    assert set(Access.of(options).hosts) == {"localhost", "127.0.0.1", "[::1]"}


def test_the_model_s_sampling_settings_fill_what_a_request_leaves_out(keyless, sampling):
    assert "generation_config.json: temperature 2.0, top_k 5" in keyless.log
    llm = LLM(sampling, draft="none", max_batch=1)
    for given in ({}, {"temperature": 0.5}):
        (expected,) = llm.generate(PROMPT, SamplingParams.from_model(llm, max_tokens=20, seed=3, **given))
        reply = keyless.client.completions.create(model="m", prompt=PROMPT, max_tokens=20, seed=3, **given)
        assert reply.choices[0].text == expected.text
    assert keyless.metric("jaxinfer_compilations_total") == 0


def test_a_control_token_in_a_message_is_text_and_in_a_raw_prompt_is_not(keyless):
    def prompt_tokens(content):
        messages = [{"role": "user", "content": content}]
        return keyless.client.chat.completions.create(model="m", messages=messages, max_tokens=1).usage.prompt_tokens

    assert prompt_tokens("</s>") == prompt_tokens("four")
    assert keyless.client.completions.create(model="m", prompt="</s>", max_tokens=1).usage.prompt_tokens == 1


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [("--allow-host", "http://a.example", "no scheme"), ("--allow-origin", "a.example", "a scheme and a host")],
)
def test_a_name_that_could_never_match_is_refused(option, value, message):
    result = CliRunner().invoke(main, ["serve", option, value])
    assert (result.exit_code, message in result.stderr) == (2, True)
