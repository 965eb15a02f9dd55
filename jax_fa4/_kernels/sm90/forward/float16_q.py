"""Rewrites a tile of Q as float16, for an fp8 cache.

Hopper widens a pair of fp8 to float16 in one instruction, and to bfloat16 in four. So K goes to
float16, and Q follows once per work tile. A power of two brings each row's largest element just
below 2^15, where float16 holds exactly every element down to 2^-31 of it: far below what a float32
accumulator keeps.
"""

from __future__ import annotations

from functools import reduce

from cutlass import Float16, Float32, Int32

from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.sm90.forward.softmax import row_maximum

_EXPONENT_SHIFT = 23
_BIAS = 127
_TARGET_EXPONENT = 14
_LEAST_BIASED_EXPONENT = 64  # or a row of zeros would get a factor beyond float32
_MOST_HELD_PANELS = 4  # in registers. A wider Q is read a panel at a time, for each use


def convert_rows(q: SharedTile, warp: Value, sign: Value) -> list[Value]:
    """Converts a warp's rows in place, times `sign`.

    Returns the powers of two by which this thread's two rows were divided.
    """
    held = wgmma.load(q, warp) if q.panels <= _MOST_HELD_PANELS else None
    parts = [q] if held else [q.panel_slice(i, 1) for i in range(q.panels)]
    exponents = []
    for row in range(2):
        words = ((held or wgmma.load(part, warp))[row::2] for part in parts)
        sizes = (ptx.unpack([word & 0x7FFF7FFF for word in x], q.dtype) for x in words)
        largest = reduce(ptx.maximum, map(row_maximum, sizes))
        biased = ptx.clamp(largest.bitcast(Int32) >> _EXPONENT_SHIFT, _LEAST_BIASED_EXPONENT, 254)
        exponents.append(biased - _BIAS - _TARGET_EXPONENT)
    for part in parts:
        values = ptx.unpack(held or wgmma.load(part, warp), q.dtype)
        values = wgmma.scale_rows(values, [sign * _power(-e) for e in exponents])
        wgmma.store(part, ptx.pack(values, Float16), warp)
    ptx.fence_shared_for_async()
    return [_power(e) for e in exponents]


def _power(exponent: Value) -> Float32:
    return (exponent + _BIAS << _EXPONENT_SHIFT).bitcast(Float32)
