"""Cuts a batch into tiles, in plain JAX, so that the kernels know no layout and no kind of mask.

The tables are tiny next to q, k and v, so what matters is how few XLA kernels make them. Comparing
all pairs in one fused reduction beats a sort, a scan and a search until the pairs are very many.
So such steps have two forms, which give the same tables.
"""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jax_fa4._core.split_kv import ceil_div
from jax_fa4._core.tiles import RECORD_WORDS, KeyTile, QueryTile, Schedule, tile_width
from jax_fa4._plan import block_lists, order, scans
from jax_fa4._plan.ahead import planner
from jax_fa4._plan.batch import Batch, Slots
from jax_fa4._plan.order import Tuning
from jax_fa4._plan.scans import covering_ranges, namespace_of
from jax_fa4._plan.sorting import Tiles

_NEVER = 2**31 - 1
Tile = TypeVar("Tile", QueryTile, KeyTile)


class QueryPlan(NamedTuple):
    """Under a mask that varies by head, each table has an axis of heads before its last."""

    table: jax.Array  # int32 [tiles, RECORD_WORDS]: a Schedule and a QueryTile
    intervals: jax.Array  # int32 [tiles, tile rows, 2]: each row's keys, as `Batch.key_intervals`
    block_words: jax.Array | None = None  # as `BlockLists.words`, if the batch lists its blocks


class BackwardPlan(NamedTuple):
    queries: QueryPlan
    keys: jax.Array  # int32 [tiles, RECORD_WORDS]: a Schedule and a KeyTile
    first_query_tiles: jax.Array  # of each sequence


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

    def partners(self, sequences: jax.Array) -> jax.Array:
        """Rows of this cut's table, `[len(sequences) or 1, n]`, with all of each sequence's."""
        xp = namespace_of(sequences)
        if isinstance(per_sequence := self.schedule.tiles, int):
            return sequences[:, None] * per_sequence + xp.arange(per_sequence, dtype=jnp.int32)
        return xp.arange(self.row.size, dtype=jnp.int32)[None]


@planner
def plan_forward(
    batch: Batch, tuning: Tuning, tile_rows: int, block_keys: int, key_alignment: int = 1
) -> QueryPlan:
    """Query tiles for a forward kernel. Each one's `start` is a multiple of `key_alignment`."""
    cut = _cut(batch.queries, batch.q.shape[0], tile_rows)
    tiles, intervals = _query_tiles(batch, cut, tile_rows, key_alignment)
    reaches, words = tiles.end - tiles.start, None
    if batch.lists_blocks:
        words, tiles = _list_blocks(batch, tiles, tile_rows, block_keys)
        reaches = tiles.listed_blocks.max(axis=1) * block_keys
    key_bytes = (batch.k.shape[2] + batch.v.shape[2]) * batch.k.dtype.itemsize
    row_budget = tuning.forward_l2_bytes // key_bytes
    kv_heads = order.heads_within(row_budget, reaches, cut.lengths(batch.keys))
    sections = cut.schedule, kv_heads * batch.group, batch.q.shape[1]
    if batch.queries.size is None:
        schedule = order.with_sections(*sections)
    else:
        schedule = order.with_an_even_finish(*sections, tuning.sms)
    return QueryPlan(_table(schedule, tiles), intervals, words)


@jax.jit(static_argnames=("tile_rows", "block_keys", "key_alignment"))
def plan_decode(
    batch: Batch, tile_rows: int, block_keys: int, key_alignment: int
) -> tuple[QueryPlan, jax.Array]:
    """The same tiles, in no order of work, and their blocks, which a decode kernel divides."""
    cut = _cut(batch.queries, batch.q.shape[0], tile_rows)
    tiles, intervals = _query_tiles(batch, cut, tile_rows, key_alignment)
    # `//` also allows for negative numbers, and XLA would spend a kernel on that.
    blocks = jax.lax.div(tiles.end - tiles.start + block_keys - 1, jnp.int32(block_keys))
    words = None
    if batch.lists_blocks:
        words, tiles = _list_blocks(batch, tiles, tile_rows, block_keys, heads_share=True)
        blocks = tiles.listed_blocks[:, 0]
    return QueryPlan(_table(Schedule(0, 0, 0, 0), tiles), intervals, words), blocks


@planner
def plan_backward(
    batch: Batch, tuning: Tuning, query_rows: int, key_rows: int, heads_per_work_tile: int
) -> BackwardPlan:
    """Tiles for a backward kernel, whose work tile is a key tile and some query heads."""
    query_cut = _cut(batch.queries, batch.q.shape[0], query_rows)
    cut = _cut(batch.keys, batch.k.shape[0], key_rows)
    queries, intervals = _query_tiles(batch, query_cut, query_rows)

    partners, words = query_cut.partners(cut.sequence), None
    is_own = query_cut.sequence[partners] == cut.sequence[:, None]
    lead = 0 * cut.row
    if batch.lists_blocks:
        words, queries = _list_blocks(batch, queries, query_rows, key_rows)
        visits = block_lists.visits(words, partners, is_own, cut.position // key_rows)
        visitors = scans.extent(visits, partners[..., None], len(words))
        before_end = query_cut.schedule.tiles - 1 - query_cut.position // query_rows
        lead = order.common_leads(visits, partners, before_end)
    elif scans.all_pairs_win(cut.row.size, partners.shape[1]):
        visitors = _visitors_by_pairs(queries, partners, is_own, cut, key_rows)
    else:
        visitors = _visitors_by_ranges(queries, cut, key_rows)
    takes_turns = 0 * cut.row + 1
    if heads_per_work_tile > 1 and batch.may_be_a_band:
        takes_turns *= order.heads_take_turns(*visitors[1:], stride=ceil_div(query_rows, key_rows))
    keys = KeyTile(cut.row, cut.rows, cut.slot_rows, cut.position, *visitors, lead, takes_turns)

    # Each query costs its row of q, of dO and of dQ's float32 accumulator, in whole cache lines.
    key_width, value_width = (tile_width(x.shape[2]) for x in (batch.q, batch.v))
    query_bytes = (6 * key_width + 2 * value_width) * heads_per_work_tile
    budget = tuning.deterministic_l2_bytes if batch.deterministic else tuning.backward_l2_bytes
    work = keys.query_tiles.reshape(len(cut.row), -1).max(axis=1)
    sections = order.heads_within(
        budget // query_bytes, work * query_rows, cut.lengths(batch.queries)
    )
    heads = batch.q.shape[1] // heads_per_work_tile
    schedule = order.with_sections(cut.schedule, sections, heads)
    has_few_tiles = tuning.knows_sms and len(batch.k) // key_rows * heads < tuning.enough_work_tiles
    if batch.lists_blocks:
        is_in_order = batch.deterministic or order.suits_fixed_ranks(keys, heads_per_work_tile)
        if batch.keys.size is not None and not batch.deterministic:
            keys, schedule = order.heavy_tiles_first(keys, schedule, work, heads)
            is_in_order &= ~jnp.any(schedule.first_tile)  # out of order, fixed ranks could deadlock
        else:
            covering = order.heads_to_cover(work, batch.keys.count, tuning.sms)
            schedule = order.with_sections(schedule, jnp.maximum(sections, covering), heads)
        keys = keys._replace(lead=jnp.where(is_in_order, -1, keys.lead))
    elif batch.key_start is not None and batch.keys.size is not None:
        keys = order.ending_on_light_tiles(keys, schedule, tuning.sms)
    elif has_few_tiles and batch.masks_only_by_window and batch.window[1] is not None:
        schedule = order.for_few_causal_tiles(schedule, heads, tuning.sms, batch.deterministic)
    query_plan = QueryPlan(_table(query_cut.schedule, queries), intervals, words)
    return BackwardPlan(query_plan, _table(schedule, keys), query_cut.first_tiles)


def tiles_of(table: jax.Array, kind: type[Tile]) -> Tile:
    """The tiles in a table, as those of its first head."""
    records = table.reshape(len(table), -1)
    return kind(*records.T[len(Schedule._fields) :][: len(kind._fields)])


def _list_blocks(
    batch: Batch, tiles: QueryTile, tile_rows: int, block_keys: int, heads_share: bool = False
) -> block_lists.BlockLists:
    cut = _cut(batch.keys, batch.k.shape[0], block_keys)
    keys = Tiles(cut.sequence, cut.position, cut.rows, block_keys)
    return block_lists.list_blocks(batch, tiles, tile_rows, keys, cut.first_tiles, heads_share)


def _visitors_by_pairs(
    queries: QueryTile, partners: jax.Array, is_own: jax.Array, cut: _Cut, key_rows: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each key tile, the first and the last query tile that overlap it, and how many do."""
    others = QueryTile(*(field[partners] for field in queries))
    overlaps = is_own & others.overlaps(cut.position[:, None], key_rows)
    return scans.extent(overlaps, partners, queries.row.size)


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
        return slots.count * ceil_div(slots.size, tile_rows)
    return min(total_rows, (total_rows + slots.count * (tile_rows - 1)) // tile_rows)


def _cut(slots: Slots, total_rows: int, tile_rows: int) -> _Cut:
    """Tiles that cover every slot, padding included."""
    xp = namespace_of(slots)
    if slots.size is not None:
        per_slot = ceil_div(slots.size, tile_rows)
        tile = xp.arange(slots.count * per_slot, dtype=jnp.int32)
        sequence, index = tile // per_slot, tile % per_slot
        schedule = Schedule(0, per_slot, slots.count, 0)
        first_tiles = xp.arange(slots.count, dtype=jnp.int32) * per_slot
    else:
        sequence, index, schedule, first_tiles = order.longest_first(
            slots, most_tiles(slots, total_rows, tile_rows), tile_rows
        )
    position = index * tile_rows
    row = slots.offsets[sequence] + position
    rows = xp.clip(slots.used[sequence] - position, 0, tile_rows)
    slot_rows = xp.clip(slots.offsets[sequence + 1] - row, 0, tile_rows)
    return _Cut(sequence, position, row, rows, slot_rows, schedule, first_tiles)


def _query_tiles(
    batch: Batch, cut: _Cut, tile_rows: int, key_alignment: int = 1
) -> tuple[QueryTile, jax.Array]:
    xp = namespace_of(cut)
    within = xp.arange(tile_rows, dtype=jnp.int32)
    start, end = batch.key_intervals(cut.row[:, None] + within, cut.sequence[:, None])
    is_real = within < cut.rows[:, None]
    hull_end = end.max(axis=1)
    # XLA would take seconds to fold the maximum of so many zeros.
    has_starts = batch.window[0] is not None or batch.key_start is not None
    tiles = QueryTile(
        cut.row,
        cut.rows,
        cut.slot_rows,
        cut.sequence,
        key_row=batch.keys.offsets[cut.sequence],
        start=xp.minimum(xp.where(start < end, start, _NEVER).min(axis=1), hull_end),
        end=hull_end,
        full_start=start.max(axis=1) if has_starts else xp.zeros_like(hull_end),
        full_end=xp.minimum(xp.where(is_real, end, _NEVER).min(axis=1), hull_end),
        position=cut.position,
        listed_blocks=xp.zeros_like(cut.row),
    )
    tiles = tiles._replace(start=tiles.start // key_alignment * key_alignment)
    if batch.mods is not None and batch.mods.score is not None:
        # Padding has zeros for q, but a function can make anything of those, so it must be masked.
        tiles = tiles._replace(full_end=xp.where(cut.rows < tile_rows, 0, tiles.full_end))
    return tiles, xp.stack([start, end], axis=-1)


def _table(schedule: Schedule, tiles: QueryTile | KeyTile) -> jax.Array:
    """A field is a number, `[tiles]`, or `[tiles, heads or 1]`."""
    xp = namespace_of(schedule, tiles)
    # Selects fuse with their producers, where a concatenation would be a kernel of its own.
    word, count = xp.arange(RECORD_WORDS), len(tiles.row)
    table = xp.zeros((count, 1, RECORD_WORDS), jnp.int32)
    for place, field in enumerate((*schedule, *tiles)):
        field = xp.asarray(field, jnp.int32)
        table = xp.where(word == place, field.reshape(count, -1, 1) if field.ndim else field, table)
    return table[:, 0] if table.shape[1] == 1 else table
