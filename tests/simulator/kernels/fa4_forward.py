"""FlashAttention-4's SM100 forward: causal, or in CTA pairs, which it uses only without a mask."""

from tests.simulator import peers
from tests.simulator.kernels.layouts import by_heads


def launch(stream, sm_count, heads, head_dim, pairs, q, k, v, out, lse):
    peers.make_importable(peers.FA4, ["fa4_jax"], unused=["tvm_ffi"])
    from fa4_jax.cute.flash_fwd_sm100 import FlashAttentionForwardSm100

    kernel = FlashAttentionForwardSm100(
        head_dim,
        is_causal=not pairs,
        pack_gqa=False,
        is_static_persistent=False,
        use_2cta_instrs=pairs,
    )
    arrays = [by_heads(x, heads, head_dim) for x in (q, k, v, out)]
    kernel(*arrays, lse, head_dim**-0.5, stream=stream)
