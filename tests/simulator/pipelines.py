"""Two small, correct pipelines in handwritten PTX, for tests to plant faults in.

Both take a 64 x 64 matrix x. A comment after an instruction names it for `without`.
"""

from tests.simulator.handwritten import initialise, only, registers, wait

FULL, EMPTY, READY, DONE, ANSWER = (f"smem+{24576 + 8 * index}" for index in range(5))
SM90_DESCRIPTOR = 1 << 62 | 64 << 32  # 128-byte swizzle; 1,024 bytes between groups of 8 rows.
SM100_DESCRIPTOR = SM90_DESCRIPTOR | 1 << 46
M128_N16_BF16 = 8 << 24 | 2 << 17 | 1 << 10 | 1 << 7 | 1 << 4

LOAD = f"""mbarrier.arrive.expect_tx.shared.b64 _, [{FULL}], 8192;
cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
    [smem], [xmap, {{0, 0}}], [{FULL}];"""


def descriptor(fields):
    return f"shr.u32 r60, smem, 4; cvt.u64.u32 q1, r60; or.b64 q1, q1, {fields:#x};"


# Warp 4 loads x twice into one stage. Warps 0 to 3 compute y = x[:, :16] @ x[:8, :16].T from the
# first copy, and store it through shared memory: four floats a thread, in fragment order.
SM90_PRODUCER = f"""{LOAD}
{wait(EMPTY)} // empty wait
{LOAD}
{wait(FULL, 1)}"""

SM90_CONSUMER = f"""{wait(FULL)} // full wait
{descriptor(SM90_DESCRIPTOR)}
wgmma.fence.sync.aligned; // wgmma fence
wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {registers(0, 4)}, q1, q1, 0, 1, 1, 0, 0;
wgmma.commit_group.sync.aligned;
wgmma.wait_group.sync.aligned 0; // wgmma wait
mbarrier.arrive.shared.b64 _, [{EMPTY}]; // empty arrive
mad.lo.u32 r4, tid, 16, smem;
st.shared.v4.b32 [r4+8192], {registers(0, 4)};
fence.proxy.async.shared::cta; // proxy fence
bar.sync 1, 128; // named barrier
setp.eq.u32 p, tid, 0;
@p cp.async.bulk.global.shared::cta.bulk_group [y], [smem+8192], 2048;
cp.async.bulk.commit_group;
cp.async.bulk.wait_group.read 0; // store wait"""

SM90 = f"""{initialise({FULL: 1, EMPTY: 128})}
{only("eq tid, 128", SM90_PRODUCER)}
{only("lt warp, 4", SM90_CONSUMER)}"""

# Warps 0 to 3 store a matrix of ones, 128 x 16, in tensor memory. Warp 4 multiplies it by
# x[:16, :16].T, and the others read the result: each row of y has the sums of x[:16, :16]'s rows.
SM100_ISSUER = f"""{LOAD}
{wait(FULL)}
{wait(READY)} // ready wait
tcgen05.fence::after_thread_sync; // issuer's fence
{descriptor(SM100_DESCRIPTOR)}
tcgen05.mma.cta_group::1.kind::f16 [r62], [r62+16], q1, {M128_N16_BF16:#x}, 0;
// second MMA
tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [{DONE}]; // commit"""

SM100_WORKER = f"""mad.lo.u32 r63, warp, 0x200000, r62; // own lanes
mov.b32 r0, 0x3f803f80;
tcgen05.st.sync.aligned.32x32b.x8.b32 [r63+16], {{{", ".join(["r0"] * 8)}}};
tcgen05.wait::st.sync.aligned; // store wait
tcgen05.fence::before_thread_sync; // worker's fence
mbarrier.arrive.shared.b64 _, [{READY}];
{wait(DONE)} // done wait
tcgen05.fence::after_thread_sync;
tcgen05.ld.sync.aligned.32x32b.x16.b32 {registers(0, 16)}, [r63];
tcgen05.wait::ld.sync.aligned; // load wait
tcgen05.fence::before_thread_sync;
mad.wide.u32 q0, tid, 32, y;
st.global.v8.b32 [q0], {registers(8, 8)};"""

ALLOCATE = f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [{ANSWER}], 32;"

SM100 = f"""{only("eq warp, 4", ALLOCATE)}
{initialise({FULL: 1, READY: 128, DONE: 1})}
ld.shared.b32 r62, [{ANSWER}];
{only("eq tid, 128", SM100_ISSUER)}
{only("lt warp, 4", SM100_WORKER)}
bar.sync 0; // last barrier
setp.eq.u32 p, warp, 4;
@p tcgen05.dealloc.cta_group::1.sync.aligned.b32 r62, 32; // free"""

THREADS = 160


def without(pipeline, name):
    kept = [line for line in pipeline.splitlines() if not line.endswith(f"// {name}")]
    assert len(kept) == len(pipeline.splitlines()) - 1
    return "\n".join(kept)


def changed(pipeline, old, new):
    assert old in pipeline
    return pipeline.replace(old, new, 1)
