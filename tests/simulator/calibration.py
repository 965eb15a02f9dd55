"""Runs the peers' kernels in the simulator, beside what float64 says they should give."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._runtime import Target, run_kernel

KERNELS = Path(__file__).parent / "kernels"
SM100 = Target("sm_100a", interpret=True)
HEADS = 2


@dataclasses.dataclass(frozen=True)
class Peer:
    run: Callable[[], tuple[dict, dict]]  # The results by name, and the float64 ones.
    breaks: tuple[str, ...] = ()  # The simulator's rules that it does not keep.


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def like(array, dtype=None):
    return jax.ShapeDtypeStruct(array.shape, dtype or array.dtype)


def attention(tokens, head_dim, dtype, value_dim=None, causal=True):
    """Inputs in `dtype` and results in float64, [1, tokens, heads, dim] but for lse."""
    dims = {"q": head_dim, "k": head_dim, "v": value_dim or head_dim, "dout": value_dim or head_dim}
    arrays = {x: normal(i, (1, tokens, HEADS, dims[x]), dtype) for i, x in enumerate(dims)}
    arrays["k"][:, tokens // 2 :] *= 6  # Raises the maxima enough for the forward to rescale.
    q, k, v, dout = (x.astype(np.float64).swapaxes(1, 2) for x in arrays.values())
    scores = np.where(np.tri(tokens, dtype=bool) | (not causal), q @ k.mT * head_dim**-0.5, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1)
    p = np.exp(scores - lse[..., None])
    out = p @ v
    ds = p * (dout @ v.mT - np.sum(out * dout, -1, keepdims=True)) * head_dim**-0.5
    results = {"out": out, "dq": ds @ k, "dk": ds.mT @ q, "dv": p.mT @ dout}
    return arrays, {"lse": lse, **{name: x.swapaxes(1, 2) for name, x in results.items()}}


def fa4_forward(head_dim, dtype, pairs=False):
    arrays, exact = attention(600 if pairs else 400, head_dim, dtype, causal=not pairs)
    results = run_kernel(
        KERNELS / "fa4_forward.py",
        SM100,
        options={"heads": HEADS, "head_dim": head_dim, "pairs": pairs},
        inputs={name: arrays[name] for name in "qkv"},
        outputs={"out": like(arrays["q"]), "lse": like(exact["lse"], np.float32)},
    )
    return results, {name: exact[name] for name in results}


def backward(kernel, options, scratch, dims=(128, 128), updated=None):
    arrays, exact = attention(384, dims[0], jnp.bfloat16, dims[1])
    saved = {"out": exact["out"].astype(jnp.bfloat16), "lse": exact["lse"].astype(np.float32)}
    gradients = {f"d{name}": like(arrays[name]) for name in "qkv"}
    results = run_kernel(
        KERNELS / kernel,
        SM100,
        options=options,
        inputs=arrays | saved,
        outputs=gradients | scratch,
        updated=updated or {},
    )
    return results, {name: exact[name] for name in gradients}


def fa4_scratch(head_dim):
    sizes = {"delta": 384, "lse_log2": 384, "dq_sum": 384 * head_dim}
    return {name: jax.ShapeDtypeStruct((1, HEADS, n), np.float32) for name, n in sizes.items()}


def fa4_backward():
    return backward("fa4_backward.py", {"heads": HEADS, "head_dim": 128}, fa4_scratch(128))


def fa4_pair_backward(dims, deterministic=False):
    """384 keys leave the last pair's odd CTA without any, at 128 keys each."""
    semaphores = {"semaphores": np.zeros((1, HEADS, 3, 2), np.int32) if deterministic else None}
    options = {"heads": HEADS, "dims": dims}
    return backward("fa4_pair_backward.py", options, fa4_scratch(dims[0]), dims, semaphores)


def cudnn_backward():
    return backward("cudnn_backward.py", {"shape": (1, 384, HEADS, 128)}, {})


def cutlass_gemm(tile, transposed, dtype=jnp.bfloat16, cluster=(1, 1), pairs=False):
    """Three tiles each way or more, of which the last are clipped."""
    rows, columns, depth = 4 * tile[0] - 24, 3 * tile[1] - 8, 200
    a, b = normal(0, (1, rows, depth), dtype), normal(1, (1, depth, columns), dtype)
    arrays = {"a": a, "b": b, "c": a.astype(np.float64) @ b.astype(np.float64)}
    a, b, c = (x.mT if name in transposed else x for name, x in arrays.items())
    results = run_kernel(
        KERNELS / "cutlass_gemm.py",
        SM100,
        options={"tile": tile, "cluster": cluster, "pairs": pairs, "transposed": transposed},
        inputs={"a": a, "b": b},
        outputs={"c": like(c, dtype)},
    )
    return results, {"c": c}


FA4_FORWARD = ("mma_order", "tcgen05_wait_ld", "tcgen05_fences")
FA4_BACKWARD = ("mma_order", "tcgen05_fences", "warpgroup_registers", "drain_before_exit")
GEMM = ("tcgen05_wait_ld", "tcgen05_fences")

PEERS = {
    "fa4-forward": Peer(functools.partial(fa4_forward, 128, jnp.bfloat16), FA4_FORWARD),
    "fa4-forward-d96": Peer(functools.partial(fa4_forward, 96, jnp.float16), FA4_FORWARD),
    "fa4-backward": Peer(fa4_backward, FA4_BACKWARD),
    "cudnn-backward": Peer(
        cudnn_backward, ("mma_order", "tcgen05_lanes", "proxy_fence_after_read")
    ),
    "gemm-n256-multicast": Peer(
        functools.partial(cutlass_gemm, (128, 256), "a", cluster=(2, 1)), GEMM
    ),
    "gemm-n32": Peer(functools.partial(cutlass_gemm, (128, 32), ""), GEMM),
    "gemm-n16": Peer(functools.partial(cutlass_gemm, (128, 16), "", jnp.float16), GEMM),
    "gemm-n8": Peer(functools.partial(cutlass_gemm, (128, 8), ""), GEMM),
    "gemm-n80": Peer(functools.partial(cutlass_gemm, (128, 80), "bc"), GEMM),
    "gemm-m64": Peer(functools.partial(cutlass_gemm, (64, 64), "a"), GEMM),
}

PAIR_GEMM = functools.partial(cutlass_gemm, cluster=(2, 1), pairs=True)

# Those in CTA pairs. flash-attn-4 comes last, as its helpers patch the DSL for good.
PAIR_PEERS = {
    "pair-gemm-m256": Peer(functools.partial(PAIR_GEMM, (256, 128), "b"), GEMM),
    "pair-gemm-m128-multicast": Peer(
        functools.partial(PAIR_GEMM, (128, 256), "a", jnp.float16, cluster=(2, 2)), GEMM
    ),
    "pair-fa4-forward": Peer(functools.partial(fa4_forward, 128, jnp.bfloat16, True), FA4_FORWARD),
    "pair-fa4-backward": Peer(functools.partial(fa4_pair_backward, (128, 128)), FA4_BACKWARD),
    "pair-fa4-backward-d192-deterministic": Peer(
        functools.partial(fa4_pair_backward, (192, 128), True), FA4_BACKWARD
    ),
    "pair-fa4-backward-d256": Peer(
        functools.partial(fa4_pair_backward, (256, 256)), ("tcgen05_fences", "warpgroup_registers")
    ),
}
ALL_PEERS = PEERS | PAIR_PEERS

if __name__ == "__main__":
    for peer in map(ALL_PEERS.get, sys.argv[1:]):
        jax.eval_shape(lambda peer=peer: peer.run()[0])
