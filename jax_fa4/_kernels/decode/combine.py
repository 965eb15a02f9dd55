"""The combine kernel: merges each query's partial results, adds the sink, and writes the output.

An output here is 128 dims of one query and head. With many queries each has few partials, and one
warp takes an output. With few, each may have hundreds, and all the warps of a CTA divide them. The
order of the additions is fixed, so the result repeats bit for bit. With segments it is also the
same in any batch: one warp folds them from first to last.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, const_expr, cute

from jax_fa4._core import split_kv
from jax_fa4._core.split_kv import SEGMENT_KEYS
from jax_fa4._core.tiles import QueryTile
from jax_fa4._kernels.common.softmax import LOWEST, finish_row, read_sink
from jax_fa4._kernels.decode.segments import Fold
from jax_fa4._kernels.decode.splits import Partials, SplitPlan
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory

_WARPS = 8
_CTAS_PER_SM = 3  # whose registers fit
_WIDTH = 4  # dims in one load of a thread
_AT_ONCE = 8  # partials whose loads a thread has in flight together
_PARTIAL_BYTES = 32  # of shared memory, for one thread's `_Partial`


class Results(NamedTuple):
    out: cute.Tensor
    lse: cute.Tensor
    sinks: cute.Tensor | None


class _Partial(NamedTuple):
    """A result over some of the keys, as `Partials` describes it."""

    maximum: Value
    total: Value
    out: Fragment

    @classmethod
    def empty(cls) -> _Partial:
        return cls(Float32(LOWEST), Float32(0.0), [Float32(0.0)] * _WIDTH)

    @classmethod
    def load(cls, partials: Partials, row: Value, head: Value, dim: Value) -> _Partial:
        softmax = ptx.load("global", ptx.address_of(partials.softmax, row, head), Float32, 2)
        out = ptx.load("global", ptx.address_of(partials.out, row, head, dim), Float32, _WIDTH)
        return cls(softmax[0], softmax[1], out)

    @classmethod
    def load_shared(cls, address: Value) -> _Partial:
        maximum, total = ptx.load("shared", address + 4 * _WIDTH, Float32, 2)
        return cls(maximum, total, ptx.load("shared", address, Float32, _WIDTH))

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
        ptx.store("shared", address + 4 * _WIDTH, [self.maximum, self.total])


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


def launch(
    stream: CUstream,
    sm_count: Int32,
    plan: SplitPlan,
    partials: Partials,
    results: Results,
    block_keys: int,
) -> None:
    _, heads, value_dim = results.out.shape
    outputs = plan.tiles * plan.tile_queries * heads
    parts = split_kv.ceil_div(value_dim, 32 * _WIDTH)
    # A CTA for each output saves rounds of loads, but a further wave of CTAs takes as long as one.
    waves = split_kv.ceil_div(outputs * parts, _CTAS_PER_SM * sm_count)
    rounds = split_kv.ceil_div(plan.splits, _AT_ONCE * plan.tiles)
    warps_per_output = ptx.where(rounds > waves, _WARPS, 1)
    if plan.segments is not None:
        warps_per_output = Int32(1)
    attention_combine(plan, partials, results, warps_per_output, block_keys).launch(
        grid=(split_kv.ceil_div(outputs, _WARPS // warps_per_output), parts, 1),
        block=(32 * _WARPS, 1, 1),
        smem=32 * _WARPS * _PARTIAL_BYTES,
        stream=stream,
        use_pdl=True,  # it starts, and reads the plan, as the first decode CTAs finish
    )


@cute.kernel
def attention_combine(
    plan: SplitPlan,
    partials: Partials,
    results: Results,
    warps_per_output: Int32,
    block_keys: Constexpr,
) -> None:
    rows, heads, value_dim = results.out.shape
    block, part, _ = cute.arch.block_idx()
    is_one_warp = warps_per_output == 1
    output = ptx.where(is_one_warp, block * _WARPS + ptx.warp(), block)
    warp = ptx.where(is_one_warp, 0, ptx.warp())
    head, query = output % heads, output // heads % plan.tile_queries
    index = output // heads // plan.tile_queries
    dim = (32 * part + ptx.lane()) * _WIDTH
    if index < plan.tiles:
        tile = plan.tile(index)
        blocks = plan.block_count(tile, block_keys)
        split_cost = split_kv.split_cost(plan.total_cost(), plan.splits)
        first_split, last_split = split_kv.splits_of_tile(plan.cost_ends[index], blocks, split_cost)
        cute.arch.griddepcontrol_wait()

        merged = _Partial.empty()
        if (query < tile.rows) & (blocks > 0) & (dim < value_dim):
            if warp == 0:
                merged = _Partial.load(partials, tile.row + query, head, dim)
            spare = rows + query, head, dim
            if const_expr(plan.segments is None):
                split = first_split + 1 + warp * _AT_ONCE
                while split <= last_split:
                    more = _load_several(partials, plan, spare, split, last_split)
                    merged = _merge([merged, *more], last_split - split + 2)
                    split += warps_per_output * _AT_ONCE
            else:
                left = plan.cost_ends[index] - (first_split + 1) * split_cost
                key = tile.start + ptx.clamp(blocks - left, 0, blocks) * block_keys
                merged = _fold_segments(
                    merged, partials, plan, spare, (index, first_split), tile, plan.cut(tile, key)
                )
        if warps_per_output > 1:
            merged = _merge_warps(merged)
        if (query < tile.slot_rows) & (dim < value_dim) & (warp == 0):
            _write(results, merged, (tile.row + query, head, dim), query < tile.rows)


@cute.jit
def _fold_segments(
    merged: _Partial,
    partials: Partials,
    plan: SplitPlan,
    coordinates: tuple[Value, Value, Value],
    owner: tuple[Value, Value],
    tile: QueryTile,
    key: Value,
) -> _Partial:
    """With the segments from `key` on, which the tile's first split has left to others."""
    last = plan.segment_set(*owner, tile.end - 1)
    while key < tile.end:
        first = plan.segment_set(*owner, key)
        merged = _fold(
            merged, _load_several(partials, plan, coordinates, first, last), last - first
        )
        key += _AT_ONCE * SEGMENT_KEYS
    # An empty segment turns -0 into 0, so every result ends with one.
    return merged.followed_by(merged, Boolean(False))


def _fold(merged: _Partial, parts: list[_Partial], last: Value) -> _Partial:
    for i, part in enumerate(parts):
        merged = merged.followed_by(part, last >= i)
    return merged


def _load_several(
    partials: Partials,
    plan: SplitPlan,
    coordinates: tuple[Value, Value, Value],
    first: Value,
    last: Value,
) -> list[_Partial]:
    """The partials of the splits from `first` on. Past `last` it loads that one again."""
    first_row, head, dim = coordinates
    splits = [ptx.clamp(first + i, 0, last) for i in range(_AT_ONCE)]
    rows = [split_kv.spare_row(first_row, split, plan.tile_queries) for split in splits]
    return [_Partial.load(partials, row, head, dim) for row in rows]


def _merge_warps(mine: _Partial) -> _Partial:
    first = SharedMemory.of_kernel().base + ptx.lane() * _PARTIAL_BYTES
    mine.store_shared(first + ptx.warp() * (32 * _PARTIAL_BYTES))
    cute.arch.sync_threads()
    return _merge(
        [_Partial.load_shared(first + warp * 32 * _PARTIAL_BYTES) for warp in range(_WARPS)], _WARPS
    )


@cute.jit
def _write(
    results: Results, merged: _Partial, coordinates: tuple[Value, Value, Int32], is_real: Value
) -> None:
    row, head, dim = coordinates
    sink = read_sink(results.sinks, row, head)
    normaliser, lse, has_keys = finish_row(merged.maximum, merged.total, sink, is_real)
    out = [ptx.where(has_keys, x * normaliser, 0.0) for x in merged.out]
    words = ptx.pack(out, results.out.element_type)
    ptx.store("global", ptx.address_of(results.out, *coordinates), words)
    if dim == 0:
        results.lse[row, head] = lse
