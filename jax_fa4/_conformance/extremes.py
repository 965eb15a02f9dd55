"""Values at the ends of their dtype's range: in cotangents, fp8 caches and options."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fa4._conformance.case import Call, Case, Tier
from jax_fa4._conformance.recipe import Layout, Recipe, ScaleForm, fill_padding

_MANY = 130  # queries: too many for the decode kernels
_FLOAT32 = np.finfo(np.float32)


def _call(layout: Layout, queries: list[int], keys: list[int], **fields: Any) -> Call:
    return Recipe(layout, queries, keys, **{"heads": (1, 1), **fields}).call()


def _times(call: Call, **factors: float) -> Call:
    arrays = {name: call.arrays[name] for name in factors}
    return call.with_arrays(
        **{name: (np.float32(x) * factors[name]).astype(x.dtype) for name, x in arrays.items()}
    )


def _scaled_loss() -> list[Call]:
    """dS is 65,536, which float16 does not hold, but every gradient is far below that."""
    call = _call("single", [1], [2], dtype=jnp.float16)
    q, k, v, dout = (np.zeros_like(call.arrays[name]) for name in ("q", "k", "v", "dout"))
    q[0, 0, 1] = k[0, 0, 0] = 1
    v[0], v[1], dout[:] = 4, -4, 512
    call = call.with_arrays(q=q, k=k, v=v, dout=dout)
    through_lse = call.with_arrays(dout=0 * dout, dlse=np.full((1, 1), 2.0**18, np.float32))
    return [
        call.but(expected={"dq": 8192 * np.eye(64)[0]}),
        through_lse.but(expected={"dq": 16384 * np.eye(64)[0]}),
    ]


def _many_keys(dim: int) -> list[Call]:
    """dS is subnormal in float16."""
    call = _call("single", [32], [32_768], dims=(dim, dim), dtype=jnp.float16)
    return [_times(call, dout=1e-3)]


def _small_probabilities() -> list[Call]:
    """A sink takes nearly all the weight, so P is subnormal in float16 where dV is not."""
    call = _call("single", [_MANY], [200], dtype=jnp.float16, softcap=30.0, sinks=True)
    return [_times(call.with_arrays(sinks=np.array([16], np.float32)), dout=2000, v=100)]


def _beside_large_values(layout: Layout) -> list[Call]:
    """Neither the padding nor another sequence decides how small gradients are scaled."""
    call = _call(layout, [40, 40], [300, 40], slack=3, heads=(4, 2), dtype=jnp.float16)
    call = fill_padding(_times(call, dout=2e-3), 60_000)
    for name, value in {"dout": 60_000, "v": 60_000, "k": np.nan}.items():  # NaN is not judged
        second_sequence = slice(-46 if layout == "packed" else 1, None)
        call.arrays[name][second_sequence] = value
    return [call]


def _spoiled_cache(queries: int, fp8: Any, scales: ScaleForm, *values: float) -> list[Call]:
    """One element of the first sequence's K or V is not finite."""
    shapes: dict[str, Any] = {"scales": (scales, scales), "gradients": False}
    call = _call("dense", [queries] * 2, [200, 200], fp8=fp8, **shapes)
    call = call.with_arrays(q=np.abs(call.arrays["q"]))  # a score of -inf would only hide its key
    calls = []
    for name in "kv":
        for column, value in enumerate(values * 2):
            spoiled = call.arrays[name].copy()
            spoiled[0, 77, 0, column] = value
            calls.append(call.with_arrays(**{name: spoiled}).but(must_be_spoiled=True))
    return calls


def _softcaps(queries: int, *softcaps: float, **fields: Any) -> list[Call]:
    gradients = queries == _MANY
    return [
        _call("single", [queries], [100], causal=True, softcap=x, gradients=gradients, **fields)
        for x in softcaps
    ]


def _sinks(queries: int, **fields: Any) -> list[Call]:
    """The second sequence has no keys, so its lse is the sink's alone."""
    call = _call("dense", [queries] * 2, [70, 0], heads=(2, 1), sinks=True, **fields)
    pairs = (_FLOAT32.min, -np.inf), (-1e30, 1e30), (_FLOAT32.max, 0.0)
    return [call.with_arrays(sinks=np.array(pair, np.float32)) for pair in pairs]


def _scale_that_rounds_to_zero() -> list[Call]:
    return [_call("single", [_MANY], [_MANY], causal=True, scale=1e-50, gradients=False)]


def _case(name: str, tier: Tier, calls: Any, *args: Any, **keywords: Any) -> Case:
    return Case(name, tier, functools.partial(calls, *args, **keywords))


_E4M3, _E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
_CAPPED = {"dtype": jnp.float16, "sinks": True}  # a variant of the kernels that other cases have
CASES = [
    _case("float16-scaled-loss", Tier.FULL, _scaled_loss),
    _case("float16-many-keys", Tier.FULL, _many_keys, 64),
    _case("float16-many-keys-d128", Tier.RARE, _many_keys, 128),
    _case("float16-small-probabilities", Tier.FULL, _small_probabilities),
    _case("float16-beside-large-values", Tier.FULL, _beside_large_values, "packed"),
    _case("float16-beside-large-values-dense", Tier.FULL, _beside_large_values, "dense"),
    _case("nan-in-cache", Tier.FULL, _spoiled_cache, _MANY, _E4M3, "tensor", np.nan),
    _case("nan-in-cache-decode", Tier.FULL, _spoiled_cache, 1, _E4M3, "tensor", np.nan),
    _case("nan-in-cache-token-scales", Tier.RARE, _spoiled_cache, _MANY, _E4M3, "token", np.nan),
    _case("inf-in-cache", Tier.RARE, _spoiled_cache, _MANY, _E5M2, "token", np.inf, np.nan),
    _case("inf-in-cache-decode", Tier.FULL, _spoiled_cache, 1, _E5M2, "token", np.inf, np.nan),
    _case("huge-softcap", Tier.QUICK, _softcaps, _MANY, 3e38, 2.0**64),
    _case("huge-softcap-decode", Tier.QUICK, _softcaps, 1, 3e38),
    _case("extreme-softcaps", Tier.FULL, _softcaps, _MANY, 2.0**63, 1e4, 1e-45, **_CAPPED),
    _case(
        "extreme-sinks",
        Tier.FULL,
        _sinks,
        _MANY,
        dtype=jnp.float16,
        softcap=30.0,
        lse_gradient=True,
    ),
    _case("extreme-sinks-decode", Tier.FULL, _sinks, 1, dims=(128, 128), gradients=False),
    _case("scale-that-rounds-to-zero", Tier.QUICK, _scale_that_rounds_to_zero),
]
