"""Where the Blackwell backward keeps its tiles and barriers. `kernel` says who uses which."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, Numeric, cute

from jax_fa4._core.tiles import KeyTile
from jax_fa4._kernels.common import score_hook
from jax_fa4._kernels.common.scheduler import Scheduler
from jax_fa4._kernels.common.tickets import Reader, Tickets
from jax_fa4._kernels.hardware import ptx, tmem
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, SharedTile, whole_panel_bytes
from jax_fa4._kernels.hardware.tmem import TmemTile
from jax_fa4._kernels.sm100.backward.config import TILE, BackwardConfig

WARPS = 4  # in a warpgroup
ALL_WARPS = 4 * WARPS
HALVES = 2  # of a block's queries, each with its elementwise warpgroup
HALF = TILE // HALVES
STATISTICS_BYTES = 8 * TILE
NEEDS_MASK, IS_PARTIAL = 1, 2  # a block's flags: for the intervals, and by its block list
_PANEL_COLUMNS = 64
_BOUNDS_BYTES = 2 * TILE


class BlockMetadata(NamedTuple):
    """The addresses of what the loader puts in shared memory beside a block's Q."""

    lse_log2: Value  # followed by `deltas`, as in the statistics
    deltas: Value
    bounds: Value  # as `masks` writes them, if the block needs a mask
    flags: Value  # and in the same word, the block's `Extent`
    corner: Value  # for the score hook


class Extent(NamedTuple):
    """How far a block's sums go: dV and dK over its queries, and dQ over its keys."""

    queries: Value
    keys: Value

    @property
    def bits(self) -> Value:
        return self.queries << 8 | self.keys << 16

    @classmethod
    def read(cls, metadata: BlockMetadata) -> Extent:
        word = cute.arch.make_warp_uniform(ptx.load("shared", metadata.flags, Int32)[0])
        return cls(word >> 8 & 0xFF, word >> 16)


@dataclass(frozen=True)
class MetadataStages:
    statistics: Value
    bounds: Value
    corners: Value
    flags: Value

    @classmethod
    def allocate(
        cls, memory: SharedMemory, stages: int, has_corners: bool = True
    ) -> MetadataStages:
        sizes = STATISTICS_BYTES, _BOUNDS_BYTES, score_hook.CORNER_BYTES * has_corners, 4
        return cls(*(memory.reserve(stages * size) for size in sizes))

    def __getitem__(self, stage: Value) -> BlockMetadata:
        statistics = self.statistics + stage * STATISTICS_BYTES
        return BlockMetadata(
            lse_log2=statistics,
            deltas=statistics + STATISTICS_BYTES // 2,
            bounds=self.bounds + stage * _BOUNDS_BYTES,
            flags=self.flags + stage * 4,
            corner=self.corners + stage * score_hook.CORNER_BYTES,
        )


@dataclass(frozen=True)
class Accumulators:
    """Tensor memory. dV and dK stay for a work tile. S shares with dQ, and dP with P and dS."""

    s: TmemTile
    dp: TmemTile
    dv: TmemTile
    dk: TmemTile

    @classmethod
    def at(cls, start: Value, width: int) -> Accumulators:
        return cls(*tmem.lay_out(TILE, TILE, width, width, start=start))

    def of_warp(self, warp: Value) -> Accumulators:
        return self.moved_to(self.s.of_warp(warp).address)

    def shifted(self, columns: Value) -> Accumulators:
        return self.moved_to(self.s.address + columns)

    def moved_to(self, start: Value) -> Accumulators:
        widths = (tile.columns for tile in (self.s, self.dp, self.dv, self.dk))
        return type(self)(*tmem.lay_out(*widths, start=start))

    @property
    def dq(self) -> TmemTile:
        return self.s.column_slice(0, self.dk.columns)

    @property
    def moved_k(self) -> TmemTile:
        return self.dk[1].column_slice(0, self.dk.columns // 2)

    def p(self, half: Value) -> TmemTile:
        """A thread puts P and dS where it found dP, so it overwrites nothing of another's."""
        return self.dp.column_slice(half * HALF, HALF // 2)

    def ds(self, half: Value) -> TmemTile:
        return self.p(half)[1]


@dataclass(frozen=True)
class CommonStorage:
    """What the elementwise, drain and writer roles need, here and in `pair_backward`."""

    keys: int  # in a work tile
    staging: SharedTile
    metadata: MetadataStages
    tmem_holder: Value  # receives tensor memory's address
    s_pipeline: Pipeline
    dp_pipeline: Pipeline
    p_ready: Barrier
    ds_ready: Barrier
    dq_pipeline: Pipeline
    dkv_pipeline: Pipeline
    staging_pipeline: Pipeline
    scheduler: Scheduler
    tickets: Tickets | None  # without them, ranks follow the key tiles

    def ticket_drawer(self) -> Any:
        return None if self.tickets is None else self.tickets.drawer()

    def ticket_reader(self) -> Reader | None:
        return None if self.tickets is None else self.tickets.reader()


@dataclass(frozen=True)
class Storage(CommonStorage):
    config: BackwardConfig
    kv: SharedTile
    q: SharedTile
    dout: SharedTile
    ds: SharedTile
    kv_pipeline: Pipeline
    q_pipeline: Pipeline
    dout_pipeline: Pipeline

    @classmethod
    def allocate(
        cls, memory: SharedMemory, config: BackwardConfig, dtype: type[Numeric], lists_blocks: bool
    ) -> Storage:
        elementwise, row_bytes = HALVES * WARPS, whole_panel_bytes(config.width)
        # One for each Q in flight, and for the dQ being written. At width 128 no more would fit.
        ticket_stages = config.query_stages + 1
        return cls(
            config=config,
            keys=TILE,
            kv=memory.tile(TILE, config.width, dtype, 2, row_bytes),
            q=memory.tile(TILE, config.width, dtype, config.query_stages, row_bytes),
            dout=memory.tile(TILE, config.width, dtype, config.dout_stages, row_bytes),
            ds=memory.tile(TILE, TILE, dtype),
            staging=memory.tile(TILE, _PANEL_COLUMNS, dtype, config.staging_stages),
            metadata=MetadataStages.allocate(memory, config.query_stages),
            tmem_holder=memory.reserve(4, alignment=4),
            kv_pipeline=memory.pipeline(2, 1, 1),
            q_pipeline=memory.pipeline(config.query_stages, 1, 2 + elementwise),
            dout_pipeline=memory.pipeline(config.dout_stages, 1, 1),
            s_pipeline=memory.pipeline(1, 1, elementwise),
            dp_pipeline=memory.pipeline(1, 1, 1),
            p_ready=memory.barrier(elementwise),
            ds_ready=memory.barrier(elementwise),
            dq_pipeline=memory.pipeline(1, 1, WARPS),
            dkv_pipeline=memory.pipeline(2, 1, WARPS),
            staging_pipeline=memory.pipeline(config.staging_stages, WARPS, 1),
            scheduler=Scheduler.allocate(memory, KeyTile, ALL_WARPS - 1),
            tickets=Tickets.allocate(memory, WARPS + 1, ticket_stages) if lists_blocks else None,
        )
