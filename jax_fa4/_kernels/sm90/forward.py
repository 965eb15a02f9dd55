"""The Hopper forward kernel: persistent, with each warpgroup's softmax under the others' products.

A work item is a tile of queries and one head. Its keys are taken in blocks from the tile's `start`.

    warps       role
    0           claims work items
    1           loads Q, and stores the output, which is staged where its Q was
    2, 3        load K, load V
    4 onwards   two or three warpgroups, 64 queries each: S = Q K', softmax, O += P V

    ring        filled by       emptied by
    queries     warp 1 (TMA)    the warpgroups, once they have put the output there
    keys        warp 2 (TMA)    the warpgroups, after Q K'
    values      warp 3 (TMA)    the warpgroups, after P V

The warpgroups take turns to start a pair of products, Q K' of one block and P V of the one before,
and do the softmax while the others have their turns. With two stages of Q that rhythm carries on
across work items: the first Q K' of one pairs with the last P V of the previous.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Numeric, const_expr

from jax_fa4._kernels import ptx, tma
from jax_fa4._kernels.barriers import Cursor, Ring
from jax_fa4._kernels.kv_source import KeyRows
from jax_fa4._kernels.ptx import Fragment, Value
from jax_fa4._kernels.records import QueryTile
from jax_fa4._kernels.scheduler import Scheduler, Work
from jax_fa4._kernels.sm90 import wgmma
from jax_fa4._kernels.sm90.config import ForwardConfig
from jax_fa4._kernels.sm90.row_softmax import RowSoftmax, masked
from jax_fa4._kernels.softmax import ScoreScale
from jax_fa4._kernels.tiles import SharedMemory, SharedTile

# Registers per thread of (the first warpgroup, each of the others), by how many others there are.
_REGISTERS = {2: (40, 232), 3: (32, 160)}
# The next item is claimed this many blocks of K before the end, which covers the claim's latency.
_CLAIM_AHEAD = 3


@dataclass(frozen=True)
class Storage:
    q: SharedTile
    k: SharedTile
    v: SharedTile
    queries: Ring
    keys: Ring
    values: Ring
    scheduler: Scheduler
    config: ForwardConfig

    @classmethod
    def allocate(cls, memory: SharedMemory, config: ForwardConfig, dtype: type[Numeric]) -> Storage:
        warps = config.warpgroups * wgmma.WARPS
        width = max(config.key_width, config.value_width)
        return cls(
            q=memory.tile(config.queries, width, dtype, config.query_stages),
            k=memory.tile(config.keys, config.key_width, dtype, config.key_stages),
            v=memory.tile(config.keys, config.value_width, dtype, config.value_stages),
            queries=memory.ring(config.query_stages, 1, warps),
            keys=memory.ring(config.key_stages, 1, warps),
            values=memory.ring(config.value_stages, 1, warps),
            scheduler=Scheduler.allocate(memory, QueryTile, warps + 3),
            config=config,
        )

    def query(self, stage: Value) -> SharedTile:
        return self.q[stage].panel_slice(0, self.k.panels)

    def output(self, stage: Value) -> SharedTile:
        return self.q[stage].panel_slice(0, self.v.panels)


class Arguments(NamedTuple):
    q: cute.CopyAtom
    k: cute.CopyAtom
    v: cute.CopyAtom
    out: cute.CopyAtom
    lse: cute.Tensor
    table: cute.Tensor
    intervals: cute.Tensor
    counter: cute.Tensor
    page_table: cute.Tensor | None
    page_size: Int32
    sinks: cute.Tensor | None
    scale: ScoreScale
    group: Int32


def launch(
    stream: CUstream,
    sm_count: Int32,
    *,
    config: ForwardConfig,
    box_rows: int,
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    out: cute.Tensor,
    scale: Float32,
    softcap: Float32 | None = None,
    **others: Value,
) -> None:
    arguments = Arguments(
        q=tma.describe(q, config.queries),
        k=tma.describe(k, box_rows),
        v=tma.describe(v, box_rows),
        out=tma.describe(out, config.queries),
        scale=ScoreScale.of(scale, softcap),
        group=q.shape[1] // k.shape[1],
        **others,
    )
    memory = SharedMemory()
    Storage.allocate(memory, config, q.element_type)
    attention_forward(arguments, config, box_rows, q.element_type).launch(
        grid=(sm_count, 1, 1),
        block=((1 + config.warpgroups) * wgmma.THREADS, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
    )


@cute.kernel
def attention_forward(
    arguments: Arguments, config: Constexpr, box_rows: Constexpr, dtype: Constexpr
) -> None:
    memory = SharedMemory.of_kernel()
    storage = Storage.allocate(memory, config, dtype)
    memory.initialise_barriers()
    key_rows = KeyRows(box_rows, arguments.page_table, arguments.page_size)

    warp = ptx.warp()
    if warp < wgmma.WARPS:
        cute.arch.setmaxregister_decrease(_REGISTERS[config.warpgroups][0])
        if warp == 0:
            storage.scheduler.serve(arguments.table, arguments.counter, arguments.lse.shape[1])
        elif warp == 1:
            move_queries(storage, tma.Rows.of(arguments.q), tma.Rows.of(arguments.out))
        elif warp == 2:
            load_blocks(storage, key_rows, tma.Rows.of(arguments.k), arguments.group, True)
        else:
            load_blocks(storage, key_rows, tma.Rows.of(arguments.v), arguments.group, False)
    else:
        cute.arch.setmaxregister_increase(_REGISTERS[config.warpgroups][1])
        Attender.start(storage, arguments, warp - wgmma.WARPS).run()


def block_count(tile: QueryTile, keys: int) -> Value:
    """A tile that sees no key still takes one block, of zeros, so that no role has a special case."""
    return ptx.where(tile.end > 0, (tile.end - tile.start + keys - 1) // keys, 1)


@cute.jit
def move_queries(storage: Storage, q: tma.Rows, out: tma.Rows) -> None:
    inbox, ring = storage.scheduler.inbox(), storage.queries
    outputs = ring.collector()
    work = inbox.receive()
    load_queries(storage, q, work, 0)
    stage = Int32(0)
    while work.exists:
        following = inbox.receive()
        if const_expr(ring.stages == 2):
            load_queries(storage, q, following, stage ^ 1)
        outputs.wait()
        out.store(storage.output(stage), work.tile.row, work.tile.slot_rows, work.head)
        tma.finish_reads()
        if const_expr(ring.stages == 1):
            load_queries(storage, q, following, 0)
        work, stage = following, (stage + 1) % ring.stages
    tma.finish_writes()


@cute.jit
def load_queries(storage: Storage, q: tma.Rows, work: Work, stage: Value) -> None:
    if work.exists:
        tile, full = storage.query(stage), storage.queries.full(stage)
        full.arrive_expecting(tile.size)
        q.load(tile, work.tile.row, work.tile.rows, work.head, full)


@cute.jit
def load_blocks(
    storage: Storage, key_rows: KeyRows, array: tma.Rows, group: Int32, is_keys: Constexpr
) -> None:
    ring, stages = (storage.keys, storage.k) if const_expr(is_keys) else (storage.values, storage.v)
    inbox, slots = storage.scheduler.inbox(), ring.producer()
    work = inbox.receive()
    while work.exists:
        blocks, head = block_count(work.tile, stages.rows), work.head // group
        for block in range(blocks):
            if const_expr(is_keys):
                if block == max(blocks - _CLAIM_AHEAD, 0):
                    storage.scheduler.request()
            first_key = work.tile.start + block * stages.rows
            key_rows.load(array, ring, slots, stages, work.tile, first_key, head)
        work = inbox.receive()


class Item(NamedTuple):
    """A work item as a thread of a warpgroup holds it."""

    work: Work
    query_stage: Value
    intervals: list[list[Value]]  # of this thread's two rows


class Running(NamedTuple):
    """A product in flight, and the stage of K or V that it reads."""

    product: wgmma.Pending
    stage: Value


@dataclass(frozen=True)
class Attender:
    """The role of a warpgroup."""

    storage: Storage
    arguments: Arguments
    warp: Value  # among the warps of this role
    queries: Cursor
    keys: Cursor
    values: Cursor

    @classmethod
    def start(cls, storage: Storage, arguments: Arguments, warp: Value) -> Attender:
        rings = storage.queries, storage.keys, storage.values
        return cls(storage, arguments, warp, *(ring.consumer() for ring in rings))

    @cute.jit
    def run(self) -> None:
        config, inbox = self.storage.config, self.storage.scheduler.inbox()
        if self.warpgroup == config.warpgroups - 1:
            self.pass_turn()
        out = wgmma.zeros(config.value_width)
        work = inbox.receive()
        while work.exists:
            item = self.open(work)
            self.take_turn()
            scoring = self.start_scores(item)
            self.pass_turn()
            scores = self.finish_scores(scoring, item, work.tile.start, later=0)
            softmax, weights, _ = RowSoftmax.empty().absorb(scores, self.arguments.scale.outer)
            p = ptx.pack(weights, self.storage.v.dtype)

            softmax, p, out = self.later_blocks(item, softmax, p, out)
            work = inbox.receive()
            if const_expr(config.query_stages == 2):
                while work.exists:
                    item, softmax, p, out = self.change_item(item, work, softmax, p, out)
                    softmax, p, out = self.later_blocks(item, softmax, p, out)
                    work = inbox.receive()

            self.take_turn()
            summing = self.start_values(p, out, block_count(item.work.tile, config.keys) > 1)
            self.pass_turn()
            out = self.finish_values(summing)
            self.write_results(item, softmax, out)
        if self.warpgroup == 0:  # takes up the turn that the last warpgroup passed on
            self.take_turn()

    @cute.jit
    def later_blocks(
        self, item: Item, softmax: RowSoftmax, p: Fragment, out: Fragment
    ) -> tuple[RowSoftmax, Fragment, Fragment]:
        """The main loop. `p` is one block ahead of `out`, before and after."""
        tile = item.work.tile
        first_key = tile.start + self.storage.config.keys
        accumulate = Boolean(False)
        while first_key < tile.end:
            self.take_turn()
            scoring = self.start_scores(item)
            summing = self.start_values(p, out, accumulate)
            self.pass_turn()
            scores = self.finish_scores(scoring, item, first_key, later=1)
            softmax, weights, rescale = softmax.absorb(scores, self.arguments.scale.outer)
            softmax.complete()
            out = self.finish_values(summing)
            p = ptx.pack(weights, self.storage.v.dtype)
            if rescale.needed:
                out = wgmma.scale_rows(out, rescale.factors)
            first_key, accumulate = first_key + self.storage.config.keys, Boolean(True)
        return softmax, p, out

    def change_item(
        self, item: Item, work: Work, softmax: RowSoftmax, p: Fragment, out: Fragment
    ) -> tuple[Item, RowSoftmax, Fragment, Fragment]:
        """Ends `item` while it takes in the first block of `work`."""
        following = self.open(work)
        self.take_turn()
        scoring = self.start_scores(following)
        summing = self.start_values(p, out, block_count(item.work.tile, self.storage.k.rows) > 1)
        self.pass_turn()
        scores = self.finish_scores(scoring, following, work.tile.start, later=1)
        fresh, weights, _ = RowSoftmax.empty().absorb(scores, self.arguments.scale.outer)
        fresh.complete()
        out = self.finish_values(summing)
        p = ptx.pack(weights, self.storage.v.dtype)
        self.write_results(item, softmax, out)
        return following, fresh, p, out

    @property
    def warpgroup(self) -> Value:
        return self.warp >> 2

    def take_turn(self) -> None:
        ptx.sync_threads(1 + self.warpgroup, 2 * wgmma.THREADS)

    def pass_turn(self) -> None:
        is_last = self.warpgroup == self.storage.config.warpgroups - 1
        ptx.arrive_threads(ptx.where(is_last, 1, 2 + self.warpgroup), 2 * wgmma.THREADS)

    def open(self, work: Work) -> Item:
        rows = wgmma.thread_rows(self.warp)
        addresses = [ptx.address_of(self.arguments.intervals, work.index, row) for row in rows]
        # Not "global.nc": the assembler would move those loads down to their first use.
        intervals = [ptx.load("global", address, Int32, 2) for address in addresses]
        return Item(work, self.queries.wait(), intervals)

    def start_scores(self, item: Item) -> Running:
        q = self.storage.query(item.query_stage).row_slice(self.warpgroup * wgmma.ROWS, wgmma.ROWS)
        stage = self.keys.wait()
        return Running(wgmma.multiply(q, self.storage.k[stage].T), stage)

    @cute.jit
    def finish_scores(
        self, scoring: Running, item: Item, first_key: Value, later: Constexpr
    ) -> Fragment:
        products = scoring.product.wait(later)
        self.storage.keys.empty(scoring.stage).arrive()
        scores = self.arguments.scale.capped(products)
        needs_mask = item.work.tile.needs_mask(first_key, self.storage.config.keys)
        if needs_mask:
            scores = masked(scores, item.intervals, first_key)
        return scores

    def start_values(self, p: Fragment, out: Fragment, accumulate: Value) -> Running:
        stage = self.values.wait()
        return Running(wgmma.multiply(p, self.storage.v[stage], out, accumulate), stage)

    def finish_values(self, summing: Running) -> Fragment:
        out = summing.product.wait()
        self.storage.values.empty(summing.stage).arrive()
        return out

    def write_results(self, item: Item, softmax: RowSoftmax, out: Fragment) -> None:
        tile, head, sinks = item.work.tile, item.work.head, self.arguments.sinks
        rows = wgmma.thread_rows(self.warp)
        sink = None if sinks is None else sinks[head]
        results = softmax.finish(sink, [row < tile.rows for row in rows])

        out = wgmma.scale_rows(out, [result.normaliser for result in results])
        packed = ptx.pack(out, self.storage.q.dtype)
        packed = wgmma.keep_rows(packed, [result.has_keys for result in results])
        wgmma.store(self.storage.output(item.query_stage), packed, self.warp)
        ptx.fence_shared_for_async()
        self.storage.queries.empty(item.query_stage).arrive()

        for row, result in zip(rows, results, strict=True):
            writes = (row < tile.slot_rows) & (ptx.lane() & 3 == 0)
            address = ptx.address_of(self.arguments.lse, tile.row + row, head)
            ptx.asm("@$2 st.global.f32 [$0], $1;", address, result.lse, writes)
