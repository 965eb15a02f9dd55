"""Reordered tokens and wrapped caches give what the same tokens give in order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._conformance import program
from jax_fa4._conformance.recipe import Recipe
from tests.mods.helpers import assert_right, normal, relative_error
from tests.places import keywords, places


def load_balanced_order(tokens, shards):
    """MaxText's `context_parallel_load_balance`: each shard gets a chunk and its mirror image."""
    chunks = np.arange(tokens).reshape(2 * shards, -1)
    return np.stack([chunks[:shards], chunks[::-1][:shards]], 1).ravel()


@pytest.mark.parametrize("place", places(pytest.mark.sweep))
def test_maxtexts_reordered_tokens(place):
    ids = np.repeat(np.int32([1, 2, 3]), [200, 20, 292])[None]
    in_order = Recipe("dense", (512,), causal=True).call().with_arrays(segment_ids=ids)
    order = load_balanced_order(512, shards=4)
    arrays = {name: x[:, order] for name, x in in_order.arrays.items()}
    positions = np.int32(order)[None]
    pairs = {"positions": (positions, positions), "segment_ids": (ids[:, order],) * 2}

    def restored(arrays):
        results = jax.device_get(program(in_order, **keywords(place))(arrays))
        return {name: x[:, np.argsort(order)] for name, x in results.items()}

    found = restored(arrays | pairs)
    assert_right(in_order, found)
    assert relative_error(restored(arrays)["out"], found["out"]) > 0.3


def test_a_cache_that_has_wrapped_round():
    """64 places hold the last of 150 tokens, of which the last query's window reaches 50."""
    q, k, v = (normal(seed, 1, tokens, 2, 8) for seed, tokens in enumerate((3, 150, 150)))
    held = np.roll(np.arange(150 - 64, 150), 150 % 64)
    positions = (np.arange(147, 150)[None], held[None])
    options = {"causal": True, "window_size": (49, 0)}
    out = jax_fa4.attention(q, k[:, held], v[:, held], positions=positions, **options)
    assert relative_error(out, jax_fa4.attention(q, k, v, **options)) < 1e-5


@pytest.mark.parametrize("place", places(pytest.mark.sweep))
def test_positions_further_apart_than_int32_holds(place):
    call = Recipe("single", (130,), causal=True, gradients=False).call()
    far = np.int32((np.arange(130) - 65) * (2**31 // 66))
    call = call.with_arrays(positions=(far, far))
    assert_right(call, program(call, **keywords(place))(call.arrays))


def test_one_array_of_ids_splits_an_id_that_comes_back_but_a_pair_does_not():
    zeros, v = (
        jnp.zeros((3, 1, 8)),
        jnp.broadcast_to(jnp.array([1.0, 9, 5])[:, None, None], (3, 1, 8)),
    )
    ids = np.array([0, 1, 0])
    for segment_ids, wanted in ((ids, [1, 9, 5]), ((ids, ids), [3, 9, 3])):
        out = jax_fa4.attention(zeros, zeros, v, segment_ids=segment_ids)
        np.testing.assert_allclose(out[:, 0, 0], wanted, rtol=1e-6)
