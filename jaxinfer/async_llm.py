"""`AsyncLLM`, the library's text interface for asyncio."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.engine.async_encoder import AsyncEncoder
from jaxinfer.engine.async_engine import AsyncReplicas, RequestGroup
from jaxinfer.engine.encoder_runner import check_finite, rank
from jaxinfer.engine.input_processor import Prompt
from jaxinfer.engine.request import Request
from jaxinfer.engine.request_groups import as_conversation, as_list, generation_groups, scoring_groups
from jaxinfer.engine.stream import completions_or_raise
from jaxinfer.errors import GenerationError, ModelError, RequestError, check_count
from jaxinfer.llm import LLM
from jaxinfer.outputs import Completion, RankedDocument
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.encoder_tokenizer import EncoderInput
from jaxinfer.text.messages import Message


class AsyncLLM:
    """`LLM` with coroutines, which take the same arguments and give the same results.

    All tasks share a batch, and cancelling a task aborts its requests. The model runs in a thread of its own.

    Args:
        model: an `LLM`, which stays the caller's to close; or what `LLM` takes as its model.
        options: the other arguments of `LLM`.
    """

    llm: LLM  # for all that needs no coroutine, such as the tokenizer, `warm_up` and `set_lora`

    def __init__(self, model: Any = DEFAULT_MODEL, **options: Any) -> None:
        self._owns_llm = not isinstance(model, LLM)
        if options and not self._owns_llm:
            raise ModelError(f"{min(options)} does not apply to an LLM that is already loaded")
        self.llm = llm = LLM(model, **options) if self._owns_llm else model
        generates = llm.task == "generate"
        if generates and llm.engine.placement.spans_hosts:
            raise ModelError("hosts must make their calls in one order, which tasks do not; use LLM, or the server")
        self._runner: AsyncReplicas | AsyncEncoder | None
        self._runner = AsyncReplicas(llm.engines) if generates else AsyncEncoder(llm.runner_to(llm.task))
        self._stop = weakref.finalize(self, self._runner.stop)

    async def generate(
        self, prompts: str | Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Completion]:
        """As `LLM.generate`."""
        return await self._complete(lambda: generation_groups(self.llm.engine.inputs, prompts, params))

    async def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Any
    ) -> Completion:
        """As `LLM.chat`."""
        conversation = as_conversation(messages, options)
        [completion] = await self._complete(lambda: [[self.llm.engine.inputs.request(conversation, params)]])
        return completion

    def stream(self, prompt_or_messages: Prompt, params: SamplingParams | None = None, **options: Any) -> "AsyncStream":
        """As `LLM.stream`, for `async for`."""
        prompt = as_conversation(prompt_or_messages, options) if options else prompt_or_messages

        async def start() -> RequestGroup:
            return self._submit([await asyncio.to_thread(self.llm.engine.inputs.request, prompt, params)])

        return AsyncStream(start)

    async def score(
        self, texts: str | Iterable[Prompt], *, after: Prompt | Sequence[Prompt] | None = None, lora: str | None = None
    ) -> list[list[float]]:
        """As `LLM.score`."""
        completions = await self._complete(lambda: scoring_groups(self.llm.engine.inputs, texts, after, lora))
        return [completion.prompt_logprobs or [] for completion in completions]

    async def embed(
        self,
        texts: str | Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> np.ndarray:
        """As `LLM.embed`."""
        runner = self.llm.runner_to("embed")
        runner.check_dimensions(dimensions)
        prefix = runner.encoder.tokenizer.choose_prompt(prompt, prompt_name)
        truncate_to = self.llm.context_length if truncate else None
        vectors = await self._encode(lambda: runner.text_inputs(as_list(texts), prefix, truncate_to))
        return runner.shortened(vectors, dimensions)

    async def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[RankedDocument]:
        """As `LLM.rerank`."""
        tokenizer = self.llm.runner_to("rerank").encoder.tokenizer
        if top_n is not None:
            check_count("top_n", top_n, 1)
        texts: list[Any] = as_list(documents)
        truncate_to = self.llm.context_length if truncate else None
        return rank(await self._encode(lambda: tokenizer.encode_pairs(query, texts, truncate_to)), texts, top_n)

    async def close(self) -> None:
        """Fails any open requests, and ends the model's thread. It closes the `LLM` too, if it loaded that."""
        if self._runner is None:
            return
        self._runner.fail(GenerationError("the AsyncLLM was closed"))
        self._runner = None
        await asyncio.to_thread(self._stop)
        if self._owns_llm:
            await asyncio.to_thread(self.llm.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _submit(self, work: Sequence[Any]) -> Any:
        if self._runner is None:
            raise ModelError("this AsyncLLM is closed")
        return self._runner.submit(work)

    async def _complete(self, make_groups: Callable[[], list[list[Request]]]) -> list[Completion]:
        groups = await asyncio.to_thread(make_groups)
        with contextlib.ExitStack() as stack:
            # Each request is submitted alone, so that its failure ends no other request.
            submitted = []
            for index, group in enumerate(groups):
                for request in group:
                    submitted.append((index, alone := self._submit([request])))
                    stack.callback(alone.abort)
            results = await asyncio.gather(*(_result_of(alone) for _, alone in submitted))
        indices = [index for index, _ in submitted]
        return completions_or_raise(list(zip(indices, results, strict=True)), len(groups))

    async def _encode(self, make_inputs: Callable[[], list[EncoderInput]]) -> np.ndarray:
        results = await self._submit(await asyncio.to_thread(make_inputs))
        check_finite(results)
        return results


class AsyncStream:
    """A request's text chunks, for one `async for`. The request starts with that loop, and ends if the loop does."""

    completion: Completion | None  # the whole result, once the request has finished without an error

    def __init__(self, start: Callable[[], Awaitable[RequestGroup]]) -> None:
        self.completion = None
        self._start = start
        self._is_started = False

    async def __aiter__(self) -> AsyncIterator[str]:
        if self._is_started:
            raise RequestError("a stream can be read once; call `stream` again")
        self._is_started = True
        group = await self._start()
        try:
            async for _, output in group.outputs():
                self.completion = output.completion
                for token in output.tokens:
                    if token.text:
                        yield token.text
        finally:
            group.abort()


async def _result_of(group: RequestGroup) -> Completion | GenerationError | None:
    result = None
    try:
        async for _, output in group.outputs():
            result = output.result
    except GenerationError as error:
        return error
    return result
