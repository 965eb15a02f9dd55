"""Pairs of CTAs, which halve the forward's reads of K and V from L2.

Each takes half the queries of a work tile, so both go through the same blocks. Each loads half of
every block, into the shared memory of both. With `ctas=1`, everything here is for a lone CTA.
"""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._core.tiles import RECORD_WORDS, QueryTile, Schedule
from jax_fa4._kernels.common.pair_scheduler import PairScheduler
from jax_fa4._kernels.common.scheduler import Scheduler
from jax_fa4._kernels.hardware import cta_pair, ptx, tma
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, SharedTile


@dataclass(frozen=True)
class _BarrierOfBoth(Barrier):
    def arrive(self) -> None:
        super().arrive()
        cta_pair.arrive_in(cta_pair.rank() ^ 1, self)


@dataclass(frozen=True)
class _PipelineOfBoth(Pipeline):
    """A stage is empty once it is so in both CTAs."""

    def empty(self, stage: Value) -> Barrier:
        return _BarrierOfBoth(super().empty(stage).address)


@dataclass(frozen=True)
class _HalfTileScheduler(PairScheduler):
    """The tile that a CTA's roles get has only their own rows."""

    rows: int

    def look_up(self, table: cute.Tensor, number: Int32, heads: Int32) -> tuple[Int32, ...]:
        index, head, word = super().look_up(table, number, heads)
        place, skipped = ptx.lane() % RECORD_WORDS, first_row(self.rows, cta_pair.CTAS)
        own = {
            "row": word + skipped,
            "position": word + skipped,
            **dict.fromkeys(["rows", "slot_rows"], ptx.clamp(word - skipped, 0, self.rows)),
        }
        for i, name in enumerate(QueryTile._fields, len(Schedule._fields)):
            word = ptx.where(place == i, own[name], word) if name in own else word
        return index, head, word


def grid(sm_count: Int32, ctas: int) -> dict[str, tuple[Value, int, int]]:
    """The keywords of a persistent kernel's launch."""
    if ctas == 1:
        return {"grid": (sm_count, 1, 1)}
    return {"grid": ((sm_count + 1) // ctas * ctas, 1, 1), "cluster": (ctas, 1, 1)}


def sync(ctas: int) -> None:
    """All threads call this at the start and the end: each CTA reaches the other's barriers."""
    if ctas > 1:
        cta_pair.sync()


def first_row(rows: int, ctas: int) -> Value:
    """This CTA's, if each has that many."""
    return 0 if ctas == 1 else cta_pair.rank() * rows


def scheduler(memory: SharedMemory, warps: int, rows: int, ctas: int) -> Scheduler:
    """For so many receiving `warps`, and `rows` of a tile, in each CTA."""
    if ctas == 1:
        return Scheduler.allocate(memory, QueryTile, warps)
    return _HalfTileScheduler(**vars(PairScheduler.for_pair(memory, QueryTile, warps)), rows=rows)


def pipeline(memory: SharedMemory, stages: int, consumers: int, ctas: int) -> Pipeline:
    """For blocks that `load_half` fills. `consumers` are those of one CTA."""
    own = memory.pipeline(stages, 1, consumers * ctas)
    return own if ctas == 1 else _PipelineOfBoth(own.address, stages)


def load_half(
    array: tma.Rows, block: SharedTile, row: Value, count: Value, head: Value, full: Barrier
) -> None:
    """As `tma.Rows.load`, once both CTAs have called it. The array's box is half a block."""
    rows = block.rows // cta_pair.CTAS
    first = first_row(rows, cta_pair.CTAS)
    half = block.row_slice(first, rows)
    array.for_both().load_in_a_loop(half, row + first, count - first, head, full)
