"""A correct pipeline of a CTA pair in handwritten PTX, and faults planted in it."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._simulator import session
from tests.simulator.handwritten import (
    CLUSTER_SYNC,
    finding,
    initialise,
    only,
    registers,
    run,
    wait,
)
from tests.simulator.pipelines import (
    ANSWER,
    DONE,
    FULL,
    M128_N16_BF16,
    READY,
    SM100_DESCRIPTOR,
    THREADS,
    changed,
    descriptor,
    without,
)

X = np.random.default_rng(0).integers(-8, 8, (64, 64)).astype(jnp.bfloat16)
SEEDS = range(4)
LAUNCH = {"threads": THREADS, "blocks": 2, "cluster": 2, "y_shape": (128, 64)}
M256_N16_BF16 = M128_N16_BF16 + (8 << 24)
EVEN_FULL, EVEN_READY = (name.replace("smem", "r61") for name in (FULL, READY))

# Each CTA loads eight rows of x as its half of B, and fills its 128 rows of A with its rank + 1.
# The even one multiplies. A row of y is then that number times the sums of x[:16, :16]'s rows.
LOADER = f"""shl.b32 r1, cta, 3;
cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2
    [smem], [xmap, {{0, r1}}], [{EVEN_FULL}];"""

ISSUER = f"""mbarrier.arrive.expect_tx.shared.b64 _, [{FULL}], 16384;
{wait(FULL)}
{wait(READY)}
tcgen05.fence::after_thread_sync;
{descriptor(SM100_DESCRIPTOR)}
tcgen05.mma.cta_group::2.kind::f16 [r62], [r62+16], q1, {M256_N16_BF16:#x}, 0;
tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64
    [{DONE}], 3;"""

REMOTE_ARRIVE = f"mbarrier.arrive.shared::cluster.b64 _, [{EVEN_READY}];"

WORKER = f"""mad.lo.u32 r63, warp, 0x200000, r62;
mad.lo.u32 r0, cta, 0x00800080, 0x3f803f80;
tcgen05.st.sync.aligned.32x32b.x8.b32 [r63+16], {{{", ".join(["r0"] * 8)}}};
tcgen05.wait::st.sync.aligned;
tcgen05.fence::before_thread_sync;
{REMOTE_ARRIVE}
{wait(DONE)}
tcgen05.fence::after_thread_sync;
tcgen05.ld.sync.aligned.32x32b.x16.b32 {registers(0, 16)}, [r63];
tcgen05.wait::ld.sync.aligned;
tcgen05.fence::before_thread_sync;
mad.lo.u32 r16, cta, 128, tid; mad.wide.u32 q0, r16, 64, y;
st.global.v8.b32 [q0], {registers(0, 8)}; st.global.v8.b32 [q0+32], {registers(8, 8)};"""

ALLOCATE = only(
    "eq warp, 4", f"tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [{ANSWER}], 32;"
)
FREE = only("eq warp, 4", "tcgen05.dealloc.cta_group::2.sync.aligned.b32 r62, 32;")
ENDING = f"{CLUSTER_SYNC}\n{FREE}"

PAIR = f"""{ALLOCATE}
{initialise({FULL: 1, READY: 256, DONE: 1})}
{CLUSTER_SYNC} // first barrier
ld.shared.b32 r62, [{ANSWER}]; mapa.shared::cluster.u32 r61, smem, 0;
{only("eq tid, 128", LOADER + only("eq cta, 0", ISSUER))}
{only("lt warp, 4", WORKER)}
{ENDING}"""

EVEN_ARRIVES = changed(PAIR, REMOTE_ARRIVE, only("eq cta, 0", REMOTE_ARRIVE))

# The odd CTA's words, read by the even one or copied to it. Nothing keeps the odd CTA from exiting.
SHARE = f"""{initialise({FULL: 1})} {only("eq tid, 0", "st.shared.v4.b32 [smem], {1, 2, 3, 4};")}
fence.proxy.async; {CLUSTER_SYNC}
xor.b32 r1, cta, 1; mapa.shared::cluster.u32 r61, smem, r1;"""
REMOTE_READ = SHARE + only("eq cta, 0", "ld.shared::cluster.b32 r0, [r61];")
COPY = f"""cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes
    [r61+16], [smem], 16, [{EVEN_FULL}];"""
RECEIVE = f"mbarrier.arrive.expect_tx.shared.b64 _, [{FULL}], 16; {wait(FULL)}"
REMOTE_COPY = SHARE + only("eq tid, 0", only("eq cta, 1", COPY) + only("eq cta, 0", RECEIVE))


@pytest.mark.parametrize("seed", SEEDS)
def test_each_cta_gets_its_own_rows_with_the_columns_of_both(seed):
    with session(seed=seed):
        y = run(PAIR, X, **LAUNCH).view(np.float32).reshape(256, 16)
    sums = X[:16, :16].astype(np.float32).sum(1)
    np.testing.assert_array_equal(y, np.outer(np.repeat([1, 2], 128), sums))


@pytest.mark.parametrize("body", [REMOTE_READ, REMOTE_COPY], ids=["read", "copy"])
def test_a_cta_outlives_what_its_partner_takes_from_its_shared_memory(body):
    for seed in SEEDS:
        with session(seed=seed):
            run(body + CLUSTER_SYNC, **LAUNCH)
            message = finding(body, **LAUNCH)
        pattern = r"CTA \(1, 0, 0\)(, which has exited| exits while .* may still use its shared)"
        assert re.search(pattern, message), message


FAULTS = {
    "missing remote arrive": (
        EVEN_ARRIVES,
        r"deadlock.*offset 24592 \(in phase 0, with 128 of 256 arrivals",
    ),
    "remote arrive not counted": (
        changed(EVEN_ARRIVES, "], 256;", "], 128;"),
        r"(uninitialised read of|race on) tensor memory column 496",
    ),
    "commit to one CTA": (
        changed(PAIR, f"[{DONE}], 3;", f"[{DONE}], 1;"),
        r"deadlock.*CTA \(1, 0, 0\):.*warps 0, 1, 2, 3 wait on .* offset 24600",
    ),
    "one CTA's bytes expected": (
        changed(PAIR, "16384;", "8192;"),
        r"race on|uninitialised read|wrong transaction count|deadlock.* -8192 bytes to come",
    ),
    "copy that signals the partner alone": (
        changed(PAIR, "bytes.cta_group::2", "bytes"),
        r"a copy and its mbarrier must be in the same block",
    ),
    "no first barrier": (
        without(PAIR, "first barrier"),
        r"no mbarrier has been initialised|may not have started",
    ),
    "freed before the partner has finished": (
        changed(PAIR, ENDING, f"bar.sync 0;\n{FREE}"),
        r"race on tensor memory column 48\d",
    ),
    "freed on both sides of a barrier": (
        changed(
            PAIR,
            ENDING,
            f"{CLUSTER_SYNC} {only('eq cta, 1', FREE)} {CLUSTER_SYNC} {only('eq cta, 0', FREE)}",
        ),
        r"deadlock.*warps 4 wait for a warp of the other CTA of their pair",
    ),
    "allocated by one CTA": (
        changed(PAIR, ALLOCATE, only("eq cta, 0", ALLOCATE)),
        r"deadlock.*wait for a warp of the other CTA of their pair",
    ),
    "allocations of two sizes": (
        "mad.lo.u32 r1, cta, 32, 32;" + changed(PAIR, f"[{ANSWER}], 32", f"[{ANSWER}], r1"),
        r"does not match what warp 4 of CTA",
    ),
    "two kinds of group": (
        changed(PAIR, "commit.cta_group::2", "commit.cta_group::1"),
        r"has used .cta_group::2, and may not use another",
    ),
    "a shape of one CTA": (
        changed(PAIR, f"{M256_N16_BF16:#x}", f"{M256_N16_BF16 - (12 << 24):#x}"),
        r"no MMA of shape 64 x 16 with .cta_group::2",
    ),
    "wait on the partner's mbarrier": (
        changed(PAIR, wait(DONE), wait(EVEN_READY).replace("shared", "shared::cluster")),
        r"cannot wait on an mbarrier of CTA \(0, 0, 0\)",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault):
    body, pattern = FAULTS[fault]
    for seed in SEEDS:
        with session(seed=seed):
            message = finding(body, X, **LAUNCH)
        assert re.search(pattern, message, re.DOTALL), message


def test_a_cluster_of_one_has_no_pair():
    assert "cannot be divided into CTA pairs" in finding(PAIR, X, threads=THREADS)
