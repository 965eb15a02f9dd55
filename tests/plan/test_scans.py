"""The index scans against plain NumPy, on both sides of their word and size thresholds."""

import itertools

import jax
import numpy as np
import pytest

from jax_fa4._plan.scans import run_bounds, running_max

pytestmark = pytest.mark.broadcasts


@pytest.mark.parametrize("length", [1, 1024, 1025])
def test_running_max(length):
    values = np.random.default_rng(0).integers(-(2**31), 2**31, (2, length), np.int32)
    np.testing.assert_array_equal(jax.jit(running_max)(values), np.maximum.accumulate(values, 1))


@pytest.mark.parametrize("length", [1, 31, 64, 33_000])
def test_run_bounds(length):
    chances = np.array([0, 0.001, 0.03, 0.5, 1])[:, None]
    ids = np.cumsum(np.random.default_rng(0).random((5, length)) < chances, 1, np.int32) % 3
    for row, starts, ends in zip(ids, *jax.device_get(jax.jit(run_bounds)(ids)), strict=True):
        sizes = [len(list(run)) for _, run in itertools.groupby(row)]
        np.testing.assert_array_equal(ends, np.repeat(np.cumsum(sizes), sizes))
        np.testing.assert_array_equal(starts, np.repeat(np.cumsum(sizes) - sizes, sizes))
