"""FlexAttention, SDPA and flash-attn-4, each in every form that might be its fastest."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from jax_fa4._cli.bench import arrays, bias_array, expressions
from jax_fa4._cli.bench.expressions import MASK_ARGUMENTS, SCORE_ARGUMENTS
from jax_fa4._cli.bench.features import Features
from jax_fa4._cli.bench.runners import Tensors
from jax_fa4._cli.bench.workloads import Workload

Attend = Callable[[Tensors], Any]

DEVICE = "cuda"
_SPARSE_BLOCK = 128
# PyTorch's autotuner times its candidates while it compiles, when the GPU is shared. These are
# candidates of ours, which are timed when it is not.
_FLEX_FORMS: dict[str, dict[str, Any]] = {
    "default tiles": {},
    "64 x 64 tiles": {
        **dict.fromkeys(("fwd_BLOCK_M", "fwd_BLOCK_N"), 64),
        **dict.fromkeys(("bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2"), 64),
        "num_warps": 4,
        "num_stages": 2,
    },
    "128 x 128 tiles by TMA": {
        **dict.fromkeys(("fwd_BLOCK_M", "fwd_BLOCK_N"), 128),
        "fwd_num_warps": 8,
        "fwd_num_stages": 2,
        "fwd_USE_TMA": True,
    },
}
_SDPA_FORMS = {
    "cuDNN backend": "CUDNN_ATTENTION",
    "flash backend": "FLASH_ATTENTION",
    "efficient backend": "EFFICIENT_ATTENTION",
}


def forms(peer: str, workload: Workload, timed_pass: str) -> dict[str, Callable[[], Attend]]:
    features = workload.features
    if peer in ("sdpa", "sdpa-flash"):
        scores = workload.batch, workload.heads, workload.queries, workload.keys
        sdpa = functools.partial(_sdpa, features or Features(scores, workload.causal), timed_pass)
        if peer == "sdpa-flash":
            return {"": functools.partial(sdpa, "FLASH_ATTENTION")}
        return {name: functools.partial(sdpa, backend) for name, backend in _SDPA_FORMS.items()}
    if features is None:
        return {"": functools.partial(_plain_flash_attn_4, workload)}
    if peer == "flex":
        return {n: functools.partial(_flex, features, x) for n, x in _FLEX_FORMS.items()}
    # Up to head dim 96 its Hopper forward prefers 192 queries, which a block must then hold.
    heights = (128, 192) if features.mask and workload.dim <= 96 else (128,)
    flash = functools.partial(_flash_attn_4, features, timed_pass)
    return {f"{n} x 128 blocks" * bool(features.mask): functools.partial(flash, n) for n in heights}


def _flex(features: Features, kernel_options: dict[str, Any]) -> Attend:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    torch._dynamo.config.recompile_limit = 64  # past it, FlexAttention would run uncompiled
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    score, mask = features.whole_score, _with_causal(features)
    if mask:
        partial, whole = features.blocks(_SPARSE_BLOCK, _SPARSE_BLOCK)
        lists = (*_block_list(partial), *_block_list(whole))
        blocks = BlockMask.from_kv_blocks(*lists, _SPARSE_BLOCK, seq_lengths=features.scores[2:])

    def attend(tensors: Tensors) -> Any:
        tables = arrays.captured_arrays(tensors)
        if mask:
            blocks.mask_mod = expressions.function(mask, MASK_ARGUMENTS, torch, tables)
        q, k, v = (tensors[name].transpose(1, 2) for name in "qkv")
        return compiled(
            q,
            k,
            v,
            score_mod=score and expressions.function(score, SCORE_ARGUMENTS, torch, tables),
            block_mask=blocks if mask else None,
            enable_gqa=q.shape[1] != k.shape[1],
            kernel_options=kernel_options,
        ).transpose(1, 2)

    return attend


def _sdpa(features: Features, timed_pass: str, backend: str) -> Attend:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    causal = not features.sees_later_keys()
    arange = functools.partial(torch.arange, device=DEVICE)

    def attend(tensors: Tensors) -> Any:
        q, k, v = (tensors[name].transpose(1, 2) for name in "qkv")
        group = q.shape[1] // k.shape[1]
        if backend == "EFFICIENT_ATTENTION" and group > 1:  # it has no grouped queries
            k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        bias = tensors.get(bias_array.FIXED)
        if bias_array.is_learned(features, timed_pass):
            tables = arrays.captured_arrays(tensors)
            learned = bias_array.learned_part(features, torch, arange, tables).to(q.dtype)
            bias = learned.contiguous() if bias is None else bias + learned
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, bias, features.dropout, causal, enable_gqa=q.shape[1] != k.shape[1]
            ).transpose(1, 2)

    return attend


def _plain_flash_attn_4(workload: Workload) -> Attend:
    from flash_attn import cute

    attention = functools.partial(
        cute.flash_attn_func,
        causal=workload.causal,
        window_size=workload.window_size or (None, None),
        deterministic=workload.deterministic,
        num_splits=0 if workload.group in ("decode", "serving") else 1,  # 0 lets it choose
    )
    if workload.layout == "packed":
        longest = int(np.diff(workload.offsets()).max())
        integers = {n: torch.tensor(x, device=DEVICE) for n, x in arrays.metadata(workload).items()}
        attention = functools.partial(
            cute.flash_attn_varlen_func,
            **attention.keywords,
            **arrays.packing(integers),
            max_seqlen_q=longest,
            max_seqlen_k=longest,
        )
    return lambda tensors: attention(*(tensors[name].to(torch.bfloat16) for name in "qkv"))[0]


def _flash_attn_4(features: Features, timed_pass: str, block_height: int) -> Attend:
    from flash_attn import cute
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    from jax_fa4._cli.bench import dsl_functions

    def sparsity(rows: int, by_key: bool) -> Any:
        kinds = (x.swapaxes(2, 3) if by_key else x for x in features.blocks(rows, _SPARSE_BLOCK))
        lists = (part for kind in kinds for part in _block_list(kind))
        return BlockSparseTensorsTorch(*lists, block_size=(rows, _SPARSE_BLOCK))

    names = [*features.shapes(), *(["mask"] if features.mask_array else [])]
    learned = features.learned if timed_pass == "step" else None
    options: dict[str, Any] = {"causal": features.causal}
    if score := features.whole_score:
        options["score_mod"] = dsl_functions.score_mod(score, names)
        options["score_mod_bwd"] = dsl_functions.score_mod_bwd(score, names, learned)
    if features.mask and (mask := _with_causal(features)):  # a mask_mod overrides `causal`
        options["mask_mod"] = dsl_functions.mask_mod(mask, names)
        options["block_sparse_tensors"] = sparsity(block_height, by_key=False)
        options["block_sparse_tensors_bwd"] = sparsity(_SPARSE_BLOCK, by_key=True)

    def attend(tensors: Tensors) -> Any:
        tables = arrays.captured_arrays(tensors)
        q, k, v = (tensors[name] for name in "qkv")
        extras = [_auxiliary(tables[name]) for name in names]
        if learned:
            extras.append(_auxiliary(torch.zeros_like(tables[learned], dtype=torch.float32)))
            q = _GradientFromBuffer.apply(q, tables[learned], [extras[-1]])
        return cute.flash_attn_func(q, k, v, aux_tensors=extras or None, **options)[0]

    return attend


class _GradientFromBuffer(torch.autograd.Function):
    """flash-attn-4 differentiates no captured array, so our `score_mod_bwd` adds into a buffer.

    This passes q through. Once dq has come back the buffer is full, and is `learned`'s gradient.
    """

    @staticmethod
    def forward(context: Any, q: Any, learned: Any, buffer: list[Any]) -> Any:
        context.buffer, context.dtype = buffer[0], learned.dtype
        return q.view_as(q)

    @staticmethod
    def backward(context: Any, dq: Any) -> tuple[Any, Any, None]:
        return dq, context.buffer.to(context.dtype), None


def _auxiliary(tensor: Any) -> Any:
    """With the promises that let flash-attn-4 simplify its addresses."""
    tensor = tensor.detach().view(torch.uint8) if tensor.dtype == torch.bool else tensor.detach()
    tensor.__leading_dim__, tensor.__assumed_align__ = tensor.ndim - 1, 16
    return tensor


def _with_causal(features: Features) -> str | None:
    parts = filter(None, (features.given_mask, features.causal and "k <= q"))
    return " & ".join(f"({part})" for part in parts) or None


def _block_list(chosen: np.ndarray) -> tuple[Any, Any]:
    """For each row, how many columns are chosen, and all the columns with the chosen first."""
    parts = (chosen.sum(-1), np.argsort(~chosen, axis=-1, kind="stable"))
    count, order = (torch.tensor(np.ascontiguousarray(x, np.int32), device=DEVICE) for x in parts)
    return count, order
