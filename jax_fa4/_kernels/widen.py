"""Widens fp8 to 16 bits in registers. Every finite code keeps its exact value.

| from | to float16 | to bfloat16, SM100 | to bfloat16, SM90 |
|---|---|---|---|
| e4m3 | 1 | 1 | 4 |
| e5m2 | 1 | 1 | 4 |

The table counts instructions per pair of values. The four-instruction form moves bits and does not
know the special codes: NaN and infinity come out as finite values beyond the type's largest.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import cutlass
from cutlass import Int32

from jax_fa4._kernels import ptx
from jax_fa4._kernels.ptx import Value

_BFLOAT16_BIAS = 127
_BFLOAT16_MANTISSA_BITS = 7
_IN_BOTH_HALVES = 0x00010001
_SIGN_OF = 0x8  # added to a `prmt` selector, it fills the byte with the chosen byte's sign


@dataclasses.dataclass(frozen=True)
class Widening:
    """The conversion from one fp8 type to one 16-bit type, on one architecture."""

    stored: type[cutlass.Numeric]
    wide: type[cutlass.Numeric]
    blackwell: bool

    def adjacent(self, word: Int32) -> tuple[Int32, Int32]:
        """Bytes (0, 1) and (2, 3) of `word`, as two registers of two 16-bit values."""
        return self._pairs(word, (0, 1), (2, 3))

    def alternate(self, word: Int32) -> tuple[Int32, Int32]:
        """Bytes (0, 2) and (1, 3), which is how a 16-bit transposing load leaves fp8 pairs."""
        return self._pairs(word, (0, 2), (1, 3))

    def _pairs(self, word: Int32, *pairs: tuple[int, int]) -> tuple[Int32, Int32]:
        first, second = pairs
        if self.wide is cutlass.Float16 and self.stored is cutlass.Float8E5M2:
            return _into_high_bytes(word, *first), _into_high_bytes(word, *second)
        if self.wide is cutlass.BFloat16 and not self._has_bfloat16_conversion():
            return self._move_bits(word, *first), self._move_bits(word, *second)
        order = (*first, *second)
        return self._convert(word if order == (0, 1, 2, 3) else permute_bytes(word, word, order))

    def _has_bfloat16_conversion(self) -> bool:
        """The instruction came with PTX 9.2, which the DSL's CUDA 12 build does not have."""
        return self.blackwell and cutlass.CUDA_VERSION.major >= 13

    def _convert(self, word: Int32) -> tuple[Int32, Int32]:
        wide = "f16x2" if self.wide is cutlass.Float16 else "bf16x2"
        stored = "e4m3x2" if self.stored is cutlass.Float8E4M3FN else "e5m2x2"
        convert = f"cvt.rn.{wide}.{stored}"
        text = f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, $2; {convert} $0, a; {convert} $1, b; }}"
        first, second = ptx.asm(text, word, results=[Int32, Int32], pure=True)
        return first, second

    def _move_bits(self, word: Int32, low: int, high: int) -> Int32:
        """Puts each code's fields where bfloat16 has them, then corrects the exponent's bias.

        A subnormal code becomes a subnormal bfloat16, which the multiplication normalises.
        """
        mantissa_bits, bias = (3, 7) if self.stored is cutlass.Float8E4M3FN else (2, 15)
        shift = _BFLOAT16_MANTISSA_BITS - mantissa_bits
        kept = (0x8000 | 0x7F << shift) * _IN_BOTH_HALVES
        bias_change = (2 * _BFLOAT16_BIAS - bias << _BFLOAT16_MANTISSA_BITS) * _IN_BOTH_HALVES
        extended = permute_bytes(word, word, (low, low + _SIGN_OF, high, high + _SIGN_OF))
        fields = ptx.asm(
            f"{{ .reg .b32 moved; shl.b32 moved, $1, {shift}; and.b32 $0, moved, {kept:#x}; }}",
            extended,
            results=[Int32],
            pure=True,
        )
        text = f"{{ .reg .b32 by; mov.b32 by, {bias_change:#x}; mul.rn.bf16x2 $0, $1, by; }}"
        return ptx.asm(text, *fields, results=[Int32], pure=True)[0]


def permute_bytes(low: Value, high: Value, chosen: Sequence[Value]) -> Int32:
    """The word made of the four `chosen` bytes, of which 0 to 3 are `low`'s and 4 to 7 `high`'s."""
    selector = sum(byte << 4 * place for place, byte in enumerate(chosen))
    return ptx.asm("prmt.b32 $0, $1, $2, $3;", low, high, selector, results=[Int32], pure=True)[0]


def _into_high_bytes(word: Int32, low: int, high: int) -> Int32:
    """An e5m2 code is the upper byte of the float16 of the same value."""
    return permute_bytes(word, 0, (4, low, 4, high))
