import jax
import jax.extend
import numpy as np
import pytest


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def random_like(tree):
    """Weights for shapes. Flax's initialisers would leave biases zero, and compile slowly."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(0.3 * normal(*x.shape, seed=i) for i, x in enumerate(leaves))


def output_and_gradients(function):
    @jax.jit
    def run(*arguments):
        out, pullback = jax.vjp(function, *arguments)
        return out, pullback(normal(*out.shape, seed=99, dtype=out.dtype))

    return run


def assert_close(got, wanted, tolerance=1e-5):
    """Each array is right to `tolerance` of its L2 norm, or of 1 where terms cancel to nothing."""
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        x, y = np.asarray(x, np.float32), np.asarray(y, np.float32)
        assert x.shape == y.shape
        assert np.linalg.norm(x - y) <= tolerance * max(np.linalg.norm(y), 1)


def equations(jaxpr):
    """Those of `jaxpr` and of every program inside it."""
    yield from jaxpr.eqns
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from equations(inner)


def slow(*values):
    """Parameters that `make verify` runs."""
    return pytest.param(*values, marks=pytest.mark.verify)
