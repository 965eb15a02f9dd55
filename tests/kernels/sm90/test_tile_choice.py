"""The tiles that Hopper's kernels take for a batch's shapes, and each of them in the simulator."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from jax_fa4._backends import sm90
from jax_fa4._backends.launch import tile_costs
from jax_fa4._conformance import Case, Tier, run_case
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._core.variant import Target
from jax_fa4._plan.batch import Batch, Slots
from jax_fa4._simulator import session

FULL, CAUSAL = (None, None), (None, 0)


def batch_of(queries, keys, dim, window=FULL, is_packed=False, heads=2):
    q, k = (jax.ShapeDtypeStruct((4 * n, heads, dim), jnp.bfloat16) for n in (queries, keys))
    slots = [Slots(None, jnp.zeros(4), None if is_packed else n) for n in (queries, keys)]
    return Batch({"q": q, "k": k, "v": k}, *slots, 1.0, window)


@pytest.mark.parametrize(
    ("shape", "tiles", "blocks"),
    [
        ((257, 257, 64), (128, 128), 9),
        ((512, 512, 64, CAUSAL), (128, 128), 1 + 2 + 3 + 4),
        ((512, 128, 64, CAUSAL), (128, 128), 1),
        ((512, 512, 64, (127, 0)), (128, 128), 1 + 2 + 2 + 2),
        ((384, 384, 64, (64, 0)), (128, 96), 2 + 2 + 2),
        ((384, 384, 64, (64, 0)), (128, 96, 96), 2 + 3 + 2),
    ],
)
def test_the_blocks_that_tiles_would_compute(shape, tiles, blocks):
    assert tile_costs.computed_scores(batch_of(*shape), *tiles) == blocks * tiles[0] * tiles[1]


@pytest.mark.parametrize(
    ("shape", "forward", "stores_directly", "backward_queries"),
    [
        ((4096, 4096, 64), (192, 128), False, 128),
        ((257, 257, 64), (192, 96), False, 96),
        ((16384, 226, 64), (192, 128), True, 128),
        ((16384, 16384, 64, (255, 0)), (128, 128), False, 128),
        ((50, 1024, 64), (128, 128), False, 64),
        ((1024, 1024, 32), (256, 64), False, 128),
        ((2048, 2048, 80, CAUSAL), (192, 96), False, 64),
        ((4096, 4096, 104, CAUSAL), (128, 128), False, 64),
        ((4096, 4096, 104, CAUSAL, False, 1), (192, 96), False, 64),
        ((256, 256, 256, CAUSAL), (128, 64), False, 64),
        ((4096, 4096, 112, CAUSAL), (128, 128), False, 64),
        ((256, 256, 128, CAUSAL), (128, 128), True, 64),
        ((400, 400, 128, CAUSAL, True), (128, 128), True, 64),
        ((4000, 4000, 64, CAUSAL, True), (192, 128), False, 128),
    ],
)
def test_the_choice(shape, forward, stores_directly, backward_queries):
    backend, batch = sm90.Sm90(), batch_of(*shape)
    config = backend.forward_configs(batch, Target("sm_90a"))[0]
    assert (config.queries, config.keys, config.stores_directly) == (*forward, stores_directly)
    assert backend.backward_tilings(batch, Target("sm_90a"))[0].queries == backward_queries


@pytest.mark.parametrize(
    ("shape", "ctas"),
    [
        ((4096, 4096, 152, CAUSAL, False, 1), [2, 1]),
        ((4096, 4096, 440, CAUSAL, False, 3), [2, 1]),
        ((4096, 4096, 152, CAUSAL, False, 2), [1]),
        ((4096, 4096, 160, CAUSAL, False, 1), [1]),
        ((512, 512, 152, CAUSAL, False, 1), [1, 2]),
        ((4096, 4096, 152, CAUSAL, True, 1), [1, 2]),
    ],
)
def test_pairs_of_ctas_take_long_rows_of_wide_heads_that_no_shift_aligns(shape, ctas):
    """The other choice must follow, so that a kernel cache of one shape serves the rest."""
    configs = sm90.Sm90().forward_configs(batch_of(*shape), Target("sm_90a"))
    assert list(dict.fromkeys(config.ctas for config in configs)) == ctas


@pytest.mark.parametrize("sm_count", [1, 5])
@pytest.mark.verify
def test_a_pair_of_ctas_is_right_on_an_odd_number_of_sms(sm_count):
    shape = {"dims": (152, 152), "heads": (2, 1), "gradients": False}
    recipe = Recipe("dense", (500, 100), (330, 200), **shape)
    case = Case("", Tier.QUICK, lambda: [recipe.call()])
    with session(sm_count=sm_count, seed=sm_count):
        verdict = run_case(case, "sm90", interpret=True)
    assert not verdict.faults and not verdict.skipped, verdict


@pytest.mark.sweep
@pytest.mark.parametrize("short_tile", [0, 2**30], ids=["staged", "direct"])
@pytest.mark.parametrize("choice", range(4))
@pytest.mark.parametrize("dim", [24, 40, 64, 72, 96, 104, 152, 216])
def test_every_choice_is_right(dim, choice, short_tile, monkeypatch):
    def forced(batch, usual, rates, key_alignment=1):
        return [[usual, *rates][choice % (1 + len(rates))]]

    monkeypatch.setattr(sm90, "_by_speed", forced)
    monkeypatch.setattr(sm90, "_SHORT_TILE", short_tile)
    jax.clear_caches()
    recipe = Recipe("dense", (300, 290), (330, 200), dims=(dim, dim), causal=True)
    for layout in "dense", "packed":
        call = dataclasses.replace(recipe, layout=layout).call
        verdict = run_case(Case("", Tier.QUICK, lambda call=call: [call()]), "sm90", interpret=True)
        assert not verdict.faults and not verdict.skipped, verdict
    jax.clear_caches()
