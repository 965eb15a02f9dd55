"""Rows of segment ids, cut into slots."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._core.problem import Problem
from jax_fa4._plan.documents import split_at_documents
from jax_fa4._plan.flatten import flatten

pytestmark = pytest.mark.broadcasts


def batch_of(ids, window=(None, 0), **operands):
    x = jnp.zeros((*ids.shape, 1, 8), jnp.bfloat16)
    operands = {name: jnp.asarray(array, jnp.int32) for name, array in operands.items()}
    arrays = {"q": x, "k": x, "v": x, "segment_ids": jnp.asarray(ids, jnp.int32), **operands}
    return flatten(Problem(scale=1.0, window=window), arrays)


def visible_rows(batch):
    """The `[start, end)` in k that each query sees, and (0, 0) for none."""
    rows = jnp.arange(len(batch.q))
    slots = batch.queries.slot_of(rows)
    bounds = np.stack(batch.key_intervals(rows, slots))
    return np.where(bounds[0] < bounds[1], bounds + batch.keys.offsets[slots], 0)


@pytest.mark.parametrize("window", [(None, None), (None, 0), (200, 30)])
@pytest.mark.parametrize("seed", range(6))
def test_every_query_sees_the_keys_that_it_saw(window, seed):
    rng, shape = np.random.default_rng(seed), (3, 1100)
    runs = np.cumsum(rng.random(shape) < 1 / 170).reshape(shape)
    ids = rng.integers(-1, 5, runs.size)[runs]
    limits = np.iinfo(np.int32)
    start = rng.choice([limits.min, 0, 0, 0, 300, limits.max], shape)
    end = rng.choice([limits.min, 700, limits.max, limits.max], shape)
    whole = batch_of(ids, window, key_start=start, key_end=end)
    split = split_at_documents(whole)
    assert np.count_nonzero(split.queries.used) > len(ids)
    np.testing.assert_array_equal(visible_rows(split), visible_rows(whole))


def test_long_documents_start_slots_and_short_ones_and_padding_do_not():
    ids = np.repeat([0, 1, 2, 3, 4, -1], [240, 30, 600, 100, 300, 330])
    offsets = split_at_documents(batch_of(np.stack([ids, np.zeros_like(ids)]))).queries.offsets
    assert np.unique(offsets).tolist() == [0, 270, 970, 1600, 3200]


@pytest.mark.parametrize("lengths", ["seqused_q", "seqused_k"])
def test_rows_with_lengths_stay_whole(lengths):
    """Their diagonal depends on those lengths."""
    batch = batch_of(np.arange(1200)[None] // 400, **{lengths: [1000]})
    assert split_at_documents(batch) is batch
