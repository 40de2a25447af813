"""Updates lookup's tables from a verified tree. One launch reads and blends the entries, and a second stores them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.indexing import gather
from pallas_kernels.mosaic.lookup.candidates import LIST, Candidates, lanes, merge_best
from pallas_kernels.mosaic.lookup.tables import Contexts, Settings, Table, look_up, place_of, tag_of
from pallas_kernels.mosaic.registers import LANES, full
from pallas_kernels.mosaic.target import Target

_NOWHERE = -1


class Verified(NamedTuple):
    """A tree that the target has verified. Fields are int32 [batch, nodes], and node 0 is the context's last token."""

    tokens: Any
    parents: Any
    live: Any
    successors: Any  # [batch, nodes, successors]: the target's likeliest next tokens
    probabilities: Any  # float32, shaped like `successors`


class _Updates(NamedTuple):
    """New entries for one table. If several updates go to the same row of the table, the last update wins."""

    places: Any  # int32 [updates]
    entries: Table  # with a row for each update


@functools.partial(jax.jit, static_argnames=["settings", "target"])
def learn_successors(
    singles: Table, pairs: Table, contexts: Contexts, tree: Verified, *, settings: Settings, target: Target
) -> tuple[Table, Table]:
    """Blends each live node's successors into the entries of its last one and two tokens, and of its group's n-gram."""
    batch, nodes = tree.tokens.shape
    tables = singles, pairs
    ngram_sizes = [1], [2] if contexts.in_group is None else [2, settings.group_tokens]  # for each table

    def blend(tables: Any, contexts: Contexts, tree: Verified, updates: list[_Updates], scratch: Candidates) -> None:
        row = lax.axis_index("row")
        node = lax.axis_index("node")
        count = tree.successors.shape[2]
        seen = Candidates.load(target, tree.successors.at[row, node], tree.probabilities.at[row, node], count)
        is_valid = (tree.live[row, node] != 0) & (jnp.abs(seen.chances).sum() < jnp.inf)
        seen = seen.where(jnp.abs(seen.chances) < jnp.inf)  # NaN has no rank
        recent = _recent_tokens(contexts, tree, row, node, settings.group_tokens)

        for table, sizes, (places, entries) in zip(tables, ngram_sizes, updates, strict=True):
            for turn, size in enumerate(sizes):
                tag = tag_of(settings, contexts, row, recent[-size:])
                known = look_up(target, table, tag)
                share = jnp.where(known.chances.max() > 0, settings.newest_share, 1.0)
                lists = [(seen.scaled(share), count), (known.scaled(1 - share), table.successors)]
                blended = merge_best(target, scratch, lists, table.successors)

                index = (turn * batch + row) * nodes + node
                is_wanted = is_valid & (contexts.in_group[row] != 0) if turn else is_valid
                places[index] = jnp.where(is_wanted, place_of(table, tag), _NOWHERE)
                _write_entry(target, entries, index, tag, blended)

    def write(tables: Any, updates: list[_Updates]) -> None:
        for table, sizes, table_updates in zip(tables, ngram_sizes, updates, strict=True):
            for turn in range(len(sizes)):
                _apply_update(target, table, table_updates, turn * batch * nodes + lax.axis_index("update"))

    def updates_type(table: Table, count: int) -> _Updates:
        entries = Table(*(jax.ShapeDtypeStruct((count, array.shape[1]), array.dtype) for array in table))
        return _Updates(jax.ShapeDtypeStruct((count,), jnp.int32), entries)

    types = [updates_type(table, len(sizes) * batch * nodes) for table, sizes in zip(tables, ngram_sizes, strict=True)]
    grid = {"row": batch, "node": nodes}
    run = target.kernel(blend, "blend_successors", grid, out_type=[types], scratch_types=[Candidates.scratch()])
    [updates] = run(tables, contexts, tree)
    refs = jax.tree.map(jax.new_ref, tables)
    target.kernel(write, "write_successors", {"update": batch * nodes})(refs, updates)
    return jax.tree.map(jax.freeze, refs)


def _recent_tokens(contexts: Contexts, tree: Verified, row: Array, node: Array, count: int) -> list[Array]:
    """The last tokens of a node's path, oldest first. Above the root, they come from the context."""
    recent = []
    position = contexts.lengths[row] - 1
    for _ in range(count):
        in_context = contexts.tokens[row, jnp.maximum(position, 0)]
        recent.append(jnp.where(node > 0, tree.tokens[row, node], in_context))
        position = jnp.where(node > 0, position, position - 1)
        node = jnp.where(node > 0, tree.parents[row, node], 0)
    return recent[::-1]


def _apply_update(target: Target, table: Table, updates: _Updates, index: Array) -> None:
    """Writes update `index` to the table, unless a later update goes to the same row.

    So each row has one writer. Two writers could pair one scope's tag with another scope's entry.
    """
    place = updates.places[index]
    count = updates.places.shape[0]

    def count_later(step: Array, so_far: Array) -> Array:
        other_indices = lanes() + step * LANES
        places = gather(target, updates.places, [jnp.minimum(other_indices, count - 1)], LIST)
        return so_far + ((other_indices > index) & (other_indices < count) & (places == place)).astype(jnp.int32)

    later_writers = lax.fori_loop(0, pl.cdiv(count, LANES), count_later, full((LANES,), 0, LIST, jnp.int32)).sum()

    @pl.when((place != _NOWHERE) & (later_writers == 0))
    def write() -> None:
        entries = updates.entries
        candidates = Candidates.load(target, entries.tokens.at[index], entries.chances.at[index], table.successors)
        _write_entry(target, table, place, [entries.tags[index, word] for word in range(3)], candidates)


def _write_entry(target: Target, table: Table, place: Array, tag: list[Array], candidates: Candidates) -> None:
    for index, word in enumerate(tag):
        table.tags[place, index] = word
    candidates.store(target, table.tokens.at[place], table.chances.at[place], table.successors)
