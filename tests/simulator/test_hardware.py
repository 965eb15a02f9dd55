"""The same compiled kernels on the GPU and in the simulator. `pytest -s` prints the figures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._backends.choice import default_backend
from jax_fa4._conformance import CASES, program

pytestmark = pytest.mark.gpu

DENSE = ["dense-d64", "dense-d128-deterministic"]
PADDED_THD = ["packed-d128-causal-lse", "packed-d40-causal-ranges-gqa3"]


def assert_equal_to_rounding(label, on_gpu, simulated):
    """Two correct algorithms differ by about eps / 3 in 16 bits. The same one does far better."""
    eps = max(float(jnp.finfo(on_gpu.dtype).eps), 1e-5)
    on_gpu, simulated = np.float64(on_gpu), np.float64(simulated)
    finite = np.isfinite(on_gpu)
    np.testing.assert_array_equal(on_gpu[~finite], simulated[~finite])
    values, errors = on_gpu[finite], on_gpu[finite] - simulated[finite]
    largest = np.abs(errors).max() / np.abs(values).max()
    typical = np.linalg.norm(errors) / np.linalg.norm(values)
    print(f"\n{label}: {np.mean(errors == 0):.2%} equal, rms {typical:.1e}, most {largest:.1e}")
    assert largest <= eps and typical <= eps / 16


@pytest.mark.parametrize("name", DENSE + PADDED_THD)
def test_the_simulator_agrees_with_the_gpu(name):
    (call,), backend = CASES[name].calls(), default_backend()
    on_gpu = jax.device_get(program(call, backend)(call.arrays))
    on_cpu = jax.device_put(call.arrays, jax.devices("cpu")[0])
    simulated = jax.device_get(program(call, backend, interpret=True)(on_cpu))
    assert {"out", "lse", "dq", "dk", "dv"} <= on_gpu.keys()
    for key, result in on_gpu.items():
        assert_equal_to_rounding(f"{name} {key}", result, simulated[key])


def test_arrays_on_the_gpu_are_not_simulated():
    (call,) = CASES["dense-d64"].calls()
    with pytest.raises(jax.errors.JaxRuntimeError, match="interpret=True runs on a CPU"):
        jax.device_get(program(call, default_backend(), interpret=True)(call.arrays))
