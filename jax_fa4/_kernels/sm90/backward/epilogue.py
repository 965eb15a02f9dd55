"""The three warps that write the Hopper backward's gradients to global memory.

Each block's dQ takes three slow operations: acquiring its semaphore, the bulk copy, and the fence
that precedes the semaphore's release. Each lasts a third of an iteration or more, because it queues
behind the kernel's other copies. A warp that did two of them in a row would set the pace of the
kernel, so each has a warp of its own. With one warp for each consumer warpgroup, which both copies
and releases, an iteration takes 13% more cycles (a prototype, on an H200 at 16k tokens).
"""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, const_expr, range_constexpr

from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock, QueryBlocks
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import ptx, tma, wgmma
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Value, Variable
from jax_fa4._kernels.sm90.backward.config import DQ_ROW_GROUP, DQ_WARP_COLUMNS
from jax_fa4._kernels.sm90.backward.storage import WARPGROUPS, DqTarget, Storage


@dataclass(frozen=True)
class SemaphoreWaiter:
    """Runs ahead of the writer: says where each dQ goes, and acquires its semaphore."""

    storage: Storage
    arguments: Arguments
    blocks: QueryBlocks
    target_producer: PipelineState
    spare_rows: Value  # after each sequence in `dq_accum`

    @cute.jit
    def run(self) -> None:
        work_tiles = self.storage.scheduler.work_tiles()
        tickets = (
            self.storage.tickets.reader() if const_expr(self.storage.tickets is not None) else None
        )
        work = work_tiles.next()
        while work.exists:
            self.blocks.walk(work, self, tickets)
            work = work_tiles.next()

    def visit(self, block: QueryBlock) -> None:
        stage, queries = self.target_producer.wait(), block.queries
        accum_row = queries.row + self.spare_rows * queries.sequence
        location = block.index, block.head, queries.row, queries.rows, accum_row
        self.storage.write_dq_target(stage, DqTarget(*location, *block.contributor))
        self.storage.dq_target_pipeline.full(stage).arrive()
        address = ptx.address_of(self.arguments.dq_semaphores, block.index, block.head)
        semaphore.acquire(block.contributor, address, self.arguments.deterministic != 0)
        self.storage.semaphore_pipeline.full(stage).arrive()


@dataclass(frozen=True)
class GradientWriter:
    """Copies what the consumers have staged: each block's dQ, then the work tile's dK and dV."""

    storage: Storage
    arguments: Arguments
    blocks: QueryBlocks
    target_consumer: PipelineState
    semaphore_consumer: PipelineState
    staging_collector: PipelineState
    in_flight: Variable  # 1 + the stage of the dQ target whose copy may be in flight, or 0

    @classmethod
    def start(cls, storage: Storage, arguments: Arguments, blocks: QueryBlocks) -> GradientWriter:
        states = (
            storage.dq_target_pipeline.consumer(),
            storage.semaphore_pipeline.consumer(),
            storage.staging_pipeline.collector(),
        )
        return cls(storage, arguments, blocks, *states, Variable(Int32))

    @cute.jit
    def run(self) -> None:
        work_tiles, key_stage = self.storage.scheduler.work_tiles(), Int32(0)
        work = work_tiles.next()
        while work.exists:
            kv_head = self.blocks.kv_head(work)
            for _ in range(self.blocks.count(work)):
                self.write_dq(kv_head)
            self.write_dk_and_dv(work, kv_head, key_stage)
            work, key_stage = work_tiles.next(), (key_stage + 1) % self.storage.k_pipeline.stages
        tma.finish_writes()

    @cute.jit
    def write_dq(self, kv_head: Value) -> None:
        stage = self.target_consumer.wait()
        target = self.storage.read_dq_target(stage)
        if target.contributor.is_last & ~target.contributor.is_first:
            # The last contributor waits for all the others, and loads their sum for the consumers.
            # The previous block's semaphore is released before that wait. Under a causal mask each
            # key tile is last for some block, so if it held a semaphore meanwhile, each would delay
            # the next, along the whole diagonal.
            self.finish_previous_copy()
            self.wait_for_semaphore()
            self.offer_buffers_with_accum(target)
        else:
            self.offer_buffers()
            self.wait_for_semaphore()

        self.staging_collector.wait()
        for warpgroup in range_constexpr(WARPGROUPS):
            self.copy_dq(target, kv_head, warpgroup)
        self.in_flight.set(stage + 1)

    def offer_buffers(self) -> None:
        """Gives the consumers the buffers as soon as the previous copy has read them.

        Only then does it wait for that copy to reach global memory, which takes longer.
        """
        tma.finish_reads()
        self.storage.staging_pipeline.full(0).arrive()
        self.finish_previous_copy()

    @cute.jit
    def offer_buffers_with_accum(self, target: DqTarget) -> None:
        """Gives the consumers the buffers, filled with the sum of the other contributors."""
        offered = self.storage.staging_pipeline.full(0)
        ranges = [self.accum_range(target, warpgroup) for warpgroup in range(WARPGROUPS)]
        offered.arrive_expecting(sum(size for _, size in ranges))
        for warpgroup in range_constexpr(WARPGROUPS):
            address, size = ranges[warpgroup]
            if size > 0:
                tma.load_bytes(self.storage.staging_buffer(warpgroup), address, size, offered)

    @cute.jit
    def copy_dq(self, target: DqTarget, kv_head: Value, warpgroup: Constexpr) -> None:
        """The last contributor stores dQ itself. The first stores to `dq_accum`, and others add."""
        address, size = self.accum_range(target, warpgroup)
        if target.contributor.is_last:
            first, column = self.storage.dq_origin(warpgroup)
            row, rows = target.row + first, target.rows - first
            column = self.storage.result_column(column, kv_head)
            dq = self.storage.staged_dq(warpgroup)
            self.arguments.dq.store(dq, row, rows, target.head, column)
        elif target.contributor.is_first & (size > 0):
            tma.store_bytes(address, self.storage.staging_buffer(warpgroup), size)
        elif size > 0:
            tma.add_floats(address, self.storage.staging_buffer(warpgroup), size)

    def accum_range(self, target: DqTarget, warpgroup: int) -> tuple[Int64, Value]:
        """The address and bytes in `dq_accum` of a warpgroup's row groups with real queries.

        It takes the parts of `dq_accum` for all its columns as one, with wider groups.
        """
        config = self.storage.config
        queries, columns = config.dq_block(warpgroup)
        columns = columns * config.dq_warps(warpgroup) // wgmma.WARPS
        first, column = self.storage.dq_origin(warpgroup)
        group = (target.accum_row + first) // DQ_ROW_GROUP
        index = target.head, column // DQ_WARP_COLUMNS, group * (columns // DQ_WARP_COLUMNS)
        groups = (ptx.clamp(target.rows - first, 0, queries) + DQ_ROW_GROUP - 1) // DQ_ROW_GROUP
        return ptx.address_of(self.arguments.dq_accum, *index), groups * DQ_ROW_GROUP * columns * 4

    def wait_for_semaphore(self) -> None:
        self.semaphore_consumer.wait()
        semaphore.order_copies()

    @cute.jit
    def finish_previous_copy(self) -> None:
        """Waits until the previous dQ is in global memory, and has its semaphore released.

        Without the fence before a release, sums are wrong and an iteration is only 2% shorter (a
        prototype, on an H200), so there is little to gain from a cheaper one.
        """
        if self.in_flight.get() != 0:
            tma.finish_writes()
            semaphore.order_copies()
            self.storage.semaphore_pipeline.empty(self.in_flight.get() - 1).arrive()
            self.in_flight.set(0)

    def write_dk_and_dv(self, work: WorkTile, kv_head: Value, key_stage: Value) -> None:
        storage = self.storage
        self.offer_buffers()
        self.staging_collector.wait()
        # Any contributor but the last has put its dK and dV in `dkv_accum`, and stores no rows.
        slot_rows = ptx.where(self.blocks.dkv_contributor(work).is_last, work.tile.slot_rows, 0)
        for warpgroup in range(WARPGROUPS):
            first, column = storage.dkv_origin(warpgroup)
            place = work.tile.row + first, slot_rows - first, kv_head
            dk, dv = (
                storage.staged_dk(key_stage, warpgroup),
                storage.staged_dv(key_stage, warpgroup),
            )
            for array, tile in (self.arguments.dv, dv), (self.arguments.dk, dk):
                array.store(tile, *place, storage.result_column(column, kv_head))
        tma.finish_reads()
        storage.k_pipeline.empty(key_stage).arrive()
        if storage.tickets is not None:
            storage.tickets.finish_work_tile(self.blocks.shares_dkv)


@dataclass(frozen=True)
class SemaphoreReleaser:
    """Releases a dQ's semaphore once the writer's copy has reached global memory."""

    storage: Storage
    arguments: Arguments
    blocks: QueryBlocks
    semaphore_collector: PipelineState

    @cute.jit
    def run(self) -> None:
        work_tiles = self.storage.scheduler.work_tiles()
        work = work_tiles.next()
        while work.exists:
            for _ in range(self.blocks.count(work)):
                self.release()
            work = work_tiles.next()

    @cute.jit
    def release(self) -> None:
        stage = self.semaphore_collector.wait()
        target = self.storage.read_dq_target(stage)
        self.storage.dq_target_pipeline.empty(stage).arrive()
        if ~target.contributor.is_last:  # nobody waits for the last
            address = ptx.address_of(self.arguments.dq_semaphores, target.index, target.head)
            semaphore.release(address)
