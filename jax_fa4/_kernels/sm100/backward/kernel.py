"""The Blackwell backward kernel: its launch and its roles.

It is persistent. A work tile is 128 keys, whose dK and dV stay in tensor memory while the blocks of
queries that see them go by (`query_blocks`). Each block also yields a contribution to a dQ. The
work tiles sum those under a semaphore (`semaphore`), so no kernel runs after this one. Keys are the
rows of S, P, dP and dS, which lets P and dS be A operands in tensor memory:

    S = K Q'     dP = V dO'     dV += P dO     dK += dS Q     dQ = dS' K

    warps   module          role
    0       `scheduler`     claims work tiles
    1       `loader`        loads K and V, and each block's Q, metadata and dO
    2       `mma`           issues the MMAs
    3       `epilogue`      the writer: copies dQ, dK and dV from the staging buffer
    4-7     `epilogue`      the drain: moves them from tensor memory to the staging buffer
    8-15    `elementwise`   S to P, and dP to dS

    pipeline            a stage is            producer        released by
    kv_pipeline         K or V                TMA             the last dQ (K) or dP (V) MMA
    q_pipeline          Q and its metadata    TMA             the dK MMA, its warp and elementwise
    dout_pipeline       dO                    TMA             the dV MMA
    s_pipeline          S                     the S MMA       elementwise, once S is in registers
    dp_pipeline         dP, then P and dS     the dP MMA      the dK MMA
    p_ready             P (a barrier)         elementwise
    ds_ready            dS (a barrier)        elementwise
    dq_pipeline         dQ                    the dQ MMA      the drain
    dkv_pipeline        dV or dK              the last block  the drain
    staging_pipeline    columns of those      the drain       the writer

S and dQ alternate in one region of tensor memory, and P and dS replace dP in another:

    tensor cores    | dP(t) |  dV(t) | S(t+1) | dK(t) | dQ(t) | dP(t+1) |  dV(t+1) | S(t+2) | ...
    elementwise     ... P(t) | dS(t)          | load S, P(t+1)           | dS(t+1)          | ...
    drain           | dQ(t-1)        |                        | dQ(t)              |

The ISA does not order MMAs with different accumulators, so one that overwrites an operand of
another has to wait for it. Here that is only dP after dK, and dQ runs during the wait.

In a ragged block, the sums for dV, dK and dQ stop at its `Extent`, past which every term is zero.

Up to head dim 96, tensor memory has room for K too. A work tile's second and later S read it there.
"""

from __future__ import annotations

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, const_expr

from jax_fa4._kernels.common import backward_arguments
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.hardware import ptx, tmem
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, whole_panel_bytes
from jax_fa4._kernels.sm100.backward import loader
from jax_fa4._kernels.sm100.backward.config import (
    CONTROL_REGISTERS,
    ELEMENTWISE_REGISTERS,
    TILE,
    BackwardConfig,
)
from jax_fa4._kernels.sm100.backward.contribution import CtaShare
from jax_fa4._kernels.sm100.backward.elementwise import ElementwiseWarpgroup, KMovingWarpgroup
from jax_fa4._kernels.sm100.backward.epilogue import DrainWarpgroup, GradientWriter
from jax_fa4._kernels.sm100.backward.mma import MmaWarp
from jax_fa4._kernels.sm100.backward.storage import ALL_WARPS, HALF, WARPS, Accumulators, Storage

_SCHEDULE_WARP, _LOAD_WARP, _MMA_WARP = range(3)
_DRAIN_WARPGROUP, _ELEMENTWISE_WARPGROUP = 1, 2


def launch(stream: CUstream, sm_count: Int32, *, config: BackwardConfig, **given: Value) -> None:
    box_rows = dict.fromkeys(["q", "k", "v", "dout", "dq", "dk", "dv"], TILE)
    arguments = backward_arguments.describe(given, box_rows, whole_panel_bytes(config.width))
    dtype, memory = given["q"].element_type, SharedMemory()
    Storage.allocate(memory, config, dtype, arguments.block_words is not None)
    attention_backward(arguments, config, dtype).launch(
        grid=(sm_count, 1, 1),
        block=(32 * ALL_WARPS, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
    )


@cute.kernel
def attention_backward(arguments: Arguments, config: Constexpr, dtype: Constexpr) -> None:
    memory = SharedMemory.of_kernel()
    storage = Storage.allocate(memory, config, dtype, arguments.block_words is not None)
    warp = ptx.warp()
    if warp == _MMA_WARP:
        tmem.allocate(storage.tmem_holder)
    memory.initialise_barriers()
    accumulators = Accumulators.at(tmem.start_of(storage.tmem_holder), config.width)
    share = CtaShare(TILE, config.width, config.width)

    warpgroup, row = warp >> 2, (warp & (WARPS - 1)) * 32 + ptx.lane()
    if warpgroup == 0:
        cute.arch.setmaxregister_decrease(CONTROL_REGISTERS)
        if warp == _SCHEDULE_WARP:
            per_key_tile = arguments.work_tiles_per_key_tile
            storage.scheduler.serve(arguments.key_table, arguments.counter, per_key_tile)
        elif warp == _LOAD_WARP:
            loader.run(storage, arguments)
        elif warp == _MMA_WARP:
            MmaWarp.start(storage, accumulators).run(arguments)
        else:
            GradientWriter(storage, arguments, share, storage.staging_pipeline.consumer()).run()
    elif warpgroup == _DRAIN_WARPGROUP:
        DrainWarpgroup.start(storage, arguments, share, accumulators.of_warp(warp), row).run()
    else:
        cute.arch.setmaxregister_increase(ELEMENTWISE_REGISTERS)
        half, metadata = warpgroup - _ELEMENTWISE_WARPGROUP, storage.q_pipeline
        place = accumulators.of_warp(warp), half, row, half * HALF
        buffers = metadata, metadata.consumer(), storage.ds.panel_slice(half, 1)
        role = KMovingWarpgroup if const_expr(config.moves_k) else ElementwiseWarpgroup
        role(storage, arguments, *place, *buffers).run()

    cute.arch.sync_threads()
    if warp == _MMA_WARP:
        tmem.free(tmem.start_of(storage.tmem_holder))
