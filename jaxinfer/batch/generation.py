"""Answers a row, or scores it, with a generative model."""

import functools
import json
import math
from collections.abc import Sequence

from jaxinfer.batch.cells import as_float32, as_text
from jaxinfer.batch.columns import OTHER_FIELDS, field_columns
from jaxinfer.batch.row_reader import RowReader
from jaxinfer.batch.rows import Result, Row
from jaxinfer.batch.scheduling import RowRequests
from jaxinfer.batch.settings import BatchSettings
from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request_groups import as_conversation
from jaxinfer.errors import GenerationError, RequestError
from jaxinfer.inputs.row_settings import with_row_settings
from jaxinfer.outputs import Completion
from jaxinfer.sampling_params import with_seed


class _TableTask:
    def __init__(self, inputs: InputProcessor, settings: BatchSettings) -> None:
        self._inputs = inputs
        self._settings = settings
        self._params = settings.params
        self._reader = RowReader(settings)

    def content(self, row: Row) -> object:
        data = self._reader.data_row(row)
        return data.system, data.content

    def failure(self, row: Row, error: RequestError | GenerationError) -> Result:
        return {"error": str(error)}


class Answering(_TableTask):
    def __init__(self, inputs: InputProcessor, settings: BatchSettings) -> None:
        super().__init__(inputs, settings)
        self._field_columns = field_columns(self._params.json_schema)
        inputs.constraints.compile(self._params, None)  # fails once, and not for each row

    def start(self, row: Row) -> RowRequests:
        data = self._reader.data_row(row)
        params = with_row_settings(with_seed(self._params, row.seed(self._params.seed or 0)), data.settings)
        if self._field_columns and params.json_schema != self._params.json_schema:
            raise RequestError(
                "the row has a format of its own, and the output's columns are those of the job's schema"
            )
        prompt = self._reader.prompt(row, data, self._inputs.tokenizer_for(params), raw=self._settings.raw)
        request = self._inputs.request(as_conversation(prompt, data.options) if data.options else prompt, params)
        return RowRequests([request], functools.partial(self._finish, is_chat=request.reply is not None))

    def _finish(self, outputs: Sequence[RequestOutput], *, is_chat: bool) -> Result:
        completion = outputs[0].completion
        assert completion is not None
        extras = {
            "reasoning": completion.reasoning,
            "token_ids": completion.token_ids,
            "logprobs": as_float32(completion.logprobs) if "logprobs" in self._settings.include else None,
        }
        result: Result = {name: extras[name] for name in self._settings.include}
        result["finish_reason"] = completion.finish_reason
        answer = completion.content if is_chat else completion.text
        if completion.tool_calls:  # without their ids, which are random
            result["tool_calls"] = [call["function"] for call in completion.message["tool_calls"]]
        if not self._field_columns:
            return result | {"answer": answer}
        return result if completion.tool_calls else result | self._fields(answer, completion)

    def _fields(self, answer: str, completion: Completion) -> Result:
        try:
            fields = json.loads(answer)
        except ValueError:
            cause = "raise --max-tokens" if completion.finish_reason == "length" else "see --stop"
            return {"error": f"the answer ended before its JSON did; {cause}: {answer}"}
        columns = {column: fields.pop(name, None) for name, column in self._field_columns.items()}
        return columns | ({OTHER_FIELDS: fields} if fields else {})


class Scoring(_TableTask):
    def start(self, row: Row) -> RowRequests:
        data = self._reader.data_row(row)
        tokenizer = self._inputs.tokenizer_for()
        if data.options:
            raise RequestError(f"{min(data.options)} has no place in a row that is scored")
        prompt = self._reader.prompt(row, data, tokenizer, raw=self._settings.raw or not data.replies)
        replies = [reply.get("content") if isinstance(reply, dict) else reply for reply in data.replies.values()]
        lora = with_row_settings(self._params, data.settings).lora
        if not replies:
            request = self._inputs.scoring(prompt, lora=lora)
        elif len(replies) > 1:
            raise RequestError(f"the row has {' and '.join(data.replies)}; choose one with --field reply=NAME")
        else:
            reply = as_text(replies[0])
            # The usual way lets a text spell control tokens.
            as_content = tokenizer.encode_content(reply)
            spells_controls = as_content != tokenizer.encode(reply, add_special_tokens=False)
            request = self._inputs.scoring(as_content if spells_controls else reply, prompt, lora)
        return RowRequests([request], self._finish)

    def _finish(self, outputs: Sequence[RequestOutput]) -> Result:
        completion = outputs[0].completion
        assert completion is not None
        logprobs = completion.prompt_logprobs or []
        ids = completion.prompt_token_ids
        extras = {"token_ids": ids[len(ids) - len(logprobs) :], "logprobs": as_float32(logprobs), "reasoning": None}
        return {"logprob": math.fsum(logprobs), "tokens": len(logprobs)} | {
            name: extras[name] for name in self._settings.include
        }
