"""One iteration of the Hopper backward's main loop, in the order of each consumer warpgroup.

Both begin with S, and dQ needs the dS of both. Otherwise their orders differ, so that one's
arithmetic overlaps the other's MMAs. With the same order in both, an iteration takes 6% more cycles
(a prototype of this kernel, on an H200 at 16k tokens).

    FirstConsumer    S      exp  dP    dV  dS      dK  dQ      stage dQ
    SecondConsumer     S   dP     exp     dV  dS      dQ  dK  stage dQ
"""

from __future__ import annotations

from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm90.backward.consumer import Consumer
from jax_fa4._kernels.sm90.backward.key_rows import BlockState, TileState
from jax_fa4._kernels.sm90.backward.storage import FIRST_QK_ISSUED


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
        dq_mmas = self.issue_dq(tile)
        dv = self.wait_for_dv(dv_mma, block, later=len(dq_mmas) + 1)
        dk = dk_mma.wait(later=len(dq_mmas))
        self.storage.q_pipeline.empty(block.stage).arrive()
        self.staging_consumer.wait()
        self.stage_dq([mma.wait() for mma in dq_mmas], tile, block.flags)
        return dk, dv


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
        dv = self.wait_for_dv(dv_mma, block, later=len(dq_mmas) + 1)
        self.staging_consumer.wait()
        self.stage_dq([mma.wait(later=1) for mma in dq_mmas], tile, block.flags)
        dk = dk_mma.wait()
        self.storage.q_pipeline.empty(block.stage).arrive()
        return dk, dv
