"""The warpgroups of the Hopper forward: S = Q K', the softmax, and O += P V.

They take turns to start a pair of products, Q K' of one block and P V of the one before, and do the
softmax while the others have their turns. With two stages of Q that rhythm carries on across work
items: the first Q K' of one pairs with the last P V of the previous.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, const_expr

from jax_fa4._core.score_mod import Indices
from jax_fa4._kernels.common import score_hook
from jax_fa4._kernels.common.forward_arguments import Arguments
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.common.score_hook import ScalarMath
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm90.forward import float16_q
from jax_fa4._kernels.sm90.forward.softmax import RowSoftmax, Scores, Weights, masked
from jax_fa4._kernels.sm90.forward.storage import Storage

_LEAST_SCALE = 2.0**-100  # a masked score times 0 would be NaN


class Item(NamedTuple):
    """A work item as a thread of a warpgroup holds it."""

    work: WorkTile
    query_stage: Value
    held_queries: Fragment  # the first panels of Q, if any stay in registers
    intervals: list[list[Value]]  # of this thread's two rows
    units: list[Value] | None  # with an fp8 cache: what a product of 1 stands for in those rows
    corner: Indices | None  # of the first query with key 0
    value_scale: Value | None  # of an fp8 V, where all the item's keys share it


class Running(NamedTuple):
    """A product in flight, and the stage of K or V that it reads."""

    product: wgmma.Pending
    stage: Value


@dataclass(frozen=True)
class Attender:
    """The role of a warpgroup."""

    storage: Storage
    arguments: Arguments
    warp: Value  # among the warps of this role
    queries: PipelineState
    keys: PipelineState
    values: PipelineState

    @classmethod
    def start(cls, storage: Storage, arguments: Arguments, warp: Value) -> Attender:
        pipelines = storage.queries, storage.keys.ready, storage.values.ready
        return cls(storage, arguments, warp, *(pipeline.consumer() for pipeline in pipelines))

    @cute.jit
    def run(self) -> None:
        config, work_tiles = self.storage.config, self.storage.scheduler.work_tiles()
        if self.warpgroup == config.warpgroups - 1:
            self.pass_turn()
        out = wgmma.zeros(config.value_width)
        work = work_tiles.next()
        while work.exists:
            item = self.open(work)
            self.take_turn()
            scoring = self.start_scores(item)
            self.pass_turn()
            scores = self.finish_scores(scoring, item, self.storage.key_blocks(work).start, later=0)
            softmax, weights = RowSoftmax.of_first_block(scores)
            p = self.pack_weights(weights, scoring)
            self.release_scales(scoring)

            softmax, p, out = self.later_blocks(item, softmax, p, out)
            work = work_tiles.next()
            if const_expr(config.query_stages == 2):
                while work.exists:
                    item, softmax, p, out = self.change_item(item, work, softmax, p, out)
                    softmax, p, out = self.later_blocks(item, softmax, p, out)
                    work = work_tiles.next()

            self.take_turn()
            summing = self.start_last_values(item, p, out)
            self.pass_turn()
            out = self.finish_values(summing)
            self.write_results(item, softmax, out)
        if self.warpgroup == 0:  # takes up the turn that the last warpgroup passed on
            self.take_turn()

    @cute.jit
    def later_blocks(
        self, item: Item, softmax: RowSoftmax, p: Fragment, out: Fragment
    ) -> tuple[RowSoftmax, Fragment, Fragment]:
        """The main loop. `p` is one block ahead of `out`, before and after."""
        blocks = self.storage.key_blocks(item.work)
        first_key, accumulate = blocks.after(blocks.start), Boolean(False)
        while blocks.includes(first_key):
            self.take_turn()
            scoring = self.start_scores(item)
            summing = self.start_values(p, out, accumulate)
            self.pass_turn()
            scores = self.finish_scores(scoring, item, first_key, later=1)
            weights, out = self.weigh_around(summing, softmax, scores)
            p, sums = self.pack_weights(weights, scoring), weights.sums
            if weights.are_out_of_range:
                softmax, factors = softmax.raised_to(scores)
                out, again = wgmma.scale_rows(out, factors), softmax.weigh(scores)
                p, sums = self.pack_weights(again, scoring), again.sums
            softmax = softmax.adding(sums)
            self.release_scales(scoring)
            first_key, accumulate = blocks.after(first_key), Boolean(True)
        return softmax, p, out

    def weigh_around(
        self, summing: Running, softmax: RowSoftmax, scores: Scores
    ) -> tuple[Weights, Fragment]:
        """A block's weights, and the result of `summing`.

        The scores must outlive the weights, and P's registers are in use until `summing` ends. So
        only as many weights come before that as there are registers to spare.
        """
        early, late = scores.split(self.storage.config.early_weights)
        if not early.values:
            out = self.finish_values(summing)
            return softmax.weigh(late), out
        weights = softmax.weigh(early)
        weights.complete()
        out = self.finish_values(summing)
        return weights.followed_by(softmax.weigh(late)), out

    def change_item(
        self, item: Item, work: WorkTile, softmax: RowSoftmax, p: Fragment, out: Fragment
    ) -> tuple[Item, RowSoftmax, Fragment, Fragment]:
        """Ends `item` while it takes in the first block of `work`."""
        following = self.open(work)
        self.take_turn()
        scoring = self.start_scores(following)
        summing = self.start_last_values(item, p, out)
        self.pass_turn()
        scores = self.finish_scores(
            scoring, following, self.storage.key_blocks(work).start, later=1
        )
        fresh, weights = RowSoftmax.of_first_block(scores)
        if self.storage.config.early_weights:
            weights.complete()
        out = self.finish_values(summing)
        p = self.pack_weights(weights, scoring)
        self.release_scales(scoring)
        self.write_results(item, softmax, out)
        return following, fresh, p, out

    @property
    def warpgroup(self) -> Value:
        return self.warp >> 2

    def take_turn(self) -> None:
        ptx.sync_threads(1 + self.warpgroup, 2 * wgmma.THREADS)

    def pass_turn(self) -> None:
        is_last = self.warpgroup == self.storage.config.warpgroups - 1
        ptx.arrive_threads(ptx.where(is_last, 1, 2 + self.warpgroup), 2 * wgmma.THREADS)

    def open(self, work: WorkTile) -> Item:
        arguments, config = self.arguments, self.storage.config
        rows = wgmma.thread_rows(self.warp)
        addresses = [ptx.address_of(arguments.intervals, work.index, row) for row in rows]
        # Not "global.nc": the assembler would move those loads down to their first use.
        intervals = [ptx.load("global", address, Int32, 2) for address in addresses]
        corner = arguments.hook.corner(work.tile, work.head)
        if not config.widens:
            return Item(work, self.queries.wait(), [], intervals, None, corner, None)

        key_scale, value_scale = Float32(1.0), None
        if not config.scales_by_key:
            key_scale, value_scale = arguments.scales_at(work.tile.key_row, work.head)
            # The scale of a sequence with no keys is padding, and may be NaN.
            key_scale = ptx.where(work.tile.end > 0, key_scale, 1.0)
        stage, sign = self.queries.wait(), ptx.where(key_scale < 0.0, -1.0, 1.0)
        powers = float16_q.convert_rows(self.storage.query(stage), self.warp, sign)
        units = [power * sign * key_scale for power in powers]
        units = [ptx.where(unit < _LEAST_SCALE, _LEAST_SCALE, unit) for unit in units]
        cute.arch.sync_warp()
        held = wgmma.load(self.storage.query(stage).panel_slice(0, config.held_panels), self.warp)
        return Item(work, stage, held, intervals, units, corner, value_scale)

    def start_scores(self, item: Item) -> Running:
        q = self.storage.query(item.query_stage).row_slice(self.warpgroup * wgmma.ROWS, wgmma.ROWS)
        stage = self.keys.wait()
        k, held = self.storage.keys.tiles[stage], self.storage.config.held_panels
        if not held:
            return Running(wgmma.multiply(q, k.T), stage)
        part = wgmma.multiply(item.held_queries, k.panel_slice(0, held).T)
        q, k = (x.panel_slice(held, k.panels - held) for x in (q, k))
        return Running(wgmma.multiply(q, k.T, part.registers, fenced=True), stage)

    @cute.jit
    def finish_scores(
        self, scoring: Running, item: Item, first_key: Value, later: Constexpr
    ) -> Scores:
        """A block's masked scores. Their product has `later` others running behind it."""
        products = scoring.product.wait(later)
        if const_expr(self.storage.config.scales_by_key):
            products = wgmma.scale_columns(products, self.storage.scale_vectors(scoring.stage)[0])
        else:
            self.storage.keys.ready.empty(scoring.stage).arrive()
        values, scales = self.hooked(products, item, first_key)
        needs_mask = self.storage.key_blocks(item.work).needs_mask(first_key)
        if needs_mask:
            values = masked(values, item.intervals, first_key)
        return Scores(values, scales)

    def hooked(self, qk: Fragment, item: Item, first_key: Value) -> Scores:
        hook, rows = self.arguments.hook, []
        hooks = [hook] * 2 if item.units is None else [hook.times(unit) for unit in item.units]
        for i, row in enumerate(wgmma.split_rows(qk)):
            indices = None
            if item.corner is not None:
                keys = [first_key + column for column in wgmma.thread_columns(4 * len(row))]
                indices = score_hook.spread(item.corner, wgmma.thread_rows(self.warp)[i], keys)
            rows.append(hooks[i].apply(ScalarMath(), row, indices))
        return Scores(wgmma.join_rows(rows), [x.outer for x in hooks])

    def pack_weights(self, weights: Weights, scoring: Running) -> Fragment:
        values = weights.values
        if self.storage.config.scales_by_key:
            values = wgmma.scale_columns(values, self.storage.scale_vectors(scoring.stage)[1])
        return ptx.pack(values, self.storage.values.tiles.dtype)

    def release_scales(self, scoring: Running) -> None:
        """A stage of K that comes with scales is in use until P is made."""
        if self.storage.config.scales_by_key:
            self.storage.keys.ready.empty(scoring.stage).arrive()

    def start_values(self, p: Fragment, out: Fragment, accumulate: Value) -> Running:
        stage = self.values.wait()
        v = self.storage.values.tiles[stage]
        # An instruction must fit the 128 registers that each of four warpgroups starts with.
        pieces = 2 if self.storage.config.widens and v.columns == 256 else 1
        return Running(wgmma.multiply(p, v, out, accumulate, pieces=pieces), stage)

    def start_last_values(self, item: Item, p: Fragment, out: Fragment) -> Running:
        return self.start_values(p, out, self.storage.key_blocks(item.work).has_several)

    def finish_values(self, summing: Running) -> Fragment:
        out = summing.product.wait()
        self.storage.values.ready.empty(summing.stage).arrive()
        return out

    def write_results(self, item: Item, softmax: RowSoftmax, out: Fragment) -> None:
        tile, head, sinks = item.work.tile, item.work.head, self.arguments.sinks
        rows = wgmma.thread_rows(self.warp)
        sink = None if sinks is None else sinks[head]
        results = softmax.finish(sink, [row < tile.rows for row in rows])

        value_scale = 1.0 if item.value_scale is None else item.value_scale
        out = wgmma.scale_rows(out, [result.normaliser * value_scale for result in results])
        packed = ptx.pack(out, self.storage.q.dtype)
        packed = wgmma.keep_rows(packed, [result.has_keys for result in results])
        wgmma.store(self.storage.output(item.query_stage), packed, self.warp)
        ptx.fence_shared_for_async()
        self.storage.queries.empty(item.query_stage).arrive()

        for row, result in zip(rows, results, strict=True):
            writes = (row < tile.slot_rows) & (ptx.lane() & 3 == 0)
            address = ptx.address_of(self.arguments.lse, tile.row + row, head)
            ptx.asm("@$2 st.global.f32 [$0], $1;", address, result.lse, writes)
