import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4 import attention, quantize_kv

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
X = np.random.default_rng(0).normal(size=(2, 5, 3, 16)).astype(np.float32) * [[0.01], [1], [300]]


@pytest.mark.parametrize(("dtype", "half_step"), [(E4M3, 2**-4), (E5M2, 2**-3)])
@pytest.mark.parametrize(("per", "axes"), [("tensor", None), ("head", (0, 1, 3)), ("token", 3)])
def test_rounds_to_nearest_and_fills_the_range(dtype, half_step, per, axes):
    stored, scale = quantize_kv(X, dtype, per)
    assert (stored.dtype, scale.dtype) == (dtype, jnp.float32)
    np.testing.assert_allclose(scale, np.abs(X).max(axes) / float(jnp.finfo(dtype).max), rtol=1e-6)
    scale = np.asarray(scale)[..., None]
    allowed = np.maximum(half_step * np.abs(X), scale * float(jnp.finfo(dtype).smallest_subnormal))
    assert (np.abs(np.asarray(stored, np.float32) * scale - X) <= allowed).all()


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_infinities_saturate_and_set_no_scale(dtype):
    largest = float(jnp.finfo(dtype).max)
    stored, scale = quantize_kv(np.array([[np.inf, -np.inf, np.nan, 2 * largest, -4]]), dtype)
    assert scale == 2
    np.testing.assert_array_equal(stored.astype(float), [[largest, -largest, np.nan, largest, -2]])


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_finite_input_stays_finite(dtype):
    sizes = np.array([0, 1e-45, 1e-38, 2e-38, 1e-36, 1e-33, 1, 465, np.finfo(np.float32).max])
    x = (sizes[:, None] * [1, -1, 0, 0.3]).astype(np.float32)
    stored, scale = jax.jit(quantize_kv, static_argnums=1)(x, dtype)
    assert np.isfinite(stored.astype(float)).all()
    assert (np.isfinite(scale) & (scale > 0)).all()


def test_no_tokens():
    stored, scale = quantize_kv(X[:, :0])
    assert stored.shape == (2, 0, 3, 16)
    np.testing.assert_array_equal(scale, np.ones(3))


def test_a_gradient_through_it_is_refused_not_zero():
    def loss(x):
        stored, scale = quantize_kv(x)
        return attention(x, stored, stored, k_scale=scale, v_scale=scale).sum()

    with pytest.raises(TypeError, match="fp8"):
        jax.eval_shape(jax.grad(loss), X.astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, jnp.int8), TypeError, "got int8"),
        ((X.astype(E4M3),), TypeError, "got float8_e4m3fn"),
        ((X.astype(int),), TypeError, "x must be"),
        ((X, E4M3, "page"), ValueError, "got 'page'"),
        ((X.ravel(),), ValueError, "Hk, D"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        quantize_kv(*arguments)
