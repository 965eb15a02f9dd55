"""Widens one word of four fp8 codes per thread, in both of the orders that the kernels use."""

import cutlass
from cutlass import cute

from jax_fa4._kernels.hardware.fp8 import Widening


def launch(stream, sm_count, blackwell, words, codes, adjacent, alternate):
    widening = Widening(codes.element_type, adjacent.element_type, blackwell)
    arrays = [
        cute.recast_ptr(x.iterator, dtype=cutlass.Int32) for x in (codes, adjacent, alternate)
    ]
    widen_words(widening, *arrays).launch(grid=(1, 1, 1), block=(words, 1, 1), stream=stream)


@cute.kernel
def widen_words(widening: cutlass.Constexpr, codes, adjacent, alternate):
    thread = cute.arch.thread_idx()[0]
    adjacent[2 * thread], adjacent[2 * thread + 1] = widening.adjacent(codes[thread])
    alternate[2 * thread], alternate[2 * thread + 1] = widening.alternate(codes[thread])
