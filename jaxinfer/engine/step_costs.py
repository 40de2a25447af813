"""Measures what a pass of a model costs on this device, once, and keeps the result on disk."""

import functools
import itertools
import json
import time
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.backends.select import device_name
from jaxinfer.cache_files import read_cached, try_write_cached
from jaxinfer.decode.budget import Costs, draft_pass_nodes, tree_nodes
from jaxinfer.digests import digest
from jaxinfer.host import cache_folder, processor_name
from jaxinfer.kv_cache.cache import Cache
from jaxinfer.models.decoder import forward, output_logits
from jaxinfer.models.layer import Nodes
from jaxinfer.models.model import Model
from jaxinfer.quant.arrays import formats_in
from jaxinfer.sharding import REPLICATED
from jaxinfer.version import __version__

_FORMAT_VERSION = 2
_CONTEXT = 256
_TOKEN_STRIDE = 1009  # the first ids are special tokens, which would all pick the same experts
_LIVE_NODES = (1, 2, 4, 5, 6, 8, 12, 16, 32, 64, 128, 256, 512)
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 15
_PATIENCE_S = 4.0


Timer = Callable[[Callable[[], object]], float]  # calls a function, and returns the seconds that it took


def seconds_of(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def measured_costs(target: Model, small: Model | None, batch: int, timer: Timer = seconds_of) -> Costs:
    """The costs of a step for a batch of that many rows, padding included."""
    nodes_per_row = tree_nodes(batch, target.route.traits.fewest_tree_nodes)
    nodes = np.arange(batch * nodes_per_row + 1)

    def curve(model: Model, max_nodes: int) -> np.ndarray:
        return _fit_curve(_cached_times(model, batch, max_nodes, timer), nodes, convex=model.config.experts is None)

    verify = curve(target, nodes_per_row)
    draft = curve(small, draft_pass_nodes(nodes_per_row)) if small else np.zeros_like(verify)
    return Costs(verify, draft)


def measured_plain_step(target: Model, batch: int, timer: Timer = seconds_of) -> float:
    """The seconds of one step without drafting, in a program whose trees hold only the root."""
    return max(_cached_times(target, batch, 1, timer).values())


def time_passes(model: Model, batch: int, nodes: int, timer: Timer = seconds_of) -> dict[int, float]:
    """Returns the median seconds of a [batch, nodes] pass, for each of several counts of live nodes.

    The counts are timed in turn, round after round, in case the machine's speed drifts.
    """
    sizes = sorted({size for size in _LIVE_NODES if batch // 2 <= size < batch * nodes} | {batch * nodes})
    cache = _full_cache(model, batch)
    order = np.arange(batch * nodes).reshape(nodes, batch).T  # the rows fill evenly

    def seconds(size: int) -> float:
        return timer(lambda: _one_pass(model, cache, order < size).block_until_ready())

    seconds(sizes[0])  # compiles
    rounds: list[list[float]] = []
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _PATIENCE_S):
        rounds.append(model.placement.broadcast([seconds(size) for size in sizes]))
    return dict(zip(sizes, np.median(rounds, axis=0).tolist(), strict=True))


@functools.partial(jax.jit, static_argnames="batch")
def _full_cache(model: Model, batch: int) -> Cache:
    def make(model: Model) -> Cache:
        """Makes a cache of `_CONTEXT` tokens, in which all rows read the same pages and the same slot."""
        cache = model.empty_cache(1, _CONTEXT)
        table, slots, lengths = (x.repeat(batch, axis=0) for x in (cache.page_table, cache.slots, cache.lengths))
        return replace(cache, page_table=table, slots=slots, lengths=lengths + _CONTEXT)

    return model.on_each_device(make, outputs=model.placement.sharded)()


@jax.jit
def _one_pass(model: Model, cache: Cache, live: Array) -> Array:
    def run(model: Model, cache: Cache, live: Array) -> Array:
        tokens = jnp.arange(live.size).reshape(live.shape) * _TOKEN_STRIDE % model.unpadded_vocab_size
        hidden, _ = forward(model, tokens, Nodes.chain(cache.lengths, live), cache)
        logits = output_logits(model, hidden, live)
        return model.route.summarize(logits.reshape(live.size, -1), 1, live.ravel())[0]

    return model.on_each_device(run, model.placement.sharded, REPLICATED)(cache, live)


def _fit_curve(seconds: dict[int, float], nodes: np.ndarray, *, convex: bool = True) -> np.ndarray:
    """Fits a rising curve under the measured `seconds`, as noise only ever adds time, and evaluates it at `nodes`.

    If `convex`, the curve is their lower convex hull. With experts, the true curve may bend either way.
    """
    sizes = np.array(sorted(seconds))
    times = np.minimum.accumulate([seconds[size] for size in sizes[::-1]])[::-1]
    if not convex:
        return np.interp(nodes, sizes, times).astype(np.float32)
    curve = np.full(len(nodes), times[0])
    for left, right in itertools.combinations(range(len(sizes)), 2):
        slope = (times[right] - times[left]) / (sizes[right] - sizes[left])
        if np.all(times[left] + slope * (sizes - sizes[left]) <= times * (1 + 1e-9)):
            curve = np.maximum(curve, times[left] + slope * (nodes - sizes[left]))
    return curve.astype(np.float32)


def _cached_times(model: Model, batch: int, nodes: int, timer: Timer) -> dict[int, float]:
    if model.route.traits.is_interpreted:
        assumed = Costs.assumed(model, None, batch)
        return {size: float(assumed.of_verifying(jnp.int32(size))) for size in (1, batch * nodes)}
    if model.placement.spans_hosts:  # every host must run the passes, whatever it has on its disk
        return time_passes(model, batch, nodes, timer)
    software = _FORMAT_VERSION, __version__, jax.__version__, model.route
    layouts = sorted(kind.layout for kind in formats_in(model.params))
    work = model.config, layouts, model.precision, model.dtype, model.placement.shards, batch, nodes
    key = digest((software, device_name(), processor_name(), work), 24)
    path = cache_folder() / "costs" / f"{key}.json"
    if stored := read_cached(path):
        return {int(size): seconds for size, seconds in json.loads(stored)["seconds"].items()}
    seconds = time_passes(model, batch, nodes, timer)
    try_write_cached(path, json.dumps({"version": _FORMAT_VERSION, "seconds": seconds}).encode(), "a step's timing")
    return seconds
