"""The two consumer warpgroups of the dK and dV kernel. Each holds one gradient of the same keys.

All the arithmetic is in one, and overlaps the other's MMAs. They pass P and dP through shared
memory, as the fragments lie in their registers.

    DkConsumer    S    exp, send P             dS    dK
    DvConsumer         dP            send dP   dV
"""

from __future__ import annotations

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Numeric

from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, SharedTile
from jax_fa4._kernels.hardware.wgmma import Pending
from jax_fa4._kernels.sm90 import head_shift
from jax_fa4._kernels.sm90.backward.config import BackwardConfig
from jax_fa4._kernels.sm90.backward.key_rows import BlockState, KeyRowsConsumer, TileState
from jax_fa4._kernels.sm90.backward.operands import Operands, Readers
from jax_fa4._kernels.sm90.direct_store import store_rows

# Named barriers. The warpgroups wait for each other in turn, so neither can overwrite a buffer, or
# arrive twice, before the other has been there.
_QK_ISSUED, _P_SENT, _DP_SENT = 1, 2, 3
_BOTH = 2 * wgmma.THREADS
_VECTOR_STRIDE = 16 * wgmma.THREADS


@dataclass(frozen=True)
class Storage(Operands):
    p_buffer: Value
    dp_buffer: Value

    @classmethod
    def allocate(
        cls, memory: SharedMemory, config: BackwardConfig, dtype: type[Numeric]
    ) -> Storage:
        warps, scores = wgmma.WARPS, config.keys * config.queries
        readers = Readers(k=warps, v=warps, q=warps, work_tiles=2 * warps + 1)
        return cls(
            **vars(Operands.reserve(memory, config, dtype, readers)),
            p_buffer=memory.reserve(2 * scores, 128),
            dp_buffer=memory.reserve(4 * scores, 128),
        )


class GradientConsumer(KeyRowsConsumer):
    """`q_consumer` follows the operand that its MMAs take from each block: Q, or dO."""

    storage: Storage
    most_floats = 64

    @property
    def stationary(self) -> tuple[SharedTile, Pipeline]:
        """K or V."""
        raise NotImplementedError

    def main_loop(self, tile: TileState, count: Value, gradient: Fragment) -> Fragment:
        """Adds the work tile's `count` blocks to `gradient`."""
        raise NotImplementedError

    def result(self, tile: TileState) -> tuple[cute.Tensor, Value | None]:
        """The gradient's array, and what multiplies it."""
        raise NotImplementedError

    @cute.jit
    def run(self) -> None:
        work_tiles, (operand, pipeline) = self.storage.scheduler.work_tiles(), self.stationary
        consumer, work = pipeline.consumer(), work_tiles.next()
        while work.exists:
            tile, count = self.open(work, consumer.wait()), self.blocks.count(work)
            gradient = wgmma.zeros(self.narrowed(operand).columns)
            self.release_stationary(tile, count == 0)
            self.epilogue(work, tile, self.main_loop(tile, count, gradient))
            work = work_tiles.next()

    def narrowed(self, tile: SharedTile) -> SharedTile:
        return tile.first_columns(self.storage.config.narrow_width)

    @cute.jit
    def release_stationary(self, tile: TileState, is_last: Value) -> None:
        if is_last:
            self.stationary[1].empty(tile.stage).arrive()

    def send(self, buffer: Value, words: Fragment, barrier: int) -> None:
        semaphore.store_vectors("shared", self.own_words(buffer), _VECTOR_STRIDE, words)
        ptx.arrive_threads(barrier, _BOTH)

    def receive(self, buffer: Value, dtype: type[Numeric], count: int, barrier: int) -> Fragment:
        ptx.sync_threads(barrier, _BOTH)
        addresses = [self.own_words(buffer) + i * _VECTOR_STRIDE for i in range(count // 4)]
        return [word for address in addresses for word in ptx.load("shared", address, dtype, 4)]

    def own_words(self, buffer: Value) -> Value:
        return buffer + 16 * (self.warp * 32 + ptx.lane())

    @cute.jit
    def epilogue(self, work: WorkTile, tile: TileState, gradient: Fragment) -> None:
        gradient = self.summed_over_heads(work, gradient)
        if self.blocks.dkv_contributor(work).is_last:
            self.store(work, gradient, *self.result(tile))

    def store(
        self, work: WorkTile, gradient: Fragment, array: cute.Tensor, scale: Value | None
    ) -> None:
        rows, tile = self.key_rows(), work.tile
        place = [tile.row + row for row in rows], [row < tile.slot_rows for row in rows]
        packed = self.packed_result(work, gradient, scale)
        shifts, head = self.storage.config.shifts, self.blocks.kv_head(work)
        store_rows(array, packed, *place, head, head_shift.first_column(shifts, head), shifts)


class DkConsumer(GradientConsumer):
    warpgroup = 0

    @property
    def stationary(self) -> tuple[SharedTile, Pipeline]:
        return self.storage.k, self.storage.k_pipeline

    def result(self, tile: TileState) -> tuple[cute.Tensor, Value | None]:
        return self.arguments.dk, tile.rescaling.dq_and_dk(self.arguments.scale)

    @cute.jit
    def main_loop(self, tile: TileState, count: Value, gradient: Fragment) -> Fragment:
        """Each block's dK is issued together with the next one's S, and the first S with zeros."""
        if count > 0:
            ds, stage = [Int32(0)] * (self.storage.config.queries // 4), self.q_consumer.peek()
            for number in cutlass.range(count, unroll=1):
                dk_mma, block = self.issue_dk(ds, stage, gradient), self.next_block()
                qk_mma = self.issue_qk(tile, block)
                ptx.arrive_threads(_QK_ISSUED, _BOTH)
                block = self.evaluate_masks(self.prefetch_metadata(block))
                gradient = dk_mma.wait(later=1)
                if number > 0:
                    self.storage.q_pipeline.empty(stage).arrive()
                qk = qk_mma.wait()
                self.release_stationary(tile, number == count - 1)
                ds, stage = self.exchange_for_ds(qk, tile, block), block.stage
            gradient = self.issue_dk(ds, stage, gradient).wait()
            self.storage.q_pipeline.empty(stage).arrive()
        return gradient

    def issue_dk(self, ds: Fragment, stage: Value, gradient: Fragment) -> Pending:
        return wgmma.multiply(ds, self.narrowed(self.storage.q[stage]), gradient)

    def exchange_for_ds(self, qk: Fragment, tile: TileState, block: BlockState) -> Fragment:
        """Sends P, receives dP, and returns dS, packed."""
        p, factors = self.probabilities(qk, tile, block)
        self.send(self.storage.p_buffer, p, _P_SENT)
        block = block._replace(early_deltas=self.deltas(block))
        negated_dp = self.receive(self.storage.dp_buffer, Float32, len(qk), _DP_SENT)
        centred = self.centred(negated_dp, tile, block)
        self.add_to_learned(centred, factors, block)
        return self.packed_ds(centred, factors, tile)


class DvConsumer(GradientConsumer):
    warpgroup = 1

    @property
    def stationary(self) -> tuple[SharedTile, Pipeline]:
        return self.storage.v, self.storage.v_pipeline

    def result(self, tile: TileState) -> tuple[cute.Tensor, Value | None]:
        return self.arguments.dv, self.arguments.dv_scale

    @cute.jit
    def main_loop(self, tile: TileState, count: Value, gradient: Fragment) -> Fragment:
        storage = self.storage
        for number in cutlass.range(count, unroll=1):
            stage = self.q_consumer.wait()
            dout = self.narrowed(storage.dout[stage])
            ptx.sync_threads(_QK_ISSUED, _BOTH)  # so that dP overlaps the exponentials
            dp_mma = wgmma.multiply(storage.v, dout.T, sign=-1)
            p = self.receive(storage.p_buffer, Int32, dout.rows // 4, _P_SENT)
            self.send(storage.dp_buffer, dp_mma.wait(), _DP_SENT)
            dv_mma = wgmma.multiply(p, dout, gradient)
            self.release_stationary(tile, number == count - 1)
            gradient = dv_mma.wait()
            storage.dout_pipeline.empty(stage).arrive()
        return gradient
