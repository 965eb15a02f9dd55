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

NO_RELEASE = "release and (an )?acquire at the GPU's scope"  # after a bulk copy, or a store
# In the dQ semaphores. None of these changes a result, as the simulator's memory has one order.
BACKWARD_FAULTS = {
    "dropped release": (r"red\.release", "red.relaxed", NO_RELEASE),
    "dropped acquire": (r"ld\.acquire", "ld.relaxed", NO_RELEASE),
    "release to the CTA alone": (r"red\.release\.gpu", "red.release.cta", NO_RELEASE),
    "release before the copies land": (
        r"bulk\.wait_group 0",
        "bulk.wait_group.read 0",
        "without .read",
    ),
}
PAIR_FAULTS = {
    "no remote arrive": (
        r"mbarrier\.arrive\.shared::cluster[^;]*;",
        "fence.acq_rel.cta;",
        "deadlock",
    ),
    "no last cluster barrier": (
        r"(?s)tcgen05\.alloc.*",
        lambda match: re.sub(r"barrier\.cluster\.\w+\.aligned;", "", match[0]),
        "tensor memory|exit",
    ),
    "dropped release": BACKWARD_FAULTS["dropped release"],
}
SPLIT_KV_FAULTS = {
    "all splits in one place": (
        r"mov\.u32\s+(%\w+), %ctaid\.y;",
        r"mov.u32 \1, 0;",
        r"this write follows a write by .*\[rule global_races\]",
    ),
    "partials read early": (
        r"griddepcontrol\.wait;",
        "fence.acq_rel.cta;",
        r"\[rule grid_dependency\]",
    ),
}


def run_forward(backend):
    q = np.random.default_rng(0).normal(size=(1, 300, 1, 64)).astype(jnp.bfloat16)
    attend = jax.jit(lambda q: jax_fa4.attention(q, q, q, backend=backend, interpret=True))
    return jax.device_get(attend(q))


def plant(monkeypatch, kernel, pattern, replacement):
    simulate = _simulator.simulate

    def simulate_with_fault(*, name, ptx, **call):
        if name == kernel:
            ptx, count = re.subn(pattern, replacement, ptx)
            assert count, "the kernel no longer has the instruction"
        return simulate(name=name, ptx=ptx, **call)

    monkeypatch.setattr(_simulator, "simulate", simulate_with_fault)


@pytest.mark.parametrize(
    ("backend", "fault"),
    [*(("sm90", name) for name in FAULTS), *(("sm100", name) for name in FAULTS | SM100_FAULTS)],
)
def test_a_planted_fault_is_reported(backend, fault, monkeypatch):
    pattern, replacement, finding = (FAULTS | SM100_FAULTS)[fault]
    plant(monkeypatch, f"{backend}.forward", pattern, replacement)
    with pytest.raises(jax.errors.JaxRuntimeError, match=finding):
        run_forward(backend)


def test_an_mma_that_ends_within_a_swizzle_atom_is_an_uncalibrated_form(monkeypatch):
    pv_of_64, pv_of_48 = (str(0x08010490 | columns // 8 << 17) for columns in (64, 48))
    plant(monkeypatch, "sm100.forward", pv_of_64, pv_of_48)
    refused = pytest.raises(jax.errors.JaxRuntimeError, match="calibrated .* ending within an atom")
    with _simulator.session(relax=["uninitialised"]), refused:
        run_forward("sm100")


@pytest.mark.parametrize("fault", BACKWARD_FAULTS)
@pytest.mark.parametrize("backend", ["sm90", "sm100"])
def test_a_fault_in_the_dq_semaphores_is_reported(backend, fault, monkeypatch):
    pattern, replacement, finding = BACKWARD_FAULTS[fault]
    plant(monkeypatch, f"{backend}.backward", pattern, replacement)
    q = np.random.default_rng(0).normal(size=(1, 300, 1, 64)).astype(jnp.bfloat16)
    step = jax.grad(lambda q: jax_fa4.attention(q, q, q, backend=backend, interpret=True).sum())
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"race on .*{finding}"):
        jax.device_get(jax.jit(step)(q))


@pytest.mark.verify
@pytest.mark.parametrize("fault", PAIR_FAULTS)
def test_a_fault_in_the_pair_backward_is_reported(fault, monkeypatch):
    pattern, replacement, finding = PAIR_FAULTS[fault]
    plant(monkeypatch, "sm100.pair_backward", pattern, replacement)
    q = np.random.default_rng(0).normal(size=(1, 520, 1, 128)).astype(jnp.bfloat16)
    step = jax.grad(lambda q: jax_fa4.attention(q, q, q, backend="sm100", interpret=True).sum())
    with _simulator.session(sm_count=6), pytest.raises(jax.errors.JaxRuntimeError, match=finding):
        jax.device_get(jax.jit(step)(q))


@pytest.mark.parametrize("fault", SPLIT_KV_FAULTS)
@pytest.mark.parametrize("backend", ["sm90", "sm100"])
def test_a_fault_in_the_split_kv_partials_is_reported(backend, fault, monkeypatch):
    pattern, replacement, finding = SPLIT_KV_FAULTS[fault]
    plant(monkeypatch, f"{backend}.decode", pattern, replacement)
    k = np.random.default_rng(0).normal(size=(1, 2048, 1, 64)).astype(jnp.bfloat16)
    attend = jax.jit(lambda k: jax_fa4.attention(k[:, :1], k, k, backend=backend, interpret=True))
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"race on .*{finding}"):
        jax.device_get(attend(k))
