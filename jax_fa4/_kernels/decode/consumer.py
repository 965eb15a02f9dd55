"""A consumer warpgroup, which computes a partial result for each query tile of its split.

The operands are swapped, S' = K Q' and O' += V' P', so that the keys fill the M dimension of the
MMAs and a few queries waste little. Within a block, the two MMAs and the softmax run one after
another: memory sets the pace, and the SM's other consumer fills the gaps.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cutlass
from cutlass import Float32, Int32, const_expr, cute

from jax_fa4._core import split_kv
from jax_fa4._core.mods import KEY
from jax_fa4._core.tiles import KeyBlocks
from jax_fa4._kernels.common.score_hook import ScalarMath, ScoreHook
from jax_fa4._kernels.common.terms import indices
from jax_fa4._kernels.decode.softmax import ColumnSoftmax, ScoreLayout, ThreadMatrix, scale_exponent
from jax_fa4._kernels.decode.splits import PartialRange, Partials, Split
from jax_fa4._kernels.decode.storage import THREADS, Footprint, Storage
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile

_CHUNK = 8  # 16-bit values in one load of 16 bytes
_MOST_UNROLLED = 4  # rounds of loading Q. The assembler keeps each one's addresses, and would spill

States = tuple[PipelineState, ...]  # in the pipelines of K, V and the scales
Rows = Sequence[Sequence[Value]]  # a thread's, of a finished O'


class Mmas(Protocol):
    """An architecture's MMAs. `o` is whatever of the accumulator O' it keeps in registers."""

    @property
    def thread(self) -> Value:
        """Its index in the warpgroup."""

    @property
    def layout(self) -> ScoreLayout: ...

    @property
    def o_rows(self) -> list[Value]:
        """The rows of O' that this thread holds, in the columns of `layout`."""

    def order_query(self, words: Fragment) -> Fragment:
        """Sixteen values of a query, in the order in which `qk` takes those of a key."""

    def qk(self, k: SharedTile) -> ThreadMatrix: ...

    def zero_o(self) -> Any: ...

    def rescale_o(self, o: Any, factors: Fragment) -> Any: ...

    def pv(self, o: Any, v: SharedTile, p: ThreadMatrix) -> Any:
        """Includes the warpgroup's barrier, and a proxy fence after the last read of `v`."""

    def read_o(self, o: Any) -> Rows: ...


class ConsumerArguments(NamedTuple):
    q: cute.Tensor
    hook: ScoreHook
    scales: tuple[Any, Any]  # the `Scales` of k and of v, which are None unless those are fp8
    partials: Partials


class Heads(NamedTuple):
    """A consumer's heads. Column `c` of the scores is query `c // width` with head `c % width`."""

    kv: Value
    first: Value  # of the query heads
    count: Value
    width: Value


@dataclass(frozen=True)
class Consumer:
    mmas: Mmas
    storage: Storage
    footprint: Footprint
    arguments: ConsumerArguments
    split: Split
    heads: Heads

    @cute.jit
    def run(self) -> None:
        storage = self.storage
        pipelines = storage.k_pipeline, storage.v_pipeline, storage.scale_pipeline
        states = tuple(pipeline.consumer() for pipeline in pipelines)
        partial = self.split.first()
        while partial.exists:
            k_scale, v_scale = self.sequence_scales(partial)
            self.load_q(partial)
            self.compute_partial(states, partial, k_scale, v_scale)
            partial = self.split.after(partial)

    def compute_partial(
        self, states: States, partial: PartialRange, k_scale: Value, v_scale: Value
    ) -> None:
        softmax = ColumnSoftmax.empty(len(self.mmas.layout.columns))
        softmax, out = self.attend(states, partial, k_scale, softmax)
        self.write_partials(softmax, out, self.arguments.hook.after_dropout(v_scale))

    @cute.jit
    def attend(
        self, states: States, keys: PartialRange, k_scale: Value, softmax: Any
    ) -> tuple[Any, Rows]:
        o = self.mmas.zero_o()
        blocks = self.split.key_blocks(keys)
        cursor = blocks.start
        while blocks.includes(cursor):
            softmax, o = self.attend_block(states, blocks, cursor, k_scale, softmax, o)
            cursor = blocks.after(cursor)
        return softmax, self.mmas.read_o(o)

    def sequence_scales(self, partial: PartialRange) -> list[Value]:
        """The scales of K and V, if each is the same for all keys of the sequence, or else 1."""
        if not self.footprint.types.is_fp8 or self.footprint.config.token_scales:
            return [1.0, 1.0]
        return [scales.at(partial.tile.key_row, self.heads.kv) for scales in self.arguments.scales]

    @cute.jit
    def load_q(self, partial: PartialRange) -> None:
        q, thread = self.storage.q, self.mmas.thread
        parts = q.columns // (2 * _CHUNK)
        rounds = -(-q.rows * parts // THREADS)
        at_once = rounds if const_expr(rounds <= _MOST_UNROLLED) else _MOST_UNROLLED - 1
        for first in cutlass.range(0, rounds, at_once, unroll=1):
            for i in cutlass.range_constexpr(at_once):
                index = (first + i) * THREADS + thread
                self.load_q_part(partial, index // parts, index % parts)
        ptx.fence_shared_for_async()
        self.storage.barrier.sync()

    @cute.jit
    def load_q_part(self, partial: PartialRange, column: Value, part: Value) -> None:
        """Copies 16 dims of a column's query. Part 0 also writes its row of `Storage.columns`.

        A column with no query gets zeros, an empty key interval, and -1 as its partial's index.
        """
        storage, q = self.storage, self.arguments.q
        if column < storage.q.rows:
            query, head = column // self.heads.width, column % self.heads.width
            is_real = (query < partial.tile.rows) & (head < self.heads.count)
            head += self.heads.first
            source, dim = ptx.address_of(q, partial.tile.row + query, head), 2 * _CHUNK * part
            low = _load_or_zeros(source + 2 * dim, 4, is_real & (dim < q.shape[2]))
            high = _load_or_zeros(source + 2 * dim + 16, 4, is_real & (dim + _CHUNK < q.shape[2]))
            source = ptx.address_of(self.split.plan.intervals, partial.index, query)
            interval = _load_or_zeros(source, 2, is_real & (part == 0))
            words = self.mmas.order_query(low + high)
            ptx.store("shared", storage.q.chunk_address(column, 2 * part), words[:4])
            ptx.store("shared", storage.q.chunk_address(column, 2 * part + 1), words[4:])
            if part == 0:
                target = (self.first_partial_row(partial) + query) * q.shape[1] + head
                record = [*interval, ptx.where(is_real, target, -1), 0]
                ptx.store("shared", storage.column_address(column), record)

    def first_partial_row(self, partial: PartialRange) -> Value:
        rows, split = self.arguments.q.shape[0], self.split
        spare_row = split_kv.spare_row(rows, split.index, split.plan.tile_queries)
        return ptx.where(partial.is_first, partial.tile.row, spare_row)

    @cute.jit
    def attend_block(
        self,
        states: States,
        blocks: KeyBlocks,
        cursor: Value,
        k_scale: Value,
        softmax: Any,
        o: Any,
    ) -> tuple[Any, Any]:
        storage, mmas = self.storage, self.mmas
        k_consumer, v_consumer, scale_consumer = states
        first_key, is_partial = blocks.at(cursor)
        k_stage = self.wait_for_block(k_consumer)
        scores = mmas.qk(storage.k[k_stage])
        if const_expr(not self.footprint.config.shares_value):
            if const_expr(self.footprint.types.is_fp8):
                ptx.fence_shared_for_async()
            storage.k_pipeline.empty(k_stage).arrive()

        k_scales, v_scales = self.block_scales(scale_consumer, k_scale)
        logits = self.logits(scores, k_scales, self.places(blocks, first_key))
        # A score function can make anything of a column that has no query.
        if blocks.needs_mask(first_key) | (self.arguments.hook.mods.score is not None):
            logits = self.masked(logits, first_key)
        if const_expr(is_partial is not None):
            if is_partial:
                logits = self.masked_by_mods(logits, self.places(blocks, first_key))
        exponents = [scale_exponent(x) for x in v_scales] or [0.0] * len(logits)
        if storage.barrier.any(softmax.would_overflow(logits, exponents)):
            softmax, factors = softmax.raised(logits, exponents, mmas.layout, storage)
            o = mmas.rescale_o(o, factors)
        softmax, p = softmax.exponentiate(logits)
        p = list(map(self.arguments.hook.dropped, p, self.places(blocks, first_key)))
        if const_expr(self.footprint.config.token_scales):
            p = [[x * by for x in row] for row, by in zip(p, v_scales, strict=True)]

        if const_expr(self.footprint.config.shares_value):
            o = mmas.pv(o, storage.k[k_stage].first_columns(storage.v.columns), p)
            storage.k_pipeline.empty(k_stage).arrive()
        else:
            v_stage = self.wait_for_block(v_consumer)
            o = mmas.pv(o, storage.v[v_stage], p)
            storage.v_pipeline.empty(v_stage).arrive()
        return softmax, o

    def wait_for_block(self, state: PipelineState) -> Value:
        stage = state.wait()
        if self.footprint.config.gathers and not self.footprint.types.is_fp8:
            ptx.fence_shared_for_async()  # the MMAs read what `cp.async` wrote
        return stage

    def block_scales(
        self, state: PipelineState, sequence_scale: Value
    ) -> tuple[Fragment, Fragment]:
        """For this thread's keys of the next block, the scales of K and, if they vary, of V."""
        keys = self.mmas.layout.keys
        if not self.footprint.config.token_scales:
            return [sequence_scale] * len(keys), []
        stage = state.wait()
        pairs = [
            ptx.load("shared", self.storage.scale_address(stage, key), Float32, 2) for key in keys
        ]
        self.storage.scale_pipeline.empty(stage).arrive()
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def places(self, blocks: KeyBlocks, first_key: Value) -> list[Any]:
        """The `Place` of each of this thread's rows of scores, or None without mods."""
        hook, layout, heads, tile = (
            self.arguments.hook,
            self.mmas.layout,
            self.heads,
            blocks.queries,
        )
        if not hook.has_mods:
            return [None] * len(layout.keys)
        own_heads = [x for c in layout.columns for x in indices(heads.first + c % heads.width)]
        positions = [x for c in layout.columns for x in indices(tile.position + c // heads.width)]
        place = hook.place(tile.sequence, own_heads, positions, indices(first_key))
        return [place.given({KEY: indices(first_key + key)}) for key in layout.keys]

    def logits(self, qk: ThreadMatrix, k_scales: Fragment, places: list[Any]) -> ThreadMatrix:
        hooks = (self.arguments.hook.times(k_scale) for k_scale in k_scales)
        terms = zip(hooks, qk, places, strict=True)
        scalar = ScalarMath(fuses=self.split.plan.segments is None)
        return [[x * hook.outer for x in hook.apply(scalar, row, at)] for hook, row, at in terms]

    def masked_by_mods(self, logits: ThreadMatrix, places: list[Any]) -> ThreadMatrix:
        shown = (place.evaluate(self.arguments.hook.mods.visible) for place in places)
        rows = (zip(*pair, strict=True) for pair in zip(shown, logits, strict=True))
        return [[ptx.where(*pair, -math.inf) for pair in row] for row in rows]

    def masked(self, logits: ThreadMatrix, first_key: Value) -> ThreadMatrix:
        layout = self.mmas.layout
        keys = [first_key + key for key in layout.keys]
        columns = []
        for index, column in zip(layout.columns, zip(*logits, strict=True), strict=True):
            start, end = ptx.load("shared", self.storage.column_address(index), Int32, 2)
            seen = [(start <= key) & (key < end) for key in keys]
            columns.append([ptx.where(*pair, -math.inf) for pair in zip(seen, column, strict=True)])
        return [list(row) for row in zip(*columns, strict=True)]

    def write_partials(self, softmax: ColumnSoftmax, out: Rows, v_scale: Value) -> None:
        storage, layout = self.storage, self.mmas.layout
        # Read before the reduction's barrier, after which a warp may overwrite them in `load_q`.
        targets = [
            ptx.load("shared", storage.column_address(i, 2), Int32)[0] for i in layout.columns
        ]
        totals = layout.reduce(softmax.totals, operator.add, storage)
        for i, target in enumerate(targets):
            self.store_softmax(target, softmax.references[i], totals[i])
            for dim, row in zip(self.mmas.o_rows, out, strict=True):
                self.store_out(*self.place_in_partials(target, dim), row[i] * v_scale)

    def store_softmax(self, target: Value, maximum: Value, total: Value) -> None:
        layout = self.mmas.layout
        is_first = (layout.warp == 0) & (ptx.lane() < layout.column_lanes)
        address = ptx.address_of(self.arguments.partials.softmax, 0, target)
        text = "@$3 st.global.v2.f32 [$0], {$1, $2};"
        ptx.asm(text, address, maximum, total, (target >= 0) & is_first)

    def place_in_partials(self, target: Value, dim: Value) -> tuple[Value, Value]:
        """The address of an entry of O', and whether it has one."""
        out = self.arguments.partials.out
        wanted = (target >= 0) & (dim < out.shape[2])
        return ptx.address_of(out, 0, target, dim), wanted

    def store_out(self, address: Value, wanted: Value, x: Value) -> None:
        ptx.asm("@$2 st.global.f32 [$0], $1;", address, x, wanted)


def _load_or_zeros(address: Value, words: int, wanted: Value) -> Fragment:
    text = f"@${words + 1} ld.global.nc.v{words}.b32 {ptx.operands(0, words)}, [${words}];"
    return ptx.asm(text, address, wanted, updated=[0] * words)
