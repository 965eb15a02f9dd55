"""The arithmetic between the products of the Blackwell backward: S to P, and dP to dS.

A thread holds one key's row, and its warpgroup takes half of a step's queries.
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
from jax_fa4._kernels.sm100.backward.storage import HALF, Accumulators, Notes, Storage
from jax_fa4._kernels.sm100.packed_math import PackedMath

_QUERIES_AT_ONCE = (
    8  # with a score function, all of a row's intermediate values would not fit registers
)


class Factors(NamedTuple):
    """dS's rescaling, and what a row of an fp8 cache's K and V still lacks of its scales."""

    ds: Value | None
    key: Value | None = None
    value: Value | None = None


@dataclass(frozen=True)
class Elementwise:
    storage: Storage
    arguments: Arguments
    accumulators: Accumulators  # this warp's lanes
    half: Value
    key: Value  # in the tile
    query_stages: PipelineState

    @cute.jit
    def run(self) -> None:
        work_tiles, parity = self.storage.scheduler.work_tiles(), Int32(0)
        work = work_tiles.next()
        while work.exists:
            factors = self.factors(work)
            for _ in cutlass.range(self.arguments.blocks(TILE).count(work), unroll=1):
                self.step(factors, parity)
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
    def step(self, factors: Factors, parity: Value) -> None:
        stage = self.query_stages.wait()
        notes = self.storage.notes(stage)
        # With the wait for S outside the branches, the assembler would mask every step, predicated.
        p, slopes = [Int32(0)] * (HALF // 2), [Float32(0.0)] * HALF
        if ptx.load("shared", notes.needs_mask, Int32)[0] != 0:
            p, slopes = self.weights(notes, factors, parity, is_masked=True)
        else:
            p, slopes = self.weights(notes, factors, parity, is_masked=False)
        dp = self.swap_for_weight_gradients(p, parity)
        self.send_score_gradients(dp, slopes, notes, factors)
        self.storage.queries.empty(stage).arrive()

    def weights(
        self, notes: Notes, factors: Factors, parity: Value, is_masked: bool
    ) -> tuple[Fragment, Fragment]:
        """P in 16 bits, and its slope with respect to the scaled products."""
        hook, products = self.arguments.hook, self.receive_products(parity)
        if factors.key is not None:
            hook = hook.times(factors.key)  # of either sign, as the mask comes after the scale
        words, slopes = [], []
        for first in range(0, HALF, _QUERIES_AT_ONCE):
            indices = self.indices(notes, first)
            scores = hook.apply(PackedMath(), products[first : first + _QUERIES_AT_ONCE], indices)
            offsets = [-x for x in self.by_query(notes.log_totals, first, len(scores))]
            p = [ptx.exp2(x) for x in f32x2.multiply_add(scores, hook.outer, offsets)]
            if is_masked:
                p = masks.masked(p, self.key, notes.bounds, self.half * HALF + first)
            words += ptx.pack(p, self.storage.q.dtype)
            slopes += hook.pull_back(PackedMath(), p, scores, indices)
        return words, slopes

    def indices(self, notes: Notes, first_query: int) -> Indices | None:
        if not self.arguments.hook.reads_indices:
            return None
        queries = [self.half * HALF + first_query + i for i in range(_QUERIES_AT_ONCE)]
        return score_hook.spread(score_hook.receive_corner(notes.corner), queries, self.key)

    def receive_products(self, parity: Value) -> Fragment:
        self.storage.scores.full(0).wait(parity)
        tmem.acquire()
        products = self.accumulators.s.column_slice(self.half * HALF, HALF).load()
        tmem.finish_loads()
        self.storage.scores.empty(0).arrive()
        return products

    def swap_for_weight_gradients(self, p: Fragment, parity: Value) -> Fragment:
        """The tensor cores wait for this, so it loads only the part of dP that is in P's way."""
        place = self.accumulators.p(self.half)
        self.storage.weight_gradients.full(0).wait(parity)
        tmem.acquire()
        dp = place.load()
        tmem.finish_loads()
        place.store(p)
        tmem.finish_stores()
        self.storage.weights.arrive()
        return dp

    def send_score_gradients(
        self, first_dp: Fragment, slopes: Fragment, notes: Notes, factors: Factors
    ) -> None:
        """dS goes to tensor memory for dK, and to shared memory, where dQ can read it transposed.

        The last step's dQ has finished with that: it was started before this step's dP.
        """
        place, shared = self.accumulators.ds(self.half), self.storage.ds.panel_slice(self.half, 1)
        words: Fragment = []
        # No load moves above a store, so a part's stores follow all of its arithmetic.
        for first, dp in (0, first_dp), (len(first_dp), place.load()):
            deltas = self.by_query(notes.deltas, first, len(dp))
            centred = f32x2.subtract(_times(dp, factors.value), deltas)
            ds = f32x2.multiply(centred, slopes[first : first + len(dp)])
            words += ptx.pack(_times(_times(ds, factors.key), factors.ds), shared.dtype)
            for chunk in range(first // 8, len(words) // 4):
                address = shared.chunk_address(self.key, chunk)
                ptx.store("shared", address, words[4 * chunk : 4 * chunk + 4])
        tmem.finish_loads()
        place.store(words)
        ptx.fence_shared_for_async()
        tmem.finish_stores()
        self.storage.score_gradients.arrive()

    def by_query(self, vector: Value, first: int, count: int) -> Fragment:
        """The floats of `count` of this warpgroup's queries."""
        mine = vector + 4 * HALF * self.half
        vectors = range(first, first + count, 4)
        return [x for query in vectors for x in ptx.load("shared", mine + 4 * query, Float32, 4)]


def _times(row: Fragment, factor: Value | None) -> Fragment:
    return row if factor is None else f32x2.multiply(row, factor)
