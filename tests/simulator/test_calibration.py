"""The simulator against SM100 kernels that we did not write, and that others run on hardware."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._conformance import CASES, program
from jax_fa4._simulator import session
from jax_fa4._simulator.extension import load_native
from tests.simulator.calibration import PEERS

pytestmark = pytest.mark.verify

# Between them these reach each of our SM100 kernels. The simulator refuses an uncalibrated form
# wherever it runs, so the other tests extend the comparison to every variant, and to later kernels.
OUR_CASES = [
    "dense-d64",
    "packed-d128-causal-lse",
    "packed-paged-d64-fp8-causal-ranges",
    "decode-d64",
    "decode-d128-fp8-paged",
]


@pytest.fixture(scope="module")
def compiled_peers():
    """Fills the kernel cache from another process, as the peers patch the DSL."""
    command = [sys.executable, "-m", "tests.simulator.calibration"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


@functools.cache
def simulated(name):
    with session(relax=[*PEERS[name].breaks, "calibrated_forms"]) as report:
        results, exact = jax.device_get(PEERS[name].run())
    return results, exact, report.forms


def peers_forms():
    return set().union(*(simulated(name)[2] for name in PEERS))


@pytest.mark.parametrize("name", PEERS)
def test_a_peer_gives_the_float64_result(compiled_peers, name):
    results, exact, _ = simulated(name)
    for key, expected in exact.items():
        # One unit in the last place of the largest result. FA4's polynomial exp2 limits its lse.
        precision = max(float(jnp.finfo(results[key].dtype).eps), 1e-5)
        tolerance = precision * np.abs(expected).max()
        np.testing.assert_allclose(np.float64(results[key]), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "rule"), [(name, rule) for name, peer in PEERS.items() for rule in peer.breaks]
)
def test_a_rule_is_relaxed_only_for_a_peer_that_breaks_it(compiled_peers, name, rule):
    others = [other for other in PEERS[name].breaks if other != rule]
    errors = (jax.errors.JaxRuntimeError, ValueError)
    with session(relax=others), pytest.raises(errors, match=f"rule {rule}"):
        jax.device_get(PEERS[name].run())


def test_the_forms_that_the_simulator_accepts_are_the_peers(compiled_peers):
    assert peers_forms() == load_native().CALIBRATED_FORMS


def test_the_peers_use_every_form_that_our_kernels_use(compiled_peers):
    with session(relax=["calibrated_forms"]) as report:
        for call in (call for name in OUR_CASES for call in CASES[name].calls()):
            jax.device_get(program(call, "sm100", interpret=True)(call.arrays))
    assert "tcgen05.mma: A in tensor memory" in report.forms
    assert report.forms - peers_forms() == set()
