"""The Blackwell forward's MMA warp. `kernel` has a picture of the order of the MMAs."""

from __future__ import annotations

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, const_expr

from jax_fa4._kernels.hardware import ptx, tcgen05, tmem
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.sm100.forward.storage import MOVED_Q_BLOCK, Storage


@cute.jit
def run(storage: Storage) -> None:
    """Each iteration issues its Q K' and the previous iteration's P V, even across work tiles."""
    config, work_tiles = storage.config, storage.scheduler.work_tiles()
    k_consumer, v_consumer = storage.k.pipeline.consumer(), storage.v.pipeline.consumer()
    work_parity, parity = Int32(0), Int32(0)
    previous_block, was_short = Int32(-1), Boolean(False)
    work = work_tiles.next()
    while work.exists:
        blocks, is_short = storage.key_blocks(work).count, storage.is_short(work)
        unmoved = ptx.where(storage.moves_q(work), MOVED_Q_BLOCK, blocks)
        for block in cutlass.range(unmoved, unroll=1):
            key_stage, value_stage = k_consumer.wait(), Int32(0)
            for tile in cutlass.range_constexpr(config.tiles):
                if block == 0:
                    storage.q_pipeline.full(tile).wait(work_parity)
                issue_qk(storage, tile, key_stage, parity, is_short, is_q_moved=False)
                if block == blocks - 1:
                    tcgen05.commit(storage.q_pipeline.empty(tile))
                if previous_block >= 0:
                    if const_expr(tile == 0):
                        value_stage = v_consumer.wait()
                    issue_pv(storage, tile, value_stage, parity ^ 1, previous_block > 0, was_short)
            previous_block, was_short, parity = block, is_short, parity ^ 1
        if unmoved < blocks:
            consumers = k_consumer, v_consumer
            parity = run_with_moved_q(storage, *consumers, blocks - unmoved, parity, is_short)
        work, work_parity = work_tiles.next(), work_parity ^ 1
    if previous_block >= 0:
        last_stage = v_consumer.wait()
        for tile in cutlass.range_constexpr(config.tiles):
            issue_pv(storage, tile, last_stage, parity ^ 1, previous_block > 0, was_short)


@cute.jit
def run_with_moved_q(
    storage: Storage,
    k_consumer: PipelineState,
    v_consumer: PipelineState,
    blocks: Value,
    parity: Value,
    is_short: Value,
) -> Value:
    """The rest of a work tile. Returns `parity` as it is afterwards."""
    tiles = storage.config.tiles
    if const_expr(not storage.config.is_wide):
        is_short = Boolean(True)
    tcgen05.commit(storage.q_pipeline.empty(0))
    for block in cutlass.range(blocks, unroll=1):
        key_stage, value_stage = k_consumer.wait(), Int32(0)
        for tile in cutlass.range_constexpr(tiles):
            issue_qk(storage, tile, key_stage, parity, is_short, is_q_moved=tile == 0)
            if const_expr(tile == 0):
                value_stage = v_consumer.wait()
            elif block == ptx.where(is_short, 0, blocks - 1):
                tcgen05.commit(storage.q_pipeline.empty(tile))
            issue_pv(storage, tile, value_stage, parity ^ 1, True, is_short)
        parity ^= 1
    return parity


@cute.jit
def issue_qk(
    storage: Storage,
    tile: Constexpr,
    stage: Value,
    parity: Value,
    is_short: Value,
    is_q_moved: Constexpr,
) -> None:
    """The tiles share one S, so this waits until a softmax has loaded the previous one."""
    last_tile = storage.config.tiles - 1
    if const_expr(tile == 0):
        storage.s_pipeline.empty(last_tile).wait(parity ^ 1)
    else:
        storage.s_pipeline.empty(tile - 1).wait(parity)
    tmem.acquire()
    if ~is_short | (tile == 0):
        k = storage.k.tile[stage].first_columns(storage.config.depth)
        if const_expr(is_q_moved):
            tcgen05.multiply(storage.s, storage.moved_q.column_slice(0, k.columns // 2), k.T)
        else:
            tcgen05.multiply(storage.s, storage.q[tile].first_columns(k.columns), k.T)
    tcgen05.commit(storage.s_pipeline.full(tile))
    if const_expr(tile == last_tile):
        tcgen05.commit(storage.k.pipeline.empty(stage))


@cute.jit
def issue_pv(
    storage: Storage,
    tile: Constexpr,
    stage: Value,
    parity: Value,
    accumulate: Value,
    is_short: Value,
) -> None:
    storage.p_pipeline.full(tile).wait(parity)
    tmem.acquire()
    if ~is_short | (tile == 0):
        tcgen05.multiply(storage.o(tile), storage.p(tile), storage.v.tile[stage], accumulate)
    if const_expr(tile == storage.config.tiles - 1):
        tcgen05.commit(storage.v.pipeline.empty(stage))
    tcgen05.commit(storage.p_pipeline.empty(tile))
