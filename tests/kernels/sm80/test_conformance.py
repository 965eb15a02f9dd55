"""The conformance suite on `sm80`: a sample in CI, all of it in `sweep`, and on any GPU."""

import itertools

import jax.numpy as jnp
import pytest

from jax_fa4._conformance import CASES, Tier, run_case, run_cases
from jax_fa4._simulator import session
from tests.conformance.test_cases import assert_passed
from tests.kernels.sm100.test_backward import SCHEDULES

# With 163 KB of shared memory; with 99 KB; and with an instruction for fp8 too.
ARCHITECTURES = ["sm_80", "sm_86", "sm_89"]
# Each compiles kernels, so there are few, and each has many features.
QUICK = {
    "packed-d128-causal-lse": "sm_80",
    "decode-d128-fp8-paged": "sm_80",
}
SAMPLE = QUICK | {
    "dense-d128-deterministic": "sm_80",
    "mods-dense-d64-f16-softcap-sinks-non-additive-positions": "sm_86",
    "mods-cache-d64-fp8-nan-and-infinity-id-pairs": "sm_89",
    "packed-paged-d256-f16-fp8-softcap-sinks": "sm_86",
    "float32-dense-d512-500-bias-lse": "sm_86",
    "float32-decode-d128-paged": "sm_80",
    "serving-freed-in-a-prompt": "sm_80",
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.verify) for x in SAMPLE]
)
def test_sample(name, monkeypatch):
    monkeypatch.setenv("JAX_FA4_ARCH", SAMPLE[name])
    with session(seed=1):
        verdict = run_case(CASES[name], "sm80", interpret=True)
    assert not (verdict.faults or verdict.skipped), verdict


def test_the_sample_has_each_dtype_in_each_kernel():
    met = set()
    for call in (call for name in SAMPLE for call in CASES[name].calls()):
        kind = "fp8" if call.arrays["k"].dtype.itemsize == 1 else call.arrays["q"].dtype
        is_step = call.arrays["q"].ndim == 4 and call.arrays["q"].shape[1] <= 16
        met.add((kind, "decode" if is_step else "forward"))
        met |= {(kind, "backward")} if "dq" in call.result_names else set()
    bf16, f16, f32 = map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))
    wanted = itertools.product([bf16, f16, f32, "fp8"], ["forward", "backward"])
    assert met >= {*wanted, (f32, "decode"), ("fp8", "decode")}


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].tier < Tier.GPU])
@pytest.mark.parametrize(("arch", "schedule"), list(zip(ARCHITECTURES, SCHEDULES, strict=True)))
def test_case(arch, schedule, name, monkeypatch):
    monkeypatch.setenv("JAX_FA4_ARCH", arch)
    with session(**schedule):
        assert_passed(run_case(CASES[name], "sm80", interpret=True))


@pytest.mark.gpu
def test_every_case_on_the_gpu():
    verdicts = run_cases([case for case in CASES.values() if case.tier < Tier.GPU], "sm80")
    assert not {case.name: verdict.faults for case, verdict in verdicts if verdict.faults}
