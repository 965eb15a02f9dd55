"""The arithmetic of the softcap in Blackwell's general kernels."""

from __future__ import annotations

from jax_fa4._kernels.common.score_hook import ScalarMath
from jax_fa4._kernels.hardware import f32x2
from jax_fa4._kernels.hardware.ptx import Fragment, Value


class PackedMath(ScalarMath):
    """Two values in each instruction, where there is such a form."""

    def multiply(self, a: Fragment, b: Fragment | Value) -> Fragment:
        return f32x2.multiply(a, b)

    def multiply_add(self, a: Fragment, b: Fragment | Value, c: Fragment | Value) -> Fragment:
        return f32x2.multiply_add(a, b, c)
