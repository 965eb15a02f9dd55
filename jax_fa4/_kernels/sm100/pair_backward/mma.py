"""The even CTA's MMA warp, which issues the pair's MMAs. `kernel` has pictures of their order."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._core.tiles import PANEL_COLUMNS
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.hardware import cta_pair, ptx, tcgen05, tmem
from jax_fa4._kernels.hardware.pipeline import Pipeline, PipelineState
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.hardware.tmem import TmemTile
from jax_fa4._kernels.sm100.backward.contribution import DK, DV
from jax_fa4._kernels.sm100.backward.storage import Accumulators
from jax_fa4._kernels.sm100.pair_backward.config import CTAS, SLAB_PANELS
from jax_fa4._kernels.sm100.pair_backward.exchange import exchange_ds
from jax_fa4._kernels.sm100.pair_backward.storage import K_AND_V, K_COLUMNS, PairStorage

_Q_ROWS, _DOUT_ROWS, _DOUT_COLUMNS, _Q_COLUMNS = range(4)  # the order in which slabs are loaded


@dataclass(frozen=True)
class MmaWarp(abc.ABC):
    """`work_parity` flips with each work tile that has blocks, and `parity` with each block."""

    storage: PairStorage
    accumulators: Accumulators

    @abc.abstractmethod
    def issue_ahead(self, parity: Value) -> None:
        """Issues those MMAs of a block that come before its `issue_block`."""

    @abc.abstractmethod
    def issue_block(
        self, work_parity: Value, parity: Value, is_first: Value, is_last: Value
    ) -> None: ...

    @cute.jit
    def run(self, arguments: Arguments) -> None:
        storage, work_parity, parity = self.storage, Int32(0), Int32(0)
        work_tiles = storage.scheduler.work_tiles()
        work = work_tiles.next()
        while work.exists:
            blocks = arguments.blocks(storage.keys).count(work)
            if blocks > 0:
                storage.kv_pipeline.full(K_AND_V).wait(work_parity)
                self.afresh(blocks).issue_ahead(parity)
                for block in cutlass.range(blocks, unroll=1):
                    self.afresh(block).issue_block(
                        work_parity, parity, block == 0, block == blocks - 1
                    )
                    parity ^= 1
                tcgen05.commit_to_pair(
                    storage.kv_pipeline.empty(K_COLUMNS),
                    storage.dkv_pipeline.full(DV),
                    storage.dkv_pipeline.full(DK),
                )
                work_parity ^= 1
            work = work_tiles.next()

    def afresh(self, count: Value) -> MmaWarp:
        accumulators = self.accumulators.shifted(ptx.opaque_zero(count))
        return replace(self, storage=self.storage.afresh(count), accumulators=accumulators)

    def issue_dq(self, work_parity: Value, parity: Value) -> None:
        storage = self.storage
        storage.kv_pipeline.full(K_COLUMNS).wait(work_parity)
        storage.ds_received.wait(parity)
        storage.odd_received.wait(parity)
        storage.dq_pipeline.empty(0).wait(parity ^ 1)
        tmem.acquire()
        for half in range(CTAS):
            ds = storage.own_ds.panel_slice(half, 1)
            tcgen05.multiply(self.accumulators.dq, ds.T, storage.k_columns[half], half > 0, CTAS)
        tcgen05.commit_to_pair(storage.dq_pipeline.full(0))


@dataclass(frozen=True)
class NarrowMmaWarp(MmaWarp):
    """The order of one CTA's kernel. A block has four slabs, so each keeps its stage."""

    def issue_ahead(self, parity: Value) -> None:
        self.storage.dq_pipeline.empty(0).wait(parity ^ 1)
        self.issue_s(parity)

    @cute.jit
    def issue_block(
        self, work_parity: Value, parity: Value, is_first: Value, is_last: Value
    ) -> None:
        """Issues four MMAs of this block, and S of the next."""
        storage, accumulators = self.storage, self.accumulators
        storage.dp_pipeline.empty(0).wait(parity ^ 1)
        self.sum_over_dims(accumulators.dp, storage.v, _DOUT_ROWS, parity)
        tcgen05.commit_to_pair(storage.dp_pipeline.full(0))
        if is_last:
            tcgen05.commit_to_pair(storage.kv_pipeline.empty(K_AND_V))
        storage.dkv_pipeline.empty(DV).wait(work_parity ^ 1)
        storage.p_ready.wait(parity)
        self.sum_over_queries(accumulators.dv, accumulators.p, _DOUT_COLUMNS, parity, ~is_first)
        if ~is_last:
            storage.dq_pipeline.empty(0).wait(parity ^ 1)
            self.issue_s(parity ^ 1)
        exchange_ds(storage, cta_pair.EVEN, parity)
        storage.dkv_pipeline.empty(DK).wait(work_parity ^ 1)
        storage.ds_ready.wait(parity)
        self.sum_over_queries(accumulators.dk, accumulators.ds, _Q_COLUMNS, parity, ~is_first)
        tcgen05.commit_to_pair(storage.dp_pipeline.empty(0), ctas=1 << cta_pair.EVEN)
        storage.s_pipeline.empty(0).wait(ptx.where(is_last, parity, parity ^ 1))  # dQ replaces S
        self.issue_dq(work_parity, parity)

    def issue_s(self, parity: Value) -> None:
        self.storage.s_pipeline.empty(0).wait(parity ^ 1)
        self.sum_over_dims(self.accumulators.s, self.storage.k, _Q_ROWS, parity)
        tcgen05.commit_to_pair(self.storage.s_pipeline.full(0))

    def sum_over_dims(self, result: TmemTile, keys: SharedTile, stage: int, parity: Value) -> None:
        self.storage.slab_pipeline.full(stage).wait(parity)
        tmem.acquire()
        tcgen05.multiply(result, keys, self.storage.slabs[stage].T, ctas=CTAS)
        tcgen05.commit_to_pair(self.storage.slab_pipeline.empty(stage))

    def sum_over_queries(
        self,
        result: TmemTile,
        scores: Callable[[int], TmemTile],
        stage: int,
        parity: Value,
        accumulate: Value,
    ) -> None:
        self.storage.slab_pipeline.full(stage).wait(parity)
        tmem.acquire()
        for half in range(CTAS):
            b = self.storage.slabs[stage].panel_slice(half, 1)
            tcgen05.multiply(result, scores(half), b, half > 0 or accumulate, CTAS)
        tcgen05.commit_to_pair(self.storage.slab_pipeline.empty(stage))


@dataclass(frozen=True)
class StreamingMmaWarp(MmaWarp):
    """Above head dim 128, a block's slabs go round the stages."""

    slab_consumer: PipelineState

    @cute.jit
    def issue_dv_and_dk(
        self, work_parity: Value, parity: Value, is_first: Value, is_last: Value
    ) -> None:
        storage = self.storage
        if is_last:
            tcgen05.commit_to_pair(storage.kv_pipeline.empty(K_AND_V))
        storage.dkv_pipeline.empty(DV).wait(work_parity ^ 1)
        storage.p_ready.wait(parity)
        self.sum_over_queries(self.accumulators.dv, storage.v.columns, self.p, ~is_first)
        tcgen05.commit_to_pair(storage.p_free)
        exchange_ds(storage, cta_pair.EVEN, parity)
        storage.dkv_pipeline.empty(DK).wait(work_parity ^ 1)
        storage.ds_ready.wait(parity)
        self.sum_over_queries(self.accumulators.dk, storage.k.columns, self.ds, ~is_first)

    @abc.abstractmethod
    def p(self, half: int) -> SharedTile | TmemTile: ...

    @abc.abstractmethod
    def ds(self, half: int) -> SharedTile | TmemTile: ...

    def sum_over_dims(
        self, result: TmemTile, keys: SharedTile, pipeline: Pipeline, parity: Value
    ) -> None:
        pipeline.empty(0).wait(parity ^ 1)
        for first in range(0, keys.panels, SLAB_PANELS):
            a = keys.panel_slice(first, min(SLAB_PANELS, keys.panels - first))
            with self.next_slab(a.columns) as slab:
                tcgen05.multiply(result, a, slab.T, first > 0, CTAS)
        tcgen05.commit_to_pair(pipeline.full(0))

    def sum_over_queries(
        self,
        result: TmemTile,
        width: int,
        scores: Callable[[int], SharedTile | TmemTile],
        accumulate: Value,
    ) -> None:
        def add(half: int, b: SharedTile) -> None:
            tcgen05.multiply(result, scores(half), b, half > 0 or accumulate, CTAS)

        if width == CTAS * PANEL_COLUMNS:
            with self.next_slab(width) as slab:
                for half in range(CTAS):
                    add(half, slab.panel_slice(half, 1))
        else:
            for half in range(CTAS):
                with self.next_slab(width // CTAS) as slab:
                    add(half, slab)

    @contextlib.contextmanager
    def next_slab(self, columns: int) -> Iterator[SharedTile]:
        stage = self.slab_consumer.wait()
        tmem.acquire()
        yield self.storage.slab(stage, columns)
        tcgen05.commit_to_pair(self.storage.slab_pipeline.empty(stage))


@dataclass(frozen=True)
class SerialMmaWarp(StreamingMmaWarp):
    def issue_ahead(self, parity: Value) -> None:
        storage = self.storage
        storage.dq_pipeline.empty(0).wait(parity ^ 1)
        self.sum_over_dims(self.accumulators.s, storage.k, storage.s_pipeline, parity)
        storage.s_pipeline.empty(0).wait(parity)
        self.sum_over_dims(self.accumulators.dp, storage.v, storage.dp_pipeline, parity)

    @cute.jit
    def issue_block(
        self, work_parity: Value, parity: Value, is_first: Value, is_last: Value
    ) -> None:
        self.issue_dv_and_dk(work_parity, parity, is_first, is_last)
        self.issue_dq(work_parity, parity)
        if ~is_last:
            self.issue_ahead(parity ^ 1)

    def p(self, half: int) -> TmemTile:
        return self.accumulators.p(half)

    def ds(self, half: int) -> TmemTile:
        return self.accumulators.ds(half)


@dataclass(frozen=True)
class WideMmaWarp(StreamingMmaWarp):
    def issue_ahead(self, parity: Value) -> None:
        storage = self.storage
        self.sum_over_dims(self.accumulators.s, storage.k, storage.s_pipeline, parity)
        self.sum_over_dims(self.accumulators.dp, storage.v, storage.dp_pipeline, parity)

    @cute.jit
    def issue_block(
        self, work_parity: Value, parity: Value, is_first: Value, is_last: Value
    ) -> None:
        self.issue_dv_and_dk(work_parity, parity, is_first, is_last)
        if ~is_last:
            self.issue_ahead(parity ^ 1)
        self.issue_dq(work_parity, parity)
        tcgen05.commit_to_pair(self.storage.ds_free)

    def p(self, half: int) -> SharedTile:
        return self.storage.p.panel_slice(half, 1)

    def ds(self, half: int) -> SharedTile:
        return self.storage.ds.panel_slice(half, 1)


def start(storage: PairStorage) -> MmaWarp:
    if storage.config.is_wide or storage.config.is_serial:
        role = WideMmaWarp if storage.config.is_wide else SerialMmaWarp
        return role(storage, storage.accumulators(), storage.slab_pipeline.consumer())
    return NarrowMmaWarp(storage, storage.accumulators())
