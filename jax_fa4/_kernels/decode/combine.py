"""The combine kernel: merges each query's partial results, adds the sink, and writes the output.

It leaves out a tile whose keys are all in one split: that split's CTAs have written its results.

An output here is 128 dims of one query and head. With many queries each has few partials, and a
warp, or a quarter of one, takes an output. With few, each may have hundreds, and all the warps of a
CTA divide them. The order of the additions is fixed, so the result repeats bit for bit. With
segments it is also the same in any batch: one thread folds them from first to last.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, const_expr, cute

from jax_fa4._core import split_kv
from jax_fa4._core.tiles import QueryTile
from jax_fa4._kernels.common.softmax import LOWEST, finish_row, read_sink
from jax_fa4._kernels.decode.segments import Fold
from jax_fa4._kernels.decode.splits import Partials, SplitPlan
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory

_WARPS = 8
_CTAS_PER_SM = 3  # whose registers fit
_OUTPUT_DIMS = 128
_VECTOR = 4  # dims in one load of a thread
_PARTIAL_BYTES = 32  # of shared memory, for one thread's `_Partial`


class _Shape(NamedTuple):
    """What a thread has in flight. Memory's latency is most of this kernel's time."""

    lanes: int  # that share an output
    partials: int


_DEEP, _WIDE = _Shape(lanes=32, partials=8), _Shape(lanes=8, partials=4)


class _Place(NamedTuple):
    """A thread's part of a row of partials or results."""

    head: Value
    dims: list[Value]  # the first of each vector


class Results(NamedTuple):
    out: cute.Tensor
    lse: cute.Tensor
    sinks: cute.Tensor | None

    @classmethod
    def take_from(cls, given: dict[str, Value]) -> Results:
        return cls(given["out"], given["lse"], given.get("sinks"))


class _Partial(NamedTuple):
    """A result over some of the keys, as `Partials` describes it."""

    maximum: Value
    total: Value
    out: Fragment

    @classmethod
    def empty(cls, place: _Place) -> _Partial:
        return cls(Float32(LOWEST), Float32(0.0), [Float32(0.0)] * (_VECTOR * len(place.dims)))

    @classmethod
    def load(cls, partials: Partials, row: Value, place: _Place) -> _Partial:
        """For vectors past the head dim, it loads the first again."""
        softmax = ptx.load("global", ptx.address_of(partials.softmax, row, place.head), Float32, 2)
        own, *others = place.dims
        first = ptx.address_of(partials.out, row, place.head, own)
        later = (first + ptx.where(x < partials.out.shape[2], 4 * (x - own), 0) for x in others)
        out = [x for at in (first, *later) for x in ptx.load("global", at, Float32, _VECTOR)]
        return cls(softmax[0], softmax[1], out)

    @classmethod
    def load_shared(cls, address: Value) -> _Partial:
        maximum, total = ptx.load("shared", address + 4 * _VECTOR, Float32, 2)
        return cls(maximum, total, ptx.load("shared", address, Float32, _VECTOR))

    def followed_by(self, later: _Partial, exists: Value) -> _Partial:
        later = _Partial(
            ptx.where(exists, later.maximum, LOWEST),
            ptx.where(exists, later.total, 0.0),
            [ptx.where(exists, x, 0.0) for x in later.out],
        )
        fold = Fold.of(self.maximum, later.maximum)
        out = list(map(fold.join, self.out, later.out))
        return _Partial(fold.maximum, fold.join(self.total, later.total), out)

    def store_shared(self, address: Value) -> None:
        ptx.store("shared", address, self.out)
        ptx.store("shared", address + 4 * _VECTOR, [self.maximum, self.total])


def _merge(parts: list[_Partial], count: Value) -> _Partial:
    """Merges the first `count` parts. Any others must repeat one of those."""
    maximum = functools.reduce(ptx.maximum, (part.maximum for part in parts))
    factors = [ptx.exp2(part.maximum - maximum) for part in parts]
    factors = [ptx.where(Int32(i) < count, factor, 0.0) for i, factor in enumerate(factors)]
    total, *out = (
        sum(x * factor for x, factor in zip(values, factors, strict=True))
        for values in zip(*((part.total, *part.out) for part in parts), strict=True)
    )
    return _Partial(maximum, total, out)


@cute.jit
def launch(
    stream: CUstream, sm_count: Int32, plan: SplitPlan, partials: Partials, results: Results
) -> None:
    # A CTA for each output saves rounds of loads, but a further wave of CTAs takes as long as one.
    waves = split_kv.ceil_div(math.prod(_outputs(plan, results)), _CTAS_PER_SM * sm_count)
    rounds = split_kv.ceil_div(plan.splits, _DEEP.partials * plan.tiles)
    if (waves > _WARPS) & (rounds == 1):
        _start(stream, plan, partials, results, Int32(1), _WIDE)
    else:
        is_divided = (rounds > waves) & (plan.segments is None)
        _start(stream, plan, partials, results, ptx.where(is_divided, _WARPS, 1), _DEEP)


def _outputs(plan: SplitPlan, results: Results) -> tuple[Value, Value]:
    """Queries times heads, and the outputs in each."""
    _, heads, value_dim = results.out.shape
    return plan.tiles * plan.tile_queries * heads, split_kv.ceil_div(value_dim, _OUTPUT_DIMS)


def _start(
    stream: CUstream,
    plan: SplitPlan,
    partials: Partials,
    results: Results,
    warps_per_output: Int32,
    shape: _Shape,
) -> None:
    (outputs, parts), threads = _outputs(plan, results), 32 * _WARPS
    attention_combine(plan, partials, results, warps_per_output, shape).launch(
        grid=(split_kv.ceil_div(outputs, threads // shape.lanes // warps_per_output), parts, 1),
        block=(threads, 1, 1),
        smem=threads * _PARTIAL_BYTES,
        stream=stream,
        use_pdl=True,  # it starts, and reads the plan, as the first decode CTAs finish
    )


@cute.kernel
def attention_combine(
    plan: SplitPlan, partials: Partials, results: Results, warps_per_output: Int32, shape: Constexpr
) -> None:
    block_keys = plan.config.value.keys
    rows, heads, value_dim = results.out.shape
    (block, part, _), thread = cute.arch.block_idx(), cute.arch.thread_idx()[0]
    is_one_warp = warps_per_output == 1
    output = ptx.where(
        is_one_warp, block * (32 * _WARPS // shape.lanes) + thread // shape.lanes, block
    )
    warp = ptx.where(is_one_warp, 0, ptx.warp())
    query, index = output // heads % plan.tile_queries, output // heads // plan.tile_queries
    first_dim = part * _OUTPUT_DIMS + thread % shape.lanes * _VECTOR
    dims = [first_dim + x for x in range(0, _OUTPUT_DIMS, shape.lanes * _VECTOR)]
    place = _Place(output % heads, dims)
    if index < plan.tiles:
        tile = plan.tile(index)
        blocks = plan.block_count(tile, block_keys)
        split_cost = split_kv.split_cost(plan.total_cost(), plan.splits)
        first_split, last_split = split_kv.splits_of_tile(plan.cost_ends[index], blocks, split_cost)
        spare = _Spare(partials, plan, rows + query, place, shape.partials)
        has_keys = (query < tile.rows) & (blocks > 0)
        is_left = ~(has_keys & (first_split == last_split) & (plan.segments is None))
        cute.arch.griddepcontrol_wait()

        merged = _Partial.empty(place)
        if has_keys & is_left & (first_dim < value_dim):
            if warp == 0:
                merged = _Partial.load(partials, tile.row + query, place)
            if const_expr(plan.segments is None):
                split = first_split + 1 + warp * shape.partials
                while split <= last_split:
                    merged = _merge(
                        [merged, *spare.load(split, last_split)], last_split - split + 2
                    )
                    split += warps_per_output * shape.partials
            else:
                left = plan.cost_ends[index] - (first_split + 1) * split_cost
                key = tile.start + ptx.clamp(blocks - left, 0, blocks) * block_keys
                merged = _fold_segments(
                    merged, spare, (index, first_split), tile, plan.cut(tile, key)
                )
        if const_expr(shape is _DEEP):
            if warps_per_output > 1:
                merged = _merge_warps(merged)
        if (query < tile.slot_rows) & is_left & (warp == 0):
            _write(results, merged, tile.row + query, place, query < tile.rows)


@dataclass(frozen=True)
class _Spare:
    """A thread's part of the partials after a tile's first."""

    partials: Partials
    plan: SplitPlan
    first_row: Value
    place: _Place
    at_once: int

    def load(self, first: Value, last: Value) -> list[_Partial]:
        """Those of the splits from `first` on. Past `last` it loads that one again."""
        splits = [ptx.clamp(first + i, 0, last) for i in range(self.at_once)]
        rows = [split_kv.spare_row(self.first_row, x, self.plan.tile_queries) for x in splits]
        return [_Partial.load(self.partials, row, self.place) for row in rows]


@cute.jit
def _fold_segments(
    merged: _Partial, spare: Constexpr, owner: tuple[Value, Value], tile: QueryTile, key: Value
) -> _Partial:
    """With the segments from `key` on, which the tile's first split has left to others."""
    plan = spare.plan
    last = plan.segment_set(*owner, tile.end - 1)
    while key < tile.end:
        first = plan.segment_set(*owner, key)
        merged = _fold(merged, spare.load(first, last), last - first)
        key += spare.at_once * plan.segment_keys
    # An empty segment turns -0 into 0, so every result ends with one.
    return merged.followed_by(merged, Boolean(False))


def _fold(merged: _Partial, parts: list[_Partial], last: Value) -> _Partial:
    for i, part in enumerate(parts):
        merged = merged.followed_by(part, last >= i)
    return merged


def _merge_warps(mine: _Partial) -> _Partial:
    first = SharedMemory.of_kernel().base + ptx.lane() * _PARTIAL_BYTES
    mine.store_shared(first + ptx.warp() * (32 * _PARTIAL_BYTES))
    cute.arch.sync_threads()
    return _merge(
        [_Partial.load_shared(first + warp * 32 * _PARTIAL_BYTES) for warp in range(_WARPS)], _WARPS
    )


@cute.jit
def _write(results: Results, merged: _Partial, row: Value, place: _Place, is_real: Value) -> None:
    sink = read_sink(results.sinks, row, place.head)
    normaliser, lse, has_keys = finish_row(merged.maximum, merged.total, sink, is_real)
    out = [ptx.where(has_keys, x * normaliser, 0.0) for x in merged.out]
    words = ptx.pack(out, results.out.element_type)
    for i in cutlass.range_constexpr(len(place.dims)):
        if place.dims[i] < results.out.shape[2]:
            address = ptx.address_of(results.out, row, place.head, place.dims[i])
            ptx.store("global", address, words[2 * i : 2 * i + 2])
    if place.dims[0] == 0:
        results.lse[row, place.head] = lse
