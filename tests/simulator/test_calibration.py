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
from tests.simulator.calibration import ALL_PEERS, PEERS

# The peers in CTA pairs take a minute to compile, so CI has only the quickest of them.
IN_CI = [*PEERS, "pair-gemm-m256"]

# Between them these reach each of our SM100 kernels. The simulator refuses an uncalibrated form
# wherever it runs, so the other tests extend the comparison to every variant, and to later kernels.
OUR_CASES = [
    "dense-d64",
    "packed-d128-causal-lse",
    "packed-paged-d64-fp8-causal-ranges",
    "decode-d64",
    "decode-d128-fp8-paged",
]


@functools.cache
def compile_peers(in_ci):
    """Fills the kernel cache from another process, as the peers patch the DSL."""
    names = [name for name in ALL_PEERS if (name in IN_CI) == in_ci]
    command = [sys.executable, "-m", "tests.simulator.calibration", *names]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


def run_peer(name):
    compile_peers(name in IN_CI)
    return jax.device_get(ALL_PEERS[name].run())


def marked(name, *others):
    return pytest.param(
        name, *others, marks=pytest.mark.verify if name in IN_CI else pytest.mark.sweep
    )


@functools.cache
def simulated(name):
    with session(relax=[*ALL_PEERS[name].breaks, "calibrated_forms"]) as report:
        results, exact = run_peer(name)
    return results, exact, report.forms


def forms_of(names):
    return set().union(*(simulated(name)[2] for name in names))


@pytest.mark.parametrize("name", list(map(marked, ALL_PEERS)))
def test_a_peer_gives_the_float64_result(name):
    results, exact, _ = simulated(name)
    for key, expected in exact.items():
        # One unit in the last place of the largest result. FA4's polynomial exp2 limits its lse.
        precision = max(float(jnp.finfo(results[key].dtype).eps), 1e-5)
        tolerance = precision * np.abs(expected).max()
        np.testing.assert_allclose(np.float64(results[key]), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "rule"),
    [marked(name, rule) for name, peer in ALL_PEERS.items() for rule in peer.breaks],
)
def test_a_rule_is_relaxed_only_for_a_peer_that_breaks_it(name, rule):
    others = [other for other in ALL_PEERS[name].breaks if other != rule]
    errors = (jax.errors.JaxRuntimeError, ValueError)
    with session(relax=others), pytest.raises(errors, match=f"rule {rule}"):
        run_peer(name)


@pytest.mark.verify
def test_the_forms_that_the_simulator_accepts_of_one_cta_are_the_peers():
    accepted = load_native().CALIBRATED_FORMS
    assert forms_of(PEERS) == {x for x in accepted if "cta_group::2" not in x and "pair" not in x}


@pytest.mark.sweep
def test_all_the_forms_that_the_simulator_accepts_are_the_peers():
    assert forms_of(ALL_PEERS) == load_native().CALIBRATED_FORMS


@pytest.mark.verify
def test_the_peers_use_every_form_that_our_kernels_use():
    with session(relax=["calibrated_forms"]) as report:
        for call in (call for name in OUR_CASES for call in CASES[name].calls()):
            jax.device_get(program(call, "sm100", interpret=True)(call.arrays))
    assert "tcgen05.mma: A in tensor memory" in report.forms
    assert report.forms - forms_of(PEERS) == set()
