"""Each fault that is planted in a correct pipeline is reported, whatever the order of the warps."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._simulator import session
from tests.simulator.handwritten import finding, module_text, run
from tests.simulator.pipelines import (
    M128_N16_BF16,
    SM90,
    SM90_DESCRIPTOR,
    SM100,
    SM100_DESCRIPTOR,
    THREADS,
    changed,
    without,
)

X = np.random.default_rng(0).integers(-8, 8, (64, 64)).astype(jnp.bfloat16)
SEEDS = range(4)
OVERWRITE_A = f"tcgen05.mma.cta_group::1.kind::f16 [r62+16], q1, q1, {M128_N16_BF16:#x}, 0;"


def with_descriptor(pipeline, old, flipped_bits):
    return changed(pipeline, f"{old:#x}", f"{old ^ flipped_bits:#x}")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_sm90_pipeline_is_right_and_clean(seed):
    with session(seed=seed):
        y = run(SM90, X, threads=THREADS).view(np.float32).ravel()[:512]
    product = X[:, :16].astype(np.float32) @ X[:8, :16].astype(np.float32).T
    fragments = product.reshape(4, 2, 8, 4, 2).transpose(0, 2, 3, 1, 4)
    np.testing.assert_array_equal(y, fragments.ravel())


@pytest.mark.parametrize("seed", SEEDS)
def test_the_sm100_pipeline_is_right_and_clean(seed):
    with session(seed=seed):
        y = run(SM100, X, threads=THREADS).view(np.float32).ravel()[:1024]
    np.testing.assert_array_equal(y, np.tile(X[8:16, :16].astype(np.float32).sum(1), 128))


FAULTS = {
    "dropped full wait": (
        without(SM90, "full wait"),
        r"uninitialised read of shared memory offset 0|no wait on that phase of the copy's",
    ),
    "dropped empty wait": (
        without(SM90, "empty wait"),
        r"deadlock|race on (shared memory offset 0|the mbarrier at shared memory offset 24576)",
    ),
    "dropped arrive": (
        without(SM90, "empty arrive"),
        r"deadlock.*warps 4 \(lanes 0x1\) wait on the mbarrier at shared memory offset 24584 "
        r"\(in phase 0, with 128 of 128 arrivals and 0 bytes to come\)\s+at PTX line \d+: mbarrier",
    ),
    "too many bytes expected": (
        changed(SM90, "8192;", "8208;"),
        r"deadlock.*warps 0, 1, 2, 3 wait on .* 24576 .*0 of 1 arrivals and 16 bytes to come",
    ),
    "too few bytes expected": (changed(SM90, "8192;", "4096;"), r"wrong transaction count"),
    "dropped proxy fence": (without(SM90, "proxy fence"), r"race .* no fence.proxy.async"),
    "dropped named barrier": (
        without(SM90, "named barrier"),
        r"uninitialised read|race on shared memory",
    ),
    "dropped wgmma wait": (without(SM90, "wgmma wait"), r"race .* no wgmma.wait_group"),
    "dropped wgmma fence": (without(SM90, "wgmma fence"), r"no wgmma.fence"),
    "dropped store wait": (without(SM90, "store wait"), r"exits while a bulk store of warp 0"),
    "wrong wgmma swizzle": (with_descriptor(SM90, SM90_DESCRIPTOR, 3 << 62), r"different swizzles"),
    "unknown wgmma bit": (
        with_descriptor(SM90, SM90_DESCRIPTOR, 1 << 49),
        r"bit 49 of matrix descriptor .* is not modelled",
    ),
    "global store out of bounds": (
        changed(SM90, "[y]", "[y+6160]"),
        r"out of bounds: 2048 bytes at offset 6160 of array 1, which has 8192",
    ),
    "shared store out of bounds": (
        changed(SM90, "[r4+8192]", "[r4+30736]"),
        r"out of bounds: 16 bytes at shared memory offset 32768.*in warp 3",
    ),
    "misaligned store": (changed(SM90, "[r4+8192]", "[r4+8200]"), r"misaligned .* multiple of 16"),
    "store over an mbarrier": (
        changed(SM90, "[r4+8192]", "[r4+24576]"),
        r"race on shared memory offset 245",
    ),
    "dropped tcgen05.wait::st": (without(SM100, "store wait"), r"race .* no tcgen05.wait::st"),
    "dropped tcgen05.wait::ld": (without(SM100, "load wait"), r"race .* no tcgen05.wait::ld"),
    "dropped fence before": (without(SM100, "worker's fence"), r"no tcgen05.fence::before"),
    "dropped fence after": (without(SM100, "issuer's fence"), r"no tcgen05.fence::after"),
    "dropped ready wait": (
        without(SM100, "ready wait"),
        r"uninitialised read of tensor memory column 496|race on tensor memory column 496",
    ),
    "dropped done wait": (
        without(SM100, "done wait"),
        r"uninitialised read of tensor memory column 480|no tcgen05.commit",
    ),
    "dropped commit": (without(SM100, "commit"), r"deadlock.*offset 24600"),
    "MMA over another's operand": (
        changed(SM100, "// second MMA", OVERWRITE_A.replace("8040490", "4040490")),
        r"MMAs run in order only",
    ),
    "freed while in use": (
        without(SM100, "last barrier"),
        r"race on tensor memory|column 4\d\d is not allocated",
    ),
    "never freed": (without(SM100, "free"), r"exits without freeing tensor memory column 480"),
    "another warp's lanes": (
        changed(SM100, "warp, 0x200000", "warp, 0"),
        r"this warp reaches tensor memory lanes \d+ to \d+ only",
    ),
    "beyond the allocation": (
        changed(SM100, "[r63+16]", "[r63-4]"),
        r"tensor memory column 476 is not allocated",
    ),
    "wrong tcgen05 swizzle": (
        with_descriptor(SM100, SM100_DESCRIPTOR, 3 << 62),
        r"different swizzles",
    ),
    "unknown instruction descriptor bit": (
        with_descriptor(SM100, M128_N16_BF16, 1 << 2),
        r"bit 2 of instruction descriptor .* is not modelled",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault):
    body, pattern = FAULTS[fault]
    for seed in SEEDS:
        with session(seed=seed):
            message = finding(body, X, threads=THREADS)
        assert re.search(pattern, message, re.DOTALL), message


def test_a_race_names_both_warps_and_both_lines():
    body = without(SM90, "proxy fence")
    lines = module_text(body).splitlines()
    store, copy = (
        next(number for number, line in enumerate(lines, 1) if opcode in line)
        for opcode in ("st.shared", "cp.async.bulk.global")
    )
    message = finding(body, X, threads=THREADS)
    assert (
        "shared memory offset 8192: this read follows a write by warp 0 of CTA (0, 0, 0)" in message
    )
    assert f"earlier: PTX line {store}: st.shared.v4.b32" in message
    assert f"in warp 0 of CTA (0, 0, 0) at PTX line {copy}: @p cp.async.bulk.global" in message


def test_only_the_named_rule_is_relaxed():
    with session(relax=["tcgen05_fences"]):
        run(without(SM100, "issuer's fence"), X, threads=THREADS)
        assert "no tcgen05.wait::st" in finding(without(SM100, "store wait"), X, threads=THREADS)
