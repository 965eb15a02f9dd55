"""The warps that stream a split's keys, values and scales into shared memory."""

from __future__ import annotations

from typing import NamedTuple

from cutlass import cute

from jax_fa4._core.tiles import KeyBlocks
from jax_fa4._kernels.common.fp8_blocks import Scales
from jax_fa4._kernels.common.kv_source import KeyRows
from jax_fa4._kernels.decode.splits import Split
from jax_fa4._kernels.decode.storage import WORD_BYTES, Storage
from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile


@cute.jit
def load_blocks(
    split: Split,
    key_rows: KeyRows,
    array: tma.Rows,
    head: Value,
    pipeline: Pipeline,
    stages: SharedTile,
) -> None:
    producer = pipeline.producer()
    partial = split.first()
    while partial.exists:
        blocks = split.key_blocks(partial)
        cursor = blocks.start
        while blocks.includes(cursor):
            first_key = blocks.at(cursor).first_key
            rows = key_rows.box_starts(partial.tile, first_key, stages.rows)
            stage = producer.wait()
            full = pipeline.full(stage)
            full.arrive_expecting(stages.size)
            key_rows.copy(array, stages[stage], rows, blocks.keys_to_load(first_key), head, full)
            cursor = blocks.after(cursor)
        partial = split.after(partial)


@cute.jit
def load_scales(
    split: Split, key_rows: KeyRows, scales: tuple[Scales, Scales], head: Value, storage: Storage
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
    scales: tuple[Scales, Scales],
    head: Value,
    blocks: KeyBlocks,
    first_key: Value,
) -> list[_Source]:
    sources = []
    for key in (first + ptx.lane() for first in range(0, blocks.size, 32)):
        is_real = blocks.is_loaded(first_key + key)
        row = key_rows.row_of(blocks.queries, first_key + key)
        addresses = [scale.address(row, head) for scale in scales]
        sources.append(_Source(key, ptx.where(is_real, WORD_BYTES, 0), addresses))
    return sources


def _copy_scales(storage: Storage, stage: Value, sources: list[_Source], full: Barrier) -> None:
    copy = f"cp.async.ca.shared.global [$0], [$1], {WORD_BYTES}, $2;"
    for key, size, addresses in sources:
        for which, address in enumerate(addresses):
            ptx.asm(copy, storage.scale_address(stage, key) + which * WORD_BYTES, address, size)
    ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", full.address)
