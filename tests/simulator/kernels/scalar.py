"""Applies each snippet of PTX to the 32-bit registers a, b and c, and stores its register d."""

import cutlass
from cutlass import cute

from jax_fa4._kernels.hardware.ptx import asm

REGISTERS = ".reg .b32 a, b, c, d; .reg .b64 x, y; .reg .b16 g, h; .reg .pred p;"


@cute.jit
def launch(stream, sm_count, snippets: cutlass.Constexpr, operands, results):
    apply(snippets, operands, results).launch(
        grid=(operands.shape[1] // 128, 1, 1), block=(128, 1, 1), stream=stream
    )


@cute.kernel
def apply(snippets: cutlass.Constexpr, operands, results):
    thread = cute.arch.block_idx()[0] * 128 + cute.arch.thread_idx()[0]
    a, b, c = operands[0, thread], operands[1, thread], operands[2, thread]
    for index in cutlass.range_constexpr(len(snippets)):
        text = f"{{ {REGISTERS} mov.b32 a, $1; mov.b32 b, $2; mov.b32 c, $3;"
        text += f"{snippets[index]}; mov.b32 $0, d; }}"
        results[index, thread] = asm(text, a, b, c, results=[cutlass.Int32])[0]
