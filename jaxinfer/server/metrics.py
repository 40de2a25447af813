"""The Prometheus metrics that /metrics serves."""

import functools
import threading
from collections.abc import Callable, Collection, Iterator

import jax.monitoring
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxinfer.engine.async_encoder import AsyncEncoder
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.warm_up import BACKGROUND_THREAD
from jaxinfer.outputs import Completion

_FIRST_TOKEN_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100)
_TOKEN_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1)


class Metrics(Collector):
    """The server's Prometheus counters, gauges and histograms."""

    def __init__(self, schedulers: Collection[Scheduler], encoders: Collection[AsyncEncoder] = ()) -> None:
        """There is a scheduler for each replica of the generative model, if the server has such a model."""
        self._schedulers = schedulers
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"jaxinfer_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"jaxinfer_{name}", meaning, buckets=buckets, registry=registry)

        def gauges(name: str, meaning: str, **readers: Callable[[Scheduler], int]) -> None:
            gauge = Gauge(f"jaxinfer_{name}", meaning, ["state"], registry=registry)
            for state, read in readers.items():
                gauge.labels(state).set_function(functools.partial(self._total, read))

        self._requests = counter("requests", "Requests to a model, by status; 499 is a client that left", "status")
        self._tokens = counter("tokens", "Of finished sequences; cached ones are among the prompt's", "kind")
        self._steps = counter("steps", "Passes of the model that finished sequences took after prefill")
        self._compilations = counter("compilations", "Programs that were compiled while requests waited")
        self._first_token = histogram("first_token_seconds", "From arrival to the first token", _FIRST_TOKEN_S)
        self._token = histogram("token_seconds", "A sequence's mean time for each later token", _TOKEN_S)
        self._tokens.labels("encoded")
        encoder_requests = Gauge("jaxinfer_encoder_requests", "Unfinished requests to encoders", registry=registry)
        encoder_requests.set_function(lambda: sum(encoder.unfinished for encoder in encoders))
        jax.monitoring.register_event_duration_secs_listener(self._count_compilation)
        if not schedulers:
            return
        gauges(
            "sequences",
            "Sequences",
            running=lambda scheduler: len(scheduler.running),
            waiting=lambda scheduler: len(scheduler.waiting) + len(scheduler.paused),
        )
        gauges(
            "pages",
            "Pages of 16 tokens; idle ones are the prefix cache's",
            held=lambda scheduler: scheduler.cache.pages.held,
            idle=lambda scheduler: scheduler.cache.pages.idle,
            free=lambda scheduler: scheduler.cache.pages.available - scheduler.cache.pages.idle,
        )

    def collect(self) -> Iterator[Metric]:
        if self._schedulers:
            preemptions = self._total(lambda scheduler: scheduler.preemptions)
            yield CounterMetricFamily("jaxinfer_preemptions", "Sequences sent back to wait", preemptions)

    def answered(self, status: int) -> None:
        self._requests.labels(status).inc()

    def encoded(self, tokens: int) -> None:
        self._tokens.labels("encoded").inc(tokens)

    def finished(self, completion: Completion) -> None:
        stats = completion.stats
        self._tokens.labels("prompt").inc(len(completion.prompt_token_ids))
        self._tokens.labels("cached").inc(stats.cached_tokens)
        self._tokens.labels("generated").inc(len(completion.token_ids))
        self._steps.inc(stats.steps)
        self._first_token.observe(stats.ttft_s)
        if stats.decode_tokens_per_s:
            self._token.observe(1 / stats.decode_tokens_per_s)

    def stop(self) -> None:
        """JAX would otherwise keep these metrics, and the model through them."""
        jax.monitoring.unregister_event_duration_listener(self._count_compilation)

    def _total(self, read: Callable[[Scheduler], int]) -> int:
        return sum(map(read, self._schedulers))

    def _count_compilation(self, event: str, duration_secs: float, **_: str | int) -> None:
        if event.endswith("backend_compile_duration") and threading.current_thread().name != BACKGROUND_THREAD:
            self._compilations.inc()
