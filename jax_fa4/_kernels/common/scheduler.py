"""Hands work tiles to the roles of a persistent CTA.

One warp claims work tiles from a counter that all CTAs share, and passes each one's row of the plan
through a pipeline in shared memory. All roles take their trip counts from that row, so they cannot
disagree.

A work tile is claimed only on request, shortly before it is needed. Claimed early, it might sit
behind a long one while other CTAs are idle, or are waiting for its contribution to a gradient.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32

from jax_fa4._core.tiles import RECORD_WORDS, KeyTile, QueryTile, Schedule, locate
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.pipeline import Pipeline, PipelineState
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory

_STAGES = 2
_RECORD_BYTES = 4 * RECORD_WORDS
_SCHEDULE_WORDS = len(Schedule._fields)


class WorkTile(NamedTuple):
    """A tile and a head. After the CTA's last one, every role receives one that does not exist."""

    index: Value  # the tile's row in its table
    head: Value
    tile: Any  # a QueryTile or a KeyTile

    @property
    def exists(self) -> Boolean:
        return self.index >= 0


def record_of(table: cute.Tensor, index: Value, head: Value) -> tuple[Value, ...]:
    """Where a tile is in its table, which has an axis of heads if the mask varies by head."""
    return (index, head) if len(table.shape) == 3 else (index,)


def read_query_tile(table: cute.Tensor, index: Value, head: Value) -> QueryTile:
    return read_tile("global.nc", ptx.address_of(table, *record_of(table, index, head)), QueryTile)


def read_tile(space: str, record: Value, kind: type[QueryTile] | type[KeyTile]) -> Any:
    """The tile in the table row at address `record`."""
    fields = len(kind._fields)
    offsets = range(4 * _SCHEDULE_WORDS, 4 * (_SCHEDULE_WORDS + fields), 16)
    words = [word for offset in offsets for word in ptx.load(space, record + offset, Int32, 4)]
    return kind(*words[:fields])


@dataclass(frozen=True)
class Scheduler:
    kind: type[QueryTile] | type[KeyTile]
    records: Value
    pipeline: Pipeline
    requested: Barrier

    @classmethod
    def allocate(
        cls,
        memory: SharedMemory,
        kind: type[QueryTile] | type[KeyTile],
        receiving_warps: int,
        requests: int = 1,
    ) -> Scheduler:
        records = memory.reserve(_STAGES * _RECORD_BYTES)
        return cls(
            kind, records, memory.pipeline(_STAGES, 1, receiving_warps), memory.barrier(requests)
        )

    def request(self) -> None:
        """Asks for the next work tile. One warp calls this, once for each work tile that exists."""
        self.requested.arrive()

    def work_tiles(self) -> WorkTiles:
        return WorkTiles(self, self.pipeline.consumer())

    @cute.jit
    def serve(self, table: cute.Tensor, counter: cute.Tensor, heads: Int32) -> None:
        """The scheduling warp's role. `counter[0]` starts at 0."""
        producer = self.pipeline.producer()
        parity = Int32(0)
        exists = self.hand_out(producer, table, self.next_number(counter, parity), heads)
        while exists:
            self.await_request(parity)
            parity ^= 1
            exists = self.hand_out(producer, table, self.next_number(counter, parity), heads)

    def await_request(self, parity: Value) -> None:
        self.requested.wait(parity)

    @cute.jit
    def next_number(self, counter: cute.Tensor, parity: Value = 0) -> Int32:
        """The next work tile's number, in every lane. A pair needs `parity` to flip each time."""
        number = Int32(0)
        if ptx.lane() == 0:
            number = ptx.take_next(ptx.address_of(counter))
        return cute.arch.shuffle_sync(number, 0)

    def claim(
        self, producer: PipelineState, table: cute.Tensor, counter: cute.Tensor, heads: Int32
    ) -> Boolean:
        """One step of `serve`, for a warp that has other work too."""
        return self.hand_out(producer, table, self.next_number(counter), heads)

    def hand_out(
        self, producer: PipelineState, table: cute.Tensor, number: Int32, heads: Int32
    ) -> Boolean:
        """Passes that work tile to the roles. Returns whether it exists."""
        index, head, word = self.look_up(table, number, heads)
        self.publish(producer, index, head, word)
        return index >= 0

    @cute.jit
    def look_up(self, table: cute.Tensor, number: Int32, heads: Int32) -> tuple[Int32, ...]:
        """That work tile's index or -1, its head, and this lane's word of its row of the table."""
        index, head, word = Int32(-1), Int32(0), Int32(0)
        if number // heads < table.shape[0]:
            schedule = Schedule(
                *ptx.load("global.nc", ptx.address_of(table, number // heads), Int32, 4)
            )
            if schedule.tiles > 0:
                # Under a causal mask the last query tile and the first key tile are the longest.
                index, head = locate(number, schedule, heads, descending=self.kind is QueryTile)
                word = table[(*record_of(table, index, head), ptx.lane() % RECORD_WORDS)]
        return index, head, word

    @cute.jit
    def publish(self, producer: PipelineState, index: Int32, head: Int32, word: Int32) -> None:
        lane, stage = ptx.lane(), producer.wait()
        if lane < RECORD_WORDS:
            # The roles do not need the row's `Schedule`, so the index and the head overwrite it.
            word = ptx.where(lane == 0, index, ptx.where(lane == 1, head, word))
            ptx.store("shared", self.records + stage * _RECORD_BYTES + 4 * lane, [word])
        self.pipeline.full(stage).arrive()


@dataclass(frozen=True)
class WorkTiles:
    """One warp's view of the CTA's work tiles."""

    scheduler: Scheduler
    state: PipelineState

    def next(self) -> WorkTile:
        stage = self.state.wait()
        record = self.scheduler.records + stage * _RECORD_BYTES
        index, head = ptx.load("shared", record, Int32, 2)
        tile = read_tile("shared", record, self.scheduler.kind)
        self.scheduler.pipeline.empty(stage).arrive()
        return WorkTile(index, head, tile)
