"""What the tests of score and mask functions share."""

import re

import jax
import numpy as np
from jax.sharding import NamedSharding

from jax_fa4._conformance import Verdict
from jax_fa4._conformance.judge import judge


def assert_right(call, results):
    verdict = Verdict()
    judge(call, jax.device_get(results), verdict)
    assert not verdict.faults, "\n".join(verdict.faults)


def relative_error(got, want):
    got, want = (np.asarray(x).astype(np.float64) for x in (got, want))
    return np.linalg.norm(got.reshape(want.shape) - want) / np.linalg.norm(want)


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def placed(arrays, mesh, specs):
    """The arrays without a spec are replicated."""
    shardings = {name: NamedSharding(mesh, specs.get(name, jax.P())) for name in arrays}
    return jax.device_put(arrays, shardings)


def lowered_for_cuda(function, *arguments):
    fresh = jax.jit(lambda *x: function(*x))  # JAX keeps lowerings, whatever the environment
    return fresh.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def kernel_symbols(text):
    return set(re.findall(r'object_code = .*? symbol = "(\w+)"', text))


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
