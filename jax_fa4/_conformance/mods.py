"""Cases with biases, masks, score and mask functions, dropout, positions and id pairs.

Each function, and each set of those arguments, compiles kernels of its own, while new values do
not. So the first two tiers put many features in few cases, and give those several calls. The rare
tier has the features alone, where the kernels take their shortcuts.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fa4._conformance import functions as f
from jax_fa4._conformance.case import Call, Case, Tier
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._conformance.score_arrays import BLOCK

F16, BF16, E4M3, E5M2 = jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2

_D128: dict[str, Any] = {"dims": (128, 128)}
_D256: dict[str, Any] = {"dims": (256, 256)}
_GQA: dict[str, Any] = {"heads": (4, 2)}
_LEARNING: dict[str, Any] = {"deterministic": True, "lse_gradient": True}
# Lengths on both sides of tile edges, an empty sequence, and more queries than keys.
_SELF: dict[str, Any] = {"queries": (390, 0, 129), "slack": 3}
_CROSS: dict[str, Any] = {"queries": (260, 0, 70), "keys": (390, 17, 40), "slack": 3}
_DRAFT: dict[str, Any] = {"queries": (4, 1, 3), "keys": (700, 130, 2), "slack": 1}
_MIXED: dict[str, Any] = {"queries": (1, 140, 3), "keys": (1030, 200, 300)}  # both kinds of kernel
_LONG: dict[str, Any] = {"queries": (3000,), "keys": (6000,), "heads": (6, 2), **_D128}

# fmt: off
QUICK = {
    "dense-d64-bias-mask": Recipe("dense", **_CROSS, **_GQA, **_LEARNING, bias="1hqk", mask="b1qk"),
    "step-d128-fp8-paged-alibi-tree":
        Recipe("paged", **_DRAFT, **_D128, heads=(8, 2), fp8=E4M3, scales=("token", "block"),
               score_mod=f.alibi, mask_mod=f.draft_tree),
}

FULL = {
    "packed-d128-alibi-t5-window-dropout":
        Recipe("packed", **_SELF, **_D128, **_GQA, **_LEARNING, score_mod=f.chain(f.alibi, f.t5),
               mask_mod=f.sinks_and_window, dropout_rate=0.25),
    "dense-d64-f16-softcap-sinks-non-additive-positions":
        Recipe("dense", **_CROSS, dtype=F16, softcap=4.0, sinks=True, lse_gradient=True,
               bias="b11k", bias_dtype=F16, score_mod=f.chain(f.by_query, f.non_additive),
               positions=True, causal=True, window_size=(200, 0), dropout_rate=0.5),
    "dense-d256-f16-softcap-tables-block-mask":
        Recipe("dense", (270, 60), slack=2, **_D256, **_LEARNING, dtype=F16, softcap=9.0,
               score_mod=f.chain(f.by_head, f.by_distance, f.by_key),
               mask_mod=f.as_block_mask(f.sinks_and_window, "h")),
    "cache-d64-fp8-nan-and-infinity-id-pairs":
        Recipe("cache", **_CROSS, fp8=E4M3, scales=("token", "head"), id_pairs=True,
               score_mod=f.chain(f.nan_after_the_diagonal, f.out_of_range, f.by_pair,
                                 f.hides_by_infinity),
               mask_mod=f.up_to_the_query),
    "dense-d128-listed-blocks":
        Recipe("dense", (520, 300), (640, 390), **_D128, heads=(2, 1), deterministic=True,
               mask_mod=f.listed_blocks),
    "packed-paged-d64-f16-fp8-indices-positions":
        Recipe("packed-paged", **_MIXED, **_GQA, dtype=F16, fp8=E5M2, scales=("token", "token"),
               score_mod=f.chain(f.all_indices, f.by_key), positions=True, window_size=(250, 0),
               id_pairs=True, dropout_rate=0.125),
    "step-d64-softcap-sinks-bias-mask":
        Recipe("dense", **_DRAFT, heads=(6, 2), softcap=5.0, sinks=True, bias="bhqk", mask="bhqk",
               score_mod=f.hides_by_infinity, mask_mod=f.as_block_mask(f.draft_tree, "bh"),
               gradients=False),
}

RARE = {
    "dense-d64-alibi": Recipe("dense", **_SELF, **_GQA, causal=True, score_mod=f.alibi),
    "dense-d128-alibi-segments":
        Recipe("dense", (600, 544), **_D128, **_LEARNING, segments=True, score_mod=f.alibi),
    "single-d64-t5": Recipe("single", (300,), (420,), heads=(3, 1), score_mod=f.t5),
    "packed-d128-by-distance":
        Recipe("packed", **_CROSS, **_D128, **_GQA, **_LEARNING, score_mod=f.by_distance),
    "dense-d128-by-head-sinks": Recipe("dense", **_CROSS, **_D128, sinks=True, score_mod=f.by_head),
    "packed-d96-by-query-by-key":
        Recipe("packed", **_CROSS, dims=(96, 96), deterministic=True, ranges=(True, True),
               score_mod=f.chain(f.by_query, f.by_key)),
    "dense-d64-by-both-tokens": Recipe("dense", **_SELF, causal=True, score_mod=f.by_both_tokens),
    "dense-d192-128-by-pair-dropout":
        Recipe("dense", **_CROSS, **_LEARNING, dims=(192, 128), score_mod=f.by_pair,
               dropout_rate=0.25),
    "dense-d128-f16-non-additive":
        Recipe("dense", **_CROSS, **_D128, dtype=F16, score_mod=f.non_additive),
    "packed-d128-out-of-range": Recipe("packed", **_CROSS, **_D128, score_mod=f.out_of_range),
    "dense-d128-bias": Recipe("dense", **_CROSS, **_D128, **_GQA, bias="bhqk", bias_dtype=BF16),
    "dense-d32-shared-bias-key-mask":  # as AlphaFold's
        Recipe("dense", (200,) * 5, dims=(32, 32), heads=(2, 2), bias="1hqk", bias_dtype=BF16,
               mask="b11k"),
    "dense-d32-f16-bias-block-diffusion":  # whole tiles of 256 queries
        Recipe("dense", (510, 300), dims=(32, 32), **_GQA, dtype=F16, sinks=True, bias="1hqk",
               mask="b11k", mask_mod=f.block_diffusion),
    "packed-d24-t5-dropout":
        Recipe("packed", **_CROSS, dims=(24, 24), **_LEARNING, score_mod=f.t5, dropout_rate=0.25),
    "dense-d192-bias-block-diffusion":
        Recipe("dense", (520, 300), dims=(192, 192), heads=(2, 1), bias="11qk", bias_dtype=BF16,
               mask_mod=f.block_diffusion),
    "dense-d512-bias-t5-window-dropout":
        Recipe("dense", **_CROSS, **_LEARNING, dims=(512, 512), bias="1hqk", score_mod=f.t5,
               mask_mod=f.sinks_and_window, dropout_rate=0.25),
    "single-d256-bias": Recipe("single", (200,), (267,), **_D256, **_LEARNING, bias="1qk"),
    "dense-d64-bias-by-query-mask-by-query":
        Recipe("dense", **_CROSS, sinks=True, bias="bhq1", mask="1hq1"),
    "dense-d128-mask-by-head":
        Recipe("dense", **_CROSS, **_D128, **_GQA, deterministic=True, mask="bhqk"),
    "dense-d64-neighbourhood-block-mask":
        Recipe("dense", (576, 500), mask_mod=f.as_block_mask(f.neighbourhood, "")),
    "dense-d256-listed-block-mask":
        Recipe("dense", (390, 200), **_D256, deterministic=True,
               mask_mod=f.as_block_mask(f.listed_blocks, "bh")),
    "packed-d64-listed-blocks-causal":
        Recipe("packed", (650, 5, 400), slack=3, causal=True, mask_mod=f.listed_blocks),
    "dense-d64-dropout": Recipe("dense", **_CROSS, **_GQA, causal=True, dropout_rate=0.125),
    "packed-d128-f16-dropout":
        Recipe("packed", **_CROSS, **_D128, dtype=F16, lse_gradient=True, dropout_rate=0.875),
    "packed-d128-positions":
        Recipe("packed", **_CROSS, **_D128, causal=True, positions=True, ranges=(True, False)),
    "dense-d64-id-pairs": Recipe("dense", **_CROSS, causal=True, id_pairs=True),
    "paged-d256-fp8-t5-window":
        Recipe("paged", **_CROSS, **_D256, fp8=E4M3, scales=("block", "token"), score_mod=f.t5,
               mask_mod=f.sinks_and_window),
    "step-d128-t5-dropout-gradients":
        Recipe("packed", **_DRAFT, **_D128, heads=(7, 1), score_mod=f.t5, dropout_rate=0.25),
    "step-d256-f16-out-of-range-positions":
        Recipe("paged", **_DRAFT, **_D256, dtype=F16, score_mod=f.out_of_range, positions=True,
               window_size=(300, 0)),
    "step-d64-listed-blocks":
        Recipe("dense", (16, 9), (6000, 900), **_GQA, mask_mod=f.few_listed_blocks,
               gradients=False),
}

# More work tiles than a GPU has SMs, and more key blocks than a word has bits.
LONG = {
    "long-d128-listed-blocks":
        Recipe("dense", **_LONG, deterministic=True, mask_mod=f.few_listed_blocks),
    "long-d128-alibi-t5-window-dropout":
        dataclasses.replace(FULL["packed-d128-alibi-t5-window-dropout"], queries=(4400, 9, 700)),
    "long-d64-bias-mask":
        dataclasses.replace(QUICK["dense-d64-bias-mask"], queries=(1700, 1500, 900, 1700),
                            keys=(4300, 4400, 70, 1000)),
    "long-step-d128-fp8-paged-alibi-tree":
        dataclasses.replace(QUICK["step-d128-fp8-paged-alibi-tree"], queries=(4, 3) * 40,
                            keys=(9000, 300) * 40),
}
# fmt: on


def _other_masks(call: Call) -> list[Call]:
    """Nothing is hidden, everything is, and all but the last key are."""
    mask = call.arrays["mask"]
    last_key = np.broadcast_to(np.arange(mask.shape[-1]) == _CROSS["keys"][0] - 1, mask.shape)
    masks = (np.ones_like(mask), np.zeros_like(mask), last_key)
    return [call.with_arrays(mask=x).but(runs=1) for x in masks]


def _masking_biases(call: Call) -> list[Call]:
    """The three ways in which models hide keys by a bias. Each hides all keys from some rows."""
    bias = call.arrays["bias"].copy()
    for head, low in enumerate((-np.inf, np.finfo(np.float32).min, -1e9)):
        bias[:, head, :, : BLOCK + 9] = bias[:, head, 1::7] = low
    return [call.with_arrays(bias=bias, mask=np.ones_like(call.arrays["mask"])).but(runs=1)]


def _nan_under_the_mask(call: Call) -> list[Call]:
    return [call.with_arrays(bias=np.where(call.arrays["mask"], call.arrays["bias"], np.nan))]


def _steep_slopes(call: Call) -> list[Call]:
    """From block to block, scores rise or fall by far more than float32's exponentials span."""
    slopes = np.resize(np.array([8, -8, 0.7, -0.7], np.float32), call.arrays["@slopes"].shape)
    return [call.with_arrays(**{"@slopes": slopes}).but(runs=1)]


def _other_block_lists(call: Call) -> list[Call]:
    """A chessboard, one block alone, the first and last blocks of each row and column, and none."""
    rows, columns = np.indices(call.arrays["@blocks"].shape)[2:]
    ends = (rows % rows.max() == 0) & (columns % columns.max() == 0)
    tables = ((rows + columns) % 2 == 1, (rows == 2) & (columns == 3), ends, rows < 0)
    return [call.with_arrays(**{"@blocks": table}).but(runs=1) for table in tables]


def _long_block_lists(call: Call) -> list[Call]:
    """More than 32 blocks of keys, and then of queries."""
    recipe = dataclasses.replace(FULL["dense-d128-listed-blocks"], mask_mod=f.few_listed_blocks)
    return [
        dataclasses.replace(recipe, queries=(queries,), keys=(keys,)).call().but(runs=1)
        for queries, keys in ((130, 6000), (4400, 260))
    ]


# Further calls on a case's kernels.
_MORE: dict[str, tuple[Callable[[Call], list[Call]], ...]] = {
    "dense-d64-bias-mask": (_other_masks, _masking_biases),
    "step-d128-fp8-paged-alibi-tree": (_steep_slopes,),
    "packed-d128-alibi-t5-window-dropout": (_steep_slopes,),
    "dense-d128-listed-blocks": (_other_block_lists, _long_block_lists),
    "step-d64-softcap-sinks-bias-mask": (_nan_under_the_mask, _masking_biases),
    "dense-d32-f16-bias-block-diffusion": (_masking_biases,),
    "dense-d64-alibi": (_steep_slopes,),
    "dense-d128-alibi-segments": (_steep_slopes,),
    "packed-d64-listed-blocks-causal": (_other_block_lists,),
}


def _calls(name: str, tier: Tier, recipe: Recipe) -> list[Call]:
    call = recipe.call()
    if tier is Tier.GPU and recipe.deterministic:
        call = call.but(runs=20)
    return [call, *(other for more in _MORE.get(name, ()) for other in more(call))]


_TIERS = ((Tier.QUICK, QUICK), (Tier.FULL, FULL), (Tier.RARE, RARE), (Tier.GPU, LONG))
CASES = [
    Case(f"mods-{name}", tier, functools.partial(_calls, name, tier, recipe))
    for tier, recipes in _TIERS
    for name, recipe in recipes.items()
]
