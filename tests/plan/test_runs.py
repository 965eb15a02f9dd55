"""Masks solved for one index, against the functions that they came from."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._core.expression import COMPARISONS, const, in_order, substitute
from jax_fa4._core.mods import BATCH, HEAD, KEY, POSITION, QUERY, WHOLE_KEY, period_of
from jax_fa4._mods import functions
from jax_fa4._plan.evaluate import Evaluation
from jax_fa4._plan.localize import simplified
from jax_fa4._plan.runs import solved_for

pytestmark = pytest.mark.broadcasts

SIZE = 150
LIMITS = np.array([-(2**31), -(2**31) + 1, -7, 0, 1, 33, 2**31 - 2, 2**31 - 1], np.int32)

# Each takes a query, a key and an int32 that the solver knows nothing about.
SOLVABLE = {
    "sinks": lambda q, k, n: (k <= q) & ((k < 4) | (q - k < n)),
    "ahead": lambda q, k, n: (k - q <= n) ^ (n < 3 - q + k),
    "neighbourhood": lambda q, k, n: (abs(q // 30 - k // 30) <= 1) & (abs(q % 30 - k % 30) < n),
    "blocks": lambda q, k, n: jnp.where(q < 70, q // 8 == k // 8, (k - 70) // 8 < q // 8),
    "unequal": lambda q, k, n: (k != n) & (q % 32 != k % 32),
    "extremes": lambda q, k, n: (jnp.maximum(q, k) > n) | (jnp.minimum(-q, 5 - k) >= -20),
    "choice": lambda q, k, n: jnp.where(q < k, k - q, q + 2) < n,
}
OTHERS = {
    "wrapping": lambda q, k, n: k + n < q,
    "truncated": lambda q, k, n: (k - q) // 7 < 2,
    "dilated": lambda q, k, n: (q - k) % 3 == 0,
    "floats": lambda q, k, n: k * 0.5 < q,
}


def solve(function, index):
    limits, captured = jnp.asarray(LIMITS), functions.Captured()
    mask = functions.trace_mask(lambda b, h, q, k: function(q, k, limits[b]), captured)
    own = {QUERY: POSITION, WHOLE_KEY: KEY, HEAD: const(0, "int32")}
    mask = simplified(substitute(mask, own), SIZE, SIZE)
    return solved_for(index, mask), captured.arrays


@pytest.fixture(params=[KEY, POSITION], ids=["key", "position"])
def index(request):
    return request.param


@pytest.mark.parametrize("name", [*SOLVABLE, *OTHERS])
def test_a_solved_mask_is_the_same_mask(name, index):
    function = (SOLVABLE | OTHERS)[name]
    b, q, k = np.ogrid[: len(LIMITS), :SIZE, :SIZE]
    b, q, k = (jnp.asarray(x, jnp.int32) for x in np.broadcast_arrays(b, q, k))
    solved, arrays = solve(function, index)
    got = Evaluation(arrays, {BATCH: b, POSITION: q, KEY: k})(solved)
    np.testing.assert_array_equal(got, function(q, k, jnp.asarray(LIMITS)[b]))


@pytest.mark.parametrize("name", SOLVABLE)
def test_no_comparison_is_left_for_each_score(name, index):
    parts = in_order([solve(SOLVABLE[name], index)[0]])
    comparisons = [x for x in parts if x.op in COMPARISONS and index.leaves <= x.leaves]
    assert comparisons
    for x in comparisons:
        left, limit = x.inputs
        assert x.op == "lt"
        assert (left.inputs[0] if period_of(left) else left) is index
        assert not index.leaves <= limit.leaves
