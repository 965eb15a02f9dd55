"""The order in which a persistent kernel's CTAs claim their work tiles.

The aims are that the SMs finish together, and that the tiles running at one time find their
operands in L2. Steps that compare all pairs have a second form, which gives the same result.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fa4._core.tiles import KeyTile, Schedule
from jax_fa4._plan import scans
from jax_fa4._plan.batch import Slots
from jax_fa4._plan.scans import count_up_to, namespace_of, running_max

_NEVER = 2**31 - 1
_TICKS = 16  # from one tile's start to the next one's. Whole ticks add up alike in every order
_LONGEST_TICKS = 2**29
_WAVES = 2.5  # work tiles for each SM, with which a causal section ends within 1% of evenly
_HEAVY = 3  # times the mean work. The first key tile of a causal mask has twice that
_NARROW_BAND = 3 / 4  # of the work moves along with the keys under a window of 3/8 of a sequence


class Tuning(NamedTuple):
    """An architecture's constants for the order of work. The plan cannot ask the device."""

    sms: int
    # The bytes that a typical running tile reads, summed over the heads that run side by side. With
    # more, L2 misses. With less, the backward's tiles follow each other so closely that they wait
    # at the dQ semaphores, the more so in a deterministic order.
    forward_l2_bytes: int
    backward_l2_bytes: int
    deterministic_l2_bytes: int
    # With this many the backward ends evenly, whatever their lengths and their sections.
    enough_work_tiles: int
    # Whether most of the architecture's GPUs have about `sms`. Only then are fewer work tiles
    # fitted to that number.
    knows_sms: bool = True


def longest_first(
    slots: Slots, table_rows: int, tile_rows: int
) -> tuple[jax.Array, jax.Array, Schedule, jax.Array]:
    """Each tile's sequence, index in it and schedule, and each sequence's first tile.

    Short sequences last make for an even finish.
    """
    sizes = jnp.diff(slots.offsets)
    counts = (sizes + tile_rows - 1) // tile_rows
    if slots.left_out:
        counts = jnp.where(sizes <= slots.left_out, 0, counts)
    tile = jnp.arange(table_rows, dtype=jnp.int32)
    by_pairs = scans.all_pairs_win(tile.size + slots.count, slots.count)
    first_tiles, sequence = (_order_by_pairs if by_pairs else _order_by_sort)(slots, counts, tile)
    # A row that no sequence holds lands past the end of sequence 0, where it has no rows.
    index = tile - first_tiles[sequence]
    tiles = jnp.where(index < counts[sequence], counts[sequence], 0)
    schedule = Schedule(first_tiles[sequence], tiles, 1, 0)
    return sequence, jnp.minimum(index, counts[sequence]), schedule, first_tiles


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


def ending_on_light_tiles(keys: KeyTile, schedule: Schedule, sms: int) -> KeyTile:
    """The tiles of a dense batch, with each row's rotated for an even finish.

    Under key ranges heavy tiles lie anywhere in a row, and one that starts last would keep a few
    SMs busy after the others are done. A sort would not do: a contributor to a dQ may only wait
    for those claimed before it, and must know its rank. A rotation keeps both simple.
    """
    work = keys.query_tiles.reshape(schedule.sequences, schedule.tiles).astype(jnp.float32)
    time_per_tile = work.mean(axis=1, keepdims=True) * schedule.section_heads / sms
    ticks = _TICKS * work / jnp.where(time_per_tile > 0, time_per_tile, 1)
    durations = jnp.minimum(ticks, _LONGEST_TICKS).astype(jnp.int32)
    overhang = (
        _overhang_by_pairs if scans.all_pairs_win(work.size, schedule.tiles) else _overhang_by_scans
    )
    lead = overhang(durations).argmin(axis=1).astype(jnp.int32)
    tile = jnp.arange(schedule.tiles, dtype=jnp.int32)
    first_tiles = jnp.arange(schedule.sequences, dtype=jnp.int32)[:, None] * schedule.tiles
    order = (first_tiles + (lead[:, None] + tile) % schedule.tiles).ravel()
    return KeyTile(*(field[order] for field in keys))._replace(lead=lead.repeat(schedule.tiles))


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


def heads_within(row_budget: int, reaches: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """How many heads can run side by side, where each tile reads `reaches` rows.

    `lengths` are those of the tiles' sequences, or None where all must get one answer.
    """
    xp = namespace_of(reaches, lengths)
    work = reaches.astype(jnp.float32)  # a tile counts for as long as it runs
    if lengths is None:
        typical = (work * work).sum() / xp.maximum(work.sum(), 1)
    else:
        typical = lengths * ((work * work).sum() / xp.maximum((work * lengths).sum(), 1))
    return xp.maximum(xp.round(row_budget / xp.maximum(typical, 1)).astype(jnp.int32), 1)


def with_an_even_finish(
    schedule: Schedule, section_heads: jax.Array, heads: int, sms: int
) -> Schedule:
    """As `with_sections`, for a dense batch whose sections may be too small to end evenly.

    Their tiles are then too few to make up for the longest ones' time. So the last sequences get a
    schedule of their own, with sections up to twice as wide. The others keep their operands in L2.
    """
    xp = namespace_of(section_heads)
    sequences, tiles = schedule.sequences, schedule.tiles
    wide = xp.clip(round(_WAVES * sms / tiles), section_heads, 2 * section_heads)
    early = xp.where(wide > section_heads, xp.maximum(sequences + wide // -heads, 0), 0)
    is_early = xp.arange(sequences * tiles, dtype=jnp.int32) < early * tiles
    first_tile = xp.where(is_early, 0, early * tiles)
    split = Schedule(first_tile, tiles, xp.where(is_early, early, sequences - early), 0)
    return with_sections(split, xp.where(is_early, section_heads, wide), heads)


def for_few_causal_tiles(schedule: Schedule, heads: int, sms: int, deterministic: bool) -> Schedule:
    """With sections that last as long as their longest tiles, even if L2 cannot hold them."""
    xp = namespace_of(schedule.section_heads)
    covering = xp.round(2 * sms / xp.maximum(schedule.tiles, 1)).astype(jnp.int32)
    sections, pairs = xp.maximum(schedule.section_heads, covering), schedule.sequences * heads
    if not deterministic and isinstance(schedule.tiles, int) and pairs * schedule.tiles <= 2 * sms:
        # Half the heads start at once, and the others' longest tiles follow their shortest. That
        # ends as evenly, and fewer work tiles wait for each other.
        sections = xp.minimum(sections, (pairs + 1) // 2)
    return with_sections(schedule, sections, heads)


def heads_take_turns(last: jax.Array, work: jax.Array, stride: int) -> jax.Array:
    """Whether a work tile's heads take turns at each query tile, as they do but in a narrow band.

    Each key tile visits `work` query tiles from `last` down, and `stride` of them are as long as a
    query tile. In a band, one comes to its queries later than its neighbour, and the more so the
    more heads take turns. L2 has then lost those queries and their dQ.
    """
    xp, work = namespace_of(last, work), work.astype(jnp.float32)
    moving = xp.where(last != xp.roll(last, -stride), work, 0)
    return moving.sum() <= _NARROW_BAND * work.sum()


def common_leads(visits: jax.Array, candidates: jax.Array, before_end: jax.Array) -> jax.Array:
    """The query tile at which each key tile starts, such that its neighbours mostly choose alike.

    They then read the same queries at the same time, as they do anyway under a causal mask. Within
    a band, each would otherwise come later than the one before, and find its queries gone from L2.
    The choice is the tile that lies the roundest number, in binary, before its sequence's end.
    """
    rows = len(before_end)
    roundness = jax.lax.population_count(~before_end & before_end - 1)
    ranks = (roundness * rows + jnp.arange(rows, dtype=jnp.int32))[candidates]
    return jnp.where(visits, ranks[..., None], 0).max(axis=1) % rows


def suits_fixed_ranks(keys: KeyTile, heads_per_work_tile: int) -> jax.Array:
    """Whether the lists are intervals that need no other order. Tickets would slow those down."""
    suits = keys.query_tiles == keys.last_query_tile - keys.first_query_tile + 1
    suits &= ~_is_heavy(keys.query_tiles)
    if heads_per_work_tile > 1:  # with one, neighbours are too close behind for L2 to forget
        suits &= keys.lead == keys.last_query_tile
    return (suits | (keys.query_tiles == 0)).all()


def heavy_tiles_first(
    keys: KeyTile, schedule: Schedule, work: jax.Array, heads: int
) -> tuple[KeyTile, Schedule]:
    """The tiles of a dense batch, with those as heavy as a sink's in a schedule of their own.

    Such a tile would outlast its section. Only tickets allow another order than that of the keys.
    """
    sequences, tiles = schedule.sequences, schedule.tiles
    is_heavy = _is_heavy(work.reshape(sequences, tiles).max(axis=0))
    heavy, order = is_heavy.sum(dtype=jnp.int32), jnp.argsort(~is_heavy, stable=True)
    row = jnp.arange(sequences * tiles, dtype=jnp.int32)
    is_early = row < sequences * heavy
    first_row, count = (
        jnp.where(is_early, 0, sequences * heavy),
        jnp.where(is_early, heavy, tiles - heavy),
    )
    sequence, index = jax.lax.div(row - first_row, count), jax.lax.rem(row - first_row, count)
    source = sequence * tiles + order[jnp.where(is_early, 0, heavy) + index]
    sections = jnp.where(is_early, sequences * heads, schedule.section_heads)
    keys = KeyTile(*(field[source] for field in keys))
    return keys, Schedule(first_row, count, sequences, sections)


def _is_heavy(work: jax.Array) -> jax.Array:
    return work.astype(jnp.float32) > _HEAVY * work.mean(dtype=jnp.float32)


def heads_to_cover(work: jax.Array, sequences: int, sms: int) -> jax.Array:
    """How many heads keep the other SMs busy while the heaviest tile runs, as a sink's does."""
    each_head = jnp.maximum(work.sum(dtype=jnp.float32) / sequences, 1)
    return jnp.ceil(work.max() / each_head * sms / 2).astype(jnp.int32)


def with_sections(schedule: Schedule, section_heads: jax.Array, heads: int) -> Schedule:
    xp = namespace_of(section_heads)
    return schedule._replace(section_heads=xp.minimum(section_heads, schedule.sequences * heads))
