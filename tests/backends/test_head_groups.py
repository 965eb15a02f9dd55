"""How the backward divides query heads among work tiles, and that every division is right."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._backends.launch import head_groups, tile_costs
from jax_fa4._backends.registry import BACKENDS
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._core.variant import Target
from jax_fa4._plan import order
from jax_fa4._plan.batch import Batch, Slots
from tests.kernels.sm100.test_backward import MANY_CONTRIBUTORS, simulate
from tests.places import keywords, places

CAUSAL = (None, 0)
KERNELS = [place for place in places() if place != "xla"]


def batch_of(sequences, length, heads, window=CAUSAL, dim=128, is_packed=False, queries=None):
    def slots(size):
        offsets, used = np.arange(sequences + 1) * size, np.full(sequences, size)
        return Slots(offsets, used, None if is_packed else size, is_full=not is_packed)

    def array(size, count):
        return jax.ShapeDtypeStruct((sequences * size, count, dim), jnp.bfloat16)

    queries = queries or length
    q, k = array(queries, heads[0]), array(length, heads[1])
    return Batch({"q": q, "k": k, "v": k}, slots(queries), slots(length), 1.0, window)


def choice(batch, name="sm90"):
    backend = BACKENDS[name]
    tiling = backend.backward_tilings(batch, Target(backend.architectures[0], interpret=True))[0]
    return head_groups.heads_per_work_tile(batch, tiling, backend.tuning)


@pytest.mark.parametrize(
    ("batch", "heads"),
    [
        (batch_of(1, 4096, (8, 1)), 1),
        (batch_of(1, 4096, (32, 8)), 2),
        (batch_of(2, 2048, (28, 4)), 1),
        (batch_of(2, 6000, (40, 8)), 5),
        (batch_of(4, 8192, (32, 8)), 2),
        (batch_of(4, 4096, (16, 4), dim=256), 4),
        (batch_of(3, 1500, (32, 8), (None, None), dim=64), 2),
        (batch_of(3, 8192, (32, 8), (1023, 0)), 4),
        (batch_of(3, 8192, (32, 8), (4095, 0)), 2),
        (batch_of(8, 1024, (32, 8), is_packed=True), 4),
        (batch_of(1, 8192, (32, 8), is_packed=True), 2),
    ],
)
def test_the_choices_for_typical_batches(batch, heads):
    assert choice(batch) == heads


def test_key_ranges_and_unknown_gpus_keep_many_work_tiles():
    batch = batch_of(1, 4096, (32, 8), (255, 0))
    ranged = dataclasses.replace(batch, key_start=np.zeros(4096, np.int32))
    assert choice(batch) > 1 and choice(ranged) == 1 and choice(batch, "sm80") == 1


def test_only_a_small_accumulator_with_several_contributors_is_zeroed():
    batch, tuning = batch_of(1, 4096, (8, 1)), BACKENDS["sm90"].tuning
    assert head_groups.starts_from_zeros(batch, 8, 4 << 20, tuning)
    assert not head_groups.starts_from_zeros(batch, 2, 4 << 20, tuning)
    assert not head_groups.starts_from_zeros(batch, 8, 96 << 20, tuning)


@pytest.mark.parametrize("window", [(None, None), CAUSAL, (9, 0), (20, 7), (5, None)])
@pytest.mark.parametrize(("queries", "keys"), [(96, 96), (40, 96), (96, 40)])
def test_the_estimate_counts_the_blocks_that_see_each_key_tile(queries, keys, window):
    left, right = (np.inf if side is None else side for side in window)
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + keys - queries)
    seen = ((-left <= ahead) & (ahead <= right)).reshape(queries // 4, 4, keys // 8, 8)
    estimate = tile_costs.visiting_queries(batch_of(1, keys, (1, 1), window, queries=queries), 4, 8)
    np.testing.assert_array_equal(estimate, 4 * seen.any(axis=(1, 3)).sum(axis=0))


def check_with(monkeypatch, place, recipe, **choices):
    """Left alone, the host makes most choices only for batches too big to simulate."""
    asked = set()
    for name, answer in choices.items():
        monkeypatch.setattr(head_groups, name, lambda *_, n=name, x=answer: asked.add(n) or x)
    simulate(recipe.call(), **keywords(place), sm_count=5, seed=1)
    assert asked == choices.keys()


@pytest.mark.parametrize("place", KERNELS)
@pytest.mark.parametrize("heads", [1, 2, 4])
def test_a_work_tile_sums_any_part_of_a_group_of_heads(place, heads, monkeypatch):
    recipe = dataclasses.replace(MANY_CONTRIBUTORS, slack=10 + heads)  # shapes of its own
    check_with(monkeypatch, place, recipe, heads_per_work_tile=heads, starts_from_zeros=False)


@pytest.mark.parametrize("place", KERNELS)
@pytest.mark.parametrize(
    "dim", [64, *(pytest.param(x, marks=pytest.mark.sweep) for x in (72, 128, 256, 320))]
)
def test_each_head_sweeps_a_narrow_window_and_adds_to_zeros(place, dim, monkeypatch):
    if dim > 256 and place == "sm100":
        pytest.skip("wider than the Blackwell kernels")
    shape = {"heads": (6, 1), "dims": (dim, dim), "window_size": (130, 0)}
    recipe = Recipe("dense", (521,), **shape)
    zeros = {"starts_from_zeros": True} if dim <= 256 else {}  # two launches never do
    planned = []  # a band this short would take turns
    monkeypatch.setattr(order, "heads_take_turns", lambda *_, **__: planned.append(1) or False)
    check_with(monkeypatch, place, recipe, heads_per_work_tile=2, **zeros)
    assert planned


@pytest.mark.parametrize("place", KERNELS)
def test_the_device_finds_a_band_in_key_ranges(place, monkeypatch):
    call = Recipe("dense", (1160,), heads=(2, 1), causal=True, ranges=(True, False)).call()
    band = np.arange(1160, dtype=np.int32)[None] - 70
    call = call.but(arrays=call.arrays | {"key_ranges": (band, None)})
    monkeypatch.setattr(head_groups, "heads_per_work_tile", lambda *_: 2)
    turns, plan = [], order.heads_take_turns

    def recorded(*arguments, stride):
        jax.debug.callback(turns.append, takes_turns := plan(*arguments, stride))
        return takes_turns

    monkeypatch.setattr(order, "heads_take_turns", recorded)
    simulate(call, **keywords(place), sm_count=5, seed=1)
    assert turns == [False]
