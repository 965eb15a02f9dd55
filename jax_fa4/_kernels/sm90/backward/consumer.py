"""The consumer warpgroups of the Hopper backward: five MMAs a block, and the softmax's gradient.

Everything is computed transposed, with keys as rows (`key_rows`). dS also goes through shared
memory, because a warpgroup's part of dQ sums over the keys of both.

    S' = K Q'     dP' = V dO'     dV += P' dO     dK += dS' Q     dQ' = K' dS'

This is what the two warpgroups do alike. `mainloop` has the order in which each does it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import cutlass.cute as cute
from cutlass import Int32, const_expr

from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlocks
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.common.score_hook import Factors
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.wgmma import Pending
from jax_fa4._kernels.sm90 import head_shift
from jax_fa4._kernels.sm90.backward.key_rows import (
    BlockState,
    KeyRowsConsumer,
    TileState,
    times_by_row,
)
from jax_fa4._kernels.sm90.backward.operands import FIRST_AT_DQ, LAST_AT_DQ
from jax_fa4._kernels.sm90.backward.storage import DQ_ACCUM_READ, Storage
from jax_fa4._kernels.sm90.gradient_math import times


@dataclass(frozen=True)
class Consumer(KeyRowsConsumer):
    """The role of a consumer warpgroup. A subclass gives the order of its `iteration`."""

    storage: Storage
    ds_producer: PipelineState
    ds_consumer: PipelineState
    staging_consumer: PipelineState
    dq_is_staged: ptx.Variable  # 1 from `stage_dq` until `hand_over_dq` has told the writer

    @classmethod
    def start(
        cls, storage: Storage, arguments: Arguments, blocks: QueryBlocks, warp: Value
    ) -> Self:
        return cls(
            storage,
            arguments,
            blocks,
            warp,
            storage.q_pipeline.consumer(),
            storage.ds_pipeline.producer(),
            storage.ds_pipeline.consumer(),
            storage.staging_pipeline.consumer(),
            ptx.Variable(Int32),
        )

    @cute.jit
    def run(self) -> None:
        storage, work_tiles = self.storage, self.storage.scheduler.work_tiles()
        k_consumer, v_consumer = storage.k_pipeline.consumer(), storage.v_pipeline.consumer()
        work = work_tiles.next()
        while work.exists:
            tile = self.open(work, k_consumer.wait())
            v_consumer.wait()
            dk = wgmma.zeros(storage.warpgroup_columns(storage.q, 0).columns)
            dv = wgmma.zeros(storage.warpgroup_columns(storage.dout, 0).columns)
            count = self.blocks.count(work)
            if count == 0:  # otherwise `publish_ds` frees V
                storage.v_pipeline.empty(0).arrive()
            dk, dv = self.main_loop(tile, count, dk, dv)
            self.hand_over_dq()
            self.epilogue(work, tile, dk, dv)
            work = work_tiles.next()

    @cute.jit
    def main_loop(
        self, tile: TileState, blocks_left: Value, dk: Fragment, dv: Fragment
    ) -> tuple[Fragment, Fragment]:
        while blocks_left > 0:
            blocks_left -= 1
            dk, dv = self.iteration(tile, self.next_block(), dk, dv, blocks_left == 0)
        return dk, dv

    def iteration(
        self, tile: TileState, block: BlockState, dk: Fragment, dv: Fragment, is_last: Value
    ) -> tuple[Fragment, Fragment]:
        """Takes one block: stages its contribution to dQ, and returns dK and dV with it added."""
        raise NotImplementedError

    def read_deltas(self, tile: TileState, block: BlockState) -> Fragment:
        """delta as the initial accumulator of dP, so that it needs no registers of its own."""
        if self.storage.config.adds_delta or self.storage.config.subtracts_delta_late:
            return []
        inverses = tile.value_factors and [1.0 / x for x in tile.value_factors]
        return times_by_row(self.deltas(block), inverses)

    def issue_dp(self, block: BlockState, deltas: Fragment, fenced: bool) -> Pending:
        """Gives `delta - dP`, because wgmma can negate an operand but not its accumulator."""
        v = self.storage.warpgroup_keys(self.storage.v, self.warpgroup)
        dout = self.storage.dout[block.stage].first_columns(self.storage.config.narrow_width)
        addend = self.addend(block, 1)
        return wgmma.multiply(v, dout.T, deltas, sign=-1, fenced=fenced, plus=addend)

    def compute_ds(self, centred: Fragment, factors: Factors, tile: TileState) -> Fragment:
        """dS, packed. It also goes to shared memory, for `publish_ds`."""
        packed = self.packed_ds(centred, factors, tile)
        self.ds_producer.wait()
        if self.warpgroup < self.storage.ds.panels:  # with 64 keys, both have the same dS
            panel = self.storage.ds.panel_slice(self.warpgroup, 1)
            wgmma.store_transposed(panel, packed, self.warp)
        return packed

    @cute.jit
    def publish_ds(self, is_last: Value) -> None:
        """Signals that this warpgroup's dS is in shared memory. After the last block, frees V."""
        ptx.fence_shared_for_async()
        self.storage.ds_pipeline.full(0).arrive()
        if is_last:
            self.storage.v_pipeline.empty(0).arrive()

    def issue_dv(self, p: Fragment, block: BlockState, dv: Fragment) -> Pending:
        dout = self.storage.warpgroup_columns(self.storage.dout[block.stage], self.warpgroup)
        return wgmma.multiply(p, dout, dv)

    def wait_for_dv(self, dv_mma: Pending, block: BlockState, later: int) -> Fragment:
        dv = dv_mma.wait(later)
        if self.storage.config.frees_dout_early:
            self.storage.dout_pipeline.empty(block.stage).arrive()
        return dv

    def issue_dk(self, ds: Fragment, block: BlockState, dk: Fragment) -> Pending:
        q = self.storage.warpgroup_columns(self.storage.q[block.stage], self.warpgroup)
        return wgmma.multiply(ds, q, dk)

    def issue_dq(self, tile: TileState) -> list[Pending]:
        """One MMA for each panel of this warpgroup's part of dQ, once both have published dS."""
        queries, columns = self.storage.config.dq_block(self.warpgroup)
        first_query, first_column = self.storage.dq_origin(self.warpgroup)
        k = self.storage.in_slice(self.storage.k[tile.stage])
        ds = self.storage.ds.row_slice(first_query, queries)
        panels = [k.panel_slice(first_column // 64 + i, 1) for i in range(columns // 64)]
        self.ds_consumer.wait()
        return [wgmma.multiply(panel.T, ds.T) for panel in panels]

    @cute.jit
    def stage_dq(self, panels: list[Fragment], tile: TileState, flags: Value) -> None:
        """Frees dS, and puts this warpgroup's part of dQ in its staging buffer."""
        self.storage.ds_pipeline.empty(0).arrive()
        warps = self.storage.config.dq_warps(self.warpgroup)
        if const_expr(warps == wgmma.WARPS) or self.warp < warps:
            self.stage_columns(_by_row_groups(panels), tile, flags)
        self.dq_is_staged.set(1)

    @cute.jit
    def stage_columns(self, dq: Fragment, tile: TileState, flags: Value) -> None:
        """As float32 for the writer to store or add, unless this is the last contributor.

        Then the buffer holds the others' sum, if there are others, and gets the finished 16-bit dQ.
        """
        threads = 32 * self.storage.config.dq_warps(self.warpgroup)
        mine = self.storage.staging_buffer(self.warpgroup) + 16 * (self.warp * 32 + ptx.lane())
        if flags & LAST_AT_DQ == 0:
            semaphore.store_vectors("shared", mine, 16 * threads, dq)
        else:
            if flags & FIRST_AT_DQ == 0:
                dq = semaphore.add_stored("shared", mine, 16 * threads, dq)
                # The 16-bit result overwrites floats that other warps may still be reading.
                ptx.sync_threads(DQ_ACCUM_READ + self.warpgroup, threads)
            self.stage_final_dq(dq, tile)

    def stage_final_dq(self, dq: Fragment, tile: TileState) -> None:
        staged = self.storage.staged_dq(self.warpgroup)
        scale = tile.rescaling.dq_and_dk(self.arguments.scale)
        shift = self.shift(tile, self.storage.dq_origin(self.warpgroup)[1])
        for i, panel in enumerate(_by_panels(dq, staged.panels)):
            packed = ptx.pack(times(panel, scale), staged.dtype)
            rotation = 0 if i else head_shift.chunks_skipped(shift)
            wgmma.store_transposed(staged.panel_slice(i, 1), packed, self.warp, rotation)

    def shift(self, tile: TileState, column: int) -> Value:
        """Negative if a result that starts at this column of the tiles starts before the head."""
        if column or not self.storage.config.shifts:
            return 0
        return self.storage.result_column(0, tile.kv_head)

    @cute.jit
    def hand_over_dq(self) -> None:
        """Gives the staging buffer to the writer, if it holds a dQ.

        The fence is slow, so this is put off until the next iteration has to wait anyway.
        """
        if self.dq_is_staged.get() != 0:
            ptx.fence_shared_for_async()
            self.storage.staging_pipeline.empty(0).arrive()
            self.dq_is_staged.set(0)

    def epilogue(self, work: WorkTile, tile: TileState, dk: Fragment, dv: Fragment) -> None:
        """Sums dK and dV with those of the KV head's other work tiles, and stages them.

        Only the last contributor's are stored.
        """
        storage, arguments = self.storage, self.arguments
        both = self.summed_over_heads(work, dk + dv)
        dk, dv = both[: len(dk)], both[len(dk) :]
        dk = self.packed_result(work, dk, tile.rescaling.dq_and_dk(arguments.scale))
        dv = self.packed_result(work, dv, arguments.dv_scale)
        shift = self.shift(tile, storage.dkv_origin(self.warpgroup)[1])
        dk, dv = (head_shift.undone_in_first_panel(x, shift) for x in (dk, dv))

        self.ds_producer.peek()  # waits until the other warpgroup's last dQ MMA has read K
        wgmma.store(storage.staged_dk(tile.stage, self.warpgroup), dk, self.warp)
        self.staging_consumer.wait()
        wgmma.store(storage.staged_dv(tile.stage, self.warpgroup), dv, self.warp)
        ptx.fence_shared_for_async()
        storage.staging_pipeline.empty(0).arrive()


def _by_row_groups(panels: list[Fragment]) -> Fragment:
    """The panels of dQ' as one fragment, in the order of `dq_accum`: row group by row group.

    A thread has four entries of each panel in a group of 8 queries.
    """
    return [x for i in range(0, len(panels[0]), 4) for panel in panels for x in panel[i : i + 4]]


def _by_panels(dq: Fragment, panels: int) -> list[Fragment]:
    """The inverse of `_by_row_groups`."""
    return [[x for i, x in enumerate(dq) if i // 4 % panels == p] for p in range(panels)]
