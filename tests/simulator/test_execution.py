"""Control flow, memory, barriers and clusters, in handwritten PTX."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._simulator import session
from tests.simulator.handwritten import (
    CLUSTER_SYNC,
    STORE_R0,
    finding,
    initialise,
    only,
    registers,
    run,
    wait,
    words,
)

RAMP = (np.arange(64 * 64) % 251).reshape(64, 64).astype(jnp.bfloat16)
BARRIER = "smem+16384"
TMA_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
FINISH_STORE = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"


def test_lanes_that_part_meet_again_at_a_shuffle():
    body = f"""mov.u32 r0, 0; mov.u32 r1, 0; bra test;
    joined: shfl.sync.bfly.b32 r0, r0, 1, 31, -1; {STORE_R0} ret;
    more: add.u32 r1, r1, 1; add.u32 r0, r0, r1;
    test: setp.lt.u32 p, r1, tid; @p bra more; bra joined;"""
    neighbour = np.arange(32) ^ 1
    np.testing.assert_array_equal(words(run(body))[:32], neighbour * (neighbour + 1) // 2)


def test_an_indexed_branch_sends_each_lane_its_own_way():
    body = f"""table: .branchtargets even, odd; and.b32 r1, tid, 1; brx.idx r1, table;
    even: mov.u32 r0, 10; bra end; odd: mov.u32 r0, 11; end: {STORE_R0}"""
    np.testing.assert_array_equal(words(run(body))[:32], [10, 11] * 16)


def test_unwritten_memory_is_nan():
    with session(relax=["uninitialised"]):
        y = run(f"ld.shared.b32 r0, [smem]; {STORE_R0}")
    assert np.isnan(y.astype(np.float32)).all()


def test_each_thread_has_its_own_local_memory():
    body = f""".local .align 4 .b8 depot[8]; st.local.u32 [depot+4], tid;
    cvta.local.u64 q1, depot; ld.s8 r0, [q1+4]; {STORE_R0}"""
    np.testing.assert_array_equal(words(run(body, threads=200))[:200], np.arange(200).astype("i1"))


def test_warps_may_write_different_bytes_of_a_word():
    body = f"""add.u32 r1, smem, warp; @elected st.shared.u8 [r1], warp; bar.sync 0;
    ld.shared.u32 r0, [smem]; {STORE_R0}"""
    assert words(run(body, threads=128))[0] == 0x03020100


def test_atomics_do_not_race_with_each_other():
    body = f"""{only("eq tid, 0", "st.shared.u32 [smem], 0;")} bar.sync 0;
    atom.shared.add.u32 r0, [smem], 1; {STORE_R0}"""
    assert sorted(words(run(body, threads=96))[:96]) == list(range(96))


def test_a_barrier_reduction_counts_every_warp():
    body = f"setp.lt.u32 p, tid, 70; barrier.red.popc.aligned.u32 r0, 3, 96, p; {STORE_R0}"
    assert set(words(run(body, threads=96))[:96]) == {70}


def test_cp_async_fills_what_it_does_not_read_with_zeros():
    body = f"""mad.lo.u32 r1, tid, 4, smem; mad.wide.u32 q1, tid, 4, x;
    cp.async.ca.shared.global [r1], [q1], 4, 2; cp.async.commit_group; cp.async.wait_group KEEP;
    ld.shared.b32 r0, [r1]; {STORE_R0}"""
    y = run(body.replace("KEEP", "0"), RAMP)
    np.testing.assert_array_equal(y[0], RAMP[0] * (np.arange(64) % 2 == 0))
    assert "no cp.async wait" in finding(body.replace("KEEP", "1"))


def test_mma_sync_multiplies_what_ldmatrix_loads():
    body = f"""mad.lo.u32 r1, tid, 16, smem; mad.wide.u32 q1, tid, 16, x;
    ld.global.v4.b32 {registers(4, 4)}, [q1]; st.shared.v4.b32 [r1], {registers(4, 4)};
    ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers(4, 4)}, [r1];
    ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {registers(8, 2)}, [r1];
    mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {registers(12, 4)}, {registers(4, 4)},
        {registers(8, 2)}, {{1.0, 1.0, 1.0, 1.0}};
    mad.wide.u32 q0, tid, 16, y; st.global.v4.b32 [q0], {registers(12, 4)};"""
    left, right = RAMP[:4].astype(np.float32).reshape(2, 16, 8)
    product = np.hstack([left, right]) @ left + 1
    y = run(body, RAMP).view(np.float32).ravel()[:128]
    np.testing.assert_array_equal(
        y.reshape(8, 4, 2, 2).transpose(2, 0, 1, 3).reshape(16, 8), product
    )


def copy_tile(load_at, store_at, store="cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"):
    copy = f"""mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], 8192;
    {TMA_LOAD} [smem], [xmap, {{{load_at}}}], [{BARRIER}]; {wait(BARRIER)}
    {store} [ymap, {{{store_at}}}], [smem]; {FINISH_STORE}"""
    return initialise({BARRIER: 1}) + only("eq tid, 0", copy)


def test_tma_loads_zeros_from_outside_the_tensor():
    y = run(copy_tile("-8, 40", "0, 0"), RAMP)
    np.testing.assert_array_equal(y, np.pad(RAMP[40:, :56], ((0, 40), (8, 0))))


def test_a_clipped_load_needs_the_start_of_its_tensor_to_exist():
    """The rows that it copies are in the array, and the first 128 KB of the tensor are not."""
    np.testing.assert_array_equal(run(copy_tile("0, 0", "0, 0"), RAMP, x_shape=(2048, 64)), RAMP)
    message = finding(copy_tile("0, -8", "0, 0"), RAMP, x_shape=(2048, 64))
    assert "a clipped TMA load may read the 131072 bytes from its descriptor's base" in message


def test_tma_stores_nothing_outside_the_tensor():
    y = run(copy_tile("0, 0", "16, 60"), RAMP).astype(np.float32)
    expected = np.pad(RAMP[:4, :48].astype(np.float32), ((60, 0), (16, 0)), constant_values=np.nan)
    np.testing.assert_array_equal(y, expected)


def test_a_tma_reduction_adds_in_the_tensors_type():
    add = "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [ymap, {0, 0}], [smem];"
    y = run(copy_tile("0, 0", "0, 0") + only("eq tid, 0", add + FINISH_STORE), RAMP)
    np.testing.assert_array_equal(y, 2 * RAMP)


def multicast(ending):
    load = f"{TMA_LOAD}.multicast::cluster [smem], [xmap, {{0, 0}}], [{BARRIER}], 3;"
    store = f"""shl.b32 r1, cta, 6;
    cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [ymap, {{0, r1}}], [smem];
    {FINISH_STORE}"""
    return f"""{initialise({BARRIER: 1, "smem+16392": 1})} {CLUSTER_SYNC}
    @elected mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], 8192;
    mov.u32 r2, %cluster_ctarank; or.b32 r3, r2, tid; {only("eq r3, 0", load)}
    {wait(BARRIER)} {only("eq tid, 0", store)}
    xor.b32 r2, r2, 1; mapa.shared::cluster.u32 r3, smem, r2;
    @elected mbarrier.arrive.shared::cluster.b64 _, [r3+16392]; {ending}"""


def test_a_multicast_reaches_every_block_of_the_cluster():
    y = run(multicast(wait("smem+16392")), RAMP, y_shape=(256, 64), blocks=4, cluster=2)
    np.testing.assert_array_equal(y, np.tile(RAMP, (4, 1)))


def test_a_block_may_not_exit_while_its_peer_can_reach_it():
    message = finding(multicast(""), blocks=2, cluster=2)
    assert re.search("which has exited|may still use its shared memory", message)


# The last block publishes 0, and each block waits for the one after it and counts up.
CHAIN = only(
    "eq tid, 0",
    """mov.u32 r1, %nctaid.x; sub.u32 r1, r1, cta; sub.u32 r1, r1, 2;
    spin: ld.acquire.gpu.global.s32 r0, [y]; setp.ne.s32 p, r0, r1; @p bra spin;
    red.release.gpu.global.add.s32 [y], 1;""",
)


def test_blocks_that_wait_on_each_other_make_progress():
    with session(sm_count=5):
        assert words(run(CHAIN, blocks=5))[0] == 4


def test_waiting_on_a_block_that_has_no_sm_is_a_deadlock():
    with session(sm_count=4):
        message = finding(CHAIN, blocks=5)
    assert "deadlock" in message and "spin on offset 0 of array 1" in message


def test_release_and_acquire_order_shared_memory():
    publish = "st.shared.u32 [smem+4], 7; st.ORDER.cta.shared.u32 [smem], 1;"
    receive = f"""spin: ld.acquire.cta.shared.u32 r1, [smem]; setp.eq.u32 p, r1, 0; @p bra spin;
    ld.shared.u32 r0, [smem+4]; {STORE_R0}"""
    body = f"""{only("eq tid, 0", "st.shared.u32 [smem], 0;")} bar.sync 0;
    {only("eq tid, 32", publish)} {only("eq tid, 0", receive)}"""
    assert words(run(body.replace("ORDER", "release"), threads=64))[0] == 7
    assert "race on shared memory offset 4" in finding(body.replace("ORDER", "relaxed"), threads=64)


def register_split(fewer, more):
    return only("lt warp, 4", f"setmaxnreg.dec.sync.aligned.u32 {fewer};") + only(
        "ge warp, 4", f"setmaxnreg.inc.sync.aligned.u32 {more}; mov.u32 r0, 1; {STORE_R0}"
    )


def test_registers_that_are_given_up_can_be_taken():
    assert set(words(run(register_split(24, 240), threads=384))[128:384]) == {1}


def test_a_dependent_launch_waits_before_it_reads():
    read = f"ld.global.b32 r0, [x]; {STORE_R0}"
    assert words(run(f"griddepcontrol.wait; {read}", dependent=True))[0] == 0
    assert "no griddepcontrol.wait" in finding(read, dependent=True)


def test_printf_prints_from_each_thread(capfd):
    text = ", ".join(map(str, b"%d: %.1f%%\n\0"))
    call = """.local .align 8 .b8 values[16]; st.local.u32 [values], tid;
    cvt.f64.f32 q1, 2.5; st.local.f64 [values+8], q1; cvta.local.u64 q1, values;
    { .param .b64 a; .param .b64 b; .param .b32 c;
      st.param.b64 [a], format; st.param.b64 [b], q1; call.uni (c), vprintf, (a, b); }"""
    run(only("lt tid, 2", call), module=f".global .align 1 .b8 format[12] = {{{text}}};")
    assert capfd.readouterr().out == "0: 2.5%\n1: 2.5%\n"


ARRIVE = f"@elected mbarrier.arrive.shared.b64 _, [{BARRIER}];"

FINDINGS = {
    "a register budget": (register_split(32, 240), 384, "72 more registers.*budget is exceeded"),
    "a warpgroup that disagrees": (
        "".join(
            only(f"eq warp, {w}", f"setmaxnreg.dec.sync.aligned.u32 {24 + 8 * w};") for w in (0, 1)
        ),
        128,
        "asks for 32 registers, and another of its warpgroup for 24",
    ),
    "a write to an input": ("st.global.u32 [x], 0;", 32, "write to array 0, an input"),
    "a read before an array": ("ld.global.u32 r0, [x+-4];", 32, "at offset -4 of array 0"),
    "a null pointer": ("ld.global.u32 r0, [0];", 32, "global address 0x0 is in no array"),
    "two writers": ("st.shared.u32 [smem], warp;", 64, "this write follows a write by warp 0"),
    "a missing warp": ("bar.sync 1, 96;", 64, "named barrier 1, where 64 of 96 threads"),
    "different counts": (
        "mad.lo.u32 r0, warp, 32, 64; bar.sync 1, r0;",
        96,
        "counts 96 threads on named barrier 1",
    ),
    "a divergent barrier": (
        "@elected bra apart; bar.sync 0; ret; apart: bar.sync 0;",
        32,
        r"\(lanes 0x1\) wait for the other lanes",
    ),
    "an endless loop": ("again: bra again;", 32, "loop without any effect"),
    "an mbarrier used early": (
        only("eq tid, 0", f"mbarrier.init.shared.b64 [{BARRIER}], 2;") + ARRIVE,
        64,
        "race on shared memory offset 16384",
    ),
    "an mbarrier never set up": (ARRIVE, 32, "no mbarrier has been initialised"),
    "a phase that can be missed": (
        initialise({BARRIER: 1})
        + only("eq warp, 0", f"{ARRIVE} nanosleep.u32 1; nanosleep.u32 1; {ARRIVE}")
        + only("eq warp, 1", wait(BARRIER)),
        64,
        "could miss it",
    ),
    "an arrival that can come a phase early": (
        initialise({BARRIER: 2})
        + only("eq warp, 0", f"{ARRIVE} nanosleep.u32 1; {ARRIVE}")
        + only("eq warp, 1", ARRIVE),
        64,
        "could count towards the phase before",
    ),
    "a wait that skips phases": (
        initialise({BARRIER: 1})
        + only("eq warp, 0", f"{ARRIVE} {wait(BARRIER)} {ARRIVE}")
        + only("eq warp, 1", "nanosleep.u32 1;" + wait(BARRIER, 1)),
        64,
        "could pass two phases early",
    ),
    "a copy over unfenced reads": (
        "st.shared.u32 [smem], 0; fence.proxy.async; ld.shared.u32 r0, [smem];"
        + copy_tile("0, 0", "0, 0"),
        32,
        "this write follows a read .* no fence.proxy.async",
    ),
    "a negative store": (copy_tile("0, 0", "0, -1"), 32, "cannot start at coordinate -1"),
    "a misaligned box": (copy_tile("4, 0", "0, 0"), 32, "cannot start at inner coordinate 4"),
    "a trap": ("trap;", 32, "the kernel trapped"),
    "too many threads": ("ret;", 1056, r"cannot launch blocks of \(1056, 1, 1\)"),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_finding(name):
    body, threads, pattern = FINDINGS[name]
    message = finding(body, threads=threads)
    assert re.search(pattern, message, re.DOTALL), message
