"""The Blackwell forward's MMA warp. `kernel` has a picture of the order of the MMAs."""

from __future__ import annotations

import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr

from jax_fa4._kernels.hardware import tcgen05, tmem
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.sm100.forward.storage import Storage


@cute.jit
def run(storage: Storage) -> None:
    """Each iteration issues its Q K' and the previous iteration's P V, even across work tiles."""
    config, work_tiles = storage.config, storage.scheduler.work_tiles()
    k_consumer, v_consumer = storage.k.pipeline.consumer(), storage.v.pipeline.consumer()
    work_parity, parity = Int32(0), Int32(0)
    previous_block = Int32(-1)
    work = work_tiles.next()
    while work.exists:
        blocks = storage.key_blocks(work).count
        for block in cutlass.range(blocks, unroll=1):
            key_stage, value_stage = k_consumer.wait(), Int32(0)
            for tile in cutlass.range_constexpr(config.tiles):
                if block == 0:
                    storage.q_pipeline.full(tile).wait(work_parity)
                issue_qk(storage, tile, key_stage, parity)
                if block == blocks - 1:
                    tcgen05.commit(storage.q_pipeline.empty(tile))
                if previous_block >= 0:
                    if const_expr(tile == 0):
                        value_stage = v_consumer.wait()
                    issue_pv(storage, tile, value_stage, parity ^ 1, previous_block > 0)
            previous_block, parity = block, parity ^ 1
        work, work_parity = work_tiles.next(), work_parity ^ 1
    if previous_block >= 0:
        last_stage = v_consumer.wait()
        for tile in cutlass.range_constexpr(config.tiles):
            issue_pv(storage, tile, last_stage, parity ^ 1, previous_block > 0)


def issue_qk(storage: Storage, tile: int, stage: Value, parity: Value) -> None:
    """The tiles share one S, so this waits until a softmax has loaded the previous one."""
    last_tile = storage.config.tiles - 1
    if tile == 0:
        storage.s_pipeline.empty(last_tile).wait(parity ^ 1)
    else:
        storage.s_pipeline.empty(tile - 1).wait(parity)
    tmem.acquire()
    tcgen05.multiply(storage.s, storage.q[tile], storage.k.tile[stage].T)
    tcgen05.commit(storage.s_pipeline.full(tile))
    if tile == last_tile:
        tcgen05.commit(storage.k.pipeline.empty(stage))


def issue_pv(storage: Storage, tile: int, stage: Value, parity: Value, accumulate: Value) -> None:
    storage.p_pipeline.full(tile).wait(parity)
    tmem.acquire()
    tcgen05.multiply(storage.o(tile), storage.p(tile), storage.v.tile[stage], accumulate)
    if tile == storage.config.tiles - 1:
        tcgen05.commit(storage.v.pipeline.empty(stage))
    tcgen05.commit(storage.p_pipeline.empty(tile))
