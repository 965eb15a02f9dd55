"""In the simulator: block lists under other schedules, and the work that hidden blocks save."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

from jax_fa4._backends.launch import head_groups
from jax_fa4._conformance import CASES, mods, program
from jax_fa4._simulator import session
from tests.mods.helpers import assert_right

pytestmark = [pytest.mark.verify, pytest.mark.parametrize("backend", ["sm90", "sm100"])]

SCHEDULES = [{"sm_count": 1}, {"sm_count": 3, "seed": 1}, {"sm_count": 16, "seed": 2}]
NAMES = [
    "mods-dense-d64-bias-mask",
    "mods-packed-d128-alibi-t5-window-dropout",
    "mods-dense-d128-listed-blocks",
]


def simulate(call, backend, **settings):
    with session(**settings) as report:
        results = jax.device_get(program(call, backend, interpret=True)(call.arrays))
    assert_right(call, results)
    return results, report


@pytest.mark.parametrize(
    "name", [*(pytest.param(x, marks=pytest.mark.sweep) for x in NAMES[:2]), NAMES[2]]
)
def test_deterministic_gradients_have_the_same_bits_in_any_order_of_warps(backend, name):
    call = CASES[name].calls()[0]
    assert call.options["deterministic"]
    first, *others = (simulate(call, backend, **schedule)[0] for schedule in SCHEDULES)
    for results in others:
        assert not [x for x in first if results[x].tobytes() != first[x].tobytes()]


def test_lists_with_holes_do_not_hang_when_contributors_come_in_any_order(backend):
    call = CASES["mods-dense-d128-listed-blocks"].calls()[0]
    call = call.but(options={**call.options, "deterministic": False})
    for schedule in SCHEDULES:
        simulate(call, backend, **schedule)


@pytest.mark.parametrize("sinks", [pytest.param(0, marks=pytest.mark.sweep), 4])
def test_a_band_with_heads_that_share_a_work_tile(backend, sinks, monkeypatch):
    """The key tiles start at rotated queries, and a sink's tile comes before all others."""
    monkeypatch.setattr(head_groups, "heads_per_work_tile", lambda *_: 2)
    recipe = mods.QUICK["dense-d64-bias-mask"]
    call = dataclasses.replace(recipe, queries=(1400,), keys=(1400,), deterministic=False).call()
    q, k = np.indices(call.arrays["mask"].shape)[2:]
    simulate(call.with_arrays(mask=(k <= q) & ((k < sinks) | (q - k < 150))), backend, sm_count=3)


@pytest.mark.parametrize(
    ("name", "array"),
    [pytest.param(NAMES[0], "mask", marks=pytest.mark.sweep), (NAMES[2], "@blocks")],
)
def test_hidden_blocks_take_no_mma_in_either_pass(backend, name, array):
    """But for the one block, of zeros, that a forward tile takes if it sees no key at all."""
    call = CASES[name].calls()[0]

    def mmas_by_launch(shown_columns):
        shown = np.indices(call.arrays[array].shape)[-1] < shown_columns
        filled = call.with_arrays(**{array: shown})
        _, report = simulate(filled, backend, trace=["wgmma.mma_async", "tcgen05.mma"])
        return collections.Counter(event.launch for event in report.events)

    none, one_block, everything = map(mmas_by_launch, (0, 1, np.inf))
    forward, *backward = sorted(everything)
    assert backward and set(none) == {forward}
    assert none[forward] == one_block[forward] < everything[forward]
    assert all(0 < one_block[launch] < everything[launch] / 2 for launch in backward)
