"""The machine code of our Blackwell kernels, for each case that `peer` compiles."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_fa4
from benchmarks.blackwell import peer
from jax_fa4._runtime.disassembly import compiled_kernels, sass


def our_sass(
    direction: str, causal: bool, function: str = "", dims: tuple[int, int] = (128, 128)
) -> str:
    """`function` is "alibi" or "block-mask", if any."""
    _, tokens, heads, _ = peer.SHAPE

    def loss(qkv: Sequence[jax.Array], slopes: jax.Array) -> jax.Array:
        def alibi(s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
            return s + slopes[h] * (k - q).astype(s.dtype)

        options: dict[str, Any] = {"causal": causal}
        if function == "alibi":
            options["score_mod"] = alibi
        if function == "block-mask":
            mask_mod = peer.sinks_and_window
            options["mask_mod"] = jax_fa4.block_mask(mask_mod, None, None, tokens, tokens)
        out: Any = jax_fa4.attention(*qkv, backend="sm100", **options)
        return out.sum()

    def forward(qkv: Sequence[jax.Array], slopes: jax.Array) -> Any:
        return jax.vjp(lambda qkv: loss(qkv, slopes), qkv)

    qkv = [jax.ShapeDtypeStruct((*peer.SHAPE[:3], x), jnp.bfloat16) for x in (dims[0], *dims)]
    # The forward is that of a step, and stores lse as the peer's does.
    program = jax.grad(loss) if direction == "backward" else forward
    kernels = compiled_kernels(program, qkv, jax.ShapeDtypeStruct((heads,), jnp.float32))
    (kernel,) = (x for x in kernels if re.match(f"sm100_(pair_)?{direction}", x.symbol))
    return sass(kernel)
