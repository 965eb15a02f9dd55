"""The warpgroups of the Hopper backward: five products a step, and the arithmetic between them.

Everything is computed transposed, with keys as rows, so that P and dS feed dV and dK straight from
registers. dS also goes through shared memory, where each warpgroup finds all keys for its block of dQ.

    S' = K Q'     dP' = V dO'     dV += P' dO     dK += dS' Q     dQ' = K' dS'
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
    Storage,
)
from jax_fa4._kernels.tiles import SharedTile

_VECTOR_STRIDE = 16 * wgmma.THREADS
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


class Queries(NamedTuple):
    """A step as a thread holds it. The vectors have an entry for each of its columns."""

    stage: Value
    flags: Value
    log_totals: Fragment
    deltas: Fragment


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
    unposted: ptx.Variable

    @classmethod
    def start(cls, storage: Storage, arguments: Arguments, steps: Steps, warp: Value) -> Differentiator:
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
            elif const_expr(storage.config.ahead):
                queries = self.next_queries()
                while steps_left > 0:
                    steps_left -= 1
                    dk, dv, queries = self.step(keys, queries, dk, dv, steps_left == 0)
            else:
                while steps_left > 0:
                    steps_left -= 1
                    dk, dv, unused = self.step(keys, self.next_queries(), dk, dv, steps_left == 0)
            self.post_dq()
            self.leave_key_gradients(work, keys, dk, dv)
            work = inbox.receive()
        if self.warpgroup == 0:  # takes up the turn that the other passed on last
            self.take_turn()

    def take_turn(self) -> None:
        ptx.sync_threads(3 + self.warpgroup, 2 * wgmma.THREADS)

    def pass_turn(self) -> None:
        ptx.arrive_threads(4 - self.warpgroup, 2 * wgmma.THREADS)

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

    def next_queries(self) -> Queries:
        """Reads a step's notes before its products start, as those starve other readers."""
        stage, config = self.step_stages.wait(), self.storage.config
        notes = self.storage.notes(stage)
        flags = ptx.load("shared", notes.flags, Int32)[0]
        deltas = wgmma.read_columns(notes.deltas, config.queries)
        return Queries(stage, flags, wgmma.read_columns(notes.log_totals, min(config.queries, 64)), deltas)

    @cute.jit
    def step(
        self, keys: Keys, queries: Queries, dk: Fragment, dv: Fragment, is_last: Value
    ) -> tuple[Fragment, Fragment, Queries]:
        storage, warpgroup, config = self.storage, self.warpgroup, self.storage.config
        stage, flags = queries.stage, queries.flags
        k, q, dout = storage.k[keys.stage], storage.q[stage], storage.dout[stage]
        my_keys, my_values = storage.key_share(k, warpgroup), storage.key_share(storage.v, warpgroup)

        # Starting from delta saves the subtraction, and the registers that would hold it.
        deltas = _times(wgmma.on_both_rows(queries.deltas), keys.value_factors, inverted=True)
        self.take_turn()
        deltas = wgmma.fence(deltas, [])
        scoring = wgmma.multiply(my_keys, q.T, fenced=True)
        weighing = wgmma.multiply(my_values, dout.T, deltas, sign=-1, fenced=True)
        if const_expr(config.turns == 1):
            self.pass_turn()
        self.post_dq()

        p, slopes = self.probabilities(scoring.wait(later=1), keys, queries)
        summing_dv = wgmma.multiply(ptx.pack(p, q.dtype), storage.column_share(dout, warpgroup), dv)
        if const_expr(config.turns == 2):
            self.pass_turn()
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
        if const_expr(config.ahead):
            queries = queries._replace(log_totals=wgmma.zeros(2 * len(queries.log_totals)), deltas=wgmma.zeros(2 * len(queries.deltas)))
            if ~is_last:
                queries = self.next_queries()
        self.mailbox_offers.wait()
        dq = _join(parts, 0)
        storage.score_gradients.empty(0).arrive()
        self.leave_dq(dq, flags)
        return dk, dv, queries

    @cute.jit
    def post_dq(self) -> None:
        """Returns the mailbox. Its fence is slow, so this waits until products are running."""
        if self.unposted.get() != 0:
            ptx.fence_shared_for_async()
            self.storage.mailbox(self.warpgroup).ring.empty(0).arrive()
            self.unposted.set(0)

    @cute.jit
    def probabilities(
        self, products: Fragment, keys: Keys, queries: Queries
    ) -> tuple[Fragment, Fragment]:
        """P, and its slope with respect to the scaled products."""
        scale, notes = self.arguments.score_scale, self.storage.notes(queries.stage)
        read = 4 * len(queries.log_totals)  # the registers did not hold more
        rest = wgmma.read_columns(notes.log_totals + 4 * read, self.storage.config.queries - read)
        capped = scale.capped(_times(products, keys.key_factors))
        scores = capped
        if queries.flags & NEEDS_MASK != 0:
            scores = _masked(capped, keys.upper, notes.intervals)
        return _exponentials(scores, capped, scale, wgmma.on_both_rows(queries.log_totals + rest))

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
    def leave_dq(self, dq: Fragment, flags: Value) -> None:
        mailbox = self.storage.mailbox(self.warpgroup)
        mine = mailbox.address + 16 * (self.warp * 32 + ptx.lane())
        if flags & LAST_AT_DQ == 0:
            turns.store_vectors("shared", mine, _VECTOR_STRIDE, dq)
        else:
            if flags & FIRST_AT_DQ == 0:
                dq = turns.add_stored("shared", mine, _VECTOR_STRIDE, dq)
                ptx.sync_threads(1 + self.warpgroup, wgmma.THREADS)  # all have read the sum
            self.stage_dq(dq)
        self.unposted.set(1)

    def stage_dq(self, dq: Fragment) -> None:
        mailbox, dtype = self.storage.mailbox(self.warpgroup), self.storage.q.dtype
        tile = mailbox.tile(*self.storage.config.dq_block, dtype)
        packed = ptx.pack([x * self.arguments.scale for x in dq], dtype)
        words = len(packed) // tile.panels
        for i in range(tile.panels):
            wgmma.store_transposed(tile.panel_slice(i, 1), packed[i * words :][:words], self.warp)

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


def _join(parts: list[wgmma.Pending], later: int) -> Fragment:
    return [x for part in parts for x in part.wait(later)]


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
    scores: Fragment, capped: Fragment, scale: Value, log_totals: Fragment
) -> tuple[Fragment, Fragment]:
    p = [ptx.exp2(ptx.fma(x, scale.outer, -log)) for x, log in zip(scores, log_totals, strict=True)]
    if scale.inner is None:
        return p, p
    return p, [weight * ptx.fma(-x, x, 1.0) for weight, x in zip(p, capped, strict=True)]
