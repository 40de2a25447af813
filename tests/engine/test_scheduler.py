"""The engine, its scheduler and its cache manager, over a device that stores each token's whole history as its key."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from jaxinfer import SamplingParams
from jaxinfer.decode.sequences import Status
from jaxinfer.engine import engine
from jaxinfer.engine.batch import Mixed, RowResult, run_limit
from jaxinfer.engine.draft_policy import DraftPolicy
from jaxinfer.engine.hybrid_cache_manager import HybridCacheManager
from jaxinfer.engine.kv_cache_manager import KVCacheManager
from jaxinfer.engine.program_key import ProgramKey
from jaxinfer.engine.request import Request, Token
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.sharding import Placement
from jaxinfer.spec import NoDrafter

TOKENIZER = SimpleNamespace(decode=lambda ids, **_: "x" * len(ids), special_id=lambda text: None)


def following(tokens):
    return hash(tuple(tokens)) % 3


class Device:
    """A model runner and an offloader in one, under a real engine. It checks every read and every write."""

    chunks = (32, 64)
    runs_ahead = False

    def __init__(self, pages, has_draft, has_disk=False, slots=0, draft_needs_target_states=False, mixes=False):
        self.draft_needs_target_states = draft_needs_target_states
        options = {"has_draft_pool": has_draft, "prefix_cache": True, "offloader": self if has_disk else None}
        self.cache = (
            HybridCacheManager(pages, slots, self.copy_slot, **options) if slots else KVCacheManager(pages, **options)
        )
        self.slots = {} if slots else None
        self.scheduler = Scheduler(self.cache, 3, self.chunks, mixes=mixes)
        policy = DraftPolicy(lambda: (None, NoDrafter()))
        self.engine = engine.Engine(SimpleNamespace(tokenizer=TOKENIZER), self.scheduler, self, policy, Placement())
        self.pools = [{} for _ in range(1 + has_draft)]
        self.disk = {}
        self.rng = random.Random(0)
        self.runs = []
        self.computed = 0
        self.interrupted = False

    def submit(self, prompt, max_tokens):
        context = 16 * self.cache.pages.total
        request = Request(prompt[: context - 1], SamplingParams(max_tokens=max_tokens), context, ())
        self.engine.add_request(request, lambda _: None)
        return request

    def finish(self):
        for _ in range(3000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.engine.step()
        pytest.fail("the scheduler is stuck")

    def prefill(self, work):
        self.runs.append(type(work).__name__.lower())
        if isinstance(work, Mixed):
            assert work.tokens <= self.chunks[-1]
            prompts = [
                self._prefill(request, work.tokens, request.blocks.cached + count)
                for request, count in work.prompts.items()
            ]
            return prompts + [self._decode(request, most=1) for request in work.decoding]
        [request] = work.requests
        return [self._prefill(request, work.tokens, request.blocks.cached + work.tokens * (not work.draft_only))]

    def decode_key(self, work, rows, nodes):
        return ProgramKey("decode", rows, 0, nodes)

    def decode(self, work, key, costs):
        self.runs.append("decode")
        results = list(map(self._decode, work.requests))
        if self.interrupted:
            raise KeyboardInterrupt
        return SimpleNamespace(work=work, key=key, results=results)

    def results(self, run):
        return run.results, 1e-3

    def _prefill(self, request, count, pause):
        chunk = next((size for size in self.chunks if size >= count), self.chunks[-1])
        blocks = request.blocks
        assert pause <= (blocks.next_checkpoint_at or 10**9)
        tokens = list(request.tokens)
        cached = min(blocks.cached + chunk, len(tokens) - bool(request.generated), pause)
        if cached == len(tokens):
            tokens.append(following(tokens))
        lags = blocks.draft_cached is None
        return self._result(
            request, tokens, cached, None if lags else min(blocks.draft_cached + chunk, len(tokens) - 1, pause)
        )

    def _decode(self, request, most=16):
        tokens = list(request.tokens)
        for _ in range(min(self.rng.choice([1, 3, 16]), most, run_limit(request) - len(tokens))):
            tokens.append(following(tokens))
        assert len(tokens) > len(request.tokens)
        lags = request.blocks.draft_cached is None or self.rng.random() > 0.3
        return self._result(request, tokens, len(tokens) - 1, None if lags else len(tokens) - 1)

    def _result(self, request, tokens, cached, draft_cached):
        self._cache(0, request, tokens, cached)
        if draft_cached is not None:
            self._cache(1, request, tokens, draft_cached)
        new = [Token(token, 0, "", {}) for token in tokens[len(request.tokens) :]]
        draft_cached = request.blocks.draft_cached if draft_cached is None else draft_cached
        return RowResult(new, [], 1, Status.RUNNING, cached, draft_cached, request.row_state)

    def release(self):
        self.pools = [{} for _ in self.pools]

    def copy_slot(self, source, target):
        for index in range(len(self.pools)):
            self._write_slot(index, target, self.slots[index, source])

    def has(self, key):
        return (0, key) in self.disk

    def save(self, key, unit, place, age):
        for index, pool in enumerate(self.pools):
            if unit == "page":
                self.disk[index, key] = [pool[place, slot] for slot in range(16)]
            else:
                self.disk[index, key + b"slot"] = self.slots[index, place]

    def restore(self, key, unit, place, target_only=False):
        name = key + b"slot" * (unit == "slot")
        indices = range(1 if target_only else len(self.pools))
        if not all((index, name) in self.disk for index in indices):
            return False
        for index in indices:
            if unit == "slot":
                self._write_slot(index, place, self.disk[index, name])
            else:
                for offset, value in enumerate(self.disk[index, name]):
                    self._write(index, place, offset, value)
        return True

    def _cache(self, index, request, tokens, end):
        field = ("cached", "draft_cached")[index]
        history = 0
        start = getattr(request.blocks, field)
        for position in range(end):
            page = request.blocks.pages[position // 16]
            history = hash((history, tokens[position]))
            if position < start:
                assert self.pools[index][page, position % 16] == history
                assert self.slots is None or position < start - 1 or self.slots[index, request.blocks.slot] == history
            else:
                self._write(index, page, position % 16, history)
                self.computed += index == 0
        if self.slots is not None:
            self._write_slot(index, request.blocks.slot, history)

    def _write_slot(self, index, slot, value):
        assert self.cache.slots._holders[slot] == 1
        assert slot not in self.cache.slots._keys
        self.slots[index, slot] = value

    def _write(self, index, page, slot, value):
        assert self.cache.pages._holders[page] == 1
        assert page not in self.cache.pages._keys
        self.pools[index][page, slot] = value


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    ticks = iter(range(10**9))
    monkeypatch.setattr(engine, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 100))


@pytest.mark.parametrize("slot_counts", [[0], [1, 2, 4, 9]], ids=["pages", "slots"])
def test_no_page_is_lost_or_written_while_shared_and_every_answer_is_right(slot_counts):
    seen = Counter()

    class Traffic(RuleBasedStateMachine):
        @initialize(
            pages=st.integers(1, 14),
            has_draft=st.booleans(),
            has_disk=st.booleans(),
            slots=st.sampled_from(slot_counts),
            draft_needs_target_states=st.booleans(),
            mixes=st.booleans(),
        )
        def start(self, **setting):
            self.device = Device(**setting)
            self.requests = []
            self.cancelled = set()

        @rule(
            earlier=st.integers(0), kept=st.sampled_from([0, 16, 40, 999]), new=st.integers(1, 70), n=st.integers(1, 3)
        )
        def submit(self, earlier, kept, new, n):
            start = self.requests[earlier % len(self.requests)].tokens[:kept] if self.requests else []
            self.requests += [self.device.submit(start + [new] * new, 1 + earlier % 90) for _ in range(n)]

        @rule(times=st.integers(1, 12))
        def advance(self, times):
            for _ in range(times):
                self.device.engine.step()
                self.pages_add_up()

        @rule(which=st.integers(0))
        def cancel(self, which):
            if self.requests:
                self.cancelled.add(request := self.requests[which % len(self.requests)])
                self.device.engine.abort(request)

        @rule()
        def interrupt(self):
            self.device.interrupted = True
            try:
                self.device.engine.step()
            except KeyboardInterrupt:
                seen["interruptions"] += 1
            self.device.interrupted = False

        @rule(step=st.integers(2, 5))
        def lose_snapshots(self, step):
            for name in list(self.device.disk)[::step]:
                del self.device.disk[name]

        @invariant()
        def pages_add_up(self):
            allocator = self.device.cache.pages
            assert allocator._holders == Counter(page for request in self.requests for page in request.blocks.pages)
            assert sorted([*allocator._free, *allocator._holders, *allocator._idle]) == list(range(allocator.total))
            assert set(allocator._idle) <= set(allocator._keys) == set(allocator._pages.values())
            seen["shared"] += max(allocator._holders.values(), default=0) > 1

        def teardown(self):
            if not hasattr(self, "device"):
                return
            self.device.finish()
            assert self.device.cache.pages.held == len(self.device.engine._output_processors) == 0
            assert self.device.slots is None or self.device.cache.slots.held == 0
            for request in self.requests:
                assert request in self.cancelled or len(request.tokens) == request.limit
                assert all(
                    request.tokens[index] == following(request.tokens[:index])
                    for index in range(request.prompt_length, len(request.tokens))
                )
                assert request.cached_tokens < request.prompt_length
            seen["mixed"] += "mixed" in self.device.runs
            seen["preemptions"] += self.device.scheduler.preemptions

    run_state_machine_as_test(Traffic, settings=settings(max_examples=300, stateful_step_count=25))
    assert min(seen[kind] for kind in ("shared", "preemptions", "interruptions")) > 10
    assert seen["mixed"]


@pytest.mark.parametrize("mixes", [False, True])
def test_samples_of_a_prompt_compute_it_once_and_fit_where_copies_would_not(mixes):
    device = Device(pages=16, has_draft=True, mixes=mixes)
    samples = [device.submit([7] * 161, 1) for _ in range(3)]
    device.finish()
    assert device.computed == 161 + 2
    assert sum(sample.cached_tokens for sample in samples) == 2 * 160


def test_short_prompts_share_a_pass_unless_one_can_take_its_pages_from_another():
    device = Device(pages=40, has_draft=False, mixes=True)
    requests = [device.submit(prompt, 1) for prompt in ([1] * 20, [1] * 21, [2] * 22)]
    device.finish()
    assert device.runs == ["mixed", "prefill"]
    assert [request.cached_tokens for request in requests] == [0, 16, 0]


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    device = Device(pages=200, has_draft=False)
    device.submit([1], 900)
    device.engine.step()
    long = device.submit([2] * 1000, 1)
    short = device.submit([3] * 20, 1)
    for _ in range(8):
        device.engine.step()
    assert device.runs[:8] == ["prefill", "decode"] * 4
    assert short.is_finished
    assert 0 < long.blocks.cached < 1000


def test_where_a_model_with_slots_can_start_from():
    device = Device(pages=400, has_draft=True, slots=16)
    system = [1] * 700

    def skipped(prompt):
        request = device.submit(prompt, 30)
        device.finish()
        return request.cached_tokens

    for number in range(20):  # so that the slots are full
        skipped([10 + number] * 30)
    assert skipped(first := system + [2] * 100) == 0
    assert skipped(first) == 784  # its end
    assert skipped(first[:-5] + [3] * 50) == 784  # the next turn, whose template dropped a few tokens
    assert skipped(system + [4] * 100) == 512  # an interim checkpoint
    assert skipped(system + [5] * 100) == 688  # where the last two parted


def test_pages_without_a_state_checkpoint_do_not_count_as_shared():
    device = Device(pages=32, has_draft=False, slots=1)
    device.submit([1] * 320, 60)
    for _ in range(9):
        device.engine.step()
    assert device.cache.pages_needed(second := device.submit([1] * 320, 60)) == 20
    device.finish()
    assert (second.cached_tokens, device.scheduler.preemptions) == (0, 0)
