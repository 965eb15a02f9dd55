"""Scans over small index arrays, written to take few kernel launches on a GPU."""

from __future__ import annotations

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fa4._core.problem import MAX_ROWS, is_symbolic

# XLA turns a cumulative operation into a tree of kernels. Up to this length, comparing all pairs
# is one kernel and takes less time than launching that tree.
_ALL_PAIRS_LIMIT = 1024
_WORD = 32
_MOST_PAIRS = 2**25  # where all pairs and a sort take about equally long on an H200
_FEW_PARTNERS = 256  # with no more for each element, all pairs are linear work too


def namespace_of(*arrays: object) -> ModuleType:
    """NumPy if none of these is JAX's, as when a plan is made `ahead`."""
    return jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(arrays)) else np


def all_pairs_win(elements: int, partners: int) -> bool:
    """Whether comparing each element with its partners beats a sort and a search."""
    return partners <= _FEW_PARTNERS or elements * partners <= _MOST_PAIRS


def running_total(values: jax.Array) -> jax.Array:
    """The cumulative sum of int32 `values` along the last axis."""
    length = values.shape[-1]
    if not all_pairs_win(values.size, length) or length > _ALL_PAIRS_LIMIT:
        return jnp.cumsum(values, axis=-1, dtype=jnp.int32)
    return jnp.where(jnp.tri(length, dtype=bool), values[..., None, :], 0).sum(-1, dtype=jnp.int32)


def running_max(values: jax.Array) -> jax.Array:
    """The cumulative maximum of int32 `values` along the last axis."""
    length = values.shape[-1]
    if is_symbolic(length) or length > _ALL_PAIRS_LIMIT:
        return lax.cummax(values, axis=values.ndim - 1)
    earlier = jnp.tri(length, dtype=bool)
    return jnp.where(earlier, values[..., None, :], jnp.iinfo(jnp.int32).min).max(-1)


def count_up_to(ascending: jax.Array, values: jax.Array) -> jax.Array:
    """How many of `ascending` are at most each of `values`."""
    if not is_symbolic(ascending.size):
        # Unrolled, the search fuses into its consumer instead of becoming a loop of tiny kernels.
        return jnp.searchsorted(ascending, values, side="right", method="scan_unrolled")
    # `searchsorted` needs the size to count its steps. This tries every bit that a count can have.
    ended = jnp.append(ascending, jnp.iinfo(jnp.int32).max)

    def try_bit(step: jax.Array, count: jax.Array) -> jax.Array:
        more = count + (MAX_ROWS >> step)
        return jnp.where(jnp.take(ended, more - 1, mode="clip") <= values, more, count)

    none = jnp.zeros_like(values, jnp.int32)
    return lax.fori_loop(jnp.int32(0), jnp.int32(MAX_ROWS.bit_length()), try_bit, none)


@jax.jit
def run_bounds(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each of `ids`, `[rows, length]`, the `[start, end)` of its run of equal values.

    The places where a run starts are packed into 32-bit words. A row finds the nearest on either
    side by counting bits, and only the words need a scan.
    """
    rows, length = ids.shape
    if is_symbolic(length):
        return _run_bounds_by_rows(ids)
    words = _run_start_words(ids)
    origins = jnp.arange(words.shape[1], dtype=jnp.int32) * _WORD
    last = running_max(jnp.where(words != 0, origins + highest_bit(words), 0))
    first = jnp.where(words != 0, origins + lowest_bit(words), length)
    first = -running_max(-first[:, ::-1])[:, ::-1]
    # The first word and the last both hold a start, so what rolls around is never selected.
    before, after = jnp.roll(last, 1, 1)[..., None], jnp.roll(first, -1, 1)[..., None]

    up_to_row = jnp.uint32(2**_WORD - 1) >> jnp.arange(_WORD, dtype=jnp.uint32)[::-1]
    behind, ahead = words[..., None] & up_to_row, words[..., None] & ~up_to_row
    start = jnp.where(behind != 0, origins[:, None] + highest_bit(behind), before)
    end = jnp.where(ahead != 0, origins[:, None] + lowest_bit(ahead), after)
    return start.reshape(rows, -1)[:, :length], end.reshape(rows, -1)[:, :length]


def _run_bounds_by_rows(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For a length that cannot be divided into words."""
    row = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    start = lax.cummax(jnp.where(ids != jnp.roll(ids, 1, 1), row, 0), axis=1)
    ends = jnp.where(ids != jnp.roll(ids, -1, 1), row + 1, jnp.int32(ids.shape[1]))
    return start, lax.cummin(ends, axis=1, reverse=True)


def extent(
    flags: jax.Array, numbers: jax.Array, none: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Along axis 1: the least and the greatest of the flagged `numbers`, and how many there are."""
    xp = namespace_of(flags, numbers)
    return (
        xp.where(flags, numbers, none).min(axis=1),
        xp.where(flags, numbers, -1).max(axis=1),
        flags.sum(axis=1, dtype=jnp.int32),
    )


def covering_ranges(
    start: jax.Array, end: jax.Array, places: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each place, the first and the last of the ranges `[start, end)` to hold it, and how many.

    Where none does, they are the number of ranges, -1 and 0. The places are the leaves of a segment
    tree, in which node `n` has the children `2n` and `2n + 1`. A range marks at most two nodes of
    each level, and a place reads its ancestors.
    """
    depth = (places - 1).bit_length()
    leaves, level = 1 << depth, jnp.arange(depth + 1, dtype=jnp.int32)[:, None]
    low, high = ((start[None] + leaves - 1) >> level) + 1, (end[None] + leaves) >> level
    # An end node is marked unless its parent lies within the range too. Past the tree is nowhere.
    is_marked = (low < high)[None] & (jnp.stack([low, high]) % 2 == 1)
    nodes = jnp.where(is_marked, jnp.stack([low, high - 1]), 2 * leaves)

    index = jnp.broadcast_to(jnp.arange(start.size, dtype=jnp.int32), nodes.shape)
    first, last, count = (jnp.full(2 * leaves, x, jnp.int32).at[nodes] for x in (start.size, -1, 0))
    ancestors = (jnp.arange(places, dtype=jnp.int32)[None] + leaves) >> level
    return (
        first.min(index, mode="drop")[ancestors].min(axis=0),
        last.max(index, mode="drop")[ancestors].max(axis=0),
        count.add(1, mode="drop")[ancestors].sum(axis=0, dtype=jnp.int32),
    )


def _run_start_words(ids: jax.Array) -> jax.Array:
    """A bit for each row that starts a run, and for the places past the last row."""
    rows, length = ids.shape
    spare = _WORD - length % _WORD
    starts = jnp.pad(ids[:, 1:] != ids[:, :-1], ((0, 0), (1, spare)), constant_values=True)
    bits = starts.reshape(rows, -1, _WORD).astype(jnp.uint32)
    return jnp.sum(bits << jnp.arange(_WORD, dtype=jnp.uint32), axis=-1, dtype=jnp.uint32)


def highest_bit(words: jax.Array) -> jax.Array:
    return _WORD - 1 - lax.clz(words).astype(jnp.int32)


def lowest_bit(words: jax.Array) -> jax.Array:
    return lax.population_count(~words & (words - 1)).astype(jnp.int32)
