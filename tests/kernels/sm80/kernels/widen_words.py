"""Widens one word of four fp8 codes per thread, as GPUs without an instruction for that do."""

import cutlass
from cutlass import cute

from jax_fa4._kernels.sm80.widening import widen


def launch(stream, sm_count, alternate, codes, wide):
    source, target = (cute.recast_ptr(x.iterator, dtype=cutlass.Int32) for x in (codes, wide))
    widen_words((codes.element_type, wide.element_type), alternate, source, target).launch(
        grid=(1, 1, 1), block=(256, 1, 1), stream=stream
    )


@cute.kernel
def widen_words(dtypes: cutlass.Constexpr, alternate: cutlass.Constexpr, codes, wide):
    thread = cute.arch.thread_idx()[0]
    wide[2 * thread], wide[2 * thread + 1] = widen(codes[thread], *dtypes, False, alternate)
