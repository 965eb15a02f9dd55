"""Single instructions against NumPy: in the simulator, and on a GPU where there is one."""

import functools

import numpy as np
import pytest

from jax_fa4._backends.choice import local_architecture
from jax_fa4._runtime import Target
from tests.places import skip_without_hoppers_instructions
from tests.simulator.scalar_cases import APPROXIMATE, EXACT, SM100_ONLY, f, operands, run_snippets

PLACES = ["simulator", pytest.param("gpu", marks=pytest.mark.gpu)]


@functools.cache
def results(place):
    if on_gpu := place == "gpu":
        skip_without_hoppers_instructions()
    target = Target(local_architecture() if on_gpu else "sm_100a", interpret=not on_gpu)
    newer = {} if target.arch == "sm_90a" else SM100_ONLY
    return run_snippets([*EXACT, *APPROXIMATE, *newer], target)


@pytest.mark.parametrize("snippet", EXACT | SM100_ONLY)
@pytest.mark.parametrize("place", PLACES)
def test_every_bit_is_right(place, snippet):
    if snippet not in results(place):
        pytest.skip("Hopper lacks this instruction")
    with np.errstate(all="ignore"):
        expected = np.asarray((EXACT | SM100_ONLY)[snippet](*operands())).astype(np.uint32)
    wrong = np.flatnonzero(results(place)[snippet] != expected)
    rows = np.stack([*operands(), results(place)[snippet], expected], axis=1)[wrong[:5]]
    assert not wrong.size, f"a, b, c, d and the right d: {np.vectorize(hex)(rows)}"


@pytest.mark.parametrize("snippet", APPROXIMATE)
@pytest.mark.parametrize("place", PLACES)
def test_approximations_are_within_their_bounds(place, snippet):
    function, error = APPROXIMATE[snippet]
    with np.errstate(all="ignore"):
        expected = function(f(operands()[0]).astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(f(results(place)[snippet]), expected, rtol=error)
