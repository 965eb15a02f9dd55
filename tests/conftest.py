"""Settings for the whole suite: eight CPU devices, and the `gpu` marker."""

import os

# Tests start other processes on the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def gpu_marker(request):
    """Skips a `gpu` test where the kernels cannot run, and dirties its outputs where they can."""
    if request.node.get_closest_marker("gpu") is None:
        yield
        return
    from jax_fa4._runtime import dirty_outputs, local_architecture

    if local_architecture() is None:
        pytest.skip("needs a Hopper or Blackwell GPU")
    with dirty_outputs():
        yield
