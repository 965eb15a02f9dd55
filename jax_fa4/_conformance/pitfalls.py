"""Inputs that have broken other attention kernels, with their results in closed form.

Unless a case says otherwise it has bfloat16, one head and a head dim of 64. A *ramp* has Q = 0 and
V's row j filled with j, so that n visible keys give `out = (n - 1) / 2` and `lse = ln n`.

Few queries take the decode kernels and many the general ones, so several cases come in both sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._api.merge import merge_attention
from jax_fa4._conformance.case import Call, Case, Named, Program, Tier
from jax_fa4._conformance.recipe import Layout, Recipe, fill_padding
from jax_fa4._conformance.reference import sequence_rows

CASES: list[Case] = []

_MANY = 130  # queries
_INT32 = np.iinfo(np.int32)


def _add(
    name: str, tier: Tier, calls: Callable[..., Sequence[Call]], *args: Any, **kw: Any
) -> None:
    CASES.append(Case(name, tier, functools.partial(calls, *args, **kw)))


def _int32(values: Sequence[Any]) -> np.ndarray:
    return np.array(values, np.int32)


def _call(
    layout: Layout, queries: Sequence[int], keys: Sequence[int] | None, **fields: Any
) -> Call:
    return Recipe(layout, queries, keys, **{"heads": (1, 1), **fields}).call()


def _filled(call: Call, **values: Any) -> Call:
    """Fills the named arrays: with a number, or with each sequence's values row by row."""
    arrays = {}
    for name, value in values.items():
        array = np.zeros_like(call.arrays[name])
        flat = array.reshape(-1, *array.shape[-2:])
        for rows, keys in sequence_rows(call.arrays):
            mine = keys if name in "kv" else rows
            flat[mine] = np.reshape(value, (-1, 1, 1))[: len(mine)].astype(np.float32)
        arrays[name] = array
    return fill_padding(call.with_arrays(**arrays), np.nan)


def _ramp(call: Call) -> Call:
    """Makes a ramp of an unmasked call."""
    shape = call.arrays["q"].shape[:-2]
    out, lse = np.zeros(shape), np.full(shape, -np.inf)
    longest = 0
    for rows, keys in sequence_rows(call.arrays):
        longest = max(longest, len(keys))
        if len(keys):
            out.flat[rows], lse.flat[rows] = (len(keys) - 1) / 2, math.log(len(keys))
    expected = {"out": out[..., None, None], "lse": lse[..., None]}
    return _filled(call, q=0, v=np.arange(longest)).but(expected=expected)


def _by_row(*values: float) -> np.ndarray:
    return np.reshape(values, (-1, 1, 1))


def _cache_tail(layout: Layout, queries: int, fp8: Any = None) -> list[Call]:
    """Whatever follows the last key, the results have the bits that zeros there give."""
    scales = (None, None) if fp8 is None else ("token", "token")
    call = _call(
        layout, [queries], [33], longest=(queries, 128), fp8=fp8, scales=scales, gradients=False
    )
    if fp8 is not None:
        call = call.with_arrays(v_scale=np.ones_like(call.arrays["v_scale"]))
    tails = (np.nan,) if fp8 is not None else (np.nan, np.inf)  # e4m3's NaN is the byte 0x7F
    dirty = [fill_padding(_ramp(call), tail).but(same_bits_as_previous=True) for tail in tails]
    return [fill_padding(_ramp(call), 0), *dirty]


_add("nan-in-cache-tail", Tier.QUICK, _cache_tail, "dense", _MANY)
_add("nan-in-cache-tail-decode", Tier.QUICK, _cache_tail, "dense", 1)
_add("nan-in-cache-tail-paged", Tier.RARE, _cache_tail, "paged", _MANY)
_add("nan-in-cache-tail-paged-decode", Tier.RARE, _cache_tail, "paged", 1)
_add("nan-in-cache-tail-fp8", Tier.RARE, _cache_tail, "dense", _MANY, jnp.float8_e4m3fn)
_add("nan-in-cache-tail-fp8-decode", Tier.RARE, _cache_tail, "dense", 1, jnp.float8_e4m3fn)
_add("nan-in-cache-tail-fp8-paged", Tier.FULL, _cache_tail, "paged", _MANY, jnp.float8_e4m3fn)
_add("nan-in-cache-tail-fp8-paged-decode", Tier.FULL, _cache_tail, "paged", 1, jnp.float8_e4m3fn)


def _packed(queries: Sequence[int], keys: Sequence[int], **fields: Any) -> Call:
    """400 rows of q and of k, in slots with these offsets."""
    call = _call("single", [400], [400], **fields)
    return call.with_arrays(cu_seqlens_q=_int32(queries), cu_seqlens_k=_int32(keys))


def _padding_is_written() -> list[Call]:
    used = np.array([5, 129], np.int32)
    call = _packed([0, 8, 272], [0, 8, 272]).with_arrays(seqused_q=used, seqused_k=used)
    return [_ramp(call), fill_padding(call, np.inf)]


def _slots_without_queries() -> list[Call]:
    return [fill_padding(_packed([0, 0, 130, 130], [0, 200, 330, 400], heads=(4, 1)), np.nan)]


_add("padding-is-written", Tier.QUICK, _padding_is_written)
_add("slots-without-queries", Tier.QUICK, _slots_without_queries)


def _isolation(layout: Layout, queries: Sequence[int], **fields: Any) -> list[Call]:
    """The middle sequence is all NaN, and lies right against its neighbours."""
    call = _call(layout, queries, [70, 150, 150], heads=(2, 1), **fields)
    rows, keys = list(sequence_rows(call.arrays))[1]
    for name in call.arrays.keys() & {"q", "k", "v", "dout"}:
        array = call.arrays[name]
        array.reshape(-1, *array.shape[-2:])[keys if name in "kv" else rows] = np.nan
    return [call]


_add("nan-in-a-neighbour", Tier.QUICK, _isolation, "packed", [70, 20, 150])
_add("nan-in-a-neighbour-dense", Tier.FULL, _isolation, "dense", [70, 70, 70])
_add("nan-in-a-neighbour-decode", Tier.FULL, _isolation, "packed", [1, 1, 1])
_add("nan-in-a-neighbour-paged", Tier.RARE, _isolation, "packed-paged", [70, 20, 150])


def _extreme_scores(queries: int) -> list[Call]:
    """Scores whose exponential is 0 or Inf in float32, and below any finite stand-in for -inf."""
    call = _call("dense", [queries], [65], longest=(queries, 65), ranges=(False, True))
    call = call.but(cancels=True)

    def seeing(keys: int) -> Call:
        return call.with_arrays(key_ranges=(None, np.full((1, queries), keys, np.int32)))

    very_negative = {"out": 1.0, "lse": -123.826, "dv": queries / 65}
    two_values = {"out": 2.0, "lse": 65536.693}
    return [
        _filled(seeing(65), q=4, k=-4, v=1, dout=1).but(expected=very_negative),
        _filled(seeing(4), q=32, k=-48, v=[1, 2, 3, 4] + [100] * 61).but(
            expected={"out": 2.5, "lse": -12286.61}
        ),
        _filled(seeing(65), q=64, k=[-128] * 63 + [128] * 2, v=[100] * 63 + [1, 3]).but(
            expected=two_values
        ),
    ]


_add("extreme-scores", Tier.QUICK, _extreme_scores, _MANY)
_add("extreme-scores-decode", Tier.QUICK, _extreme_scores, 1)


def _equal_scores(*scales_and_sizes: tuple[float, float]) -> list[Call]:
    """With the same score everywhere, an error in the backward's P does not average out."""
    calls = (
        _filled(_call("single", [20], [64], scale=scale), q=size, k=size, dout=1)
        for scale, size in scales_and_sizes
    )
    return [call.but(cancels=True, expected={"dv": 20 / 64}) for call in calls]


_add("extreme-scores-at-odd-scales", Tier.FULL, _equal_scores, (0.107, 97), (0.09, 106), (3.3, 17))
_add("vanishing-scale", Tier.RARE, _equal_scores, (2.0**-64, 1), (2.0**-126, 2.0**60))


def _long_documents(**fields: Any) -> list[Call]:
    """Documents that start inside a tile, among short ones and masked rows."""
    lengths = [[140, 9, 290, 21, 140], [5, 250, 45, 130, 170]]
    ids = [np.repeat(_int32([0, 1, 0, -1, 2]), row) for row in lengths]
    return [_call("dense", [600, 600], None, **fields).with_arrays(segment_ids=np.stack(ids))]


_add("long-documents", Tier.QUICK, _long_documents, causal=True, heads=(2, 1))
_add("long-documents-ranges", Tier.FULL, _long_documents, ranges=(True, True), deterministic=True)
_add("long-documents-fp8", Tier.RARE, _long_documents, fp8=jnp.float8_e4m3fn, scales=("block",) * 2)


def _partial_tiles(*lengths: int) -> list[Call]:
    return [_ramp(_call("single", [length], None)) for length in lengths]


_add("partial-tiles", Tier.QUICK, _partial_tiles, 129)
_add("partial-tiles-more", Tier.FULL, _partial_tiles, 1, 127, 192, 255, 257)


def _empty_axes() -> list[Call]:
    nothing = {"out": 0.0, "lse": -np.inf, "dq": 0.0}
    return [
        _call("dense", [3, 3], [0, 0]).but(expected=nothing),
        _call("dense", [0, 0], [3, 3]),
        _call("dense", [], [], longest=(3, 3)),
        _call("packed", [], [], slack=2),
        _call("cache", [], [], slack=2),
        _call("dense", [3, 1], [0, 0], sinks=True, lse_gradient=True),
        _call("paged", [3, 1], [0, 0], sinks=True),
    ]


def _empty_tiles(heads: int) -> list[Call]:
    """Runs of 1, 2 and 3 tiles of 128 queries see no key, which upsets barrier phases."""
    call = _ramp(_call("single", [4096], [200], heads=(heads, heads), gradients=heads < 16))
    sees = np.repeat(np.resize([1, 0, 1, 0, 0, 1, 0, 0, 0, 1], 32), 128).astype(np.int32)
    expected = {"out": 99.5 * _by_row(*sees)}
    return [call.with_arrays(key_ranges=(None, 200 * sees)).but(expected=expected)]


_add("empty-axes", Tier.QUICK, _empty_axes)
_add("runs-of-empty-tiles", Tier.QUICK, _empty_tiles, 1)
_add("runs-of-empty-tiles-16-heads", Tier.GPU, _empty_tiles, 16)


def _two_keys(queries: int, **options: Any) -> Call:
    return _filled(_call("single", [queries], [2], **options), q=0, v=[1, 3])


def _split_along_keys(program: Program, arrays: Named) -> Named:
    edge = jnp.ones(len(arrays["q"]), jnp.int32)
    parts = [program(arrays | {"key_ranges": ranges}) for ranges in ((None, edge), (edge, None))]
    out, lse = merge_attention([part["out"] for part in parts], [part["lse"] for part in parts])
    return {"out": out, "lse": lse}


def _keyless_rows(queries: int) -> list[Call]:
    keyless = queries - 2
    lse = _by_row(*[-np.inf] * keyless, 0, 0.6931)[..., 0]
    expected = {"out": _by_row(*[0] * keyless, 1, 2), "lse": lse}
    call = _two_keys(queries, causal=True).but(expected=expected)
    return [call, call.without_gradients().but(through=_split_along_keys)]


def _wide_windows() -> list[Call]:
    """A window may not be clamped to the number of keys: there are more queries than that."""
    return [
        _two_keys(8, window_size=(None, 6)).but(expected={"out": _by_row(1, *[2] * 7)}),
        _two_keys(8, window_size=(_INT32.max, _INT32.max)).but(expected={"out": 2.0}),
        _two_keys(_MANY, window_size=(2**30 - 1, 2**30 - 1)).but(expected={"out": 2.0}),
    ]


_add("keyless-rows", Tier.QUICK, _keyless_rows, 5)
_add("keyless-rows-many", Tier.FULL, _keyless_rows, _MANY)
_add("wide-windows", Tier.FULL, _wide_windows)


def _rescaling(queries: int) -> list[Call]:
    """One key outscores the rest by about as much as lazy rescaling lets pass (2^8)."""
    call = _call("single", [queries], [256], scale=math.log(2), gradients=False)
    q = np.zeros_like(call.arrays["q"])
    q[..., 0] = 1
    return [
        _filled(call, k=lead * winner, v=winner).with_arrays(q=q).but(expected={"out": out})
        for lead, out in {3.5: 0.04248, 7.5: 0.4152, 8: 0.5010, 9: 0.6675}.items()
        for winner in np.eye(256)[[0, -1]]
    ]


_add("skipped-rescale", Tier.QUICK, _rescaling, _MANY)
_add("skipped-rescale-decode", Tier.QUICK, _rescaling, 1)


def _scales(queries: int, *layouts: Layout) -> list[Call]:
    calls = []
    for layout in layouts:
        call = _call(layout, [queries], [2], fp8=jnp.float8_e4m3fn, scale=1.0, gradients=False)
        q = np.zeros_like(call.arrays["q"])
        q[..., 0] = 1
        call = _filled(call, k=[0, 4], v=[0, 8]).but(expected={"out": 2.924, "lse": 1.3133})
        calls.append(call.with_arrays(q=q, k_scale=np.array(0.25), v_scale=np.array(0.5)))
    return calls


_UNPAGED: tuple[Layout, ...] = ("dense", "single", "packed", "cache")
_add("scales-on-every-layout", Tier.FULL, _scales, _MANY, *_UNPAGED)
_add("scales-on-every-layout-decode", Tier.FULL, _scales, 1, *_UNPAGED)
_add("scales-on-pages", Tier.RARE, _scales, _MANY, "paged", "packed-paged")
_add("scales-on-pages-decode", Tier.RARE, _scales, 1, "paged", "packed-paged")


def _new_lengths(queries: int) -> list[Call]:
    """One executable, whose captured graph must not have frozen the first call's lengths."""
    shapes: Named = {"longest": (queries, 200), "gradients": False}
    return [_ramp(_call("dense", [queries], [keys], **shapes)) for keys in (3, 200, 0, 3)]


_add("new-lengths", Tier.FULL, _new_lengths, _MANY)
_add("new-lengths-decode", Tier.FULL, _new_lengths, 1)


def _corrupted(call: Call, **corrupt: Any) -> list[Call]:
    """Runs with traced, corrupt metadata, which must be clamped to the call's own."""

    def substitute(program: Program, arrays: Named) -> Named:
        return program(arrays | {name: arrays[name] * 0 + _int32(x) for name, x in corrupt.items()})

    return [call.but(through=substitute)]


def _bad_offsets() -> list[Call]:
    call = _packed([0, 150, 150, 400], [0, 0, 300, 400]).with_arrays(
        seqused_q=_int32([150, 0, 250]), seqused_k=_int32([0, 300, 100])
    )
    return _corrupted(
        call,
        cu_seqlens_q=[-7, 150, 20, _INT32.max],
        cu_seqlens_k=[_INT32.min, -1, 300, 401],
        seqused_q=[151, -5, _INT32.max],
        seqused_k=[9, 999, 100],
    )


def _bad_pages(queries: int) -> list[Call]:
    scales = ("token", "token")
    call = _call(
        "dense", [queries] * 2, [32, 32], fp8=jnp.float8_e4m3fn, scales=scales, gradients=False
    )
    call = call.with_arrays(page_table=_int32([[0, 1], [1, 0]]), seqused_k=_int32([64, 0]))
    return _corrupted(call, page_table=[[-3, _INT32.max], [2, 0]], seqused_k=[_INT32.max, -1])


_add("bad-offsets", Tier.QUICK, _bad_offsets)
_add("bad-pages", Tier.FULL, _bad_pages, _MANY)
_add("bad-pages-decode", Tier.FULL, _bad_pages, 1)

_FAR = 2**20  # rows of 16 heads of 128: 2^31 elements


def _far_apart(program: Program, arrays: Named) -> Named:
    """Moves the second sequence beyond 2^31 elements. To fit in memory, k is q and dout is v."""

    def spread(rows: jax.Array) -> jax.Array:
        gap = jnp.full((_FAR - 128, *rows.shape[1:]), jnp.nan, rows.dtype)
        return jnp.concatenate([rows[:128], gap, rows[128:]])

    q, v = spread(arrays["q"]), spread(arrays["v"])
    offsets, used = jnp.array([0, _FAR, _FAR + 128]), jnp.array([128, 128])
    layout = {
        "cu_seqlens_q": offsets,
        "cu_seqlens_k": offsets,
        "seqused_q": used,
        "seqused_k": used,
    }
    results = program({"q": q, "k": q, "v": v, "dout": v} | layout)
    gaps = [x[128:_FAR] != (-jnp.inf if name == "lse" else 0) for name, x in results.items()]
    near = {name: jnp.concatenate([x[:128], x[_FAR:]]) for name, x in results.items()}
    return near | {"unwritten_gaps": jnp.stack([gap.any() for gap in gaps])}


def _huge_arrays() -> list[Call]:
    random = _call("packed", [128, 128], None, heads=(16, 16), dims=(128, 128))
    return [
        call.with_arrays(k=call.arrays["q"], dout=call.arrays["v"]).but(
            through=_far_apart, expected={**call.expected, "unwritten_gaps": 0.0}
        )
        for call in (_ramp(random), random)
    ]


def _mapped(program: Program, arrays: Named) -> Named:
    return jax.vmap(program)(arrays)


def _huge_batch() -> list[Call]:
    """More sequences than a grid's y or z axis holds."""
    rows = _call("single", [70_000], None).arrays
    arrays = {name: array[:, None] for name, array in rows.items()}
    call = Call(arrays, expected={"out": arrays["v"], "dv": arrays["dout"]}, has_reference=False)
    return [call, call.but(through=_mapped)]


def _determinism() -> list[Call]:
    shapes: Named = {"heads": (8, 2), "dims": (128, 128)}
    return [
        _call("dense", [2048] * 2, None, causal=True, deterministic=True, **shapes).but(runs=1000)
    ]


_add("beyond-32-bit-offsets", Tier.GPU, _huge_arrays)
_add("beyond-grid-limits", Tier.GPU, _huge_batch)
_add("deterministic-gradients", Tier.GPU, _determinism)
