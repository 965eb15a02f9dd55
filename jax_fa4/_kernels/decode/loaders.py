"""The warps that stream a split's keys, values and scales into shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Int64, const_expr, cute

from jax_fa4._core.tiles import KeyBlocks
from jax_fa4._kernels.common.fp8_blocks import Scales
from jax_fa4._kernels.common.kv_source import KeyRows
from jax_fa4._kernels.common.pool import PoolScales
from jax_fa4._kernels.decode.splits import Split
from jax_fa4._kernels.decode.storage import WORD_BYTES, Storage
from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile

_CHUNK_BYTES = 16
_ROW_LANES = 8  # that copy one panel of a row together: a line of the L2 cache


@cute.jit
def load_blocks(
    split: Split,
    key_rows: KeyRows,
    array: tma.Rows | cute.Tensor,
    head: Value,
    pipeline: Pipeline,
    stages: SharedTile,
) -> None:
    """A tensor is gathered row by row."""
    producer = pipeline.producer()
    partial = split.first()
    while partial.exists:
        blocks = split.key_blocks(partial)
        cursor = blocks.start
        while blocks.includes(cursor):
            first_key = blocks.at(cursor).first_key
            if const_expr(isinstance(array, tma.Rows)):
                rows = key_rows.box_starts(partial.tile, first_key, stages.rows)
                stage = producer.wait()
                full, keys = pipeline.full(stage), blocks.keys_to_load(first_key)
                full.arrive_expecting(stages.size)
                key_rows.copy(array, stages[stage], rows, keys, head, full)
            else:
                rows = _rows_by_lane(key_rows, blocks, first_key)
                stage = producer.wait()
                _gather(array, head, rows, stages[stage])
                _arrive_when_copied(pipeline.full(stage))
            cursor = blocks.after(cursor)
        partial = split.after(partial)
    if const_expr(not isinstance(array, tma.Rows)):
        ptx.asm("cp.async.wait_all;")


def _rows_by_lane(key_rows: KeyRows, blocks: KeyBlocks, first_key: Value) -> list[Value]:
    """For each 32 keys of a block, this lane's row of the pool. A negative one reads as zeros."""
    keys = (first_key + first + ptx.lane() for first in range(0, blocks.size, 32))
    return [ptx.where(blocks.is_loaded(x), key_rows.row_of(blocks.queries, x), -1) for x in keys]


@cute.jit
def _gather(array: cute.Tensor, head: Value, rows: list[Value], block: SharedTile) -> None:
    for part in cutlass.range_constexpr(len(rows)):
        for first in cutlass.range(0, 32, 32 // _ROW_LANES, unroll=4):
            key = first + ptx.lane() // _ROW_LANES
            _copy_row(array, cute.arch.shuffle_sync(rows[part], key), head, block, 32 * part + key)


def _copy_row(array: cute.Tensor, row: Value, head: Value, block: SharedTile, key: Value) -> None:
    """This lane's chunk of each panel. Columns past the head dim become zeros."""
    chunk, row_bytes = ptx.lane() % _ROW_LANES, array.shape[2] * block.dtype.width // 8
    source = ptx.address_of(array, ptx.where(row < 0, 0, row), head) + Int64(chunk * _CHUNK_BYTES)
    target, left = block.chunk_address(key, chunk), row_bytes - chunk * _CHUNK_BYTES
    for panel in range(block.panels):
        offset = panel * _ROW_LANES * _CHUNK_BYTES
        size = ptx.where((row >= 0) & (offset < left), _CHUNK_BYTES, 0)
        copy = f"cp.async.cg.shared.global [$0], [$1], {_CHUNK_BYTES}, $2;"
        ptx.asm(copy, target + panel * block.panel_bytes, source + offset, size)


def _arrive_when_copied(full: Barrier) -> None:
    ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", full.address)


@cute.jit
def load_scales(
    split: Split,
    key_rows: KeyRows,
    scales: Sequence[Scales | PoolScales],
    head: Value,
    storage: Storage,
) -> None:
    """One head's scales are strided words, which TMA cannot gather."""
    producer = storage.scale_pipeline.producer()
    partial = split.first()
    while partial.exists:
        blocks = split.key_blocks(partial)
        cursor = blocks.start
        while blocks.includes(cursor):
            first_key = blocks.at(cursor).first_key
            sources = _scale_sources(key_rows, scales, head, blocks, first_key)
            stage = producer.wait()
            _copy_scales(storage, stage, sources, storage.scale_pipeline.full(stage))
            cursor = blocks.after(cursor)
        partial = split.after(partial)
    ptx.asm("cp.async.wait_all;")


class _Source(NamedTuple):
    key: Value  # within the block
    size: Value  # 0 past the tile's last key, which reads nothing and writes a zero
    addresses: list[Value]


def _scale_sources(
    key_rows: KeyRows,
    scales: Sequence[Scales | PoolScales],
    head: Value,
    blocks: KeyBlocks,
    first_key: Value,
) -> list[_Source]:
    sources = []
    for key in (first + ptx.lane() for first in range(0, blocks.size, 32)):
        is_loaded = blocks.is_loaded(first_key + key)
        row = key_rows.row_of(blocks.queries, first_key + key)
        is_real = key_rows.holds(is_loaded, row)
        addresses = [scale.address(row, head) for scale in scales]
        sources.append(_Source(key, ptx.where(is_real, WORD_BYTES, 0), addresses))
    return sources


def _copy_scales(storage: Storage, stage: Value, sources: list[_Source], full: Barrier) -> None:
    copy = f"cp.async.ca.shared.global [$0], [$1], {WORD_BYTES}, $2;"
    for key, size, addresses in sources:
        for which, address in enumerate(addresses):
            ptx.asm(copy, storage.scale_address(stage, key) + which * WORD_BYTES, address, size)
    _arrive_when_copied(full)
