"""The warpgroups of the MLA kernel, and the warp that tells them their work."""

from __future__ import annotations

import math
from dataclasses import dataclass
from operator import add

import cutlass
from cutlass import Float32, Int32, cute

from jax_fa4._kernels.common.score_hook import ScalarMath
from jax_fa4._kernels.common.softmax import finish_row, read_sink
from jax_fa4._kernels.decode.column_writer import store_floats
from jax_fa4._kernels.decode.consumer import ConsumerArguments, Heads, load_or_zeros
from jax_fa4._kernels.decode.splits import PartialRange, Split
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm90.direct_store import ROW_LANES, VECTOR_COLUMNS, store_rows, transposed
from jax_fa4._kernels.sm90.forward.softmax import RowSoftmax, Scores, across_lanes, entries_within
from jax_fa4._kernels.sm90.mla.storage import VALUE_WARPGROUPS, Keys, Row, Storage, Work
from jax_fa4._kernels.sm90.row_bits import where_set

_SCORE_BARRIER = 1


@cute.jit
def publish_work(storage: Storage, split: Split, heads: Heads, q: cute.Tensor) -> None:
    """The warpgroups have no registers to follow the split themselves."""
    pipeline = storage.work_pipeline
    producer, partial = pipeline.producer(), split.first()
    while partial.exists:
        stage, tile = producer.wait(), partial.tile
        keys = Keys(partial.start, partial.end, tile.full_start, tile.full_end)
        storage.work(stage).write_keys(keys, split.has_all_of(partial))
        for row in cutlass.range(ptx.lane(), wgmma.ROWS, 32, unroll=1):
            record = _describe(row, split, partial, heads, q)
            ptx.store("shared", storage.work(stage).place(row), list(record))
        pipeline.full(stage).arrive()
        partial = split.after(partial)
    stage = producer.wait()
    storage.work(stage).write_keys(Keys(0, 0, 0, 0))
    pipeline.full(stage).arrive()


def _describe(row: Value, split: Split, partial: PartialRange, heads: Heads, q: cute.Tensor) -> Row:
    query, head = row // heads.width, row % heads.width
    is_real = (query < partial.tile.rows) & (head < heads.count)
    interval = load_or_zeros(ptx.address_of(split.plan.intervals, partial.index, query), 2, is_real)
    firsts = partial.tile.row, split.first_row_of(partial, q.shape[0])
    indices = [(first + query) * q.shape[1] + heads.first + head for first in firsts]
    return Row(*interval, *(ptx.where(is_real, index, -1) for index in indices))


@dataclass(frozen=True)
class _Role:
    storage: Storage
    arguments: ConsumerArguments
    warp: Value  # in its warpgroup

    def read_by_row(self, vector: Value) -> Fragment:
        return [
            ptx.load("shared", vector + 4 * x, Float32)[0] for x in wgmma.thread_rows(self.warp)
        ]

    def write_by_row(self, vector: Value, values: Fragment) -> None:
        for row, x in zip(wgmma.thread_rows(self.warp), values, strict=True):
            ptx.asm("@$2 st.shared.f32 [$0], $1;", vector + 4 * row, x, ptx.lane() % ROW_LANES == 0)

    def compute_partial(self, blocks: PipelineState, work: Work) -> None:
        raise NotImplementedError

    @cute.jit
    def run(self, blocks: PipelineState) -> None:
        works = self.storage.work_pipeline.consumer()
        stage = works.wait()
        while self.storage.work(stage).keys().end > 0:
            self.compute_partial(blocks, self.storage.work(stage))
            self.storage.work_pipeline.empty(stage).arrive()
            stage = works.wait()


@dataclass(frozen=True)
class ScoreRole(_Role):
    """S = Q K' and the softmax."""

    @cute.jit
    def compute_partial(self, blocks: PipelineState, work: Work) -> None:
        held_q = self.load_q(work)
        softmax, first_key, written = RowSoftmax.empty(), work.keys().start, Int32(-1)
        while first_key < work.keys().end:
            stage = blocks.wait()
            qk = self.issue_qk(held_q, stage)
            self.hand_over(written)  # only now, so that its P V still runs during this softmax
            softmax = self.write_p(stage, qk.wait(), work, first_key, softmax)
            first_key, written = first_key + self.storage.k.rows, stage
        softmax = RowSoftmax(softmax.maxima, [across_lanes(add, x) for x in softmax.totals])
        if work.is_whole_tile():
            self.finish_rows(work, softmax)
        else:
            self.write_softmax(work, softmax)
        self.hand_over(written)

    def load_q(self, work: Work) -> Fragment:
        """Returns the columns that stay in registers."""
        width, rest = self.storage.k.columns, self.storage.q_rest
        wgmma.store(rest, self.read_q(work, width - rest.columns, width), self.warp)
        ptx.fence_shared_for_async()
        ptx.sync_threads(_SCORE_BARRIER, wgmma.THREADS)
        return self.read_q(work, 0, width - rest.columns)

    def read_q(self, work: Work, start: int, end: int) -> Fragment:
        q, column, rows = self.arguments.q, VECTOR_COLUMNS * (ptx.lane() % ROW_LANES), []
        for row in work.rows_of(self.warp):
            address = ptx.address_of(q, 0, row.source, column)
            columns = ptx.where(row.source >= 0, q.shape[2] - column, 0)
            firsts = range(start, end, VECTOR_COLUMNS * ROW_LANES)
            rows.append([load_or_zeros(address + 2 * x, 4, x < columns) for x in firsts])
        rows = [[word for vector in row for word in transposed(vector)] for row in rows]
        return [word for pair in zip(*rows, strict=True) for word in pair]

    @cute.jit
    def hand_over(self, stage: Value) -> None:
        if stage >= 0:
            self.storage.p_pipeline.full(stage).arrive()

    @cute.jit
    def write_p(
        self, stage: Value, qk: Fragment, work: Work, first_key: Value, softmax: RowSoftmax
    ) -> RowSoftmax:
        hook = self.arguments.hook
        values = hook.apply(ScalarMath(), qk, None)
        keys = work.keys()
        if (first_key < keys.full_start) | (first_key + self.storage.k.rows > keys.full_end):
            values = self.masked(values, work, first_key)
        scores, factors = Scores(values, [hook.outer] * 2), [Float32(1.0)] * 2
        p = softmax.probabilities(scores)
        if p.are_out_of_range:
            softmax, factors = softmax.raised_to(scores)
            p = softmax.probabilities(scores)
        self.write_by_row(self.storage.factors_of(stage), factors)
        wgmma.store(
            self.storage.p[stage].first_columns(self.storage.k.rows),
            ptx.pack(p.values, self.storage.k.dtype),
            self.warp,
        )
        ptx.fence_shared_for_async()
        return softmax.adding(p.row_sums)

    def issue_qk(self, held_q: Fragment, stage: Value) -> wgmma.Pending:
        k = self.storage.k[stage]
        panels = k.panels - self.storage.q_rest.panels
        part, rest = wgmma.multiply(held_q, k.panel_slice(0, panels).T), k.from_panel(panels)
        return wgmma.multiply(self.storage.q_rest, rest.T, part.registers, fenced=True)

    def masked(self, scores: Fragment, work: Work, first_key: Value) -> Fragment:
        intervals = [[row.start, row.end] for row in work.rows_of(self.warp)]
        return where_set(entries_within(intervals, first_key), scores, -math.inf)

    def finish_rows(self, work: Work, softmax: RowSoftmax) -> None:
        (_, lse, sinks), normalisers = self.arguments.results, []
        for row, maximum, total in zip(work.rows_of(self.warp), *softmax, strict=True):
            is_real = row.target >= 0
            index = ptx.where(is_real, row.target, 0)
            sink = read_sink(sinks, index // lse.shape[1], index % lse.shape[1])
            result = finish_row(maximum, total, sink, is_real)
            writes = is_real & (ptx.lane() % ROW_LANES == 0)
            store_floats(ptx.address_of(lse, 0, index), writes, [result.lse])
            normalisers.append(ptx.where(result.has_keys, result.normaliser, 0.0))
        self.write_by_row(work.normalisers, normalisers)

    def write_softmax(self, work: Work, softmax: RowSoftmax) -> None:
        for row, maximum, total in zip(work.rows_of(self.warp), *softmax, strict=True):
            address = ptx.address_of(self.arguments.partials.softmax, 0, row.target)
            writes = (row.target >= 0) & (ptx.lane() % ROW_LANES == 0)
            store_floats(address, writes, [maximum, total])


@dataclass(frozen=True)
class ValueRole(_Role):
    """O += P V, for a part of V's columns."""

    part: Value

    @property
    def panels(self) -> int:
        return (self.storage.k.panels - 1) // VALUE_WARPGROUPS

    @cute.jit
    def compute_partial(self, blocks: PipelineState, work: Work) -> None:
        out = wgmma.zeros(self.panels * self.storage.k.panel_columns)
        keys = work.keys()
        left = keys.end - keys.start
        while left > 0:
            out = self.add_block(blocks.wait(), out)
            left -= self.storage.k.rows
        if work.is_whole_tile():
            self.write_out(work, out)
        else:
            self.write_partial(work, out)

    @cute.jit
    def add_block(self, stage: Value, out: Fragment) -> Fragment:
        storage = self.storage
        factors = self.read_by_row(storage.factors_of(stage))
        if cute.arch.vote_any_sync(factors[0] * factors[1] != 1.0):
            out = wgmma.scale_rows(out, factors)
        v = storage.k[stage].panel_slice(self.part * self.panels, self.panels)
        # The kernel is launched with 128 registers a thread, and no instruction may name more.
        out = wgmma.multiply(storage.p[stage], v, out, column_parts=2).wait()
        storage.k_pipeline.empty(stage).arrive()
        return out

    def write_out(self, work: Work, out: Fragment) -> None:
        array, by_row = self.arguments.results.out, self.read_by_row(work.normalisers)
        factors = (by_row[wgmma.row_of(i)] for i in range(len(out)))
        out = [ptx.where(by == 0.0, 0.0, x * by) for x, by in zip(out, factors, strict=True)]
        targets = [row.target for row in work.rows_of(self.warp)]
        rows, heads, dim = array.shape
        flat = cute.make_tensor(
            array.iterator, cute.make_layout((rows * heads, 1, dim), stride=(dim, 0, 1))
        )
        packed, are_real = ptx.pack(out, array.element_type), [x >= 0 for x in targets]
        store_rows(flat, packed, targets, are_real, 0, self.part * (2 * len(out)))

    def write_partial(self, work: Work, out: Fragment) -> None:
        array = self.arguments.partials.out
        column = self.part * (2 * len(out)) + wgmma.first_column()
        for row, values in zip(work.rows_of(self.warp), wgmma.split_rows(out), strict=True):
            address = ptx.address_of(array, 0, row.target, column)
            columns = ptx.where(row.target >= 0, array.shape[2] - column, 0)
            for i in range(0, len(values), 2):
                text = f"@$3 st.global.v2.f32 [$0+{16 * i}], {{$1, $2}};"
                ptx.asm(text, address, *values[i : i + 2], columns > 4 * i)
