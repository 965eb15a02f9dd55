"""What consumer warpgroups do whose rows are queries, in the forward and in the dQ kernel.

They take turns at the tensor cores, follow a tile's blocks of keys, and mask their scores.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import cutlass.cute as cute
from cutlass import Constexpr, Int32, const_expr

from jax_fa4._core.mods import POSITION
from jax_fa4._core.tiles import KeyBlock
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.common.terms import indices, low_bits
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm90.forward import pairs
from jax_fa4._kernels.sm90.forward.softmax import entries_within
from jax_fa4._kernels.sm90.forward.storage import Storage
from jax_fa4._kernels.sm90.row_bits import where_set


@dataclass(frozen=True)
class Block:
    keys: KeyBlock
    places: list[Any]  # as `QueryRows.places`


class PendingMma(NamedTuple):
    """An MMA in flight, and the stage of K or V that it reads."""

    mma: wgmma.Pending
    stage: Value
    listed_block: KeyBlock | None = None  # what the stage of K holds, under a block list


class Mask(NamedTuple):
    is_needed: Value
    shown: Fragment  # by the mods: for each row, a bit for each score


@dataclass(frozen=True)
class QueryRows:
    storage: Storage
    arguments: Any  # with a `hook` and `intervals`
    warp: Value  # among the warps of this role
    q_consumer: PipelineState
    k_consumer: PipelineState
    v_consumer: PipelineState

    @classmethod
    def start(cls, storage: Storage, arguments: Any, warp: Value) -> Self:
        pipelines = storage.q_pipeline, storage.k.ready, storage.v.ready
        return cls(storage, arguments, warp, *(pipeline.consumer() for pipeline in pipelines))

    def look_ahead(self, work: WorkTile, cursor: Value = None) -> Block | None:
        """The block at `cursor`, or the first. Under a block list only K's stage says which."""
        if self.storage.order.words is not None:
            return None
        blocks = self.storage.key_blocks(work)
        return self.prepare(work, blocks.at(blocks.start if cursor is None else cursor))

    def block_of(self, qk: PendingMma, work: WorkTile, ahead: Block | None) -> Block:
        if ahead is not None:
            return ahead
        assert qk.listed_block is not None
        return self.prepare(work, qk.listed_block)

    def prepare(self, work: WorkTile, keys: KeyBlock) -> Block:
        """Starts the loads of the score function, which can then run beside Q K'."""
        places, score = self.places(work, keys), self.arguments.hook.mods.score
        for place in places if score else ():
            place.start_loads(score)
        return Block(keys, places)

    @property
    def warpgroup(self) -> Value:
        return self.warp >> 2

    def ping_pong_wait(self) -> None:
        """Waits at this warpgroup's named barrier until the one before has issued its MMAs."""
        if self.storage.config.takes_turns:
            ptx.sync_threads(1 + self.warpgroup, 2 * wgmma.THREADS)

    def ping_pong_signal(self) -> None:
        """Lets the next warpgroup issue its MMAs."""
        if self.storage.config.takes_turns:
            is_last = self.warpgroup == self.storage.config.warpgroups - 1
            ptx.arrive_threads(ptx.where(is_last, 1, 2 + self.warpgroup), 2 * wgmma.THREADS)

    @cute.jit
    def begin_ping_pong(self) -> None:
        if self.warpgroup == self.storage.config.warpgroups - 1:  # lets warpgroup 0 begin
            self.ping_pong_signal()

    @cute.jit
    def end_ping_pong(self) -> None:
        if self.warpgroup == 0:  # or the last warpgroup's final arrival would stay unmatched
            self.ping_pong_wait()

    def read_intervals(self, work: WorkTile) -> list[list[Value]]:
        """The [start, end) of the keys that this thread's two rows see."""
        first = pairs.first_row(self.storage.config.cta_queries, self.storage.config.ctas)
        rows = [first + row for row in wgmma.thread_rows(self.warp)]
        addresses = [ptx.address_of(self.arguments.intervals, work.index, row) for row in rows]
        # Not "global.nc": the assembler would move those loads down to their first use.
        return [ptx.load("global", address, Int32, 2) for address in addresses]

    def hold_queries(self, stage: Value) -> Fragment:
        """The first panels of Q, if any stay in registers."""
        panels = self.storage.query_parts(stage)[0].panel_slice(0, self.storage.config.held_panels)
        held = wgmma.load(panels, self.warp)
        if held and self.storage.config.stores_directly:  # the next to write there is TMA
            ptx.fence_shared_for_async()
        return held

    def issue_qk(self, query_stage: Value, held_q: Fragment) -> PendingMma:
        q = self.storage.query(query_stage).row_slice(self.warpgroup * wgmma.ROWS, wgmma.ROWS)
        stage = self.k_consumer.wait()
        k = self.storage.k.tiles[stage].first_columns(self.storage.config.narrow_width)
        block = self.storage.read_listed_block(stage)
        return PendingMma(wgmma.multiply_held(held_q, q, k), stage, block)

    @cute.jit
    def mask_of(self, work: WorkTile, block: KeyBlock) -> Mask:
        """Needs no scores, so it runs beside their MMA."""
        is_needed = self.storage.key_blocks(work).needs_mask(block.first_key)
        shown = [Int32(-1)] * 2
        if const_expr(block.is_partial is not None):
            is_needed |= block.is_partial
            if block.is_partial:
                shown = self.shown_by_mods(work, block)
        return Mask(is_needed, shown)

    @cute.jit
    def masked(
        self,
        scores: Fragment,
        mask: Mask,
        intervals: list[list[Value]],
        first_key: Value,
        fill: Constexpr,
    ) -> Fragment:
        if mask.is_needed:
            within = entries_within(intervals, first_key)
            visible = [x & y for x, y in zip(within, mask.shown, strict=True)]
            scores = where_set(visible, scores, fill)
        return scores

    def places(self, work: WorkTile, block: KeyBlock) -> list[Any]:
        """The `Place` of each of this thread's two rows, or None without mods."""
        hook, size = self.arguments.hook, self.storage.config.keys
        if not hook.has_mods:
            return [None] * 2
        columns = wgmma.column_offsets(size)
        keys = indices(block.first_key + wgmma.first_column(), columns, low_bits(size) & ~6)
        rows = indices(work.tile.position + wgmma.thread_rows(self.warp)[0], (0, 8), clear_bits=8)
        place = hook.place(work.tile.sequence, indices(work.head), rows[:1], keys)
        return [place.given({POSITION: [row]}) for row in rows]

    def shown_by_mods(self, work: WorkTile, block: KeyBlock) -> Fragment:
        return [row.words(self.arguments.hook.mods.visible)[0] for row in self.places(work, block)]

    def kept_by_dropout(self, block: Block) -> Fragment:
        """Needs no scores, so it runs beside their MMA."""
        kept = self.arguments.hook.mods.kept
        return [] if kept is None else [row.words(kept)[0] for row in block.places]
