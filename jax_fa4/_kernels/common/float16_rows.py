"""Brings a row of Q into float16's range, for an fp8 cache on Hopper.

Hopper widens a pair of fp8 to float16 in one instruction, and to bfloat16 in four. So K goes to
float16, and Q follows. A power of two brings each row's largest element just below 2^15, where
float16 holds exactly every element down to 2^-31 of it: far below what a float32 accumulator keeps.
"""

from __future__ import annotations

from cutlass import Float32, Int32, Numeric

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

_EXPONENT_SHIFT = 23
_BIAS = 127
_TARGET_EXPONENT = 14
_LEAST_BIASED_EXPONENT = 64  # or a row of zeros would get a factor beyond float32


def magnitudes(words: Fragment, dtype: type[Numeric]) -> Fragment:
    return ptx.unpack([word & 0x7FFF7FFF for word in words], dtype)


def excess_exponent(largest: Value) -> Int32:
    """Of the power of two that divides a row with this largest magnitude."""
    biased = ptx.clamp(largest.bitcast(Int32) >> _EXPONENT_SHIFT, _LEAST_BIASED_EXPONENT, 254)
    return biased - _BIAS - _TARGET_EXPONENT


def power_of_two(exponent: Value) -> Float32:
    return (exponent + _BIAS << _EXPONENT_SHIFT).bitcast(Float32)
