"""Cuts a batch into tiles, in plain JAX, so that the kernels know no layout and no kind of mask.

The tables are tiny next to q, k and v, so what matters is how few XLA kernels make them. Comparing
all pairs in one fused reduction beats a sort, a scan and a search until the pairs are very many.
So such steps have two forms, which give the same tables.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._core.tiles import RECORD_WORDS, KeyTile, QueryTile, Schedule
from jax_fa4._plan import order, scans
from jax_fa4._plan.batch import Batch, Slots
from jax_fa4._plan.order import Tuning
from jax_fa4._plan.scans import covering_ranges

_NEVER = 2**31 - 1


class QueryPlan(NamedTuple):
    table: jax.Array  # int32 [tiles, RECORD_WORDS]: a Schedule and a QueryTile
    intervals: jax.Array  # int32 [tiles, tile rows, 2]: each row's keys, as `Batch.key_intervals`


class BackwardPlan(NamedTuple):
    queries: QueryPlan
    keys: jax.Array  # int32 [tiles, RECORD_WORDS]: a Schedule and a KeyTile


class _Cut(NamedTuple):
    """Each tile's place in its slot. A sequence's tiles are consecutive and ascending."""

    sequence: jax.Array
    position: jax.Array
    row: jax.Array
    rows: jax.Array
    slot_rows: jax.Array
    schedule: Schedule
    first_tiles: jax.Array  # of each sequence

    def lengths(self, others: Slots) -> jax.Array | None:
        """In `others`, of each tile's sequence. None where all tiles share one schedule."""
        return None if isinstance(self.schedule.tiles, int) else others.used[self.sequence]


@jax.jit(static_argnames=("tuning", "tile_rows", "key_alignment"))
def plan_forward(batch: Batch, tuning: Tuning, tile_rows: int, key_alignment: int = 1) -> QueryPlan:
    """Query tiles for a forward kernel. Each one's `start` is a multiple of `key_alignment`."""
    cut = _cut(batch.queries, batch.q.shape[0], tile_rows)
    tiles, intervals = _query_tiles(batch, cut, tile_rows)
    tiles = tiles._replace(start=tiles.start // key_alignment * key_alignment)
    key_bytes = (batch.k.shape[2] + batch.v.shape[2]) * batch.k.dtype.itemsize
    kv_heads = order.heads_within(
        tuning.forward_l2_bytes // key_bytes, tiles.end - tiles.start, cut.lengths(batch.keys)
    )
    schedule = order.with_sections(cut.schedule, kv_heads * batch.group, batch.q.shape[1])
    return QueryPlan(_table(schedule, tiles), intervals)


@jax.jit(static_argnames=("tile_rows", "key_alignment"))
def plan_decode(batch: Batch, tile_rows: int, key_alignment: int) -> tuple[QueryPlan, QueryTile]:
    """The same tiles, also as arrays, in no order of work: a decode kernel divides their keys."""
    cut = _cut(batch.queries, batch.q.shape[0], tile_rows)
    tiles, intervals = _query_tiles(batch, cut, tile_rows)
    tiles = tiles._replace(start=tiles.start // key_alignment * key_alignment)
    return QueryPlan(_table(Schedule(0, 0, 0, 0), tiles), intervals), tiles


@jax.jit(static_argnames=("tuning", "query_rows", "key_rows", "heads_per_work_tile"))
def plan_backward(
    batch: Batch, tuning: Tuning, query_rows: int, key_rows: int, heads_per_work_tile: int
) -> BackwardPlan:
    """Tiles for a backward kernel, whose work tile is a key tile and some query heads."""
    query_cut = _cut(batch.queries, batch.q.shape[0], query_rows)
    cut = _cut(batch.keys, batch.k.shape[0], key_rows)
    queries, intervals = _query_tiles(batch, query_cut, query_rows)

    partners = queries.row.size if batch.queries.size is None else query_cut.schedule.tiles
    if scans.all_pairs_win(cut.row.size, partners):
        visitors = _visitors_by_pairs(queries, query_cut, cut, key_rows)
    else:
        visitors = _visitors_by_ranges(queries, cut, key_rows)
    keys = KeyTile(
        cut.row, cut.rows, cut.slot_rows, cut.position, *visitors, lead=jnp.zeros_like(cut.row)
    )

    # Each query costs its row of q, of dO and of dQ's float32 accumulator.
    query_bytes = (6 * batch.q.shape[2] + 2 * batch.v.shape[2]) * heads_per_work_tile
    budget = tuning.deterministic_l2_bytes if batch.deterministic else tuning.backward_l2_bytes
    sections = order.heads_within(
        budget // query_bytes, keys.query_tiles * query_rows, cut.lengths(batch.queries)
    )
    schedule = order.with_sections(cut.schedule, sections, batch.q.shape[1] // heads_per_work_tile)
    if batch.key_start is not None and batch.keys.size is not None:
        keys = order.ending_on_light_tiles(keys, schedule, tuning.sms)
    return BackwardPlan(
        QueryPlan(_table(query_cut.schedule, queries), intervals), _table(schedule, keys)
    )


def _visitors_by_pairs(
    queries: QueryTile, query_cut: _Cut, cut: _Cut, key_rows: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each key tile, the first and the last query tile that overlap it, and how many do."""
    if isinstance(per_sequence := query_cut.schedule.tiles, int):
        within = jnp.arange(per_sequence, dtype=jnp.int32)
        candidates = cut.sequence[:, None] * per_sequence + within
    else:
        candidates = jnp.arange(queries.row.size, dtype=jnp.int32)[None]
    others = QueryTile(*(field[candidates] for field in queries))
    overlaps = (others.sequence == cut.sequence[:, None]) & others.overlaps(
        cut.position[:, None], key_rows
    )
    return (
        jnp.where(overlaps, candidates, queries.row.size).min(axis=1),
        jnp.where(overlaps, candidates, -1).max(axis=1),
        overlaps.sum(axis=1, dtype=jnp.int32),
    )


def _visitors_by_ranges(
    queries: QueryTile, cut: _Cut, key_rows: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """As `_visitors_by_pairs`: the key tiles that a query tile overlaps are consecutive."""
    origin = cut.first_tiles[queries.sequence]
    start, end = queries.start // key_rows, (queries.end + key_rows - 1) // key_rows
    return covering_ranges(origin + start, origin + end, cut.row.size)


def most_tiles(slots: Slots, total_rows: int, tile_rows: int) -> int:
    """The rows of a table of such tiles."""
    if slots.size is not None:
        return slots.count * -(-slots.size // tile_rows)
    return min(total_rows, (total_rows + slots.count * (tile_rows - 1)) // tile_rows)


def _cut(slots: Slots, total_rows: int, tile_rows: int) -> _Cut:
    """Tiles that cover every slot, padding included."""
    if slots.size is not None:
        per_slot = -(-slots.size // tile_rows)
        tile = jnp.arange(slots.count * per_slot, dtype=jnp.int32)
        sequence, index = tile // per_slot, tile % per_slot
        schedule = Schedule(0, per_slot, slots.count, 0)
        first_tiles = jnp.arange(slots.count, dtype=jnp.int32) * per_slot
    else:
        sequence, index, schedule, first_tiles = order.longest_first(
            slots, most_tiles(slots, total_rows, tile_rows), tile_rows
        )
    position = index * tile_rows
    row = slots.offsets[sequence] + position
    rows = jnp.clip(slots.used[sequence] - position, 0, tile_rows)
    slot_rows = jnp.clip(slots.offsets[sequence + 1] - row, 0, tile_rows)
    return _Cut(sequence, position, row, rows, slot_rows, schedule, first_tiles)


def _query_tiles(batch: Batch, cut: _Cut, tile_rows: int) -> tuple[QueryTile, jax.Array]:
    within = jnp.arange(tile_rows, dtype=jnp.int32)
    start, end = batch.key_intervals(cut.row[:, None] + within, cut.sequence[:, None])
    is_real = within < cut.rows[:, None]
    hull_end = end.max(axis=1)
    tiles = QueryTile(
        cut.row,
        cut.rows,
        cut.slot_rows,
        cut.sequence,
        key_row=batch.keys.offsets[cut.sequence],
        start=jnp.minimum(jnp.where(start < end, start, _NEVER).min(axis=1), hull_end),
        end=hull_end,
        full_start=start.max(axis=1),
        full_end=jnp.minimum(jnp.where(is_real, end, _NEVER).min(axis=1), hull_end),
    )
    return tiles, jnp.stack([start, end], axis=-1)


def _table(schedule: Schedule, tiles: QueryTile | KeyTile) -> jax.Array:
    # Selects fuse with their producers, where a concatenation would be a kernel of its own.
    word = jnp.arange(RECORD_WORDS)
    table = jnp.zeros((tiles.row.size, RECORD_WORDS), jnp.int32)
    for place, field in enumerate((*schedule, *tiles)):
        table = jnp.where(word == place, jnp.asarray(field, jnp.int32)[..., None], table)
    return table
