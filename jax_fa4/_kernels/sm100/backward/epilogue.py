"""How dQ, dK and dV leave the Blackwell backward: all three alike, summed in turns.

A warpgroup drains an accumulator into a pipeline in shared memory, and a warp writes that out. A stage
holds 32 columns of float32 for the sum in global memory, or 64 columns of the finished gradient.
The warpgroup waits for the turn and the warp passes it on, so the two latencies overlap.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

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

DV, DK = range(2)  # the stages of the pipeline `key_gradients`, and the blocks of `dkv_accum`
_PART_COLUMNS = 32
_PARTS_IN_REGISTERS = 3
_VECTOR_STRIDE = 16 * TILE  # a part lies as in registers: four floats of each thread in turn
_PART_BYTES = 4 * _PART_COLUMNS * TILE


class Share(NamedTuple):
    """One contribution to a tile of a gradient."""

    turn: Contributor
    sum: Int64
    counter: Int64

    @classmethod
    def of_step(cls, arguments: Arguments, block: QueryBlock) -> Share:
        arrays = arguments.dq_accum, arguments.dq_semaphores
        return cls(block.contributor, *(ptx.address_of(x, block.index, block.head) for x in arrays))

    @classmethod
    def of_item(cls, arguments: Arguments, work: WorkTile, which: Value) -> Share:
        steps, arrays = arguments.blocks(TILE), (arguments.dkv_accum, arguments.dkv_semaphores)
        place = work.index, steps.kv_head(work), which
        return cls(steps.dkv_contributor(work), *(ptx.address_of(x, *place) for x in arrays))


class Source(NamedTuple):
    """An accumulator, and the stage of a pipeline that guards it."""

    tile: TmemTile
    pipeline: Pipeline
    stages: PipelineState


@dataclass(frozen=True)
class Drain:
    """The role of a warpgroup. A thread holds one row."""

    storage: Storage
    arguments: Arguments
    accumulators: Accumulators  # this warp's lanes
    row: Value
    query_gradients: PipelineState
    slots: PipelineState
    scale: Value  # of the current item's dQ and dK

    @classmethod
    def start(
        cls, storage: Storage, arguments: Arguments, accumulators: Accumulators, row: Value
    ) -> Drain:
        states = storage.query_gradients.consumer(), storage.staged.producer()
        return cls(storage, arguments, accumulators, row, *states, arguments.scale)

    @cute.jit
    def run(self) -> None:
        arguments, pipeline = self.arguments, self.storage.key_gradients
        work_tiles, stages = self.storage.scheduler.work_tiles(), pipeline.consumer()
        work = work_tiles.next()
        while work.exists:
            rescaling = arguments.rescaling(work)
            dk_scale = rescaling.dq_and_dk(arguments.scale)
            arguments.blocks(TILE).walk(work, replace(self, scale=dk_scale))
            for which in cutlass.range(2, unroll=1):
                if work.tile.query_tiles == 0:
                    self.stage_zeros()
                else:
                    source = Source(self.accumulators.dv[which], pipeline, stages)
                    scale = ptx.where(which == DK, dk_scale, rescaling.dv or 1.0)
                    share = Share.of_item(arguments, work, which)
                    self.drain(source, share, scale, self.row < work.tile.rows)
            work = work_tiles.next()

    def visit(self, block: QueryBlock) -> None:
        source = Source(self.accumulators.dq, self.storage.query_gradients, self.query_gradients)
        self.drain(source, Share.of_step(self.arguments, block), self.scale, None)

    @cute.jit
    def drain(self, source: Source, share: Share, scale: Value, is_real: Value | None) -> None:
        semaphore.acquire(share.turn, share.counter, self.arguments.deterministic != 0)
        if share.turn.is_last:
            self.stage_gradient(source, share, scale, is_real)
        else:
            self.stage_contribution(source)

    def stage_contribution(self, source: Source) -> None:
        """Frees the accumulator as early as the registers allow, whatever the writer is doing."""
        first_part = source.tile.column_slice(0, _PART_COLUMNS)
        parts = [first_part[i] for i in range(source.tile.columns // _PART_COLUMNS)]
        stage = source.stages.wait()
        tmem.acquire()
        for part in parts[:-_PARTS_IN_REGISTERS]:
            self.stage_floats(part.load())
        held = [part.load() for part in parts[-_PARTS_IN_REGISTERS:]]
        tmem.finish_loads()
        source.pipeline.empty(stage).arrive()
        for values in held:
            self.stage_floats(values)

    def stage_gradient(
        self, source: Source, share: Share, scale: Value, is_real: Value | None
    ) -> None:
        """Adds what the others have summed. A row that is not real gets zeros, whatever it held."""
        width = self.storage.results.columns
        for first in range(0, source.tile.columns, width):
            earlier = self.read_sum(share, first, width)
            if first == 0:
                stage = source.stages.wait()
                tmem.acquire()
            words = []
            for column in range(0, width, _PART_COLUMNS):
                values = source.tile.column_slice(first + column, _PART_COLUMNS).load()
                values = f32x2.add(values, earlier[column : column + _PART_COLUMNS])
                words += ptx.pack(f32x2.multiply(values, scale), self.storage.results.dtype)
            if first + width == source.tile.columns:
                tmem.finish_loads()
                source.pipeline.empty(stage).arrive()
            self.stage_panel(
                words if is_real is None else [ptx.where(is_real, x, 0) for x in words]
            )

    @cute.jit
    def read_sum(
        self, share: Share, first: cutlass.Constexpr, columns: cutlass.Constexpr
    ) -> Fragment:
        values = [Float32(0.0)] * columns
        if ~share.turn.is_first:
            mine = share.sum + 16 * self.row + first // 4 * _VECTOR_STRIDE
            values = semaphore.load_vectors("global.cg", mine, _VECTOR_STRIDE, columns)
        return values

    def stage_zeros(self) -> None:
        for _ in range(self.storage.kv.panels):
            self.stage_panel([Int32(0)] * (self.storage.results.columns // 2))

    def stage_floats(self, values: Fragment) -> None:
        stage = self.slots.wait()
        mine = self.storage.results[stage].address + 16 * self.row
        semaphore.store_vectors("shared", mine, _VECTOR_STRIDE, values)
        ptx.fence_shared_for_async()
        self.storage.staged.full(stage).arrive()

    def stage_panel(self, words: Fragment) -> None:
        stage = self.slots.wait()
        for chunk in range(len(words) // 4):
            address = self.storage.results[stage].chunk_address(self.row, chunk)
            ptx.store("shared", address, words[4 * chunk : 4 * chunk + 4])
        ptx.fence_shared_for_async()
        self.storage.staged.full(stage).arrive()


@dataclass(frozen=True)
class Writer:
    """The role of a warp."""

    storage: Storage
    arguments: Arguments
    stages: PipelineState

    @cute.jit
    def run(self) -> None:
        work_tiles = self.storage.scheduler.work_tiles()
        work = work_tiles.next()
        while work.exists:
            self.arguments.blocks(TILE).walk(work, self)
            self.write_key_gradient(work, DV, self.arguments.dv)
            self.write_key_gradient(work, DK, self.arguments.dk)
            work = work_tiles.next()
        tma.finish_writes()

    @cute.jit
    def visit(self, block: QueryBlock) -> None:
        if block.contributor.is_last:
            self.write_gradient(
                self.arguments.dq, block.queries.row, block.queries.rows, block.head
            )
        else:
            self.contribute(Share.of_step(self.arguments, block))

    @cute.jit
    def write_key_gradient(
        self, work: WorkTile, which: cutlass.Constexpr, array: cute.CopyAtom
    ) -> None:
        """Where no query sees the keys, every item stages zeros, and the last one's are written."""
        share = Share.of_item(self.arguments, work, which)
        head = self.arguments.blocks(TILE).kv_head(work)
        if share.turn.is_last | (work.tile.query_tiles == 0):
            rows = ptx.where(share.turn.is_last, work.tile.slot_rows, 0)
            self.write_gradient(array, work.tile.row, rows, head)
        else:
            self.contribute(share)

    def write_gradient(self, array: cute.CopyAtom, row: Value, rows: Value, head: Value) -> None:
        results = self.storage.results
        for column in range(0, self.storage.config.width, results.columns):
            stage = self.stages.wait()
            tma.Rows.of(array).store(results[stage], row, rows, head, column)
            self.release(stage)

    @cute.jit
    def contribute(self, share: Share) -> None:
        self.stages.peek()  # the warpgroup has seen that it is this item's turn
        semaphore.order_copies()
        for part in cutlass.range_constexpr(self.storage.config.width // _PART_COLUMNS):
            stage = self.stages.wait()
            copy = share.sum + part * _PART_BYTES, self.storage.results[stage].address, _PART_BYTES
            if share.turn.is_first:
                tma.store_bytes(*copy)
            else:
                tma.add_floats(*copy)
            self.release(stage)
        semaphore.release_after_copies(share.counter)

    def release(self, stage: Value) -> None:
        tma.finish_reads()
        self.storage.staged.empty(stage).arrive()
