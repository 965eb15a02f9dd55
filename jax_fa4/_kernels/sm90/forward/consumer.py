"""The consumer warpgroups of the Hopper forward: S = Q K', the softmax, and O += P V.

They run in ping-pong. One warpgroup issues two MMAs, Q K' of a block and P V of the block before,
then lets the next warpgroup issue its own, and computes its softmax while those run. With two
stages of Q this carries on across work tiles: the first Q K' of one is issued with the last P V of
the one before.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, const_expr

from jax_fa4._kernels.common.forward_arguments import Arguments
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.common.score_hook import ScalarMath
from jax_fa4._kernels.common.softmax import read_sink, rows_with_lse
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm90 import head_shift
from jax_fa4._kernels.sm90.direct_store import store_rows
from jax_fa4._kernels.sm90.forward import float16_q
from jax_fa4._kernels.sm90.forward.query_rows import Block, PendingMma, QueryRows
from jax_fa4._kernels.sm90.forward.softmax import (
    Probabilities,
    RowSoftmax,
    Scores,
)
from jax_fa4._kernels.sm90.row_bits import where_set, where_set_again

_LEAST_SCALE = 2.0**-100  # never 0, because a masked score is -inf and -inf * 0 is NaN


class TileState(NamedTuple):
    """What a consumer thread keeps in registers about a work tile."""

    work: WorkTile
    query_stage: Value
    held_q: Fragment  # the first panels of Q, if any stay in registers
    intervals: list[list[Value]]  # the [start, end) of the keys that its two rows see
    qk_scales: list[Value] | None  # with an fp8 cache: the factor that Q K' lacks in those rows
    value_scale: Value | None  # of an fp8 V, if it is the same for all the keys


class Consumer(QueryRows):
    """The role of a consumer warpgroup."""

    arguments: Arguments
    softmax_kind: ClassVar[type[RowSoftmax]] = RowSoftmax

    @cute.jit
    def run(self) -> None:
        config, work_tiles = self.storage.config, self.storage.scheduler.work_tiles()
        self.begin_ping_pong()
        out = wgmma.zeros(config.narrow_width or config.value_width)
        work = work_tiles.next()
        while work.exists:
            ahead = self.look_ahead(work)
            current = self.open(work)
            self.ping_pong_wait()
            qk = self.issue_qk(current.query_stage, current.held_q)
            self.ping_pong_signal()
            if const_expr(config.common_panels):
                ptx.fence_shared_for_async()
                self.storage.first_q_held.arrive()
            first = self.block_of(qk, work, ahead)
            kept = self.kept_by_dropout(first)
            scores = self.wait_for_scores(qk, current, first, later=0)
            softmax, probabilities = self.softmax_kind.of_first_block(scores)
            p = self.pack_p(probabilities, qk, kept)
            self.release_scales(qk)

            softmax, p, out = self.main_loop(current, softmax, p, out)
            work = work_tiles.next()
            if const_expr(config.query_stages == 2):
                while work.exists:
                    current, softmax, p, out = self.change_work_tile(current, work, softmax, p, out)
                    softmax, p, out = self.main_loop(current, softmax, p, out)
                    work = work_tiles.next()

            self.ping_pong_wait()
            pv = self.issue_last_pv(current, p, out)
            self.ping_pong_signal()
            out = self.wait_for_pv(pv)
            if const_expr(config.common_panels):
                self.q_consumer.wait()  # until the output before has left those panels
            self.epilogue(current, softmax, out)
        self.end_ping_pong()

    @cute.jit
    def main_loop(
        self, current: TileState, softmax: RowSoftmax, p: Fragment, out: Fragment
    ) -> tuple[RowSoftmax, Fragment, Fragment]:
        """Takes every block of the work tile but the first.

        On entry and on return, `p` is the latest block's P, whose P V is not yet in `out`.
        """
        blocks = self.storage.key_blocks(current.work)
        cursor, accumulate = blocks.after(blocks.start), Boolean(False)
        while blocks.includes(cursor):
            ahead = self.look_ahead(current.work, cursor)
            self.ping_pong_wait()
            qk = self.issue_qk(current.query_stage, current.held_q)
            pv = self.issue_pv(p, out, accumulate)
            self.ping_pong_signal()
            block = self.block_of(qk, current.work, ahead)
            kept = self.kept_by_dropout(block)
            scores = self.wait_for_scores(qk, current, block, later=1)
            probabilities, out = self.probabilities_during_pv(pv, softmax, scores)
            p, row_sums = self.pack_p(probabilities, qk, kept), probabilities.row_sums
            if probabilities.are_out_of_range:
                # The running maximum was too low: raise it, rescale O, and compute P again.
                softmax, factors = softmax.raised_to(scores)
                out, again = wgmma.scale_rows(out, factors), softmax.probabilities(scores)
                p, row_sums = self.pack_p(again, qk, kept, again=True), again.row_sums
            softmax = softmax.adding(row_sums)
            self.release_scales(qk)
            cursor, accumulate = blocks.after(cursor), Boolean(True)
        if const_expr(self.storage.config.stores_directly):
            self.storage.q_pipeline.empty(current.query_stage).arrive()
        return softmax, p, out

    def probabilities_during_pv(
        self, pv: PendingMma, softmax: RowSoftmax, scores: Scores
    ) -> tuple[Probabilities, Fragment]:
        """Computes a block's P, partly while the previous block's `pv` runs. Returns P and O.

        P cannot overwrite the scores, which are needed again if the maximum was too low, nor the
        previous P, which `pv` still reads. So only as much of it comes before the wait for `pv` as
        there are spare registers.
        """
        early, late = scores.split(self.storage.config.early_probabilities)
        if not early.values:
            out = self.wait_for_pv(pv)
            return softmax.probabilities(late), out
        probabilities = softmax.probabilities(early)
        probabilities.complete()
        out = self.wait_for_pv(pv)
        return probabilities.followed_by(softmax.probabilities(late)), out

    def change_work_tile(
        self, current: TileState, work: WorkTile, softmax: RowSoftmax, p: Fragment, out: Fragment
    ) -> tuple[TileState, RowSoftmax, Fragment, Fragment]:
        """Finishes the work tile `current`, overlapped with the first block of the next, `work`."""
        ahead = self.look_ahead(work)
        following = self.open(work)
        self.ping_pong_wait()
        qk = self.issue_qk(following.query_stage, following.held_q)
        pv = self.issue_last_pv(current, p, out)
        self.ping_pong_signal()
        first = self.block_of(qk, work, ahead)
        kept = self.kept_by_dropout(first)
        scores = self.wait_for_scores(qk, following, first, later=1)
        fresh, probabilities = self.softmax_kind.of_first_block(scores)
        if self.storage.config.early_probabilities:
            probabilities.complete()
        out = self.wait_for_pv(pv)
        p = self.pack_p(probabilities, qk, kept)
        self.release_scales(qk)
        self.epilogue(current, softmax, out)
        return following, fresh, p, out

    def open(self, work: WorkTile) -> TileState:
        """Waits for the work tile's Q and, with an fp8 cache, converts it to float16."""
        arguments, config = self.arguments, self.storage.config
        intervals = self.read_intervals(work)
        if not config.widens:
            stage = self.q_consumer.wait()
            return TileState(work, stage, self.hold_queries(stage), intervals, None, None)

        key_scale, value_scale = Float32(1.0), None
        if not config.scales_by_key:
            key_scale, value_scale = arguments.scales_at(work.tile.key_row, work.head)
            # The scale of a sequence with no keys is padding, and may be NaN.
            key_scale = ptx.where(work.tile.end > 0, key_scale, 1.0)
        # The sign of K's scale goes into Q: a negative scale would turn a masked -inf into inf.
        stage, sign = self.q_consumer.wait(), ptx.where(key_scale < 0.0, -1.0, 1.0)
        powers = float16_q.convert_rows(self.storage.query(stage), self.warp, sign)
        qk_scales = [power * sign * key_scale for power in powers]
        qk_scales = [ptx.where(x < _LEAST_SCALE, _LEAST_SCALE, x) for x in qk_scales]
        cute.arch.sync_warp()
        return TileState(work, stage, self.hold_queries(stage), intervals, qk_scales, value_scale)

    def wait_for_scores(
        self, qk: PendingMma, current: TileState, block: Block, later: int
    ) -> Scores:
        """Waits for `qk` and returns the masked scores. `later` MMAs were issued after it."""
        mask = self.mask_of(current.work, block.keys)
        accumulator = qk.mma.wait(later)
        if self.storage.config.scales_by_key:
            accumulator = wgmma.scale_columns(accumulator, self.storage.scale_vectors(qk.stage)[0])
        else:
            self.storage.k.ready.empty(qk.stage).arrive()
        values, scales = self.apply_hook(accumulator, current, block)
        values = self.masked(values, mask, current.intervals, block.keys.first_key, -math.inf)
        return Scores(values, scales)

    def apply_hook(self, accumulator: Fragment, current: TileState, block: Block) -> Scores:
        hook, qk_scales = self.arguments.hook, current.qk_scales
        hooks = [hook] * 2 if qk_scales is None else [hook.times(x) for x in qk_scales]
        terms = zip(hooks, wgmma.split_rows(accumulator), block.places, strict=True)
        if hook.mods.score is not None:  # the softmax's own FMA then brings them to base 2
            rows = [own.modified(ScalarMath(), row, place, 1) for own, row, place in terms]
            return Scores(wgmma.join_rows(rows), None)
        rows = [own.apply(ScalarMath(), row, place) for own, row, place in terms]
        return Scores(wgmma.join_rows(rows), [x.outer for x in hooks])

    def pack_p(
        self, probabilities: Probabilities, qk: PendingMma, kept: Fragment, again: bool = False
    ) -> Fragment:
        values = probabilities.values
        if kept:
            values = (where_set_again if again else where_set)(kept, values, 0.0)
        if self.storage.config.scales_by_key:
            values = wgmma.scale_columns(values, self.storage.scale_vectors(qk.stage)[1])
        return ptx.pack(values, self.storage.v.tiles.dtype)

    def release_scales(self, qk: PendingMma) -> None:
        """With a scale for each key, K's stage also holds V's scales, and is freed only now."""
        if self.storage.config.scales_by_key:
            self.storage.k.ready.empty(qk.stage).arrive()

    def issue_pv(self, p: Fragment, out: Fragment, accumulate: Value) -> PendingMma:
        stage = self.v_consumer.wait()
        v = self.storage.v.tiles[stage].first_columns(self.storage.config.narrow_width)
        # With four warpgroups the kernel is launched with 128 registers a thread, and the assembler
        # holds each instruction to that, whatever `setmaxnreg` grants. 256 columns would need more.
        column_parts = 2 if self.storage.config.widens and v.columns == 256 else 1
        return PendingMma(wgmma.multiply(p, v, out, accumulate, column_parts=column_parts), stage)

    def issue_last_pv(self, current: TileState, p: Fragment, out: Fragment) -> PendingMma:
        """If the work tile has one block only, this is also its first P V, and overwrites O."""
        return self.issue_pv(p, out, self.storage.key_blocks(current.work).has_several)

    def wait_for_pv(self, pv: PendingMma) -> Fragment:
        out = pv.mma.wait()
        self.storage.v.ready.empty(pv.stage).arrive()
        return out

    def epilogue(self, current: TileState, softmax: Any, out: Fragment) -> None:
        """Normalises O, and stores it or leaves it in Q's stage for warp 1. Writes lse."""
        tile, head = current.work.tile, current.work.head
        rows = wgmma.thread_rows(self.warp)
        sink = read_sink(self.arguments.sinks, tile.row, head)
        if self.arguments.hook.mods.score is not None:
            softmax = softmax.in_true_base_two()
        results = softmax.finish(sink, [row < tile.rows for row in rows])

        value_scale = 1.0 if current.value_scale is None else current.value_scale
        value_scale = self.arguments.hook.after_dropout(value_scale)
        out = wgmma.scale_rows(out, [result.normaliser * value_scale for result in results])
        packed = ptx.pack(out, self.storage.q.dtype)
        packed = wgmma.keep_rows(packed, [result.has_keys for result in results])
        shifts = self.storage.config.shifts
        column = head_shift.first_column(shifts, head, self.arguments.group)
        if self.storage.config.stores_directly:
            place = [tile.row + row for row in rows], [row < tile.slot_rows for row in rows], head
            column += 0 if self.arguments.first_column is None else self.arguments.first_column
            store_rows(self.arguments.out, packed, *place, column, shifts)
        else:
            packed = head_shift.undone(packed, column)
            for first, part in self.storage.output_parts(current.query_stage).items():
                wgmma.store(part, packed[first // 4 :][: part.columns // 4], self.warp)
            ptx.fence_shared_for_async()
            self.storage.q_pipeline.empty(current.query_stage).arrive()

        lse_rows = rows_with_lse(self.arguments.lse, tile)
        for row, result in zip(rows, results, strict=True):
            writes = (row < lse_rows) & (ptx.lane() & 3 == 0)
            address = ptx.address_of(self.arguments.lse, tile.row + row, head)
            ptx.asm("@$2 st.global.f32 [$0], $1;", address, result.lse, writes)
