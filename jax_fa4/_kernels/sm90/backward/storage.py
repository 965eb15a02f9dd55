"""What the roles of the Hopper backward share: its shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, Numeric

from jax_fa4._core.tiles import PANEL_COLUMNS, Contributor, KeyTile
from jax_fa4._kernels.common import score_hook
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.scheduler import Scheduler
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
from jax_fa4._kernels.sm90.backward import column_vectors, masks
from jax_fa4._kernels.sm90.backward.config import SLICE_COLUMNS, BackwardConfig

WARPGROUPS = 2
Q_STAGES = 2  # of Q and dO
_DQ_TARGET_STAGES = 4
# A block's flags: whether it needs a mask, whether the work tile is the first or the last
# contributor to its dQ, and whether its block list has it as partial.
NEEDS_MASK, FIRST_AT_DQ, LAST_AT_DQ, IS_PARTIAL = 1, 2, 4, 8
# Named barriers. The first takes two numbers, one for each consumer warpgroup.
DQ_ACCUM_READ, FIRST_QK_ISSUED, SCORES_EXCHANGED = 1, 3, 4


class BlockMetadata(NamedTuple):
    """The addresses of what the loader puts beside a block's Q and dO."""

    flags: Value
    mask: Value
    lse_log2: Value  # this and `deltas` are there unless the config `adds_delta`
    deltas: Value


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


_DQ_TARGET_BYTES, _FLAGS_BYTES = 32, 16


@dataclass(frozen=True)
class Storage:
    k: SharedTile
    v: SharedTile
    q: SharedTile
    dout: SharedTile
    # One stage. A second, in place of K's second, saved no cycles (a prototype, on an H200).
    ds: SharedTile
    addends: SharedTile | None  # lse and delta as MMA operands
    staging_buffers: Value  # one for each consumer warpgroup: its dQ or dV, for the writer
    exchange_buffers: Value  # in a sliced kernel, for S and for dP
    block_metadata: Value
    dq_targets: Value
    k_pipeline: Pipeline
    v_pipeline: Pipeline
    q_pipeline: Pipeline
    ds_pipeline: Pipeline
    dq_target_pipeline: Pipeline
    # Uses the same stage as `dq_target_pipeline`, whose wait for an empty stage covers both.
    semaphore_pipeline: Pipeline
    # Full when the consumers may use the staging buffers, empty when both have left a result.
    staging_pipeline: Pipeline
    scheduler: Scheduler
    corners: Value  # for the score hook
    tickets: Any  # `Tickets` under a block list, or None
    config: BackwardConfig
    first_column: Value  # of this launch's slice

    @classmethod
    def allocate(
        cls,
        memory: SharedMemory,
        config: BackwardConfig,
        dtype: type[Numeric],
        arguments: Arguments,
    ) -> Storage:
        lists_blocks = arguments.block_words is not None
        warps, addends = WARPGROUPS * wgmma.WARPS, None
        if config.adds_statistics:
            addends = column_vectors.allocate_addends(memory, config.queries, 2 * Q_STAGES)
        return cls(
            k=memory.tile(config.keys, config.key_width, dtype, config.key_stages),
            v=memory.tile(config.keys, config.value_width, dtype),
            q=memory.tile(config.queries, config.key_width, dtype, Q_STAGES),
            dout=memory.tile(config.queries, config.value_width, dtype, Q_STAGES),
            ds=memory.tile(config.queries, config.keys, dtype),
            addends=addends,
            staging_buffers=memory.reserve(WARPGROUPS * staging_bytes(config), SWIZZLE_BYTES),
            exchange_buffers=memory.reserve(config.is_sliced * WARPGROUPS * _score_bytes(config)),
            block_metadata=memory.reserve(Q_STAGES * _metadata_bytes(config)),
            dq_targets=memory.reserve(_DQ_TARGET_STAGES * _DQ_TARGET_BYTES),
            k_pipeline=memory.pipeline(config.key_stages, 1, 1),
            v_pipeline=memory.pipeline(1, 1, warps),
            # Two arrivals fill a stage: one for TMA, one for the metadata.
            q_pipeline=memory.pipeline(Q_STAGES, 2, warps),
            ds_pipeline=memory.pipeline(1, warps, warps),
            dq_target_pipeline=memory.pipeline(_DQ_TARGET_STAGES, 1, 1),
            semaphore_pipeline=memory.pipeline(_DQ_TARGET_STAGES, 1, 1),
            staging_pipeline=memory.pipeline(1, 1, warps),
            scheduler=Scheduler.allocate(memory, KeyTile, warps + wgmma.WARPS),
            corners=memory.reserve(Q_STAGES * score_hook.CORNER_BYTES),
            tickets=Tickets.allocate(memory, reading_warps=1) if lists_blocks else None,
            config=config,
            first_column=arguments.first_column if config.is_sliced else 0,
        )

    def metadata(self, stage: Value) -> BlockMetadata:
        flags, queries = (
            self.block_metadata + stage * _metadata_bytes(self.config),
            self.config.queries,
        )
        vectors = flags + _FLAGS_BYTES + masks.size(queries)
        return BlockMetadata(
            flags, flags + _FLAGS_BYTES, vectors, vectors + column_vectors.size(queries)
        )

    def corner(self, stage: Value) -> Value:
        return self.corners + stage * score_hook.CORNER_BYTES

    def statistic_addends(self, stage: Value) -> tuple[SharedTile, SharedTile]:
        """The addends of S, which is lse negated and unscaled, and of -dP, which is delta."""
        assert self.addends is not None
        return self.addends[2 * stage], self.addends[2 * stage + 1]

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

    def warpgroup_keys(self, tile: SharedTile, warpgroup: int) -> SharedTile:
        """The keys of K or V that a warpgroup works on."""
        if self.config.splits_columns:
            return tile
        return tile.row_slice(warpgroup * wgmma.ROWS, wgmma.ROWS)

    def warpgroup_columns(self, tile: SharedTile, warpgroup: int) -> SharedTile:
        """The columns that go into a warpgroup's dK or dV."""
        if not self.config.splits_columns:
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


def _metadata_bytes(config: BackwardConfig) -> int:
    vectors = 0 if config.adds_delta else 2 * column_vectors.size(config.queries)
    return _FLAGS_BYTES + masks.size(config.queries) + vectors
