"""The main loop of the Hopper backward above head dim 256, where a block has few queries.

S and dP are most of the work, so each warpgroup computes only one of them. Their time is that of
reading K and V, some of which therefore stays in registers.

    QkConsumer   S, stage the previous dQ    exchange  exp  dS  dV  dK  dQ
    DpConsumer   dP, stage the previous dQ   exchange  exp  dS  dV  dK  dQ
"""

from __future__ import annotations

import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._core.tiles import PANEL_COLUMNS
from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.common.score_hook import Factors
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.hardware.wgmma import Pending
from jax_fa4._kernels.sm90.backward.consumer import Consumer
from jax_fa4._kernels.sm90.backward.key_rows import BlockState, TileState
from jax_fa4._kernels.sm90.backward.storage import SCORES_EXCHANGED

_NO_BLOCK = -1  # in place of a block's flags


class SlicedConsumer(Consumer):
    def stationary(self, tile: TileState) -> SharedTile:
        """K or V."""
        raise NotImplementedError

    def issue_own(self, held: Fragment, tile: TileState, block: BlockState) -> Pending:
        """The MMA of S or of dP."""
        raise NotImplementedError

    def narrowed(self, stages: SharedTile, block: BlockState) -> SharedTile:
        return stages[block.stage].first_columns(self.storage.config.narrow_width)

    @cute.jit
    def main_loop(
        self, tile: TileState, blocks_left: Value, dk: Fragment, dv: Fragment
    ) -> tuple[Fragment, Fragment]:
        config = self.storage.config
        if blocks_left > 0:  # or the other warpgroup may already be staging its results over K
            held = wgmma.load(self.stationary(tile).panel_slice(0, config.held_panels), self.warp)
            panels = config.dq_block(self.warpgroup)[1] // PANEL_COLUMNS
            dq, flags = [wgmma.zeros(config.queries) for _ in range(panels)], Int32(_NO_BLOCK)
            while blocks_left > 0:
                blocks_left -= 1
                block = self.prefetch_metadata(self.next_block())
                own = self.issue_own(held, tile, block)
                if flags != _NO_BLOCK:
                    self.deliver_dq(dq, tile, flags)
                block = self.evaluate_masks(block)
                dq, dk, dv = self.gradients(own.wait(), tile, block, dk, dv, blocks_left == 0)
                flags = block.flags
            self.deliver_dq(dq, tile, flags)
        return dk, dv

    def deliver_dq(self, dq: list[Fragment], tile: TileState, flags: Value) -> None:
        self.staging_consumer.wait()
        self.stage_dq(dq, tile, flags)
        self.hand_over_dq()

    def gradients(
        self,
        own: Fragment,
        tile: TileState,
        block: BlockState,
        dk: Fragment,
        dv: Fragment,
        is_last: Value,
    ) -> tuple[list[Fragment], Fragment, Fragment]:
        """The panels of the block's dQ, and dK and dV with the block added."""
        qk, dp = self.exchange(own)
        p, factors = self.probabilities(qk, tile, block)
        centred = self.centred(dp, tile, block)
        ds = self.compute_ds(centred, factors, tile)
        dv_mma, dk_mma = self.issue_dv(p, block, dv), self.issue_dk(ds, block, dk)
        self.publish_ds(is_last)
        self.add_to_learned_once(centred, factors, block)
        dq_mmas = self.issue_dq(tile)
        dv, dk = (mma.wait(later=len(dq_mmas)) for mma in (dv_mma, dk_mma))
        self.storage.q_pipeline.empty(block.stage).arrive()
        # A copy, because the assembler would wait for the next MMA before it reads an accumulator.
        return [[x + 0.0 for x in mma.wait()] for mma in dq_mmas], dk, dv

    def exchange(self, own: Fragment) -> tuple[Fragment, Fragment]:
        """The accumulators of S and dP, one of which is `own`.

        One buffer each is enough: the previous block's dQ waited for the other warpgroup's dS,
        which came after its read.
        """
        thread, stride = 16 * (self.warp * 32 + ptx.lane()), 16 * wgmma.THREADS
        mine, theirs = (self.storage.exchange_buffer(self.warpgroup ^ i) + thread for i in (0, 1))
        semaphore.store_vectors("shared", mine, stride, own)
        ptx.sync_threads(SCORES_EXCHANGED, 2 * wgmma.THREADS)
        other = semaphore.load_vectors("shared", theirs, stride, len(own))
        return (other, own) if self.warpgroup else (own, other)

    @cute.jit
    def add_to_learned_once(self, centred: Fragment, factors: Factors, block: BlockState) -> None:
        """Every slice's launch has the same dS."""
        if self.storage.first_column == 0:
            self.add_to_learned(centred, factors, block)


class QkConsumer(SlicedConsumer):
    warpgroup = 0

    def stationary(self, tile: TileState) -> SharedTile:
        return self.storage.k[tile.stage]

    def issue_own(self, held: Fragment, tile: TileState, block: BlockState) -> Pending:
        q = self.narrowed(self.storage.q, block)
        return wgmma.multiply_held(held, self.stationary(tile), q)


class DpConsumer(SlicedConsumer):
    warpgroup = 1

    def stationary(self, tile: TileState) -> SharedTile:
        return self.storage.v

    def issue_own(self, held: Fragment, tile: TileState, block: BlockState) -> Pending:
        dout, deltas = self.narrowed(self.storage.dout, block), self.read_deltas(tile, block)
        return wgmma.multiply_held(held, self.storage.v, dout, deltas, sign=-1)
