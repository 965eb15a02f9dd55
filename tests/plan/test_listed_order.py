"""The order of the backward's work under a block list."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._backends.sm90 import Sm90
from jax_fa4._core.expression import apply
from jax_fa4._core.mods import KEY, POSITION, Mods
from jax_fa4._core.tiles import KeyTile, Schedule, locate
from jax_fa4._plan import tables
from jax_fa4._plan.batch import Batch, Slots

pytestmark = pytest.mark.broadcasts

SEQUENCES, LENGTH, HEADS, QUERY_ROWS, KEY_ROWS = 2, 256, 4, 4, 8
CAUSAL = KEY <= POSITION
BAND = CAUSAL & (POSITION - KEY < 32)
SINKS = apply("or", BAND, KEY < 2)
HOLES = CAUSAL & (((POSITION >> 4) & 1) < 1)


def plan(mask, heads_per_work_tile=2, deterministic=False):
    x = jnp.zeros((SEQUENCES * LENGTH, HEADS, 8), jnp.bfloat16)
    slots = Slots(jnp.arange(SEQUENCES + 1) * LENGTH, jnp.full(SEQUENCES, LENGTH), LENGTH)
    options = {"mods": Mods(visible=mask), "deterministic": deterministic}
    batch = Batch(dict.fromkeys("qkv", x), slots, slots, 1.0, (None, None), **options)
    planned = tables.plan_backward(batch, Sm90.tuning, QUERY_ROWS, KEY_ROWS, heads_per_work_tile)
    table = np.asarray(planned.keys)
    return table, tables.tiles_of(table, KeyTile)


@pytest.mark.parametrize(
    ("mask", "heads", "deterministic", "is_in_order"),
    [
        (CAUSAL, 2, False, True),
        (BAND, 1, False, True),
        (BAND, 2, False, False),
        (SINKS, 1, False, False),
        (SINKS, 2, True, True),
        (HOLES, 1, False, False),
    ],
)
def test_tickets_are_drawn_only_where_they_pay(mask, heads, deterministic, is_in_order):
    _, tiles = plan(mask, heads, deterministic)
    assert set(tiles.is_in_order.tolist()) == {is_in_order}
    if is_in_order:  # fixed ranks wait only for earlier claims
        assert (np.diff(tiles.row) > 0).all()


def test_neighbours_in_a_band_start_at_the_same_queries():
    _, tiles = plan(BAND)
    assert ((tiles.first_query_tile <= tiles.lead) & (tiles.lead <= tiles.last_query_tile)).all()
    assert len(set(tiles.lead.tolist())) <= len(tiles.lead) // 3


def test_the_sinks_of_every_head_are_claimed_first_and_all_tiles_once():
    (table, tiles), heads = plan(SINKS), HEADS // 2
    claims = [
        locate(number, Schedule(*table[number // heads, :4].tolist()), heads, descending=False)
        for number in range(len(table) * heads)
    ]
    work = [(int(tiles.row[index]), head) for index, head in claims]
    rows = range(0, SEQUENCES * LENGTH, KEY_ROWS)
    assert sorted(work) == [(row, head) for row in rows for head in range(heads)]
    assert {row % LENGTH for row, _ in work[: SEQUENCES * heads]} == {0}
