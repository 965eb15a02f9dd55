"""Races in global memory, between CTAs and within one, in handwritten PTX."""

import re

import numpy as np
import pytest

from jax_fa4._simulator import session
from tests.simulator.handwritten import finding, initialise, only, run, wait, words
from tests.simulator.pipelines import changed

SEEDS = range(4)
FLAG, RESULT = "y+1024", "y+2048"
NO_RELEASE = "no release and acquire at the GPU's scope orders them"

STORE = "st.global.b32 [y], 7;"
STAGE = "st.shared.v4.b32 [smem], {7, 0, 0, 0}; fence.proxy.async.shared::cta;"
FINISH = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
BULK_STORE = f"{STAGE} cp.async.bulk.global.shared::cta.bulk_group [y], [smem], 16; {FINISH}"
BULK_ADD = (
    f"{STAGE} cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [y], [smem], 16; {FINISH}"
)
RELEASE = f"red.release.gpu.global.add.s32 [{FLAG}], 1;"
LOAD = f"ld.global.b32 r0, [y]; st.global.b32 [{RESULT}], r0;"
BULK_LOAD = f"""fence.proxy.async.global; mbarrier.arrive.expect_tx.shared.b64 _, [smem+64], 16;
cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [smem], [y], 16, [smem+64];
{wait("smem+64")} ld.shared.b32 r0, [smem]; st.global.b32 [{RESULT}], r0;"""


def acquire(releases=1):
    """The flag starts as poison, which is -1."""
    load = f"ld.acquire.gpu.global.s32 r0, [{FLAG}];"
    return f"{{ spin: {load} setp.lt.s32 p, r0, {releases - 1}; @p bra spin; }}"


def in_ctas(*bodies):
    """Each body in the first thread of its own CTA."""
    roles = "\n".join(only(f"eq cta, {cta}", body) for cta, body in enumerate(bodies))
    return initialise({"smem+64": 1}) + only("eq tid, 0", roles)


def by_another_warp(first, second):
    return f"{only('eq tid, 32', first)} bar.sync 0; {only('eq tid, 0', second)}"


PLAIN = in_ctas(STORE + RELEASE, acquire() + LOAD)
FENCED = in_ctas(
    STORE + "fence.acq_rel.gpu;" + RELEASE.replace("release", "relaxed"),
    acquire().replace("acquire", "relaxed") + "fence.sc.gpu;" + LOAD,
)
FROM_COPY = in_ctas(BULK_STORE + RELEASE, acquire() + LOAD)
TO_COPY = in_ctas(STORE + RELEASE, acquire() + BULK_LOAD)
SUMMED = in_ctas(BULK_STORE + RELEASE, *[acquire() + BULK_ADD + RELEASE] * 2, acquire(3) + LOAD)
THROUGH_BARRIERS = only("eq cta, 0", by_another_warp(STORE, RELEASE)) + only(
    "eq cta, 1", by_another_warp(acquire(), LOAD)
)
THERE_AND_BACK = only(
    "eq cta, 0", only("eq tid, 32", STORE + RELEASE) + only("eq tid, 0", acquire(2) + LOAD)
) + in_ctas("", acquire() + RELEASE)

ORDERED = {
    "release and acquire": (PLAIN, 7),
    "fences around relaxed accesses": (FENCED, 7),
    "from a bulk store": (FROM_COPY, 7),
    "to a bulk load": (TO_COPY, 7),
    "additions in any order": (SUMMED, 21),
    "through barriers": (THROUGH_BARRIERS, 7),
    "by way of another CTA": (THERE_AND_BACK, 7),
}
RACES = {
    "dropped release": (changed(PLAIN, "red.release", "red.relaxed"), NO_RELEASE),
    "dropped acquire": (changed(PLAIN, "ld.acquire", "ld.relaxed"), NO_RELEASE),
    "release to the CTA alone": (changed(PLAIN, "release.gpu", "release.cta"), NO_RELEASE),
    "acquire from the CTA alone": (changed(PLAIN, "acquire.gpu", "acquire.cta"), NO_RELEASE),
    "store after the release": (in_ctas(RELEASE + STORE, acquire() + LOAD), NO_RELEASE),
    "flag overwritten": (
        in_ctas(f"{STORE} {RELEASE} st.relaxed.gpu.global.b32 [{FLAG}], 5;", acquire(6) + LOAD),
        NO_RELEASE,
    ),
    "dropped first fence": (changed(FENCED, "fence.acq_rel.gpu;", ""), NO_RELEASE),
    "dropped second fence": (changed(FENCED, "fence.sc.gpu;", ""), NO_RELEASE),
    "copy only read": (changed(FROM_COPY, "wait_group", "wait_group.read"), "without .read"),
    "dropped proxy fence": (
        changed(TO_COPY, "async.global", "async.shared::cta"),
        "no fence.proxy.async for global memory",
    ),
    "sum read before an addition": (
        in_ctas(BULK_STORE + RELEASE, acquire() + BULK_ADD, acquire() + LOAD),
        "race on offset 0 of array 1",
    ),
    "dropped barrier": (changed(THROUGH_BARRIERS, "bar.sync 0;", ""), NO_RELEASE),
    "two writers": (in_ctas(STORE, STORE), "this write follows a write by warp 0 of CTA"),
    "two warps": (only("eq cta, 0", STORE), "no barrier orders them"),
}


@pytest.mark.parametrize("name", ORDERED)
def test_ordered_accesses_are_clean(name):
    body, expected = ORDERED[name]
    for seed in SEEDS:
        with session(seed=seed, sm_count=4):
            assert words(run(body, blocks=4, threads=64))[512] == expected


@pytest.mark.parametrize("name", RACES)
def test_a_race_is_reported(name):
    body, reason = RACES[name]
    for seed in SEEDS:
        with session(seed=seed, sm_count=4):
            message = finding(body, blocks=4, threads=64)
        assert reason in message and "[rule global_races]" in message, message


def test_a_cta_that_has_exited_still_races_with_the_next_on_its_sm():
    with session(sm_count=1):
        message = finding(in_ctas(STORE, LOAD), blocks=2)
    assert re.search(
        r"offset 0 of array 1: this read follows a write by warp 0 of CTA \(0,", message
    )
    assert re.search(r"earlier: PTX line \d+: st.global.b32 \[y\], 7", message)


def test_neighbouring_bytes_do_not_race():
    y = run("cvt.u64.u32 q0, cta; add.u64 q0, q0, y; st.global.u8 [q0], cta;", blocks=20)
    np.testing.assert_array_equal(y.ravel().view(np.uint8)[:20], np.arange(20))
