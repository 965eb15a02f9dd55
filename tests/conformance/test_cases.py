"""The conformance suite on every backend: plain XLA, simulated kernels, and the local GPU.

One case on one backend: pytest "tests/conformance/test_cases.py::test_case[sm90-dense-d64]"
"""

import pytest

from jax_fa4._backends.xla import passes
from jax_fa4._conformance import CASES, Case, Tier, run_case, run_cases
from tests.places import keywords

MARKS = {Tier.QUICK: (), Tier.FULL: pytest.mark.verify, Tier.RARE: pytest.mark.sweep}


def cpu_cases():
    for place in ("xla", "sm90", "sm100"):
        for case in CASES.values():
            if case.tier in MARKS:
                yield pytest.param(place, case, id=f"{place}-{case.name}", marks=MARKS[case.tier])


def assert_passed(verdict):
    assert not verdict.faults, "\n".join(verdict.faults)
    if verdict.skipped:
        pytest.skip(verdict.skipped)


@pytest.mark.parametrize(("place", "case"), list(cpu_cases()))
def test_case(place, case):
    assert_passed(run_case(case, **keywords(place)))


DENSE_CASES = ["dense-d64-f16-softcap-sinks", "dense-d128-fp8-per-head", "nan-in-a-neighbour-dense"]


@pytest.mark.parametrize("name", DENSE_CASES)
def test_xla_as_it_runs_on_an_accelerator(name, monkeypatch):
    """There the sequences of a dense batch advance together."""
    monkeypatch.setattr(passes, "_CPU", passes._ACCELERATOR._replace(block=64))
    # A `through` of its own gives each call a new program, which no other test has lowered.
    calls = [call.but(through=lambda program, x: program(x)) for call in CASES[name].calls()]
    faults = run_case(Case(name, Tier.QUICK, lambda: calls), "xla").faults
    assert not faults, "\n".join(faults)


@pytest.mark.gpu
def test_xla_on_the_gpu():
    cases = [CASES[name] for name in (*DENSE_CASES, "packed-d40-causal-ranges-gqa3")]
    assert not [fault for _, verdict in run_cases(cases, "xla") for fault in verdict.faults]


@pytest.fixture(scope="module")
def gpu_verdicts():
    """Filled by the first test, which runs all the selected cases side by side."""
    return {}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_case_on_the_gpu(name, gpu_verdicts, request):
    if not gpu_verdicts:
        items = [item for item in request.session.items if item.function is request.function]
        selected = [CASES[item.callspec.params["name"]] for item in items]
        gpu_verdicts.update({c.name: v for c, v in run_cases(selected, **keywords("gpu"))})
    assert_passed(gpu_verdicts[name])
