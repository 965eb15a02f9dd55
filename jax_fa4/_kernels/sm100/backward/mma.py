"""The Blackwell backward's MMA warp. `kernel` has a picture of the order of the five MMAs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.hardware import ptx, tcgen05, tmem
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.hardware.tmem import TmemTile
from jax_fa4._kernels.sm100.backward.config import TILE
from jax_fa4._kernels.sm100.backward.contribution import DK, DV
from jax_fa4._kernels.sm100.backward.storage import HALF, HALVES, Accumulators, Extent, Storage


@dataclass(frozen=True)
class MmaWarp:
    """`work_parity` flips with each work tile that has blocks, and `parity` with each block."""

    storage: Storage
    accumulators: Accumulators
    q_consumer: PipelineState
    dout_consumer: PipelineState
    s_producer: PipelineState

    @classmethod
    def start(cls, storage: Storage, accumulators: Accumulators) -> MmaWarp:
        loaded = storage.q_pipeline.consumer(), storage.dout_pipeline.consumer()
        return cls(storage, accumulators, *loaded, storage.s_pipeline.producer())

    @cute.jit
    def run(self, arguments: Arguments) -> None:
        work_tiles, work_parity, parity = self.storage.scheduler.work_tiles(), Int32(0), Int32(0)
        work = work_tiles.next()
        while work.exists:
            blocks = arguments.blocks(TILE).count(work)
            if blocks > 0:
                parity = self.run_work_tile(blocks, work_parity, parity)
                work_parity ^= 1
            work = work_tiles.next()

    @cute.jit
    def run_work_tile(self, blocks: Value, work_parity: Value, parity: Value) -> Value:
        """Returns `parity` as it is after this work tile's blocks."""
        storage, k_stage = self.storage, work_parity
        storage.kv_pipeline.full(k_stage).wait(work_parity)
        q_stage = self.issue_qk(k_stage, parity, is_k_moved=False)
        storage.kv_pipeline.full(k_stage ^ 1).wait(work_parity)
        for block in cutlass.range(blocks, unroll=1):
            # The assembler would hoist the loop-invariant addresses, and then spill them.
            zero = ptx.opaque_zero(block)
            this = replace(self, accumulators=self.accumulators.shifted(zero))
            q_stage = this.issue_block(
                work_parity + zero, parity, q_stage, block == 0, block == blocks - 1
            )
            parity ^= 1
        tcgen05.commit(storage.kv_pipeline.empty(k_stage))
        tcgen05.commit(storage.dkv_pipeline.full(DV), storage.dkv_pipeline.full(DK))
        return parity

    @cute.jit
    def issue_block(
        self, work_parity: Value, parity: Value, q_stage: Value, is_first: Value, is_last: Value
    ) -> Value:
        """Issues four MMAs of this block, and S of the next. Returns the next Q's stage."""
        storage, k_stage, v_stage = self.storage, work_parity, work_parity ^ 1
        dout_stage = self.issue_dp(v_stage, parity)
        queries, keys = Extent.read(storage.metadata[q_stage])
        storage.q_pipeline.empty(q_stage).arrive()  # dK's commit would not order that read
        if is_last:
            tcgen05.commit(storage.kv_pipeline.empty(v_stage))
        storage.dkv_pipeline.empty(DV).wait(work_parity ^ 1)
        self.issue_dv(dout_stage, parity, queries, ~is_first)
        next_q_stage = q_stage
        if ~is_last:
            next_q_stage = self.issue_qk(k_stage, parity, storage.config.moves_k)
        storage.dkv_pipeline.empty(DK).wait(work_parity ^ 1)
        self.issue_dk(q_stage, parity, queries, ~is_first)
        self.issue_dq(k_stage, parity, keys)
        return next_q_stage

    def issue_qk(self, k_stage: Value, parity: Value, is_k_moved: bool) -> Value:
        """Issues S with the next Q, once the previous S and dQ are read. Returns Q's stage."""
        storage, stage = self.storage, self.q_consumer.wait()
        self.s_producer.wait()
        storage.dq_pipeline.empty(0).wait(parity ^ 1)
        tmem.acquire()
        k, q = self.for_scores(storage.kv[k_stage]), self.for_scores(storage.q[stage])
        moved_k = self.accumulators.moved_k.column_slice(0, k.columns // 2)
        tcgen05.multiply(self.accumulators.s, moved_k if is_k_moved else k, q.T)
        tcgen05.commit(storage.s_pipeline.full(0))
        return stage

    def issue_dp(self, v_stage: Value, parity: Value) -> Value:
        """Issues dP with the next dO, whose stage it returns."""
        storage, stage = self.storage, self.dout_consumer.wait()
        storage.dp_pipeline.empty(0).wait(parity ^ 1)
        tmem.acquire()
        v, dout = self.for_scores(storage.kv[v_stage]), self.for_scores(storage.dout[stage])
        tcgen05.multiply(self.accumulators.dp, v, dout.T)
        tcgen05.commit(storage.dp_pipeline.full(0))
        return stage

    def issue_dv(self, stage: Value, parity: Value, queries: Value, accumulate: Value) -> None:
        self.storage.p_ready.wait(parity)
        tmem.acquire()
        dv, p = self.accumulators.dv, self.accumulators.p
        _sum_over_queries(dv, p, self.storage.dout[stage], queries, accumulate)
        tcgen05.commit(self.storage.dout_pipeline.empty(stage))

    def issue_dk(self, stage: Value, parity: Value, queries: Value, accumulate: Value) -> None:
        self.storage.ds_ready.wait(parity)
        tmem.acquire()
        dk, ds = self.accumulators.dk, self.accumulators.ds
        _sum_over_queries(dk, ds, self.storage.q[stage], queries, accumulate)
        tcgen05.commit(self.storage.q_pipeline.empty(stage), self.storage.dp_pipeline.empty(0))

    def issue_dq(self, k_stage: Value, parity: Value, keys: Value) -> None:
        storage = self.storage
        self.s_producer.peek()
        storage.dq_pipeline.empty(0).wait(parity ^ 1)
        tmem.acquire()
        tcgen05.multiply(self.accumulators.dq, storage.ds.T, storage.kv[k_stage], used_depth=keys)
        tcgen05.commit(storage.dq_pipeline.full(0))

    def for_scores(self, tile: SharedTile) -> SharedTile:
        return tile.first_columns(self.storage.config.depth)


def _sum_over_queries(
    result: TmemTile,
    scores: Callable[[int], TmemTile],
    b: SharedTile,
    queries: Value,
    accumulate: Value,
) -> None:
    for half in range(HALVES):
        rows, left = b.row_slice(half * HALF, HALF), queries - half * HALF
        tcgen05.multiply(result, scores(half), rows, half > 0 or accumulate, used_depth=left)
