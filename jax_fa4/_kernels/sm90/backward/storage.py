"""What the roles of the Hopper backward share: its shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, Numeric

from jax_fa4._core.tiles import Contributor, KeyTile
from jax_fa4._kernels.common import score_hook
from jax_fa4._kernels.common.scheduler import Scheduler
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
from jax_fa4._kernels.sm90.config import BackwardConfig

WARPGROUPS = 2
STEP_STAGES = 2
_ORDER_STAGES = 4
# What the loading warp tells the warpgroups about a step.
NEEDS_MASK, FIRST_AT_DQ, LAST_AT_DQ = 1, 2, 4


class StepNotes(NamedTuple):
    """The addresses of what comes with a step's Q and dO."""

    flags: Value
    mask: Value
    log_totals: Value  # this and `deltas` are there unless the config `adds_statistics`
    deltas: Value


class Order(NamedTuple):
    """What the writing warps need to know about a step's dQ."""

    index: Value
    head: Value
    row: Value
    rows: Value
    sum_row: Value  # in `dq_accum`
    rank: Value
    contributors: Value

    @property
    def turn(self) -> Contributor:
        return Contributor(self.rank, self.contributors)


_ORDER_BYTES, _FLAGS_BYTES = 32, 16


@dataclass(frozen=True)
class Storage:
    k: SharedTile
    v: SharedTile
    q: SharedTile
    dout: SharedTile
    ds: SharedTile
    addends: SharedTile | None
    mailboxes: Value  # where each warpgroup leaves a result for the writing warp
    step_notes: Value
    order_records: Value
    keys: Pipeline
    values: Pipeline
    steps: Pipeline
    score_gradients: Pipeline
    orders: Pipeline
    permits: Pipeline  # stage by stage with `orders`, which keeps it from overflowing
    mail: Pipeline  # full: both mailboxes are offered; empty: both are returned with a result
    scheduler: Scheduler
    corners: Value  # for the score hook
    config: BackwardConfig

    @classmethod
    def allocate(
        cls, memory: SharedMemory, config: BackwardConfig, dtype: type[Numeric]
    ) -> Storage:
        warps, addends = WARPGROUPS * wgmma.WARPS, None
        if config.adds_statistics:
            addends = column_vectors.allocate_addends(memory, config.queries, 2 * STEP_STAGES)
        return cls(
            k=memory.tile(config.keys, config.key_width, dtype, config.key_stages),
            v=memory.tile(config.keys, config.value_width, dtype),
            q=memory.tile(config.queries, config.key_width, dtype, STEP_STAGES),
            dout=memory.tile(config.queries, config.value_width, dtype, STEP_STAGES),
            ds=memory.tile(config.queries, config.keys, dtype),
            addends=addends,
            mailboxes=memory.reserve(WARPGROUPS * dq_block_bytes(config), SWIZZLE_BYTES),
            step_notes=memory.reserve(STEP_STAGES * _notes_bytes(config)),
            order_records=memory.reserve(_ORDER_STAGES * _ORDER_BYTES),
            keys=memory.pipeline(config.key_stages, 1, 1),
            values=memory.pipeline(1, 1, warps),
            steps=memory.pipeline(STEP_STAGES, 2, warps),  # for the copies, and for the notes
            score_gradients=memory.pipeline(1, warps, warps),
            orders=memory.pipeline(_ORDER_STAGES, 1, 1),
            permits=memory.pipeline(_ORDER_STAGES, 1, 1),
            mail=memory.pipeline(1, 1, warps),
            scheduler=Scheduler.allocate(memory, KeyTile, warps + wgmma.WARPS),
            corners=memory.reserve(STEP_STAGES * score_hook.CORNER_BYTES),
            config=config,
        )

    def notes(self, stage: Value) -> StepNotes:
        flags, queries = self.step_notes + stage * _notes_bytes(self.config), self.config.queries
        vectors = flags + _FLAGS_BYTES + masks.size(queries)
        return StepNotes(
            flags, flags + _FLAGS_BYTES, vectors, vectors + column_vectors.size(queries)
        )

    def corner(self, stage: Value) -> Value:
        return self.corners + stage * score_hook.CORNER_BYTES

    def statistic_addends(self, stage: Value) -> tuple[SharedTile, SharedTile]:
        """What is added to S, and to -dP."""
        assert self.addends is not None
        return self.addends[2 * stage], self.addends[2 * stage + 1]

    def write_order(self, stage: Value, order: Order) -> None:
        record = self.order_records + stage * _ORDER_BYTES
        for offset, words in (0, order[:4]), (16, (*order[4:], 0)):
            ptx.elected("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", record + offset, *words)

    def read_order(self, stage: Value) -> Order:
        record = self.order_records + stage * _ORDER_BYTES
        words = ptx.load("shared", record, Int32, 4) + ptx.load("shared", record + 16, Int32, 4)
        return Order(*words[: len(Order._fields)])

    def mailbox(self, warpgroup: int) -> Value:
        return self.mailboxes + warpgroup * dq_block_bytes(self.config)

    def key_share(self, tile: SharedTile, warpgroup: int) -> SharedTile:
        """The keys of K or V that a warpgroup works on."""
        if self.config.splits_columns:
            return tile
        return tile.row_slice(warpgroup * wgmma.ROWS, wgmma.ROWS)

    def column_share(self, tile: SharedTile, warpgroup: int) -> SharedTile:
        """The columns that go into a warpgroup's dK or dV."""
        if not self.config.splits_columns:
            return tile
        return tile.panel_slice(warpgroup * (tile.panels // 2), tile.panels // 2)

    def staged_dk(self, stage: Value, warpgroup: int) -> SharedTile:
        return self.column_share(self.key_share(self.k[stage], warpgroup), warpgroup)

    def staged_dv(self, warpgroup: int) -> SharedTile:
        columns = self.column_share(self.v, warpgroup).columns
        return self._in_mailbox(warpgroup, wgmma.ROWS, columns)

    def staged_dq(self, warpgroup: int) -> SharedTile:
        return self._in_mailbox(warpgroup, *self.config.dq_block)

    def _in_mailbox(self, warpgroup: int, rows: int, columns: int) -> SharedTile:
        address = self.mailbox(warpgroup)
        return SharedTile(address, rows, columns, self.q.dtype, rows * PANEL_ROW_BYTES)

    def dq_origin(self, warpgroup: int) -> tuple[int, int]:
        """The first query and column of a warpgroup's block of dQ."""
        queries, columns = self.config.dq_block
        return (
            (warpgroup * queries, 0) if queries < self.config.queries else (0, warpgroup * columns)
        )


def dq_block_bytes(config: BackwardConfig) -> int:
    queries, columns = config.dq_block
    return 4 * queries * columns


def _notes_bytes(config: BackwardConfig) -> int:
    vectors = 0 if config.adds_statistics else 2 * column_vectors.size(config.queries)
    return _FLAGS_BYTES + masks.size(config.queries) + vectors
