"""Rewrites a tile of Q as float16, once per work tile. `common.float16_rows` says why."""

from __future__ import annotations

from functools import reduce

from cutlass import Float16

from jax_fa4._kernels.common.float16_rows import excess_exponent, magnitudes, power_of_two
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.sm90.forward.softmax import row_maximum

_MOST_HELD_PANELS = 4  # in registers. A wider Q is read a panel at a time, for each use


def convert_rows(q: SharedTile, warp: Value, sign: Value) -> list[Value]:
    """Converts a warp's rows in place, times `sign`.

    Returns the powers of two by which this thread's two rows were divided.
    """
    held = wgmma.load(q, warp) if q.panels <= _MOST_HELD_PANELS else None
    parts = [q] if held else [q.panel_slice(i, 1) for i in range(q.panels)]
    exponents = []
    for row in range(2):
        sizes = (magnitudes((held or wgmma.load(part, warp))[row::2], q.dtype) for part in parts)
        exponents.append(excess_exponent(reduce(ptx.maximum, map(row_maximum, sizes))))
    for part in parts:
        values = ptx.unpack(held or wgmma.load(part, warp), q.dtype)
        values = wgmma.scale_rows(values, [sign * power_of_two(-e) for e in exponents])
        wgmma.store(part, ptx.pack(values, Float16), warp)
    ptx.fence_shared_for_async()
    return [power_of_two(e) for e in exponents]
