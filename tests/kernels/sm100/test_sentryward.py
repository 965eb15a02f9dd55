"""An independent checker proves small launches race-free under every schedule, and finds faults."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_fa4
from jax_fa4._backends import cta_pairs
from tests.kernels.sm100 import checker

pytestmark = pytest.mark.verify

PADDED_THD = {
    "cu_seqlens_q": [0, 136, 184],
    "seqused_q": [130, 40],
    "cu_seqlens_k": [0, 104, 248],
    "seqused_k": [100, 60],
}
# The shapes of q and of k and v, and the layout. Twice the blocks take several times as long.
PROBLEMS = {
    # Forward: two blocks, the second rescaling. Backward: two work tiles that sum into one dQ.
    "dense": ((1, 256, 1, 128), (1, 256, 1, 128), {}),
    # Ragged tiles and two work tiles in both passes, and a backward work tile of padding alone.
    "padded THD": ((184, 1, 64), (248, 1, 64), PADDED_THD),
    # A forward work tile whose last block reads Q from tensor memory.
    "short": ((1, 128, 1, 64), (1, 512, 1, 64), {}),
    "wide": ((1, 128, 1, 256), (1, 256, 1, 256), {}),
    "one block": ((1, 128, 1, 64), (1, 128, 1, 64), {}),
}


@functools.cache
def launches(name, pairs=None):
    *shapes, layout = PROBLEMS[name]

    def loss(q, kv):
        keywords = {"causal": True, "backend": "sm100", "interpret": True}
        return jax_fa4.attention(q, kv, kv, **layout, **keywords).sum()

    with cta_pairs.forced(pairs):
        return checker.record(jax.grad(loss), *(jnp.ones(x, jnp.bfloat16) for x in shapes))


PAIR = "sm100.pair_backward"
SLOW = [
    *itertools.product(["dense"], ["sm100.forward", "sm100.backward", PAIR]),
    *itertools.product(["short", "wide"], ["sm100.forward"]),
]


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("padded THD", "sm100.forward"),
        ("padded THD", "sm100.backward"),
        *(pytest.param(*launch, marks=pytest.mark.sweep) for launch in SLOW),
    ],
)
def test_no_schedule_races_or_hangs(name, kernel, tmp_path):
    report = checker.check(launches(name, kernel == PAIR or None)[kernel], tmp_path)
    assert report["result"] == "race_free", report["diagnostics"][:3]
    assert report["checks"]["memory"] == report["checks"]["synchronization"] == "passed"
    assert not report["warnings"]


def without_waits_for_stores(ptx):
    return ptx.replace("tcgen05.wait::st.sync.aligned;", "")


def without_the_first_wait_of_the_mma_warp(ptx):
    """That is the wait for K, or for the Q that goes with it."""
    before, after = ptx.split("tcgen05.mma", 1)
    waits = list(re.finditer(r"RETRY: mbarrier[^;]*;[^;]*;", before[: before.rindex("elect.sync")]))
    received = before.rindex("mbarrier.arrive")  # the work tile
    wait = next(x for x in waits if x.start() > received)
    return f"{before[: wait.start()]}{before[wait.end() :]}tcgen05.mma{after}"


@pytest.mark.parametrize("kernel", ["sm100.forward", "sm100.backward"])
@pytest.mark.parametrize(
    ("plant", "verdict"),
    [
        (without_waits_for_stores, "invalid_lifecycle"),  # a store may outlive the allocation
        (without_the_first_wait_of_the_mma_warp, "potential_race"),
    ],
)
def test_a_planted_fault_is_found(kernel, plant, verdict, tmp_path):
    launch = launches("one block")[kernel]
    report = checker.check(dataclasses.replace(launch, ptx=plant(launch.ptx)), tmp_path)
    assert report["result"] == verdict, report["diagnostics"][:3]


@pytest.mark.sweep
def test_an_odd_cta_that_signals_before_its_ds_has_come_is_found(tmp_path):
    """Its wait lies between its own copy and its remote arrival."""
    launch = launches("dense", True)[PAIR]
    copy, wait = r"cp\.async\.bulk\.shared::cluster\.shared::cta", r"RETRY: mbarrier[^;]*;[^;]*;"
    between, arrival = r"(?:(?!RETRY).)*?", r"mbarrier\.arrive\.shared::cluster"
    ptx, count = re.subn(rf"(?s)({copy}{between}){wait}(?={between}{arrival})", r"\1", launch.ptx)
    report = checker.check(dataclasses.replace(launch, ptx=ptx), tmp_path)
    assert count == 1 and report["checks"]["synchronization"] == "failed", report["diagnostics"][:3]
