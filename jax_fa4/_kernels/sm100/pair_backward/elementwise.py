"""Where a pair's elementwise warps put P and dS.

For dQ, each CTA needs the dS of its own queries with the keys of both. So a warp with the CTA's own
queries writes to `own_ds`, and the others have the MMA warp copy theirs to the partner's.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import cutlass.cute as cute

from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.hardware import cta_pair, ptx, tmem
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.sm100.backward.config import TILE
from jax_fa4._kernels.sm100.backward.elementwise import (
    Block,
    Elementwise,
    ElementwiseWarpgroup,
    Scales,
)
from jax_fa4._kernels.sm100.backward.storage import HALVES, WARPS
from jax_fa4._kernels.sm100.pair_backward.config import ROWS
from jax_fa4._kernels.sm100.pair_backward.storage import PairStorage


@dataclass(frozen=True)
class WideElementwise(Elementwise):
    """S and dP are folded, so a thread has a quarter of the queries."""

    QUERIES = ROWS // HALVES

    storage: PairStorage

    def send(
        self, p: Fragment, ds_factors: Fragment, block: Block, scales: Scales, parity: Value
    ) -> Fragment:
        storage = self.storage
        storage.p_free.wait(parity ^ 1)
        self.store(storage.p, p)
        ptx.fence_shared_for_async()
        storage.p_ready.arrive()

        storage.dp_pipeline.full(0).wait(parity)
        tmem.acquire()
        dp = self.accumulators.dp.column_slice(self.half * self.QUERIES, self.QUERIES).load()
        tmem.finish_loads()
        storage.dp_pipeline.empty(0).arrive()
        ds, centred = self.compute_ds(dp, 0, ds_factors, block, scales)
        self.send_ds(ds, parity)
        return centred

    @cute.jit
    def send_ds(self, ds: Fragment, parity: Value) -> None:
        """dK takes it by key, and dQ by query. A bulk copy cannot stay within a CTA."""
        storage, rank = self.storage, cta_pair.rank()
        storage.ds_free.wait(parity ^ 1)
        self.store(storage.ds, ds)
        if self.first_query // ROWS == rank:
            self.store(storage.own_ds, ds)
            ptx.fence_shared_for_async()
        else:
            ptx.fence_shared_for_async()
            storage.ds_to_send.arrive()
        storage.ds_ready.arrive()

    def store(self, tile: SharedTile, words: Fragment) -> None:
        for chunk in range(len(words) // 4):
            address = tile.chunk_address(self.key & ROWS - 1, (self.first_query >> 3) + chunk)
            ptx.store("shared", address, words[4 * chunk : 4 * chunk + 4])


@dataclass(frozen=True)
class NarrowElementwise(ElementwiseWarpgroup):
    storage: PairStorage

    def send(
        self, p: Fragment, ds_factors: Fragment, block: Block, scales: Scales, parity: Value
    ) -> Fragment:
        centred = super().send(p, ds_factors, block, scales, parity)
        self.offer_ds()
        return centred

    @cute.jit
    def offer_ds(self) -> None:
        """A warpgroup has the queries of the CTA whose rank is its `half`."""
        if self.half != cta_pair.rank():
            self.storage.ds_to_send.arrive()


@dataclass(frozen=True)
class SerialElementwise(NarrowElementwise):
    """P, and then dS, go to columns of their own, as dQ is to overwrite dP."""

    def send(
        self, p: Fragment, ds_factors: Fragment, block: Block, scales: Scales, parity: Value
    ) -> Fragment:
        storage, region = self.storage, self.accumulators.p(self.half)
        region.store(p)  # the previous dK, which read these columns, was issued before S
        tmem.finish_stores()
        storage.p_ready.arrive()

        storage.dp_pipeline.full(0).wait(parity)
        tmem.acquire()
        words: Fragment = []
        whole: Fragment = []
        for first in range(0, self.QUERIES, region.columns):
            dp = self.accumulators.dp.column_slice(self.first_query + first, region.columns).load()
            ds, centred = self.compute_ds(dp, first, ds_factors, block, scales)
            words, whole = words + ds, whole + centred
        tmem.finish_loads()
        storage.dp_pipeline.empty(0).arrive()
        self.borrow_staging(parity)
        self.share_ds(words, 0)
        ptx.fence_shared_for_async()
        self.offer_ds()

        storage.p_free.wait(parity)
        tmem.acquire()
        region.store(words)
        tmem.finish_stores()
        storage.ds_ready.arrive()
        return whole

    @cute.jit
    def borrow_staging(self, parity: Value) -> None:
        """The drain does not use it again before this block's dQ, which awaits the copy from it."""
        if self.half != cta_pair.rank():
            self.storage.staging_idle.wait(parity)


def start(storage: PairStorage, arguments: Arguments, half: Value, warp: Value) -> Elementwise:
    rank, lane = cta_pair.rank(), (warp & WARPS - 1) * 32 + ptx.lane()
    common = storage, arguments, storage.accumulators().of_warp(warp), half
    metadata = storage.metadata_pipeline, storage.metadata_pipeline.consumer()
    if storage.config.is_wide:
        first_query = (warp >> 1 & 1) * ROWS + half * WideElementwise.QUERIES
        return WideElementwise(*common, rank * ROWS + (lane & ROWS - 1), first_query, *metadata)
    role = SerialElementwise if storage.config.is_serial else NarrowElementwise
    place = rank * TILE + lane, half * ROWS
    own = storage.own_ds.panel_slice(rank, 1)
    ds = replace(own, address=ptx.where(half == rank, own.address, storage.ds_to_copy(0).address))
    return role(*common, *place, *metadata, ds)
