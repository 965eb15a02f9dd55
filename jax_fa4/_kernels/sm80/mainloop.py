"""The main loop of the forward and decode kernels: S = Q K', the online softmax, and O += P V.

Each warp has its own rows of Q, and keeps their P and O in registers. K and V have one buffer each.
V lands while the warps compute S, and the next K while they compute P and O, so a block takes two
barriers of the whole CTA. Another CTA on the same SM fills the waits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import add, and_, or_
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float16, Float32, Int32, const_expr

from jax_fa4._core.expression import leaf
from jax_fa4._core.mods import KEY
from jax_fa4._core.tiles import KeyBlocks
from jax_fa4._kernels.common.bits import Bits, where_bits
from jax_fa4._kernels.common.emitter import Emitter
from jax_fa4._kernels.common.fp8_blocks import Scales, SplitScale
from jax_fa4._kernels.common.pool import Cache, PoolScales
from jax_fa4._kernels.common.score_hook import ScalarMath, ScoreHook
from jax_fa4._kernels.common.softmax import LOWEST, RESCALE_THRESHOLD
from jax_fa4._kernels.common.terms import Term, indices, low_bits
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.fp8 import Widening
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm80 import mma, tiles
from jax_fa4._kernels.sm80.config import SQUARE, ForwardConfig
from jax_fa4._kernels.sm80.mma import Matrix, Mma
from jax_fa4._kernels.sm80.scores import row_words, stay_in_branch, take_hook, where_each
from jax_fa4._kernels.sm80.tiles import Row, Tile

_START, _END = leaf("start"), leaf("end")


class Inputs(NamedTuple):
    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    table: cute.Tensor  # the plan's query tiles
    intervals: cute.Tensor  # [query tiles, tile rows, 2]: each row's [start, end) of keys
    block_words: cute.Tensor | None  # their block lists
    page_table: cute.Tensor | None
    page_size: Int32
    k_scale: Scales | PoolScales | None
    v_scale: Scales | PoolScales | None
    hook: ScoreHook
    first_column: Int32  # of the slice of V that this launch takes

    @classmethod
    def take_from(cls, given: dict[str, Value]) -> Inputs:
        known = {
            "hook": take_hook(given),
            **Cache.take_from(given)._asdict(),
            "first_column": given.get("first_column", Int32(0)),
        }
        return cls(**{name: (given | known)[name] for name in cls._fields})


@dataclass(frozen=True)
class Rows:
    """Which query and head each of a CTA's rows is. In decode, a query's heads are neighbours."""

    first_head: Value
    end_head: Value = None
    heads: Value = None  # rows for each query, if there are several

    def query(self, row: Value) -> Value:
        return row if self.heads is None else row // self.heads

    def head(self, row: Value) -> Value:
        return self.first_head if self.heads is None else self.first_head + row % self.heads

    def is_within(self, row: Value, queries: Value) -> Value:
        """Whether it is one of the CTA's heads, of one of the first `queries`."""
        is_early = self.query(row) < queries
        return is_early if self.heads is None else is_early & (self.head(row) < self.end_head)


class Block(NamedTuple):
    first_key: Value
    is_partial: Value  # by the block list
    # In a pool of pages: lane `l` has those of keys `l`, `l + 32` and so on. Negative if freed.
    cache_rows: Fragment


class Running(NamedTuple):
    """The online softmax, with an entry for each of a thread's rows."""

    maxima: Fragment  # base-2 logits, the same in all four lanes of a row
    totals: Fragment  # the sums of P, over this lane's columns only
    out: list[Fragment]


@dataclass(frozen=True)
class MainLoop:
    inputs: Inputs
    config: ForwardConfig
    index: Value  # the query tile's row in the table
    blocks: KeyBlocks
    rows: Rows

    @property
    def threads(self) -> int:
        return 32 * self.config.warps

    @property
    def kv_head(self) -> Value:
        return self.rows.first_head // (self.inputs.q.shape[1] // self.inputs.k.shape[1])

    @property
    def is_fp8(self) -> bool:
        return self.inputs.k_scale is not None

    def own_rows(self) -> Fragment:
        first = ptx.warp() * self.config.warp_rows + (ptx.lane() >> 2)
        return [first + distance for distance in range(0, self.config.warp_rows, 8)]

    @cute.jit
    def run(self, first: Value, end: Value) -> Running:
        """Attends to the blocks numbered `[first, end)`, of which there is at least one."""
        inputs, config, count = self.inputs, self.config, self.config.warp_rows // 8
        q, k, v = self.allocate()
        product = Mma(q.dtype, config.tf32_products, config.converts_fp8)
        self.load_q(q)
        block = self.nth(first)
        self.load_block(k, inputs.k, block, 0)
        own_q = self.own_queries(q, k, product)
        out = [[Float32(0.0)] * (config.value_width // 4)] * count
        state = Running([Float32(LOWEST)] * count, [Float32(0.0)] * count, out)
        for number in range(first, end):
            following = self.nth(ptx.clamp(number + 1, first, end - 1))
            scales = self.read_scales(block)
            tiles.await_loads()
            self.load_block(v, inputs.v, block, inputs.first_column)
            qk = product.multiply(own_q, k.T)
            tiles.await_loads()
            self.load_block(k, inputs.k, following, 0, is_wanted=number + 1 < end)
            state = self.attend(state, qk, block, scales, product, v)
            block = following
        ptx.asm("cp.async.wait_all;")
        return state._replace(totals=[_across_lanes(add, x) for x in state.totals])

    def own_queries(self, q: Tile, k: Tile, product: Mma) -> mma.Left:
        own = q.row_slice(ptx.warp() * self.config.warp_rows, self.config.warp_rows)
        if not self.config.holds_queries:
            return own
        tiles.await_loads()
        return product.hold(own, k.T)

    def allocate(self) -> tuple[Tile, Tile, Tile]:
        memory, config, inputs = SharedMemory.of_kernel(), self.config, self.inputs
        q = Tile.allocate(memory, config.queries, config.key_width, inputs.q.element_type)
        k = Tile.allocate(memory, config.keys, config.key_width, inputs.k.element_type)
        v = Tile.allocate(memory, config.keys, config.value_width, inputs.v.element_type)
        assert memory.size == config.shared_bytes
        return q, k, v

    def load_q(self, target: Tile) -> None:
        q, tile, rows = self.inputs.q, self.blocks.queries, self.rows

        def find(first: Value, byte: Value, distances: range) -> Iterator[Row]:
            for row in (first + distance for distance in distances):
                address = tiles.address_in(q, tile.row + rows.query(row), rows.head(row), 0, byte)
                yield Row(address, rows.is_within(row, tile.rows))

        target.start_load(find, q.shape[2], self.threads)

    def nth(self, number: Value) -> Block:
        first_key, is_partial = self.blocks.nth(number)
        is_partial = Boolean(False) if is_partial is None else is_partial
        table, size = self.inputs.page_table, self.inputs.page_size
        if table is None:
            return Block(first_key, is_partial, [])
        sequence, last = self.blocks.queries.sequence, table.shape[1] - 1
        keys = self.lane_keys(first_key)
        rows = [table[sequence, ptx.clamp(x // size, 0, last)] * size + x % size for x in keys]
        return Block(first_key, is_partial, rows)

    def lane_keys(self, first_key: Value) -> Fragment:
        return [first_key + ptx.lane() + first for first in range(0, self.config.keys, 32)]

    def load_block(
        self, target: Tile, array: cute.Tensor, block: Block, column: Value, is_wanted: Value = True
    ) -> None:
        count = self.blocks.keys_to_load(block.first_key)
        count, head = count if is_wanted is True else ptx.where(is_wanted, count, 0), self.kv_head

        def in_pages(first: Value, byte: Value, distances: range) -> Iterator[Row]:
            assert distances.step <= 32  # so all of a step's keys are in one of the `cache_rows`
            for distance in distances:
                key = first + distance
                row = cute.arch.shuffle_sync(block.cache_rows[distance // 32], key & 31)
                address = tiles.address_in_pool(array, row, head, column, byte)
                yield Row(address, (key < count) & (row >= 0))

        first_row = self.blocks.queries.key_row + block.first_key
        in_order = tiles.consecutive_rows(array, first_row, count, head, column)
        find = in_pages if block.cache_rows else in_order
        zero = ptx.opaque_zero(block.first_key)
        target.start_load(find, array.shape[2] - column, self.threads, zero)

    def read_scales(self, block: Block) -> list[Fragment]:
        """Those of an fp8 K and V, for the `lane_keys`."""
        keys = self.lane_keys(block.first_key)
        rows = block.cache_rows or [self.blocks.queries.key_row + x for x in keys]
        are_real = [
            self.blocks.is_loaded(x) & (row >= 0) for x, row in zip(keys, rows, strict=True)
        ]
        return [
            where_each(are_real, [scales.at(row, self.kv_head) for row in rows], 0.0)
            for scales in (self.inputs.k_scale, self.inputs.v_scale)
            if scales is not None
        ]

    def attend(
        self,
        state: Running,
        qk: Matrix,
        block: Block,
        scales: list[Fragment],
        product: Mma,
        v: Tile,
    ) -> Running:
        hook, adjust = self.inputs.hook, None
        if self.is_fp8:
            qk = self.times_columns(qk, scales[0])
        places, scalar = self.places(block), ScalarMath(fuses=not self.config.is_invariant)
        scores = [hook.apply(scalar, x, place) for x, place in zip(qk, places, strict=True)]
        rows = self.masked(scores, block)
        state = _raised(state, rows, hook.outer)
        rows = [
            [ptx.exp2(ptx.fma(x, hook.outer, -maximum)) for x in row]
            for row, maximum in zip(rows, state.maxima, strict=True)
        ]
        totals = [x + functools.reduce(add, row) for x, row in zip(state.totals, rows, strict=True)]
        p = [hook.dropped(x, place) for x, place in zip(_as_matrix(rows), places, strict=True)]
        if self.is_fp8:
            widening = Widening(v.dtype, product.dtype, blackwell=False)
            for_p, for_v = zip(*(SplitScale.of(x, widening) for x in scales[1]), strict=True)
            p = self.times_columns(p, list(for_p))
            if product.dtype is Float16:
                adjust = functools.partial(_times, ptx.pack(self.columns(list(for_v)), Float16))
        out = product.multiply(p, v, _as_matrix(state.out), adjust)
        return Running(state.maxima, totals, _by_rows(out))

    def columns(self, by_lane: Fragment) -> Fragment:
        """From a value for each of the `lane_keys`, those of this thread's columns."""
        first, offsets = wgmma.first_column(), wgmma.column_offsets(self.config.keys)
        return [cute.arch.shuffle_sync(by_lane[x // 32], first + x % 32) for x in offsets]

    def times_columns(self, matrix: Matrix, by_lane: Fragment) -> Matrix:
        factors = wgmma.on_both_rows(self.columns(by_lane))
        return [ScalarMath().multiply(fragment, factors) for fragment in matrix]

    def places(self, block: Block) -> list[Any]:
        """The `Place` of each of this thread's fragments, or None without mods."""
        hook, tile, size = self.inputs.hook, self.blocks.queries, self.config.keys
        if not hook.has_mods:
            return [None] * (self.config.warp_rows // SQUARE)
        offsets = wgmma.on_both_rows(wgmma.column_offsets(size))
        keys = indices(block.first_key + wgmma.first_column(), offsets, low_bits(size) & ~6)
        places = []
        for upper in self.own_rows()[::2]:
            if self.rows.heads is None:
                heads = indices(self.rows.first_head) * 2
                positions = indices(tile.position + upper, (0, 8), clear_bits=8)
            else:
                both, last = (upper, upper + 8), self.rows.end_head - 1
                heads = [indices(ptx.clamp(self.rows.head(x), 0, last))[0] for x in both]
                positions = [indices(tile.position + self.rows.query(x))[0] for x in both]
            halves = [wgmma.row_of(i) for i in range(len(keys))]
            heads, positions = [heads[i] for i in halves], [positions[i] for i in halves]
            places.append(hook.place(tile.sequence, heads, positions, keys))
        return places

    @cute.jit
    def masked(self, scores: Matrix, block: Block) -> list[Fragment]:
        """By rows, with -inf where a key is hidden."""
        rows = _by_rows(scores)
        if self.blocks.needs_mask(block.first_key) | block.is_partial:
            stay_in_branch(block.first_key)
            words = self.within_intervals(block)
            if const_expr(self.inputs.hook.mods.visible is not None):
                if block.is_partial:
                    words = list(map(and_, words, self.shown_by_mods(block)))
            rows = _where_bits(words, rows)
        return rows

    def within_intervals(self, block: Block) -> Fragment:
        """For each row, a bit for each of its entries."""
        intervals, words = self.inputs.intervals, []
        zero = ptx.opaque_zero(block.first_key)  # or the addresses would stay in registers
        keys = indices(
            block.first_key + wgmma.first_column(), wgmma.column_offsets(self.config.keys)
        )
        for row in self.own_rows():
            query = ptx.clamp(self.rows.query(row + zero), 0, intervals.shape[1] - 1)
            address = ptx.address_of(intervals, self.index + zero, query)
            start, end = ptx.load("global", address, Int32, 2)
            leaves = {KEY: keys, _START: [Term(start)], _END: [Term(end)]}
            bits = Bits(Emitter({}), leaves)
            words.append(bits.words(KEY < _END)[0] & ~bits.words(KEY < _START)[0])
        return words

    def shown_by_mods(self, block: Block) -> Fragment:
        visible = self.inputs.hook.mods.visible
        assert visible is not None
        return [word for place in self.places(block) for word in row_words(place, visible, KEY)]

    def write(
        self, array: cute.Tensor, row: Value, head: Value, out: Fragment, is_wanted: Value
    ) -> None:
        """One row of O, into this launch's slice of the columns of `array`."""
        column = self.inputs.first_column
        address, columns = tiles.address_in(array, row, head, column), array.shape[2] - column
        mma.write_row(address, array.element_type, out, columns, is_wanted, self.is_fp8)


@cute.jit
def _raised(state: Running, scores: list[Fragment], outer: Value) -> Running:
    """With maxima that keep the block's P in range. Most blocks leave them as they are."""
    tops = [functools.reduce(ptx.maximum, row) * outer for row in scores]
    if cute.arch.vote_any_sync(functools.reduce(or_, map(_is_too_low, state.maxima, tops))):
        state = _rescaled(state, [_across_lanes(ptx.maximum, top) for top in tops])
    return state


def _is_too_low(maximum: Value, top: Value) -> Value:
    return top > maximum + RESCALE_THRESHOLD


def _rescaled(state: Running, tops: Fragment) -> Running:
    pairs = list(zip(state.maxima, tops, strict=True))
    maxima = [ptx.where(_is_too_low(old, top), top, old) for old, top in pairs]
    factors = [ptx.exp2(old - new) for old, new in zip(state.maxima, maxima, strict=True)]
    out = [ScalarMath().multiply(*x) for x in zip(state.out, factors, strict=True)]
    return Running(maxima, ScalarMath().multiply(state.totals, factors), out)


def _across_lanes(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    pair = combine(value, cute.arch.shuffle_sync_bfly(value, 1))
    return combine(pair, cute.arch.shuffle_sync_bfly(pair, 2))


def _where_bits(words: Fragment, rows: list[Fragment]) -> list[Fragment]:
    return [where_bits([word], row, -math.inf) for word, row in zip(words, rows, strict=True)]


def _by_rows(matrix: Matrix) -> list[Fragment]:
    return [row for fragment in matrix for row in wgmma.split_rows(fragment)]


def _as_matrix(rows: list[Fragment]) -> Matrix:
    return [wgmma.join_rows(rows[i : i + 2]) for i in range(0, len(rows), 2)]


def _times(powers: Fragment, values: Value, group: int) -> Value:
    return ptx.asm("mul.rn.f16x2 $0, $1, $2;", values, powers[group], results=[Int32], pure=True)[0]
