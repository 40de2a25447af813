"""Builds the inputs of each kind of program, from requests or from padding alone."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxinfer.decode.budget import Costs
from jaxinfer.decode.constrained import Forced
from jaxinfer.engine.batch import MAX_PROMPTS_PER_PASS, MAX_TOKENS_PER_RUN, Batch, BatchShape, Mixed, Prefill, pack
from jaxinfer.engine.interventions import pack_interventions
from jaxinfer.engine.lora_bank import LoraBank
from jaxinfer.engine.picture_inputs import picture_rows
from jaxinfer.engine.program_key import ProgramKey
from jaxinfer.engine.request import Request
from jaxinfer.engine.tree_masks import first_masks, forced_tokens
from jaxinfer.models.config import Config


class _KeptTokens(NamedTuple):
    """A token buffer that a run left on the device."""

    requests: list[weakref.ref[Request]]
    lengths: list[int]
    tokens: Array


class ProgramInputs:
    """Packs work into the arrays that the program with a given key takes after the device's state."""

    def __init__(self, padding: Request, mask_words: int, loras: LoraBank, mesh: Mesh | None, config: Config) -> None:
        self._padding = padding
        self._config = config
        self.mask_words = mask_words
        self._loras = loras
        self._mesh = mesh
        self._kept: dict[bool, _KeptTokens] = {}  # by whether the rows were decoding

    def prefill(self, key: ProgramKey, work: Prefill) -> Batch:
        batch = self._pack_prompts(key, dict.fromkeys(work.requests, 0 if work.draft_only else work.tokens), rows=1)
        if key.pictures is None:
            return batch
        return batch._replace(pictures=picture_rows(work, key.pictures, key.tokens, self._config.hidden_size))

    def mixed(self, key: ProgramKey, work: Mixed) -> tuple[Batch, Batch]:
        prompts = self._pack_prompts(key, work.prompts, MAX_PROMPTS_PER_PASS)
        decoding = self._pack(key, work.decoding, BatchShape(key.rows, key.width, window=1), is_decoding=True)
        return prompts, decoding._replace(adapters=None)  # the prompts' batch carries the adapters

    def decoding(self, key: ProgramKey, requests: Sequence[Request]) -> Batch:
        return self._pack(key, requests, BatchShape(key.rows, key.width, MAX_TOKENS_PER_RUN), is_decoding=True)

    def forced(self, key: ProgramKey, requests: Sequence[Request], most: int) -> Forced:
        return forced_tokens(requests, key.rows, key.tokens, self.mask_words, most)

    def blank(self, key: ProgramKey) -> tuple[Any, ...]:
        """Returns a program's inputs, filled with padding alone.

        For "verify", returns only the leading inputs, which are the same as the inputs of "propose".
        """
        if key.kind == "prefill":
            return (self.prefill(key, Prefill([], 0)),)
        if key.kind == "mixed":
            return self.mixed(key, Mixed({}, []))
        seconds = np.ones(key.rows * key.tokens + 1, np.float32)
        steps_or_forced = np.int32(0) if key.kind == "decode" else self.forced(key, [], most=0)
        return self.decoding(key, []), Costs(seconds, seconds), steps_or_forced

    def keep_tokens(self, requests: Sequence[Request], lengths: list[int], tokens: Array, *, is_decoding: bool) -> None:
        """Notes a run's token buffer. While the batch stays the same, no history is sent to the device again."""
        self._kept[is_decoding] = _KeptTokens([weakref.ref(request) for request in requests], lengths, tokens)

    def forget_tokens(self) -> None:
        self._kept = {}

    def _pack_prompts(self, key: ProgramKey, counts: Mapping[Request, int], rows: int) -> Batch:
        """Packs prompts for prefill. Each row pauses after its count of tokens, as it has no pages for more."""
        requests = list(counts)
        batch = self._pack(key, requests, BatchShape(rows, key.width, key.tokens), is_decoding=False)
        pauses = batch.cached + np.pad(np.array(list(counts.values()), np.int32), (0, rows - len(counts)))
        masks = first_masks(requests, rows, self.mask_words)
        return batch._replace(sequences=batch.sequences._replace(pauses=pauses), first_masks=masks)

    def _pack(self, key: ProgramKey, requests: Sequence[Request], shape: BatchShape, *, is_decoding: bool) -> Batch:
        tokens = self._tokens_on_device(requests, shape, is_decoding)
        batch = pack(requests, shape, self._padding, key.plan, key.hooks.processors, tokens)
        by_row = [request.interventions for request in requests] + [[]] * (shape.rows - len(requests))
        interventions = pack_interventions(key.hooks.interventions, by_row, self._config)
        batch = batch._replace(
            sequences=batch.sequences._replace(interventions=interventions),
            read_layers=dict.fromkeys(key.hooks.read_layers) or None,
        )
        return batch._replace(adapters=self._loras.adapters_on(self._mesh)) if key.has_adapters else batch

    def _tokens_on_device(self, requests: Sequence[Request], shape: BatchShape, is_decoding: bool) -> Array | None:
        """Returns the token buffer that the last run left on the device, if it holds just these requests' tokens.

        A request's tokens are only ever appended to, so equal lengths mean equal tokens.
        """
        kept = self._kept.get(is_decoding)
        if not requests or kept is None or kept.tokens.shape != (shape.rows, shape.width):
            return None
        has_same_rows = [reference() for reference in kept.requests] == list(requests)
        return kept.tokens if has_same_rows and kept.lengths == [len(request.tokens) for request in requests] else None
