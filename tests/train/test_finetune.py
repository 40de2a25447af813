"""Fine-tuning, against a plain loop in transformers and PEFT on the same batches."""

import json

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from peft import PeftModel
from transformers import AutoModelForCausalLM

import jaxinfer
from jaxinfer import LLM, ModelError, RequestError, SamplingParams, Training
from jaxinfer.cli.main import main
from jaxinfer.hub import open_source
from jaxinfer.inputs.data_file import all_rows
from jaxinfer.text.tokenizer import require_tokenizer
from jaxinfer.train.chats import read_chats
from scripts.racing.peft_loop import held_out_loss, recorded_steps, train_in_torch

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{{ '<s>assistant:' if add_generation_prompt }}"
)
OPTIONS = {"batch": 2, "width": 160, "learning_rate": 1e-2}


def chat(*texts):
    return {"messages": [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]}


def write_rows(folder, rows):
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "chats.jsonl"


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path, [chat(f"{n}+1?", f"[{n + 1}]", "Sure?", "[Yes]") for n in range(12)])


def check_against_torch(run, steps, record):
    np.testing.assert_allclose(steps.losses, run.losses, atol=1e-3)
    scores = record["held_out"]["loss"]
    np.testing.assert_allclose([scores["before"], scores["after"]], run.held_out, atol=1e-3)
    assert scores["after"] < scores["before"] - 0.05


def test_the_command_trains_a_lora_as_peft_does(tiny, model, data, tmp_path, in_this_process):
    (tmp_path / "template").write_text(TEMPLATE)
    out = tmp_path / "adapter"
    options = f"--rank 4 --batch 2 --width 160 --learning-rate 1e-2 --chat-template {tmp_path}/template"
    with recorded_steps() as steps:
        result = CliRunner().invoke(main, f"finetune -m {tiny} --data {data} --out {out} {options}")
    assert result.exit_code == 0 and "Held-out loss" in result.output, result.output
    assert not out.with_name("adapter.unfinished").exists()

    tokenizer = LLM(model, draft="none").tokenizer
    learned = [batch.tokens[batch.in_loss].tolist() for batch in steps.batches]
    text = tokenizer.decode([token for part in learned for token in part], skip_special_tokens=False)
    turns = text.split("</s>")[:-1]
    assert all(turn[0] + turn[-1] == "[]" for turn in turns) and turns[1::2] == ["[Yes]"] * (len(turns) // 2)
    assert len(set(turns[::2])) == 10 and min(map(turns.count, turns[::2])) == 3  # three epochs, less two held out

    jaxinfer.save(jaxinfer.new_lora(model, jax.random.key(0), rank=4), tmp_path / "first")
    run = train_in_torch(tiny, tmp_path / "first", steps)
    check_against_torch(run, steps, json.loads((out / "finetune.json").read_text()))
    opened = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), out)
    assert held_out_loss(opened, steps) == pytest.approx(run.held_out[1], abs=1e-3)


@pytest.mark.slow
def test_all_the_weights_train_as_in_transformers(tiny, data, tmp_path):
    training = Training(steps=6, **OPTIONS)
    with recorded_steps() as steps:
        record = jaxinfer.finetune(tiny, data, tmp_path / "out", full=True, chat_template=TEMPLATE, training=training)
    run = train_in_torch(tiny, None, steps)
    check_against_torch(run, steps, record)
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert held_out_loss(opened, steps) == pytest.approx(run.held_out[1], abs=1e-3)
    assert LLM(tmp_path / "out").tokenizer.render_chat(chat("Hi")["messages"]) == "<s>user:Hi</s><s>assistant:"


@pytest.mark.slow
def test_a_quantized_base_trains_as_its_floats_do_and_resumes_to_the_bit(tiny, data, tmp_path):
    training = Training(steps=6, checkpoint_minutes=1e-9, **OPTIONS)
    options = {"quant": "int4", "chat_template": TEMPLATE, "training": training}
    with recorded_steps() as steps:
        record = jaxinfer.finetune(tiny, data, tmp_path / "whole", **options)
    base = jaxinfer.load(tiny, "int4")
    jaxinfer.save(base, tmp_path / "floats")
    jaxinfer.save(jaxinfer.new_lora(base, jax.random.key(0)), tmp_path / "first")
    check_against_torch(train_in_torch(tmp_path / "floats", tmp_path / "first", steps), steps, record)

    def interrupt(stage, done, total):
        if (stage, done) == ("Training", 3):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jaxinfer.finetune(tiny, data, tmp_path / "resumed", **options, progress=interrupt)
    with pytest.raises(ModelError, match="whose rank is None, and not 2"):
        jaxinfer.finetune(tiny, data, tmp_path / "resumed", **options, rank=2)
    with recorded_steps() as steps:
        jaxinfer.finetune(tiny, data, tmp_path / "resumed", **options)
    whole, resumed = ((tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("whole", "resumed"))
    assert len(steps.losses) == 3 and whole == resumed


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text", "gpt_oss", "nemotron_h"])
@pytest.mark.parametrize("full", [False, True])
def test_other_families_learn(written, family, full, data, tmp_path):
    folder, _ = written(family)
    training = Training(steps=6, **OPTIONS)
    record = jaxinfer.finetune(folder, data, tmp_path / "out", full=full, chat_template=TEMPLATE, training=training)
    assert record["held_out"]["loss"]["after"] < record["held_out"]["loss"]["before"] - 0.02


@pytest.mark.slow
def test_a_real_model_learns_a_format_and_serves_it(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data = write_rows(tmp_path, [chat(f"Say the number {n}.", f"NUMBER={n};") for n in range(40)])
    jaxinfer.finetune(name, data, tmp_path / "out", training=Training(steps=25, width=96, learning_rate=2e-3))
    reply = LLM(name, lora=tmp_path / "out").chat(chat("Say the number 57.")["messages"], SamplingParams(max_tokens=20))
    assert (reply.text, reply.finish_reason) == ("NUMBER=57;", "stop")


def test_layouts_give_the_text_that_is_learned(tiny, tmp_path):
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    tokenizer = require_tokenizer(open_source(tiny), template)
    thinking = [
        message | {"reasoning": "Hm. "} if index % 2 else message
        for index, message in enumerate(chat(*"abcd")["messages"])
    ]

    def learned(row, **columns):
        file = jaxinfer.DataFile(write_rows(tmp_path, [row, row | {"system": "Another."}]), **columns)
        [first, _], _ = read_chats(all_rows(file.rows(as_prompts=False), file), "", tokenizer, 64, 320)
        return tokenizer.decode(first.tokens[first.in_loss].tolist(), skip_special_tokens=False)

    assert learned({"messages": thinking}) == "Hm. b</s>Hm. d</s>"
    assert learned({"question": "a", "answer": "b"}) == "b</s>"
    assert learned(chat(*"abc")) == "b</s>"
    with_label = chat("a", "b") | {"answer": "label"}
    with pytest.raises(RequestError, match="as in --field messages=messages"):
        learned(with_label)
    assert [learned(with_label, messages="messages"), learned(with_label, reply="answer")] == ["b</s>", "label</s>"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([chat("a", "b"), {"prompt": "c", "label": "d"}], {}, "line 2: the row has no reply"),
        ([chat("a", "b"), chat("c", "d" * 400)], {}, r"line 2: the example has 4\d\d tokens"),
        ([chat("a", "b")] * 3, {}, "has 1 examples"),
        ([], {"full": True, "quant": "int8"}, "quant is for a LoRA"),
    ],
)
def test_bad_data_and_options_are_refused_and_nothing_is_written(tiny, tmp_path, rows, options, message):
    with pytest.raises(RequestError, match=message):
        jaxinfer.finetune(tiny, write_rows(tmp_path, rows), tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["chats.jsonl"]
