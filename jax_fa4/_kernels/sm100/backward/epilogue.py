"""How dQ, dK and dV leave the Blackwell backward. Each is summed over its contributors alike.

The drain warpgroup moves an accumulator from tensor memory to a staging buffer in shared memory,
and the writer warp copies that out. A stage holds 32 columns of float32, to be added in global
memory, or, from the last contributor, 64 columns of the finished gradient. The warpgroup acquires
the gradient's semaphore and the writer releases it, so the two latencies overlap.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr

from jax_fa4._core.tiles import Contributor
from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import f32x2, ptx, tma, tmem
from jax_fa4._kernels.hardware.pipeline import Pipeline, PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.tmem import TmemTile
from jax_fa4._kernels.sm100.backward.config import TILE
from jax_fa4._kernels.sm100.backward.storage import Accumulators, Storage

DV, DK = range(2)  # the stages of `dkv_pipeline`, and the blocks of `dkv_accum`
_PART_COLUMNS = 32
_PARTS_IN_REGISTERS = 3
_VECTOR_STRIDE = 16 * TILE  # a part interleaves the threads, four floats from each at a time
_PART_BYTES = 4 * _PART_COLUMNS * TILE


class Contribution(NamedTuple):
    """A work tile's part in one block of a gradient, and that block's addresses."""

    contributor: Contributor
    accum: Int64  # the float32 sum of the contributors so far
    semaphore: Int64

    @classmethod
    def to_dq(cls, arguments: Arguments, block: QueryBlock) -> Contribution:
        arrays = arguments.dq_accum, arguments.dq_semaphores
        return cls(block.contributor, *(ptx.address_of(x, block.index, block.head) for x in arrays))

    @classmethod
    def to_dkv(cls, arguments: Arguments, work: WorkTile, which: Value) -> Contribution:
        blocks, arrays = arguments.blocks(TILE), (arguments.dkv_accum, arguments.dkv_semaphores)
        place = work.index, blocks.kv_head(work), which
        return cls(blocks.dkv_contributor(work), *(ptx.address_of(x, *place) for x in arrays))


class Source(NamedTuple):
    """An accumulator, and the pipeline that guards it."""

    tile: TmemTile
    pipeline: Pipeline
    consumer: PipelineState

    def wait(self) -> Value:
        stage = self.consumer.wait()
        tmem.acquire()
        return stage

    def load(self, first: int) -> Fragment:
        return self.tile.column_slice(first, _PART_COLUMNS).load()

    def release(self, stage: Value) -> None:
        tmem.finish_loads()
        self.pipeline.empty(stage).arrive()


class NoSource:
    """Stands for the accumulator of a work tile that has no blocks."""

    def wait(self) -> Value:
        return 0

    def load(self, first: int) -> Fragment:
        return [Float32(0.0)] * _PART_COLUMNS

    def release(self, stage: Value) -> None:
        pass


AnySource = Source | NoSource


@dataclass(frozen=True)
class DrainWarpgroup:
    """Moves gradients from tensor memory to the staging buffer. A thread holds one row."""

    storage: Storage
    arguments: Arguments
    accumulators: Accumulators  # this warp's lanes
    row: Value
    dq_consumer: PipelineState
    staging_producer: PipelineState
    scale: Value  # of the current work tile's dQ and dK

    @classmethod
    def start(
        cls, storage: Storage, arguments: Arguments, accumulators: Accumulators, row: Value
    ) -> DrainWarpgroup:
        states = storage.dq_pipeline.consumer(), storage.staging_pipeline.producer()
        return cls(storage, arguments, accumulators, row, *states, arguments.scale)

    @cute.jit
    def run(self) -> None:
        arguments, pipeline = self.arguments, self.storage.dkv_pipeline
        work_tiles, dkv_consumer = self.storage.scheduler.work_tiles(), pipeline.consumer()
        tickets = (
            self.storage.tickets.reader() if const_expr(self.storage.tickets is not None) else None
        )
        work = work_tiles.next()
        while work.exists:
            rescaling = arguments.rescaling(work)
            dk_scale = rescaling.dq_and_dk(arguments.scale)
            arguments.blocks(TILE).walk(work, replace(self, scale=dk_scale), tickets)
            for which in cutlass.range(2, unroll=1):
                if work.tile.query_tiles == 0:
                    self.stage_nothing(work, which, dk_scale)
                else:
                    source = Source(self.accumulators.dv[which], pipeline, dkv_consumer)
                    self.drain_dkv(source, work, which, dk_scale)
            work = work_tiles.next()

    def drain_dkv(self, source: AnySource, work: WorkTile, which: Value, dk_scale: Value) -> None:
        scale = ptx.where(which == DK, dk_scale, self.arguments.dv_scale or 1.0)
        contribution = Contribution.to_dkv(self.arguments, work, which)
        self.drain(source, contribution, scale, self.row < work.tile.rows)

    def visit(self, block: QueryBlock) -> None:
        source = Source(self.accumulators.dq, self.storage.dq_pipeline, self.dq_consumer)
        self.drain(source, Contribution.to_dq(self.arguments, block), self.scale, None)

    @cute.jit
    def drain(
        self, source: AnySource, contribution: Contribution, scale: Value, is_real: Value | None
    ) -> None:
        semaphore.acquire(
            contribution.contributor, contribution.semaphore, self.arguments.deterministic != 0
        )
        if contribution.contributor.is_last:
            self.stage_gradient(source, contribution, scale, is_real)
        else:
            self.stage_contribution(source)

    def stage_contribution(self, source: AnySource) -> None:
        """Frees the accumulator as early as the registers allow, whatever the writer is doing."""
        parts, stage = range(0, self.storage.config.width, _PART_COLUMNS), source.wait()
        for first in parts[:-_PARTS_IN_REGISTERS]:
            self.stage_floats(source.load(first))
        held = [source.load(first) for first in parts[-_PARTS_IN_REGISTERS:]]
        source.release(stage)
        for values in held:
            self.stage_floats(values)

    def stage_gradient(
        self, source: AnySource, contribution: Contribution, scale: Value, is_real: Value | None
    ) -> None:
        """Adds what the others have summed. A row that is not real gets zeros, whatever it held."""
        width = self.storage.staging.columns
        for first in range(0, self.storage.config.width, width):
            earlier = self.read_accum(contribution, first, width)
            if first == 0:
                stage = source.wait()
            words = []
            for column in range(0, width, _PART_COLUMNS):
                values = source.load(first + column)
                values = f32x2.add(values, earlier[column : column + _PART_COLUMNS])
                words += ptx.pack(f32x2.multiply(values, scale), self.storage.staging.dtype)
            if first + width == self.storage.config.width:
                source.release(stage)
            self.stage_panel(
                words if is_real is None else [ptx.where(is_real, x, 0) for x in words]
            )

    @cute.jit
    def read_accum(
        self, contribution: Contribution, first: cutlass.Constexpr, columns: cutlass.Constexpr
    ) -> Fragment:
        values = [Float32(0.0)] * columns
        if ~contribution.contributor.is_first:
            mine = contribution.accum + 16 * self.row + first // 4 * _VECTOR_STRIDE
            values = semaphore.load_vectors("global.cg", mine, _VECTOR_STRIDE, columns)
        return values

    def stage_nothing(self, work: WorkTile, which: Value, dk_scale: Value) -> None:
        """For keys that no query sees. Under a mask that varies by head, other heads may."""
        if self.arguments.hook.mods.mask_varies_by_head:
            self.drain_dkv(NoSource(), work, which, dk_scale)
            return
        for _ in range(self.storage.kv.panels):
            self.stage_panel([Int32(0)] * (self.storage.staging.columns // 2))

    def stage_floats(self, values: Fragment) -> None:
        stage = self.staging_producer.wait()
        mine = self.storage.staging[stage].address + 16 * self.row
        semaphore.store_vectors("shared", mine, _VECTOR_STRIDE, values)
        ptx.fence_shared_for_async()
        self.storage.staging_pipeline.full(stage).arrive()

    def stage_panel(self, words: Fragment) -> None:
        stage = self.staging_producer.wait()
        for chunk in range(len(words) // 4):
            address = self.storage.staging[stage].chunk_address(self.row, chunk)
            ptx.store("shared", address, words[4 * chunk : 4 * chunk + 4])
        ptx.fence_shared_for_async()
        self.storage.staging_pipeline.full(stage).arrive()


@dataclass(frozen=True)
class GradientWriter:
    """The warp that copies the staging buffer to global memory."""

    storage: Storage
    arguments: Arguments
    staging_consumer: PipelineState

    @cute.jit
    def run(self) -> None:
        work_tiles = self.storage.scheduler.work_tiles()
        tickets = (
            self.storage.tickets.reader() if const_expr(self.storage.tickets is not None) else None
        )
        work = work_tiles.next()
        while work.exists:
            self.arguments.blocks(TILE).walk(work, self, tickets)
            self.write_dkv(work, DV, self.arguments.dv)
            self.write_dkv(work, DK, self.arguments.dk)
            if const_expr(tickets is not None):
                self.storage.tickets.finish_work_tile(self.arguments.blocks(TILE).shares_dkv)
            work = work_tiles.next()
        tma.finish_writes()

    @cute.jit
    def visit(self, block: QueryBlock) -> None:
        if block.contributor.is_last:
            self.write_gradient(
                self.arguments.dq, block.queries.row, block.queries.rows, block.head
            )
        else:
            self.contribute(Contribution.to_dq(self.arguments, block))

    @cute.jit
    def write_dkv(self, work: WorkTile, which: cutlass.Constexpr, array: cute.CopyAtom) -> None:
        """If no head sees the keys, all contributors stage zeros, and the last writes them."""
        contribution = Contribution.to_dkv(self.arguments, work, which)
        head = self.arguments.blocks(TILE).kv_head(work)
        is_finished = contribution.contributor.is_last
        if const_expr(not self.arguments.hook.mods.mask_varies_by_head):
            is_finished |= work.tile.query_tiles == 0
        if is_finished:
            rows = ptx.where(contribution.contributor.is_last, work.tile.slot_rows, 0)
            self.write_gradient(array, work.tile.row, rows, head)
        else:
            self.contribute(contribution)

    def write_gradient(self, array: cute.CopyAtom, row: Value, rows: Value, head: Value) -> None:
        staging = self.storage.staging
        for column in range(0, self.storage.config.width, staging.columns):
            stage = self.staging_consumer.wait()
            tma.Rows.of(array).store(staging[stage], row, rows, head, column)
            self.release(stage)

    @cute.jit
    def contribute(self, contribution: Contribution) -> None:
        self.staging_consumer.peek()  # a full stage means that the semaphore is acquired
        semaphore.order_copies()
        for part in cutlass.range_constexpr(self.storage.config.width // _PART_COLUMNS):
            stage = self.staging_consumer.wait()
            source = self.storage.staging[stage].address
            copy = contribution.accum + part * _PART_BYTES, source, _PART_BYTES
            if contribution.contributor.is_first:
                tma.store_bytes(*copy)
            else:
                tma.add_floats(*copy)
            self.release(stage)
        semaphore.release_after_copies(contribution.semaphore)

    def release(self, stage: Value) -> None:
        tma.finish_reads()
        self.storage.staging_pipeline.empty(stage).arrive()
