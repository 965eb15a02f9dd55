"""The conformance suite on every backend: plain XLA, simulated kernels, and the local GPU.

One case on one backend: pytest "tests/attention/test_conformance.py::test_case[sm90-dense-d64]"
"""

import pytest

from jax_fa4._conformance import CASES, Tier, run_case, run_cases
from tests.attention.backends import keywords


def cpu_cases():
    for place in ("xla", "sm90", "sm100"):
        for case in CASES.values():
            if case.tier <= Tier.FULL:
                marks = () if case.tier is Tier.QUICK else pytest.mark.verify
                yield pytest.param(place, case, id=f"{place}-{case.name}", marks=marks)


@pytest.mark.parametrize(("place", "case"), list(cpu_cases()))
def test_case(place, case):
    faults = run_case(case, **keywords(place)).faults
    assert not faults, "\n".join(faults)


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
    assert not gpu_verdicts[name].faults, "\n".join(gpu_verdicts[name].faults)
