"""The Hopper forward kernel: its launch, and the warps that move its data.

It is persistent. A work tile is a tile of queries and one head, and takes its keys in blocks from
the tile's `start`. If V is wider than 256, a launch computes a slice of the output's columns.
Two CTAs may share each work tile (`pairs`).

    warps          role
    0              claims work tiles
    1              loads Q, and stores an output that is staged where its Q was
    2, 3           load K, load V
    next 8 to 16   consumer warpgroups of 64 queries each: the MMAs and the softmax (`consumer`)
    last 4         with an fp8 cache: widen K and V in place

    pipeline             filled by                      emptied by
    q_pipeline           warp 1 (TMA)                   the consumers, once the output is there, or
                                                        after the last Q K' if they store it
    first_q_held         the consumers, if Q's stages   nobody: warp 1 waits for it once, before it
                         have panels in common          loads the second Q over those
    k.ready              warp 2 (TMA), or the widener   the consumers, after Q K' (or after P, with
                                                        a scale for each key)
    v.ready              warp 3 (TMA), or the widener   the consumers, after P V
    k.landed, v.landed   warps 2, 3 (TMA), with fp8     nobody: the widener only waits for them
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, const_expr

from jax_fa4._kernels.common import forward_arguments
from jax_fa4._kernels.common.forward_arguments import Arguments
from jax_fa4._kernels.common.fp8_blocks import SplitScale, stored_block, widen_row
from jax_fa4._kernels.common.kv_source import KeyRows
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import ptx, tma, wgmma
from jax_fa4._kernels.hardware.fp8 import Widening
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm90 import head_shift
from jax_fa4._kernels.sm90.forward import pairs, segments
from jax_fa4._kernels.sm90.forward.config import ForwardConfig
from jax_fa4._kernels.sm90.forward.consumer import Consumer
from jax_fa4._kernels.sm90.forward.storage import KvStages, Storage

# The next work tile is claimed this many blocks before the end of this one, to hide the latency.
_CLAIM_AHEAD = 3


def launch(
    stream: CUstream,
    sm_count: Int32,
    *,
    config: ForwardConfig,
    box_rows: int,
    starts_early: bool = False,
    **given: Value,
) -> None:
    """If it `starts_early`, it runs beside the kernel before, and only ends after that."""
    arguments = forward_arguments.describe(given, config.cta_queries, box_rows // config.ctas)
    if config.stores_directly:
        arguments = arguments._replace(out=given["out"])
    if config.shifts:
        v = head_shift.WholeSectors.describe(given["v"], box_rows // config.ctas)
        arguments = arguments._replace(v=v)
    if arguments.carried is not None:
        sm_count = ptx.where(
            sm_count < arguments.carried.shape[0], sm_count, arguments.carried.shape[0]
        )
    widening = Widening(given["k"].element_type, given["q"].element_type, blackwell=False)
    memory = SharedMemory()
    Storage.allocate(memory, config, widening.wide, arguments.block_order)
    attention_forward(arguments, config, box_rows, widening, starts_early).launch(
        **pairs.grid(sm_count, config.ctas),
        block=((1 + config.warpgroups + config.widens) * wgmma.THREADS, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
        use_pdl=starts_early,
    )


@cute.kernel
def attention_forward(
    arguments: Arguments,
    config: Constexpr,
    box_rows: Constexpr,
    widening: Constexpr,
    starts_early: Constexpr,
) -> None:
    memory = SharedMemory.of_kernel()
    storage = Storage.allocate(memory, config, widening.wide, arguments.block_order)
    memory.initialise_barriers()
    pairs.sync(config.ctas)
    key_rows = KeyRows(box_rows, arguments.page_table, arguments.page_size, config.is_wide)

    warp, first_widener = ptx.warp(), (1 + config.warpgroups) * wgmma.WARPS
    if warp < wgmma.WARPS:
        cute.arch.setmaxregister_decrease(config.registers.producer)
        if warp == 0:
            if const_expr(arguments.carried is None):
                storage.scheduler.serve(arguments.table, arguments.counter, arguments.lse.shape[1])
            else:
                segments.serve(storage.scheduler, arguments)
            if const_expr(starts_early):
                cute.arch.griddepcontrol_wait()
        elif warp == 1:
            if const_expr(config.stores_directly):
                load_queries(storage, [(tma.Rows.of(arguments.q), storage.q)], arguments.group)
            else:
                out = tma.Rows.of(arguments.out).from_column(arguments.first_column)
                load_q_and_store_output(storage, tma.Rows.of(arguments.q), out, arguments.group)
        elif warp == 2:
            load_blocks(storage, storage.k, key_rows, arguments.k, arguments.group)
        else:
            v, column = arguments.v, arguments.first_column
            load_blocks(storage, storage.v, key_rows, v, arguments.group, column)
    elif warp < first_widener:
        cute.arch.setmaxregister_increase(config.registers.consumer)
        role = Consumer if const_expr(arguments.carried is None) else segments.SegmentConsumer
        role.start(storage, arguments, warp - wgmma.WARPS).run()
    elif const_expr(config.widens):
        cute.arch.setmaxregister_decrease(config.registers.widening)
        row = cute.arch.thread_idx()[0] % wgmma.THREADS
        landed = storage.k.landed.consumer(), storage.v.landed.consumer()
        Widener(storage, arguments, key_rows, widening, row, *landed).run()
    pairs.sync(config.ctas)


def _for_head(storage: Storage, array: tma.Rows, head: Value, group: Value = 1) -> tma.Rows:
    return array.from_column(head_shift.first_column(storage.config.shifts, head, group))


def _kv_source(storage: Storage, array: Any, kv_head: Value) -> tuple[tma.Rows, Value]:
    """The rows of K or V, and the head to copy of those."""
    if isinstance(array, head_shift.WholeSectors):
        return tma.Rows.of(array.array), array.head(kv_head)
    return _for_head(storage, tma.Rows.of(array), kv_head), kv_head


@cute.jit
def load_queries(storage: Storage, copies: Constexpr, group: Int32) -> None:
    """Loads each work tile's rows. `copies` pairs each array with its stages."""
    work_tiles, producer = storage.scheduler.work_tiles(), storage.q_pipeline.producer()
    work = work_tiles.next()
    while work.exists:
        rows = work.tile.row, work.tile.rows, work.head
        stage = producer.wait()
        full = storage.q_pipeline.full(stage)
        full.arrive_expecting(sum(tile.size for _, tile in copies))
        for array, tile in copies:
            _for_head(storage, array, work.head, group).load_in_a_loop(tile[stage], *rows, full)
        work = work_tiles.next()


@cute.jit
def load_q_and_store_output(storage: Storage, q: tma.Rows, out: tma.Rows, group: Int32) -> None:
    """Loads each work tile's Q, and stores the output that the consumers leave in its place."""
    assert storage.q_pipeline.stages == 2
    work_tiles, outputs = storage.scheduler.work_tiles(), storage.q_pipeline.collector()
    work = work_tiles.next()
    load_q(storage, _for_head(storage, q, work.head, group), work, 0)
    stage = Int32(0)
    if const_expr(storage.config.common_panels):
        if work.exists:
            storage.first_q_held.wait(0)
    while work.exists:
        following = work_tiles.next()
        load_q(storage, _for_head(storage, q, following.head, group), following, stage ^ 1)
        outputs.wait()
        for column, part in storage.output_parts(stage).items():
            out.store(part, work.tile.row, work.tile.slot_rows, work.head, column)
        tma.finish_reads()
        work, stage = following, stage ^ 1
    tma.finish_writes()


@cute.jit
def load_q(storage: Storage, q: tma.Rows, work: WorkTile, stage: Value) -> None:
    full = storage.q_pipeline.full(stage)
    if work.exists:
        full.arrive_expecting(storage.query(stage).size)
        for column, part in storage.query_parts(stage).items():
            q.from_column(column).load(part, work.tile.row, work.tile.rows, work.head, full)
    elif const_expr(storage.config.common_panels):  # they are free for the last output
        full.arrive()


@cute.jit
def load_blocks(
    storage: Storage,
    stages: KvStages,
    key_rows: KeyRows,
    array: Any,
    group: Int32,
    first_column: Value | None = None,
) -> None:
    """Loads every block of K, or of V. `array` is a descriptor, or `head_shift.WholeSectors`."""
    work_tiles, producer = storage.scheduler.work_tiles(), stages.ready.producer()
    keys = storage.config.keys
    work = work_tiles.next()
    while work.exists:
        key_blocks = storage.key_blocks(work)
        source, head = _kv_source(storage, array, work.head // group)
        count, source = key_blocks.count, source.from_column(first_column)
        for number in range(count):
            if const_expr(stages is storage.k):
                if number == max(count - _CLAIM_AHEAD, 0):
                    storage.scheduler.request()
            block = key_blocks.nth(number)
            first_key = block.first_key
            # The page table is read before the wait for an empty stage, which hides its latency.
            rows = key_rows.box_starts(work.tile, first_key, keys)
            stage = producer.wait()
            target, landed = stages.tiles[stage], stages.landed.full(stage)
            if const_expr(stages is storage.k):
                storage.write_listed_block(stage, block)
            if const_expr(storage.config.widens):
                target = stored_block(target)
            landed.arrive_expecting(target.size)
            left = key_blocks.keys_to_load(first_key)
            if const_expr(storage.config.ctas > 1):
                pairs.load_half(source, target, rows[0], left, head, landed)
            elif const_expr(key_rows.has_small_boxes):
                key_rows.copy_by_lanes(source, target, key_blocks, first_key, head, landed)
            else:
                key_rows.copy(source, target, rows, left, head, landed)
        work = work_tiles.next()


@dataclass(frozen=True)
class Widener:
    """The role of the warpgroup that widens an fp8 cache. Each thread takes one key of a block."""

    storage: Storage
    arguments: Arguments
    key_rows: KeyRows
    widening: Widening
    row: Value
    k_consumer: PipelineState
    v_consumer: PipelineState

    @cute.jit
    def run(self) -> None:
        work_tiles = self.storage.scheduler.work_tiles()
        work = work_tiles.next()
        while work.exists:
            blocks = self.storage.key_blocks(work)
            for block in range(blocks.count):
                self.widen_key(work, blocks.nth(block).first_key + self.row)
            work = work_tiles.next()

    @cute.jit
    def widen_key(self, work: WorkTile, key: Value) -> None:
        """Widens one key's K and V, and leaves its scales for the consumers if it has its own."""
        storage, power = self.storage, None
        if const_expr(storage.config.scales_by_key):
            row = self.key_rows.row_of(work.tile, key)
            scales = self.arguments.scales_at(row, work.head)
            is_real = self.key_rows.holds(storage.key_blocks(work).is_loaded(key), row)
            key_scale, value_scale = [ptx.where(is_real, x, 0.0) for x in scales]
            for_p, power = SplitScale.of(value_scale, self.widening)
        stage = self.k_consumer.wait()
        if const_expr(storage.config.scales_by_key):
            if self.row < storage.config.keys:
                key_scales, value_scales = storage.scale_vectors(stage)
                ptx.store("shared", key_scales + 4 * self.row, [key_scale])
                ptx.store("shared", value_scales + 4 * self.row, [for_p])
        self.widen(storage.k, stage, None)
        self.widen(storage.v, self.v_consumer.wait(), power)

    @cute.jit
    def widen(self, stages: KvStages, stage: Value, power: Value | None) -> None:
        if self.row < stages.tiles.rows:
            widening = replace(self.widening, wide=stages.tiles.dtype)
            widen_row(stages.tiles[stage], self.row, widening, power)
        ptx.fence_shared_for_async()
        stages.ready.full(stage).arrive()
