"""Faults that are planted in the PTX of the attention kernels themselves are reported."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4 import _simulator

# A pattern in the forward kernel, its replacement, and the finding.
FAULTS = {
    "dropped waits": (
        r"mbarrier\.try_wait\S* (\S+),[^;]*;",
        r"setp.eq.u32 \1, 0, 0;",
        "race on|uninitialised read",
    ),
    "dropped arrive": (r"mbarrier\.arrive\.(?!expect)[^;]*;", "fence.acq_rel.cta;", "deadlock"),
    "wrong transaction count": (
        r"(mbarrier\.arrive\.expect_tx[^;]*), [^,;]*;",
        r"\1, 1024;",
        "wrong transaction count",
    ),
    "dropped proxy fence": (
        r"fence\.proxy\.async[^;]*;",
        "fence.acq_rel.cta;",
        "no fence.proxy.async",
    ),
    "store out of bounds": (r"(st\.global\S*\s+\[%\w+)[^\]]*\]", r"\1+-65536]", "out of bounds"),
}
SM100_FAULTS = {
    "dropped tcgen05.wait::st": (r"tcgen05\.wait::st", "tcgen05.wait::ld", "no tcgen05.wait::st"),
}


def run_forward(backend):
    q = np.random.default_rng(0).normal(size=(1, 300, 1, 64)).astype(jnp.bfloat16)
    attend = jax.jit(lambda q: jax_fa4.attention(q, q, q, backend=backend, interpret=True))
    return jax.device_get(attend(q))


@pytest.mark.parametrize(
    ("backend", "fault"),
    [*(("sm90", name) for name in FAULTS), *(("sm100", name) for name in FAULTS | SM100_FAULTS)],
)
def test_a_planted_fault_is_reported(backend, fault, monkeypatch):
    pattern, replacement, finding = (FAULTS | SM100_FAULTS)[fault]
    simulate = _simulator.simulate

    def simulate_with_fault(*, ptx, **call):
        faulty, count = re.subn(pattern, replacement, ptx)
        assert count, "the kernel no longer has the instruction"
        return simulate(ptx=faulty, **call)

    monkeypatch.setattr(_simulator, "simulate", simulate_with_fault)
    with pytest.raises(jax.errors.JaxRuntimeError, match=finding):
        run_forward(backend)
