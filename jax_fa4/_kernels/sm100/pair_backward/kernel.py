"""The Blackwell backward in CTA pairs: its launch and its roles.

A pair takes a work tile, and runs each MMA together. The plan, the semaphores and the arithmetic
are those of `backward`.

    MMA           a CTA's half of A      its half of B            it receives
    S = K Q'      its keys               64 queries               its keys, all queries
    dP = V dO'    its keys               64 queries               the same
    dV += P dO    its keys               half the columns         its keys, all columns
    dK += dS Q    its keys               half the columns         the same
    dQ = dS' K    its 64 queries         half the columns         its queries, all columns

Q and dO therefore come twice, cut both ways, through one pipeline of slabs. For dQ, the CTAs swap
half of their dS.

    warps   module                  role
    0       `scheduler`             claims work tiles
    1       `loader`                loads K and V, and each block's slabs and metadata
    2       `mma`, `exchange`       sends dS to the partner; in the even CTA, issues the MMAs
    3-7     `backward.epilogue`     the writer and the drain
    8-15    `elementwise`           S to P, and dP to dS

    pipeline            a stage is                  producer        released by
    kv_pipeline         K and V, or K's columns     TMA             the last dP or dQ MMA
    slab_pipeline       a slab of Q or dO           TMA             the MMA that reads it
    metadata_pipeline   a block's metadata          the loader      elementwise
    ds_to_send          dS for the partner          elementwise
    staging_idle        the staging buffer, for dS  the writer
    ds_received         dS from the partner         a bulk copy
    odd_received        the same, in the odd CTA    its MMA warp

The other pipelines are as in `backward`. Whatever the MMAs wait for is signalled in the even CTA,
by both, and whatever they complete is signalled in both.

There are three layouts, by the room that dK and dV leave in tensor memory.

Narrow, at head dim 128: each CTA has 128 keys. Tensor memory and the order of the MMAs are as in
`backward`.

Serial, at 192/128: each CTA has 128 keys. S, dP and dQ take turns in one region, and dS replaces P
in another once dV has read it (`p_free`). The dS for the partner borrows the staging buffer:

    tensor cores    | S(t) |        | dP(t) |      | dV(t) | dK(t) | dQ(t) |         | S(t+1) |
    elementwise            | load S | P(t)         | dS(t) |
    drain                                                                  | load dQ |

Wide, at any larger size: each CTA has 64 keys. Every accumulator is folded and has columns of its
own. P and dS go through shared memory, which the dV MMA (`p_free`) and dQ (`ds_free`) release:

    tensor cores    | dV(t) | dK(t) | S(t+1) | dP(t+1) | dQ(t) | dV(t+1) | dK(t+1) | ...
    elementwise     | dS(t) |                | P(t+1)          | dS(t+1) |
"""

from __future__ import annotations

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, const_expr

from jax_fa4._kernels.common import backward_arguments
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.hardware import cta_pair, ptx, tmem
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm100.backward.contribution import CtaShare
from jax_fa4._kernels.sm100.backward.epilogue import DrainWarpgroup, GradientWriter
from jax_fa4._kernels.sm100.backward.storage import ALL_WARPS, WARPS
from jax_fa4._kernels.sm100.pair_backward import elementwise, exchange, loader, mma
from jax_fa4._kernels.sm100.pair_backward.config import CTAS, ROWS, PairConfig
from jax_fa4._kernels.sm100.pair_backward.loader import ByColumns
from jax_fa4._kernels.sm100.pair_backward.storage import PairStorage

_SCHEDULE_WARP, _LOAD_WARP, _MMA_WARP = range(3)
_DRAIN_WARPGROUP, _ELEMENTWISE_WARPGROUP = 1, 2


def launch(stream: CUstream, sm_count: Int32, *, config: PairConfig, **given: Value) -> None:
    box_rows = dict.fromkeys(["q", "k", "v", "dout", "dq"], ROWS)
    box_rows |= dict.fromkeys(["dk", "dv"], config.keys)
    dtype, memory = given["q"].element_type, SharedMemory()
    PairStorage.allocate(memory, config, dtype)
    arguments = backward_arguments.describe(given, box_rows)
    attention_pair_backward(arguments, ByColumns.describe(given, config), config, dtype).launch(
        grid=((sm_count + 1) // CTAS * CTAS, 1, 1),
        block=(32 * ALL_WARPS, 1, 1),
        cluster=(CTAS, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
    )


@cute.kernel
def attention_pair_backward(
    arguments: Arguments, by_columns: ByColumns, config: Constexpr, dtype: Constexpr
) -> None:
    memory, warp = SharedMemory.of_kernel(), ptx.warp()
    storage = PairStorage.allocate(memory, config, dtype)
    memory.initialise_barriers()
    cta_pair.sync()
    if warp == _MMA_WARP:
        ptx.elected("st.shared.b32 [$0], $1;", storage.tmem_holder + 4, memory.base)
        tmem.allocate(storage.tmem_holder, ctas=CTAS)
    cute.arch.sync_threads()
    share = CtaShare(storage.keys, config.key_width, config.value_width, CTAS)
    warpgroup = warp >> 2

    if warpgroup == 0:
        cute.arch.setmaxregister_decrease(config.registers.control)
        control(storage.for_role(), arguments, by_columns, share, warp)
    elif warpgroup == _DRAIN_WARPGROUP:
        cute.arch.setmaxregister_increase(config.registers.drain)
        own, lane = storage.for_role(), (warp & (WARPS - 1)) * 32 + ptx.lane()
        DrainWarpgroup.start(own, arguments, share, own.accumulators().of_warp(warp), lane).run()
        cta_pair.sync()
    else:
        cute.arch.setmaxregister_increase(config.registers.elementwise)
        half = warpgroup - _ELEMENTWISE_WARPGROUP
        elementwise.start(storage.for_role(), arguments, half, warp).run()
        cta_pair.sync()


@cute.jit
def control(
    storage: PairStorage, arguments: Arguments, by_columns: ByColumns, share: CtaShare, warp: Value
) -> None:
    """The roles of one warp each."""
    if warp == _SCHEDULE_WARP:
        per_key_tile = arguments.work_tiles_per_key_tile
        storage.scheduler.serve(arguments.key_table, arguments.counter, per_key_tile)
    elif warp == _LOAD_WARP:
        loader.run(storage, arguments, by_columns)
    elif warp != _MMA_WARP:
        writer = exchange.LendingWriter if const_expr(storage.config.is_serial) else GradientWriter
        writer(storage, arguments, share, storage.staging_pipeline.consumer()).run()
    elif cta_pair.rank() == cta_pair.EVEN:
        mma.start(storage).run(arguments)
    else:
        exchange.relay(storage, arguments)
    # Every role ends so: neither CTA may free tensor memory or exit while the other can reach it.
    cta_pair.sync()
    if warp == _MMA_WARP:
        tmem.free(tmem.start_of(storage.tmem_holder), ctas=CTAS)
