"""Executes the scheduler's work on the device."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.decode.budget import Costs
from jaxinfer.decode.drafter import Drafter, models_of
from jaxinfer.engine.batch import (
    Batch,
    Decode,
    Mixed,
    Prefill,
    RowResult,
    RunOutput,
    hooks_of,
    padding_request,
    plan_for,
    run_limit,
    unpack,
    widths_up_to,
    with_new_pages,
)
from jaxinfer.engine.lora_bank import LoraBank
from jaxinfer.engine.program_inputs import ProgramInputs
from jaxinfer.engine.program_key import ProgramKey, ProgramKind
from jaxinfer.engine.program_store import ProgramStore
from jaxinfer.engine.programs import CacheSpec, DeviceState, copy_in, copy_out, new_device_state
from jaxinfer.engine.request import Request
from jaxinfer.engine.tree_masks import fit_trees
from jaxinfer.kv_cache.cache import Pools
from jaxinfer.kv_cache.paged import PAGE_SIZE, pages_for
from jaxinfer.kv_cache.pool import Unit
from jaxinfer.models.model import Model
from jaxinfer.text.constraint import mask_words


class DecodeRun(NamedTuple):
    """A run of the decoding loop whose results the host has yet to read."""

    work: Decode
    key: ProgramKey
    batch: Batch
    done: Future[tuple[RunOutput, float]]  # the output, and the seconds that the run took


class ModelRunner:
    """Runs prefill and the decoding loop, and owns the KV cache's pools on the device."""

    def __init__(
        self,
        model: Model,
        drafter: Drafter,
        pages: int,
        slots: int,
        context_length: int,
        max_batch: int,
        loras: LoraBank,
    ) -> None:
        traits = model.route.traits
        self.model = model
        self.drafter = drafter
        self.pages = pages
        self.slots = slots
        self.context_length = context_length
        self.max_batch = max_batch
        self.has_adapters = loras.count > 0
        self.always_has_adapters = loras.find(None) is not None
        self.chunks = traits.prefill_chunks
        self.mixes = traits.mixes_passes and max_batch > 1
        # Running ahead has been tested only on one device.
        self.runs_ahead = traits.runs_ahead and model.placement.mesh is None

        padding = padding_request(model, jax.device_get(jax.tree.map(jnp.asarray, drafter.new_row())))
        words = mask_words(model.unpadded_vocab_size)
        self._inputs = ProgramInputs(padding, words, loras, model.placement.mesh, model.config)
        self._cache_specs = list(map(CacheSpec.of, self.models))
        self._sources = "target", *drafter.sources, "grammar"
        # On a GPU, the call of a loop returns only as the loop ends, so a run that goes ahead needs a thread.
        self._worker = ThreadPoolExecutor(1, "jaxinfer-device")
        self._last_queued: Future[Any] | None = None
        self._device_state: DeviceState | None = self._allocate()
        self.programs = ProgramStore(model, drafter, self._device_state, self._inputs)

    @property
    def models(self) -> list[Model]:
        return models_of(self.model, self.drafter)

    @property
    def device_state(self) -> DeviceState:
        if self._last_queued:
            self._last_queued.result()
        if self._device_state is None:
            self._device_state = self._allocate()
        return self._device_state

    def prefill(self, work: Prefill | Mixed) -> list[RowResult]:
        """Runs a prefill or mixed pass. Returns a result for each of the work's requests, and changes no request."""
        chunk = next((size for size in self.chunks if size >= work.tokens), self.chunks[-1])
        if isinstance(work, Prefill):
            key = self._key_for("prefill", work.requests, 1, chunk)
            if work.pictures:
                layout = work.pictures[0].layout
                # One size, so that a conversation's pictures wait for one program.
                tokens = pages_for(layout.two_way.max_tokens) * PAGE_SIZE if layout.two_way else self.chunks[-1]
                key = key._replace(pictures=layout, tokens=tokens)
            key = self.programs.choose(key)
            [output] = self._run(key, self.device_state, self._inputs.prefill(key, work))
            return self._unpack(work.requests, output, is_decoding=False)
        key = self.programs.choose(self._key_for("mixed", work.requests, self.max_batch - 1, chunk))
        prompts, decoding = self._run(key, self.device_state, *self._inputs.mixed(key, work))
        results = self._unpack(list(work.prompts), prompts, is_decoding=False)
        return results + self._unpack(work.decoding, decoding, is_decoding=True)

    def decode_key(self, work: Decode, rows: int, nodes: int) -> ProgramKey:
        """Chooses the program for this work. It may have more than `rows` rows, and then another tree size too."""
        if work.is_constrained:  # "propose" is compiled first, so it is ready whenever "verify" is
            return self.programs.choose(self._key_for("verify", work.requests, rows, nodes))
        key = self._key_for("decode", work.requests, rows, nodes)
        if self.model.route.traits.branches_wait_for_host:
            keeps_predictions = any(request.predictions is not None for request in work.requests)
            settings = [request.params for request in work.requests]
            key = key._replace(plan=plan_for(settings, keeps_predictions=keeps_predictions))
        return self.programs.choose(key)

    def decode(self, work: Decode, key: ProgramKey, costs: Costs) -> DecodeRun:
        """Runs the decoding loop, or one step if a request has a grammar. Pass the returned run to `results`."""
        self.programs.get(key)  # compiling is not part of the run's time
        started = time.perf_counter()
        batch = self._inputs.decoding(key, work.requests)
        if work.is_constrained:
            output = self._constrained_step(key, work.requests, batch, costs)
        else:
            [output] = self._run(key, self.device_state, batch, costs, np.int32(work.steps))
        done = Future[tuple[RunOutput, float]]()
        done.set_result((jax.block_until_ready(output), time.perf_counter() - started))
        return DecodeRun(work, key, batch, done)

    def decode_after(self, earlier: DecodeRun, work: Decode, key: ProgramKey, costs: Costs) -> DecodeRun | None:
        """Queues a run that takes its rows from an earlier run, on the device.

        Returns None if the new run needs another batch shape.
        """
        if key._replace(tokens=0) != earlier.key._replace(tokens=0):
            return None
        self.programs.get(key)
        batch = with_new_pages(earlier.batch, work.requests)

        def run() -> tuple[RunOutput, float]:
            assert self._device_state
            following = batch.after(earlier.done.result()[0])
            started = time.perf_counter()
            [output] = self._run(key, self._device_state, following, costs, np.int32(work.steps))
            return jax.block_until_ready(output), time.perf_counter() - started

        self._last_queued = self._worker.submit(run)
        return DecodeRun(work, key, batch, self._last_queued)

    def results(self, run: DecodeRun) -> tuple[list[RowResult], float]:
        """Waits for the run. Returns a result for each of its requests, and the seconds that it took."""
        output, seconds = run.done.result()
        results = self._unpack(run.work.requests, output, is_decoding=True)
        # By the first host's clock, as every host must go on to run the same programs.
        return results, self.model.placement.broadcast(seconds)

    def run_padding(self, key: ProgramKey) -> None:
        """Compiles a program, and runs it once: a GPU loads a program's kernels only then."""
        jax.block_until_ready(self._run(key, self.device_state, *self.programs.blank_inputs(key)))

    def copy_out(self, index: int, unit: Unit, place: int) -> Pools:
        """Copies one page or slot out of the pools of the model with that index."""
        return copy_out(self._cache_specs[index], unit, self.device_state.pools[index], np.int32(place))

    def shapes_of(self, index: int, unit: Unit) -> Pools:
        return copy_out.eval_shape(self._cache_specs[index], unit, self.device_state.pools[index], np.int32(0))

    def copy_in(self, index: int, unit: Unit, place: int, content: Pools) -> None:
        pools = self.device_state.pools
        pools[index] = copy_in(self._cache_specs[index], unit, pools[index], np.int32(place), content)

    def copy_slot(self, source: int, target: int) -> None:
        for index in range(len(self.models)):
            self.copy_in(index, "slot", target, self.copy_out(index, "slot", source))

    def copy_page(self, source: int, target: int) -> None:
        """Copies a page of the target model."""
        self.copy_in(0, "page", target, self.copy_out(0, "page", source))

    def release(self) -> None:
        """Frees the pools, or what an interrupted run left of them. The next run makes new pools."""
        if self._last_queued:
            wait([self._last_queued])
        device_state = self._device_state
        self._device_state = None
        self._last_queued = None
        self._inputs.forget_tokens()
        for leaf in jax.tree.leaves(device_state):
            leaf.delete()

    def _allocate(self) -> DeviceState:
        state = new_device_state(type(self.drafter), self.model, self.drafter, self.pages, self.slots)
        # A program's results are committed to their device. Uncommitted pools would compile each copy program twice.
        return jax.tree.map(_commit_to_device, state)

    def _key_for(self, kind: ProgramKind, requests: Sequence[Request], rows: int, tokens: int) -> ProgramKey:
        width = widths_up_to(max(map(run_limit, requests)), self.context_length)[-1]
        has_adapters = any(request.lora for request in requests)
        return ProgramKey(kind, rows, width, tokens, has_adapters=has_adapters, hooks=hooks_of(requests))

    def _run(self, key: ProgramKey, state: DeviceState, *inputs: Any) -> list[Any]:
        """Runs a program, donating `state` and keeping the new state. Returns the program's other results."""
        self._device_state, *results = self.programs.get(key)(self.model, self.drafter, state, *inputs)
        return results

    def _constrained_step(self, key: ProgramKey, requests: Sequence[Request], batch: Batch, costs: Costs) -> RunOutput:
        """One step in two programs, as only the host knows what a grammar allows."""
        # A drafter that reads the target's hidden states cannot go on from tokens that the target has yet to see.
        forced = self._inputs.forced(key, requests, most=0 if self.drafter.taps else key.tokens)
        output, proposed = self._run(key._replace(kind="propose"), self.device_state, batch, costs, forced)
        fitted_tree = fit_trees(requests, forced, proposed, self._inputs.mask_words, len(self.drafter.sources))
        [output] = self._run(key, self.device_state, batch.after(output), costs, forced, proposed, fitted_tree)
        return output

    def _unpack(self, requests: Sequence[Request], output: RunOutput, *, is_decoding: bool) -> list[RowResult]:
        results = unpack(requests, output, self._sources)
        lengths = [len(request.tokens) + len(result.tokens) for request, result in zip(requests, results, strict=True)]
        self._inputs.keep_tokens(requests, lengths, output.tokens, is_decoding=is_decoding)
        return results


def _commit_to_device(array: jax.Array) -> jax.Array:
    return array if array.committed else jax.device_put(array, array.sharding, may_alias=True)
