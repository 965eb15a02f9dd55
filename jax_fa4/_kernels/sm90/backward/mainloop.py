"""One iteration of the Hopper backward's main loop, in the order of each consumer warpgroup.

Both begin with S, and dQ needs the dS of both. Otherwise their orders differ, so that one's
arithmetic overlaps the other's MMAs. With the same order in both, an iteration takes 6% more cycles
(a prototype of this kernel, on an H200 at 16k tokens).

    FirstConsumer    S      exp  dP    dV  dS      dK  dQ      stage dQ
    SecondConsumer     S   dP     exp     dV  dS      dQ  dK  stage dQ

In a sliced kernel S and dP are most of the work, so each warpgroup computes only one of them.

    QkConsumer       S    exchange  exp  dS  dV  dK  dQ  stage dQ
    DpConsumer       dP   exchange  exp  dS  dV  dK  dQ  stage dQ
"""

from __future__ import annotations

import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.common.score_hook import Factors
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.hardware.wgmma import Pending
from jax_fa4._kernels.sm90.backward.config import BackwardConfig
from jax_fa4._kernels.sm90.backward.consumer import Consumer
from jax_fa4._kernels.sm90.backward.key_rows import BlockState, TileState
from jax_fa4._kernels.sm90.backward.storage import FIRST_QK_ISSUED, SCORES_EXCHANGED


def consumers_of(config: BackwardConfig) -> tuple[type[Consumer], type[Consumer]]:
    return (QkConsumer, DpConsumer) if config.is_sliced else (FirstConsumer, SecondConsumer)


class FirstConsumer(Consumer):
    warpgroup = 0

    def iteration(
        self, tile: TileState, block: BlockState, dk: Fragment, dv: Fragment, is_last: Value
    ) -> tuple[Fragment, Fragment]:
        qk = self.issue_qk(tile, block)
        ptx.arrive_threads(FIRST_QK_ISSUED, 2 * wgmma.THREADS)
        block = self.prefetch_metadata(block)
        self.hand_over_dq()
        block = self.evaluate_masks(block)
        accumulator = qk.wait()
        deltas = self.read_deltas(tile, block)
        p, factors = self.probabilities(accumulator, tile, block)

        dp = self.issue_dp(block, deltas, fenced=False)
        dv_mma = self.issue_dv(p, block, dv)
        centred = self.centred(dp.wait(later=1), tile, block)
        ds = self.compute_ds(centred, factors, tile)
        dk_mma = self.issue_dk(ds, block, dk)
        self.publish_ds(is_last)

        self.add_to_learned(centred, factors, block)  # dQ has to wait for the other's dS anyway
        return self.end_with_dq(tile, block, dk_mma, dv_mma)


class SecondConsumer(Consumer):
    warpgroup = 1

    def iteration(
        self, tile: TileState, block: BlockState, dk: Fragment, dv: Fragment, is_last: Value
    ) -> tuple[Fragment, Fragment]:
        block = self.prefetch_metadata(block)
        self.hand_over_dq()
        deltas = self.read_deltas(tile, block)
        ptx.sync_threads(FIRST_QK_ISSUED, 2 * wgmma.THREADS)
        deltas = wgmma.fence(deltas)  # now, because between the two MMAs a fence would wait for S
        qk = self.issue_qk(tile, block)
        dp = self.issue_dp(block, deltas, fenced=True)
        block = self.evaluate_masks(block)
        p, factors = self.probabilities(qk.wait(later=1), tile, block)
        if self.storage.config.ds_before_dv:
            centred = self.centred(dp.wait(), tile, block)
            ds = self.compute_ds(centred, factors, tile)
            self.publish_ds(is_last)
            dv_mma = self.issue_dv(p, block, dv)
        else:
            dv_mma = self.issue_dv(p, block, dv)
            centred = self.centred(dp.wait(later=1), tile, block)
            ds = self.compute_ds(centred, factors, tile)
            self.publish_ds(is_last)

        dq_mmas = self.issue_dq(tile)
        dk_mma = self.issue_dk(ds, block, dk)  # runs while both warpgroups stage their dQ
        self.add_to_learned(centred, factors, block)
        self.staging_consumer.wait()
        dv = dv_mma.wait(later=len(dq_mmas) + 1)
        self.stage_dq([mma.wait(later=1) for mma in dq_mmas], tile, block.flags)
        dk = dk_mma.wait()
        self.storage.q_pipeline.empty(block.stage).arrive()
        return dk, dv


class SlicedConsumer(Consumer):
    """With so few queries, an MMA's time is that of reading K or V, so some stays in registers."""

    def stationary(self, tile: TileState) -> SharedTile:
        """K or V."""
        raise NotImplementedError

    def issue_own(self, tile: TileState, block: BlockState) -> Pending:
        """The MMA of S or of dP."""
        raise NotImplementedError

    @cute.jit
    def with_held_panels(self, tile: TileState, blocks: Value) -> TileState:
        panels = self.stationary(tile).panel_slice(0, self.storage.config.held_panels)
        held = [Int32(0)] * (panels.columns // 4)
        if blocks > 0:  # or the other warpgroup may already be staging its results there
            held = wgmma.load(panels, self.warp)
        return tile._replace(held=held)

    def multiply(self, tile: TileState, rows: SharedTile, onto: Fragment, sign: int) -> Pending:
        """K or V times the transposed `rows` of Q or dO."""
        held, columns = self.storage.config.held_panels, self.storage.config.narrow_width
        part = wgmma.multiply(tile.held, rows.panel_slice(0, held).T, onto, sign=sign)
        left, rows = (
            x.first_columns(columns).from_panel(held) for x in (self.stationary(tile), rows)
        )
        return wgmma.multiply(left, rows.T, part.registers, sign=sign, fenced=True)

    def iteration(
        self, tile: TileState, block: BlockState, dk: Fragment, dv: Fragment, is_last: Value
    ) -> tuple[Fragment, Fragment]:
        block = self.prefetch_metadata(block)
        own = self.issue_own(tile, block)
        self.hand_over_dq()
        block = self.evaluate_masks(block)
        qk, dp = self.exchange(own.wait())
        p, factors = self.probabilities(qk, tile, block)
        centred = self.centred(dp, tile, block)
        ds = self.compute_ds(centred, factors, tile)
        dv_mma, dk_mma = self.issue_dv(p, block, dv), self.issue_dk(ds, block, dk)
        self.publish_ds(is_last)

        self.add_to_learned_once(centred, factors, block)
        return self.end_with_dq(tile, block, dk_mma, dv_mma)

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

    def issue_own(self, tile: TileState, block: BlockState) -> Pending:
        return self.multiply(tile, self.storage.q[block.stage], [], sign=1)


class DpConsumer(SlicedConsumer):
    warpgroup = 1

    def stationary(self, tile: TileState) -> SharedTile:
        return self.storage.v

    def issue_own(self, tile: TileState, block: BlockState) -> Pending:
        dout = self.storage.dout[block.stage]
        return self.multiply(tile, dout, self.read_deltas(tile, block), sign=-1)
