"""Restates a batch for a device that holds only some of its queries, or some of its keys.

Diagonals, windows and segments depend on a token's place in the whole, so they become key ranges.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._plan.batch import Batch, Slots


class Shard(NamedTuple):
    """The tokens `first + i * stride`, for `i < size`, of an axis with `total`.

    Those that fall outside of the axis are no tokens, and no query sees them.
    """

    first: jax.Array
    size: int
    total: int
    stride: int = 1

    @property
    def tokens(self) -> jax.Array:
        return self.first + jnp.arange(self.size, dtype=jnp.int32) * self.stride

    def rows(self, elements: int) -> jax.Array:
        """Where the tokens of every mapped element lie in the whole flat array."""
        return (jnp.arange(elements, dtype=jnp.int32)[:, None] * self.total + self.tokens).ravel()

    def count_before(self, token: jax.Array) -> jax.Array:
        return jnp.clip((token - self.first + self.stride - 1) // self.stride, 0, self.size)

    def narrow(self, whole: Slots) -> tuple[Slots, jax.Array]:
        """Its part of each slot, and the index in its sequence at which that part begins."""
        element, start = jnp.divmod(whole.offsets, self.total)
        # Slots must cover the array, so an element's first also takes what lies before the axis.
        own_start = jnp.where(start == 0, 0, self.count_before(start))
        offsets = element * self.size + own_start
        start, own_start = start[:-1], own_start[:-1]
        used = jnp.where(whole.used > 0, self.count_before(start + whole.used) - own_start, 0)
        size = None if whole.size is None else self.size
        return Slots(offsets, used, size), self.first + own_start * self.stride - start


def narrow_queries(whole: Batch, shard: Shard) -> Batch:
    """`whole` has the layout of all rows, and operands with only the shard's."""
    queries, origins = shard.narrow(whole.queries)
    bounds = _key_bounds(whole, shard.rows(len(whole.q) // shard.size))
    return dataclasses.replace(
        _with_key_bounds(whole, *bounds),
        queries=queries,
        first_queries=origins if whole.first_queries is None else whole.first_queries + origins,
    )


def narrow_keys(whole: Batch, shard: Shard) -> Batch:
    """`whole` has the layout of all keys, and operands with only the shard's."""
    keys, origins = shard.narrow(whole.keys)

    def count_before(slot: jax.Array, key: jax.Array) -> jax.Array:
        own = (key - origins[slot] + shard.stride - 1) // shard.stride
        return jnp.clip(own, 0, keys.used[slot])

    return dataclasses.replace(_renumber_keys(whole, count_before), keys=keys, first_keys=origins)


def narrow_pages(whole: Batch, shard: Shard) -> Batch:
    """`whole` has a table into the whole pool, and operands with only the shard's pages.

    Each sequence becomes a shorter one, of the pages that it has here.
    """
    assert whole.page_table is not None and whole.page_size is not None
    assert whole.freed_pages is not None
    table, page_size = whole.page_table, whole.page_size
    pool, page = jnp.divmod(table, shard.total)
    page -= shard.first
    is_own = (page >= 0) & (page < shard.size) & ~whole.freed_pages
    pages_before = jnp.cumsum(jnp.pad(is_own, ((0, 0), (1, 0))), axis=1, dtype=jnp.int32)
    slots, columns = jnp.indices(table.shape, jnp.int32)
    places = jnp.where(is_own, pages_before[:, :-1], table.shape[1])

    def compact(values: jax.Array) -> jax.Array:
        return jnp.zeros_like(table).at[slots, places].set(values, mode="drop")

    def count_before(slot: jax.Array, key: jax.Array) -> jax.Array:
        column = jnp.minimum(key // page_size, table.shape[1] - 1)
        within = jnp.where(is_own[slot, column], key - column * page_size, 0)
        return pages_before[slot, column] * page_size + within

    used = count_before(slots[:, 0], whole.keys.used)
    return dataclasses.replace(
        _renumber_keys(whole, count_before),
        keys=whole.keys.with_used(used),
        page_table=compact(pool * shard.size + page),
        freed_pages=jnp.zeros_like(is_own),
        first_keys=compact((columns - places) * page_size),
    )


def _renumber_keys(whole: Batch, count_before: Callable[..., jax.Array]) -> Batch:
    rows = jnp.arange(len(whole.q), dtype=jnp.int32)
    slot = whole.queries.slot_of(rows)
    bounds = (None if x is None else count_before(slot, x) for x in _key_bounds(whole, rows))
    return _with_key_bounds(whole, *bounds)


def _key_bounds(batch: Batch, rows: jax.Array) -> tuple[jax.Array | None, jax.Array | None]:
    """`key_intervals`, with None for a bound that only repeats the ends of the sequence."""
    start, end = batch.key_intervals(rows, batch.queries.slot_of(rows))
    if batch.window[0] is not None or batch.key_start is not None:
        return start, end
    return None, None if batch.window[1] is None and batch.key_end is None else end


def _with_key_bounds(batch: Batch, start: jax.Array | None, end: jax.Array | None) -> Batch:
    return dataclasses.replace(
        batch, window=(None, None), key_start=start, key_end=end, documents=None
    )
