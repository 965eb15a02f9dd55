"""The arithmetic between the products of the Blackwell backward: S to P, and dP to dS.

A thread holds one key's row, and its warpgroup takes half of a step's queries.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from jax_fa4._kernels import ptx
from jax_fa4._kernels.backward_arguments import Arguments
from jax_fa4._kernels.barriers import Cursor
from jax_fa4._kernels.ptx import Fragment, Value
from jax_fa4._kernels.scheduler import Work
from jax_fa4._kernels.sm100 import backward_masks, packed, tmem
from jax_fa4._kernels.sm100.backward_config import TILE
from jax_fa4._kernels.sm100.backward_storage import HALF, Accumulators, Notes, Storage

_QUERIES_AT_ONCE = 8  # with a softcap, all of a row's intermediate values would not fit registers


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
    query_stages: Cursor

    @cute.jit
    def run(self) -> None:
        inbox, parity = self.storage.scheduler.inbox(), Int32(0)
        work = inbox.receive()
        while work.exists:
            factors = self.factors(work)
            for _ in cutlass.range(self.arguments.steps(TILE).count(work), unroll=1):
                self.step(factors, parity)
                parity ^= 1
            work = inbox.receive()

    def factors(self, work: Work) -> Factors:
        ds = self.arguments.rescaling(work).ds
        if self.arguments.kv_factors is None:
            return Factors(ds)
        head = self.arguments.steps(TILE).kv_head(work)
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
        scale, products = self.arguments.score_scale, self.receive_products(parity)
        if factors.key is not None:
            scale = scale.times(factors.key)  # of either sign, as the mask comes after the scale
        words, slopes = [], []
        for first in range(0, HALF, _QUERIES_AT_ONCE):
            scores = products[first : first + _QUERIES_AT_ONCE]
            if scale.inner is not None:
                scores = [ptx.tanh(x) for x in packed.multiply(scores, scale.inner)]
            offsets = [-x for x in self.by_query(notes.log_totals, first, len(scores))]
            p = [ptx.exp2(x) for x in packed.multiply_add(scores, scale.outer, offsets)]
            if is_masked:
                p = backward_masks.masked(p, self.key, notes.bounds, self.half * HALF + first)
            words += ptx.pack(p, self.storage.q.dtype)
            if scale.inner is not None:  # p (1 - tanh^2), with nothing that can be computed early
                p = packed.multiply_add(packed.multiply(p, scores), [-x for x in scores], p)
            slopes += p
        return words, slopes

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
            centred = packed.subtract(_times(dp, factors.value), deltas)
            ds = packed.multiply(centred, slopes[first : first + len(dp)])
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
    return row if factor is None else packed.multiply(row, factor)
