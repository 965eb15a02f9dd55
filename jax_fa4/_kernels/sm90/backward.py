"""The Hopper backward kernel: its launch, and the warps that move its data.

It is persistent. A work item is a tile of keys, whose dK and dV stay in registers while the query
tiles that see it go by (`backward_steps`). Each step also yields a part of a dQ, and the key tiles
sum those in turns (`records.Turn`), so no kernel runs after this one.

    warps       role
    0           claims an item and loads its K and V, then each step's Q, dO and notes
    1           waits for each step's turn at its dQ
    2, 3        write the results of one warpgroup each
    4 to 11     two warpgroups: the five products (`backward_products`)

    ring              filled by               emptied by
    keys              warp 0 (TMA)            warps 2 and 3, after storing the dK staged there
    values            warp 0 (TMA)            the warpgroups, after the item's last step
    steps             warp 0 (TMA)            the warpgroups, after dV and dK
    orders, permits   warp 1                  warps 2 and 3
    score_gradients   the warpgroups (dS)     the warpgroups, after dQ
    a mailbox         warp 2 or 3, with the   its warpgroup, which leaves a part of dQ, a finished
                      sum so far if needed    dQ, or dV
"""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64

from jax_fa4._kernels import backward_arguments, ptx, tma, turns
from jax_fa4._kernels.backward_arguments import Arguments
from jax_fa4._kernels.backward_steps import Step, Steps
from jax_fa4._kernels.barriers import Cursor, Ring
from jax_fa4._kernels.ptx import Value, Variable
from jax_fa4._kernels.records import Turn
from jax_fa4._kernels.scheduler import Work
from jax_fa4._kernels.sm90 import wgmma
from jax_fa4._kernels.sm90.backward_products import Differentiator
from jax_fa4._kernels.sm90.backward_storage import (
    FIRST_AT_DQ,
    LAST_AT_DQ,
    NEEDS_MASK,
    WARPGROUPS,
    Order,
    Storage,
    dq_block_bytes,
)
from jax_fa4._kernels.sm90.config import STRIP_QUERIES, BackwardConfig
from jax_fa4._kernels.tiles import SharedMemory, SharedTile

_THREADS = (1 + WARPGROUPS) * wgmma.THREADS
_MOVING_REGISTERS, _PRODUCT_REGISTERS = 24, 240


def launch(stream: CUstream, sm_count: Int32, *, config: BackwardConfig, **given: Value) -> None:
    box_rows = {
        **dict.fromkeys(["q", "dout"], config.queries),
        **dict.fromkeys(["k", "v"], config.keys),
        **dict.fromkeys(["dk", "dv"], wgmma.ROWS),
        "dq": config.dq_block[0],
    }
    arguments = backward_arguments.describe(given, box_rows)
    dtype, memory = given["q"].element_type, SharedMemory()
    Storage.allocate(memory, config, dtype)
    attention_backward(arguments, config, dtype).launch(
        grid=(sm_count, 1, 1),
        block=(_THREADS, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
    )


@cute.kernel
def attention_backward(arguments: Arguments, config: Constexpr, dtype: Constexpr) -> None:
    memory = SharedMemory.of_kernel()
    storage = Storage.allocate(memory, config, dtype)
    clear_mailboxes(storage)
    memory.initialise_barriers()
    steps = arguments.steps(config.keys)

    warp = ptx.warp()
    if warp < wgmma.WARPS:
        cute.arch.setmaxregister_decrease(_MOVING_REGISTERS)
        if warp == 0:
            Loader(storage, arguments, steps, storage.steps.producer()).run()
        elif warp == 1:
            Lookout(storage, arguments, steps, storage.orders.producer()).run()
        else:
            Writer.start(storage, arguments, steps, warp - 2).run()
    else:
        cute.arch.setmaxregister_increase(_PRODUCT_REGISTERS)
        Differentiator.start(storage, arguments, steps, warp - wgmma.WARPS).run()


@cute.jit
def clear_mailboxes(storage: Storage) -> None:
    """A partial tile's sum fills only part of a mailbox, but its warpgroup reads all of it."""
    size = WARPGROUPS * dq_block_bytes(storage.config)
    for offset in range(16 * cute.arch.thread_idx()[0], size, 16 * _THREADS):
        ptx.store("shared", storage.mailboxes + offset, [Int32(0)] * 4)
    ptx.fence_shared_for_async()


@dataclass(frozen=True)
class Loader:
    storage: Storage
    arguments: Arguments
    steps: Steps
    slots: Cursor

    @cute.jit
    def run(self) -> None:
        storage, inbox = self.storage, self.storage.scheduler.inbox()
        keys, values = storage.keys.producer(), storage.values.producer()
        claims = storage.scheduler.ring.producer()
        self.claim(claims)
        work = inbox.receive()
        while work.exists:
            self.load_keys(self.arguments.k, storage.keys, keys.wait(), storage.k, work)
            self.load_keys(self.arguments.v, storage.values, values.wait(), storage.v, work)
            self.steps.walk(work, self)
            self.claim(claims)
            work = inbox.receive()

    def claim(self, claims: Cursor) -> None:
        table, counter = self.arguments.key_table, self.arguments.counter
        self.storage.scheduler.claim(claims, table, counter, self.arguments.items_per_key_tile)

    def load_keys(
        self, array: cute.CopyAtom, ring: Ring, stage: Value, stages: SharedTile, work: Work
    ) -> None:
        full, head = ring.full(stage), self.steps.kv_head(work)
        full.arrive_expecting(stages.size)
        tma.Rows.of(array).load(stages[stage], work.tile.row, work.tile.rows, head, full)

    def visit(self, step: Step) -> None:
        storage, arguments, queries = self.storage, self.arguments, step.queries
        stage = self.slots.wait()
        notes, full = storage.notes(stage), storage.steps.full(stage)
        flags = (
            ptx.where(step.needs_mask, NEEDS_MASK, 0)
            | ptx.where(step.turn.is_first, FIRST_AT_DQ, 0)
            | ptx.where(step.turn.is_last, LAST_AT_DQ, 0)
        )
        ptx.elected("st.shared.b32 [$0], $1;", notes.flags, flags)
        pair_bytes = 8 * storage.config.queries
        full.arrive_expecting(storage.q.size + storage.dout.size + 2 * pair_bytes)
        for array, stages in (arguments.q, storage.q), (arguments.dout, storage.dout):
            tma.Rows.of(array).load(stages[stage], queries.row, queries.rows, step.head, full)
        statistics = ptx.address_of(arguments.statistics, step.index, step.head)
        tma.load_bytes(notes.log_totals, statistics, pair_bytes, full)
        intervals = ptx.address_of(arguments.intervals, step.index)
        tma.load_bytes(notes.intervals, intervals, pair_bytes, full)


@dataclass(frozen=True)
class Lookout:
    """Does the writers' reading of global memory.

    A load queues behind their copies and takes a third of a step, as do the copy itself and the
    fence after it. One warp doing all of that in a row would set the pace of the kernel.
    """

    storage: Storage
    arguments: Arguments
    steps: Steps
    slots: Cursor

    @cute.jit
    def run(self) -> None:
        inbox = self.storage.scheduler.inbox()
        work = inbox.receive()
        while work.exists:
            self.steps.walk(work, self)
            work = inbox.receive()

    def visit(self, step: Step) -> None:
        stage, queries = self.slots.wait(), step.queries
        place = step.index, step.head, queries.row, queries.rows, queries.sequence
        self.storage.write_order(stage, Order(*place, *step.turn))
        self.storage.orders.full(stage).arrive()
        counter = ptx.address_of(self.arguments.dq_counters, step.index, step.head)
        turns.wait_for(step.turn, counter, self.arguments.deterministic != 0, WARPGROUPS)
        self.storage.permits.full(stage).arrive()


@dataclass(frozen=True)
class Writer:
    """Carries a warpgroup's results out."""

    storage: Storage
    arguments: Arguments
    steps: Steps
    warpgroup: Value
    orders: Cursor
    permits: Cursor
    results: Cursor
    unfinished: Variable  # the counter of a turn whose copy may still be under way, or 0

    @classmethod
    def start(
        cls, storage: Storage, arguments: Arguments, steps: Steps, warpgroup: Value
    ) -> Writer:
        results = storage.mailbox(warpgroup).ring.collector()
        cursors = storage.orders.consumer(), storage.permits.consumer(), results
        return cls(storage, arguments, steps, warpgroup, *cursors, Variable(Int64))

    @cute.jit
    def run(self) -> None:
        inbox, key_stage = self.storage.scheduler.inbox(), Int32(0)
        work = inbox.receive()
        while work.exists:
            for _ in range(self.steps.count(work)):
                self.write_query_gradient()
            self.write_key_gradients(work, key_stage)
            work, key_stage = inbox.receive(), (key_stage + 1) % self.storage.keys.stages
        tma.finish_writes()

    @cute.jit
    def write_query_gradient(self) -> None:
        mailbox, stage = self.storage.mailbox(self.warpgroup), self.orders.wait()
        order, offered = self.storage.read_order(stage), mailbox.ring.full(0)
        turn = Turn(order.rank, order.contributors)
        block, size = self.locate_sum(order)

        if turn.is_last & ~turn.is_first:
            # Waiting with a turn in hand would chain all the key tiles along a causal diagonal.
            if ~self.permits.is_ready():
                self.finish_turn()
            self.wait_for_permit(stage)
            offered.arrive_expecting(size)
            if size > 0:
                tma.load_bytes(mailbox.address, block, size, offered)
            self.finish_turn()
        else:
            offered.arrive()
            self.finish_turn()
            self.wait_for_permit(stage)

        self.results.wait()
        if turn.is_last:
            first, column = self.storage.dq_origin(self.warpgroup)
            dq = mailbox.tile(*self.storage.config.dq_block, self.storage.q.dtype)
            row, rows = order.row + first, order.rows - first
            tma.Rows.of(self.arguments.dq).store(dq, row, rows, order.head, column)
        else:
            if turn.is_first & (size > 0):
                tma.store_bytes(block, mailbox.address, size)
            elif size > 0:
                tma.add_floats(block, mailbox.address, size)
            self.unfinished.set(ptx.address_of(self.arguments.dq_counters, order.index, order.head))
        tma.finish_reads()

    def locate_sum(self, order: Order) -> tuple[Value, Value]:
        """The address and bytes of the strips with real queries in this warpgroup's block of dQ."""
        queries, columns = self.storage.config.dq_block
        first, column = self.storage.dq_origin(self.warpgroup)
        # Each earlier sequence may have left its last strip partly empty.
        row = order.row + first + (STRIP_QUERIES - 1) * order.sequence
        place = order.head, column // columns, row // STRIP_QUERIES
        strips = (ptx.clamp(order.rows - first, 0, queries) + STRIP_QUERIES - 1) // STRIP_QUERIES
        return ptx.address_of(self.arguments.dq_sums, *place), strips * STRIP_QUERIES * columns * 4

    def wait_for_permit(self, stage: Value) -> None:
        self.permits.wait()
        self.storage.orders.empty(stage).arrive()
        turns.order_copies()

    @cute.jit
    def finish_turn(self) -> None:
        """Comes after the next offer, so that the warpgroup does not wait for global memory."""
        if self.unfinished.get() != 0:
            turns.pass_on_copies(self.unfinished.get())
            self.unfinished.set(0)

    def write_key_gradients(self, work: Work, key_stage: Value) -> None:
        storage, warpgroup = self.storage, self.warpgroup
        storage.mailbox(warpgroup).ring.full(0).arrive()
        self.finish_turn()
        self.results.wait()

        splits_columns = storage.config.splits_columns
        first = 0 if splits_columns else warpgroup * wgmma.ROWS
        rows = ptx.where(self.steps.key_turn(work).is_last, work.tile.slot_rows - first, 0)
        dk, dv = storage.staged_dk(key_stage, warpgroup), storage.staged_dv(warpgroup)
        for array, tile in (self.arguments.dv, dv), (self.arguments.dk, dk):
            column = warpgroup * tile.columns if splits_columns else 0
            tma.Rows.of(array).store(
                tile, work.tile.row + first, rows, self.steps.kv_head(work), column
            )
        tma.finish_reads()
        storage.keys.empty(key_stage).arrive()
