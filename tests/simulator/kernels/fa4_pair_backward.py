"""flash-attn-4's causal SM100 backward in CTA pairs, with the kernels before and after it."""

import importlib

import cutlass

from tests.simulator import peers
from tests.simulator.kernels.layouts import by_heads, in_vectors

UNUSED = ["tvm_ffi", "torch", "torch._subclasses", "torch._subclasses.fake_tensor"]


def launch(stream, sm_count, heads, dims, lse, delta, lse_log2, dq_sum, semaphores, **arrays):
    q, k, dq, dk = (by_heads(arrays[name], heads, dims[0]) for name in ("q", "k", "dq", "dk"))
    v, out, dout, dv = (by_heads(arrays[x], heads, dims[1]) for x in ("v", "out", "dout", "dv"))
    delta, lse_log2, dq_sum = (in_vectors(x, 4) for x in (delta, lse_log2, dq_sum))
    scale, dtype = cutlass.Float32(dims[0] ** -0.5), q.element_type
    peers.make_importable(peers.QUACK, ["quack"], unused=[*UNUSED, "quack.dsl.torch_library_op"])
    peers.make_importable(peers.FLASH_ATTN, ["flash_attn", "flash_attn.cute"])
    importlib.import_module("quack.dsl")
    from flash_attn.cute.config import Sm100BwdRegisters
    from flash_attn.cute.flash_bwd_postprocess import FlashAttentionBackwardPostprocess
    from flash_attn.cute.flash_bwd_preprocess import FlashAttentionBackwardPreprocess
    from flash_attn.cute.flash_bwd_sm100 import FlashAttentionBackwardSm100

    before = FlashAttentionBackwardPreprocess(dtype, *dims, 128, peers.FA4_PREPROCESS_THREADS)
    before(out, dout, delta, lse, lse_log2, dq_sum, *[None] * 5, scale, stream=stream)
    keys, deterministic = 64 if dims[1] == 256 else 128, semaphores is not None
    main = FlashAttentionBackwardSm100(
        *dims,
        is_causal=True,
        tile_n=keys,
        deterministic=deterministic,
        cluster_size=2,
        use_2cta_instrs=True,
        spt=deterministic,
        registers=Sm100BwdRegisters(reduce=136, compute=136, load=104, mma=104, empty=24),
        Q_stage=1,
        dO_stage=1,
        fold_LSE_dPsum=False,
    )
    sums = lse_log2, delta, dq_sum
    main(q, k, v, dout, *sums, dk, dv, scale, mdQ_semaphore=semaphores, stream=stream)
    order, _ = main.accum_tile_orders(True, keys)
    after = FlashAttentionBackwardPostprocess(
        dtype, dims[0], 100, 128, 128, use_2cta_instrs=True, accum_order=order
    )
    after(dq_sum, dq, scale, None, None, None, stream=stream)
