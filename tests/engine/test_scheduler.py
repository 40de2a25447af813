"""The scheduler, the pager and the allocator, over a device that stores each token's whole history as its key."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from jaxinfer import SamplingParams
from jaxinfer.decode.sequences import Status
from jaxinfer.engine import scheduler
from jaxinfer.engine.batch import run_limit
from jaxinfer.engine.pager import Pager
from jaxinfer.engine.request import Request, Token
from jaxinfer.engine.slot_pager import SlotPager

TOKENIZER = SimpleNamespace(decode=lambda ids: "x" * len(ids), special_id=lambda text: None)


def following(tokens):
    return hash(tuple(tokens)) % 3


class Device:
    """A runner and an archive in one. It checks every read and every write."""

    chunks = (32, 64)

    def __init__(self, pages, has_draft, has_disk=False, slots=0, is_all_or_none=False):
        self.is_all_or_none = is_all_or_none
        sharing = {"has_draft_pool": has_draft, "shares": True, "archive": self if has_disk else None}
        self.pager = SlotPager(pages, slots, self.copy_slot, **sharing) if slots else Pager(pages, **sharing)
        self.slots = {} if slots else None
        self.scheduler = scheduler.Scheduler(self, self.pager, max_batch=3)
        self.pools, self.disk = [{} for _ in range(1 + has_draft)], {}
        self.rng, self.runs, self.computed, self.interrupted = random.Random(0), [], 0, False

    def submit(self, prompt, max_tokens):
        context = 16 * self.pager.allocator.total
        request = Request(
            prompt[: context - 1], SamplingParams(max_tokens=max_tokens), context, TOKENIZER, continues=True
        )
        self.scheduler.submit(request)
        return request

    def finish(self):
        for _ in range(3000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.scheduler.advance()
        pytest.fail("the scheduler is stuck")

    def prefill(self, request, tokens):
        chunk, lease = next((size for size in self.chunks if size >= tokens), self.chunks[-1]), request.lease
        self.runs.append("prefill")
        pause = lease.pause or 10**9
        end = min(lease.cached + chunk, len(request.tokens) - bool(request.output), pause)
        self._cache(0, request, request.tokens, end)
        if lease.cached == len(request.tokens):
            request.extend([Token(following(request.tokens), 0, "", {})], 0, Status.RUNNING)
        if lease.draft_cached is not None:
            self._cache(1, request, request.tokens, min(lease.draft_cached + chunk, len(request.tokens) - 1, pause))

    def decode(self, requests, steps):
        self.runs.append("decode")
        for request in requests:
            tokens = list(request.tokens)
            for _ in range(min(self.rng.choice([1, 3, 16]), run_limit(request) - len(tokens))):
                tokens.append(following(tokens))
            assert len(tokens) > len(request.tokens)
            self._cache(0, request, tokens, len(tokens) - 1)
            if request.lease.draft_cached is not None and self.rng.random() < 0.3:
                self._cache(1, request, tokens, len(tokens) - 1)
            request.extend([Token(one, 0, "", {}) for one in tokens[len(request.tokens) :]], 1, Status.RUNNING)
        if self.interrupted:
            raise KeyboardInterrupt

    def release(self):
        self.pools = [{} for _ in self.pools]

    def copy_slot(self, source, target):
        for index in range(len(self.pools)):
            self._write_slot(index, target, self.slots[index, source])

    def has(self, key):
        return (0, key) in self.disk

    def keep(self, key, place, age, patient, unit="page"):
        for index, pool in enumerate(self.pools):
            if unit == "page":
                self.disk[index, key] = [pool[place, slot] for slot in range(16)]
            else:
                self.disk[index, key + b"slot"] = self.slots[index, place]

    def restore_all(self, key, unit, place):
        name, indices = key + b"slot" * (unit == "slot"), range(len(self.pools))
        if found := all((index, name) in self.disk for index in indices):
            for index in indices:
                self.restore(index, key, place) if unit == "page" else self._write_slot(
                    index, place, self.disk[index, name]
                )
        return found

    def restore(self, index, key, page):
        for slot, value in enumerate(self.disk.get((index, key), [])):
            self._write(index, page, slot, value)
        return (index, key) in self.disk

    def _cache(self, index, request, tokens, end):
        field, history = ("cached", "draft_cached")[index], 0
        start = getattr(request.lease, field)
        for position in range(end):
            page, history = request.lease.pages[position // 16], hash((history, tokens[position]))
            if position < start:
                assert self.pools[index][page, position % 16] == history
                assert self.slots is None or position < start - 1 or self.slots[index, request.lease.slot] == history
            else:
                self._write(index, page, position % 16, history)
                self.computed += index == 0
        setattr(request.lease, field, end)
        if self.slots is not None:
            self._write_slot(index, request.lease.slot, history)

    def _write_slot(self, index, slot, value):
        assert self.pager.slots._holders[slot] == 1
        assert slot not in self.pager.slots._keys
        self.slots[index, slot] = value

    def _write(self, index, page, slot, value):
        assert self.pager.allocator._holders[page] == 1
        assert page not in self.pager.allocator._keys
        self.pools[index][page, slot] = value


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    ticks = iter(range(10**9))
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 100))


@pytest.mark.parametrize("slot_counts", [[0], [1, 2, 4, 9]], ids=["pages", "slots"])
def test_no_page_is_lost_or_written_while_shared_and_every_answer_is_right(slot_counts):
    seen = Counter()

    class Traffic(RuleBasedStateMachine):
        @initialize(
            pages=st.integers(1, 14),
            has_draft=st.booleans(),
            has_disk=st.booleans(),
            slots=st.sampled_from(slot_counts),
            is_all_or_none=st.booleans(),
        )
        def start(self, **setting):
            self.device, self.requests, self.cancelled = Device(**setting), [], set()

        @rule(
            earlier=st.integers(0), kept=st.sampled_from([0, 16, 40, 999]), new=st.integers(1, 70), n=st.integers(1, 3)
        )
        def submit(self, earlier, kept, new, n):
            start = self.requests[earlier % len(self.requests)].tokens[:kept] if self.requests else []
            self.requests += [self.device.submit(start + [new] * new, 1 + earlier % 90) for _ in range(n)]

        @rule(times=st.integers(1, 12))
        def advance(self, times):
            for _ in range(times):
                self.device.scheduler.advance()
                self.pages_add_up()

        @rule(which=st.integers(0))
        def cancel(self, which):
            if self.requests:
                self.cancelled.add(request := self.requests[which % len(self.requests)])
                self.device.scheduler.cancel(request)

        @rule()
        def interrupt(self):
            self.device.interrupted = True
            try:
                self.device.scheduler.advance()
            except KeyboardInterrupt:
                seen["interruptions"] += 1
            self.device.interrupted = False

        @rule(step=st.integers(2, 5))
        def lose_snapshots(self, step):
            for name in list(self.device.disk)[::step]:
                del self.device.disk[name]

        @invariant()
        def pages_add_up(self):
            allocator = self.device.pager.allocator
            assert allocator._holders == Counter(page for one in self.requests for page in one.lease.pages)
            assert sorted([*allocator._free, *allocator._holders, *allocator._idle]) == list(range(allocator.total))
            assert set(allocator._idle) <= set(allocator._keys) == set(allocator._pages.values())
            seen["shared"] += max(allocator._holders.values(), default=0) > 1

        def teardown(self):
            if not hasattr(self, "device"):
                return
            self.device.finish()
            assert self.device.pager.allocator.held == 0
            assert self.device.slots is None or self.device.pager.slots.held == 0
            for one in self.requests:
                assert one in self.cancelled or len(one.tokens) == one.limit
                assert all(
                    one.tokens[at] == following(one.tokens[:at]) for at in range(one.prompt_length, len(one.tokens))
                )
                assert one.cached_tokens < one.prompt_length
            seen["preemptions"] += self.device.scheduler.preemptions

    run_state_machine_as_test(Traffic, settings=settings(max_examples=150, stateful_step_count=25))
    assert min(seen[kind] for kind in ("shared", "preemptions", "interruptions")) > 10


def test_samples_of_a_prompt_compute_it_once_and_fit_where_copies_would_not():
    device = Device(pages=16, has_draft=True)
    samples = [device.submit([7] * 161, 1) for _ in range(3)]
    device.finish()
    assert device.computed == 161 + 2
    assert sum(one.cached_tokens for one in samples) == 2 * 160


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    device = Device(pages=200, has_draft=False)
    device.submit([1], 900)
    device.scheduler.advance()
    long, short = device.submit([2] * 1000, 1), device.submit([3] * 20, 1)
    for _ in range(8):
        device.scheduler.advance()
    assert device.runs[:8] == ["prefill", "decode"] * 4
    assert short.outcome
    assert 0 < long.lease.cached < 1000


def test_where_a_model_with_slots_can_start_from():
    device, system = Device(pages=400, has_draft=True, slots=16), [1] * 700

    def skipped(prompt):
        request = device.submit(prompt, 30)
        device.finish()
        return request.cached_tokens

    for number in range(20):  # so that the slots are full
        skipped([10 + number] * 30)
    assert skipped(first := system + [2] * 100) == 0
    assert skipped(first) == 784  # its end
    assert skipped(first[:-5] + [3] * 50) == 784  # the next turn, whose template dropped a few tokens
    assert skipped(system + [4] * 100) == 512  # a milestone
    assert skipped(system + [5] * 100) == 688  # where the last two parted


def test_pages_without_a_bookmark_do_not_count_as_shared():
    device = Device(pages=32, has_draft=False, slots=1)
    device.submit([1] * 320, 60)
    for _ in range(9):
        device.scheduler.advance()
    assert device.pager.demand(second := device.submit([1] * 320, 60)) == 20
    device.finish()
    assert (second.cached_tokens, device.scheduler.preemptions) == (0, 0)
