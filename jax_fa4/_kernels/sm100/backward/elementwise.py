"""The arithmetic between the MMAs of the Blackwell backward: S to P, and dP to dS.

A thread holds one key's row, and its warpgroup takes half of a block's queries.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from jax_fa4._core.score_mod import Indices
from jax_fa4._kernels.common import score_hook
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import f32x2, ptx, tmem
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm100.backward import masks
from jax_fa4._kernels.sm100.backward.config import TILE
from jax_fa4._kernels.sm100.backward.storage import HALF, Accumulators, BlockMetadata, Storage
from jax_fa4._kernels.sm100.packed_math import PackedMath

# With a score function, all of a row's intermediate values would not fit the registers.
_QUERIES_AT_ONCE = 8


class Factors(NamedTuple):
    """What a thread multiplies by throughout a work tile. None stands for 1."""

    ds: Value | None  # keeps dS in float16's range
    # For an fp8 cache: the parts of this key's scales that the widened K and V do not include.
    key: Value | None = None
    value: Value | None = None


@dataclass(frozen=True)
class ElementwiseWarpgroup:
    storage: Storage
    arguments: Arguments
    accumulators: Accumulators  # this warp's lanes
    half: Value
    key: Value  # in the tile
    q_consumer: PipelineState

    @cute.jit
    def run(self) -> None:
        work_tiles, parity = self.storage.scheduler.work_tiles(), Int32(0)
        work = work_tiles.next()
        while work.exists:
            factors = self.factors(work)
            for _ in cutlass.range(self.arguments.blocks(TILE).count(work), unroll=1):
                self.process_block(factors, parity)
                parity ^= 1
            work = work_tiles.next()

    def factors(self, work: WorkTile) -> Factors:
        ds = self.arguments.rescaling(work).ds
        if self.arguments.kv_factors is None:
            return Factors(ds)
        head = self.arguments.blocks(TILE).kv_head(work)
        address = ptx.address_of(self.arguments.kv_factors, work.tile.row + self.key, head)
        text = "@$3 ld.global.v2.f32 {$0, $1}, [$2];"
        return Factors(ds, *ptx.asm(text, address, self.key < work.tile.rows, updated=[1.0, 1.0]))

    @cute.jit
    def process_block(self, factors: Factors, parity: Value) -> None:
        stage = self.q_consumer.wait()
        metadata = self.storage.metadata(stage)
        # Both branches wait for S. With the wait ahead of them, the assembler would replace the
        # branch by predicates, and every block would pay for the masking.
        p, ds_factors = [Int32(0)] * (HALF // 2), [Float32(0.0)] * HALF
        if ptx.load("shared", metadata.needs_mask, Int32)[0] != 0:
            p, ds_factors = self.compute_p(metadata, factors, parity, is_masked=True)
        else:
            p, ds_factors = self.compute_p(metadata, factors, parity, is_masked=False)
        dp = self.swap_p_for_dp(p, parity)
        self.send_ds(dp, ds_factors, metadata, factors)
        self.storage.q_pipeline.empty(stage).arrive()

    def compute_p(
        self, metadata: BlockMetadata, factors: Factors, parity: Value, is_masked: bool
    ) -> tuple[Fragment, Fragment]:
        """P in 16 bits, and what turns dP - delta into dS: P times the score hook's derivative."""
        hook, qk = self.arguments.hook, self.receive_s(parity)
        if factors.key is not None:
            hook = hook.times(factors.key)  # of either sign, as the mask comes after the scale
        words, ds_factors = [], []
        for first in range(0, HALF, _QUERIES_AT_ONCE):
            indices = self.indices(metadata, first)
            scores = hook.apply(PackedMath(), qk[first : first + _QUERIES_AT_ONCE], indices)
            offsets = [-x for x in self.by_query(metadata.lse_log2, first, len(scores))]
            p = [ptx.exp2(x) for x in f32x2.multiply_add(scores, hook.outer, offsets)]
            if is_masked:
                p = masks.masked(p, self.key, metadata.bounds, self.half * HALF + first)
            words += ptx.pack(p, self.storage.q.dtype)
            ds_factors += hook.pull_back(PackedMath(), p, scores, indices)
        return words, ds_factors

    def indices(self, metadata: BlockMetadata, first_query: int) -> Indices | None:
        if not self.arguments.hook.reads_indices:
            return None
        queries = [self.half * HALF + first_query + i for i in range(_QUERIES_AT_ONCE)]
        return score_hook.spread(score_hook.receive_corner(metadata.corner), queries, self.key)

    def receive_s(self, parity: Value) -> Fragment:
        self.storage.s_pipeline.full(0).wait(parity)
        tmem.acquire()
        qk = self.accumulators.s.column_slice(self.half * HALF, HALF).load()
        tmem.finish_loads()
        self.storage.s_pipeline.empty(0).arrive()
        return qk

    def swap_p_for_dp(self, p: Fragment, parity: Value) -> Fragment:
        """Stores P over the first half of this thread's dP, and returns that half.

        The dV MMA waits for P, so the second half is not loaded until `send_ds`.
        """
        region = self.accumulators.p(self.half)
        self.storage.dp_pipeline.full(0).wait(parity)
        tmem.acquire()
        dp = region.load()
        tmem.finish_loads()
        region.store(p)
        tmem.finish_stores()
        self.storage.p_ready.arrive()
        return dp

    def send_ds(
        self, first_dp: Fragment, ds_factors: Fragment, metadata: BlockMetadata, factors: Factors
    ) -> None:
        """dS goes to tensor memory for dK, and to shared memory, where dQ can read it transposed.

        The previous dQ MMA has finished reading that buffer: it was issued before this block's dP.
        """
        region, shared = self.accumulators.ds(self.half), self.storage.ds.panel_slice(self.half, 1)
        words: Fragment = []
        # The assembler moves no load above a store, so each half stores after all its arithmetic.
        for first, dp in (0, first_dp), (len(first_dp), region.load()):
            deltas = self.by_query(metadata.deltas, first, len(dp))
            centred = f32x2.subtract(_times(dp, factors.value), deltas)
            ds = f32x2.multiply(centred, ds_factors[first : first + len(dp)])
            words += ptx.pack(_times(_times(ds, factors.key), factors.ds), shared.dtype)
            for chunk in range(first // 8, len(words) // 4):
                address = shared.chunk_address(self.key, chunk)
                ptx.store("shared", address, words[4 * chunk : 4 * chunk + 4])
        tmem.finish_loads()
        region.store(words)
        ptx.fence_shared_for_async()
        tmem.finish_stores()
        self.storage.ds_ready.arrive()

    def by_query(self, vector: Value, first: int, count: int) -> Fragment:
        """The floats of `count` of this warpgroup's queries."""
        mine = vector + 4 * HALF * self.half
        vectors = range(first, first + count, 4)
        return [x for query in vectors for x in ptx.load("shared", mine + 4 * query, Float32, 4)]


def _times(row: Fragment, factor: Value | None) -> Fragment:
    return row if factor is None else f32x2.multiply(row, factor)
