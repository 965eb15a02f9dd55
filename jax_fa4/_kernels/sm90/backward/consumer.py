"""The warpgroups of the Hopper backward: five products a step, and the arithmetic between them.

Everything is computed transposed, with keys as rows, so that P and dS feed dV and dK straight from
registers. dS also goes through shared memory, where each warpgroup finds all keys for its block of
dQ.

    S' = K Q'     dP' = V dO'     dV += P' dO     dK += dS' Q     dQ' = K' dS'

Both start with S and meet before dQ. In between they go in different orders, so that one's
arithmetic falls under the other's products:

    Leader      S      exp  dP    dV  dS      dK  dQ      store dQ
    Follower       S   dP     exp     dV  dS      dQ  dK  store dQ
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import cutlass.cute as cute
from cutlass import Int32, const_expr

from jax_fa4._core.score_mod import Indices
from jax_fa4._kernels.common import score_hook, semaphore
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.float16_range import Rescaling
from jax_fa4._kernels.common.query_blocks import QueryBlocks
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.common.score_hook import ScalarMath
from jax_fa4._kernels.common.softmax import LOWEST
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.hardware.wgmma import Pending
from jax_fa4._kernels.sm90.backward import column_vectors, masks
from jax_fa4._kernels.sm90.backward.storage import FIRST_AT_DQ, LAST_AT_DQ, NEEDS_MASK, Storage

_VECTOR_STRIDE = 16 * wgmma.THREADS
_EARLY_QUERIES = 64  # as many as there are registers for, beside the accumulators
_SUM_READ, _LEADER_STARTED = 1, 3  # named barriers; the first is one of a pair


class Keys(NamedTuple):
    """A work item as a thread of a warpgroup holds it."""

    stage: Value
    rescaling: Rescaling
    key_factors: list[Value] | None  # of the thread's two rows
    value_factors: list[Value] | None


class Queries(NamedTuple):
    """A step's stage, and the notes that are read ahead, as running products starve readers."""

    stage: Value
    flags: Value
    early_mask: Fragment
    early_log_totals: Fragment


@dataclass(frozen=True)
class Differentiator:
    """What the two warpgroups do alike."""

    warpgroup: ClassVar[int]
    storage: Storage
    arguments: Arguments
    blocks: QueryBlocks
    warp: Value  # within the warpgroup
    step_stages: PipelineState
    ds_free: PipelineState
    ds_written: PipelineState
    mailbox_offers: PipelineState
    unposted: ptx.Variable  # whether the mailbox holds a dQ that the writer has not been told of

    @classmethod
    def start(
        cls, storage: Storage, arguments: Arguments, blocks: QueryBlocks, warp: Value
    ) -> Self:
        return cls(
            storage,
            arguments,
            blocks,
            warp,
            storage.steps.consumer(),
            storage.score_gradients.producer(),
            storage.score_gradients.consumer(),
            storage.mail.consumer(),
            ptx.Variable(Int32),
        )

    @cute.jit
    def run(self) -> None:
        storage, work_tiles = self.storage, self.storage.scheduler.work_tiles()
        key_stages, value_stages = storage.keys.consumer(), storage.values.consumer()
        work = work_tiles.next()
        while work.exists:
            keys = self.open(work, key_stages.wait())
            value_stages.wait()
            dk = wgmma.zeros(storage.column_share(storage.q, 0).columns)
            dv = wgmma.zeros(storage.column_share(storage.dout, 0).columns)
            steps_left = self.blocks.count(work)
            if steps_left == 0:
                storage.values.empty(0).arrive()
            while steps_left > 0:
                steps_left -= 1
                dk, dv = self.step(keys, self.next_queries(), dk, dv, steps_left == 0)
            self.post_dq()
            self.leave_key_gradients(work, keys, dk, dv)
            work = work_tiles.next()

    def step(
        self, keys: Keys, queries: Queries, dk: Fragment, dv: Fragment, is_last: Value
    ) -> tuple[Fragment, Fragment]:
        """Leaves the step's part of dQ in the mailbox, and returns dK and dV with theirs added."""
        raise NotImplementedError

    def key_rows(self) -> list[Value]:
        """This thread's two rows of the tile of keys."""
        first_warp = 0 if self.storage.config.splits_columns else self.warpgroup * wgmma.WARPS
        return wgmma.thread_rows(first_warp + self.warp)

    def open(self, work: WorkTile, stage: Value) -> Keys:
        rows, factors = self.key_rows(), self.arguments.kv_factors
        rescaling = self.arguments.rescaling(work)
        if factors is None:
            return Keys(stage, rescaling, None, None)
        pairs = []
        for row in rows:
            address = ptx.address_of(factors, work.tile.row + row, self.blocks.kv_head(work))
            text = "@$3 ld.global.v2.f32 {$0, $1}, [$2];"
            pairs.append(ptx.asm(text, address, row < work.tile.rows, updated=[1.0, 1.0]))
        return Keys(stage, rescaling, *map(list, zip(*pairs, strict=True)))

    def next_queries(self) -> Queries:
        stage = self.step_stages.wait()
        return Queries(stage, ptx.load("shared", self.storage.notes(stage).flags, Int32)[0], [], [])

    def with_early_notes(self, queries: Queries) -> Queries:
        config, notes = self.storage.config, self.storage.notes(queries.stage)
        mask, log_totals = [], []
        if config.queries <= _EARLY_QUERIES:
            mask = masks.read(notes.mask, config.queries, queries.flags & NEEDS_MASK != 0)
        if not config.adds_statistics:
            log_totals = wgmma.read_columns(notes.log_totals, min(config.queries, _EARLY_QUERIES))
        return queries._replace(early_mask=mask, early_log_totals=log_totals)

    def addend(self, queries: Queries, which: int) -> tuple[Fragment, SharedTile] | None:
        if not self.storage.config.adds_statistics:
            return None
        return column_vectors.as_product(self.storage.statistic_addends(queries.stage)[which])

    def start_scores(self, keys: Keys, queries: Queries) -> Pending:
        k = self.storage.key_share(self.storage.k[keys.stage], self.warpgroup)
        return wgmma.multiply(k, self.storage.q[queries.stage].T, plus=self.addend(queries, 0))

    def read_deltas(self, keys: Keys, queries: Queries) -> Fragment:
        """What `start_differences` starts from, which saves the registers that would hold them."""
        config, notes = self.storage.config, self.storage.notes(queries.stage)
        if config.adds_statistics:
            return []
        deltas = wgmma.on_both_rows(wgmma.read_columns(notes.deltas, config.queries))
        return _times(deltas, keys.value_factors, inverted=True)

    def start_differences(self, queries: Queries, deltas: Fragment, fenced: bool) -> Pending:
        """`delta - dP`."""
        v = self.storage.key_share(self.storage.v, self.warpgroup)
        dout, addend = self.storage.dout[queries.stage], self.addend(queries, 1)
        return wgmma.multiply(v, dout.T, deltas, sign=-1, fenced=fenced, plus=addend)

    def probabilities(
        self, products: Fragment, keys: Keys, queries: Queries
    ) -> tuple[Fragment, Fragment]:
        """P, packed, and its slope with respect to the scaled products."""
        config, hook, indices = self.storage.config, self.arguments.hook, self.indices(queries)
        scores = hook.apply(ScalarMath(), _times(products, keys.key_factors), indices)
        scores = self.masked(scores, queries)
        if config.adds_statistics:
            p = [ptx.exp2(x * hook.outer) for x in scores]
        else:
            late = self.storage.notes(queries.stage).log_totals + 4 * _EARLY_QUERIES
            rest = wgmma.read_columns(late, config.queries - _EARLY_QUERIES)
            terms = zip(scores, wgmma.on_both_rows(queries.early_log_totals + rest), strict=True)
            p = [ptx.exp2(ptx.fma(x, hook.outer, -log_total)) for x, log_total in terms]
        slopes = hook.pull_back(ScalarMath(), p, scores, indices)
        return ptx.pack(p, self.storage.q.dtype), slopes

    def indices(self, queries: Queries) -> Indices | None:
        if not self.arguments.hook.reads_indices:
            return None
        columns = wgmma.thread_columns(self.storage.config.queries)
        keys = wgmma.join_rows([[key] * len(columns) for key in self.key_rows()])
        corner = score_hook.receive_corner(self.storage.corner(queries.stage))
        return score_hook.spread(corner, wgmma.on_both_rows(columns), keys)

    @cute.jit
    def masked(self, scores: Fragment, queries: Queries) -> Fragment:
        count, mask = self.storage.config.queries, self.storage.notes(queries.stage).mask
        # A score function's derivative gets the masked scores, so that no second copy is kept.
        fill = -math.inf if const_expr(self.arguments.hook.function is None) else LOWEST
        if queries.flags & NEEDS_MASK != 0:
            words = queries.early_mask or masks.read(mask, count)
            scores = masks.apply(scores, words, self.key_rows(), fill)
        return scores

    def score_gradients(self, differences: Fragment, slopes: Fragment, keys: Keys) -> Fragment:
        """dS, packed. It also goes to shared memory, for `publish`."""
        terms = zip(slopes, _times(differences, keys.value_factors), strict=True)
        ds = _times([slope * -x for slope, x in terms], keys.key_factors)
        packed = ptx.pack(_all_times(ds, keys.rescaling.ds), self.storage.q.dtype)
        self.ds_free.wait()
        if self.warpgroup < self.storage.ds.panels:
            panel = self.storage.ds.panel_slice(self.warpgroup, 1)
            wgmma.store_transposed(panel, packed, self.warp)
        return packed

    @cute.jit
    def publish(self, is_last: Value) -> None:
        """Tells of this warpgroup's dS, and after the last step that V is no longer needed."""
        ptx.fence_shared_for_async()
        self.storage.score_gradients.full(0).arrive()
        if is_last:
            self.storage.values.empty(0).arrive()

    def start_dv(self, p: Fragment, queries: Queries, dv: Fragment) -> Pending:
        dout = self.storage.column_share(self.storage.dout[queries.stage], self.warpgroup)
        return wgmma.multiply(p, dout, dv)

    def start_dk(self, ds: Fragment, queries: Queries, dk: Fragment) -> Pending:
        q = self.storage.column_share(self.storage.q[queries.stage], self.warpgroup)
        return wgmma.multiply(ds, q, dk)

    def start_dq(self, keys: Keys) -> list[Pending]:
        """One product for each panel of this warpgroup's block, once both have published dS."""
        queries, columns = self.storage.config.dq_block
        first_query, first_column = self.storage.dq_origin(self.warpgroup)
        k, ds = self.storage.k[keys.stage], self.storage.ds.row_slice(first_query, queries)
        panels = [k.panel_slice(first_column // 64 + i, 1) for i in range(columns // 64)]
        self.ds_written.wait()
        return [wgmma.multiply(panel.T, ds.T) for panel in panels]

    @cute.jit
    def leave_dq(self, panels: list[Fragment], keys: Keys, flags: Value) -> None:
        self.storage.score_gradients.empty(0).arrive()
        mine = self.storage.mailbox(self.warpgroup) + 16 * (self.warp * 32 + ptx.lane())
        dq = _by_strips(panels)
        if flags & LAST_AT_DQ == 0:
            semaphore.store_vectors("shared", mine, _VECTOR_STRIDE, dq)
        else:
            if flags & FIRST_AT_DQ == 0:
                dq = semaphore.add_stored("shared", mine, _VECTOR_STRIDE, dq)
                ptx.sync_threads(_SUM_READ + self.warpgroup, wgmma.THREADS)
            self.stage_dq(dq, keys.rescaling.dq_and_dk(self.arguments.scale))
        self.unposted.set(1)

    def stage_dq(self, dq: Fragment, scale: Value) -> None:
        tile = self.storage.staged_dq(self.warpgroup)
        for i, panel in enumerate(_by_panels(dq, tile.panels)):
            packed = ptx.pack(_all_times(panel, scale), tile.dtype)
            wgmma.store_transposed(tile.panel_slice(i, 1), packed, self.warp)

    @cute.jit
    def post_dq(self) -> None:
        """Returns the mailbox. Its fence is slow, so this comes where the next step has to wait."""
        if self.unposted.get() != 0:
            ptx.fence_shared_for_async()
            self.storage.mail.empty(0).arrive()
            self.unposted.set(0)

    def leave_key_gradients(self, work: WorkTile, keys: Keys, dk: Fragment, dv: Fragment) -> None:
        storage, arguments = self.storage, self.arguments
        place = work.index, self.blocks.kv_head(work), self.warpgroup * wgmma.WARPS + self.warp
        both = semaphore.sum_registers(
            dk + dv,
            self.blocks.dkv_contributor(work),
            ptx.address_of(arguments.dkv_accum, *place),
            ptx.address_of(arguments.dkv_semaphores, *place),
            arguments.deterministic != 0,
        )
        dk = _all_times(both[: len(dk)], keys.rescaling.dq_and_dk(arguments.scale))
        dv = _all_times(both[len(dk) :], keys.rescaling.dv)
        is_real = [row < work.tile.rows for row in self.key_rows()]
        dk, dv = (wgmma.keep_rows(ptx.pack(x, storage.k.dtype), is_real) for x in (dk, dv))

        self.ds_free.peek()  # the other warpgroup's last dQ is done with K
        wgmma.store(storage.staged_dk(keys.stage, self.warpgroup), dk, self.warp)
        self.mailbox_offers.wait()
        wgmma.store(storage.staged_dv(self.warpgroup), dv, self.warp)
        ptx.fence_shared_for_async()
        storage.mail.empty(0).arrive()


class Leader(Differentiator):
    warpgroup = 0

    def step(
        self, keys: Keys, queries: Queries, dk: Fragment, dv: Fragment, is_last: Value
    ) -> tuple[Fragment, Fragment]:
        scoring = self.start_scores(keys, queries)
        ptx.arrive_threads(_LEADER_STARTED, 2 * wgmma.THREADS)
        queries = self.with_early_notes(queries)
        self.post_dq()
        products = scoring.wait()
        deltas = self.read_deltas(keys, queries)
        p, slopes = self.probabilities(products, keys, queries)

        weighing = self.start_differences(queries, deltas, fenced=False)
        summing_dv = self.start_dv(p, queries, dv)
        ds = self.score_gradients(weighing.wait(later=1), slopes, keys)
        summing_dk = self.start_dk(ds, queries, dk)
        self.publish(is_last)

        parts = self.start_dq(keys)
        dv, dk = summing_dv.wait(later=len(parts)), summing_dk.wait(later=len(parts))
        self.storage.steps.empty(queries.stage).arrive()
        self.mailbox_offers.wait()
        self.leave_dq([part.wait() for part in parts], keys, queries.flags)
        return dk, dv


class Follower(Differentiator):
    warpgroup = 1

    def step(
        self, keys: Keys, queries: Queries, dk: Fragment, dv: Fragment, is_last: Value
    ) -> tuple[Fragment, Fragment]:
        queries = self.with_early_notes(queries)
        self.post_dq()
        deltas = self.read_deltas(keys, queries)
        ptx.sync_threads(_LEADER_STARTED, 2 * wgmma.THREADS)
        deltas = wgmma.fence(deltas)  # between the two products, a fence would wait for S
        scoring = self.start_scores(keys, queries)
        weighing = self.start_differences(queries, deltas, fenced=True)
        p, slopes = self.probabilities(scoring.wait(later=1), keys, queries)
        if self.storage.config.hurries_ds:
            ds = self.score_gradients(weighing.wait(), slopes, keys)
            self.publish(is_last)
            summing_dv = self.start_dv(p, queries, dv)
        else:
            summing_dv = self.start_dv(p, queries, dv)
            ds = self.score_gradients(weighing.wait(later=1), slopes, keys)
            self.publish(is_last)

        parts = self.start_dq(keys)
        summing_dk = self.start_dk(ds, queries, dk)  # runs while both store their dQ
        self.mailbox_offers.wait()
        dv = summing_dv.wait(later=len(parts) + 1)
        self.leave_dq([part.wait(later=1) for part in parts], keys, queries.flags)
        dk = summing_dk.wait()
        self.storage.steps.empty(queries.stage).arrive()
        return dk, dv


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


def _all_times(fragment: Fragment, factor: Value | None) -> Fragment:
    return fragment if factor is None else [x * factor for x in fragment]
