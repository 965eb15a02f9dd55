"""Where the Blackwell backward keeps its tiles and barriers. `backward` says who uses which."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Numeric

from jax_fa4._core.tiles import KeyTile
from jax_fa4._kernels.common import score_hook
from jax_fa4._kernels.common.scheduler import Scheduler
from jax_fa4._kernels.hardware import tmem
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, SharedTile
from jax_fa4._kernels.hardware.tmem import TmemTile
from jax_fa4._kernels.sm100.backward.config import TILE, BackwardConfig

WARPS = 4  # in a warpgroup
ALL_WARPS = 4 * WARPS
HALVES = 2  # of a step's queries, each with its elementwise warpgroup
HALF = TILE // HALVES
STATISTICS_BYTES = 8 * TILE
_PANEL_COLUMNS = 64
_BOUNDS_BYTES = 2 * TILE
_MASK_BYTES = _BOUNDS_BYTES + 16


class Notes(NamedTuple):
    """The addresses of what comes with a step's Q."""

    log_totals: Value  # followed by `deltas`, as in the statistics
    deltas: Value
    bounds: Value  # as `backward_masks` writes them, if the step needs a mask
    needs_mask: Value
    corner: Value  # for the score hook


@dataclass(frozen=True)
class Accumulators:
    """Tensor memory. dV and dK stay for an item, and two regions serve five tiles a step."""

    s: TmemTile
    dp: TmemTile
    dv: TmemTile
    dk: TmemTile

    @classmethod
    def at(cls, start: Value, width: int) -> Accumulators:
        return cls(*tmem.lay_out(TILE, TILE, width, width, start=start))

    def of_warp(self, warp: Value) -> Accumulators:
        return Accumulators.at(self.s.of_warp(warp).address, self.dk.columns)

    def shifted(self, columns: Value) -> Accumulators:
        return Accumulators.at(self.s.address + columns, self.dk.columns)

    @property
    def dq(self) -> TmemTile:
        return self.s.column_slice(0, self.dk.columns)

    def p(self, half: Value) -> TmemTile:
        """A thread puts P and dS where it found dP, so it overwrites nothing of another's."""
        return self.dp.column_slice(half * HALF, HALF // 2)

    def ds(self, half: Value) -> TmemTile:
        return self.p(half)[1]


@dataclass(frozen=True)
class Storage:
    config: BackwardConfig
    kv: SharedTile
    q: SharedTile
    dout: SharedTile
    ds: SharedTile
    results: SharedTile
    statistics: Value
    masks: Value
    tmem_answer: Value
    keys_values: Pipeline
    queries: Pipeline
    cotangents: Pipeline
    scores: Pipeline
    weight_gradients: Pipeline
    weights: Barrier
    score_gradients: Barrier
    query_gradients: Pipeline
    key_gradients: Pipeline
    staged: Pipeline
    scheduler: Scheduler
    corners: Value

    @classmethod
    def allocate(
        cls, memory: SharedMemory, config: BackwardConfig, dtype: type[Numeric]
    ) -> Storage:
        elementwise = HALVES * WARPS
        return cls(
            config,
            kv=memory.tile(TILE, config.width, dtype, 2),
            q=memory.tile(TILE, config.width, dtype, config.query_stages),
            dout=memory.tile(TILE, config.width, dtype, config.cotangent_stages),
            ds=memory.tile(TILE, TILE, dtype),
            results=memory.tile(TILE, _PANEL_COLUMNS, dtype, config.result_stages),
            statistics=memory.reserve(config.query_stages * STATISTICS_BYTES),
            masks=memory.reserve(config.query_stages * _MASK_BYTES),
            tmem_answer=memory.reserve(4),
            keys_values=memory.pipeline(2, 1, 1),
            queries=memory.pipeline(config.query_stages, 1, 1 + elementwise),
            cotangents=memory.pipeline(config.cotangent_stages, 1, 1),
            scores=memory.pipeline(1, 1, elementwise),
            weight_gradients=memory.pipeline(1, 1, 1),
            weights=memory.barrier(elementwise),
            score_gradients=memory.barrier(elementwise),
            query_gradients=memory.pipeline(1, 1, WARPS),
            key_gradients=memory.pipeline(2, 1, WARPS),
            staged=memory.pipeline(config.result_stages, WARPS, 1),
            scheduler=Scheduler.allocate(memory, KeyTile, ALL_WARPS - 1),
            corners=memory.reserve(config.query_stages * score_hook.CORNER_BYTES),
        )

    def notes(self, stage: Value) -> Notes:
        first, bounds = self.statistics + stage * STATISTICS_BYTES, self.masks + stage * _MASK_BYTES
        corner = self.corners + stage * score_hook.CORNER_BYTES
        return Notes(first, first + STATISTICS_BYTES // 2, bounds, bounds + _BOUNDS_BYTES, corner)
