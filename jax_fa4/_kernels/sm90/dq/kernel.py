"""The Hopper kernel for dQ of a wide head: its launch, and the roles of its warps.

It is shaped like the forward, whose storage and loads it shares. A work tile is a tile of queries
and one head, whose dQ stays in registers while the blocks of keys go by. Nothing is summed in
global memory. `sm90.dkv` computes the other two gradients.

    warps      role
    0          claims work tiles
    1          loads Q and dO
    2, 3       load K, load V
    4 to 11    consumer warpgroups of 64 queries each (`consumer`)

    pipeline      filled by          emptied by
    q_pipeline    warp 1: Q and dO   the consumers, after the last block's dP
    k.ready       warp 2             the consumers, after dQ
    v.ready       warp 3             the consumers, after dP
"""

from __future__ import annotations

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32

from jax_fa4._kernels.common.block_list import BlockOrder
from jax_fa4._kernels.common.kv_source import KeyRows
from jax_fa4._kernels.common.score_hook import ScoreHook
from jax_fa4._kernels.hardware import ptx, tma, wgmma
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm90.dq.consumer import Arguments, Consumer, DqStorage
from jax_fa4._kernels.sm90.forward.config import ForwardConfig
from jax_fa4._kernels.sm90.forward.kernel import load_blocks, load_queries


def launch(stream: CUstream, sm_count: Int32, *, config: ForwardConfig, **given: Value) -> None:
    dtype, group = given["q"].element_type, given["q"].shape[1] // given["k"].shape[1]
    box_rows = {"q": config.queries, "dout": config.queries, "k": config.keys, "v": config.keys}
    given |= {name: tma.describe(given[name], rows) for name, rows in box_rows.items()}
    arguments = Arguments(hook=ScoreHook.take_from(given), group=group, **given)
    memory = SharedMemory()
    DqStorage.allocate(memory, config, dtype, BlockOrder(arguments.block_words))
    attention_dq(arguments, config, dtype).launch(
        grid=(sm_count, 1, 1),
        block=((1 + config.warpgroups) * wgmma.THREADS, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
    )


@cute.kernel
def attention_dq(arguments: Arguments, config: Constexpr, dtype: Constexpr) -> None:
    memory = SharedMemory.of_kernel()
    storage = DqStorage.allocate(memory, config, dtype, BlockOrder(arguments.block_words))
    memory.initialise_barriers()
    key_rows = KeyRows(config.keys, None, 0)

    warp = ptx.warp()
    if warp < wgmma.WARPS:
        cute.arch.setmaxregister_decrease(config.registers.producer)
        if warp == 0:
            storage.scheduler.serve(arguments.table, arguments.counter, arguments.dq.shape[1])
        elif warp == 1:
            q, dout = tma.Rows.of(arguments.q), tma.Rows.of(arguments.dout)
            load_queries(storage, [(q, storage.q), (dout, storage.dout)], arguments.group)
        elif warp == 2:
            load_blocks(storage, storage.k, key_rows, arguments.k, arguments.group)
        else:
            load_blocks(storage, storage.v, key_rows, arguments.v, arguments.group)
    else:
        cute.arch.setmaxregister_increase(config.registers.consumer)
        Consumer.start(storage, arguments, warp - wgmma.WARPS).run()
