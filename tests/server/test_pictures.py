"""Pictures in the three protocols, and where the server may get them from."""

import base64
import http.server
import threading

import anthropic
import openai
import pytest

from jaxinfer import LLM, RequestError, SamplingParams
from jaxinfer.server.picture_access import PictureAccess
from tests.server.running import KEY, Server
from tests.vision import data_url, file_bytes, message, noise

PICTURE = noise(40, 30)
URL = data_url(PICTURE)
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}}
TEXT = {"type": "text", "text": "What?"}
GREEDY = {"model": "m", "temperature": 0}


class Host(http.server.BaseHTTPRequestHandler):
    """Serves the picture, or with a query, a redirect to that URL."""

    def do_GET(self):
        self.server.paths.append(self.path)
        target = self.path.partition("?")[2]
        self.send_response(302 if target else 200)
        self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(file_bytes(PICTURE))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Two web servers on loopback. The tests allow only the first."""
    servers = [http.server.HTTPServer(("127.0.0.1", 0), Host) for _ in range(2)]
    for server in servers:
        server.paths = []
        server.name = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    (root / "open").mkdir()
    for path in (root / "open" / "a b.png", root / "secret.png"):
        PICTURE.save(path)
    (root / "open" / "link.png").symlink_to(root / "secret.png")
    return root / "open"


@pytest.fixture(scope="module")
def server(tmp_path_factory, seeing, hosts, folder):
    options = "--draft", "none", "--max-batch", 1, "--allow-image-host", hosts[0].name, "--allow-image-dir", folder
    with Server(tmp_path_factory.mktemp("server"), seeing, *options) as server:
        yield server


@pytest.fixture(scope="module")
def expected(seeing):
    return LLM(seeing, draft="none").chat([message(PICTURE, "What?")], SamplingParams(max_tokens=8))


def chat(server, url):
    content = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, TEXT]
    return server.client.chat.completions.create(
        **GREEDY, messages=[{"role": "user", "content": content}], max_tokens=8
    )


def test_each_protocol_gives_the_library_s_reply(server, expected):
    assert chat(server, URL).choices[0].message.content == expected.content

    content = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}]
    first = server.client.responses.create(**GREEDY, input=[{"role": "user", "content": content}], max_output_tokens=8)
    assert first.output_text == expected.content
    later = server.client.responses.create(**GREEDY, input="And?", previous_response_id=first.id, max_output_tokens=1)
    assert later.usage.input_tokens_details.cached_tokens >= 64

    client = anthropic.Anthropic(base_url=server.root, api_key=KEY, max_retries=0)
    request = {"model": "m", "messages": [{"role": "user", "content": [BLOCK, TEXT]}]}
    assert (
        client.messages.create(**request, max_tokens=8, extra_body={"temperature": 0}).content[0].text
        == expected.content
    )
    assert client.messages.count_tokens(**request).input_tokens == len(expected.prompt_token_ids)
    assert server.client.models.retrieve("m").limits["body_bytes"] == 32_000_000


def test_a_picture_in_a_tool_s_result_reaches_the_model(server):
    def logprobs_after(picture):
        call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {
            "role": "tool",
            "tool_call_id": "a",
            "content": [{"type": "image_url", "image_url": {"url": picture}}],
        }
        messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}, result]
        reply = server.client.chat.completions.create(**GREEDY, messages=messages, max_tokens=1, logprobs=True)
        return reply.choices[0].logprobs.content[0].logprob

    assert logprobs_after(URL) == logprobs_after(URL) != logprobs_after(data_url(noise(40, 30, seed=1)))

    def count_tokens(content):
        use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
        result = {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": content, "is_error": True}],
        }
        body = {"messages": [{"role": "user", "content": "Go"}, use, result]}
        return server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    assert count_tokens([BLOCK]) - count_tokens([]) > 60


def test_a_named_host_and_folder_serve(server, hosts, folder, expected):
    allowed = f"http://{hosts[0].name}"
    for url in (f"{allowed}/a.png", f"{allowed}/?{allowed}/b.png", (folder / "a b.png").as_uri()):
        assert chat(server, url).choices[0].message.content == expected.content


def test_nothing_else_is_fetched_or_opened(server, hosts, folder):
    allowed, other = (host.name for host in hosts)
    secret = folder.parent / "secret.png"
    for url in (
        f"http://{other}/a.png",
        f"http://{allowed}/?http://{other}/a.png",
        f"http://{allowed}@{other}/a.png",
        f"http://{allowed}/?{secret.as_uri()}",
        secret.as_uri(),
        str(secret),
        f"{folder.as_uri()}/../secret.png",
        (folder / "link.png").as_uri(),
        "http://[",
    ):
        with pytest.raises(openai.BadRequestError, match="picture"):
            chat(server, url)
    assert not hosts[1].paths


def test_by_default_only_a_data_url_is_read(hosts, folder):
    assert PictureAccess().read(URL) == file_bytes(PICTURE)
    for url in (f"http://{hosts[0].name}/a.png", (folder / "a b.png").as_uri()):
        with pytest.raises(RequestError, match="--allow-image"):
            PictureAccess().read(url)
    with pytest.raises(RequestError, match="over 100 bytes"):
        PictureAccess([hosts[0].name], max_fetched_bytes=100).read(f"http://{hosts[0].name}/a.png")


def test_a_damaged_picture_gets_a_400(server):
    with pytest.raises(openai.BadRequestError, match="a picture is damaged"):
        chat(server, f"data:image/png;base64,{base64.b64encode(file_bytes(PICTURE)[:500]).decode()}")


def test_an_unreadable_picture_in_the_history_ends_no_conversation(server, hosts):
    def ask(*parts):
        history = [{"role": "user", "content": [*parts, TEXT]}, {"role": "assistant", "content": "a"}]
        return server.client.chat.completions.create(
            **GREEDY, messages=[*history, {"role": "user", "content": "b"}], max_tokens=4
        )

    urls = "data:image/svg+xml;base64,PHN2Zy8+", URL, f"http://{hosts[1].name}/a.png"
    drawing, readable, forbidden = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
    note = {"type": "text", "text": "[A picture was left out here, as it could not be read.]"}
    with_notes = ask(note, readable, note | {"text": note["text"] + "What?"}).usage.prompt_tokens - len("\nWhat?")
    assert ask(drawing, readable, forbidden).usage.prompt_tokens == with_notes
    assert not hosts[1].paths
    with pytest.raises(openai.BadRequestError, match="picture 32"):
        ask(*[drawing] * 33)
