"""Cuts a batch into tiles, in plain JAX, so that the kernels know no layout and no kind of mask.

The tables are tiny next to q, k and v, so what matters is how few XLA kernels make them. Comparing
all pairs in one fused reduction beats the sort, scan and search that it replaces.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._backends.batch import Batch, Slots
from jax_fa4._kernels.records import RECORD_WORDS, KeyTile, QueryTile, Run

_NEVER = 2**31 - 1
_TYPICAL_SMS = 132
# The bytes that a typical running tile reads, summed over the heads that run side by side. Measured
# on an H200: with more, L2 misses; with less, the backward's tiles follow each other so closely
# that they wait for their turns, the more so in a fixed order.
_FORWARD_L2_BYTES, _BACKWARD_L2_BYTES, _DETERMINISTIC_L2_BYTES = 14 << 20, 23 << 20, 27 << 20


class QueryPlan(NamedTuple):
    table: jax.Array  # int32 [tiles, RECORD_WORDS]: a Run and a QueryTile
    intervals: jax.Array  # int32 [tiles, tile rows, 2]: each row's keys, as `Batch.key_intervals`


class BackwardPlan(NamedTuple):
    queries: QueryPlan
    keys: jax.Array  # int32 [tiles, RECORD_WORDS]: a Run and a KeyTile


class _Cut(NamedTuple):
    """Each tile's place in its slot. A sequence's tiles are consecutive and ascending."""

    sequence: jax.Array
    position: jax.Array
    row: jax.Array
    rows: jax.Array
    slot_rows: jax.Array
    run: Run


def plan_forward(batch: Batch, tile_rows: int, key_alignment: int = 1) -> QueryPlan:
    """Query tiles for a forward kernel. Each one's `start` is a multiple of `key_alignment`."""
    cut = _cut(batch.queries, batch.q.shape[0], tile_rows)
    tiles, intervals = _query_tiles(batch, cut, tile_rows)
    tiles = tiles._replace(start=tiles.start // key_alignment * key_alignment)
    key_bytes = (batch.k.shape[2] + batch.v.shape[2]) * batch.k.dtype.itemsize
    kv_heads = _heads_within(
        _FORWARD_L2_BYTES // key_bytes, tiles.end - tiles.start, batch.keys, cut
    )
    run = _with_sections(cut.run, kv_heads * batch.group, batch.q.shape[1])
    return QueryPlan(_table(run, tiles), intervals)


def plan_decode(batch: Batch, tile_rows: int, key_alignment: int) -> tuple[QueryPlan, QueryTile]:
    """The same tiles, also as arrays, in no order of work: a decode kernel divides their keys."""
    cut = _cut(batch.queries, batch.q.shape[0], tile_rows)
    tiles, intervals = _query_tiles(batch, cut, tile_rows)
    tiles = tiles._replace(start=tiles.start // key_alignment * key_alignment)
    return QueryPlan(_table(Run(0, 0, 0, 0), tiles), intervals), tiles


def box_rows(batch: Batch, block_keys: int) -> int:
    """The rows of k or v that one TMA copy brings. Few values, as each is a compiled variant."""
    if batch.page_size is None:
        return block_keys
    return 64 if batch.page_size % 64 == 0 and block_keys % 64 == 0 else 16


def plan_backward(
    batch: Batch, query_rows: int, key_rows: int, heads_per_item: int
) -> BackwardPlan:
    """Tiles for a backward kernel, whose item is a key tile and `heads_per_item` query heads."""
    query_cut = _cut(batch.queries, batch.q.shape[0], query_rows)
    cut = _cut(batch.keys, batch.k.shape[0], key_rows)
    queries, intervals = _query_tiles(batch, query_cut, query_rows)

    if batch.queries.size is None:
        candidates = jnp.arange(queries.row.size, dtype=jnp.int32)[None]
    else:
        per_sequence = query_cut.run.tiles
        candidates = cut.sequence[:, None] * per_sequence + jnp.arange(
            per_sequence, dtype=jnp.int32
        )
    others = QueryTile(*(field[candidates] for field in queries))
    overlaps = (others.sequence == cut.sequence[:, None]) & others.overlaps(
        cut.position[:, None], key_rows
    )
    keys = KeyTile(
        cut.row,
        cut.rows,
        cut.slot_rows,
        cut.position,
        first_query_tile=jnp.where(overlaps, candidates, queries.row.size).min(axis=1),
        last_query_tile=jnp.where(overlaps, candidates, -1).max(axis=1),
        query_tiles=overlaps.sum(axis=1, dtype=jnp.int32),
        lead=jnp.zeros_like(cut.row),
    )

    # Each query costs its row of q, of the cotangent and of the float32 sum of dQ.
    query_bytes = (6 * batch.q.shape[2] + 2 * batch.v.shape[2]) * heads_per_item
    budget = _DETERMINISTIC_L2_BYTES if batch.deterministic else _BACKWARD_L2_BYTES
    items = _heads_within(budget // query_bytes, keys.query_tiles * query_rows, batch.queries, cut)
    run = _with_sections(cut.run, items, batch.q.shape[1] // heads_per_item)
    if batch.key_start is not None and batch.keys.size is not None:
        keys = _ending_on_light_tiles(keys, run)
    return BackwardPlan(QueryPlan(_table(query_cut.run, queries), intervals), _table(run, keys))


def _ending_on_light_tiles(keys: KeyTile, run: Run) -> KeyTile:
    """The tiles of a dense batch, with each row's rotated for an even finish.

    Under key ranges heavy tiles lie anywhere in a row, and one that starts last would keep a few
    SMs busy after the others are done. The turns at dQ rule out a sort, but not a rotation.
    """
    work = keys.query_tiles.reshape(run.sequences, 1, run.tiles).astype(jnp.float32)
    tile = jnp.arange(run.tiles, dtype=jnp.int32)
    tiles_after = (tile[:, None] - 1 - tile) % run.tiles  # by lead and tile
    time_per_tile = work.mean(axis=2, keepdims=True) * run.section_heads / _TYPICAL_SMS
    lead = (work - tiles_after * time_per_tile).max(axis=2).argmin(axis=1).astype(jnp.int32)
    first_tiles = jnp.arange(run.sequences, dtype=jnp.int32)[:, None] * run.tiles
    order = (first_tiles + (lead[:, None] + tile) % run.tiles).ravel()
    return KeyTile(*(field[order] for field in keys))._replace(lead=lead.repeat(run.tiles))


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
        run = Run(0, per_slot, slots.count, 0)
    else:
        sequence, index, run = _longest_first(slots, total_rows, tile_rows)
    position = index * tile_rows
    row = slots.offsets[sequence] + position
    rows = jnp.clip(slots.used[sequence] - position, 0, tile_rows)
    slot_rows = jnp.clip(slots.offsets[sequence + 1] - row, 0, tile_rows)
    return _Cut(sequence, position, row, rows, slot_rows, run)


def _longest_first(
    slots: Slots, total_rows: int, tile_rows: int
) -> tuple[jax.Array, jax.Array, Run]:
    """Each tile's sequence, index in it, and run. Short sequences last make for an even finish."""
    counts = (jnp.diff(slots.offsets) + tile_rows - 1) // tile_rows
    slot = jnp.arange(slots.count, dtype=jnp.int32)
    mine, theirs = slots.used[:, None], slots.used[None]
    goes_before = (theirs > mine) | ((theirs == mine) & (slot[None] < slot[:, None]))
    first_tiles = jnp.where(goes_before, counts, 0).sum(axis=1, dtype=jnp.int32)

    tile = jnp.arange(most_tiles(slots, total_rows, tile_rows), dtype=jnp.int32)
    holds = (first_tiles <= tile[:, None]) & (tile[:, None] < first_tiles + counts)
    sequence = jnp.where(holds, slot, 0).max(axis=1)
    # A row that no sequence holds lands past the end of sequence 0, where it has no rows.
    index = tile - first_tiles[sequence]
    tiles = jnp.where(index < counts[sequence], counts[sequence], 0)
    return sequence, jnp.minimum(index, counts[sequence]), Run(first_tiles[sequence], tiles, 1, 0)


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
        clear_start=start.max(axis=1),
        clear_end=jnp.minimum(jnp.where(is_real, end, _NEVER).min(axis=1), hull_end),
    )
    return tiles, jnp.stack([start, end], axis=-1)


def _heads_within(row_budget: int, reaches: jax.Array, others: Slots, cut: _Cut) -> jax.Array:
    """How many heads can run side by side, where each tile reads `reaches` rows of `others`."""
    work = reaches.astype(jnp.float32)  # a tile counts for as long as it runs
    if isinstance(cut.run.tiles, int):  # one run, whose rows must agree
        typical = (work * work).sum() / jnp.maximum(work.sum(), 1)
    else:
        lengths = others.used[cut.sequence]
        typical = lengths * ((work * work).sum() / jnp.maximum((work * lengths).sum(), 1))
    return jnp.maximum(jnp.round(row_budget / jnp.maximum(typical, 1)).astype(jnp.int32), 1)


def _with_sections(run: Run, section_heads: jax.Array, heads: int) -> Run:
    return run._replace(section_heads=jnp.minimum(section_heads, run.sequences * heads))


def _table(run: Run, tiles: QueryTile | KeyTile) -> jax.Array:
    # Selects fuse with their producers, where a concatenation would be a kernel of its own.
    word = jnp.arange(RECORD_WORDS)
    table = jnp.zeros((tiles.row.size, RECORD_WORDS), jnp.int32)
    for place, field in enumerate((*run, *tiles)):
        table = jnp.where(word == place, jnp.asarray(field, jnp.int32)[..., None], table)
    return table
