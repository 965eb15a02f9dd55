"""Widens fp8 to 16 bits in registers. Every code keeps its exact value, NaN and infinity included.

| instructions for two values | to float16 | to bfloat16 |
|---|---|---|
| SM90, and SM100 with CUDA 12 | 1 | 4, through float16 and float32 |
| SM100 with CUDA 13 | 1 | 1 |

For bfloat16, shifting the bits into place and multiplying by a power of two also takes four
instructions, but would turn NaN and infinity into finite values.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import cutlass
from cutlass import Int32

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value

_HIGH_HALVES = 2, 3, 6, 7  # the bytes of two float32 that are their bfloat16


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
            return self._through_float32(word, first), self._through_float32(word, second)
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

    def _through_float32(self, word: Int32, pair: tuple[int, int]) -> Int32:
        halves = dataclasses.replace(self, wide=cutlass.Float16).adjacent(word)
        values = ptx.unpack(list(halves), cutlass.Float16)
        low, high = (values[byte].bitcast(Int32) for byte in pair)
        return permute_bytes(low, high, _HIGH_HALVES)


def permute_bytes(low: Value, high: Value, chosen: Sequence[Value]) -> Int32:
    """The word made of the four `chosen` bytes, of which 0 to 3 are `low`'s and 4 to 7 `high`'s."""
    selector = sum(byte << 4 * place for place, byte in enumerate(chosen))
    return ptx.asm("prmt.b32 $0, $1, $2, $3;", low, high, selector, results=[Int32], pure=True)[0]


def _into_high_bytes(word: Int32, low: int, high: int) -> Int32:
    """An e5m2 code is the upper byte of the float16 of the same value."""
    return permute_bytes(word, 0, (4, low, 4, high))
