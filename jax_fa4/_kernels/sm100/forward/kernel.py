"""The Blackwell forward kernel: FlashAttention-4's algorithm, persistent.

A work item is one head and two tiles of 128 queries (one, for the widest heads). A step takes one
block of its keys, and the steps run on from each item into the next without a pause.

    warps       role
    0           claims work items
    1           loads Q, K and V
    2           starts the products: S = Q K' and O += P V
    3           stores the output
    4-7         correction: rescales O when a row's maximum has moved, and normalises it at the end
    8-15        softmax, a warpgroup for each tile and a thread for each row: S to P
    16-19       with an fp8 cache, widen K and V (`forward_widening`)

    pipeline        a stage is          filled by       emptied by
    queries     a tile's Q          TMA             the item's last Q K'
    keys        a block of K        TMA, or widen   the step's Q K'
    values      a block of V        TMA, or widen   the step's P V
    scales      a block's scales    widen           softmax
    scores      a tile's S          Q K'            softmax, once S is in registers
    factors     a tile's factors    softmax         (with the weights)
    weights     a tile's P and O    softmax and     P V
                                    correction
    staged      a panel of output   correction      store

Tensor memory holds each tile's O and P, and one S that the tiles take turns to use:

    tensor cores    | Q0 K'(j) | P0 V(j-1) | Q1 K'(j) | P1 V(j-1) | Q0 K'(j+1) | P0 V(j) | ...
    tile 0                     | load S |       softmax(j)                     |
    tile 1           softmax(j-1)                     | load S |       softmax(j) ...

So a softmax has the time of four products. And as P does not overwrite S, nothing depends on the
order of two products with different accumulators, which the ISA leaves open.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, const_expr

from jax_fa4._core.score_mod import Indices
from jax_fa4._core.tiles import KeyBlocks
from jax_fa4._kernels.common import forward_arguments, score_hook
from jax_fa4._kernels.common.forward_arguments import Arguments
from jax_fa4._kernels.common.fp8_blocks import Scales
from jax_fa4._kernels.common.kv_source import KeyRows
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.common.score_hook import ScoreHook
from jax_fa4._kernels.common.softmax import finish_row
from jax_fa4._kernels.hardware import f32x2, ptx, tcgen05, tma, tmem
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.hardware.tmem import TmemTile
from jax_fa4._kernels.sm100.forward.config import TILE_ROWS, ForwardConfig
from jax_fa4._kernels.sm100.forward.softmax import RowSoftmax, masked, scaled_by_key, weigh
from jax_fa4._kernels.sm100.forward.storage import WARPS, BlockStages, Storage, thread_row
from jax_fa4._kernels.sm100.forward.widening import Widener
from jax_fa4._kernels.sm100.packed_math import PackedMath

_SCHEDULE_WARP, _LOAD_WARP, _MMA_WARP = range(3)
_CORRECTION_WARPGROUP, _SOFTMAX_WARPGROUP = 1, 2
_END_BARRIER = 1
# The next item is claimed this many blocks of K before the end, which covers the claim's latency.
_CLAIM_AHEAD = 3
_PART_KEYS = 64  # of P, computed and stored at a time
_CORRECTION_COLUMNS = 16  # of O, in registers at a time


def launch(
    stream: CUstream, sm_count: Int32, *, config: ForwardConfig, box_rows: int, **given: Value
) -> None:
    arguments = forward_arguments.describe(given, TILE_ROWS, box_rows)
    dtypes = tuple(given[name].element_type for name in "qkv")
    memory = SharedMemory()
    Storage.allocate(memory, config, *dtypes)
    attention_forward(arguments, config, box_rows, dtypes).launch(
        grid=(sm_count, 1, 1),
        block=(32 * WARPS * config.warpgroups, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
    )


@cute.kernel
def attention_forward(
    arguments: Arguments, config: Constexpr, box_rows: Constexpr, dtypes: Constexpr
) -> None:
    memory = SharedMemory.of_kernel()
    storage = Storage.allocate(memory, config, *dtypes)
    key_rows = KeyRows(box_rows, arguments.page_table, arguments.page_size)
    warp = ptx.warp()
    if warp == _MMA_WARP:
        ptx.elected("st.shared.b32 [$0], $1;", storage.starts + 4, memory.base)
        tmem.allocate(storage.starts)
    memory.initialise_barriers()

    warpgroup, tmem_users = warp >> 2, 32 * (1 + WARPS * (1 + config.tiles))
    if warpgroup == 0:
        cute.arch.setmaxregister_decrease(config.registers.control)
        if warp == _SCHEDULE_WARP:
            scheduler = storage.for_role().scheduler
            scheduler.serve(arguments.table, arguments.counter, arguments.lse.shape[1])
        elif warp == _LOAD_WARP:
            load(storage.for_role(), arguments, key_rows)
        elif warp == _MMA_WARP:
            own = storage.for_role()
            multiply(own)
            ptx.sync_threads(_END_BARRIER, tmem_users)
            tmem.free(own.tmem_start)
        else:
            store(storage.for_role(), tma.Rows.of(arguments.out))
    elif warpgroup == _CORRECTION_WARPGROUP:
        cute.arch.setmaxregister_decrease(config.registers.correction)
        correct(storage.for_role(), warp)
        ptx.arrive_threads(_END_BARRIER, tmem_users)
    elif warpgroup < _SOFTMAX_WARPGROUP + config.tiles:
        cute.arch.setmaxregister_increase(config.registers.softmax)
        SoftmaxRole(storage.for_role(), arguments, warp).run()
        ptx.arrive_threads(_END_BARRIER, tmem_users)
    elif const_expr(config.fp8):
        cute.arch.setmaxregister_decrease(config.registers.widening)
        scales = arguments.k_scale, arguments.v_scale
        Widener(storage.for_role(), key_rows, scales, arguments.group, warp).run()


@cute.jit
def load(storage: Storage, arguments: Arguments, key_rows: KeyRows) -> None:
    """Loads in the order of use, in which K is one block ahead of V."""
    config, work_tiles = storage.config, storage.scheduler.work_tiles()
    keys = BlockLoader(storage.k, storage.k.pipeline.producer(), tma.Rows.of(arguments.k), key_rows)
    values = BlockLoader(
        storage.v, storage.v.pipeline.producer(), tma.Rows.of(arguments.v), key_rows
    )
    parity = Int32(0)
    work = work_tiles.next()
    while work.exists:
        key_blocks = storage.key_blocks(work)
        blocks, head = key_blocks.count, work.head // arguments.group
        keys.load(key_blocks, 0, head)
        for tile in cutlass.range_constexpr(config.tiles):
            load_queries(storage, tma.Rows.of(arguments.q), work, tile, parity)
        for block in cutlass.range(blocks, unroll=1):
            if block == max(blocks - _CLAIM_AHEAD, 0):
                storage.scheduler.request()
            if block + 1 < blocks:
                keys.load(key_blocks, block + 1, head)
            values.load(key_blocks, block, head)
        work, parity = work_tiles.next(), parity ^ 1


def load_queries(storage: Storage, q: tma.Rows, work: WorkTile, tile: int, parity: Value) -> None:
    first, full = tile * TILE_ROWS, storage.queries.full(tile)
    storage.queries.empty(tile).wait(parity ^ 1)
    full.arrive_expecting(storage.q.size)
    q.load(storage.q[tile], work.tile.row + first, work.tile.rows - first, work.head, full)


@dataclass(frozen=True)
class BlockLoader:
    stages: BlockStages
    slots: PipelineState
    array: tma.Rows
    key_rows: KeyRows

    @cute.jit
    def load(self, blocks: KeyBlocks, block: Value, head: Value) -> None:
        stored, box_rows = self.stages.stored_at(0), self.key_rows.box_rows
        first_key = blocks.first_key(block)
        keys = blocks.keys_to_load(first_key)
        # Lane i looks up box i, while the stage drains.
        rows = self.key_rows.row_of(blocks.queries, first_key + ptx.lane() * box_rows)
        stage = self.slots.wait()
        full, boxes = self.stages.loaded.full(stage), self.stages.stored_at(stage)
        full.arrive_expecting(stored.size)
        if const_expr(self.key_rows.page_table is None):
            self.array.load(
                boxes, self.key_rows.row_of(blocks.queries, first_key), keys, head, full
            )
        else:  # unrolled, this takes so many uniform registers that every role spills
            for box in cutlass.range(stored.rows // box_rows, unroll=1):
                first, row = box * box_rows, cute.arch.shuffle_sync(rows, box)
                self.array.load(boxes.row_slice(first, box_rows), row, keys - first, head, full)


@cute.jit
def multiply(storage: Storage) -> None:
    """Each step starts its own Q K' and the P V of the step before, whichever item that was in."""
    config, work_tiles = storage.config, storage.scheduler.work_tiles()
    keys, values = storage.k.pipeline.consumer(), storage.v.pipeline.consumer()
    item_parity, parity = Int32(0), Int32(0)
    previous_block = Int32(-1)
    work = work_tiles.next()
    while work.exists:
        blocks = storage.key_blocks(work).count
        for block in cutlass.range(blocks, unroll=1):
            key_stage, value_stage = keys.wait(), Int32(0)
            for tile in cutlass.range_constexpr(config.tiles):
                if block == 0:
                    storage.queries.full(tile).wait(item_parity)
                start_scores(storage, tile, key_stage, parity)
                if block == blocks - 1:
                    tcgen05.commit(storage.queries.empty(tile))
                if previous_block >= 0:
                    if const_expr(tile == 0):
                        value_stage = values.wait()
                    start_sums(storage, tile, value_stage, parity ^ 1, previous_block > 0)
            previous_block, parity = block, parity ^ 1
        work, item_parity = work_tiles.next(), item_parity ^ 1
    if previous_block >= 0:
        last_stage = values.wait()
        for tile in cutlass.range_constexpr(config.tiles):
            start_sums(storage, tile, last_stage, parity ^ 1, previous_block > 0)


def start_scores(storage: Storage, tile: int, stage: Value, parity: Value) -> None:
    last_tile = storage.config.tiles - 1
    if tile == 0:
        storage.scores.empty(last_tile).wait(parity ^ 1)
    else:
        storage.scores.empty(tile - 1).wait(parity)
    tmem.acquire()
    tcgen05.multiply(storage.s, storage.q[tile], storage.k.tile[stage].T)
    tcgen05.commit(storage.scores.full(tile))
    if tile == last_tile:
        tcgen05.commit(storage.k.pipeline.empty(stage))


def start_sums(storage: Storage, tile: int, stage: Value, parity: Value, accumulate: Value) -> None:
    storage.weights.full(tile).wait(parity)
    tmem.acquire()
    tcgen05.multiply(storage.o(tile), storage.p(tile), storage.v.tile[stage], accumulate)
    if tile == storage.config.tiles - 1:
        tcgen05.commit(storage.v.pipeline.empty(stage))
    tcgen05.commit(storage.weights.empty(tile))


class Row(NamedTuple):
    """What a softmax thread knows of its row for a whole item."""

    start: Value
    end: Value
    hook: ScoreHook
    corner: Indices | None  # of the work tile's first query with key 0
    odd_k_scale: Value | None  # a sequence's scale, unless it is positive and so part of `hook`


@dataclass(frozen=True)
class SoftmaxRole:
    storage: Storage
    arguments: Arguments
    warp: Value

    @property
    def tile(self) -> Value:
        return (self.warp >> 2) - _SOFTMAX_WARPGROUP

    @property
    def row_in_item(self) -> Value:
        return self.tile * TILE_ROWS + thread_row(self.warp)

    @cute.jit
    def run(self) -> None:
        config, work_tiles = self.storage.config, self.storage.scheduler.work_tiles()
        by_key = config.scales_by_key
        scale_stages = self.storage.scales.consumer()
        parity, normaliser = Int32(0), Float32(1.0)
        work = work_tiles.next()
        while work.exists:
            row, softmax = self.open(work), RowSoftmax.empty()
            blocks = self.storage.key_blocks(work)
            for block in cutlass.range(blocks.count, unroll=1):
                scale_stage = scale_stages.wait() if const_expr(by_key) else None
                first_key = blocks.first_key(block)
                scores = self.masked_scores(blocks, row, first_key, scale_stage, parity)
                softmax, factor = softmax.cover(scores, row.hook.outer)
                # Before an item's first P V, O still holds the sums of the previous item.
                self.send_factor(ptx.where(block == 0, normaliser, factor), softmax.maximum, parity)
                total = self.send_weights(scores, row.hook.outer, scale_stage)
                softmax = softmax._replace(total=softmax.total + total)
                parity ^= 1
            normaliser = self.close(work, softmax)
            work = work_tiles.next()
        self.send_factor(normaliser, 0.0, parity)

    def open(self, work: WorkTile) -> Row:
        address = ptx.address_of(self.arguments.intervals, work.index, self.row_in_item)
        start, end = ptx.load("global.nc", address, Int32, 2)
        hook, k_scale = self.arguments.hook, self.sequence_scale(self.arguments.k_scale, work)
        corner = hook.corner(work.tile, work.head)
        if k_scale is None:
            return Row(start, end, hook, corner, None)
        is_plain = k_scale > 2.0**-64
        hook = hook.times(ptx.where(is_plain, k_scale, 1.0))
        return Row(start, end, hook, corner, ptx.where(is_plain, 1.0, k_scale))

    def sink(self, work: WorkTile) -> Value | None:
        return None if self.arguments.sinks is None else self.arguments.sinks[work.head]

    def sequence_scale(self, scales: Scales | None, work: WorkTile) -> Value | None:
        if scales is None or self.storage.config.scales_by_key:
            return None
        return scales.at(work.tile.key_row, work.head // self.arguments.group)

    @cute.jit
    def masked_scores(
        self, blocks: KeyBlocks, row: Row, first_key: Value, scale_stage: Value, parity: Value
    ) -> Fragment:
        scores = [Float32(0.0)] * self.storage.config.keys
        # With the wait outside the branches, the assembler would predicate the masking instead.
        if blocks.needs_mask(first_key):
            scores = self.receive_scores(row, first_key, scale_stage, parity)
            scores = masked(scores, row.start - first_key, row.end - first_key)
        else:
            scores = self.receive_scores(row, first_key, scale_stage, parity)
        return scores

    @cute.jit
    def receive_scores(
        self, row: Row, first_key: Value, scale_stage: Value | None, parity: Value
    ) -> Fragment:
        self.storage.scores.full(self.tile).wait(parity)
        tmem.acquire()
        scores = self.storage.s.of_warp(self.warp).load()
        tmem.finish_loads()
        self.storage.scores.empty(self.tile).arrive()
        if const_expr(scale_stage is not None):
            scores = scaled_by_key(scores, self.storage.scale_address(scale_stage, 0, 0))
        if const_expr(row.odd_k_scale is not None):
            if ~(row.odd_k_scale == 1.0):
                scores = f32x2.multiply(scores, row.odd_k_scale)
        return row.hook.apply(PackedMath(), scores, self.indices(row, first_key))

    def indices(self, row: Row, first_key: Value) -> Indices | None:
        if row.corner is None:
            return None
        keys = [first_key + key for key in range(self.storage.config.keys)]
        return score_hook.spread(row.corner, self.row_in_item, keys)

    @property
    def factor_address(self) -> Value:
        return self.storage.factor_address(self.tile, thread_row(self.warp))

    def send_factor(self, factor: Value, maximum: Value, parity: Value) -> None:
        """Sends what O is to be multiplied by before this step's P V, and keeps the maximum."""
        # The previous P V frees both P and, as it came after the correction, the factor's place.
        self.storage.weights.empty(self.tile).wait(parity ^ 1)
        ptx.store("shared", self.factor_address, [factor, maximum])
        self.storage.factors.full(self.tile).arrive()

    def send_weights(self, scores: Fragment, scale: Value, scale_stage: Value | None) -> Value:
        """Stores P and returns its sum.

        Each part reads the maximum back from shared memory, which holds its exponentials in place.
        The assembler would move them all ahead of `send_factor`, and then run out of registers.
        """
        storage, p = self.storage, self.storage.p(self.tile).of_warp(self.warp)
        row: Fragment = []
        tmem.acquire()
        for first in range(0, len(scores), _PART_KEYS):
            maximum = ptx.load("volatile.shared", self.factor_address + 4, Float32)[0]
            part = scores[first : first + _PART_KEYS]
            weights = weigh(part, scale, maximum, storage.config.polynomial_period)
            row += weights
            if scale_stage is not None:
                weights = scaled_by_key(weights, storage.scale_address(scale_stage, 1, first))
            p.column_slice(first // 2, len(part) // 2).store(ptx.pack(weights, storage.q.dtype))
            tmem.finish_stores()
        storage.weights.full(self.tile).arrive()
        if scale_stage is not None:
            storage.scales.empty(scale_stage).arrive()
        return f32x2.total(row)

    @cute.jit
    def close(self, work: WorkTile, softmax: RowSoftmax) -> Value:
        """Writes the row's lse and returns its normaliser."""
        arguments, row = self.arguments, self.row_in_item
        result = finish_row(softmax.maximum, softmax.total, self.sink(work), row < work.tile.rows)
        factor, v_scale = result.normaliser, self.sequence_scale(arguments.v_scale, work)
        if const_expr(v_scale is not None):
            factor *= v_scale
        if row < work.tile.slot_rows:
            address = ptx.address_of(arguments.lse, work.tile.row + row, work.head)
            ptx.store("global", address, [result.lse])
        return ptx.where(result.has_keys, factor, 0.0)


@cute.jit
def correct(storage: Storage, warp: Value) -> None:
    """Multiplies O by a factor before every P V. Between two items, that is the normaliser."""
    config, work_tiles = storage.config, storage.scheduler.work_tiles()
    row, slots = thread_row(warp), storage.staged.producer()
    for unused in cutlass.range_constexpr(config.tiles):  # before the first item, O holds nothing
        receive_factor(storage, unused, row, 0)
        storage.weights.full(unused).arrive()
    parity = Int32(1)
    work = work_tiles.next()
    while work.exists:
        for _ in cutlass.range(storage.key_blocks(work).count - 1, unroll=1):
            for tile in cutlass.range_constexpr(config.tiles):
                factor = receive_factor(storage, tile, row, parity)
                if cute.arch.vote_any_sync(~(factor == 1.0)):
                    rescale(storage.o(tile).of_warp(warp), factor)
                storage.weights.full(tile).arrive()
            parity ^= 1
        for last_of in cutlass.range(config.tiles, unroll=1):
            normaliser = receive_factor(storage, last_of, row, parity)
            stage_output(storage, storage.o(last_of).of_warp(warp), row, normaliser, slots)
            storage.weights.full(last_of).arrive()
        work, parity = work_tiles.next(), parity ^ 1


def receive_factor(storage: Storage, tile: Value, row: Value, parity: Value) -> Value:
    """Returns once the O that it is meant for is complete, too."""
    storage.factors.full(tile).wait(parity)
    factor = ptx.load("shared", storage.factor_address(tile, row), Float32)[0]
    storage.weights.empty(tile).wait(parity ^ 1)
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
    storage: Storage, o: TmemTile, row: Value, factor: Value, slots: PipelineState
) -> None:
    """A factor of 0 gives zeros whatever O holds: another row's keys may have made it NaN."""
    tmem.acquire()
    width, keep = storage.out.columns, ptx.where(factor == 0.0, 0, -1)
    for panel in range(0, o.columns, width):
        stage = slots.wait()
        row_start = storage.out[stage].chunk_address(row, 0)  # the swizzle is an exclusive or
        for first in range(0, width, _CORRECTION_COLUMNS):
            values = o.column_slice(panel + first, _CORRECTION_COLUMNS).load()
            words = [x & keep for x in ptx.pack(f32x2.multiply(values, factor), storage.out.dtype)]
            for word in range(0, len(words), 4):
                ptx.store("shared", row_start ^ (2 * first + 4 * word), words[word : word + 4])
        ptx.fence_shared_for_async()
        storage.staged.full(stage).arrive()
    tmem.finish_loads()


@cute.jit
def store(storage: Storage, out: tma.Rows) -> None:
    config, work_tiles = storage.config, storage.scheduler.work_tiles()
    panels = storage.staged.consumer()
    work = work_tiles.next()
    while work.exists:
        for first in cutlass.range(0, config.queries, TILE_ROWS, unroll=1):
            row, rows = work.tile.row + first, work.tile.slot_rows - first
            for column in cutlass.range(0, config.value_width, storage.out.columns, unroll=1):
                stage = panels.wait()
                out.store(storage.out[stage], row, rows, work.head, column)
                tma.finish_reads()
                storage.staged.empty(stage).arrive()
        work = work_tiles.next()
    tma.finish_writes()
