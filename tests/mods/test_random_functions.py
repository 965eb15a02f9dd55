"""Random score and mask functions against float64, beyond the conformance suite's own seeds.

A failure prints the functions' source.
"""

import pytest

from jax_fa4._conformance import Tier, run_case
from jax_fa4._conformance.random_mods import random_case
from tests.places import keywords


def parameters():
    for seed in range(10, 60):
        yield pytest.param(
            "xla", seed, marks=pytest.mark.verify if seed < 16 else pytest.mark.sweep
        )
    for seed in range(10, 20):
        yield pytest.param(("sm90", "sm100")[seed % 2], seed, marks=pytest.mark.sweep)


@pytest.mark.parametrize(("place", "seed"), list(parameters()))
def test_random_functions(place, seed):
    case = random_case(seed, Tier.RARE)
    verdict, options = run_case(case, **keywords(place)), case.calls()[0].options
    sources = [f"{name}: {options[name].body.text}" for name in ("score_mod", "mask_mod")]
    assert not verdict.faults, "\n".join(verdict.faults + sources)
