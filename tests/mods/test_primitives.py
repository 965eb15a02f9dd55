"""The expression of each function that compiles, and of its derivative, against JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special

from jax_fa4._core.mods import SCORE
from jax_fa4._mods import functions
from jax_fa4._plan.evaluate import Evaluation

pytestmark = [pytest.mark.broadcasts, pytest.mark.smoke]

ANY = np.linspace(-3.1, 3.3, 41, dtype=np.float32)
WITHIN_ONE, ABOVE_ONE = ANY / 3.4, np.abs(ANY) + np.float32(1.01)
EVERYWHERE = [
    *(jnp.exp, jnp.exp2, jnp.expm1, jnp.cbrt, jnp.square, jnp.round, jnp.sign),
    *(jnp.sin, jnp.cos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.tanh, jnp.arcsinh),
    *(special.erf, special.erfc, jax.nn.sigmoid, jax.nn.softplus, jax.nn.gelu, jax.nn.relu),
]
POSITIVE = [jnp.log, jnp.log2, jnp.log10, jnp.log1p, jnp.sqrt, jax.lax.rsqrt, jnp.arccosh]
CASES = {
    **{f.__name__: (f, ANY) for f in EVERYWHERE},
    **{f.__name__: (f, ABOVE_ONE) for f in POSITIVE},
    **{f.__name__: (f, WITHIN_ONE) for f in (jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctanh)},
    "power": (lambda s: s ** (s / 4), ABOVE_ONE),
    "arctan2": (lambda s: jnp.arctan2(jnp.sin(s), 2 * jnp.cos(s)), ANY),
    "select": (lambda s: jnp.select([s > 1, s > -1], [s * s, 2 * s], -s), ANY),
    "stack": (lambda s: jnp.stack([s, s * s, -s])[(s > 0).astype(int) + (s > 2)], ANY),
}


@pytest.mark.parametrize("name", CASES)
def test_a_function_and_its_derivative(name):
    function, scores = CASES[name]
    mods = functions.trace_score(lambda s, b, h, q, k: function(s), functions.Captured())
    assert mods.obstacle is None
    evaluate = Evaluation({}, {SCORE: jnp.asarray(scores)})
    values, slopes = jax.vmap(jax.value_and_grad(function))(scores)
    np.testing.assert_allclose(evaluate(mods.score), values, rtol=1e-5, atol=2e-6)
    np.testing.assert_allclose(evaluate(mods.derivative), slopes, rtol=1e-5, atol=2e-6)
