"""Bounds for whole calls, in which the ends of work tiles and the waste at their edges count too.

Ours come from the simulator, which counts all that a call does. flash-attn-4's come from its tiles
and its loop, and of the rest only what its source shows to pass through shared memory.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fa4
from benchmarks.blackwell import bounds
from benchmarks.blackwell.traffic import Tiles
from jax_fa4._simulator import session

UNITS = ("tensor cores", "MUFU", "shared memory")
_RATES = bounds.TENSOR_FLOPS, bounds.MUFU_OPERATIONS, bounds.SHARED_BYTES
_DIM = 128
# What our backward sends from registers passes the data path of shared memory, which is L1's too.
# The simulator makes one event of a warp's run of these, which is 32 floats from each lane.
_FROM_REGISTERS = "st.global.cg.v4.f32", "red.relaxed.gpu.global.add.v4.f32"
_EVENT_BYTES = 32 * 32 * 4


def simulated_cycles(
    direction: str, queries: int, keys: int, dims: tuple[int, int], **options: Any
) -> dict[str, float]:
    """Of all SMs together, for one head."""

    def attend(*qkv: jax.Array) -> Any:
        return jax_fa4.attention(*qkv, backend="sm100", interpret=True, **options)

    shapes = (queries, 1, dims[0]), (keys, 1, dims[0]), (keys, 1, dims[1])
    random = np.random.default_rng(0)
    qkv = [random.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes]
    with session() as report:
        out, pull_back = jax.block_until_ready(jax.vjp(attend, *qkv))
    if direction == "backward":
        with session(trace=_FROM_REGISTERS) as report:
            jax.block_until_ready(pull_back(out))
    sent = len(report.events) * _EVENT_BYTES
    work = report.work._replace(shared_bytes=report.work.shared_bytes + sent)
    return {unit: x / rate for unit, x, rate in zip(UNITS, work, _RATES, strict=True)}


def our_documents(direction: str, lengths: Sequence[int]) -> dict[str, float]:
    """Under a causal mask, at head dim 128, as is `peer_documents`."""
    offsets, rows = np.cumsum([0, *lengths], dtype=np.int32), sum(lengths)
    layout = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    return simulated_cycles(direction, rows, rows, (_DIM, _DIM), causal=True, **layout)


def peer_documents(direction: str, lengths: Sequence[int], sass: str) -> dict[str, float]:
    tiles = bounds.tiles_of(sass, direction)
    work = bounds.work_by_role(sass, direction)
    per_score = {x: bounds.cycles_by_unit(work)[x] / bounds.SCORES[direction] for x in UNITS}
    row_cycles = 2 * _DIM / bounds.SHARED_BYTES
    total: dict[str, float] = collections.defaultdict(float)
    if direction == "forward":  # Q comes in, and O is stored and read again on its way out
        work_tile_rows = 3 * tiles.queries
    else:  # K and V come in, and in a pair K again. A last kernel stores dQ and reads it again
        work_tile_rows = (1 + tiles.ctas) * tiles.keys
        total["shared memory"] = 2 * sum(lengths) * row_cycles
    for length in lengths:
        for blocks in _causal_work_tiles(direction, length, tiles):
            for unit in UNITS:
                total[unit] += blocks * tiles.queries * tiles.keys * per_score[unit]
            total["shared memory"] += work_tile_rows * row_cycles
    return dict(total)


def _causal_work_tiles(direction: str, length: int, tiles: Tiles) -> Iterator[int]:
    """The number of blocks in each."""
    if direction == "forward":
        for first in range(0, length, tiles.queries):
            yield -(-min(length, first + tiles.queries) // tiles.keys)
    else:
        for first in range(0, length, tiles.keys):
            yield -(-length // tiles.queries) - first // tiles.queries
