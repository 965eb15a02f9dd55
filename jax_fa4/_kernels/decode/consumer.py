"""A consumer warpgroup, which computes a whole or partial result for each tile of its split.

The operands are swapped, S' = K Q' and O' += V' P', so that the keys fill the M dimension of the
MMAs and a few queries waste little. Within a block, the two MMAs and the softmax run one after
another: memory sets the pace, and the SM's other consumer fills the gaps.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from cutlass import Boolean, Float16, Float32, Int32, Numeric, const_expr, cute

from jax_fa4._core.mods import KEY
from jax_fa4._core.tiles import KeyBlocks
from jax_fa4._kernels.common.float16_rows import excess_exponent, magnitudes, power_of_two
from jax_fa4._kernels.common.score_hook import ScalarMath, ScoreHook
from jax_fa4._kernels.common.terms import indices
from jax_fa4._kernels.decode.column_writer import ColumnWriter, Dims, Rows
from jax_fa4._kernels.decode.combine import Results
from jax_fa4._kernels.decode.softmax import ColumnSoftmax, ScoreLayout, ThreadMatrix, scale_exponent
from jax_fa4._kernels.decode.splits import PartialRange, Partials, Split
from jax_fa4._kernels.decode.storage import THREADS, Footprint, Storage
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value, Variable
from jax_fa4._kernels.hardware.shared_memory import SharedTile

_CHUNK = 8  # 16-bit values in one load of 16 bytes
# Queries that go to float16 are divided by this power of two, unless they are so far from 1 that
# they need their own. Then the scores cost a further load and multiplication.
_USUAL_EXPONENT, _SPARE_EXPONENTS = -8, 14

States = tuple[PipelineState, ...]  # in the pipelines of K, V and the scales


class Mmas(Protocol):
    """An architecture's MMAs. `o` is whatever of the accumulator O' it keeps in registers."""

    @property
    def thread(self) -> Value:
        """Its index in the warpgroup."""

    @property
    def layout(self) -> ScoreLayout: ...

    @property
    def o_dims(self) -> Dims:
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
    results: Results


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
    has_divisors: Variable = field(default_factory=lambda: Variable(Boolean))  # other than 1

    @property
    def converts_q(self) -> bool:
        return self.storage.q.dtype is not self.arguments.q.element_type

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
        softmax, o = self.attend(states, partial, k_scale, softmax)
        self.write(partial, softmax, o, self.arguments.hook.after_dropout(v_scale))

    @cute.jit
    def attend(
        self, states: States, keys: PartialRange, k_scale: Value, softmax: Any
    ) -> tuple[Any, Any]:
        o = self.mmas.zero_o()
        blocks = self.split.key_blocks(keys)
        cursor = blocks.start
        while blocks.includes(cursor):
            softmax, o = self.attend_block(states, blocks, cursor, k_scale, softmax, o)
            cursor = blocks.after(cursor)
        return softmax, o

    def sequence_scales(self, partial: PartialRange) -> list[Value]:
        """The scales of K and V, if each is the same for all keys of the sequence, or else 1."""
        if not self.footprint.types.is_fp8 or self.footprint.config.token_scales:
            return [1.0, 1.0]
        return [scales.at(partial.tile.key_row, self.heads.kv) for scales in self.arguments.scales]

    def load_q(self, partial: PartialRange) -> None:
        """Neighbouring lanes copy a column's query, and the first writes its `Storage.columns`.

        A column with no query gets zeros, an empty key interval, and -1 as its partial's index.
        """
        storage, q = self.storage, self.arguments.q
        lanes = THREADS // storage.q.rows
        # Opaque, or these addresses would stay in registers all through the blocks.
        thread = self.mmas.thread + ptx.opaque_zero(partial.index) & THREADS - 1
        column, lane = thread // lanes, thread % lanes
        query, head = column // self.heads.width, column % self.heads.width
        is_real = (query < partial.tile.rows) & (head < self.heads.count)
        head += self.heads.first
        source = ptx.address_of(q, partial.tile.row + query, head, 2 * _CHUNK * lane)
        dims = ptx.where(is_real, q.shape[2] - 2 * _CHUNK * lane, 0)
        firsts = range(0, storage.q.columns, 2 * _CHUNK * lanes)
        chunks = [x + half for x in firsts for half in (0, _CHUNK)]
        words = [word for x in chunks for word in load_or_zeros(source + 2 * x, 4, x < dims)]
        source = ptx.address_of(self.split.plan.intervals, partial.index, query)
        interval, divisor = load_or_zeros(source, 2, is_real & (lane == 0)), Float32(1.0)
        if self.converts_q:
            words, divisor = _as_float16(words, q.element_type, lanes)
        for i, first in enumerate(firsts):
            ordered, chunk = self.mmas.order_query(words[8 * i :][:8]), first // _CHUNK + 2 * lane
            for half in range(2):
                address = storage.q.chunk_address(column, chunk + half)
                _store_if(address, ordered[4 * half :][:4], chunk < storage.q.columns // _CHUNK)
        target = (self.first_partial_row(partial) + query) * q.shape[1] + head
        record = [*interval, ptx.where(is_real, target, -1), divisor.bitcast(Int32)]
        _store_if(storage.column_address(column), record, lane == 0)
        ptx.fence_shared_for_async()
        self.has_divisors.set(storage.barrier.any(divisor != 1.0))

    def records(self, word: int) -> list[Value]:
        """The addresses of a word of `Storage.columns`, for each of this thread's columns."""
        return [self.storage.column_address(column, word) for column in self.mmas.layout.columns]

    def times_divisors(self, qk: ThreadMatrix) -> ThreadMatrix:
        divisors = [ptx.load("shared", address, Float32)[0] for address in self.records(word=3)]
        return [ScalarMath().multiply(row, divisors) for row in qk]

    def first_partial_row(self, partial: PartialRange) -> Value:
        return self.split.first_row_of(partial, self.arguments.q.shape[0])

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
        first_key = blocks.at(cursor).first_key
        k_stage = self.wait_for_block(k_consumer)
        scores = mmas.qk(storage.k[k_stage])
        if const_expr(not self.footprint.config.shares_value):
            if const_expr(self.footprint.types.is_fp8):
                ptx.fence_shared_for_async()
            storage.k_pipeline.empty(k_stage).arrive()
        logits, v_scales = self.block_logits(scores, blocks, cursor, k_scale, scale_consumer)
        exponents = [scale_exponent(x) for x in v_scales]
        if storage.barrier.any(softmax.would_overflow(logits, exponents)):
            softmax, factors = softmax.raised(logits, exponents, mmas.layout, storage)
            o = mmas.rescale_o(o, factors)
        softmax, p = softmax.exponentiate(logits)
        p = list(map(self.arguments.hook.dropped, p, self.places(blocks, first_key)))
        if const_expr(self.footprint.config.token_scales):
            p = [[x * by for x in row] for row, by in zip(p, v_scales, strict=True)]
        return softmax, self.add_values(v_consumer, k_stage, o, p)

    @cute.jit
    def block_logits(
        self,
        scores: ThreadMatrix,
        blocks: KeyBlocks,
        cursor: Value,
        k_scale: Value,
        scale_consumer: Any,
    ) -> tuple[ThreadMatrix, Fragment]:
        """Masked, and with the scales of V if those vary."""
        first_key, is_partial = blocks.at(cursor)
        if const_expr(self.converts_q):
            if self.has_divisors.get():
                scores = self.times_divisors(scores)
        k_scales, v_scales = self.block_scales(scale_consumer, k_scale)
        logits = self.logits(scores, k_scales, self.places(blocks, first_key))
        # A score function can make anything of a column that has no query.
        if blocks.needs_mask(first_key) | (self.arguments.hook.mods.score is not None):
            logits = self.masked(logits, first_key)
        if const_expr(is_partial is not None):
            if is_partial:
                logits = self.masked_by_mods(logits, self.places(blocks, first_key))
        return logits, v_scales

    def add_values(self, values: PipelineState, k_stage: Value, o: Any, p: ThreadMatrix) -> Any:
        storage = self.storage
        if self.footprint.config.shares_value:
            o = self.mmas.pv(o, storage.k[k_stage].first_columns(storage.v.columns), p)
            storage.k_pipeline.empty(k_stage).arrive()
        else:
            v_stage = self.wait_for_block(values)
            o = self.mmas.pv(o, storage.v[v_stage], p)
            storage.v_pipeline.empty(v_stage).arrive()
        return o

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

    def widened_scale(self, k_scale: Value) -> Value:
        """With what Q was divided by, if it went to float16."""
        return k_scale * 2.0**_USUAL_EXPONENT if self.converts_q else k_scale

    def logits(self, qk: ThreadMatrix, k_scales: Fragment, places: list[Any]) -> ThreadMatrix:
        hook, scalar = self.arguments.hook, ScalarMath(fuses=self.split.plan.segments is None)
        terms = zip(map(hook.times, map(self.widened_scale, k_scales)), qk, places, strict=True)
        return [[x * own.outer for x in own.apply(scalar, row, at)] for own, row, at in terms]

    def masked_by_mods(self, logits: ThreadMatrix, places: list[Any]) -> ThreadMatrix:
        shown = (place.evaluate(self.arguments.hook.mods.visible) for place in places)
        rows = (zip(*pair, strict=True) for pair in zip(shown, logits, strict=True))
        return [[ptx.where(*pair, -math.inf) for pair in row] for row in rows]

    def masked(self, logits: ThreadMatrix, first_key: Value) -> ThreadMatrix:
        layout = self.mmas.layout
        keys = [first_key + key for key in layout.keys]
        columns = []
        for record, column in zip(self.records(word=0), zip(*logits, strict=True), strict=True):
            start, end = ptx.load("shared", record, Int32, 2)
            seen = [(start <= key) & (key < end) for key in keys]
            columns.append([ptx.where(*pair, -math.inf) for pair in zip(seen, column, strict=True)])
        return [list(row) for row in zip(*columns, strict=True)]

    @cute.jit
    def write(self, partial: PartialRange, softmax: Any, o: Any, v_scale: Value) -> None:
        arguments, mmas = self.arguments, self.mmas
        writer = ColumnWriter(mmas.layout, mmas.o_dims, self.read_targets())
        totals = mmas.layout.reduce(softmax.totals, operator.add, self.storage)
        softmax = ColumnSoftmax(softmax.references, totals)
        if self.split.has_all_of(partial):
            writer.results(arguments.results, softmax, mmas.read_o(o), v_scale)
        else:
            writer.partials(arguments.partials, softmax, mmas.read_o(o), v_scale)

    def read_targets(self) -> list[Value]:
        """Before the reduction's barrier, after which a warp may overwrite them in `load_q`."""
        return [ptx.load("shared", address, Int32)[0] for address in self.records(word=2)]


def _as_float16(words: Fragment, dtype: type[Numeric], lanes: int) -> tuple[Fragment, Value]:
    """A lane's part of a query, and what the whole of it was divided by, beyond the usual."""
    largest = functools.reduce(ptx.maximum, magnitudes(words, dtype))
    for bit in range(lanes.bit_length() - 1):
        largest = ptx.maximum(largest, cute.arch.shuffle_sync_bfly(largest, 1 << bit))
    exponent = excess_exponent(largest)
    is_usual = (exponent <= _USUAL_EXPONENT) & (exponent >= _USUAL_EXPONENT - _SPARE_EXPONENTS)
    exponent = ptx.where(is_usual | (largest == 0.0), _USUAL_EXPONENT, exponent)
    values = ScalarMath().multiply(ptx.unpack(words, dtype), power_of_two(-exponent))
    return ptx.pack(values, Float16), power_of_two(exponent - _USUAL_EXPONENT)


def _store_if(address: Value, words: Fragment, wanted: Value) -> None:
    ptx.asm(f"@$1 st.shared.v4.b32 [$0], {ptx.operands(2, 4)};", address, wanted, *words)


def load_or_zeros(address: Value, words: int, wanted: Value) -> Fragment:
    text = f"@${words + 1} ld.global.nc.v{words}.b32 {ptx.operands(0, words)}, [${words}];"
    return ptx.asm(text, address, wanted, updated=[0] * words)
