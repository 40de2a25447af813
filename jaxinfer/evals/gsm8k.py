"""GSM8K (Cobbe et al., arXiv 2110.14168): word problems with a number for an answer, and how to compare two runs."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from os import PathLike
from typing import NamedTuple

from jaxinfer.errors import RequestError
from jaxinfer.evals.texts import as_question, complete
from jaxinfer.inputs.data_file import DataFile
from jaxinfer.inputs.files import raise_errors
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.llm import LLM
from jaxinfer.progress import Progress
from jaxinfer.sampling_params import SamplingParams

_PARAMS = SamplingParams(max_tokens=320, stop="\nQuestion:")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.])\.\d+)")
# A mark of the final answer, and a number that no arithmetic follows.
_FINAL = re.compile(
    rf"(?:####|\\boxed\{{|answer is)[\s:*\\(]*((?>{_NUMBER.pattern}))(?! ?[-+*/=] ?\$?\d)", re.IGNORECASE
)
_Z = 1.96  # for 95%


class Problem(NamedTuple):
    """A word problem and its numeric answer."""

    question: str
    answer: Decimal


def read_problems(data: str | PathLike[str]) -> list[Problem]:
    """Reads a data file whose rows have a question, and an answer that is a number or ends in #### and a number."""
    problems = [_problem(row) for _, row in raise_errors(DataFile.of(data).rows(as_prompts=True))]
    if not problems:
        raise RequestError(f"{data} holds no problems")
    return problems


def _problem(row: DataRow) -> Problem:
    for stated in row.replies.values():
        if isinstance(row.content, str) and _NUMBER.fullmatch(number := str(stated).rpartition("####")[2].strip()):
            return Problem("\n\n".join(filter(None, (row.system, row.content))), _value(number))
    raise RequestError(f'{row.place}: expected a "question", and an "answer" that ends in #### and a number')


def final_number(reply: str) -> Decimal | None:
    """The last number that the reply marks as its answer, or else the reply's last number, or None."""
    reply = reply.replace("{,}", ",")  # LaTeX's thousands separator
    numbers = _FINAL.findall(reply) or _NUMBER.findall(reply)
    return _value(numbers[-1]) if numbers else None


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number))


def solve(llm: LLM, problems: Sequence[Problem], progress: Progress | None = None) -> list[bool]:
    """Returns whether the model gets each problem right, greedy and zero-shot."""
    replies = complete(llm, [(as_question(llm, problem.question), _PARAMS) for problem in problems], progress)
    return [final_number(reply.text) == problem.answer for reply, problem in zip(replies, problems, strict=True)]


class PairedRuns(NamedTuple):
    """Two models' results on the same problems, with a confidence interval for their difference."""

    problems: int
    gained: int
    lost: int

    @classmethod
    def of(cls, before: Sequence[bool], after: Sequence[bool]) -> "PairedRuns":
        changes = [new - old for old, new in zip(before, after, strict=True)]
        return cls(len(changes), changes.count(1), changes.count(-1))

    @property
    def change(self) -> float:
        """The change in accuracy, in percentage points."""
        return 100 * (self.gained - self.lost) / self.problems

    @property
    def interval(self) -> tuple[float, float]:
        """The change's 95% interval: Wald's, with half an answer added to each of four outcomes (Agresti and Min)."""
        count = self.problems + 2
        centre = (self.gained - self.lost) / count
        discordant = (self.gained + self.lost + 1) / count
        margin = _Z * math.sqrt((discordant - centre**2) / count)
        return 100 * max(centre - margin, -1), 100 * min(centre + margin, 1)
