"""How dQ, dK and dV leave the Blackwell backward. Each is summed over its contributors alike.

The drain warpgroup moves an accumulator from tensor memory to a staging buffer in shared memory,
and the writer warp copies that out. A stage holds 32 columns of float32, to be added in global
memory, or, from the last contributor, 64 columns of the finished gradient. The warpgroup acquires
the gradient's semaphore and the writer releases it, so the two latencies overlap.

The first 32 columns of float32 skip the staging buffer: the warpgroup adds them from its registers.
That spares shared memory, which bounds the kernel. The writer's release covers those additions too,
as it has waited for a stage that came after them: an empty one, if there are no other columns.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import f32x2, ptx, tma, tmem
from jax_fa4._kernels.hardware.pipeline import Pipeline, PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.tmem import TmemTile
from jax_fa4._kernels.sm100.backward.config import TILE
from jax_fa4._kernels.sm100.backward.contribution import (
    DK,
    DQ,
    DV,
    PART_BYTES,
    PART_COLUMNS,
    Contribution,
    CtaShare,
    Piece,
)
from jax_fa4._kernels.sm100.backward.storage import Accumulators, CommonStorage

_PARTS_IN_REGISTERS = 3


class Source(NamedTuple):
    """An accumulator, and the pipeline that guards it."""

    tile: TmemTile
    pipeline: Pipeline
    consumer: PipelineState

    @property
    def columns(self) -> int:
        return self.tile.columns

    def wait(self) -> Value:
        stage = self.consumer.wait()
        tmem.acquire()
        return stage

    def load(self, first: int) -> Fragment:
        return self.tile.column_slice(first, PART_COLUMNS).load()

    def release(self, stage: Value) -> None:
        tmem.finish_loads()
        self.pipeline.empty(stage).arrive()


class NoSource:
    """Stands for the accumulator of a work tile that has no blocks."""

    def __init__(self, columns: int) -> None:
        self.columns = columns

    def wait(self) -> Value:
        return 0

    def load(self, first: int) -> Fragment:
        return [Float32(0.0)] * PART_COLUMNS

    def release(self, stage: Value) -> None:
        pass


AnySource = Source | NoSource


@dataclass(frozen=True)
class DrainWarpgroup:
    """Moves gradients from tensor memory to the staging buffer. A thread holds one row."""

    storage: CommonStorage
    arguments: Arguments
    share: CtaShare
    accumulators: Accumulators  # this warp's lanes
    row: Value
    dq_consumer: PipelineState
    staging_producer: PipelineState
    scale: Value  # of the current work tile's dQ and dK

    @classmethod
    def start(
        cls,
        storage: CommonStorage,
        arguments: Arguments,
        share: CtaShare,
        accumulators: Accumulators,
        row: Value,
    ) -> DrainWarpgroup:
        states = storage.dq_pipeline.consumer(), storage.staging_pipeline.producer()
        return cls(storage, arguments, share, accumulators, row, *states, arguments.scale)

    @cute.jit
    def run(self) -> None:
        arguments, pipeline = self.arguments, self.storage.dkv_pipeline
        work_tiles, dkv_consumer = self.storage.scheduler.work_tiles(), pipeline.consumer()
        tickets = self.storage.ticket_reader()
        work = work_tiles.next()
        while work.exists:
            rescaling = arguments.rescaling(work)
            dk_scale = rescaling.dq_and_dk(arguments.scale)
            arguments.blocks(self.storage.keys).walk(work, replace(self, scale=dk_scale), tickets)
            dv, dk = self.accumulators.dv, self.accumulators.dk
            if const_expr(dv.columns == dk.columns):  # one copy of the code serves both
                for which in cutlass.range(2, unroll=1):
                    self.finish(Source(dv[which], pipeline, dkv_consumer), work, which, dk_scale)
            else:
                self.finish(Source(dv, pipeline, dkv_consumer), work, Int32(DV), dk_scale)
                self.finish(Source(dk, pipeline, dkv_consumer), work, Int32(DK), dk_scale)
            work = work_tiles.next()

    @cute.jit
    def finish(self, source: Source, work: WorkTile, which: Value, dk_scale: Value) -> None:
        if work.tile.query_tiles == 0:
            self.stage_nothing(source.columns, work, which, dk_scale)
        else:
            self.drain_dkv(source, work, which, dk_scale)

    def drain_dkv(self, source: AnySource, work: WorkTile, which: Value, dk_scale: Value) -> None:
        scale = ptx.where(which == DK, dk_scale, self.arguments.dv_scale or 1.0)
        contribution = Contribution.to_dkv(self.arguments, self.share, work, which)
        piece = Piece(self.share.offset_in_part(DK, self.row), True)
        self.drain(source, contribution, piece, scale, self.share.key_of(self.row) < work.tile.rows)

    def visit(self, block: QueryBlock) -> None:
        source = Source(self.accumulators.dq, self.storage.dq_pipeline, self.dq_consumer)
        contribution = Contribution.to_dq(self.arguments, self.share, block)
        offset = self.share.offset_in_part(DQ, self.row)
        self.drain(
            source, contribution, Piece(offset, offset < contribution.size), self.scale, None
        )

    @cute.jit
    def drain(
        self,
        source: AnySource,
        contribution: Contribution,
        piece: Piece,
        scale: Value,
        is_real: Value | None,
    ) -> None:
        semaphore.acquire(
            contribution.contributor, contribution.semaphore, self.arguments.deterministic != 0
        )
        if contribution.contributor.is_last:
            self.stage_gradient(source, contribution, piece, scale, is_real)
        else:
            self.stage_contribution(source, contribution, piece)

    def stage_contribution(
        self, source: AnySource, contribution: Contribution, piece: Piece
    ) -> None:
        """Frees the accumulator as early as the registers allow, whatever the writer is doing."""

        def pass_on(first: int, values: Fragment) -> None:
            if first == 0:
                piece.send(values, contribution)
            else:
                self.stage_floats(values, piece)

        parts, stage = range(0, source.columns, PART_COLUMNS), source.wait()
        # Only dQ is in a hurry, and a pair needs the registers that more of dK or dV would take.
        most = min(_PARTS_IN_REGISTERS, max(2, self.accumulators.dq.columns // PART_COLUMNS))
        for first in parts[:-most]:
            pass_on(first, source.load(first))
        held = {first: source.load(first) for first in parts[-most:]}
        source.release(stage)
        for first, values in held.items():
            pass_on(first, values)
        if len(parts) == 1:
            self.storage.staging_pipeline.full(self.staging_producer.wait()).arrive()

    def stage_gradient(
        self,
        source: AnySource,
        contribution: Contribution,
        piece: Piece,
        scale: Value,
        is_real: Value | None,
    ) -> None:
        """Adds what the others have summed. A row that is not real gets zeros, whatever it held."""
        for first in range(0, source.columns, self.storage.staging.columns):
            width = min(self.storage.staging.columns, source.columns - first)
            earlier = self.read_accum(contribution, piece, first, width)
            if first == 0:
                stage = source.wait()
            words = []
            for column in range(0, width, PART_COLUMNS):
                values = source.load(first + column)
                values = f32x2.add(values, earlier[column : column + PART_COLUMNS])
                words += ptx.pack(f32x2.multiply(values, scale), self.storage.staging.dtype)
            if first + width == source.columns:
                source.release(stage)
            self.stage_panel(
                words if is_real is None else [ptx.where(is_real, x, 0) for x in words]
            )

    @cute.jit
    def read_accum(
        self,
        contribution: Contribution,
        piece: Piece,
        first: cutlass.Constexpr,
        columns: cutlass.Constexpr,
    ) -> Fragment:
        values = [Float32(0.0)] * columns
        if ~contribution.contributor.is_first & piece.is_summed:
            values = piece.load(contribution, first, columns)
        return values

    def stage_nothing(self, columns: int, work: WorkTile, which: Value, dk_scale: Value) -> None:
        """For keys that no query sees. Under a mask that varies by head, other heads may."""
        if self.arguments.hook.mods.mask_varies_by_head:
            self.drain_dkv(NoSource(columns), work, which, dk_scale)
            return
        for _ in range(0, columns, self.storage.staging.columns):
            self.stage_panel([Int32(0)] * (self.storage.staging.columns // 2))

    def stage_floats(self, values: Fragment, piece: Piece) -> None:
        stage = self.staging_producer.wait()
        piece.stage(values, self.storage.staging[stage].address)
        ptx.fence_shared_for_async()
        self.storage.staging_pipeline.full(stage).arrive()

    def stage_panel(self, words: Fragment) -> None:
        """Folded, a stage is two panels of 64 rows, but the last 32 columns of both make one."""
        stage, first = self.staging_producer.wait(), 0
        row = self.row + ptx.opaque_zero(self.staging_producer.position.get())
        if self.share.ctas > 1 and 2 * len(words) < self.storage.staging.columns:
            row, first = row % (TILE // 2), row // (TILE // 2) * (len(words) // 4)
        for chunk in range(len(words) // 4):
            address = self.storage.staging[stage].chunk_address(row, first + chunk)
            ptx.store("shared", address, words[4 * chunk : 4 * chunk + 4])
        ptx.fence_shared_for_async()
        self.storage.staging_pipeline.full(stage).arrive()


@dataclass(frozen=True)
class GradientWriter:
    """The warp that copies the staging buffer to global memory."""

    storage: CommonStorage
    arguments: Arguments
    share: CtaShare
    staging_consumer: PipelineState

    @cute.jit
    def run(self) -> None:
        work_tiles = self.storage.scheduler.work_tiles()
        tickets = self.storage.ticket_reader()
        work = work_tiles.next()
        while work.exists:
            self.arguments.blocks(self.storage.keys).walk(work, self, tickets)
            self.write_dkv(work, DV, self.arguments.dv)
            self.write_dkv(work, DK, self.arguments.dk)
            self.allow_tickets()
            work = work_tiles.next()
        tma.finish_writes()

    def allow_tickets(self) -> None:
        if self.storage.tickets is not None:
            self.storage.tickets.finish_work_tile(self.arguments.blocks(TILE).shares_dkv)

    @cute.jit
    def visit(self, block: QueryBlock) -> None:
        if block.contributor.is_last:
            self.write_gradient(
                self.arguments.dq, DQ, block.queries.row, block.queries.rows, block.head
            )
        else:
            self.contribute(Contribution.to_dq(self.arguments, self.share, block), DQ)

    @cute.jit
    def write_dkv(self, work: WorkTile, which: cutlass.Constexpr, array: cute.CopyAtom) -> None:
        """If no head sees the keys, all contributors stage zeros, and the last writes them."""
        contribution = Contribution.to_dkv(self.arguments, self.share, work, which)
        head = self.arguments.blocks(self.storage.keys).kv_head(work)
        is_finished = contribution.contributor.is_last
        if const_expr(not self.arguments.hook.mods.mask_varies_by_head):
            is_finished |= work.tile.query_tiles == 0
        if is_finished:
            rows = ptx.where(contribution.contributor.is_last, work.tile.slot_rows, 0)
            self.write_gradient(array, which, work.tile.row, rows, head)
        else:
            self.contribute(contribution, which)

    def write_gradient(
        self, array: cute.CopyAtom, which: int, row: Value, rows: Value, head: Value
    ) -> None:
        staging, share, height = self.storage.staging, self.share, self.share.rows[which]
        width, step = share.widths[which], share.folds(which) * staging.columns
        row, rows = row + share.rank * height, rows - share.rank * height
        for first in range(0, width, step):
            stage = self.staging_consumer.wait()
            for index, column in enumerate(range(first, min(first + step, width), staging.columns)):
                panel = staging[stage].row_slice(index * height, height)
                tma.Rows.of(array).store(panel, row, rows, head, column)
            self.release(stage)

    @cute.jit
    def contribute(self, contribution: Contribution, which: cutlass.Constexpr) -> None:
        self.staging_consumer.peek()  # a full stage means that the semaphore is acquired
        semaphore.order_copies()
        columns = self.share.widths[which] // self.share.folds(which)
        for part in cutlass.range_constexpr(1, columns // PART_COLUMNS):
            stage = self.staging_consumer.wait()
            source = self.storage.staging[stage].address
            copy = contribution.accum + part * PART_BYTES, source, contribution.size
            if contribution.contributor.is_first:
                tma.store_bytes(*copy)
            else:
                tma.add_floats(*copy)
            self.release(stage)
        if const_expr(columns == PART_COLUMNS):
            self.release(self.staging_consumer.wait())
        semaphore.release_after_copies(contribution.semaphore)

    def release(self, stage: Value) -> None:
        tma.finish_reads()
        self.storage.staging_pipeline.empty(stage).arrive()
