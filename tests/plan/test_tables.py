"""The tile tables against a dense mask, on seeded random batches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._backends.sm90 import Sm90
from jax_fa4._core.tiles import KeyTile, QueryTile, Schedule, dq_contributor, locate
from jax_fa4._plan import order, tables
from jax_fa4._plan.batch import Batch, Slots

pytestmark = pytest.mark.broadcasts

SEQUENCES, SLOT, QUERY_ROWS, KEY_ROWS = 5, 12, 4, 8
ROWS = SEQUENCES * SLOT
WINDOW = (9, 2)


def random_slots(rng, dense):
    inner = np.arange(1, SEQUENCES) * SLOT if dense else rng.integers(0, ROWS, SEQUENCES - 1)
    offsets = np.array([0, *sorted(inner), ROWS], np.int32)
    return offsets, rng.integers(0, np.diff(offsets) + 1).astype(np.int32)


def dense_mask(queries, keys, ranges):
    """Which row of k each row of q sees."""
    mask = np.zeros((ROWS, ROWS), bool)
    for q_row, q_used, k_row, k_used in zip(*queries, *keys):  # noqa: B905
        for i, j in np.ndindex(q_used, k_used):
            diagonal, (start, end) = i + k_used - q_used, ranges[:, q_row + i]
            in_window = diagonal - WINDOW[0] <= j <= diagonal + WINDOW[1]
            mask[q_row + i, k_row + j] = in_window and start <= j < end
    return mask


@jax.jit(static_argnames="size")
def plans(queries, keys, ranges, size):
    x = jnp.zeros((ROWS, 2, 8), jnp.bfloat16)
    batch = Batch(
        dict.fromkeys("qkv", x), Slots(*queries, size), Slots(*keys, size), 1.0, WINDOW, *ranges
    )
    return tables.plan_forward(batch, Sm90.tuning, QUERY_ROWS, KEY_ROWS), tables.plan_backward(
        batch, Sm90.tuning, QUERY_ROWS, KEY_ROWS, 1
    )


def read(table, kind):
    rows = np.asarray(table).tolist()
    return [kind(*row[len(Schedule._fields) :][: len(kind._fields)]) for row in rows]


@pytest.fixture(params=[(dense, seed) for dense in (False, True) for seed in range(20)], ids=str)
def planned(request):
    dense, seed = request.param
    rng = np.random.default_rng(seed)
    queries, keys = random_slots(rng, dense), random_slots(rng, dense)
    ranges = np.stack([rng.integers(-3, 4, ROWS), rng.integers(0, 30, ROWS)]).astype(np.int32)
    return dense_mask(queries, keys, ranges), *plans(queries, keys, ranges, SLOT if dense else None)


def test_tiles_write_every_row_once(planned):
    _, forward, backward = planned
    for tiles in read(forward.table, QueryTile), read(backward.keys, KeyTile):
        written = [row for tile in tiles for row in range(tile.row, tile.row + tile.slot_rows)]
        assert sorted(written) == list(range(ROWS))


def test_unused_table_rows_come_last(planned):
    _, forward, _ = planned
    is_used = [Schedule(*row[:4]).tiles > 0 for row in np.asarray(forward.table)]
    assert is_used == sorted(is_used, reverse=True)
    assert is_used == [tile.slot_rows > 0 for tile in read(forward.table, QueryTile)]


def test_query_tiles_describe_the_mask_tightly(planned):
    mask, forward, _ = planned
    for tile, intervals in zip(read(forward.table, QueryTile), forward.intervals, strict=True):
        seen = mask[tile.row : tile.row + tile.rows, tile.key_row :]
        by_row = [np.flatnonzero(row).tolist() for row in seen]
        by_row += [[]] * (QUERY_ROWS - tile.rows)
        assert [list(range(*interval)) for interval in np.asarray(intervals)] == by_row
        by_some = np.flatnonzero(seen.any(axis=0))
        assert (tile.start, tile.end) == ((by_some[0], by_some[-1] + 1) if by_some.size else (0, 0))
        by_all = np.flatnonzero(seen.all(axis=0)).tolist() if tile.rows else []
        assert list(range(tile.full_start, tile.full_end)) == by_all


def test_key_tiles_visit_every_query_that_sees_them(planned):
    mask, _, backward = planned
    query_tiles = read(backward.queries.table, QueryTile)
    for keys in read(backward.keys, KeyTile):
        candidates = query_tiles[keys.first_query_tile : keys.last_query_tile + 1]
        visited = [tile for tile in candidates if tile.overlaps(keys.first_key, KEY_ROWS)]
        assert len(visited) == keys.query_tiles
        rows = {row for tile in visited for row in range(tile.row, tile.row + tile.rows)}
        assert rows >= set(np.flatnonzero(mask[:, keys.row : keys.row + keys.rows].any(axis=1)))


def test_turns_at_dq_follow_the_table(planned):
    """A key tile that waited for a later one could keep that one from ever starting."""
    _, _, backward = planned
    for index, queries in enumerate(read(backward.queries.table, QueryTile)):
        turns = [
            dq_contributor(queries, keys, KEY_ROWS)
            for keys in read(backward.keys, KeyTile)
            if keys.first_query_tile <= index <= keys.last_query_tile
            and queries.overlaps(keys.first_key, KEY_ROWS)
        ]
        assert turns == [(rank, len(turns)) for rank in range(len(turns))]


def test_a_long_document_at_the_end_of_a_row_does_not_start_last():
    lengths = [KEY_ROWS] * 24 + [8 * KEY_ROWS]
    ends = np.cumsum(lengths).repeat(lengths).astype(np.int32)
    starts, rows = ends - np.repeat(lengths, lengths).astype(np.int32), sum(lengths)
    x = jnp.zeros((rows, 32, 8), jnp.bfloat16)
    slots = Slots(jnp.array([0, rows]), jnp.array([rows]), rows)
    batch = Batch(
        dict.fromkeys("qkv", x), slots, slots, 1.0, (rows, rows), jnp.array(starts), jnp.array(ends)
    )
    tiles = read(tables.plan_backward(batch, Sm90.tuning, QUERY_ROWS, KEY_ROWS, 1).keys, KeyTile)
    assert sorted(tile.query_tiles for tile in tiles) == [2] * 24 + [16] * 8
    assert [tile.query_tiles for tile in tiles[-8:]] == [2] * 8


@pytest.mark.parametrize(
    ("sequences", "heads", "tiles", "widths"),
    [
        (8, 8, 32, [5] * 6 + [10] * 2),
        (3, 16, 32, [5, 5, 10]),
        (2, 4, 32, [8, 8]),  # all are needed for the finish
        (4, 8, 128, [5] * 4),  # the tiles of five heads are enough
    ],
)
def test_only_the_last_sequences_have_wider_sections(sequences, heads, tiles, widths):
    whole = Schedule(0, tiles, sequences, 0)
    fields = order.with_an_even_finish(whole, np.int32(5), heads, sms=132)
    rows = np.stack(np.broadcast_arrays(*fields), axis=1).tolist()
    assert [row[-1] for row in rows[::tiles]] == widths
    claims = [
        locate(number, Schedule(*rows[number // heads]), heads, descending=True)
        for number in range(len(rows) * heads)
    ]
    assert sorted(claims) == list(np.ndindex(len(rows), heads))


@pytest.mark.parametrize(
    ("heads", "tiles", "within_l2", "deterministic", "width"),
    [
        (16, 64, 1, False, 4),  # two waves of work tiles
        (16, 64, 9, False, 9),
        (8, 32, 9, False, 4),  # there are only two waves, and half the heads fill the first
        (8, 32, 9, True, 8),
    ],
)
def test_few_causal_tiles_have_sections_that_end_evenly(
    heads, tiles, within_l2, deterministic, width
):
    schedule = Schedule(0, tiles, 1, np.int32(within_l2))
    assert order.for_few_causal_tiles(schedule, heads, 132, deterministic).section_heads == width
