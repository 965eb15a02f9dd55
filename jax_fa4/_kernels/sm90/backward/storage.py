"""What the roles of the Hopper backward share: its shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, Numeric

from jax_fa4._core.tiles import PANEL_COLUMNS, Contributor
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.tickets import Tickets
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import (
    PANEL_ROW_BYTES,
    SWIZZLE_BYTES,
    SharedMemory,
    SharedTile,
)
from jax_fa4._kernels.sm90 import head_shift
from jax_fa4._kernels.sm90.backward.config import SLICE_COLUMNS, BackwardConfig
from jax_fa4._kernels.sm90.backward.operands import Operands, Readers

WARPGROUPS = 2
_DQ_TARGET_STAGES = 4
# Named barriers. The first takes two numbers, one for each consumer warpgroup.
DQ_ACCUM_READ, FIRST_QK_ISSUED, SCORES_EXCHANGED = 1, 3, 4


class DqTarget(NamedTuple):
    """Where a block's dQ goes, and the work tile's rank among the contributors to it."""

    index: Value  # the query tile's row in its table
    head: Value
    row: Value  # the first query's, in dq
    rows: Value
    accum_row: Value  # the first query's, in `dq_accum`
    rank: Value
    contributors: Value

    @property
    def contributor(self) -> Contributor:
        return Contributor(self.rank, self.contributors)


_DQ_TARGET_BYTES = 32


@dataclass(frozen=True)
class Storage(Operands):
    # One stage. A second, in place of K's second, saved no cycles (a prototype, on an H200).
    ds: SharedTile
    staging_buffers: Value  # one for each consumer warpgroup: its dQ or dV, for the writer
    exchange_buffers: Value  # in a sliced kernel, for S and for dP
    dq_targets: Value
    ds_pipeline: Pipeline
    dq_target_pipeline: Pipeline
    # Uses the same stage as `dq_target_pipeline`, whose wait for an empty stage covers both.
    semaphore_pipeline: Pipeline
    # Full when the consumers may use the staging buffers, empty when both have left a result.
    staging_pipeline: Pipeline
    tickets: Any  # `Tickets` under a block list, or None
    first_column: Value  # of this launch's slice

    @classmethod
    def allocate(
        cls,
        memory: SharedMemory,
        config: BackwardConfig,
        dtype: type[Numeric],
        arguments: Arguments,
    ) -> Storage:
        lists_blocks, warps = arguments.block_words is not None, WARPGROUPS * wgmma.WARPS
        ds = memory.tile(config.queries, config.keys, dtype)
        staging_buffers = memory.reserve(WARPGROUPS * staging_bytes(config), SWIZZLE_BYTES)
        readers = Readers(k=1, v=warps, q=warps, work_tiles=warps + wgmma.WARPS)
        return cls(
            **vars(Operands.reserve(memory, config, dtype, readers)),
            ds=ds,
            staging_buffers=staging_buffers,
            exchange_buffers=memory.reserve(config.is_sliced * WARPGROUPS * _score_bytes(config)),
            dq_targets=memory.reserve(_DQ_TARGET_STAGES * _DQ_TARGET_BYTES),
            ds_pipeline=memory.pipeline(1, warps, warps),
            dq_target_pipeline=memory.pipeline(_DQ_TARGET_STAGES, 1, 1),
            semaphore_pipeline=memory.pipeline(_DQ_TARGET_STAGES, 1, 1),
            staging_pipeline=memory.pipeline(1, 1, warps),
            tickets=Tickets.allocate(memory, reading_warps=1) if lists_blocks else None,
            first_column=arguments.first_column if config.is_sliced else 0,
        )

    def write_dq_target(self, stage: Value, target: DqTarget) -> None:
        record = self.dq_targets + stage * _DQ_TARGET_BYTES
        for offset, words in (0, target[:4]), (16, (*target[4:], 0)):
            ptx.elected("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", record + offset, *words)

    def read_dq_target(self, stage: Value) -> DqTarget:
        record = self.dq_targets + stage * _DQ_TARGET_BYTES
        words = ptx.load("shared", record, Int32, 4) + ptx.load("shared", record + 16, Int32, 4)
        return DqTarget(*words[: len(DqTarget._fields)])

    def staging_buffer(self, warpgroup: int) -> Value:
        return self.staging_buffers + warpgroup * staging_bytes(self.config)

    def exchange_buffer(self, warpgroup: int) -> Value:
        return self.exchange_buffers + warpgroup * _score_bytes(self.config)

    def in_slice(self, tile: SharedTile) -> SharedTile:
        """The columns of an operand that go into this launch's gradients."""
        if not self.config.is_sliced:
            return tile
        return tile.panel_slice(self.first_column // PANEL_COLUMNS, SLICE_COLUMNS // PANEL_COLUMNS)

    def warpgroup_columns(self, tile: SharedTile, warpgroup: int) -> SharedTile:
        """The columns that go into a warpgroup's dK or dV."""
        if not self.config.shares_keys:
            return tile.first_columns(self.config.narrow_width)
        tile = self.in_slice(tile)
        return tile.panel_slice(warpgroup * (tile.panels // 2), tile.panels // 2)

    def staged_dk(self, stage: Value, warpgroup: int) -> SharedTile:
        if self.config.is_sliced:
            return self._quarter_of_k(stage, warpgroup)
        return self.warpgroup_columns(self.warpgroup_keys(self.k[stage], warpgroup), warpgroup)

    def staged_dv(self, stage: Value, warpgroup: int) -> SharedTile:
        if self.config.is_sliced:  # dK takes only half of K's place
            return self._quarter_of_k(stage, WARPGROUPS + warpgroup)
        columns = self.warpgroup_columns(self.v, warpgroup).columns
        return self._in_staging_buffer(warpgroup, wgmma.ROWS, columns)

    def staged_dq(self, warpgroup: int) -> SharedTile:
        return self._in_staging_buffer(warpgroup, *self.config.dq_block(warpgroup))

    def _quarter_of_k(self, stage: Value, quarter: int) -> SharedTile:
        panels = self.k.panels // 4
        return self.k[stage].panel_slice(quarter * panels, panels)

    def _in_staging_buffer(self, warpgroup: int, rows: int, columns: int) -> SharedTile:
        address = self.staging_buffer(warpgroup)
        return SharedTile(address, rows, columns, self.q.dtype, rows * PANEL_ROW_BYTES)

    def result_column(self, column: int, kv_head: Value) -> Value:
        """Where a column of this launch's tiles lies in the results. It may be negative."""
        return self.first_column + column + head_shift.first_column(self.config.shifts, kv_head)

    def dkv_origin(self, warpgroup: int) -> tuple[int, int]:
        """The first key and column of a warpgroup's part of dK and dV."""
        if self.config.shares_keys:
            return 0, warpgroup * SLICE_COLUMNS // WARPGROUPS
        return warpgroup * wgmma.ROWS, 0

    def dq_origin(self, warpgroup: int) -> tuple[int, int]:
        """The first query and column of a warpgroup's part of dQ."""
        queries, columns = self.config.dq_block(0)
        return (
            (warpgroup * queries, 0) if queries < self.config.queries else (0, warpgroup * columns)
        )


def staging_bytes(config: BackwardConfig) -> int:
    """Of one warpgroup's buffer: its dQ in float32, or its dV in 16 bits."""
    queries, columns = config.dq_block(0)
    dv_bytes = 0 if config.is_sliced else 2 * config.keys * config.value_width // WARPGROUPS
    return max(4 * queries * columns, dv_bytes)


def _score_bytes(config: BackwardConfig) -> int:
    return 4 * config.keys * config.queries
