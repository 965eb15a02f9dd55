"""Where each CTA of a pair keeps its tiles and barriers. `kernel` says who uses which."""

from __future__ import annotations

from dataclasses import dataclass, replace

from cutlass import Int32, Numeric, cute

from jax_fa4._core.tiles import PANEL_COLUMNS, KeyTile
from jax_fa4._kernels.common.pair_scheduler import PairScheduler
from jax_fa4._kernels.hardware import ptx, tmem
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.cta_pair import EvenBarrier, MmaPipeline
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, SharedTile, whole_panel_bytes
from jax_fa4._kernels.hardware.tmem import TmemTile
from jax_fa4._kernels.sm100.backward.config import TILE
from jax_fa4._kernels.sm100.backward.storage import (
    ALL_WARPS,
    HALF,
    HALVES,
    WARPS,
    Accumulators,
    CommonStorage,
    MetadataStages,
)
from jax_fa4._kernels.sm100.pair_backward.config import CTAS, ROWS, SLAB_PANELS, PairConfig

K_AND_V, K_COLUMNS = range(2)  # the stages of `kv_pipeline`
_UNUSED = Barrier(0)


@dataclass(frozen=True)
class FoldedAccumulators(Accumulators):
    """Each takes half its width in columns, so all five have room of their own."""

    @classmethod
    def starting_at(cls, start: Value, config: PairConfig) -> FoldedAccumulators:
        widths = TILE, TILE, config.value_width, config.key_width, config.key_width
        return cls(*tmem.lay_out(*(width // CTAS for width in widths), start=start)[:-1])

    @property
    def dq(self) -> TmemTile:
        return self.dk[1]


@dataclass(frozen=True)
class FoldedDq(Accumulators):
    """As in one CTA, but for dQ, which takes only half of S's columns."""

    @property
    def dq(self) -> TmemTile:
        return self.s.column_slice(0, self.dk.columns // CTAS)


@dataclass(frozen=True)
class SerialAccumulators(FoldedDq):
    """S, dP and dQ take turns in one region, and P and dS in the columns that are left."""

    @classmethod
    def starting_at(cls, start: Value, config: PairConfig) -> SerialAccumulators:
        s, dv, dk, _ = tmem.lay_out(
            TILE, config.value_width, config.key_width, TILE // 2, start=start
        )
        return cls(s, s, dv, dk)

    def moved_to(self, start: Value) -> Accumulators:
        s, dv, dk = tmem.lay_out(self.s.columns, self.dv.columns, self.dk.columns, start=start)
        return SerialAccumulators(s, s, dv, dk)

    def p(self, half: Value) -> TmemTile:
        return self.dk[1].column_slice(half * (HALF // 2), HALF // 2)

    def ds(self, half: Value) -> TmemTile:
        return self.p(half)


@dataclass(frozen=True)
class PairStorage(CommonStorage):
    config: PairConfig
    k: SharedTile  # this CTA's keys, as is V
    v: SharedTile
    p: SharedTile  # for wide heads
    ds: SharedTile  # for wide heads a panel for each CTA's queries, for narrow the partner's
    k_columns: SharedTile  # for dQ: this CTA's columns, in a stage for each CTA's keys
    own_ds: SharedTile  # for dQ: this CTA's queries, in a panel for each CTA's keys
    slabs: SharedTile
    kv_pipeline: Pipeline
    slab_pipeline: Pipeline
    metadata_pipeline: Pipeline
    p_free: Barrier
    ds_free: Barrier
    ds_to_send: Barrier
    staging_idle: Barrier
    ds_received: Barrier
    odd_received: Barrier

    @classmethod
    def allocate(
        cls, memory: SharedMemory, config: PairConfig, dtype: type[Numeric]
    ) -> PairStorage:
        def pipeline(stages: int, producers: int, consumers: int) -> Pipeline:
            return MmaPipeline.of(memory.pipeline(stages, producers, consumers))

        elementwise, drain, metadata = CTAS * HALVES * WARPS, CTAS * WARPS, config.metadata_stages
        keys, wide, serial = config.keys, config.is_wide, config.is_serial
        own_columns = config.key_width // CTAS
        return cls(
            config=config,
            keys=CTAS * keys,
            k=memory.tile(keys, config.key_width, dtype),
            v=memory.tile(keys, config.value_width, dtype),
            p=memory.tile(keys, TILE if wide else 0, dtype),
            ds=memory.tile(keys, TILE if wide else 0 if serial else ROWS, dtype),
            k_columns=memory.tile(keys, own_columns, dtype, CTAS, whole_panel_bytes(own_columns)),
            own_ds=memory.tile(keys, TILE, dtype),
            slabs=memory.tile(ROWS, SLAB_PANELS * PANEL_COLUMNS, dtype, config.slab_stages),
            staging=memory.tile(TILE, PANEL_COLUMNS, dtype, config.staging_stages),
            metadata=MetadataStages.allocate(memory, metadata),
            tmem_holder=memory.reserve(8, alignment=4),  # then this storage's own address
            kv_pipeline=pipeline(2, 1, 1),
            slab_pipeline=pipeline(config.slab_stages, 1, 1),
            metadata_pipeline=memory.pipeline(metadata, 1, HALVES * WARPS),
            s_pipeline=pipeline(1, 1, elementwise),
            dp_pipeline=pipeline(1, 1, elementwise if wide or serial else 1),
            p_ready=EvenBarrier(memory.barrier(elementwise).address),
            ds_ready=EvenBarrier(memory.barrier(elementwise).address),
            p_free=memory.barrier(1) if wide or serial else _UNUSED,
            ds_free=memory.barrier(1) if wide else _UNUSED,
            ds_to_send=memory.barrier(WARPS),
            staging_idle=memory.barrier(1) if serial else _UNUSED,
            ds_received=memory.barrier(1),
            odd_received=EvenBarrier(memory.barrier(1).address),
            dq_pipeline=pipeline(1, 1, drain),
            dkv_pipeline=pipeline(2, 1, drain),
            staging_pipeline=memory.pipeline(config.staging_stages, WARPS, 1),
            scheduler=PairScheduler.for_pair(memory, KeyTile, ALL_WARPS - 1),
            # Two CTAs that drew tickets apart could get opposite orders, and wait in a circle.
            tickets=None,
        )

    def at(self, base: Value) -> PairStorage:
        """The same storage, with every address derived from `base`, which is where K lies."""
        return self.allocate(SharedMemory(base), self.config, self.k.dtype)

    def afresh(self, count: Value) -> PairStorage:
        """Its addresses seem to depend on `count`, so that none is hoisted and then spilled."""
        return self.at(self.k.address + ptx.opaque_zero(count))

    def for_role(self) -> PairStorage:
        """At a base that the calling role reloads. One register for all roles would be spilled."""
        base = ptx.load("shared", self.tmem_holder + 4, Int32)[0]
        return self.at(cute.arch.make_warp_uniform(base))

    def accumulators(self) -> Accumulators:
        start = tmem.start_of(self.tmem_holder)
        if self.config.is_wide:
            return FoldedAccumulators.starting_at(start, self.config)
        if self.config.is_serial:
            return SerialAccumulators.starting_at(start, self.config)
        return FoldedDq.at(start, self.config.key_width)

    def ds_to_copy(self, rank: int) -> SharedTile:
        """Where the CTA of that rank has the dS for its partner. Only wide heads' places differ."""
        if self.config.is_wide:
            return self.ds.panel_slice(rank ^ 1, 1)
        return self.staging if self.config.is_serial else self.ds

    def slab(self, stage: Value, columns: int) -> SharedTile:
        slab, row_bytes = self.slabs[stage], whole_panel_bytes(columns)
        return replace(slab, columns=columns, row_bytes=row_bytes, panel_bytes=ROWS * row_bytes)
