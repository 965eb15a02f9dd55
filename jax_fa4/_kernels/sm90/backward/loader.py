"""The warp of the Hopper backward that claims its items and brings their operands."""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute

from jax_fa4._kernels.common import score_hook
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock, QueryBlocks
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.pipeline import Pipeline, PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.sm90.backward import column_vectors, masks
from jax_fa4._kernels.sm90.backward.storage import FIRST_AT_DQ, LAST_AT_DQ, NEEDS_MASK, Storage


@dataclass(frozen=True)
class Loader:
    storage: Storage
    arguments: Arguments
    blocks: QueryBlocks
    slots: PipelineState

    @cute.jit
    def run(self) -> None:
        storage, work_tiles = self.storage, self.storage.scheduler.work_tiles()
        keys, values = storage.keys.producer(), storage.values.producer()
        claims = storage.scheduler.pipeline.producer()
        self.claim(claims)
        work = work_tiles.next()
        while work.exists:
            self.load_keys(self.arguments.k, storage.keys, keys.wait(), storage.k, work)
            self.load_keys(self.arguments.v, storage.values, values.wait(), storage.v, work)
            self.blocks.walk(work, self)
            self.claim(claims)
            work = work_tiles.next()

    def claim(self, claims: PipelineState) -> None:
        table, counter = self.arguments.key_table, self.arguments.counter
        self.storage.scheduler.claim(claims, table, counter, self.arguments.work_tiles_per_key_tile)

    def load_keys(
        self,
        array: cute.CopyAtom,
        pipeline: Pipeline,
        stage: Value,
        stages: SharedTile,
        work: WorkTile,
    ) -> None:
        full, head = pipeline.full(stage), self.blocks.kv_head(work)
        full.arrive_expecting(stages.size)
        tma.Rows.of(array).load(stages[stage], work.tile.row, work.tile.rows, head, full)

    def visit(self, block: QueryBlock) -> None:
        storage, arguments, queries = self.storage, self.arguments, block.queries
        flags = (
            ptx.where(block.needs_mask, NEEDS_MASK, 0)
            | ptx.where(block.contributor.is_first, FIRST_AT_DQ, 0)
            | ptx.where(block.contributor.is_last, LAST_AT_DQ, 0)
        )
        count = storage.config.queries
        statistics = ptx.address_of(arguments.statistics, block.index, block.head)
        log_totals, deltas = (
            column_vectors.fetch(statistics + 4 * count * i, count) for i in (0, 1)
        )

        stage = self.slots.wait()
        full = storage.steps.full(stage)
        full.arrive_expecting(storage.q.size + storage.dout.size)
        for array, stages in (arguments.q, storage.q), (arguments.dout, storage.dout):
            tma.Rows.of(array).load(stages[stage], queries.row, queries.rows, block.head, full)

        ptx.elected("st.shared.b32 [$0], $1;", storage.notes(stage).flags, flags)
        self.write_statistics(stage, log_totals, deltas)
        self.write_mask(stage, block)
        corner = arguments.hook.corner(queries, block.head, block.first_key)
        score_hook.send_corner(storage.corner(stage), corner)
        full.arrive()

    def write_statistics(self, stage: Value, log_totals: Fragment, deltas: Fragment) -> None:
        if not self.storage.config.adds_statistics:
            column_vectors.write(self.storage.notes(stage).log_totals, log_totals)
            column_vectors.write(self.storage.notes(stage).deltas, deltas)
            return
        to_scores, to_differences = self.storage.statistic_addends(stage)
        unscaled = _divided(log_totals, -self.arguments.hook.outer)
        column_vectors.write_addend(to_scores, unscaled)
        column_vectors.write_addend(to_differences, deltas)
        ptx.fence_shared_for_async()

    @cute.jit
    def write_mask(self, stage: Value, block: QueryBlock) -> None:
        if block.needs_mask:
            intervals = ptx.address_of(self.arguments.intervals, block.index)
            mask, queries = self.storage.notes(stage).mask, self.storage.config.queries
            masks.write(mask, intervals, block.first_key, queries)


def _divided(values: Fragment, divisor: Value) -> Fragment:
    """A product with the reciprocal is a few units off, which at the largest scores is 1% of P."""
    inverse = ptx.reciprocal(divisor)
    rough = [x * inverse for x in values]
    refined = [
        ptx.fma(ptx.fma(q, -divisor, x), inverse, q) for q, x in zip(rough, values, strict=True)
    ]
    # Refining the infinity of a row without keys gives NaN.
    return [ptx.where(x == x, x, q) for x, q in zip(refined, rough, strict=True)]
