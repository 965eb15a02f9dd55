"""The Blackwell backward's load warp: TMA copies of K, V, Q and dO, and each block's metadata."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Int32, const_expr

from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.pipeline import Pipeline, PipelineState
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.sm100.backward import masks
from jax_fa4._kernels.sm100.backward.config import TILE
from jax_fa4._kernels.sm100.backward.storage import (
    IS_PARTIAL,
    NEEDS_MASK,
    STATISTICS_BYTES,
    CommonStorage,
    Extent,
    Storage,
)


@cute.jit
def run(storage: Storage, arguments: Arguments) -> None:
    """A work tile needs K first and frees V first, so its K goes where the previous V was."""
    work_tiles = storage.scheduler.work_tiles()
    states = storage.q_pipeline.producer(), storage.dout_pipeline.producer()
    tickets: Any = storage.ticket_drawer()
    parity = Int32(0)  # flips after each work tile that has blocks, and is the stage of K
    work = work_tiles.next()
    while work.exists:
        if work.tile.query_tiles > 0:
            loader = WorkTileLoader(storage, arguments, work, parity, *states)
            loader.load_kv(arguments.k, parity)
            arguments.blocks(TILE).walk(work, loader, tickets)
            parity ^= 1
        if const_expr(tickets is not None):
            tickets.finish_work_tile(arguments.blocks(TILE).shares_dkv)
            tickets.catch_up()
        storage.scheduler.request()
        work = work_tiles.next()


@dataclass(frozen=True)
class WorkTileLoader:
    storage: Storage
    arguments: Arguments
    work: WorkTile
    parity: Value
    q_producer: PipelineState
    dout_producer: PipelineState

    @cute.jit
    def visit(self, block: QueryBlock) -> None:
        self.load_q(block)
        self.load_dout(block)
        if self.arguments.blocks(TILE).is_first(self.work, block):
            self.load_kv(self.arguments.v, self.parity ^ 1)  # its stage is the last to come free

    def load_kv(self, array: cute.CopyAtom, stage: Value) -> None:
        storage, keys, full = self.storage, self.work.tile, self.storage.kv_pipeline.full(stage)
        head = self.arguments.blocks(TILE).kv_head(self.work)
        storage.kv_pipeline.empty(stage).wait(self.parity ^ 1)
        full.arrive_expecting(storage.kv.size)
        tma.Rows.of(array).load(storage.kv[stage], keys.row, keys.rows, head, full)

    def load_q(self, block: QueryBlock) -> None:
        storage, queries, pipeline = self.storage, block.queries, self.storage.q_pipeline
        # Rows past the real queries are zero in Q and dO, and dS is zero past the last key seen.
        extent = Extent(queries.rows, ptx.clamp(queries.end - block.first_key, 0, TILE))
        place = storage, self.arguments, block, pipeline, self.q_producer
        stage = load_metadata(*place, storage.q.size, extent_bits=extent.bits)
        q, full = storage.q[stage], pipeline.full(stage)
        tma.Rows.of(self.arguments.q).load(q, queries.row, queries.rows, block.head, full)

    def load_dout(self, block: QueryBlock) -> None:
        stage, queries = self.dout_producer.wait(), block.queries
        dout, full = self.storage.dout[stage], self.storage.dout_pipeline.full(stage)
        full.arrive_expecting(dout.size)
        tma.Rows.of(self.arguments.dout).load(dout, queries.row, queries.rows, block.head, full)


@cute.jit
def load_metadata(
    storage: CommonStorage,
    arguments: Arguments,
    block: QueryBlock,
    pipeline: Pipeline,
    producer: PipelineState,
    other_bytes: Constexpr = 0,
    skipped_keys: Value = 0,
    extent_bits: Value = 0,
) -> Value:
    """Fills the next stage with the block's metadata, and returns it.

    The stage expects `other_bytes` too. The mask starts `skipped_keys` into the work tile.
    """
    bounds = [Int32(0), Int32(0)]
    if block.needs_mask:
        intervals = ptx.address_of(arguments.intervals, block.index)
        bounds = masks.read_bounds(intervals, block.first_key + skipped_keys)
    stage = producer.wait()
    metadata, full = storage.metadata[stage], pipeline.full(stage)
    masks.write_bounds(metadata.bounds, bounds)
    flags = ptx.where(block.needs_mask, NEEDS_MASK, 0) | extent_bits
    if const_expr(block.is_partial is not None):
        flags = flags | ptx.where(block.is_partial, IS_PARTIAL, 0)
    ptx.elected("st.shared.b32 [$0], $1;", metadata.flags, flags)
    if const_expr(arguments.hook.has_mods):
        block.corner.send(metadata.corner)
    full.arrive_expecting(other_bytes + STATISTICS_BYTES)
    statistics = ptx.address_of(arguments.statistics, block.index, block.head)
    tma.load_bytes(metadata.lse_log2, statistics, STATISTICS_BYTES, full)
    return stage
