"""Compiles one of flash-attn-4's default Blackwell kernels into a folder. It needs no GPU.

    python peer.py FOLDER forward|backward full|causal [''|alibi|block-mask|packed [DIM/VALUE_DIM]]

This is a program of its own, as it needs PyTorch and sets the DSL's switches for its process.
"""

from __future__ import annotations

import importlib.metadata
import os
import sys
from typing import Any
from unittest import mock

SHAPE = (4, 8192, 16, 128)
FEATURES = ("alibi", "block-mask", "packed")
_B200_SMS = 148
_DOCUMENTS = 32
_SCORES_AT_ONCE = 2  # which gives its ALiBi fewer instructions than 32


def sinks_and_window(b: Any, h: Any, q: Any, k: Any, *_: Any) -> Any:
    """The block mask's function, for both projects."""
    return (k <= q) & ((k < 4) | (q - k < 2048))


def _alibi(
    s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    return s + aux_tensors[0][h[0]] * (kv_idx - q_idx).to(s.dtype)


def _options(direction: str, feature: str) -> dict[str, Any]:
    import torch
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    if feature == "alibi":
        vars(_alibi)["__vec_size__"] = _SCORES_AT_ONCE
        slopes = torch.empty(SHAPE[2], device="cuda")
        options = {"score_mod": _alibi, "aux_tensors": [slopes]}
        if direction == "backward":
            options["score_mod_bwd"] = lambda gradient, *_, **__: gradient
        return options
    if feature == "block-mask":
        # A row of the lists is a work tile: 256 queries in the forward, and 128 keys backward.
        height = 256 if direction == "forward" else 128
        shape = (1, 1, SHAPE[1] // height, SHAPE[1] // 128)
        lists = [torch.empty(x, dtype=torch.int32, device="cuda") for x in (shape[:3], shape) * 2]
        sparsity = BlockSparseTensorsTorch(*lists, block_size=(height, 128))
        return {"mask_mod": sinks_and_window, "block_sparse_tensors": sparsity}
    if feature == "packed":
        offsets = torch.empty(_DOCUMENTS + 1, dtype=torch.int32, device="cuda")
        longest = dict.fromkeys(["max_seqlen_q", "max_seqlen_k"], SHAPE[1])
        return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, **longest}
    return {}


def main(folder: str, direction: str, mask: str, feature: str = "", dims: str = "128/128") -> None:
    os.environ.update(
        CUTE_DSL_ARCH="sm_100a",
        CUTE_DSL_DUMP_DIR=folder,
        CUTE_DSL_KEEP="cubin",
        FLASH_ATTENTION_ARCH="sm_100a",
        FLASH_ATTENTION_NUM_SMS=str(_B200_SMS),
    )
    import torch
    from flash_attn.cute import interface
    from torch._subclasses.fake_tensor import FakeTensorMode

    # Its persistent forward asks the driver for the number of SMs, which only sets the grid.
    with FakeTensorMode(), mock.patch("cutlass.utils.HardwareInfo") as hardware:
        hardware().get_device_multiprocessor_count.return_value = _B200_SMS
        batch, tokens, heads, _ = SHAPE
        rows = (batch * tokens,) if feature == "packed" else (batch, tokens)
        dim, value_dim = map(int, dims.split("/"))
        q, k, v, out, dout = (
            torch.empty((*rows, heads, x), dtype=torch.bfloat16, device="cuda")
            for x in 2 * [dim] + 3 * [value_dim]
        )
        options = {"causal": mask == "causal", **_options(direction, feature)}
        if direction == "forward":
            interface._flash_attn_fwd(q, k, v, return_lse=True, **options)
        else:
            lse = torch.empty((*rows[:-1], heads, rows[-1]), device="cuda")
            interface._flash_attn_bwd(q, k, v, out, dout, lse, **options)
    print(importlib.metadata.version("flash-attn-4"))


if __name__ == "__main__":
    main(*sys.argv[1:])
