"""Where the Blackwell forward keeps its tiles and barriers. `kernel` says who uses which."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cutlass import Boolean, Int32, Numeric, cute

from jax_fa4._core.tiles import PANEL_COLUMNS, KeyBlocks, QueryTile
from jax_fa4._kernels.common import fp8_blocks
from jax_fa4._kernels.common.block_list import BlockOrder
from jax_fa4._kernels.common.scheduler import Scheduler, WorkTile
from jax_fa4._kernels.hardware import ptx, tmem
from jax_fa4._kernels.hardware.fp8 import Widening
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, SharedTile, whole_panel_bytes
from jax_fa4._kernels.hardware.tmem import TmemTile
from jax_fa4._kernels.sm100.forward.config import SCALE_STAGES, TILE_ROWS, ForwardConfig

WARPS = 4  # in a warpgroup
SOFTMAX_WARPGROUP = 2  # the first of them
# The correction moves Q before it passes block 1, whose P V is issued after Q K' of block 2.
MOVED_Q_BLOCK = 3
_S_COLUMNS, _P_COLUMNS = 128, 64  # of tensor memory, even for a smaller block


def thread_row(warp: Value) -> Value:
    """The row of a tile or block that this thread of a warpgroup holds."""
    return (warp & (WARPS - 1)) * 32 + ptx.lane()


class _TmemRegions(NamedTuple):
    """P and O are the first tile's, and the second's follow them."""

    s: TmemTile
    p: TmemTile
    o: TmemTile
    q: TmemTile


@dataclass(frozen=True)
class BlockStages:
    """The stages of K or of V."""

    tile: SharedTile
    pipeline: Pipeline  # a full stage is ready for the tensor cores
    loaded: Pipeline  # a full stage is as TMA left it. Without widening, this is `pipeline`
    widening: Widening | None

    @classmethod
    def around(
        cls, memory: SharedMemory, tile: SharedTile, stages: int, stored: type[Numeric]
    ) -> BlockStages:
        loaded = memory.pipeline(stages, 1, 1)
        if stored is tile.dtype:
            return cls(tile, loaded, loaded, None)
        widening = Widening(stored, tile.dtype, blackwell=True)
        return cls(tile, memory.pipeline(stages, WARPS, 1), loaded, widening)

    def stored_at(self, stage: Value) -> SharedTile:
        """What TMA fills."""
        block = self.tile[stage]
        return block if self.widening is None else fp8_blocks.stored_block(block)


@dataclass(frozen=True)
class Storage:
    """The pipelines of Q, S, P and the factors have one stage for each tile of queries.

    Roles index those by tile and count the phase's parity themselves, without a `PipelineState`.
    """

    config: ForwardConfig
    dtypes: tuple[type[Numeric], ...]  # of q, k and v
    q: SharedTile
    k: BlockStages
    v: BlockStages
    out: SharedTile
    row_factors: Value  # float32 [queries, 2]: the factor for O, and the running maximum
    key_scales: Value
    base_addresses: Value  # two words, which say where tensor memory and this storage start
    q_pipeline: Pipeline
    scale_pipeline: Pipeline
    s_pipeline: Pipeline
    factor_pipeline: Pipeline
    p_pipeline: Pipeline
    out_pipeline: Pipeline
    scheduler: Scheduler
    tmem_start: Value = 0
    order: BlockOrder = field(default_factory=BlockOrder)

    @classmethod
    def allocate(
        cls,
        memory: SharedMemory,
        config: ForwardConfig,
        dtype: type[Numeric],
        k_dtype: type[Numeric],
        v_dtype: type[Numeric],
    ) -> Storage:
        tiles, row_bytes = config.tiles, whole_panel_bytes(config.key_width)
        q = memory.tile(TILE_ROWS, config.key_width, dtype, tiles, row_bytes)
        k = memory.tile(config.keys, config.key_width, dtype, config.stages, row_bytes)
        v = memory.tile(config.keys, config.value_width, dtype, config.stages, row_bytes)
        out = memory.tile(TILE_ROWS, PANEL_COLUMNS, dtype, config.output_stages)
        return cls(
            config,
            (dtype, k_dtype, v_dtype),
            q=q,
            k=BlockStages.around(memory, k, config.stages, k_dtype),
            v=BlockStages.around(memory, v, config.stages, v_dtype),
            out=out,
            row_factors=memory.reserve(4 * config.queries),
            key_scales=memory.reserve(config.scale_bytes),
            base_addresses=memory.reserve(8),
            q_pipeline=memory.pipeline(tiles, 1, 1),
            scale_pipeline=memory.pipeline(SCALE_STAGES, WARPS, tiles * WARPS),
            s_pipeline=memory.pipeline(tiles, 1, WARPS),
            factor_pipeline=memory.pipeline(tiles, WARPS, WARPS),
            p_pipeline=memory.pipeline(tiles, 2 * WARPS, 1),
            out_pipeline=memory.pipeline(config.output_stages, WARPS, 1),
            scheduler=Scheduler.allocate(memory, QueryTile, WARPS * config.warpgroups - 1),
        )

    def for_role(self) -> Storage:
        """The same storage, at a base address that the calling role reloads from shared memory.

        A base that all roles take from one register lives through them all, and tends to spill.
        """
        base = cute.arch.make_warp_uniform(ptx.load("shared", self.base_addresses + 4, Int32)[0])
        own = self.allocate(SharedMemory(base), self.config, *self.dtypes)
        return replace(own, tmem_start=tmem.start_of(self.base_addresses), order=self.order)

    def key_blocks(self, work: WorkTile) -> KeyBlocks:
        return self.order.blocks(*work, self.config.keys)

    def is_short(self, work: WorkTile) -> Value:
        """Whether the second tile has no queries. Its roles then only pass its barriers on."""
        return work.tile.rows <= TILE_ROWS if self.config.tiles == 2 else Boolean(False)

    def moves_q(self, work: WorkTile) -> Value:
        """Whether its blocks from `MOVED_Q_BLOCK` on read the first tile's Q from tensor memory."""
        is_long = self.key_blocks(work).count > MOVED_Q_BLOCK
        return is_long if self.config.is_wide else is_long & self.is_short(work)

    @property
    def moved_q(self) -> TmemTile:
        return self._tmem_regions().q.column_slice(0, self.config.key_width // 2)

    @property
    def s(self) -> TmemTile:
        return self._tmem_regions().s.column_slice(0, self.config.keys)

    def p(self, tile: Value) -> TmemTile:
        return self._tmem_regions().p[tile].column_slice(0, self.config.keys // 2)

    def o(self, tile: Value) -> TmemTile:
        return self._tmem_regions().o[tile]

    def _tmem_regions(self) -> _TmemRegions:
        config, start = self.config, self.tmem_start
        outputs, keys = config.tiles * [config.value_width], config.keys
        if config.is_wide:
            widths = *outputs, keys, config.key_width // 2, *config.tiles * [keys // 2]
            regions = tmem.lay_out(*widths, start=start)
            s, q, p, *_ = regions[config.tiles :]
            return _TmemRegions(s, p, regions[0], q)
        s, p, second_p, o, _ = tmem.lay_out(_S_COLUMNS, *2 * [_P_COLUMNS], *outputs, start=start)
        return _TmemRegions(s, p, o, q=second_p)

    def factor_address(self, tile: Value, row: Value) -> Value:
        return self.row_factors + 4 * (tile * TILE_ROWS + row)

    def scale_address(self, stage: Value, which: int, key: Value) -> Value:
        """A stage holds the scales of K (0), then those of V (1)."""
        return self.key_scales + 4 * ((2 * stage + which) * self.config.keys + key)
