from dataclasses import replace
from decimal import Decimal

import numpy as np
import pytest

from jaxinfer import LLM, RequestError, SamplingParams
from jaxinfer.evals.consistency import Agreement, Consistency, consistency
from jaxinfer.evals.gate import GateLimits, SuiteResults, judge, judge_gsm8k
from jaxinfer.evals.gsm8k import PairedRuns, Problem, final_number, read_problems, solve
from jaxinfer.evals.quality import Predictions
from jaxinfer.evals.recall import RecallTrial, hide_fact, recall
from tests.checkpoints import SMOLLM, torch_logits


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("3 + 4 = 7.", "7"),
        ("She pays $1,250.50 in all.", "1250.5"),
        ("The answer is 18, from 9 * 2.", "18"),
        ("So 2 * 6 = 12.\n#### 12\n", "12"),
        (r"We get \boxed{-5} after 3 days", "-5"),
        ("It leaves 10-4", "4"),
        ("It is 6, so that is what the answer is.", "6"),
        ("#### Step 2: sell them\nShe sells 14 eggs.", "14"),
        (r"\boxed{1{,}200}", "1200"),
        ("The answer is 13 + 4 = 17.", "17"),
        ("The answer is: **$5** for 2 days", "5"),
        ("No idea", None),
    ],
)
def test_the_final_number_of_a_reply(reply, number):
    assert final_number(reply) == (number and Decimal(number))


def test_problems_are_read_and_a_bad_one_is_named(tmp_path):
    good = '{"question": "a", "answer": "2 + 2\\n#### 1,004"}\r\n\r\n{"question": "b", "answer": 5}\r\n'
    (path := tmp_path / "problems.jsonl").write_text(good, encoding="utf-16", newline="")
    assert read_problems(path) == [Problem("a", 1004), Problem("b", 5)]
    path.write_text(good + '{"question": "c", "answer": "between 3 and 4"}', newline="")
    with pytest.raises(RequestError, match="line 4"):
        read_problems(path)


def test_the_interval_covers_the_true_change_95_times_in_100():
    draws = np.random.default_rng(0).multinomial(200, [0.04, 0.08, 0.88], 2000)
    intervals = np.array([PairedRuns(200, gained, lost).interval for gained, lost, _ in draws])
    assert 0.94 < np.mean((intervals[:, 0] < -4) & (intervals[:, 1] > -4)) < 0.965


@pytest.mark.parametrize(
    ("problems", "gained", "lost", "verdict"),
    [
        (200, 0, 0, "unsure"),
        (200, 5, 8, "unsure"),
        (200, 5, 14, "FAIL"),
        (200, 20, 2, "ok"),
        (651, 0, 0, "unsure"),
        (652, 0, 0, "ok"),
    ],
)
def test_gsm8k_has_a_verdict_only_if_the_sample_allows(problems, gained, lost, verdict):
    index = np.arange(problems)
    line = judge_gsm8k((index >= gained).tolist(), (index < problems - lost).tolist(), 0.3)
    assert (line.verdict, "too few to tell" in line.remark) == (verdict, verdict == "unsure")


def predictions(*chances):
    return Predictions(np.zeros((1, 4), int), np.log(np.tile(chances, (1, 2, 1))))


def consistent(**parted):
    """Of two replies. For each way that is named, one parts where the logits are that far apart."""
    ways = Consistency._fields[1:]
    return Consistency(2, *(Agreement(1, parted[way]) if way in parted else Agreement(2) for way in ways))


GOOD = SuiteResults(1000, predictions(0.5, 0.5), [True] * 20, [RecallTrial(9, 0.5, True)], consistent(), True, 10)
REGRESSIONS = {
    "": {"consistency": consistent(without_drafting=0.1, when_repeated=0.0), "promises_consistency": False},
    "Same without drafting, Same when repeated": {
        "consistency": consistent(without_drafting=0.3, without_caching=0.1, when_repeated=np.nan),
        "promises_consistency": False,
    },
    "KL divergence": {"predictions": predictions(0.9, 0.1)},
    "Perplexity": {"predictions": predictions(0.44, 0.56)},
    "KL divergence, Perplexity": {"predictions": predictions(np.nan, np.nan)},
    "GSM8K": {"solved": [False] * 20},
    "Facts recalled": {"trials": [RecallTrial(9, 0.5, False)]},
    "Same without drafting": {"consistency": consistent(without_drafting=0.0)},
    "Same without caching": {"consistency": consistent(without_caching=0.0)},
    "Same when repeated": {"consistency": consistent(when_repeated=0.0)},
    "Tokens/s": {"tokens_per_s": 7},
}


@pytest.mark.parametrize("failing", REGRESSIONS)
def test_each_regression_fails_its_own_line(failing):
    lines = judge(GOOD, replace(GOOD, **REGRESSIONS[failing]), GateLimits(0.05, 10, 0.3, 20))
    assert ", ".join(line.measure for line in lines if line.verdict == "FAIL") == failing


def test_consistency_notices_a_changed_token_and_how_unlikely_it_was(tiny, oracle):
    llm = LLM(tiny)
    right, other = llm.generate(["abc", "def"], SamplingParams(max_tokens=8))
    wrong = replace(other, token_ids=[*other.token_ids[:-1], other.token_ids[-1] ^ 1])
    scores = torch_logits(oracle, [other.prompt_token_ids + other.token_ids[:-1]])[0, -1]
    gap = pytest.approx(scores.max() - scores[wrong.token_ids[-1]], abs=1e-3)
    assert consistency(llm, [right, wrong]) == (2, *[(1, gap)] * 3)


@pytest.mark.slow
def test_a_real_model_finds_a_fact_and_gives_a_number():
    llm = LLM(SMOLLM, quant="int8", draft="none", max_batch=1)
    for depth in (0.1, 0.9):
        prompt, code = hide_fact(llm, 1000, depth)
        text = llm.tokenizer.decode(prompt)
        assert 950 < len(prompt) <= 968
        assert text.index(code) / len(text) == pytest.approx(depth, abs=0.04)
    assert sum(trial.found for trial in recall(llm, [150])) >= 2
    question = "Tom has 3 apples and buys 4 more. How many apples does he have now?"
    assert solve(llm, [Problem(question, answer) for answer in (7, 5)]) == [True, False]
