"""The warp of the Hopper backward that claims its work tiles and loads their operands."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
from cutlass import const_expr

from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock, QueryBlocks
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.pipeline import Pipeline, PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.sm90 import head_shift
from jax_fa4._kernels.sm90.backward import column_vectors, masks
from jax_fa4._kernels.sm90.backward.operands import (
    FIRST_AT_DQ,
    IS_PARTIAL,
    LAST_AT_DQ,
    NEEDS_MASK,
    Operands,
)

_MOST_UNROLLED_PANELS = 2  # of one tile. With more, this warp would spill


@dataclass(frozen=True)
class Loader:
    storage: Operands
    arguments: Arguments
    blocks: QueryBlocks
    q_producer: PipelineState
    tickets: Any  # a `Drawer` under a block list, or None
    # Of the current work tile's operands. Dividing for it in each block would take 3% more time.
    first_column: Value = 0

    @cute.jit
    def run(self) -> None:
        storage, work_tiles = self.storage, self.storage.scheduler.work_tiles()
        k_producer, v_producer = storage.k_pipeline.producer(), storage.v_pipeline.producer()
        work_producer = storage.scheduler.pipeline.producer()
        self.claim(work_producer)
        work = work_tiles.next()
        while work.exists:
            if const_expr(self.tickets is not None):
                if self.blocks.count(work) == 0:
                    self.tickets.catch_up()
            column = head_shift.first_column(storage.config.shifts, self.blocks.kv_head(work))
            own = replace(self, first_column=column)
            own.load_tile(self.arguments.k, storage.k_pipeline, k_producer.wait(), storage.k, work)
            own.load_tile(self.arguments.v, storage.v_pipeline, v_producer.wait(), storage.v, work)
            self.blocks.walk(work, own, None)
            if const_expr(self.tickets is not None):
                self.tickets.finish_work_tile(self.blocks.shares_dkv)
            self.claim(work_producer)
            work = work_tiles.next()

    def claim(self, work_producer: PipelineState) -> None:
        table, counter = self.arguments.key_table, self.arguments.counter
        self.storage.scheduler.claim(
            work_producer, table, counter, self.arguments.work_tiles_per_key_tile
        )

    def load_tile(
        self,
        array: cute.CopyAtom,
        pipeline: Pipeline,
        stage: Value,
        stages: SharedTile,
        work: WorkTile,
    ) -> None:
        full, target = pipeline.full(stage), self.narrowed(stages[stage])
        full.arrive_expecting(target.size)
        self.copy(array, target, work.tile, self.blocks.kv_head(work), full)

    def narrowed(self, tile: SharedTile) -> SharedTile:
        """Without the panels past the head dim, whose zeros TMA would be slow to fill in."""
        return tile.first_columns(self.storage.config.narrow_width)

    def copy(
        self, array: cute.CopyAtom, target: SharedTile, tile: Any, head: Value, full: Barrier
    ) -> None:
        """Loads the rows of a `KeyTile` or `QueryTile`."""
        source = tma.Rows.of(array).from_column(self.first_column)
        load = source.load if target.panels <= _MOST_UNROLLED_PANELS else source.load_in_a_loop
        load(target, tile.row, tile.rows, head, full)

    def visit(self, block: QueryBlock) -> None:
        """Loads a block's Q and dO, and writes its metadata beside them."""
        storage, arguments = self.storage, self.arguments
        flags = _flags(block) if self.tickets is None else None
        count = storage.config.queries
        statistics = ptx.address_of(arguments.statistics, block.index, block.head)
        lse_log2, deltas = (column_vectors.fetch(statistics + 4 * count * i, count) for i in (0, 1))

        stage = self.load_queries(block)
        if flags is None:  # drawing the ticket takes no longer than those copies
            flags = _flags(self.blocks.ranked(block, self.tickets))
        ptx.elected("st.shared.b32 [$0], $1;", storage.metadata(stage).flags, flags)
        self.write_statistics(stage, lse_log2, deltas)
        self.write_mask(stage, block)
        if arguments.hook.has_mods:
            block.corner.send(storage.corner(stage))
        storage.q_pipeline.full(stage).arrive()

    def load_queries(self, block: QueryBlock) -> Value:
        """Starts the copies of Q and dO, and returns their stage."""
        storage, is_dout_first = self.storage, self.storage.config.frees_dout_early
        stage = self.wait_for_dout_stage() if is_dout_first else self.q_producer.wait()
        full = storage.q_pipeline.full(stage)
        q, dout = (self.narrowed(stages[stage]) for stages in (storage.q, storage.dout))
        full.arrive_expecting(q.size + dout.size)
        self.copy(self.arguments.dout, dout, block.queries, block.head, full)
        if is_dout_first:
            self.q_producer.wait()
        self.copy(self.arguments.q, q, block.queries, block.head, full)
        return stage

    def wait_for_dout_stage(self) -> Value:
        """It is the next stage of Q, whose wait must follow, but is empty earlier."""
        return replace(self.q_producer, first=self.storage.dout_pipeline.empty(0)).peek()

    def write_statistics(self, stage: Value, lse_log2: Fragment, deltas: Fragment) -> None:
        config, metadata = self.storage.config, self.storage.metadata(stage)
        if not config.adds_statistics:
            column_vectors.write(metadata.lse_log2, lse_log2)
        if not config.adds_delta:
            column_vectors.write(metadata.deltas, deltas)
        if not config.adds_statistics:
            return
        qk_addend, dp_addend = self.storage.statistic_addends(stage)
        # The MMA adds to Q K' before the scale is applied, so lse is divided by it.
        unscaled = _divided(lse_log2, -self.arguments.hook.logits_per_qk)
        column_vectors.write_addend(qk_addend, unscaled)
        if config.adds_delta:
            column_vectors.write_addend(dp_addend, deltas)
        ptx.fence_shared_for_async()

    @cute.jit
    def write_mask(self, stage: Value, block: QueryBlock) -> None:
        if block.needs_mask:
            intervals = ptx.address_of(self.arguments.intervals, block.index)
            mask, queries = self.storage.metadata(stage).mask, self.storage.config.queries
            masks.write(mask, intervals, block.first_key, queries)


def _flags(block: QueryBlock) -> Value:
    flags = (
        ptx.where(block.needs_mask, NEEDS_MASK, 0)
        | ptx.where(block.contributor.is_first, FIRST_AT_DQ, 0)
        | ptx.where(block.contributor.is_last, LAST_AT_DQ, 0)
    )
    return flags if block.is_partial is None else flags | ptx.where(block.is_partial, IS_PARTIAL, 0)


def _divided(values: Fragment, divisor: Value) -> Fragment:
    """Multiplies by the reciprocal, and corrects that by one Newton iteration.

    Uncorrected, the quotient is off by a few ulps, which at the largest scores changes P by 1%.
    """
    inverse = ptx.reciprocal(divisor)
    rough = [x * inverse for x in values]
    refined = [
        ptx.fma(ptx.fma(q, -divisor, x), inverse, q) for q, x in zip(rough, values, strict=True)
    ]
    # A row without keys has an infinite lse, which the correction turns into NaN.
    return [ptx.where(x == x, x, q) for x, q in zip(refined, rough, strict=True)]
