"""/v1/completions."""

import codecs
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Request, Token
from jaxinfer.errors import RequestError, prefix_errors_with
from jaxinfer.server.choices import ChoicesBody, ChoicesBuilder
from jaxinfer.server.fields import Json
from jaxinfer.server.limits import MAX_PROMPT_SCORES
from jaxinfer.server.schema import TopLogprobs, str_as_list
from jaxinfer.text.infill import infill_end_tokens, infill_prompt
from jaxinfer.text.tokenizer import Tokenizer

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_Row = tuple[str, float | None, dict[str, float] | None, int]  # nothing predicts a prompt's first token


def _as_prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and type(value[0]) is int else str_as_list(value)


class CompletionBody(ChoicesBody):
    """The body of a request to /v1/completions."""

    prompt: Annotated[list[Any], BeforeValidator(_as_prompts), Field(min_length=1)]
    suffix: str = ""
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True

    unsupported = {**ChoicesBody.unsupported, "prompt_embeds": None}

    @property
    def sequences(self) -> int:
        return self.n * len(self.prompt)

    def engine_prompt(self, prompt: Any, tokenizer: Tokenizer) -> Any:
        """One of the body's prompts, as the text or the token ids that the engine should continue."""
        is_token_ids = isinstance(prompt, list) and all(isinstance(token, int | float) for token in prompt)
        if not (isinstance(prompt, str) or is_token_ids):
            raise RequestError("a prompt is text or token ids; messages go to /v1/chat/completions")
        if self.suffix:
            if self.echo or self.truncate_prompt_tokens or not isinstance(prompt, str):
                raise RequestError("suffix needs a prompt of text, and cannot go with echo or truncate_prompt_tokens")
            return infill_prompt(tokenizer, prompt, self.suffix, add_special_tokens=self.add_special_tokens)
        if isinstance(prompt, str) and not self.add_special_tokens:
            return tokenizer.encode(prompt, add_special_tokens=False)
        return prompt


class CompletionResponseBuilder(ChoicesBuilder):
    """Turns a completion request into engine requests, and their outputs into OpenAI's completion."""

    id_prefix = "cmpl"
    kind = "text_completion"
    chunk_kind = "text_completion"
    empty_piece: ClassVar[Json] = {"text": ""}
    body: CompletionBody

    def __init__(self, body: CompletionBody, inputs: InputProcessor, model: str) -> None:
        self._tokenizer = inputs.tokenizer
        self._max_tokens = body.max_completion_tokens or body.max_tokens
        scores = {"top_logprobs": body.logprobs or 0, "prompt_logprobs": body.echo and body.logprobs is not None}
        stop_tokens = [*body.stop_token_ids, *(infill_end_tokens(inputs.tokenizer) if body.suffix else ())]
        # The engine always makes a token. With max_tokens at 0, that token is not shown.
        params = body.sampling(body.n, max_tokens=max(self._max_tokens, 1), stop_token_ids=stop_tokens, **scores)
        requests = []
        for index, prompt in enumerate(body.prompt):
            with prefix_errors_with(f"prompt {index}" if len(body.prompt) > 1 else ""):
                requests += inputs.requests(body.engine_prompt(prompt, inputs.tokenizer_for(params[0])), params)
        count = sum(request.prompt_length for request in requests if request.is_scoring) * (1 + (body.logprobs or 0))
        if count > MAX_PROMPT_SCORES:
            raise RequestError(f"echo would return {count} log-probabilities, and the limit is {MAX_PROMPT_SCORES}")
        super().__init__(body, requests, model)
        self._offsets: dict[int, _TextOffset] = {}

    def generated(self, request: Request) -> int:
        return min(request.generated, self._max_tokens)

    def piece(self, index: int, output: RequestOutput) -> Json | None:
        piece = self.choice(index, output)
        return piece if piece["text"] or piece["logprobs"] or piece["finish_reason"] else None

    def choice(self, index: int, output: RequestOutput) -> Json:
        request = self.requests[index]
        text = output.text
        tokens = output.tokens
        reason = output.completion and output.completion.finish_reason
        if not self._max_tokens:
            text = ""
            tokens = []
            reason = "length"
        rows: list[_Row] = []
        if index not in self._offsets:
            given = self.body.prompt[index // self.body.n]
            ids = request.tokens[: request.prompt_length]
            prompt = given if isinstance(given, str) else self._tokenizer.decode(ids)
            self._offsets[index] = _TextOffset(len(prompt))
            if self.body.echo:
                text = prompt + text
                rows = self._prompt_rows(request, prompt)
        if self.body.logprobs is None:
            return {"index": index, "text": text, "logprobs": None, "finish_reason": reason}
        for token in tokens:
            spelling = self._tokenizer.spell(token.id)
            is_special = self._tokenizer.special_id(spelling.decode(errors="replace")) == token.id
            rows.append(self._row(token, self._offsets[index].advance(b"" if is_special else spelling)))
        logprobs = {name: [row[column] for row in rows] for column, name in enumerate(_COLUMNS)}
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _prompt_rows(self, request: Request, prompt: str) -> list[_Row]:
        if self.body.logprobs is None:
            return []
        offset = _TextOffset(0)
        ids = request.tokens[: request.prompt_length]
        first, *rest = (offset.advance(self._tokenizer.spell(token), within=prompt) for token in ids)
        return [(self._token_text(ids[0]), None, None, first), *map(self._row, request.scored, rest)]

    def _row(self, token: Token, offset: int) -> _Row:
        top_logprobs: dict[str, float] = {}
        for token_id, logprob in (*token.top_logprobs.items(), (token.id, token.logprob)):
            # Of two tokens with the same text, the likelier is kept.
            top_logprobs.setdefault(self._token_text(token_id), logprob)
        return self._token_text(token.id), token.logprob, top_logprobs, offset

    def _token_text(self, token: int) -> str:
        spelling = self._tokenizer.spell(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class _TextOffset:
    """Counts the characters that tokens have spelled so far, for `text_offset`."""

    def __init__(self, start: int) -> None:
        self._characters = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, spelling: bytes, within: str | None = None) -> int:
        """Moves past a token's bytes, and returns the offset at which the token starts.

        Given the text as `within`, it counts only what that text holds. A start token, or the space that SentencePiece
        puts first, may be missing from the text.
        """
        before = self._characters
        text = self._decoder.decode(spelling)
        forms = (text, text.removeprefix(" "), "")
        self._characters += len(next(form for form in forms if within is None or within.startswith(form, before)))
        return before
