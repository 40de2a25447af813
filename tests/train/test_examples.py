import json

import pytest

import jaxinfer
from jaxinfer import DataFile, RequestError, Training
from jaxinfer.hub import open_source
from jaxinfer.inputs.files import raise_errors
from jaxinfer.inputs.layouts import read_row
from jaxinfer.text.tokenizer import require_tokenizer
from jaxinfer.train.examples import read_examples
from tests.checkpoints import edit_json

GOOD = '{"prompt": "One"}\n{"prompt": "Two"}\n'


def examples_of(file, tokenizer, prompts_only):
    rows = [row for _, row in raise_errors(file.rows(as_prompts=prompts_only))]
    return read_examples(
        rows, str(file), tokenizer, Training(width=48, reply_tokens=20), 128, prompts_only=prompts_only
    )[0]


@pytest.fixture
def read(tiny, tmp_path):
    """Gives each example's two parts as bytes would spell them."""
    tokenizer = require_tokenizer(open_source(tiny))

    def read(text, *, prompts_only=False, name="data.jsonl", encoding="utf-8", **columns):
        (tmp_path / name).write_bytes(text.encode(encoding))
        examples = examples_of(DataFile(tmp_path / name, **columns), tokenizer, prompts_only)
        return [tuple(tokenizer.decode(list(part)) for part in example) for example in examples]

    return read


def test_every_form_of_an_example(read):
    turns = [{"role": "user", "content": "C"}, {"role": "assistant", "content": "c"}]
    items = [{"prompt": "A"}, {"question": "B", "answer": 7}, {"messages": turns}, {"text": "Some"}, {"prompt": "A"}]
    text = "\n".join(map(json.dumps, items))
    a, b, c = (f"user: {letter}\nassistant: " for letter in "ABC")
    assert read(text) == [(a, ""), (b, "7"), (c, "c"), ("S", "ome")]
    assert read(text, prompts_only=True) == [(a, ""), (b, ""), (c, ""), ("Some", "")]
    assert read(json.dumps(items, indent=1).replace("\n", "\r\n"), encoding="utf-16") == read(text)


def test_no_reply_or_context_is_dropped(read):
    shared = [{"from": "human", "value": "D"}, {"from": "gpt", "value": "d"}]
    items = [{"prompt": "A", "output": "a", "system": "S"}, {"question": "B", "solution": "b", "context": "C"}]
    assert read("\n".join(map(json.dumps, [*items, {"conversations": shared}]))) == [
        ("system: S\nuser: A\nassistant: ", "a"),
        ("user: C\n\nB\nassistant: ", "b"),
        ("user: D\nassistant: ", "d"),
    ]
    assert read("q,best\nA,a\nB,", name="data.csv", prompt="q", reply="best") == [
        ("user: A\nassistant: ", "a"),
        ("user: B\nassistant: ", ""),
    ]


def test_plain_text_is_cut_into_rows_or_taken_as_a_prompt_on_each_line(read):
    text = "One line\n\nAnd another\n" * 5
    assert "".join(map("".join, read(text, name="data.txt"))) == text
    assert len(read(text, name="data.txt", prompts_only=True)) == 2


@pytest.mark.parametrize(
    ("row", "width"), [({"prompt": "A"}, 48), ({"prompt": "A", "answer": "x" * 40}, 64), ({"prompt": "x" * 40}, 96)]
)
def test_a_row_grows_to_hold_the_longest_example(tiny, row, width):
    tokenizer = require_tokenizer(open_source(tiny))
    options = Training(width=48, reply_tokens=20)
    rows = [read_row(item, "", {}, False) for item in ({"prompt": "B"}, row)]
    examples, found = read_examples(rows, "data", tokenizer, options, 128, prompts_only=False)
    assert (tokenizer.decode(examples[1].reply), found) == (row.get("answer", ""), width)


def test_an_example_past_the_context_is_refused(read):
    with pytest.raises(
        RequestError, match=r"line 3: the example needs 2\d\d tokens, and the model's context holds 128"
    ):
        read(GOOD + json.dumps({"prompt": "A", "answer": "x" * 200}))


def test_a_reply_is_framed_as_its_template_frames_it(editable):
    """The template opens the thought in the prompt, and ends a turn with another token than the tokenizer's."""
    message_template = (
        "{{ m.role }}:{{ '[' + (m.reasoning_content or '') + ']' if m.role == 'assistant' }}{{ m.content }}<s>\n"
    )
    template = (
        f"{{% for m in messages %}}{message_template}{{% endfor %}}{{{{ 'assistant:[' if add_generation_prompt }}}}"
    )
    edit_json(editable / "tokenizer_config.json", chat_template=template)
    tokenizer = require_tokenizer(open_source(editable))
    thinking = [{"role": "user", "content": "B"}, {"role": "assistant", "content": "b", "reasoning": "hm"}]
    rows = [read_row(item, "", {}, False) for item in ({"prompt": "A", "answer": "a"}, {"messages": thinking})]
    examples, _ = read_examples(rows, "data", tokenizer, Training(), 128, prompts_only=False)
    assert [tokenizer.decode(example.reply, skip_special_tokens=False) for example in examples] == ["]a<s>", "hm]b<s>"]


def test_an_example_s_tools_reach_its_prompt(editable, tmp_path):
    edit_json(editable / "tokenizer_config.json", chat_template="{{ tools[0].name }} {{ messages[0].content }}")
    text = "\n".join(json.dumps({"messages": [{"role": "user", "content": x}], "tools": [{"name": "f"}]}) for x in "ab")
    tokenizer = require_tokenizer(open_source(editable))
    (tmp_path / "data.jsonl").write_text(text)
    examples = examples_of(DataFile(tmp_path / "data.jsonl"), tokenizer, prompts_only=False)
    assert [tokenizer.decode(example.prompt) for example in examples] == ["f a", "f b"]


def test_a_control_token_in_the_data_is_text(read):
    assert read(GOOD + '{"prompt": "<s>", "answer": "</s>"}')[-1] == ("user: <s>\nassistant: ", "</s>")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', ""),
        ('{"body": "Hi"}', 'expected "prompt", "question"'),
        ('{"prompt": " "}', "the prompt is empty"),
        ('{"prompt": "Hi", "chosen": "a"}', "no reply, unless that is 'chosen'"),
        ('{"problem": "Hi", "solution": "a", "answer": "b"}', 'both "answer" and "solution"'),
        ('{"prompt": "Hi", "answer": ["a"]}', "a reply must be text"),
        ('{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant"}]}', "content must be text"),
        ('{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [1]}]}', "tool_calls"),
        ('{"messages": "Hi"}', '"messages" must be a list'),
        ('{"messages": [{"content": "Hi"}]}', "role"),
    ],
)
def test_bad_data_names_its_line_before_anything_is_written(tiny, tmp_path, line, message):
    (data := tmp_path / "data.jsonl").write_text(GOOD + "\n" + line)
    with pytest.raises(RequestError, match=f"line 4.*{message}"):
        jaxinfer.distill_student(tiny, data, tmp_path / "out", layers=1)
    assert list(tmp_path.iterdir()) == [data]


def test_a_thought_that_the_template_would_drop_is_learned_as_it_is_written(editable):
    message_template = "{{ m.role }}:{{ m.content.split('</think>')[-1] }}<s>"
    template = (
        f"{{% for m in messages %}}{message_template}{{% endfor %}}{{{{ 'assistant:' if add_generation_prompt }}}}"
    )
    edit_json(editable / "tokenizer_config.json", chat_template=template)
    tokenizer = require_tokenizer(open_source(editable))
    answer = "<think>hm</think>a"
    rows = [read_row({"prompt": prompt, "answer": answer}, "", {}, False) for prompt in "AB"]
    examples, _ = read_examples(rows, "data", tokenizer, Training(), 128, prompts_only=False)
    assert tokenizer.decode(examples[0].reply) == answer
