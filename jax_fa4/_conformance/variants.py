"""Named combinations of features, on random values.

The product of all features is far too large, so the list pairs them: every layout meets every mask
that it allows, and every tile width meets both dtypes, softcap, sinks, fp8, paging and decoding.
A kernel compiles for each (dtypes, tile width, softcap, sinks, KV source), so the quick tier keeps
to a few of those.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fa4._conformance.case import Call, Case, Tier
from jax_fa4._conformance.recipe import Layout, Recipe

F16, E4M3, E5M2 = jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2
BOTH, START, END = (True, True), (True, False), (False, True)

# Lengths on both sides of tile edges, an empty sequence, and more queries than keys.
_SELF = {"queries": (130, 0, 257, 31), "slack": 3}
_CROSS = {"queries": (130, 0, 70, 33), "keys": (300, 17, 40, 0), "slack": 3}
_SMALL = {"queries": (150, 60), "keys": (270, 60), "slack": 3}
_STEP = {"queries": (1, 1, 1), "keys": (700, 0, 33)}
_DRAFT = {"queries": (4, 1, 3), "keys": (520, 130, 2), "causal": True}
# On a long cache, a prompt among steps takes both the decode kernel and the general one.
_MIXED = {"queries": (1, 140, 3), "keys": (1030, 200, 2)}
_CAPPED = {"dtype": F16, "softcap": 8.0, "sinks": True}


def _dims(head_dim: int, value_dim: int | None = None) -> dict[str, Any]:
    return {"dims": (head_dim, value_dim or head_dim)}


def _recipe(layout: Layout, *groups: dict[str, Any], **fields: Any) -> Recipe:
    return Recipe(layout, **{name: x for group in (*groups, fields) for name, x in group.items()})


# fmt: off
QUICK = {
    "dense-d64": _recipe("dense", queries=(256, 256), heads=(1, 1)),
    "dense-d64-window-segments": _recipe("dense", _SELF, window_size=(70, 9), segments=True),
    "packed-d40-causal-ranges-gqa3":
        _recipe("packed", _CROSS, _dims(40), causal=True, ranges=BOTH, heads=(3, 1)),
    "cache-d8-window-gqa7": _recipe("cache", _SMALL, _dims(8), window_size=(150, 0), heads=(7, 1)),
    "dense-d60-1-causal": _recipe("dense", _SMALL, _dims(60, 1), causal=True),
    "packed-d128-causal-lse":
        _recipe("packed", _SELF, _dims(128), causal=True, lse_gradient=True, heads=(4, 2)),
    "packed-paged-d64-fp8-causal-ranges":
        _recipe("packed-paged", _CROSS, causal=True, ranges=START, fp8=E4M3,
                scales=("token", "token"), heads=(4, 2)),
    "decode-d64": _recipe("dense", _STEP, heads=(8, 2), gradients=False),
}

FULL = {
    "single-d64-causal-ranges":
        _recipe("single", queries=(200,), keys=(330,), causal=True, ranges=END),
    "single-d64-window-segments":
        _recipe("single", queries=(400,), window_size=(None, 20), segments=True),
    "dense-d64-causal-ranges-negative-scale":
        _recipe("dense", _CROSS, causal=True, ranges=START, scale=-0.2),
    "packed-d64-window-segments-unpadded":
        _recipe("packed", _SELF, slack=0, window_size=(40, -1), segments=True),
    "packed-d64-many-short": _recipe("packed", queries=tuple(range(24)), slack=1, causal=True),
    "packed-d1-37": _recipe("packed", _SMALL, _dims(1, 37)),
    "cache-d64-causal-ranges": _recipe("cache", _CROSS, causal=True, ranges=BOTH),
    "dense-d128-deterministic":
        _recipe("dense", _dims(128), queries=(390,), causal=True, deterministic=True, heads=(4, 2)),
    "packed-d96-deterministic-ranges":
        _recipe("packed", _CROSS, _dims(96), ranges=BOTH, deterministic=True, heads=(4, 2)),
    "dense-d64-f16-softcap-sinks":
        _recipe("dense", _CROSS, dtype=F16, softcap=2.0, sinks=True, causal=True,
                lse_gradient=True),
    "packed-d128-f16-softcap-sinks":
        _recipe("packed", _SMALL, _dims(128), dtype=F16, softcap=30.0, sinks=True),
    "packed-d192-128-causal": _recipe("packed", _SMALL, _dims(192, 128), causal=True, heads=(2, 2)),
    "packed-d512-causal-ranges":
        _recipe("packed", _CROSS, _dims(512), causal=True, ranges=START, lse_gradient=True),
    "dense-d256-window": _recipe("dense", _SMALL, _dims(256), window_size=(100, 30)),
    "dense-d128-fp8-per-head":
        _recipe("dense", _SMALL, _dims(128), fp8=E4M3, scales=("head", "tensor"), causal=True,
                heads=(4, 2)),
    "paged-d128-window-page48":
        _recipe("paged", _SMALL, _dims(128), window_size=(90, 5), ranges=END, page_size=48),
    "packed-paged-d192-128-f16-fp8-softcap-sinks":
        _recipe("packed-paged", _MIXED, _dims(192, 128), _CAPPED, fp8=E5M2, scales=("block", None),
                window_size=(300, 0), page_size=64),
    "packed-paged-d256-f16-fp8-softcap-sinks":
        _recipe("packed-paged", _MIXED, _dims(256), _CAPPED, fp8=E4M3, scales=("token", "token"),
                causal=True),
    "packed-paged-d512-f16-fp8-softcap-sinks":
        _recipe("packed-paged", _MIXED, _dims(512), _CAPPED, fp8=E4M3, scales=("token", "token"),
                causal=True),
    "decode-d128-fp8-paged":
        _recipe("paged", _DRAFT, _dims(128), fp8=E4M3, scales=("token", "block"), heads=(8, 2)),
    "decode-d64-packed-window-ranges":
        _recipe("cache", _DRAFT, window_size=(200, 0), ranges=START, heads=(2, 1)),
}

RARE = {
    "dense-d192-128-f16-softcap-sinks":
        _recipe("dense", _CROSS, _dims(192, 128), dtype=F16, softcap=5.0, sinks=True, ranges=BOTH),
    "packed-d256-f16-softcap-sinks":
        _recipe("packed", _SELF, _dims(256), dtype=F16, softcap=50.0, sinks=True, causal=True,
                lse_gradient=True, deterministic=True),
    "packed-d160-segments": _recipe("packed", _SELF, _dims(160), segments=True, heads=(3, 1)),
    "dense-d136-64-deterministic":
        _recipe("dense", _dims(136, 64), queries=(390,), window_size=(200, 9), deterministic=True),
    "dense-d512-f16-softcap-sinks-deterministic":
        _recipe("dense", _SELF, _dims(512), _CAPPED, segments=True, deterministic=True),
    "packed-d260-500-window": _recipe("packed", _SMALL, _dims(260, 500), window_size=(100, 30)),
    "dense-d448-64": _recipe("dense", _SMALL, _dims(448, 64), causal=True),
    "dense-d32-320": _recipe("dense", _SMALL, _dims(32, 320), causal=True),
    "cache-d384-fp8-per-token":
        _recipe("cache", _CROSS, _dims(384), fp8=E4M3, scales=("token", "token"), causal=True),
    "packed-paged-d512-fp8":
        _recipe("packed-paged", _MIXED, _dims(512), fp8=E4M3, scales=("head", "head"), causal=True),
    "paged-d72-fp8": _recipe("paged", _SMALL, _dims(72), fp8=E4M3, scales=("token", "block")),
    "dense-d200-72": _recipe("dense", _SMALL, _dims(200, 72), causal=True),
    # On Hopper, pairs of CTAs share these tiles. Some have no queries for the second.
    "dense-d152-window-sinks":
        _recipe("dense", _dims(152), queries=(500, 100, 0), keys=(900, 333, 5), sinks=True,
                window_size=(700, 40), heads=(4, 2)),
    "dense-d440": _recipe("dense", _dims(440), queries=(250, 129), keys=(100, 70), heads=(2, 2)),
    "packed-d184-gqa3": _recipe("packed", _CROSS, _dims(184), causal=True, heads=(6, 2)),
    "dense-d120-long-rows":
        _recipe("dense", _dims(120), queries=(140, 70), keys=(700, 450), heads=(3, 3)),
    "dense-d72-causal": _recipe("dense", _CROSS, _dims(72), causal=True, heads=(4, 2)),
    "packed-d88-96-f16": _recipe("packed", _CROSS, _dims(88, 96), dtype=F16),
    "dense-d64-128": _recipe("dense", _SMALL, _dims(64, 128), causal=True),
    "packed-d80-f16-e5m2-per-token":
        _recipe("packed", _CROSS, _dims(80), dtype=F16, fp8=E5M2, scales=("token", "token")),
    "cache-d256-fp8-per-sequence":
        _recipe("cache", _CROSS, _dims(256), fp8=E4M3, scales=("block", "block"), heads=(4, 2)),
    "paged-d192-128-fp8-causal-ranges":
        _recipe("paged", _CROSS, _dims(192, 128), fp8=E5M2, scales=("block", None), causal=True,
                ranges=END, page_size=64),
    "packed-paged-d256-window-page256":
        _recipe("packed-paged", _CROSS, _dims(256), window_size=(64, 64), page_size=256),
    "decode-d128-gqa7-sinks": _recipe("dense", _STEP, _dims(128), heads=(14, 2), sinks=True),
    "decode-d40-f16-softcap-paged":
        _recipe("packed-paged", _DRAFT, _dims(40), dtype=F16, softcap=3.0, heads=(6, 2)),
    "decode-d128-fp8-drafts-sinks":
        _recipe("paged", _DRAFT, _dims(128), fp8=E4M3, scales=("head", "head"), sinks=True,
                heads=(32, 2)),
    "decode-d512-gqa8": _recipe("cache", _DRAFT, _dims(512), heads=(8, 1), gradients=False),
    "decode-d192-128-fp8-unscaled":
        _recipe("dense", _STEP, _dims(192, 128), fp8=E5M2, heads=(16, 1)),
    "decode-d256-fp8-per-sequence":
        _recipe("cache", _DRAFT, _dims(256), fp8=E4M3, scales=("block", "block"), heads=(4, 2),
                keys=(520, 0, 2)),
}

LONG = {
    "long-dense-d128-causal":
        _recipe("dense", _dims(128), queries=(2304, 2304), causal=True, heads=(6, 2)),
    "long-dense-d192-128-causal":
        _recipe("dense", _dims(192, 128), queries=(2304, 2304), causal=True, heads=(6, 2)),
    "long-dense-d512-causal":
        _recipe("dense", _dims(512), queries=(1300, 1300), causal=True, heads=(8, 2)),
    "long-packed-d64-segments":
        _recipe("packed", queries=(1500, 7, 900, 2100), slack=5, segments=True, heads=(8, 2)),
    "long-decode-d128-fp8-paged":
        _recipe("paged", _dims(128), queries=(1, 1), keys=(40_000, 9_001), fp8=E4M3,
                scales=("token", "block"), heads=(8, 2)),
}
# fmt: on

_LENGTH_DRAWS = 4


def random_calls(seed: int) -> list[Call]:
    """One random layout and mask, with several draws of lengths that share a compiled program."""
    random = np.random.default_rng(seed)

    def pick(*choices: Any) -> Any:
        return choices[random.integers(len(choices))]

    layout = pick("dense", "packed", "packed", "cache")
    segments = layout != "cache" and pick(False, True)
    longest = pick(40, 130, 260)
    shape = Recipe(
        layout,
        queries=(),
        slack=pick(0, 1, 9),
        longest=(longest, longest if segments else pick(30, 140, 390)),
        heads=pick((1, 1), (2, 2), (2, 1), (3, 1)),
        dims=pick((64, 64), (24, 24), (56, 32)),
        causal=pick(False, True),
        window_size=pick(None, (pick(None, 0, 17, 128), pick(None, 0, 5, 200))),
        segments=segments,
        ranges=pick((False, False), (False, False), START, END, BOTH),
    )
    count = pick(1, 2, 4)
    return [_draw_lengths(shape, count, random).call() for _ in range(_LENGTH_DRAWS)]


def _draw_lengths(shape: Recipe, count: int, random: np.random.Generator) -> Recipe:
    def lengths(longest: int) -> list[int]:
        edges = np.minimum([0, 1, 63, 64, 65, 127, 128, 129, 256, longest], longest)
        anywhere = random.integers(0, longest + 1, count)
        return np.where(random.random(count) < 0.4, random.choice(edges, count), anywhere).tolist()

    assert shape.longest is not None
    queries, keys = (lengths(longest) for longest in shape.longest)
    seed = int(random.integers(2**31))
    return dataclasses.replace(
        shape, queries=queries, keys=None if shape.segments else keys, seed=seed
    )


def case_of(name: str, tier: Tier, recipe: Recipe) -> Case:
    return Case(name, tier, lambda: [recipe.call()])


def random_case(seed: int, tier: Tier) -> Case:
    return Case(f"random-{seed}", tier, lambda: random_calls(seed))


_TIERS = ((Tier.QUICK, QUICK), (Tier.FULL, FULL), (Tier.RARE, RARE), (Tier.GPU, LONG))
CASES = [
    *(case_of(name, tier, recipe) for tier, recipes in _TIERS for name, recipe in recipes.items()),
    *(random_case(seed, Tier.QUICK if seed < 2 else Tier.RARE) for seed in range(8)),
]
