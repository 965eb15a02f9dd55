"""The conformance suite on every Blackwell variant, under several schedules of the simulator."""

import pytest

from jax_fa4._backends import cta_pairs
from jax_fa4._cli.both_ways import Trial
from jax_fa4._conformance import CASES, Tier, run_case
from jax_fa4._simulator import session
from tests.kernels.sm100.test_backward import SCHEDULES


@pytest.mark.sweep
@pytest.mark.parametrize("pairs", [False, True], ids=["alone", "pairs"])
@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].tier < Tier.GPU])
def test_case(name, arch, pairs, monkeypatch):
    if Trial(name, pairs).is_redundant():
        pytest.skip("it runs the same kernels without pairs")
    monkeypatch.setenv("JAX_FA4_ARCH", arch)
    with cta_pairs.forced(pairs):
        for schedule in SCHEDULES:
            with session(**schedule):
                verdict = run_case(CASES[name], "sm100", interpret=True)
            assert not verdict.faults, "\n".join(verdict.faults)
    if verdict.skipped:
        pytest.skip(verdict.skipped)
