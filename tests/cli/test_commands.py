import json
import re
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

import jaxinfer
from jaxinfer import LLM, SamplingParams
from jaxinfer.cli.main import main
from tests.adapters import random_lora

PARAMS = SamplingParams(max_tokens=12)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny)


def run(*arguments, stdin=""):
    result = subprocess.run(
        [sys.executable, "-m", "jaxinfer", *map(str, arguments)], input=stdin.encode(), capture_output=True
    )
    assert b"Traceback" not in result.stderr, result.stderr.decode()
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def user(text):
    return {"role": "user", "content": text}


def test_generate_sends_text_to_stdout_and_speed_to_stderr(tiny, llm):
    status, out, err = run("generate", "-m", tiny, "--max-tokens", 12, stdin="Hi")
    assert (status, out) == (0, llm.chat([user("Hi")], PARAMS).text + "\n")
    assert re.search(r"route native-.*\n.*first token in .* s \| .* tokens/s \| .* tokens/step", err)


def test_a_file_of_prompts_comes_back_in_order_around_a_bad_one(tiny, llm, tmp_path):
    prompts = [f"prompt {number}" for number in range(10)]
    (tmp_path / "prompts.txt").write_text("\n".join([*prompts[:3], "x" * 400, *prompts[3:]]))
    options = "--raw", "--json", "--max-tokens", 12, "--max-batch", 2
    status, out, err = run("generate", "-m", tiny, "--prompts", tmp_path / "prompts.txt", *options)
    rows = [json.loads(line) for line in out.splitlines()]
    assert status == 1
    assert "line 4: the prompt has 400 tokens" in err
    assert "400 tokens" in rows.pop(3)["error"]
    assert [row["token_ids"] for row in rows] == [completion.token_ids for completion in llm.generate(prompts, PARAMS)]


def test_chat_remembers_until_it_is_cleared(tiny, llm):
    opening = [{"role": "system", "content": "Be brief."}, user("a")]
    first = llm.chat(opening, PARAMS).text
    second = llm.chat([*opening, {"role": "assistant", "content": first}, user("b")], PARAMS).text
    typed = "\ufeffa\r\n\r\nb\n/help\n/clear\na\n/reset\na\n/exit\nb"
    status, out, err = run("chat", "-m", tiny, "--system", "Be brief.", "--max-tokens", 12, stdin=typed)
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n{first}\n")
    assert "/reset, /clear" in err


def test_a_row_s_id_settings_and_system_prompt(tiny, llm, tmp_path, in_this_process):
    def generate(*options):
        arguments = "-m", tiny, "--prompts", tmp_path / "x.csv", "--json", "--max-tokens", 12, "--system", "S", *options
        return CliRunner().invoke(main, ["generate", *map(str, arguments)])

    rows = [
        "id,body,system,temperature,seed,max_tokens,topic",
        'a,"one\ntwo",,,,,x',
        "b,three,T,1,5,4,x",
        "c,four,,-1,,,x",
    ]
    (tmp_path / "x.csv").write_text("\n".join(rows))
    first, second, third = map(json.loads, generate("--field", "body").stdout.splitlines())
    sampled = SamplingParams(temperature=1, seed=5, max_tokens=4)
    for row, system, text, params in ((first, "S", "one\ntwo", PARAMS), (second, "T", "three", sampled)):
        assert row["token_ids"] == llm.chat([{"role": "system", "content": system}, user(text)], params).token_ids
    assert [first["id"], second["id"], third["id"], third["error"][:11]] == ["a", "b", "c", "temperature"]
    assert "--field" in generate().stderr
    assert "--system has no effect" in generate("--field", "body", "--raw").stderr


def test_bench_names_its_route_and_reports_each_category(tiny, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a", "category": "x"}\n{"prompt": "b", "category": "y"}')
    _, out, _ = run("bench", "-m", tiny, "--prompts", tmp_path / "prompts.jsonl", "--draft", "none", "--json")
    report = json.loads(out)
    assert report["route"].startswith("native-")
    rows = [(row["category"], row["prompts"], row["tokens_per_step"]) for row in report["results"]]
    assert rows == [("x", 1, 1), ("y", 1, 1), ("all", 2, 1)]


def test_show_draft_colours_the_guessed_tokens_and_keeps_the_text(tiny, in_this_process):
    options = "--raw", "--max-tokens", "60", "--presence-penalty", "-9", "--show-draft"
    result = CliRunner().invoke(main, ["generate", "-m", str(tiny), *options, "abc"])
    stream = LLM(tiny).stream("abc", SamplingParams(max_tokens=60, presence_penalty=-9))
    chunks = [click.style(chunk, fg="green") if stream.source == "lookup" else chunk for chunk in stream]
    assert result.stdout_bytes.decode() == "".join(chunks) + "\n"
    assert f"lookup {stream.completion.token_sources.count('lookup')}" in result.stderr
    assert "\x1b[32m" in result.stdout


def test_bench_times_steps(tiny):
    _, out, _ = run("bench", "-m", tiny, "--steps")
    assert re.findall(r"^ +(\d+) ", out, re.MULTILINE) == ["1", "4", "8", "16", "32"]


def test_bench_times_users(tiny, tmp_path, in_this_process):
    (tmp_path / "prompts.txt").write_text("a\nb\nc")
    options = "--load", "users", "--users", "2", "--prompts", str(tmp_path / "prompts.txt"), "--draft", "none"
    out = CliRunner().invoke(main, ["bench", "-m", str(tiny), *options]).stdout
    assert re.search(r"route native-.*p95.*users: 2 +3 +0%( +[\d.]+){5}", out, re.DOTALL)


def test_a_cpu_has_nothing_to_tune(tiny):
    status, _, error = run("bench", "-m", tiny, "--tune")
    assert status != 0
    assert "the route here is native-" in error


def test_info_names_the_route():
    assert re.search(r"^route +native-", run("info")[1], re.MULTILINE)


def test_help_does_not_import_jax():
    program = "import sys, jaxinfer.cli.main; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_every_option_has_help_and_the_shared_ones_come_in_sections():
    for command in [
        leaf_command for top in main.commands.values() for leaf_command in getattr(top, "commands", {"": top}).values()
    ]:
        assert [option.name for option in command.params if isinstance(option, click.Option) and not option.help] == []
    text = CliRunner().invoke(main, "generate --help").stdout
    assert text.count("[PROMPT]") == 1
    sections = re.findall(r"^(\w.*):$", text, re.M)
    assert sections[:3] == ["Options", "Sampling", "Model"]


def test_generate_under_a_schema_or_a_regex(tiny, tmp_path, in_this_process):
    def generate(*options):
        return CliRunner().invoke(main, ["generate", "-m", str(tiny), "--draft", "none", *map(str, options), "Hi"])

    path = tmp_path / "schema.json"
    schema = json.dumps({"enum": ["ja", "é"]}, indent=1, ensure_ascii=False)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(schema, encoding, newline="\r\n")
        assert json.loads(generate("--json-schema", path).stdout) in ("ja", "é")
    assert generate("--regex", "[0-9]{4}").stdout.strip().isdecimal()
    path.write_text("{")
    assert f"{path}: json_schema must be a JSON object" in generate("--json-schema", path).stderr
    assert generate("--regex", "(").stderr.count("the regex cannot be enforced") == 1


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_every_file_of_prompts_is_answered_and_a_failed_row_keeps_its_line(tiny, tmp_path, in_this_process):
    (first := tmp_path / "a.csv").write_text("prompt,regex\nx,one\nx,(")
    (second := tmp_path / "b.csv").write_text("prompt,regex\nx,three")
    result = invoke("generate", "-m", tiny, "--draft", "none", "--prompts", first, "--prompts", second)
    assert (result.exit_code, result.stdout) == (1, "one\n\nthree\n")
    assert "--data is given 2 times" in invoke("quantize", "--quant", "int8", "--data", first, "--data", second).stderr


def test_a_batch_line_is_answered_as_the_server_would(tiny, model, tmp_path, in_this_process):
    jaxinfer.save(lora := random_lora(model, 0), tmp_path / "a")
    messages = [user("Hi"), {"role": "assistant", "content": "Hello"}]
    lines = [{"custom_id": name, "body": {"model": name, "messages": messages}} for name in ("a", "base", "b")]
    (tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = "--lora", f"a={tmp_path / 'a'}", "--name", "base", "--json", "--max-tokens", 12, "--draft", "none"
    result = invoke("generate", "-m", tiny, "--prompts", tmp_path / "batch.jsonl", *options)
    *answered, unknown = map(json.loads, result.stdout.splitlines())
    llm = LLM(tiny, loras={"a": lora}, draft="none")
    expected = [llm.chat(messages, SamplingParams(max_tokens=12, lora=name)).token_ids for name in ("a", None)]
    assert [row["token_ids"] for row in answered] == expected != expected[::-1]
    assert "there is no model 'b' here" in unknown["error"]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("template.jinja", str.encode),
        ("saved on Windows.jinja", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("tokenizer_config.JSON", lambda text: json.dumps({"chat_template": text}).encode()),
    ],
)
def test_a_chat_template_in_a_file_replaces_the_model_s(tiny, tmp_path, name, write):
    template = "Q:\n{{ messages[0].content }}\nA:"
    (tmp_path / name).write_bytes(write(template))
    context = main.commands["generate"].make_context("generate", ["--chat-template", str(tmp_path / name)])
    tokenizer = LLM(tiny, draft="none", chat_template=context.params["chat_template"]).tokenizer
    assert tokenizer.decode(tokenizer.encode_chat([user("Hi")])) == "Q:\nHi\nA:"
