"""A tiny kernel that takes every kind of argument: `y = gain * x + offset + bias`, counted."""

import cutlass
from cutlass import cute


@cute.jit
def launch(stream, sm_count, threads: cutlass.Constexpr, x, bias, y, calls, gain, offset):
    axpy(x, bias, y, calls, gain, offset, sm_count).launch(
        grid=(x.shape[0], 1, 1), block=(threads, 1, 1), stream=stream
    )


@cute.kernel
def axpy(x, bias, y, calls, gain, offset, sm_count):
    row, column = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    if column < x.shape[1]:
        value = gain * x[row, column] + cutlass.Float32(offset)
        if cutlass.const_expr(bias is not None):
            value += bias[column]
        y[row, column] = value
    if row + column == 0:
        calls[0] += 1
        calls[1] = sm_count
