"""A function gets the user's own batch, head and token indices, whatever happens on the way."""

import functools

import jax
import numpy as np
import pytest

from jax_fa4._conformance import functions, program
from jax_fa4._conformance.recipe import Recipe
from tests.mods.helpers import assert_right, placed
from tests.places import keywords, places
from tests.sharding.helpers import make_mesh

SHARED = {"score_mod": functions.all_indices, "heads": (4, 2), "causal": True}
RECIPES = {
    "packed": Recipe("packed", (151, 0, 70), (290, 5, 70), slack=3, **SHARED),
    "documents": Recipe("dense", (544, 544), **SHARED),
    "decode": Recipe("dense", (3, 3), (700, 130), gradients=False, **SHARED),
    "prompts among steps": Recipe("packed-paged", (2, 140, 1), (1030, 150, 300), **SHARED),
}


@functools.cache
def call_of(name):
    call = RECIPES[name].call()
    if name == "documents":  # each row is cut before its long ones
        ids = [np.repeat([0, 1, 2], lengths) for lengths in ((140, 9, 395), (5, 300, 239))]
        call = call.with_arrays(segment_ids=np.int32(ids))
    return call


def check(name, place):
    call = call_of(name)
    assert_right(call, program(call, **keywords(place))(call.arrays))


@pytest.mark.parametrize("name", ["packed", "documents"])
@pytest.mark.parametrize("place", places(pytest.mark.verify))
def test_in_both_passes(place, name):
    check(name, place)


@pytest.mark.parametrize("name", ["decode", "prompts among steps"])
@pytest.mark.parametrize("place", places(pytest.mark.sweep))  # the conformance suite has the like
def test_in_steps(place, name):
    check(name, place)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("packed", "xla"),
        ("documents", "xla"),
        pytest.param("packed", "sm90", marks=pytest.mark.verify),
        pytest.param("documents", "sm100", marks=pytest.mark.verify),
    ],
)
def test_vmap_adds_nothing_to_them(name, place):
    call = call_of(name)
    twice = jax.tree.map(lambda x: np.stack([x, x]), call.arrays)
    results = jax.jit(jax.vmap(program(call, **keywords(place))))(twice)
    assert_right(call, {name: x[1] for name, x in results.items()})


@pytest.mark.parametrize(
    ("name", "kind", "balance", "place"),
    [
        ("packed", "auto", True, "xla"),
        pytest.param("documents", "explicit", True, "xla", marks=pytest.mark.verify),
        pytest.param("documents", "auto", True, "sm90", marks=pytest.mark.verify),
        pytest.param("documents", "auto", False, "xla", marks=pytest.mark.sweep),
        pytest.param("packed", "explicit", False, "sm100", marks=pytest.mark.sweep),
    ],
)
def test_on_shards_of_batch_rows_and_heads(name, kind, balance, place):
    call = call_of(name)
    call = call.but(options={**call.options, "balance_shards": balance})
    mesh = make_mesh(kind, b=2, t=2, h=2)
    batch = ("b",) * (call.arrays["q"].ndim - 3)
    specs = dict.fromkeys(["q", "dout"], jax.P(*batch, "t", "h"))
    specs |= dict.fromkeys("kv", jax.P(*batch, None, "h"))
    with jax.set_mesh(mesh):
        results = program(call, **keywords(place))(placed(call.arrays, mesh, specs))
    assert not results["out"].sharding.is_fully_replicated
    assert_right(call, results)


def test_beside_a_bias_and_a_mask_that_differ_by_head():
    call = Recipe("dense", (40, 33), bias="1hqk", mask="bhqk", gradients=False, **SHARED).call()
    assert_right(call, program(call, "xla")(call.arrays))
