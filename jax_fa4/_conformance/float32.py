"""Cases in float32, which are held to 1e-5. Each compiles kernels that no other case needs."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from jax_fa4._conformance import functions
from jax_fa4._conformance.case import Tier
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._conformance.variants import case_of

_FLOAT32: dict[str, Any] = {"dtype": jnp.float32}
_CROSS = {"queries": (130, 0, 70, 33), "keys": (300, 17, 40, 0), "slack": 3, **_FLOAT32}
_SMALL = {"queries": (70, 20), "keys": (90, 9), "slack": 3, **_FLOAT32}
_STEP = {"queries": (4, 1, 3), "keys": (700, 130, 2), "causal": True, **_FLOAT32}

# fmt: off
RECIPES = {
    "packed-d60-36-causal-lse":
        Recipe("packed", **_CROSS, dims=(60, 36), causal=True, lse_gradient=True, heads=(4, 2)),
    # The tensor cores truncate their sums, which shows only over many keys or queries.
    "many-keys": Recipe("single", (40,), (8000,), **_FLOAT32, heads=(1, 1)),
    "many-queries": Recipe("single", (8000,), (40,), **_FLOAT32, heads=(1, 1)),
    "dense-d128-softcap-sinks-deterministic":
        Recipe("dense", **_CROSS, dims=(128, 128), softcap=4.0, sinks=True, deterministic=True),
    "packed-d256-window": Recipe("packed", **_CROSS, dims=(256, 256), window_size=(100, 30)),
    "dense-d512-500-bias-lse":
        Recipe("dense", **_SMALL, dims=(512, 500), bias="1hqk", lse_gradient=True),
    "dense-d64-bias-non-additive-dropout":
        Recipe("dense", **_CROSS, bias="1hqk", score_mod=functions.non_additive,
               mask_mod=functions.sinks_and_window, dropout_rate=0.25),
    "paged-d96-ranges": Recipe("paged", **_CROSS, dims=(96, 96), ranges=(True, True)),
    "decode-d128-paged": Recipe("paged", **_STEP, dims=(128, 128), heads=(8, 2)),
    "decode-d512": Recipe("cache", **_STEP, dims=(512, 512), heads=(8, 1), gradients=False),
}
# fmt: on

CASES = [case_of(f"float32-{name}", Tier.RARE, recipe) for name, recipe in RECIPES.items()]
