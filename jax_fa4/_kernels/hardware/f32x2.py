"""Arithmetic on rows of float32 registers, two values per instruction.

A row is a list of even length. Where an operand is one value, every element gets it.
"""

from __future__ import annotations

from collections.abc import Callable

from cutlass import Float32, Int32, cute

from jax_fa4._kernels.hardware.ptx import Fragment, Value

_MANTISSA_BITS = 23
# Adding it rounds to an integer, which the sum holds in the low bits of its mantissa.
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS
# Inputs are clamped to this. Added to the exponent field of 1.0, it gives exactly 0.
_LOWEST_EXPONENT = -127.0
# The cubic, highest power first, that is 1 at 0 and has the least relative error from 2^x on
# [-1/2, 1/2]: 1.02e-4, a fifth of float16's rounding.
EXP2_POLYNOMIAL = (0.05500893294811249, 0.2422109693288803, 0.6932829022407532, 1.0)


def add(a: Fragment, b: Fragment | Value) -> Fragment:
    return _pairwise(cute.arch.add_packed_f32x2, a, b)


def subtract(a: Fragment, b: Fragment | Value) -> Fragment:
    return _pairwise(cute.arch.sub_packed_f32x2, a, b)


def multiply(a: Fragment, b: Fragment | Value) -> Fragment:
    return _pairwise(cute.arch.mul_packed_f32x2, a, b)


def multiply_add(a: Fragment, b: Fragment | Value, c: Fragment | Value) -> Fragment:
    return _pairwise(cute.arch.fma_packed_f32x2, a, b, c)


def total(row: Fragment, chains: int = 2) -> Float32:
    """The sum, in independent `chains` of additions, which hide each other's latency."""
    width = 2 * chains
    sums = list(row[:width])
    for first in range(width, len(row), width):
        sums = add(sums, row[first : first + width])
    while len(sums) > 2:
        sums = add(sums[: len(sums) // 2], sums[len(sums) // 2 :])
    return sums[0] + sums[1]


def maximum(row: Fragment) -> Float32:
    """The largest value, or NaN if there is one, by a tree of three-input instructions."""
    values = list(row)
    while len(values) > 1:
        values = [*values[3:], cute.arch.fmax(*values[:3], nan=True)]
    return values[0]


def exp2_by_polynomial(row: Fragment) -> Fragment:
    """2^x for x below 127 on the FMA units; exactly 0 at -inf. NaN gives 0 too."""
    clamped = [cute.arch.fmax(x, _LOWEST_EXPONENT) for x in row]
    rounded = add(clamped, _ROUNDER)
    fraction = subtract(clamped, subtract(rounded, _ROUNDER))
    power = multiply_add(fraction, *EXP2_POLYNOMIAL[:2])
    for coefficient in EXP2_POLYNOMIAL[2:]:
        power = multiply_add(power, fraction, coefficient)
    return [_add_to_exponent(*pair) for pair in zip(power, rounded, strict=True)]


def _add_to_exponent(value: Float32, rounded: Float32) -> Float32:
    exponent = rounded.bitcast(Int32) << _MANTISSA_BITS
    return (value.bitcast(Int32) + exponent).bitcast(Float32)


def _pairwise(instruction: Callable, first: Fragment, *others: Fragment | Value) -> Fragment:
    rows = [first, *(x if isinstance(x, list) else [x] * len(first) for x in others)]
    pairs = (instruction(*((x[i], x[i + 1]) for x in rows)) for i in range(0, len(first), 2))
    return [value for pair in pairs for value in pair]
