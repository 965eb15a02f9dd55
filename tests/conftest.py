"""Settings for the whole suite: eight CPU devices, strict flags, and what a machine skips."""

import contextlib
import os

# Tests start other processes on the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from jax_fa4._core.jax_flags import default_promotion
from jax_fa4._simulator.extension import UnsupportedProcessorError, processor_is_supported

NO_SIMULATOR = "needs the simulator, which runs only on x86-64 with AVX2"

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture(autouse=True)
def gpu_marker(request):
    """Skips a `gpu` test where the kernels cannot run, and dirties its outputs where they can."""
    if request.node.get_closest_marker("gpu") is None:
        yield
        return
    from jax_fa4._backends.choice import local_architecture
    from jax_fa4._runtime import dirty_outputs

    if local_architecture() is None:
        pytest.skip("needs an NVIDIA GPU that has kernels")
    with dirty_outputs():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Lifts both bans for a `broadcasts` test, and for the fixtures that are set up with it."""
    with default_promotion() if item.get_closest_marker("broadcasts") else contextlib.nullcontext():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Skips a test that reached for the simulator on a processor that cannot run it.

    The error is known by its text, which also survives XLA's compiler and a subprocess's output.
    """
    report = yield
    if not report.failed or processor_is_supported():
        return report
    output = report.longreprtext + report.capstdout + report.capstderr
    if UnsupportedProcessorError.MESSAGE in output:
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] + 1, NO_SIMULATOR)
    return report


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", ())
    if count := sum(NO_SIMULATOR in report.longreprtext for report in skipped):
        terminalreporter.write_line(f"Skipped {count} tests: each {NO_SIMULATOR}.", yellow=True)
