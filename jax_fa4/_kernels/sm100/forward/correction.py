"""The Blackwell forward's correction warpgroup, and the epilogue that it feeds."""

from __future__ import annotations

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import f32x2, ptx, tma, tmem
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.tmem import TmemTile
from jax_fa4._kernels.sm100.forward.config import TILE_ROWS
from jax_fa4._kernels.sm100.forward.storage import Storage, thread_row

_CORRECTION_COLUMNS = 16  # of O, in registers at a time


@cute.jit
def run(storage: Storage, warp: Value) -> None:
    """Multiplies O by a factor before every P V. Between work tiles, that is the normaliser."""
    config, work_tiles = storage.config, storage.scheduler.work_tiles()
    row, out_producer = thread_row(warp), storage.out_pipeline.producer()
    # Before the first work tile, O holds nothing to normalise.
    for idle_tile in cutlass.range_constexpr(config.tiles):
        receive_factor(storage, idle_tile, row, 0)
        if const_expr(idle_tile == 1):  # a short work tile's padding comes from it, times 0
            clear(storage.o(idle_tile).of_warp(warp))
        storage.p_pipeline.full(idle_tile).arrive()
    work_parity, parity = Int32(0), Int32(1)
    work = work_tiles.next()
    while work.exists:
        if storage.moves_q(work):
            move_q(storage, warp, row, work_parity)
        for _ in cutlass.range(storage.key_blocks(work).count - 1, unroll=1):
            for tile in cutlass.range_constexpr(config.tiles):
                factor = receive_factor(storage, tile, row, parity)
                if cute.arch.vote_any_sync(~(factor == 1.0)):
                    rescale(storage.o(tile).of_warp(warp), factor)
                storage.p_pipeline.full(tile).arrive()
            parity ^= 1
        for finished_tile in cutlass.range(config.tiles, unroll=1):
            normaliser = receive_factor(storage, finished_tile, row, parity)
            if finished_tile < tiles_to_store(storage, work):
                o = storage.o(finished_tile).of_warp(warp)
                own_row = row + ptx.opaque_zero(finished_tile)
                stage_output(storage, o, own_row, normaliser, out_producer)
            storage.p_pipeline.full(finished_tile).arrive()
        work, work_parity, parity = work_tiles.next(), work_parity ^ 1, parity ^ 1


@cute.jit
def move_q(storage: Storage, warp: Value, row: Value, work_parity: Value) -> None:
    """Copies the first tile's Q to tensor memory. The previous work tile's MMAs are complete."""
    q, moved = storage.q[0], storage.moved_q.of_warp(warp)
    storage.q_pipeline.full(0).wait(work_parity)
    tmem.acquire()
    for first in cutlass.range(0, moved.columns, _CORRECTION_COLUMNS, unroll=1):
        addresses = (
            q.chunk_address(row, (first >> 2) + i) for i in range(_CORRECTION_COLUMNS // 4)
        )
        words = [word for address in addresses for word in ptx.load("shared", address, Int32, 4)]
        moved.column_slice(first, _CORRECTION_COLUMNS).store(words)
        tmem.finish_stores()  # the next trip loads into the registers that this store reads
    ptx.fence_shared_for_async()


def tiles_to_store(storage: Storage, work: WorkTile) -> Value:
    return ptx.where(work.tile.slot_rows > TILE_ROWS, storage.config.tiles, 1)


def clear(o: TmemTile) -> None:
    for first in range(0, o.columns, _CORRECTION_COLUMNS):
        o.column_slice(first, _CORRECTION_COLUMNS).store([Float32(0.0)] * _CORRECTION_COLUMNS)
    tmem.finish_stores()


def receive_factor(storage: Storage, tile: Value, row: Value, parity: Value) -> Value:
    """Waits for the softmax's factor, and for the P V that last wrote the O that it is for."""
    storage.factor_pipeline.full(tile).wait(parity)
    factor = ptx.load("shared", storage.factor_address(tile, row), Float32)[0]
    storage.p_pipeline.empty(tile).wait(parity ^ 1)
    return factor


def rescale(o: TmemTile, factor: Value) -> None:
    tmem.acquire()
    for first in range(0, o.columns, _CORRECTION_COLUMNS):
        part = o.column_slice(first, _CORRECTION_COLUMNS)
        scaled = f32x2.multiply(part.load(), factor)
        tmem.finish_loads()
        part.store(scaled)
    tmem.finish_stores()


def stage_output(
    storage: Storage, o: TmemTile, row: Value, factor: Value, out_producer: PipelineState
) -> None:
    """Writes O times `factor` to shared memory in 16 bits, panel by panel.

    A factor of 0 gives zeros whatever O holds: another row's keys may have made it NaN.
    """
    tmem.acquire()
    width, keep = storage.out.columns, ptx.where(factor == 0.0, 0, -1)
    for panel in range(0, o.columns, width):
        stage = out_producer.wait()
        row_start = storage.out[stage].chunk_address(row, 0)  # the swizzle is an exclusive or
        for first in range(0, min(width, o.columns - panel), _CORRECTION_COLUMNS):
            values = o.column_slice(panel + first, _CORRECTION_COLUMNS).load()
            words = [x & keep for x in ptx.pack(f32x2.multiply(values, factor), storage.out.dtype)]
            for word in range(0, len(words), 4):
                ptx.store("shared", row_start ^ (2 * first + 4 * word), words[word : word + 4])
        ptx.fence_shared_for_async()
        storage.out_pipeline.full(stage).arrive()
    tmem.finish_loads()


@cute.jit
def store_output(storage: Storage, out: tma.Rows) -> None:
    """The store warp's role: copies the panels that `stage_output` fills to global memory."""
    config, work_tiles = storage.config, storage.scheduler.work_tiles()
    out_consumer = storage.out_pipeline.consumer()
    work = work_tiles.next()
    while work.exists:
        for tile in cutlass.range(tiles_to_store(storage, work), unroll=1):
            first = tile * TILE_ROWS
            row, rows = work.tile.row + first, work.tile.slot_rows - first
            for column in cutlass.range(0, config.value_width, storage.out.columns, unroll=1):
                stage = out_consumer.wait()
                out.store(storage.out[stage], row, rows, work.head, column)
                tma.finish_reads()
                storage.out_pipeline.empty(stage).arrive()
        work = work_tiles.next()
    tma.finish_writes()
