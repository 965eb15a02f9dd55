"""The powers of two that keep P and dS within float16's range in the backward kernels.

P is at most 1, and over many keys it would be subnormal. So `backward_preprocess` lowers lse by 14
in base 2, which makes P 2^14 times as large. The host chooses a power of two for each sequence's
dS. Both powers are divided out of the finished gradients, in float32.
"""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Float32, Int32

from jax_fa4._core.tiles import P_EXPONENT
from jax_fa4._kernels.hardware.ptx import Value

_ONE = 127 << 23  # as float32 bits


class Rescaling(NamedTuple):
    """The factors of one work tile. bfloat16 has float32's range, and needs none."""

    ds: Value | None = None  # multiplies dS, which already includes P's 2^14

    @classmethod
    def to(cls, ds_scale: Value) -> Rescaling:
        return cls(ds_scale * 2.0**-P_EXPONENT)

    def dq_and_dk(self, scale: Value) -> Value:
        """What multiplies the finished dQ and dK, given the scale of the scores."""
        if self.ds is None:
            return scale
        # The reciprocal of `ds * 2^14`, a power of two, by arithmetic on its exponent field.
        return scale * (2 * _ONE - (P_EXPONENT << 23) - self.ds.bitcast(Int32)).bitcast(Float32)
