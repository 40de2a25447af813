"""Reads a row as a prompt or as a text, by the job's template or by the usual layouts of a data file."""

from dataclasses import replace

from jaxinfer.batch.rows import Row, is_openai_line
from jaxinfer.batch.settings import BatchSettings
from jaxinfer.batch.template import Template
from jaxinfer.engine.input_processor import Prompt
from jaxinfer.errors import RequestError
from jaxinfer.inputs.data_file import with_full_paths
from jaxinfer.inputs.layouts import DataRow, read_row, read_text_row
from jaxinfer.inputs.tables import column_key
from jaxinfer.text.tokenizer import Tokenizer


class RowReader:
    def __init__(self, settings: BatchSettings) -> None:
        self._settings = settings
        self._template = None if settings.template is None else Template(settings.template)

    def data_row(self, row: Row) -> DataRow:
        """Under a template, no other column counts unless `fields` names it."""
        if is_openai_line(row.cells):
            raise RequestError("a line of OpenAI's batch format needs a job whose first row is in that format")
        cells = row.cells
        named = self._settings.fields
        if self._template:
            by_key = {column_key(name): cell for name, cell in cells.items()}
            cells = {part: by_key.get(column_key(name)) for part, name in named.items()}
            cells["prompt"] = self._template.fill(row.cells)
            named = {}
        data = with_full_paths(read_row(cells, "", named, as_prompts=True), row.folder)
        return replace(data, system=data.system or self._settings.system)

    def prompt(self, row: Row, data: DataRow, tokenizer: Tokenizer, *, raw: bool) -> Prompt:
        prompt = data.for_model(raw=raw)
        if self._template and isinstance(prompt, str):  # a chat template would keep the cells' text as text
            return tokenizer.encode_parts(self._template.parts(row.cells))
        return prompt

    def text(self, row: Row) -> str:
        if self._template:
            return self._template.fill(row.cells)
        return str(read_text_row(row.cells, "", self._settings.fields).content)
