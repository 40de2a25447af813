"""What a job does to each row."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.batch.template import Template
from jaxinfer.errors import RequestError
from jaxinfer.inputs.layouts import COLUMNS
from jaxinfer.inputs.tables import column_key
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.tasks import KINDS, Task

EXTRAS = ("token_ids", "logprobs", "reasoning")

_MAIN_PARTS = {"field", "prompt", "messages", "text", "context"}
_USED_BY_TASK: dict[Task, set[str]] = {
    "generate": {"template", "fields", "system", "raw", "sampling", "include", "score"},
    "embed": {"template", "fields", "prompt_name", "dimensions", "truncate"},
    "rerank": {"template", "fields", "query", "truncate", "score"},
}


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """What a batch job does to each row. A generative model answers it, an encoder embeds it, and a reranker scores it.

    Attributes:
        template: builds the prompt or the text from columns, as in "{title}: {review}". Without one, a row is read as
            in any data file, with its own sampling settings.
        fields: the name of the column for a part of a row, as in `DataFile`.
        system: a system message, for each row that has none.
        raw: leaves out the chat template.
        sampling: arguments of `SamplingParams`. `seed` is the job's seed, from which each row gets its own.
        include: further columns, among "token_ids", "logprobs" and "reasoning".
        score: gives the log-probability of a row's reply after its prompt, or of its text, and generates nothing.
        query: for a reranker, a template for the query. By default, the column "query".
        prompt_name: for an embedding model, a prompt in its files.
        dimensions: for an embedding model, how many dimensions to keep.
        truncate: for an encoder, cuts a text that is too long. Otherwise that row is an error.
    """

    template: str | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    system: str | None = None
    raw: bool = False
    sampling: Mapping[str, Any] = field(default_factory=dict)
    include: Sequence[str] = ()
    score: bool = False
    query: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None
    truncate: bool = False

    def __post_init__(self) -> None:
        if self.params.n > 1:
            raise RequestError("a row has one answer, so n must be 1; repeat the row, with an id of its own")
        if isinstance(self.include, str) or not set(self.include) <= set(EXTRAS):
            raise RequestError(f"include must be a list from {', '.join(EXTRAS)}, not {self.include!r:.80}")
        if unknown := self.fields.keys() - {"field", *COLUMNS}:
            raise RequestError(f"a column cannot be named as {min(unknown)!r}; choose {', '.join(COLUMNS)}")
        if self.template is not None:
            if not Template(self.template).columns:
                raise RequestError("the template names no column, so every row would be the same; write one as {name}")
            if self.fields.keys() & _MAIN_PARTS:
                raise RequestError("the template builds the prompt, so --field may name only a row's other parts")
        if self.query is not None:
            Template(self.query)

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(**self.sampling)

    @property
    def wanted_columns(self) -> list[str]:
        """The columns that the templates name."""
        return [name for text in (self.template, self.query) if text for name in Template(text).columns]

    def check_columns(self, columns: Collection[str], table: str) -> None:
        """Raises if a column that the settings name is not among the table's."""
        keys = set(map(column_key, columns))
        if missing := [name for name in (*self.wanted_columns, *self.fields.values()) if column_key(name) not in keys]:
            listed = ", ".join(f"{name!r:.40}" for name in list(columns)[:20])
            raise RequestError(f"{table} has no column {missing[0]!r:.80}, only {listed}")

    def check_fits(self, task: Task, *, is_openai: bool = False) -> None:
        """Raises if a setting is given that such a job would not use."""
        when = f"with {KINDS[task]}"
        used = _USED_BY_TASK[task]
        if is_openai:
            when = "on OpenAI's batch format"
            used = used & {"sampling"}
        elif self.score and task == "generate":
            when = "on a row that is scored"
            used = used - ({"sampling"} if self.sampling.keys() - {"lora"} else set())
        for name, value in vars(self).items():
            if value and name not in used:
                raise RequestError(f"{min(value) if name == 'sampling' else name} has no effect {when}")
