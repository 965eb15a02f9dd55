"""Cuts a batch into tiles, in plain JAX, so that the kernels know no layout and no kind of mask.

The tables are tiny next to q, k and v, so what matters is how few XLA kernels make them. Comparing
all pairs in one fused reduction beats a sort, a scan and a search until the pairs are very many.
So three steps have two forms, which give the same tables.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._backends.batch import Batch, Slots
from jax_fa4._backends.scans import count_up_to, covering_ranges, running_max
from jax_fa4._core.tiles import RECORD_WORDS, KeyTile, QueryTile, Schedule

_NEVER = 2**31 - 1
_TYPICAL_SMS = 132
# The bytes that a typical running tile reads, summed over the heads that run side by side. Measured
# on an H200: with more, L2 misses; with less, the backward's tiles follow each other so closely
# that they wait for their turns, the more so in a fixed order.
_FORWARD_L2_BYTES, _BACKWARD_L2_BYTES, _DETERMINISTIC_L2_BYTES = 14 << 20, 23 << 20, 27 << 20
_MOST_PAIRS = 2**25  # where the two forms take about equally long on an H200
_FEW_PARTNERS = 256  # with no more for each element, all pairs are linear work too
_TICKS = 16  # from one tile's start to the next one's. Whole ticks add up alike in every order
_LONGEST_TICKS = 2**29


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
    run: Schedule
    first_tiles: jax.Array  # of each sequence


@jax.jit(static_argnames=("tile_rows", "key_alignment"))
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


@jax.jit(static_argnames=("tile_rows", "key_alignment"))
def plan_decode(batch: Batch, tile_rows: int, key_alignment: int) -> tuple[QueryPlan, QueryTile]:
    """The same tiles, also as arrays, in no order of work: a decode kernel divides their keys."""
    cut = _cut(batch.queries, batch.q.shape[0], tile_rows)
    tiles, intervals = _query_tiles(batch, cut, tile_rows)
    tiles = tiles._replace(start=tiles.start // key_alignment * key_alignment)
    return QueryPlan(_table(Schedule(0, 0, 0, 0), tiles), intervals), tiles


def box_rows(batch: Batch, block_keys: int) -> int:
    """The rows of k or v that one TMA copy brings. Few values, as each is a compiled variant."""
    if batch.page_size is None:
        return block_keys
    return 64 if batch.page_size % 64 == 0 and block_keys % 64 == 0 else 16


@jax.jit(static_argnames=("query_rows", "key_rows", "heads_per_work_tile"))
def plan_backward(
    batch: Batch, query_rows: int, key_rows: int, heads_per_work_tile: int
) -> BackwardPlan:
    """Tiles for a backward kernel, whose item is a key tile and `heads_per_work_tile` query heads."""
    query_cut = _cut(batch.queries, batch.q.shape[0], query_rows)
    cut = _cut(batch.keys, batch.k.shape[0], key_rows)
    queries, intervals = _query_tiles(batch, query_cut, query_rows)

    partners = queries.row.size if batch.queries.size is None else query_cut.run.tiles
    if _all_pairs_win(cut.row.size, partners):
        visitors = _visitors_by_pairs(queries, query_cut, cut, key_rows)
    else:
        visitors = _visitors_by_ranges(queries, cut, key_rows)
    keys = KeyTile(
        cut.row, cut.rows, cut.slot_rows, cut.position, *visitors, lead=jnp.zeros_like(cut.row)
    )

    # Each query costs its row of q, of the cotangent and of the float32 sum of dQ.
    query_bytes = (6 * batch.q.shape[2] + 2 * batch.v.shape[2]) * heads_per_work_tile
    budget = _DETERMINISTIC_L2_BYTES if batch.deterministic else _BACKWARD_L2_BYTES
    items = _heads_within(budget // query_bytes, keys.query_tiles * query_rows, batch.queries, cut)
    run = _with_sections(cut.run, items, batch.q.shape[1] // heads_per_work_tile)
    if batch.key_start is not None and batch.keys.size is not None:
        keys = _ending_on_light_tiles(keys, run)
    return BackwardPlan(QueryPlan(_table(query_cut.run, queries), intervals), _table(run, keys))


def _all_pairs_win(elements: int, partners: int) -> bool:
    return partners <= _FEW_PARTNERS or elements * partners <= _MOST_PAIRS


def _visitors_by_pairs(
    queries: QueryTile, query_cut: _Cut, cut: _Cut, key_rows: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each key tile, the first and the last query tile that overlap it, and how many do."""
    if isinstance(per_sequence := query_cut.run.tiles, int):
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


def _ending_on_light_tiles(keys: KeyTile, run: Schedule) -> KeyTile:
    """The tiles of a dense batch, with each row's rotated for an even finish.

    Under key ranges heavy tiles lie anywhere in a row, and one that starts last would keep a few
    SMs busy after the others are done. The turns at dQ rule out a sort, but not a rotation.
    """
    work = keys.query_tiles.reshape(run.sequences, run.tiles).astype(jnp.float32)
    time_per_tile = work.mean(axis=1, keepdims=True) * run.section_heads / _TYPICAL_SMS
    ticks = _TICKS * work / jnp.where(time_per_tile > 0, time_per_tile, 1)
    durations = jnp.minimum(ticks, _LONGEST_TICKS).astype(jnp.int32)
    overhang = _overhang_by_pairs if _all_pairs_win(work.size, run.tiles) else _overhang_by_scans
    lead = overhang(durations).argmin(axis=1).astype(jnp.int32)
    tile = jnp.arange(run.tiles, dtype=jnp.int32)
    first_tiles = jnp.arange(run.sequences, dtype=jnp.int32)[:, None] * run.tiles
    order = (first_tiles + (lead[:, None] + tile) % run.tiles).ravel()
    return KeyTile(*(field[order] for field in keys))._replace(lead=lead.repeat(run.tiles))


def _overhang_by_pairs(durations: jax.Array) -> jax.Array:
    """By row and lead, the ticks from the last tile's start until all tiles are done."""
    tile = jnp.arange(durations.shape[1], dtype=jnp.int32)
    tiles_after = (tile[:, None] - 1 - tile) % tile.size  # by lead and tile
    return (durations[:, None] - tiles_after * _TICKS).max(axis=2)


def _overhang_by_scans(durations: jax.Array) -> jax.Array:
    """As `_overhang_by_pairs`: the tiles from the lead on start a whole round earlier."""
    tiles = durations.shape[1]
    starts = jnp.arange(tiles, dtype=jnp.int32)[None] * _TICKS
    ends = starts + durations
    before = jnp.pad(running_max(ends)[:, :-1], ((0, 0), (1, 0)), constant_values=-_NEVER)
    onward = running_max(ends[:, ::-1])[:, ::-1] - tiles * _TICKS
    return jnp.maximum(before, onward) - (starts - _TICKS)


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
        run = Schedule(0, per_slot, slots.count, 0)
        first_tiles = jnp.arange(slots.count, dtype=jnp.int32) * per_slot
    else:
        sequence, index, run, first_tiles = _longest_first(slots, total_rows, tile_rows)
    position = index * tile_rows
    row = slots.offsets[sequence] + position
    rows = jnp.clip(slots.used[sequence] - position, 0, tile_rows)
    slot_rows = jnp.clip(slots.offsets[sequence + 1] - row, 0, tile_rows)
    return _Cut(sequence, position, row, rows, slot_rows, run, first_tiles)


def _longest_first(
    slots: Slots, total_rows: int, tile_rows: int
) -> tuple[jax.Array, jax.Array, Schedule, jax.Array]:
    """Each tile's sequence, index in it and run, and each sequence's first tile.

    Short sequences last make for an even finish.
    """
    counts = (jnp.diff(slots.offsets) + tile_rows - 1) // tile_rows
    tile = jnp.arange(most_tiles(slots, total_rows, tile_rows), dtype=jnp.int32)
    by_pairs = _all_pairs_win(tile.size + slots.count, slots.count)
    first_tiles, sequence = (_order_by_pairs if by_pairs else _order_by_sort)(slots, counts, tile)
    # A row that no sequence holds lands past the end of sequence 0, where it has no rows.
    index = tile - first_tiles[sequence]
    tiles = jnp.where(index < counts[sequence], counts[sequence], 0)
    run = Schedule(first_tiles[sequence], tiles, 1, 0)
    return sequence, jnp.minimum(index, counts[sequence]), run, first_tiles


def _order_by_pairs(
    slots: Slots, counts: jax.Array, tile: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The first of each sequence's `counts` tiles, and the sequence that holds each `tile` or 0."""
    slot = jnp.arange(slots.count, dtype=jnp.int32)
    mine, theirs = slots.used[:, None], slots.used[None]
    goes_before = (theirs > mine) | ((theirs == mine) & (slot[None] < slot[:, None]))
    first_tiles = jnp.where(goes_before, counts, 0).sum(axis=1, dtype=jnp.int32)
    holds = (first_tiles <= tile[:, None]) & (tile[:, None] < first_tiles + counts)
    return first_tiles, jnp.where(holds, slot, 0).max(axis=1)


def _order_by_sort(slots: Slots, counts: jax.Array, tile: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `_order_by_pairs`."""
    order = jnp.argsort(-slots.used, stable=True)
    ends = jnp.cumsum(counts[order], dtype=jnp.int32)
    first_tiles = jnp.zeros_like(counts).at[order].set(ends, unique_indices=True) - counts
    place = count_up_to(ends, tile)
    return first_tiles, jnp.take(order, place, mode="fill", fill_value=0)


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


def _heads_within(row_budget: int, reaches: jax.Array, others: Slots, cut: _Cut) -> jax.Array:
    """How many heads can run side by side, where each tile reads `reaches` rows of `others`."""
    work = reaches.astype(jnp.float32)  # a tile counts for as long as it runs
    if isinstance(cut.run.tiles, int):  # one run, whose rows must agree
        typical = (work * work).sum() / jnp.maximum(work.sum(), 1)
    else:
        lengths = others.used[cut.sequence]
        typical = lengths * ((work * work).sum() / jnp.maximum((work * lengths).sum(), 1))
    return jnp.maximum(jnp.round(row_budget / jnp.maximum(typical, 1)).astype(jnp.int32), 1)


def _with_sections(run: Schedule, section_heads: jax.Array, heads: int) -> Schedule:
    return run._replace(section_heads=jnp.minimum(section_heads, run.sequences * heads))


def _table(run: Schedule, tiles: QueryTile | KeyTile) -> jax.Array:
    # Selects fuse with their producers, where a concatenation would be a kernel of its own.
    word = jnp.arange(RECORD_WORDS)
    table = jnp.zeros((tiles.row.size, RECORD_WORDS), jnp.int32)
    for place, field in enumerate((*run, *tiles)):
        table = jnp.where(word == place, jnp.asarray(field, jnp.int32)[..., None], table)
    return table
