"""What the roles of the Hopper backward share: its shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Int32, Numeric

from jax_fa4._kernels import ptx
from jax_fa4._kernels.barriers import Ring
from jax_fa4._kernels.ptx import Value
from jax_fa4._kernels.records import KeyTile
from jax_fa4._kernels.scheduler import Scheduler
from jax_fa4._kernels.sm90 import wgmma
from jax_fa4._kernels.sm90.config import BackwardConfig
from jax_fa4._kernels.tiles import PANEL_ROW_BYTES, SWIZZLE_BYTES, SharedMemory, SharedTile

WARPGROUPS = 2
STEP_STAGES = 2
_ORDER_STAGES = 4
# What the loading warp tells the warpgroups about a step.
NEEDS_MASK, FIRST_AT_DQ, LAST_AT_DQ = 1, 2, 4


class StepNotes(NamedTuple):
    """The addresses of what comes with a step's Q and dO."""

    log_totals: Value  # followed by `deltas`, as in the statistics
    deltas: Value
    intervals: Value
    flags: Value


class Order(NamedTuple):
    """What the writing warps need to know about a step's dQ."""

    index: Value
    head: Value
    row: Value
    rows: Value
    sequence: Value
    rank: Value
    contributors: Value


_ORDER_BYTES = 32


@dataclass(frozen=True)
class Mailbox:
    """Where a warpgroup leaves a result for its writing warp, which offers it anew for each."""

    address: Value
    ring: Ring  # full: offered; empty: returned with a result

    def tile(self, rows: int, columns: int, dtype: type[Numeric]) -> SharedTile:
        return SharedTile(self.address, rows, columns, dtype, rows * PANEL_ROW_BYTES)


@dataclass(frozen=True)
class Storage:
    k: SharedTile
    v: SharedTile
    q: SharedTile
    dout: SharedTile
    ds: SharedTile
    mailboxes: Value
    step_notes: Value
    order_records: Value
    keys: Ring
    values: Ring
    steps: Ring
    score_gradients: Ring
    orders: Ring
    permits: Ring  # only its full barriers count: the turn of the order in that stage has come
    mailbox_rings: tuple[Ring, Ring]
    scheduler: Scheduler
    config: BackwardConfig

    @classmethod
    def allocate(
        cls, memory: SharedMemory, config: BackwardConfig, dtype: type[Numeric]
    ) -> Storage:
        warps = WARPGROUPS * wgmma.WARPS
        return cls(
            k=memory.tile(config.keys, config.key_width, dtype, config.key_stages),
            v=memory.tile(config.keys, config.value_width, dtype),
            q=memory.tile(config.queries, config.key_width, dtype, STEP_STAGES),
            dout=memory.tile(config.queries, config.value_width, dtype, STEP_STAGES),
            ds=memory.tile(config.queries, config.keys, dtype),
            mailboxes=memory.reserve(WARPGROUPS * dq_block_bytes(config), SWIZZLE_BYTES),
            step_notes=memory.reserve(STEP_STAGES * _notes_bytes(config)),
            order_records=memory.reserve(_ORDER_STAGES * _ORDER_BYTES),
            keys=memory.ring(config.key_stages, 1, WARPGROUPS),
            values=memory.ring(1, 1, warps),
            steps=memory.ring(STEP_STAGES, 1, warps),
            score_gradients=memory.ring(1, warps, warps),
            orders=memory.ring(_ORDER_STAGES, 1, WARPGROUPS),
            permits=memory.ring(_ORDER_STAGES, 1, 1),
            mailbox_rings=(memory.ring(1, 1, wgmma.WARPS), memory.ring(1, 1, wgmma.WARPS)),
            scheduler=Scheduler.allocate(memory, KeyTile, warps + wgmma.WARPS),
            config=config,
        )

    def notes(self, stage: Value) -> StepNotes:
        first, vector = self.step_notes + stage * _notes_bytes(self.config), 4 * self.config.queries
        return StepNotes(first, first + vector, first + 2 * vector, first + 4 * vector)

    def write_order(self, stage: Value, order: Order) -> None:
        record = self.order_records + stage * _ORDER_BYTES
        for offset, words in (0, order[:4]), (16, (*order[4:], 0)):
            ptx.elected("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", record + offset, *words)

    def read_order(self, stage: Value) -> Order:
        record = self.order_records + stage * _ORDER_BYTES
        words = ptx.load("shared", record, Int32, 4) + ptx.load("shared", record + 16, Int32, 4)
        return Order(*words[: len(Order._fields)])

    def mailbox(self, warpgroup: Value) -> Mailbox:
        first, second = self.mailbox_rings
        ring = replace(first, address=first.address + warpgroup * (second.address - first.address))
        return Mailbox(self.mailboxes + warpgroup * dq_block_bytes(self.config), ring)

    def key_share(self, tile: SharedTile, warpgroup: Value) -> SharedTile:
        """The keys of K or V that a warpgroup works on."""
        if self.config.splits_columns:
            return tile
        return tile.row_slice(warpgroup * wgmma.ROWS, wgmma.ROWS)

    def column_share(self, tile: SharedTile, warpgroup: Value) -> SharedTile:
        """The columns that go into a warpgroup's dK or dV."""
        if not self.config.splits_columns:
            return tile
        return tile.panel_slice(warpgroup * (tile.panels // 2), tile.panels // 2)

    def staged_dk(self, stage: Value, warpgroup: Value) -> SharedTile:
        return self.column_share(self.key_share(self.k[stage], warpgroup), warpgroup)

    def staged_dv(self, warpgroup: Value) -> SharedTile:
        columns = self.column_share(self.v, warpgroup).columns
        return self.mailbox(warpgroup).tile(wgmma.ROWS, columns, self.v.dtype)

    def dq_origin(self, warpgroup: Value) -> tuple[Value, Value]:
        """The first query and column of a warpgroup's block of dQ."""
        queries, columns = self.config.dq_block
        return (
            (warpgroup * queries, 0) if queries < self.config.queries else (0, warpgroup * columns)
        )


def dq_block_bytes(config: BackwardConfig) -> int:
    queries, columns = config.dq_block
    return 4 * queries * columns


def _notes_bytes(config: BackwardConfig) -> int:
    return 16 * config.queries + 16
