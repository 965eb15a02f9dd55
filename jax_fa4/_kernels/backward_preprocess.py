"""The small kernel before either backward: row statistics, and all that must start at zero.

A CTA takes one query tile and head. `statistics[tile, head]` is two vectors as long as the tile:
lse in base 2, then delta, which is `rowsum(out * dout) - dlse`. A row without keys gets +inf and 0,
which make its P and dS zero whatever its padding held. The main kernel writes dQ for the real rows
of tiles that see some key, and this one zeroes the rest.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float16, Float32, Int32, Int64, Numeric, const_expr

from jax_fa4._core.mods import LARGEST_LSE
from jax_fa4._core.tiles import P_EXPONENT, QueryTile
from jax_fa4._kernels.common.scheduler import read_query_tile
from jax_fa4._kernels.common.softmax import LOG2_E
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

_ROW_LANES = 8  # each reads 16 bytes at a time
_LARGE_TILE = 128 * 192  # elements, which the registers of 128 threads cannot hold twice


class Arrays(NamedTuple):
    out: cute.Tensor
    dout: cute.Tensor
    lse: cute.Tensor
    dlse: Any  # a tensor like `lse`, or None
    query_table: cute.Tensor
    intervals: cute.Tensor
    statistics: cute.Tensor  # float32 [query tiles, heads, 2, tile rows]
    dout_squares: Any  # with float16, `rowsum(dout * dout)` as [query tiles, heads, tile rows]
    dq: cute.Tensor
    counters: tuple[cute.Tensor, ...]  # to be zeroed
    dkv_semaphores: cute.Tensor
    dkv_accum: cute.Tensor
    dkv_is_zeroed: Int32  # 1 if this kernel is the first contributor to `dkv_accum`, or 0


def launch(
    stream: CUstream,
    sm_count: Int32,
    *,
    tile_rows: int,
    value_width: int,
    has_mods: bool,
    counter: cute.Tensor,
    dq_semaphores: cute.Tensor,
    **others: Any,
) -> None:
    arrays = Arrays(counters=(counter, dq_semaphores), **others)
    tiles, heads = arrays.statistics.shape[:2]
    backward_preprocess(arrays, tile_rows, value_width, has_mods).launch(
        grid=(tiles * heads, 1, 1), block=(_threads(tile_rows, value_width), 1, 1), stream=stream
    )


@cute.kernel
def backward_preprocess(
    arrays: Arrays, tile_rows: Constexpr, value_width: Constexpr, has_mods: Constexpr
) -> None:
    thread, ctas = cute.arch.thread_idx()[0], cute.arch.grid_dim()[0]
    # In reverse, so that the rows that the main kernel reads first are the last to enter L2.
    cta = ctas - 1 - cute.arch.block_idx()[0]
    heads = arrays.statistics.shape[1]
    index, head = cta // heads, cta % heads
    tile = read_query_tile(arrays.query_table, index, head)

    threads = _threads(tile_rows, value_width)
    rows_at_once = threads // _ROW_LANES
    rows = _rows_of(thread, tile_rows, rows_at_once)
    loaded = _load_rows(arrays, tile, head, rows, value_width)
    # Eight lanes work on the same rows, and each has all their sums. The nth writes the nth row.
    row_lane = thread % _ROW_LANES
    row = thread // _ROW_LANES + row_lane * rows_at_once
    # All loads start before the first is used, since a CTA spends its time waiting for them.
    is_real = row < tile.rows
    keys_end = _load_or_zero(arrays.intervals, (index, row, 1), is_real)
    lse = _load_or_zero(arrays.lse, (tile.row + row, head), is_real)
    if const_expr(arrays.dlse is not None):
        dlse = _load_or_zero(arrays.dlse, (tile.row + row, head), is_real)

    dtype = arrays.out.element_type
    if const_expr(dtype is Float16):
        squares = _pick([_row_dot(dout, dout, dtype) for _, dout in loaded], row_lane)
    delta = _pick([_row_dot(out, dout, dtype) for out, dout in loaded], row_lane)
    if const_expr(arrays.dlse is not None):
        delta -= dlse
    has_keys, lse_log2 = keys_end > 0, lse * LOG2_E
    if const_expr(has_mods):  # they may have masked all of the row's keys
        has_keys &= ~((lse < -LARGEST_LSE) | (lse > LARGEST_LSE))
    if const_expr(dtype is Float16):
        lse_log2 -= P_EXPONENT
    if row < tile_rows:
        arrays.statistics[index, head, 0, row] = ptx.where(has_keys, lse_log2, math.inf)
        arrays.statistics[index, head, 1, row] = ptx.where(has_keys, delta, 0.0)
        if const_expr(dtype is Float16):
            arrays.dout_squares[index, head, row] = squares

    vector = 128 // dtype.width
    first_zero = ptx.where(tile.end > 0, tile.rows, 0)
    for padding in range(first_zero + thread // _ROW_LANES, tile.slot_rows, rows_at_once):
        for column in range(vector * row_lane, arrays.dq.shape[2], vector * _ROW_LANES):
            ptx.store(
                "global", ptx.address_of(arrays.dq, tile.row + padding, head, column), [0] * 4
            )

    for counters in arrays.counters:
        _fill(counters, [Int32(0)], threads)
    _fill(arrays.dkv_semaphores, [arrays.dkv_is_zeroed], threads)
    if arrays.dkv_is_zeroed != 0:
        _fill(arrays.dkv_accum, [Float32(0.0)] * 4, threads)


@cute.jit
def _fill(array: cute.Tensor, vector: Fragment, threads: Constexpr) -> None:
    """The whole grid repeats `vector` through an array of 32-bit elements."""
    first = cute.arch.block_idx()[0] * threads + cute.arch.thread_idx()[0]
    for i in range(first, cute.size(array) // len(vector), cute.arch.grid_dim()[0] * threads):
        ptx.store("global", ptx.address_of(array) + 4 * len(vector) * Int64(i), vector)


def _threads(tile_rows: int, value_width: int) -> int:
    return 256 if tile_rows * value_width >= _LARGE_TILE else 128


def _rows_of(thread: Value, tile_rows: int, rows_at_once: int) -> list[Value]:
    assert tile_rows % rows_at_once == 0 and tile_rows <= rows_at_once * _ROW_LANES
    return [first + thread // _ROW_LANES for first in range(0, tile_rows, rows_at_once)]


def _load_rows(
    arrays: Arrays, tile: QueryTile, head: Value, rows: list[Value], width: int
) -> list[tuple[Fragment, Fragment]]:
    """This lane's part of `out` and `dout` in each of `rows`, all in flight at once."""
    vector, lane = 128 // arrays.out.element_type.width, ptx.lane() % _ROW_LANES
    columns = [first + vector * lane for first in range(0, width, vector * _ROW_LANES)]

    def read(array: cute.Tensor, row: Value) -> Fragment:
        text = f"@$5 ld.global.nc.v4.b32 {ptx.operands(0, 4)}, [$4];"
        words = []
        for column in columns:
            wanted = (row < tile.rows) & (column < array.shape[2])
            address = ptx.address_of(array, tile.row + row, head, column)
            words += ptx.asm(text, address, wanted, updated=[Int32(0)] * 4)
        return words

    return [(read(arrays.out, row), read(arrays.dout, row)) for row in rows]


def _load_or_zero(array: cute.Tensor, index: tuple[Value, ...], wanted: Value) -> Value:
    address, zero = ptx.address_of(array, *index), array.element_type(0)
    return ptx.asm("@$2 ld.global.nc.b32 $0, [$1];", address, wanted, updated=[zero])[0]


def _row_dot(left: Fragment, right: Fragment, dtype: type[Numeric]) -> Value:
    """The dot product of two rows, in each of the lanes that hold them."""
    total = Float32(0.0)
    for x, y in zip(_values(left, dtype), _values(right, dtype), strict=True):
        total = ptx.fma(x, y, total)
    for distance in (1, 2, 4):
        total += cute.arch.shuffle_sync_bfly(total, distance)
    return total


def _values(words: Fragment, dtype: type[Numeric]) -> Fragment:
    return [x.bitcast(Float32) for x in words] if dtype is Float32 else ptx.unpack(words, dtype)


def _pick(values: list[Value], index: Value) -> Value:
    picked = values[0]
    for i, value in enumerate(values[1:], 1):
        picked = ptx.where(index == i, value, picked)
    return picked
