"""2^x by the polynomial, a pair of values in each thread."""

from cutlass import cute

from jax_fa4._kernels.hardware import f32x2


def launch(stream, sm_count, x, y):
    exponentiate(x, y).launch(grid=(x.shape[0], 1, 1), block=(256, 1, 1), stream=stream)


@cute.kernel
def exponentiate(x, y):
    row, pair = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    low, high = f32x2.exp2_by_polynomial([x[row, pair, 0], x[row, pair, 1]])
    y[row, pair, 0], y[row, pair, 1] = low, high
