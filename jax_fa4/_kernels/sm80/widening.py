"""Widens fp8 to 16 bits in registers, also before `sm_89`, where no instruction does that."""

from __future__ import annotations

import cutlass
from cutlass import Int32, Numeric

from jax_fa4._kernels.common.instructions import signed
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.fp8 import Widening, permute_bytes
from jax_fa4._kernels.hardware.ptx import Fragment, Value

_BOTH_HALVES, _ALL_BYTES = 0x00010001, 0x01010101
_SIGN_OF = 8  # added to a byte's number, makes `prmt` fill a byte with that one's top bit


def widen(
    word: Int32, stored: type[Numeric], wide: type[Numeric], has_instruction: bool, alternate: bool
) -> Fragment:
    """Bytes (0, 1) and (2, 3) or, if `alternate`, (0, 2) and (1, 3). Every code keeps its value."""
    if has_instruction:
        widening = Widening(stored, wide, blackwell=False)
        return list(widening.alternate(word) if alternate else widening.adjacent(word))
    pairs = ((0, 2), (1, 3)) if alternate else ((0, 1), (2, 3))
    if stored is cutlass.Float8E4M3FN:
        return _from_e4m3(word, wide, pairs)
    halves = [permute_bytes(word, 0, (4, low, 4, high)) for low, high in pairs]  # e5m2's float16
    return (
        halves if wide is cutlass.Float16 else ptx.pack(ptx.unpack(halves, cutlass.Float16), wide)
    )


def _from_e4m3(word: Int32, wide: type[Numeric], pairs: tuple[tuple[int, int], ...]) -> Fragment:
    """Moves each code's bits to their places, and corrects the exponent by a multiplication.

    That also normalises subnormals. Its addend is 0, or NaN where all of a code's low bits are set.
    """
    shift, power = (7, 0x5C00) if wide is cutlass.Float16 else (4, 0x7B80)  # 2^8, 2^120
    kept, name = (0x8000 | 0x7F << shift) * _BOTH_HALVES, ptx.TYPE_NAMES[wide]
    is_nan = (word & 0x7F * _ALL_BYTES) + _ALL_BYTES  # in each byte's top bit
    results = []
    for low, high in pairs:
        extended = permute_bytes(word, 0, (low, low + _SIGN_OF, high, high + _SIGN_OF))
        nans = _bytes_of_top_bits(is_nan, low, high)
        terms = extended << shift & signed(kept), power * _BOTH_HALVES, nans
        results += ptx.asm(f"fma.rn.{name}x2 $0, $1, $2, $3;", *terms, results=[Int32], pure=True)
    return results


def _bytes_of_top_bits(word: Value, low: int, high: int) -> Int32:
    return permute_bytes(word, 0, [x + _SIGN_OF for x in (low, low, high, high)])
