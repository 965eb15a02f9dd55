"""The warpgroups of the Hopper backward: five products a step, and the arithmetic between them.

Everything is computed transposed, with keys as rows, so that P and dS feed dV and dK straight from
registers. dS also goes through shared memory, where each warpgroup finds all keys for its block of
dQ.

    S' = K Q'     dP' = V dO'     dV += P' dO     dK += dS' Q     dQ' = K' dS'

The two take turns to start a step, so that one's arithmetic falls under the other's products.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from jax_fa4._kernels import ptx, turns
from jax_fa4._kernels.backward_arguments import Arguments
from jax_fa4._kernels.backward_steps import Steps
from jax_fa4._kernels.barriers import Cursor
from jax_fa4._kernels.ptx import Fragment, Value
from jax_fa4._kernels.scheduler import Work
from jax_fa4._kernels.sm90 import wgmma
from jax_fa4._kernels.sm90.backward_storage import (
    FIRST_AT_DQ,
    LAST_AT_DQ,
    NEEDS_MASK,
    StepNotes,
    Storage,
)
from jax_fa4._kernels.softmax import ScoreScale
from jax_fa4._kernels.tiles import SharedTile

_VECTOR_STRIDE = 16 * wgmma.THREADS
_EARLY_COLUMNS = 64  # as many as there are registers for, beside both accumulators
# Named barriers, each the first of a pair for the two warpgroups.
_SUM_READ, _TURN = 1, 3
_KEEP_INSIDE = """{
    .reg .pred inside;
    setp.ge.s32 inside, $2, $3;
    setp.lt.and.s32 inside, $2, $4, inside;
    selp.f32 $0, $1, 0fFF800000, inside;
}"""  # $1 if $3 <= $2 < $4, and else -inf


class Keys(NamedTuple):
    """A work item as a thread of a warpgroup holds it."""

    stage: Value
    upper: Value  # the key of the thread's first row; its second is 8 later
    key_factors: list[Value] | None  # of those two rows
    value_factors: list[Value] | None


@dataclass(frozen=True)
class Differentiator:
    """The role of a warpgroup."""

    storage: Storage
    arguments: Arguments
    steps: Steps
    warpgroup: Value
    warp: Value  # within it
    step_stages: Cursor
    ds_free: Cursor
    ds_written: Cursor
    mailbox_offers: Cursor
    unposted: ptx.Variable  # whether the mailbox holds a dQ that its writer has not been told of

    @classmethod
    def start(
        cls, storage: Storage, arguments: Arguments, steps: Steps, warp: Value
    ) -> Differentiator:
        return cls(
            storage,
            arguments,
            steps,
            warp >> 2,
            warp & 3,
            storage.steps.consumer(),
            storage.score_gradients.producer(),
            storage.score_gradients.consumer(),
            storage.mailbox(warp >> 2).ring.consumer(),
            ptx.Variable(Int32),
        )

    @cute.jit
    def run(self) -> None:
        storage, inbox = self.storage, self.storage.scheduler.inbox()
        key_stages, value_stages = storage.keys.consumer(), storage.values.consumer()
        if self.warpgroup == 1:
            self.pass_turn()
        work = inbox.receive()
        while work.exists:
            keys = self.open(work, key_stages.wait())
            value_stages.wait()
            dk = wgmma.zeros(storage.column_share(storage.q, 0).columns)
            dv = wgmma.zeros(storage.column_share(storage.dout, 0).columns)
            steps_left = self.steps.count(work)
            if steps_left == 0:
                storage.values.empty(0).arrive()
            while steps_left > 0:
                steps_left -= 1
                dk, dv = self.step(keys, dk, dv, steps_left == 0)
            self.post_dq()
            self.leave_key_gradients(work, keys, dk, dv)
            work = inbox.receive()
        if self.warpgroup == 0:  # takes up the turn that the other passed on last
            self.take_turn()

    def take_turn(self) -> None:
        ptx.sync_threads(_TURN + self.warpgroup, 2 * wgmma.THREADS)

    def pass_turn(self) -> None:
        ptx.arrive_threads(_TURN + 1 - self.warpgroup, 2 * wgmma.THREADS)

    def key_rows(self) -> list[Value]:
        """This thread's two rows of the tile of keys."""
        first_warp = 0 if self.storage.config.splits_columns else self.warpgroup * wgmma.WARPS
        return wgmma.thread_rows(first_warp + self.warp)

    def open(self, work: Work, stage: Value) -> Keys:
        rows, factors = self.key_rows(), self.arguments.kv_factors
        if factors is None:
            return Keys(stage, work.tile.first_key + rows[0], None, None)
        pairs = []
        for row in rows:
            address = ptx.address_of(factors, work.tile.row + row, self.steps.kv_head(work))
            text = "@$3 ld.global.v2.f32 {$0, $1}, [$2];"
            pairs.append(ptx.asm(text, address, row < work.tile.rows, updated=[1.0, 1.0]))
        return Keys(stage, work.tile.first_key + rows[0], *map(list, zip(*pairs, strict=True)))

    @cute.jit
    def step(
        self, keys: Keys, dk: Fragment, dv: Fragment, is_last: Value
    ) -> tuple[Fragment, Fragment]:
        storage, warpgroup = self.storage, self.warpgroup
        stage = self.step_stages.wait()
        k, q, dout = storage.k[keys.stage], storage.q[stage], storage.dout[stage]
        scoring, weighing, flags, log_totals = self.start_step(keys, stage)
        self.post_dq()

        products, notes = scoring.wait(later=1), storage.notes(stage)
        p, slopes = self.probabilities(products, keys, notes, flags, log_totals)
        summing_dv = wgmma.multiply(ptx.pack(p, q.dtype), storage.column_share(dout, warpgroup), dv)
        ds = ptx.pack(self.score_gradients(weighing.wait(later=1), slopes, keys), q.dtype)
        self.share(ds)
        summing_dk = wgmma.multiply(ds, storage.column_share(q, warpgroup), dk)
        ptx.fence_shared_for_async()
        storage.score_gradients.full(0).arrive()
        if is_last:
            storage.values.empty(0).arrive()

        self.ds_written.wait()
        parts = self.start_dq(k)
        dv, dk = summing_dv.wait(later=len(parts)), summing_dk.wait(later=len(parts))
        storage.steps.empty(stage).arrive()
        self.mailbox_offers.wait()
        dq = [part.wait() for part in parts]
        storage.score_gradients.empty(0).arrive()
        self.leave_dq(dq, flags)
        return dk, dv

    def start_step(
        self, keys: Keys, stage: Value
    ) -> tuple[wgmma.Pending, wgmma.Pending, Value, Fragment]:
        """Starts S and `delta - dP` in this warpgroup's turn, and reads the flags and lse."""
        storage, config, notes = self.storage, self.storage.config, self.storage.notes(stage)
        k, v = (storage.key_share(x, self.warpgroup) for x in (storage.k[keys.stage], storage.v))
        if config.scores_first:
            self.take_turn()
            scoring = wgmma.multiply(k, storage.q[stage].T)

        # Running products starve other readers of shared memory, so the notes are read before dP.
        flags = ptx.load("shared", notes.flags, Int32)[0]
        deltas = wgmma.on_both_rows(wgmma.read_columns(notes.deltas, config.queries))
        log_totals = wgmma.read_columns(notes.log_totals, min(config.queries, _EARLY_COLUMNS))

        # Starting dP from delta saves the subtraction, and the registers that would hold delta.
        deltas = _times(deltas, keys.value_factors, inverted=True)
        if config.scores_first:
            deltas = wgmma.fence(deltas)
        else:
            self.take_turn()
            deltas = wgmma.fence(deltas)
            scoring = wgmma.multiply(k, storage.q[stage].T, fenced=True)
        weighing = wgmma.multiply(v, storage.dout[stage].T, deltas, sign=-1, fenced=True)
        self.pass_turn()
        return scoring, weighing, flags, log_totals

    @cute.jit
    def post_dq(self) -> None:
        """Returns the mailbox. Its fence is slow, so this waits until products are running."""
        if self.unposted.get() != 0:
            ptx.fence_shared_for_async()
            self.storage.mailbox(self.warpgroup).ring.empty(0).arrive()
            self.unposted.set(0)

    @cute.jit
    def probabilities(
        self, products: Fragment, keys: Keys, notes: StepNotes, flags: Value, log_totals: Fragment
    ) -> tuple[Fragment, Fragment]:
        """P, and its slope with respect to the scaled products."""
        scale, unread = self.arguments.score_scale, self.storage.config.queries - _EARLY_COLUMNS
        rest = wgmma.read_columns(notes.log_totals + 4 * _EARLY_COLUMNS, unread)
        capped = scale.capped(_times(products, keys.key_factors))
        scores = capped
        if flags & NEEDS_MASK != 0:
            scores = _masked(capped, keys.upper, notes.intervals)
        return _exponentials(scores, capped, scale, wgmma.on_both_rows(log_totals + rest))

    def score_gradients(self, differences: Fragment, slopes: Fragment, keys: Keys) -> Fragment:
        """dS, from `delta - dP`."""
        terms = zip(slopes, _times(differences, keys.value_factors), strict=True)
        return _times([slope * -x for slope, x in terms], keys.key_factors)

    @cute.jit
    def share(self, ds: Fragment) -> None:
        """Puts this warpgroup's keys of dS in shared memory."""
        self.ds_free.wait()
        if const_expr(not self.storage.config.splits_columns):
            wgmma.store_transposed(self.storage.ds.panel_slice(self.warpgroup, 1), ds, self.warp)
        elif self.warpgroup == 0:
            wgmma.store_transposed(self.storage.ds, ds, self.warp)

    def start_dq(self, k: SharedTile) -> list[wgmma.Pending]:
        """One product for each panel of this warpgroup's block."""
        queries, columns = self.storage.config.dq_block
        first_query, first_column = self.storage.dq_origin(self.warpgroup)
        ds = self.storage.ds.row_slice(first_query, queries)
        panels = [k.panel_slice((first_column >> 6) + i, 1) for i in range(columns // 64)]
        return [wgmma.multiply(panel.T, ds.T) for panel in panels]

    @cute.jit
    def leave_dq(self, panels: list[Fragment], flags: Value) -> None:
        mine = self.storage.mailbox(self.warpgroup).address + 16 * (self.warp * 32 + ptx.lane())
        dq = _by_strips(panels)
        if flags & LAST_AT_DQ == 0:
            turns.store_vectors("shared", mine, _VECTOR_STRIDE, dq)
        else:
            if flags & FIRST_AT_DQ == 0:
                dq = turns.add_stored("shared", mine, _VECTOR_STRIDE, dq)
                ptx.sync_threads(_SUM_READ + self.warpgroup, wgmma.THREADS)
            self.stage_dq(dq)
        self.unposted.set(1)

    def stage_dq(self, dq: Fragment) -> None:
        mailbox, dtype = self.storage.mailbox(self.warpgroup), self.storage.q.dtype
        tile = mailbox.tile(*self.storage.config.dq_block, dtype)
        for i, panel in enumerate(_by_panels(dq, tile.panels)):
            packed = ptx.pack([x * self.arguments.scale for x in panel], dtype)
            wgmma.store_transposed(tile.panel_slice(i, 1), packed, self.warp)

    def leave_key_gradients(self, work: Work, keys: Keys, dk: Fragment, dv: Fragment) -> None:
        storage, arguments = self.storage, self.arguments
        place = work.index, self.steps.kv_head(work), self.warpgroup * wgmma.WARPS + self.warp
        both = turns.sum_registers(
            dk + dv,
            self.steps.key_turn(work),
            ptx.address_of(arguments.dkv_sums, *place),
            ptx.address_of(arguments.dkv_counters, *place),
            arguments.deterministic != 0,
        )
        dk, dv = [x * arguments.scale for x in both[: len(dk)]], both[len(dk) :]
        is_real = [row < work.tile.rows for row in self.key_rows()]
        dk, dv = (wgmma.keep_rows(ptx.pack(x, storage.k.dtype), is_real) for x in (dk, dv))

        self.ds_free.peek()  # the other warpgroup's last dQ is done with K
        wgmma.store(storage.staged_dk(keys.stage, self.warpgroup), dk, self.warp)
        self.mailbox_offers.wait()
        wgmma.store(storage.staged_dv(self.warpgroup), dv, self.warp)
        ptx.fence_shared_for_async()
        storage.mailbox(self.warpgroup).ring.empty(0).arrive()


def _by_strips(panels: list[Fragment]) -> Fragment:
    """The panels of dQ' as one fragment, in the order of their queries: four entries a strip."""
    return [x for i in range(0, len(panels[0]), 4) for panel in panels for x in panel[i : i + 4]]


def _by_panels(strips: Fragment, panels: int) -> list[Fragment]:
    return [[x for i, x in enumerate(strips) if i // 4 % panels == p] for p in range(panels)]


def _times(fragment: Fragment, factors: list[Value] | None, inverted: bool = False) -> Fragment:
    """`fragment` with its two rows multiplied, or divided, by `factors` if there are any."""
    if factors is None:
        return fragment
    return wgmma.scale_rows(fragment, [1.0 / x for x in factors] if inverted else factors)


def _masked(scores: Fragment, upper_key: Value, intervals: Value) -> Fragment:
    mine, kept = intervals + 16 * (ptx.lane() & 3), []
    for i in range(len(scores) // 4):
        bounds = ptx.load("shared", mine + 64 * i, Int32, 4)
        for j, score in enumerate(scores[4 * i : 4 * i + 4]):
            key, (start, end) = upper_key + 8 * wgmma.row_of(j), bounds[2 * (j % 2) :][:2]
            kept += ptx.asm(_KEEP_INSIDE, score, key, start, end, results=[Float32], pure=True)
    return kept


def _exponentials(
    scores: Fragment, capped: Fragment, scale: ScoreScale, log_totals: Fragment
) -> tuple[Fragment, Fragment]:
    p = [ptx.exp2(ptx.fma(x, scale.outer, -log)) for x, log in zip(scores, log_totals, strict=True)]
    if scale.inner is None:
        return p, p
    return p, [weight * ptx.fma(-x, x, 1.0) for weight, x in zip(p, capped, strict=True)]
