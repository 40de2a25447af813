"""Turns a request's new tokens into text, finds its end, and reports both to whoever made the request."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxinfer.decode.sequences import Status
from jaxinfer.engine.request import Request, Token
from jaxinfer.errors import GenerationError
from jaxinfer.outputs import Completion, FinishReason, Stats
from jaxinfer.text.constraint import MASK_PATIENCE_S
from jaxinfer.text.detokenizer import Detokenizer
from jaxinfer.text.output_text import OutputText, StopScanner
from jaxinfer.text.parsers.events import Event, Reply
from jaxinfer.text.parsers.reply import ReplyParser
from jaxinfer.text.tokenizer import Tokenizer


class RequestOutput(NamedTuple):
    """What one request gained in one engine step."""

    tokens: list[Token]
    result: Completion | GenerationError | None = None  # only in its last output

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def events(self) -> list[Event]:
        return [event for token in self.tokens for event in token.events]

    @property
    def completion(self) -> Completion | None:
        return self.result if isinstance(self.result, Completion) else None


OnOutput = Callable[[RequestOutput], None]


class OutputProcessor:
    """Detokenizes one request's output, applies its stop strings, and builds its `Completion`."""

    def __init__(self, request: Request, tokenizer: Tokenizer, on_output: OnOutput) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._on_output = on_output
        self._text = _output_text(request, tokenizer)
        # Maps each stop token to its stop reason. A stop string that spells a special token never shows in the text.
        self._stop_tokens: dict[int | None, str | int] = {token: token for token in request.params.stop_token_ids or ()}
        self._stop_tokens |= {tokenizer.special_id(stop): stop for stop in request.params.stop or ()}
        self._stop_reason: str | int | None = None
        self._end_text = ""  # of the end token, if the text includes that
        self._output: list[Token] = []
        self._unreported: list[Token] = []
        self._status = Status.RUNNING
        self._steps = 0
        self._first_token_at = request.arrived_at

    def process(self, tokens: Sequence[Token], steps: int, status: Status) -> None:
        """Appends a run's tokens to the request, up to any stop string, which the device cannot see.

        If the mask after the last token is late, the tokens are reported by `resume`.
        """
        with self._failing_if_interrupted():
            if tokens and not self._output:
                self._first_token_at = time.perf_counter()
            stopped = False
            self._status = status
            for index, token in enumerate(tokens):
                is_last = index == len(tokens) - 1
                stopped = self._append(token, is_end_token=is_last and status == Status.STOPPED)
                if stopped := stopped or self._advance_constraint(token.id, may_wait=is_last):
                    break
            self._steps += min(steps, len(self._unreported))
            if self._request.next_constraint is None:
                self._report(stopped=stopped)

    def resume(self) -> None:
        """Reports the tokens that `process` held back, once the request's `next_constraint` is computed."""
        with self._failing_if_interrupted():
            self._request.next_constraint = None
            self._report(stopped=self._advance_constraint(self._request.tokens[-1], may_wait=False))

    def fail(self, message: str) -> None:
        self._emit([], GenerationError(message))

    @contextlib.contextmanager
    def _failing_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # with only some of the tokens, the request could run on past its end
            if not self._request.is_finished:
                self.fail("the request was interrupted")
            raise

    def _append(self, token: Token, *, is_end_token: bool) -> bool:
        """Adds a token to the request, and returns whether the output stops there."""
        request = self._request
        params = self._request.params
        stops = self._text.stops
        stops.is_active = request.generated >= params.min_tokens
        request.tokens.append(token.id)
        is_stop_token = stops.is_active and token.id in self._stop_tokens
        if is_stop_token and (request.constraint is None or request.constraint.may_end()):
            is_end_token = True
            self._stop_reason = self._stop_tokens[token.id]
        if not is_end_token or params.include_stop_str_in_output:
            text, events = self._text.push(token.id)
            token = token._replace(text=text, events=events)
        if is_end_token and params.include_stop_str_in_output:
            self._end_text = self._tokenizer.decode([token.id], skip_special_tokens=params.skip_special_tokens)
        self._unreported.append(token)
        return is_end_token or stops.found is not None

    def _advance_constraint(self, token: int, *, may_wait: bool) -> bool:
        """Advances the request's constraint past `token`, and returns whether the grammar is complete.

        A complete grammar allows only an end token, which is not worth a step. If `may_wait` and the next mask is late,
        its future is left in `request.next_constraint`, and the result is False.
        """
        request = self._request
        if request.constraint is None:
            return False
        future = request.constraint.start_after(token, time.monotonic() + MASK_PATIENCE_S)
        if may_wait and not future.done():
            request.next_constraint = future
            return False
        request.constraint = future.result()
        return request.constraint.is_complete

    def _report(self, *, stopped: bool) -> None:
        request = self._request
        tokens = self._unreported
        self._unreported = []
        has_ended = stopped or len(request.tokens) == request.limit
        if has_ended:
            text, events = self._text.finish()
            tokens[-1] = tokens[-1]._replace(text=tokens[-1].text + text, events=[*tokens[-1].events, *events])
        self._output += tokens
        if has_ended:
            completion = self._completion("stop" if stopped or self._text.stops.found else "length")
            fault = self._fault_in(completion)
            self._emit(tokens, GenerationError(fault) if fault else completion)
        elif request.constraint and request.constraint.error:
            cause = f"the constraint cannot be met at position {len(request.tokens)}: {request.constraint.error}"
            self._emit(tokens, GenerationError(cause))
        elif self._status == Status.BAD_INTERVENTION:
            place = f"at position {len(request.tokens) - 1}" if request.generated else "in the prompt"
            self._emit(tokens, GenerationError(f"an intervention returned NaN or infinity {place}"))
        elif self._status == Status.BROKEN and request.params.logits_processors:
            cause = f"the logits at position {len(request.tokens)} hold NaN or +inf, or allow no token"
            self._emit(tokens, GenerationError(f"{cause}; check the logits processors"))
        elif self._status == Status.BROKEN:
            cause = f"the model's logits are NaN or infinite at position {len(request.tokens)}"
            self._emit(tokens, GenerationError(f"{cause}; its weights may be damaged, or need --dtype float32"))
        elif tokens:
            self._emit(tokens)

    def _fault_in(self, completion: Completion) -> str | None:
        """Returns why a finished output fails its constraint's final check, or None if it passes."""
        request = self._request
        if request.constraint is None:
            return None
        answer = completion.content if request.reply else completion.text
        if request.params.include_stop_str_in_output:
            answer = answer.removesuffix(self._text.stops.found or self._end_text)
        is_cut_off = completion.finish_reason == "length"
        return request.constraint.rules.check.fault(answer, completion.tool_calls, is_cut_off=is_cut_off)

    def _emit(self, tokens: list[Token], result: Completion | GenerationError | None = None) -> None:
        self._on_output(RequestOutput(tokens, result))
        self._request.is_finished = result is not None

    def _completion(self, reason: FinishReason) -> Completion:
        request = self._request
        ids, logprobs, sources, top, texts, events, versions = map(list, zip(*self._output, strict=True))
        wants_top = request.params.top_logprobs > 0
        wants_prompt = request.params.prompt_logprobs
        return Completion(
            *("".join(texts), ids, request.tokens[: request.prompt_length], reason, logprobs, self._stats(), sources),
            top_logprobs=top if wants_top else None,
            prompt_logprobs=[token.logprob for token in request.scored] if wants_prompt else None,
            prompt_top_logprobs=[token.top_logprobs for token in request.scored]
            if wants_prompt and wants_top
            else None,
            weights_versions=versions,
            stop_reason=self._text.stops.found or self._stop_reason,
            **Reply.of(itertools.chain(*events))._asdict(),
            hidden_states=self._hidden_states(request.prompt_length - 1, len(request.tokens) - 1),
            prompt_hidden_states=self._hidden_states(0, request.prompt_length)
            if request.params.prompt_hidden_states
            else None,
        )

    def _hidden_states(self, start: int, end: int) -> np.ndarray | None:
        request = self._request
        if not request.read_layers:
            return None
        states = np.stack(request.hidden_states[start - request.first_to_read : end - request.first_to_read], axis=1)
        return states if isinstance(request.params.hidden_states, Sequence) else states[0]

    def _stats(self) -> Stats:
        drafting = self._request.row_state.stats
        decode_s = max(time.perf_counter() - self._first_token_at, 1e-9)
        depth = np.count_nonzero(drafting.offered)
        return Stats(
            ttft_s=self._first_token_at - self._request.arrived_at,
            decode_tokens_per_s=(len(self._output) - 1) / decode_s,
            steps=self._steps,
            cached_tokens=self._request.cached_tokens,
            offered_by_depth=drafting.offered[:depth].tolist(),
            accepted_by_depth=drafting.accepted[:depth].tolist(),
            draft_share=float(drafting.draft_s / (drafting.draft_s + drafting.verify_s)) if drafting.draft_s else 0.0,
        )


def _output_text(request: Request, tokenizer: Tokenizer) -> OutputText:
    params = request.params
    reply = request.constraint.rules.reply if request.constraint else request.reply
    decode = functools.partial(tokenizer.decode, skip_special_tokens=params.skip_special_tokens)
    # A new turn loses the space that SentencePiece puts before its first word. A continuation keeps it.
    detokenizer = Detokenizer(decode, [] if reply and reply.starts_in == "turn" else request.tokens)
    stops = StopScanner(params.stop or ())
    parser = ReplyParser(tokenizer, reply, constrains_content=params.has_grammar) if reply else None
    may_end_before = functools.partial(_may_end_before, request, tokenizer)
    includes_stop = params.include_stop_str_in_output
    return OutputText(detokenizer, stops, parser, includes_stop=includes_stop, may_end_before=may_end_before)


def _may_end_before(request: Request, tokenizer: Tokenizer, rest: str) -> bool:
    """Whether the request's grammar is satisfied without `rest`, which ends in the newest token."""
    if not (request.constraint and request.constraint.has_grammar):
        return True
    data = b""
    for back in range(request.generated):
        data = tokenizer.spell(request.tokens[-1 - back]) + data
        if (start := data.rfind(rest.encode())) >= 0:
            return request.constraint.may_end(tokens_back=back, then=data[:start])
    return False
