"""Conformance cases in float32, which only `xla` and `sm80` take."""

import jax.numpy as jnp

from jax_fa4._conformance import Case, Tier, functions
from jax_fa4._conformance.recipe import Recipe

_CROSS = {"queries": (130, 0, 70, 33), "keys": (300, 17, 40, 0), "slack": 3, "dtype": jnp.float32}
_STEP = {"queries": (4, 1, 3), "keys": (700, 130, 2), "causal": True, "dtype": jnp.float32}

# fmt: off
RECIPES = {
    "packed-d60-causal-lse":
        Recipe("packed", **_CROSS, dims=(60, 36), causal=True, lse_gradient=True, heads=(4, 2)),
    "dense-d128-softcap-sinks-deterministic":
        Recipe("dense", **_CROSS, dims=(128, 128), softcap=4.0, sinks=True, deterministic=True),
    "packed-d256-window": Recipe("packed", **_CROSS, dims=(256, 256), window_size=(100, 30)),
    "dense-d64-bias-non-additive-dropout":
        Recipe("dense", **_CROSS, bias="1hqk", score_mod=functions.non_additive,
               mask_mod=functions.sinks_and_window, dropout_rate=0.25),
    "paged-d96-ranges": Recipe("paged", **_CROSS, dims=(96, 96), ranges=(True, True)),
    "decode-d128-paged": Recipe("paged", **_STEP, dims=(128, 128), heads=(8, 2)),
    "long-d64": Recipe("single", (300,), (8000,), dtype=jnp.float32, heads=(1, 1)),
}
# fmt: on

FLOAT32_CASES = {
    name: Case(name, Tier.RARE, lambda recipe=recipe: [recipe.call()])
    for name, recipe in RECIPES.items()
}
