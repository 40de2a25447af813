"""Runs an encoder: checks texts, packs them into passes, and gives their vectors or scores."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxinfer.decode.sequences import check_token_ids
from jaxinfer.errors import GenerationError, RequestError, check_count, prefix_errors_with
from jaxinfer.models.encoders.backbone import Packed
from jaxinfer.models.encoders.encoder import Encoder
from jaxinfer.models.encoders.head import apply_head
from jaxinfer.outputs import RankedDocument
from jaxinfer.text.encoder_tokenizer import EncoderInput, TokenRun

_TOKENS_PER_SEQUENCE = 4  # a pass has a place for one result for every so many tokens


class EncoderRunner:
    """Holds no state between passes, so any number of threads may call it."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._pass_sizes = encoder.route.traits.encoder_passes

    def text_inputs(self, texts: Sequence[Any], prompt: str, truncate_to: int | None) -> list[EncoderInput]:
        """Tokenizes and checks texts, each of which may be a list of token ids instead."""
        inputs = []
        for index, text in enumerate(texts):
            with prefix_errors_with(f"text {index}" if len(texts) > 1 else ""):
                inputs.append(self._text_input(text, prompt, truncate_to))
        return inputs

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None:
            check_count("dimensions", dimensions, 1, self.encoder.dimensions)

    def shortened(self, vectors: np.ndarray, dimensions: int | None) -> np.ndarray:
        """Keeps the first `dimensions` of each vector, and scales the vector back to length 1 if it had that length."""
        if dimensions in (None, vectors.shape[1]):
            return vectors
        vectors = vectors[:, :dimensions].copy()
        if self.encoder.head.normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(np.float32).tiny)
        return vectors

    def count_for_pass(self, inputs: Iterable[EncoderInput]) -> int:
        """How many of the first inputs go in one pass. That is at least one."""
        capacity = self._pass_sizes[-1]
        lengths = (max(len(encoded), _TOKENS_PER_SEQUENCE) for encoded in inputs)
        fitting = itertools.takewhile(lambda total: total <= capacity, itertools.accumulate(lengths))
        return max(sum(1 for _ in fitting), 1)

    def run(self, inputs: Sequence[EncoderInput]) -> np.ndarray:
        """Returns float32 [inputs, dimensions]."""
        results = np.empty((len(inputs), self.encoder.dimensions), np.float32)

        def read(start: int, end: int, output: Array) -> None:
            results[start:end] = np.asarray(output)[: end - start, : self.encoder.dimensions]

        unread = None
        start = 0
        while start < len(inputs):
            end = start + self.count_for_pass(inputs[index] for index in range(start, len(inputs)))
            output = self._start_pass(inputs[start:end])
            if unread:  # only now, so that the device works while the host packs a pass
                read(*unread)
            unread = start, end, output
            start = end
        if unread:
            read(*unread)
        return results

    def fits_usual_pass(self, encoded: EncoderInput) -> bool:
        return len(encoded) <= self._pass_sizes[-1]

    def warm_up(self) -> None:
        """Compiles the passes of the usual sizes."""
        for size in self._pass_sizes:
            shortest = EncoderInput([TokenRun([0] * _TOKENS_PER_SEQUENCE, _TOKENS_PER_SEQUENCE)])
            self.run([shortest] * (size // _TOKENS_PER_SEQUENCE))

    def _text_input(self, text: Any, prompt: str, truncate_to: int | None) -> EncoderInput:
        tokenizer = self.encoder.tokenizer
        if isinstance(text, str):
            return tokenizer.encode(text, prompt, truncate_to)
        ids = text.tolist() if isinstance(text, np.ndarray | Array) else text
        if not isinstance(ids, list | tuple) or not ids or not all(type(token) is int for token in ids):
            raise RequestError(f"expected a text or a list of token ids, and found another {type(text).__name__}")
        if prompt != tokenizer.choose_prompt(None, None):
            raise RequestError("token ids take no prompt; send text, or put the prompt's ids among them")
        encoded = tokenizer.encode_ids(ids, truncate_to)
        check_token_ids(ids, self.encoder.backbone.vocab_size)
        return encoded

    def _start_pass(self, inputs: Sequence[EncoderInput]) -> Array:
        encoder = self.encoder
        needed = max(sum(len(encoded) for encoded in inputs), len(inputs) * _TOKENS_PER_SEQUENCE)
        size = next((size for size in self._pass_sizes if size >= needed), 1 << (needed - 1).bit_length())
        packed, segments = jax.device_put(_pack(inputs, size))
        states = None
        for next_states in encoder.backbone.hidden_states(encoder.route, encoder.dtype, packed):
            # A device runs its programs in turn. With at most two layers queued, another model never waits for long.
            jax.block_until_ready(states)
            states = next_states
        return apply_head(encoder.route, size // _TOKENS_PER_SEQUENCE, encoder.head, states, packed.positions, segments)


def rank(scores: np.ndarray, documents: Sequence[str], top_n: int | None) -> list[RankedDocument]:
    """Sorts the documents by a reranker's results, best first. Documents with equal scores keep their order."""
    best = np.argsort(-scores[:, 0], kind="stable")[:top_n]
    return [RankedDocument(int(index), float(scores[index, 0]), documents[index]) for index in best]


def check_finite(results: np.ndarray) -> None:
    if len(bad := np.flatnonzero(~np.isfinite(results).all(axis=1))):
        raise GenerationError(f"the model's result for input {bad[0]} is not finite; check its weights, or the dtype")


def _pack(inputs: Sequence[EncoderInput], size: int) -> tuple[Packed, Any]:
    """Lays the inputs end to end in one row. Also returns the input that each token is pooled into, or -1."""
    tokens, token_types = np.zeros((2, size), np.int32)
    positions, segments = np.full((2, size), -1, np.int32)
    start = 0
    for index, encoded in enumerate(inputs):
        end = start
        for run in encoded.runs:
            tokens[end : end + run.length] = run.tokens[: run.length]
            token_types[end : end + run.length] = run.token_type
            end += run.length
        positions[start:end] = np.arange(end - start)
        segments[start + encoded.first_pooled : end] = index
        start = end
    rows: Any = np.stack([tokens, token_types, positions])[:, None]
    return Packed(*rows), segments
