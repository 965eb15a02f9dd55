"""FlashAttention-4's causal SM100 backward, with the kernels before and after it."""

import cutlass

from tests.simulator import peers
from tests.simulator.kernels.layouts import by_heads, in_vectors


def launch(stream, sm_count, heads, head_dim, lse, delta, lse_log2, dq_sum, **arrays):
    names = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
    q, k, v, out, dout, dq, dk, dv = (by_heads(arrays[name], heads, head_dim) for name in names)
    delta, lse_log2, dq_sum = (in_vectors(x, 4) for x in (delta, lse_log2, dq_sum))
    scale, dtype = cutlass.Float32(head_dim**-0.5), q.element_type
    peers.make_importable(peers.FA4, ["fa4_jax"], unused=["tvm_ffi"])
    from fa4_jax.cute.flash_bwd_postprocess import FlashAttentionBackwardPostprocess
    from fa4_jax.cute.flash_bwd_preprocess import FlashAttentionBackwardPreprocess
    from fa4_jax.cute.flash_bwd_sm100 import FlashAttentionBackwardSm100

    before = FlashAttentionBackwardPreprocess(
        dtype, head_dim, head_dim, 128, peers.FA4_PREPROCESS_THREADS
    )
    before(out, dout, delta, lse, lse_log2, dq_sum, *[None] * 5, scale, stream=stream)
    main = FlashAttentionBackwardSm100(head_dim, is_causal=True)
    main(q, k, v, dout, lse_log2, delta, dq_sum, dk, dv, scale, stream=stream)
    after = FlashAttentionBackwardPostprocess(dtype, head_dim, 100, 128, 128, 1, False)
    after(dq_sum, dq, scale, None, None, None, stream=stream)
