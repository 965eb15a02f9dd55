"""The Blackwell forward's load warp: TMA copies of Q, K and V."""

from __future__ import annotations

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr

from jax_fa4._core.tiles import KeyBlocks
from jax_fa4._kernels.common.forward_arguments import Arguments
from jax_fa4._kernels.common.kv_source import KeyRows
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.sm100.forward.block_walk import in_order
from jax_fa4._kernels.sm100.forward.config import TILE_ROWS
from jax_fa4._kernels.sm100.forward.storage import BlockStages, Storage

# The next work tile is claimed this many blocks of K before the end, to hide the claim's latency.
_CLAIM_AHEAD = 3


@cute.jit
def run(storage: Storage, arguments: Arguments, key_rows: KeyRows) -> None:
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
        k_walk, v_walk = in_order(key_blocks), in_order(key_blocks)
        keys.load(key_blocks, k_walk.nth(0).first_key, head)
        for tile in cutlass.range_constexpr(config.tiles):
            load_q(storage, tma.Rows.of(arguments.q), work, tile, parity)
        for block in cutlass.range(blocks, unroll=1):
            if block == max(blocks - _CLAIM_AHEAD, 0):
                storage.scheduler.request()
            if block + 1 < blocks:
                keys.load(key_blocks, k_walk.nth(block + 1).first_key, head)
            values.load(key_blocks, v_walk.nth(block).first_key, head)
        work, parity = work_tiles.next(), parity ^ 1


@cute.jit
def load_q(
    storage: Storage, q: tma.Rows, work: WorkTile, tile: cutlass.Constexpr, parity: Value
) -> None:
    first, full = tile * TILE_ROWS, storage.q_pipeline.full(tile)
    storage.q_pipeline.empty(tile).wait(parity ^ 1)
    if storage.is_short(work) & (tile == 1):
        full.arrive()
    else:
        full.arrive_expecting(storage.q.size)
        q.load(storage.q[tile], work.tile.row + first, work.tile.rows - first, work.head, full)


@dataclass(frozen=True)
class BlockLoader:
    stages: BlockStages
    producer: PipelineState
    array: tma.Rows
    key_rows: KeyRows

    @cute.jit
    def load(self, blocks: KeyBlocks, first_key: Value, head: Value) -> None:
        stored, box_rows = self.stages.stored_at(0), self.key_rows.box_rows
        keys = blocks.keys_to_load(first_key)
        # Lane i finds the first row of TMA box i. The wait below hides the page table's latency.
        rows = self.key_rows.row_of(blocks.queries, first_key + ptx.lane() * box_rows)
        stage = self.producer.wait()
        full, boxes = self.stages.loaded.full(stage), self.stages.stored_at(stage)
        full.arrive_expecting(stored.size)
        if const_expr(self.key_rows.page_table is None):
            self.array.load(
                boxes, self.key_rows.row_of(blocks.queries, first_key), keys, head, full
            )
        elif const_expr(self.key_rows.has_small_boxes):
            self.key_rows.copy_by_lanes(self.array, boxes, blocks, first_key, head, full)
        else:  # unrolled, this takes so many uniform registers that every role spills
            for box in cutlass.range(stored.rows // box_rows, unroll=1):
                first, row = box * box_rows, cute.arch.shuffle_sync(rows, box)
                self.array.load(boxes.row_slice(first, box_rows), row, keys - first, head, full)
