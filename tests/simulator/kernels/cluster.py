"""Runs each snippet of PTX in clusters of one-warp CTAs, between cluster barriers, and stores d.

A snippet finds its CTA's row of x in shared memory at `row`, with this lane's word at `word` and in
`own`. It has 1 KB at `spare`, and an mbarrier of one arrival at `bar`. `next` is the rank after
`rank`, cyclically; `x` and `map` are the array's address and TMA descriptor.
"""

import cutlass
from cutlass import cute

from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.shared_memory import SharedMemory

_SNIPPET_BYTES = 2048
_SYNC = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
_SETUP = """.reg .b32 lane, rank, next, cta, spare, row, bar, word, own, a, b, c, d;
.reg .b64 x, map, far; .reg .b16 all; .reg .pred first, p;
mov.b32 spare, $1; mov.b64 x, $2; mov.b64 map, $3; mov.b32 own, $4;
mov.u32 lane, %laneid; mov.u32 cta, %ctaid.x; mov.u32 rank, %cluster_ctarank;
mov.u32 a, %cluster_nctarank; add.u32 next, rank, 1; rem.u32 next, next, a;
shl.b32 a, 1, a; sub.u32 a, a, 1; cvt.u16.u32 all, a;
add.u32 row, spare, 1024; add.u32 bar, row, 128; mad.lo.u32 word, lane, 4, row;
setp.eq.u32 first, lane, 0; @first mbarrier.init.shared::cta.b64 [bar], 1;
st.shared.b32 [word], own; fence.proxy.async; fence.mbarrier_init.release.cluster;"""


@cute.jit
def launch(stream, sm_count, snippets: cutlass.Constexpr, size: cutlass.Constexpr, x, results):
    apply(snippets, x, tma.describe(x, 8), results).launch(
        grid=(x.shape[0], 1, 1),
        block=(32, 1, 1),
        cluster=(size, 1, 1),
        smem=_SNIPPET_BYTES * len(snippets),
        stream=stream,
    )


@cute.kernel
def apply(snippets: cutlass.Constexpr, x, descriptor, results):
    cta, base = cute.arch.block_idx()[0], SharedMemory.of_kernel().base
    own = ptx.load("global", ptx.address_of(x, cta) + 4 * ptx.lane(), cutlass.Int32)[0]
    shared = ptx.address_of(x), tma.Rows.of(descriptor).descriptor, own
    for index in cutlass.range_constexpr(len(snippets)):
        text = f"{{ {_SETUP} {_SYNC} {snippets[index]} {_SYNC} mov.b32 $0, d; }}"
        spare = base + index * _SNIPPET_BYTES
        results[index, cta, ptx.lane()] = ptx.asm(text, spare, *shared, results=[cutlass.Int32])[0]
