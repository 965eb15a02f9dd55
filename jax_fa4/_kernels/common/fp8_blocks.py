"""Blocks of fp8 keys and values in a forward kernel: their scales, and their widening in place.

TMA puts a block's bytes in the last panels of the stage that is to hold it at 16 bits. A row's
bytes and its widened values both lie in that row, so each thread widens a row without a barrier.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float16, Float32, Int32, Uint8

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.fp8 import Widening
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile

_CHUNKS_PER_PANEL = 8  # of 16 bytes, in each row
# Chunks in flight, which hide shared memory's latency and take four registers each. With 2,
# Hopper's forward spills no register, but an H200 runs it 1 to 6% slower.
_READ_AHEAD = 3
_EXPONENT_FIELD = 0x7F800000
_FLOAT16_POWERS = ((127 - 24) << 23, (127 + 15) << 23)  # the extremes, as float32 bits


class Scales(NamedTuple):
    """The scales of k or v."""

    array: cute.Tensor  # float32 [R, KV heads or 1]
    rows_per_scale: Int32

    @classmethod
    def of(cls, array: cute.Tensor | None, scaled: cute.Tensor) -> Scales | None:
        return None if array is None else cls(array, scaled.shape[0] // array.shape[0])

    def at(self, row: Value, head: Value) -> Float32:
        """The scale of a row of k or v. Indices are clamped, so any row is safe to ask for."""
        return ptx.load("global.nc", self.address(row, head), Float32)[0]

    def address(self, row: Value, head: Value) -> Value:
        rows, heads = self.array.shape
        index = ptx.clamp(row // self.rows_per_scale, 0, rows - 1), ptx.clamp(head, 0, heads - 1)
        return ptx.address_of(self.array, *index)


class SplitScale(NamedTuple):
    """One key's scale for V, as a factor for P and a factor for V.

    A scale that differs between keys must be applied before P V sums over them. Multiplied into V
    it would round V, so it goes into P. A float16 P has too few exponents for that, so there the
    scale's power of two goes into V, which is exact as long as V stays in float16's range.
    """

    for_p: Value
    for_v: Value | None

    @classmethod
    def of(cls, scale: Float32, widening: Widening) -> SplitScale:
        if widening.wide is not Float16:
            return cls(scale, None)
        power = ptx.clamp(scale.bitcast(Int32) & _EXPONENT_FIELD, *_FLOAT16_POWERS)
        inverse = (254 << 23) - power
        return cls(scale * inverse.bitcast(Float32), power.bitcast(Float32))


def stored_block(block: SharedTile) -> SharedTile:
    """Where the fp8 bytes of the 16-bit `block` arrive."""
    panels = -(-block.panels // 2)
    last_panels = block.panel_slice(block.panels - panels, panels)
    return replace(last_panels, columns=2 * last_panels.columns, dtype=Uint8)


def widen_row(block: SharedTile, row: Value, widening: Widening, power: Value | None) -> None:
    """Replaces a row of `stored_block(block)` by that row of `block`, times a float16 `power`."""
    factors = None if power is None else ptx.pack([power, power], Float16)[0]
    row_start = block.chunk_address(row, 0)
    first_stored = (block.panels - stored_block(block).panels) * _CHUNKS_PER_PANEL

    def address(chunk: int) -> Value:
        """As `chunk_address`, but all from `row_start`: one live register instead of eight."""
        panel, within = divmod(chunk, _CHUNKS_PER_PANEL)
        return (row_start ^ 16 * within) + panel * block.panel_bytes

    chunks = block.columns // 16
    loaded: list[list[Value]] = []
    for chunk in range(chunks):
        # Widening this chunk overwrites that many fp8 chunks, so those must be loaded by now.
        overwritten = 2 * chunk + 2 - first_stored
        for i in range(len(loaded), min(max(overwritten, chunk + _READ_AHEAD), chunks)):
            loaded.append(ptx.load("shared", address(first_stored + i), Int32, 4))
        pairs = [pair for word in loaded[chunk] for pair in widening.adjacent(word)]
        if factors is not None:
            pairs = [_multiply_halves(pair, factors) for pair in pairs]
        ptx.store("shared", address(2 * chunk), pairs[:4])
        ptx.store("shared", address(2 * chunk + 1), pairs[4:])


def _multiply_halves(a: Value, b: Value) -> Int32:
    return ptx.asm("mul.rn.f16x2 $0, $1, $2;", a, b, results=[Int32], pure=True)[0]
