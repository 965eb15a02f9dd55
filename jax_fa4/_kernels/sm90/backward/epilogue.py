"""The three warps that carry the results of the Hopper backward out.

Reading a turn's counter, the copy, and the fence before the turn is passed on each take a third of
a step or more, because they queue behind the other copies. A warp that did two of them in a row
would set the pace of the kernel.
"""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, range_constexpr

from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock, QueryBlocks
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import ptx, tma, wgmma
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Value, Variable
from jax_fa4._kernels.sm90.backward.storage import WARPGROUPS, Order, Storage
from jax_fa4._kernels.sm90.config import STRIP_QUERIES


@dataclass(frozen=True)
class Lookout:
    storage: Storage
    arguments: Arguments
    blocks: QueryBlocks
    slots: PipelineState
    spare_rows: Value

    @cute.jit
    def run(self) -> None:
        work_tiles = self.storage.scheduler.work_tiles()
        work = work_tiles.next()
        while work.exists:
            self.blocks.walk(work, self)
            work = work_tiles.next()

    def visit(self, block: QueryBlock) -> None:
        stage, queries = self.slots.wait(), block.queries
        sum_row = queries.row + self.spare_rows * queries.sequence
        place = block.index, block.head, queries.row, queries.rows, sum_row
        self.storage.write_order(stage, Order(*place, *block.contributor))
        self.storage.orders.full(stage).arrive()
        counter = ptx.address_of(self.arguments.dq_semaphores, block.index, block.head)
        semaphore.acquire(block.contributor, counter, self.arguments.deterministic != 0)
        self.storage.permits.full(stage).arrive()


@dataclass(frozen=True)
class Writer:
    storage: Storage
    arguments: Arguments
    blocks: QueryBlocks
    orders: PipelineState
    permits: PipelineState
    results: PipelineState
    unfinished: Variable  # 1 + the stage of an order whose copy may still be under way, or 0

    @classmethod
    def start(cls, storage: Storage, arguments: Arguments, blocks: QueryBlocks) -> Writer:
        states = storage.orders.consumer(), storage.permits.consumer(), storage.mail.collector()
        return cls(storage, arguments, blocks, *states, Variable(Int32))

    @cute.jit
    def run(self) -> None:
        work_tiles, key_stage = self.storage.scheduler.work_tiles(), Int32(0)
        work = work_tiles.next()
        while work.exists:
            for _ in range(self.blocks.count(work)):
                self.write_query_gradient()
            self.write_key_gradients(work, key_stage)
            work, key_stage = work_tiles.next(), (key_stage + 1) % self.storage.keys.stages
        tma.finish_writes()

    @cute.jit
    def write_query_gradient(self) -> None:
        stage = self.orders.wait()
        order = self.storage.read_order(stage)
        if order.turn.is_last & ~order.turn.is_first:
            # Waiting with a turn in hand would chain all the key tiles along a causal diagonal.
            self.finish_turn()
            self.wait_for_permit()
            self.offer_sums(order)
        else:
            self.offer_mailboxes()
            self.wait_for_permit()

        self.results.wait()
        for warpgroup in range_constexpr(WARPGROUPS):
            self.send(order, warpgroup)
        self.unfinished.set(stage + 1)

    def offer_mailboxes(self) -> None:
        """The warpgroups get them back before the last copy has reached global memory."""
        tma.finish_reads()
        self.storage.mail.full(0).arrive()
        self.finish_turn()

    @cute.jit
    def offer_sums(self, order: Order) -> None:
        offered = self.storage.mail.full(0)
        sums = [self.locate_sum(order, warpgroup) for warpgroup in range(WARPGROUPS)]
        offered.arrive_expecting(sum(size for _, size in sums))
        for warpgroup in range_constexpr(WARPGROUPS):
            block, size = sums[warpgroup]
            if size > 0:
                tma.load_bytes(self.storage.mailbox(warpgroup), block, size, offered)

    @cute.jit
    def send(self, order: Order, warpgroup: Constexpr) -> None:
        block, size = self.locate_sum(order, warpgroup)
        if order.turn.is_last:
            first, column = self.storage.dq_origin(warpgroup)
            row, rows = order.row + first, order.rows - first
            dq = self.storage.staged_dq(warpgroup)
            tma.Rows.of(self.arguments.dq).store(dq, row, rows, order.head, column)
        elif order.turn.is_first & (size > 0):
            tma.store_bytes(block, self.storage.mailbox(warpgroup), size)
        elif size > 0:
            tma.add_floats(block, self.storage.mailbox(warpgroup), size)

    def locate_sum(self, order: Order, warpgroup: int) -> tuple[Int64, Value]:
        """The address and bytes of the strips with real queries in a warpgroup's block of dQ."""
        queries, columns = self.storage.config.dq_block
        first, column = self.storage.dq_origin(warpgroup)
        place = order.head, column // columns, (order.sum_row + first) // STRIP_QUERIES
        strips = (ptx.clamp(order.rows - first, 0, queries) + STRIP_QUERIES - 1) // STRIP_QUERIES
        return ptx.address_of(self.arguments.dq_accum, *place), strips * STRIP_QUERIES * columns * 4

    def wait_for_permit(self) -> None:
        self.permits.wait()
        semaphore.order_copies()

    @cute.jit
    def finish_turn(self) -> None:
        if self.unfinished.get() != 0:
            tma.finish_writes()
            semaphore.order_copies()
            self.storage.permits.empty(self.unfinished.get() - 1).arrive()
            self.unfinished.set(0)

    def write_key_gradients(self, work: WorkTile, key_stage: Value) -> None:
        storage, splits_columns = self.storage, self.storage.config.splits_columns
        self.offer_mailboxes()
        self.results.wait()
        slot_rows = ptx.where(self.blocks.dkv_contributor(work).is_last, work.tile.slot_rows, 0)
        for warpgroup in range(WARPGROUPS):
            first = 0 if splits_columns else warpgroup * wgmma.ROWS
            dk, dv = storage.staged_dk(key_stage, warpgroup), storage.staged_dv(warpgroup)
            for array, tile in (self.arguments.dv, dv), (self.arguments.dk, dk):
                column = warpgroup * tile.columns if splits_columns else 0
                tma.Rows.of(array).store(
                    tile,
                    work.tile.row + first,
                    slot_rows - first,
                    self.blocks.kv_head(work),
                    column,
                )
        tma.finish_reads()
        storage.keys.empty(key_stage).arrive()


@dataclass(frozen=True)
class Releaser:
    storage: Storage
    arguments: Arguments
    blocks: QueryBlocks
    copied: PipelineState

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
        stage = self.copied.wait()
        order = self.storage.read_order(stage)
        self.storage.orders.empty(stage).arrive()
        if ~order.turn.is_last:
            semaphore.release(ptx.address_of(self.arguments.dq_semaphores, order.index, order.head))
