"""Where the Blackwell forward keeps its tiles and barriers. `forward` says who uses which."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Numeric

from jax_fa4._kernels import fp8_blocks
from jax_fa4._kernels.barriers import Ring
from jax_fa4._kernels.ptx import Value
from jax_fa4._kernels.records import QueryTile
from jax_fa4._kernels.scheduler import Scheduler
from jax_fa4._kernels.sm100 import tmem
from jax_fa4._kernels.sm100.config import SCALE_STAGES, TILE_ROWS, ForwardConfig
from jax_fa4._kernels.sm100.tmem import TmemTile
from jax_fa4._kernels.tiles import SharedMemory, SharedTile
from jax_fa4._kernels.widen import Widening

WARPS = 4  # in a warpgroup
_S_COLUMNS, _P_COLUMNS = 128, 64  # set aside, even for a smaller block


@dataclass(frozen=True)
class BlockStages:
    """The stages of K or of V."""

    tile: SharedTile
    ring: Ring  # a full stage is ready for the tensor cores
    loaded: Ring  # a full stage is as TMA left it: the same ring, unless there is widening to do
    widening: Widening | None

    @classmethod
    def around(
        cls, memory: SharedMemory, tile: SharedTile, stages: int, stored: type[Numeric]
    ) -> BlockStages:
        loaded = memory.ring(stages, 1, 1)
        if stored is tile.dtype:
            return cls(tile, loaded, loaded, None)
        widening = Widening(stored, tile.dtype, blackwell=True)
        return cls(tile, memory.ring(stages, WARPS, 1), loaded, widening)

    @property
    def stored(self) -> SharedTile:
        return self.stored_at(0)

    def stored_at(self, stage: Value) -> SharedTile:
        """What TMA fills."""
        block = self.tile[stage]
        return block if self.widening is None else fp8_blocks.stored_block(block)


@dataclass(frozen=True)
class Storage:
    """Where a ring has a stage for each tile of queries, each role counts the parity itself."""

    config: ForwardConfig
    warps: int
    q: SharedTile
    k: BlockStages
    v: BlockStages
    out: SharedTile
    o: TmemTile
    s: TmemTile
    p_slot: TmemTile
    row_factors: Value
    key_scales: Value
    tmem_start: Value
    queries: Ring
    scales: Ring
    scores: Ring
    factors: Ring
    weights: Ring
    sums: Ring
    staged: Ring
    scheduler: Scheduler

    @classmethod
    def allocate(
        cls,
        memory: SharedMemory,
        config: ForwardConfig,
        dtype: type[Numeric],
        k_dtype: type[Numeric],
        v_dtype: type[Numeric],
    ) -> Storage:
        tiles = config.tiles
        warps = WARPS * (2 + tiles + (k_dtype is not dtype))
        q = memory.tile(TILE_ROWS, config.key_width, dtype, tiles)
        k = memory.tile(config.keys, config.key_width, dtype, config.stages)
        v = memory.tile(config.keys, config.value_width, dtype, config.stages)
        out = memory.tile(TILE_ROWS, q.panel_columns, dtype, config.output_stages)
        o, s, p = tmem.lay_out(tiles * config.value_width, _S_COLUMNS, tiles * _P_COLUMNS)
        return cls(
            config,
            warps,
            q=q,
            k=BlockStages.around(memory, k, config.stages, k_dtype),
            v=BlockStages.around(memory, v, config.stages, v_dtype),
            out=out,
            o=o.column_slice(0, config.value_width),
            s=s.column_slice(0, config.keys),
            p_slot=p.column_slice(0, _P_COLUMNS),
            row_factors=memory.reserve(4 * config.queries),
            key_scales=memory.reserve(config.scales_by_key * SCALE_STAGES * 8 * config.keys),
            tmem_start=memory.reserve(4),
            queries=memory.ring(tiles, 1, 1),
            scales=memory.ring(SCALE_STAGES, WARPS, tiles * WARPS),
            scores=memory.ring(tiles, 1, WARPS),
            factors=memory.ring(tiles, WARPS, WARPS),
            weights=memory.ring(tiles, WARPS, 1),
            sums=memory.ring(tiles, 1, WARPS),
            staged=memory.ring(config.output_stages, WARPS, 1),
            scheduler=Scheduler.allocate(memory, QueryTile, warps - 1),
        )

    @property
    def is_fp8(self) -> bool:
        return self.k.widening is not None

    def p(self, tile: Value) -> TmemTile:
        return self.p_slot[tile].column_slice(0, self.config.keys // 2)

    def factor_address(self, tile: Value, row: Value) -> Value:
        return self.row_factors + 4 * (tile * TILE_ROWS + row)

    def scale_address(self, stage: Value, which: int, key: Value) -> Value:
        """A stage holds the scales of K (0), then those of V (1)."""
        return self.key_scales + 4 * ((2 * stage + which) * self.config.keys + key)
