"""The Blackwell forward kernel: FlashAttention-4's algorithm, persistent.

A work tile is one head and two tiles of 128 queries (one, for the widest heads). An iteration takes
one block of its keys, and the iterations run on from each work tile into the next without a pause.

    warps   module        role
    0       `scheduler`   claims work tiles
    1       `loader`      loads Q, K and V
    2       `mma`         issues the MMAs: S = Q K' and O += P V
    3       `correction`  stores the output
    4-7     `correction`  rescales O when a row's maximum has moved, and normalises it at the end
    8-15    `softmax`     S to P: a warpgroup for each tile, and a thread for each row
    16-19   `widening`    with an fp8 cache, widens K and V

    pipeline          a stage is           producer           consumer
    q_pipeline        a tile's Q           TMA                Q K', until the work tile's last
    k.pipeline        a block of K         TMA, or widening   Q K'
    v.pipeline        a block of V         TMA, or widening   P V
    scale_pipeline    a block's scales     widening           softmax
    s_pipeline        a tile's S           Q K'               softmax, until S is in registers
    factor_pipeline   a tile's O factors   softmax            correction; `p_pipeline` frees it
    p_pipeline        a tile's P and O     softmax and        P V
                                           correction
    out_pipeline      a panel of output    correction         the store warp

Tensor memory holds each tile's O and P, and one S that the two tiles use in ping-pong:

    tensor cores    | Q0 K'(j) | P0 V(j-1) | Q1 K'(j) | P1 V(j-1) | Q0 K'(j+1) | P0 V(j) | ...
    tile 0                     | load S |       softmax(j)                     |
    tile 1           softmax(j-1)                     | load S |       softmax(j) ...

So a softmax has the time of four MMAs. And as P does not overwrite S, nothing depends on the order
of two MMAs with different accumulators, which the ISA leaves open.

In a work tile of at most 128 queries, the second tile's barriers go on, but without its MMAs and
its softmax. There, and with wide heads, Q K' would be bound by shared memory, so the correction
moves the first tile's Q into tensor memory.
"""

from __future__ import annotations

from dataclasses import replace

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, const_expr

from jax_fa4._kernels.common import forward_arguments
from jax_fa4._kernels.common.forward_arguments import Arguments
from jax_fa4._kernels.common.kv_source import KeyRows
from jax_fa4._kernels.hardware import ptx, tma, tmem
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm100.forward import correction, loader, mma
from jax_fa4._kernels.sm100.forward.config import TILE_ROWS, ForwardConfig
from jax_fa4._kernels.sm100.forward.softmax import SoftmaxWarpgroup
from jax_fa4._kernels.sm100.forward.storage import SOFTMAX_WARPGROUP, WARPS, Storage
from jax_fa4._kernels.sm100.forward.widening import WideningWarpgroup

_SCHEDULE_WARP, _LOAD_WARP, _MMA_WARP = range(3)
_CORRECTION_WARPGROUP = 1
_END_BARRIER = 1  # every user of tensor memory arrives here before it is freed


def launch(
    stream: CUstream, sm_count: Int32, *, config: ForwardConfig, box_rows: int, **given: Value
) -> None:
    dtypes = tuple(given[name].element_type for name in "qkv")
    memory = SharedMemory()
    storage = Storage.allocate(memory, config, *dtypes)
    arguments = forward_arguments.describe(given, TILE_ROWS, box_rows, storage.q.row_bytes)
    attention_forward(arguments, config, box_rows, dtypes).launch(
        grid=(sm_count, 1, 1),
        block=(32 * WARPS * config.warpgroups, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
    )


@cute.kernel
def attention_forward(
    arguments: Arguments, config: Constexpr, box_rows: Constexpr, dtypes: Constexpr
) -> None:
    memory = SharedMemory.of_kernel()
    storage = replace(Storage.allocate(memory, config, *dtypes), order=arguments.block_order)
    key_rows = KeyRows(box_rows, arguments.page_table, arguments.page_size)
    warp = ptx.warp()
    if warp == _MMA_WARP:
        ptx.elected("st.shared.b32 [$0], $1;", storage.base_addresses + 4, memory.base)
        tmem.allocate(storage.base_addresses)
    memory.initialise_barriers()

    warpgroup, tmem_users = warp >> 2, 32 * (1 + WARPS * (1 + config.tiles))
    if warpgroup == 0:
        cute.arch.setmaxregister_decrease(config.registers.control)
        if warp == _SCHEDULE_WARP:
            scheduler = storage.for_role().scheduler
            scheduler.serve(arguments.table, arguments.counter, arguments.lse.shape[1])
        elif warp == _LOAD_WARP:
            loader.run(storage.for_role(), arguments, key_rows)
        elif warp == _MMA_WARP:
            own = storage.for_role()
            mma.run(own)
            ptx.sync_threads(_END_BARRIER, tmem_users)
            tmem.free(own.tmem_start)
        else:
            correction.store_output(storage.for_role(), tma.Rows.of(arguments.out))
    elif warpgroup == _CORRECTION_WARPGROUP:
        cute.arch.setmaxregister_decrease(config.registers.correction)
        correction.run(storage.for_role(), warp)
        ptx.arrive_threads(_END_BARRIER, tmem_users)
    elif warpgroup < SOFTMAX_WARPGROUP + config.tiles:
        cute.arch.setmaxregister_increase(config.registers.softmax)
        SoftmaxWarpgroup(storage.for_role(), arguments, warp).run()
        ptx.arrive_threads(_END_BARRIER, tmem_users)
    elif const_expr(config.fp8):
        cute.arch.setmaxregister_decrease(config.registers.widening)
        scales = arguments.k_scale, arguments.v_scale
        WideningWarpgroup(storage.for_role(), key_rows, scales, arguments.group, warp).run()
