"""lm-evaluation-harness, against the server and against transformers. It needs `pip install "lm-eval[api,hf]"`."""

import json

import numpy as np
import pytest

from tests.checkpoints import SMOLLM
from tests.server.running import KEY, Server

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Brazil": "Brasília", "Iceland": "Reykjavík", "Palau": "Ngerulmud"}
TASKS = {
    "multiple_choice": {"doc_to_choice": list(CAPITALS.values()), "metric_list": [{"metric": "acc"}]},
    "loglikelihood_rolling": {"doc_to_target": "question", "metric_list": [{"metric": "word_perplexity"}]},
    "generate_until": {
        "generation_kwargs": {"until": ["Question:", "\n\n"], "max_gen_toks": 48, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.mark.slow
def test_the_evaluation_harness_gets_the_answers_of_its_own_back_end(tmp_path, monkeypatch):
    lm_eval = pytest.importorskip("lm_eval")
    items = [{"question": f"What is the capital of {land}?", "city": city} for land, city in CAPITALS.items()]
    (tmp_path / "items.json").write_text(json.dumps(items))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "items.json")}}
    common |= {"test_split": "train", "doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_target": "city"}

    def answers(back_end, **arguments):
        tasks = [{"task": kind, "output_type": kind, **common, **task} for kind, task in TASKS.items()]
        samples = lm_eval.simple_evaluate(back_end, arguments, tasks, device="cpu")["samples"]
        return [[sample["resps"] for sample in samples[kind]] for kind in TASKS]

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with Server(tmp_path, "-m", SMOLLM, "--dtype", "float32", "--max-batch", 2) as server:
        address = f"{server.url}/completions"
        *scores, texts = answers("local-completions", model="m", tokenizer=SMOLLM, base_url=address, num_concurrent=2)
    *expected_scores, expected_texts = answers("hf", pretrained=SMOLLM, dtype="float32")
    assert texts == expected_texts
    for ours, theirs in zip(scores, expected_scores, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)
