"""The `sm80` decode kernels: the forward's main loop over a split of the keys, and the merge.

A CTA's rows are the queries of one tile times the query heads of one KV head, so K and V are read
once. It is as small as one warp, and an SM hides the loads by running many.
"""

from __future__ import annotations

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32

from jax_fa4._core.split_kv import ceil_div
from jax_fa4._core.tiles import KeyBlocks
from jax_fa4._kernels.common.block_list import BlockOrder
from jax_fa4._kernels.common.scheduler import read_query_tile
from jax_fa4._kernels.common.softmax import LOWEST, finish_row, read_sink
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm80 import mma
from jax_fa4._kernels.sm80.config import LEAST_SPLIT_KEYS, ForwardConfig
from jax_fa4._kernels.sm80.forward import Results
from jax_fa4._kernels.sm80.mainloop import Inputs, MainLoop, Rows

_MERGE_WARPS = 4
_MERGE_COLUMNS = 32  # for each warp. Eight lanes span them, and four such groups divide the splits


class Partials(NamedTuple):
    """The result of each split. Split `s` has the rows from `s` times those of q on."""

    out: cute.Tensor  # [splits * rows, heads, value dim]: the sum of 2 ** (logit - maximum) * value
    softmax: cute.Tensor  # [splits * rows, heads, 2]: the maximum, and the sum without the values
    splits: Int32


def launch(
    stream: CUstream, sm_count: Int32, *, config: ForwardConfig, cta_heads: Int32, **given: Value
) -> None:
    inputs = Inputs.take_from(given)
    partials = Partials(given["partial_out"], given["partial_softmax"], given["splits"])
    (tiles, tile_queries, _), heads, kv_heads = (
        inputs.intervals.shape,
        inputs.q.shape[1],
        inputs.k.shape[1],
    )
    # Neighbouring CTAs take the heads of the same keys, so together they read whole rows.
    attention_decode(inputs, partials, cta_heads, config).launch(
        grid=(tiles * kv_heads * ceil_div(heads // kv_heads, cta_heads), partials.splits, 1),
        block=(32 * config.warps, 1, 1),
        smem=config.shared_bytes,
        stream=stream,
        min_blocks_per_mp=8 // config.warps,
        preferred_smem_carveout=100,
    )
    results = Results(given["out"], given["lse"], given.get("sinks"))
    attention_merge(inputs, partials, results, config).launch(
        grid=(
            tiles * tile_queries * heads,
            ceil_div(config.value_width, _MERGE_WARPS * _MERGE_COLUMNS),
            1,
        ),
        block=(32 * _MERGE_WARPS, 1, 1),
        stream=stream,
    )


def _blocks_of(inputs: Inputs, config: ForwardConfig, index: Value) -> KeyBlocks:
    """All heads share one block list."""
    tile = read_query_tile(inputs.table, index, 0)
    return BlockOrder(inputs.block_words).blocks(index, 0, tile, config.keys)


def _split_size(blocks: KeyBlocks, splits: Value) -> Value:
    """In blocks. A short sequence leaves its last splits empty."""
    return cutlass.max(ceil_div(blocks.count, splits), LEAST_SPLIT_KEYS // blocks.size)


@cute.kernel
def attention_decode(
    inputs: Inputs, partials: Partials, cta_heads: Int32, config: Constexpr
) -> None:
    cta, split, _ = cute.arch.block_idx()
    kv_heads = inputs.k.shape[1]
    group = inputs.q.shape[1] // kv_heads
    parts = ceil_div(group, cta_heads)
    index, first_head = cta // parts // kv_heads, cta // parts % kv_heads * group
    rows = Rows(first_head + cta % parts * cta_heads, first_head + group, cta_heads)
    loop = MainLoop(inputs, config, index, _blocks_of(inputs, config, index), rows)
    size, count = _split_size(loop.blocks, partials.splits), loop.blocks.count
    if split * size < count:
        _attend(loop, partials, split, split * size, cutlass.min(split * size + size, count))


def _attend(loop: MainLoop, partials: Partials, split: Value, first: Value, end: Value) -> None:
    tile, rows = loop.blocks.queries, loop.rows
    first_row = split * loop.inputs.q.shape[0] + tile.row
    for row, maximum, total, out in zip(loop.own_rows(), *loop.run(first, end), strict=True):
        at, is_real = (first_row + rows.query(row), rows.head(row)), rows.is_within(row, tile.rows)
        loop.write(partials.out, *at, out, is_real)
        address, writes = ptx.address_of(partials.softmax, *at), is_real & (ptx.lane() & 3 == 0)
        ptx.asm("@$3 st.global.v2.f32 [$0], {$1, $2};", address, maximum, total, writes)


@cute.kernel
def attention_merge(
    inputs: Inputs, partials: Partials, results: Results, config: Constexpr
) -> None:
    """A CTA takes one query and head. Its order of additions is fixed."""
    (rows, heads, value_dim), tile_queries = results.out.shape, inputs.intervals.shape[1]
    cta, part, _ = cute.arch.block_idx()
    index, query, head = cta // heads // tile_queries, cta // heads % tile_queries, cta % heads
    blocks, lane = _blocks_of(inputs, config, index), ptx.lane()
    row, is_real = blocks.queries.row + query, query < blocks.queries.rows
    splits = ptx.where(is_real, ceil_div(blocks.count, _split_size(blocks, partials.splits)), 0)
    within = (part * _MERGE_WARPS + ptx.warp()) * _MERGE_COLUMNS + 4 * (lane & 7)
    column = inputs.first_column + within
    has_columns = (within < config.value_width) & (column < value_dim)

    maximum = Float32(LOWEST)
    for split in cutlass.range(lane, splits, 32, unroll=4):
        maximum = ptx.maximum(maximum, partials.softmax[split * rows + row, head, 0])
    for distance in (1, 2, 4, 8, 16):
        maximum = ptx.maximum(maximum, cute.arch.shuffle_sync_bfly(maximum, distance))
    sums = [Float32(0.0)] * 5
    for split in cutlass.range(lane >> 3, ptx.where(has_columns, splits, 0), 4, unroll=8):
        sums = _plus_partial(sums, partials, (split * rows + row, head, column), maximum)
    for distance in (8, 16):
        sums = [x + cute.arch.shuffle_sync_bfly(x, distance) for x in sums]

    if has_columns & (lane < 8) & (query < blocks.queries.slot_rows):
        sink = read_sink(results.sinks, row, head)
        normaliser, lse, has_keys = finish_row(maximum, sums[0], sink, is_real)
        factor = inputs.hook.after_dropout(normaliser)
        out = [ptx.where(has_keys, x * factor, 0.0) for x in sums[1:]]
        address = ptx.address_of(results.out, row, head, column)
        mma.write_run(address, results.out.element_type, out, True)
        if within == 0:
            results.lse[row, head] = lse


def _plus_partial(sums: Fragment, partials: Partials, at: tuple, maximum: Value) -> Fragment:
    """`sums` are the total, and four columns of the output."""
    top, total = ptx.load("global.nc", ptx.address_of(partials.softmax, *at[:2]), Float32, 2)
    out = ptx.load("global.nc", ptx.address_of(partials.out, *at), Float32, 4)
    factor = ptx.exp2(top - maximum)
    return [ptx.fma(x, factor, y) for x, y in zip([total, *out], sums, strict=True)]
