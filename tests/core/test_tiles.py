"""The order of work items and the turns at a gradient, exhaustively on Python integers."""

import itertools

import pytest

from jax_fa4._core.tiles import KeyTile, QueryTile, Schedule, dq_contributor, locate

pytestmark = pytest.mark.broadcasts

FIRST_TILE = 5


def items_in_order(run, heads, descending):
    items = range(FIRST_TILE * heads, (FIRST_TILE + run.tiles * run.sequences) * heads)
    return [locate(item, run, heads, descending) for item in items]


def all_runs():
    for tiles, sequences, heads in itertools.product(range(1, 5), range(1, 4), range(1, 8)):
        for section_heads in range(1, sequences * heads + 1):
            yield Schedule(FIRST_TILE, tiles, sequences, section_heads), heads


@pytest.mark.parametrize("descending", [False, True])
def test_every_tile_and_head_comes_once(descending):
    for run, heads in all_runs():
        tiles = range(FIRST_TILE, FIRST_TILE + run.tiles * run.sequences)
        expected = list(itertools.product(tiles, range(heads)))
        assert sorted(items_in_order(run, heads, descending)) == expected


def test_a_backward_item_only_waits_for_earlier_ones():
    """It waits for the key tile before it, and for the head before it. Else CTAs could deadlock."""
    for run, heads in all_runs():
        place = {item: i for i, item in enumerate(items_in_order(run, heads, descending=False))}
        for (tile, head), mine in place.items():
            assert (tile - FIRST_TILE) % run.tiles == 0 or place[tile - 1, head] < mine
            assert head == 0 or place[tile, head - 1] < mine


def test_the_short_section_goes_first_and_long_tiles_lead():
    order = items_in_order(Schedule(FIRST_TILE, 2, 1, 2), heads=3, descending=True)
    assert order == [(6, 0), (5, 0), (6, 1), (6, 2), (5, 1), (5, 2)]


@pytest.mark.parametrize("lead", range(6))
def test_the_key_tiles_that_see_a_query_tile_take_its_turns_in_the_order_of_work(lead):
    keys = 4
    tiles = [KeyTile(0, keys, keys, (lead + i) % 6 * keys, 0, 0, 0, lead, 1) for i in range(6)]
    for start, end in itertools.combinations(range(20), 2):
        queries = QueryTile(0, 1, 1, 0, 0, start, end, 0, 0)
        visitors = [tile for tile in tiles if queries.overlaps(tile.first_key, keys)]
        turns = [dq_contributor(queries, tile, keys) for tile in visitors]
        assert turns == [(rank, len(visitors)) for rank in range(len(visitors))]
