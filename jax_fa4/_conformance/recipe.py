"""Builds a call with random values from a short description. All of its padding holds NaN."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

import jax_fa4
from jax_fa4._conformance import score_arrays
from jax_fa4._conformance.case import CAPTURED, Call, Extents, Function, Named
from jax_fa4._conformance.reference import sequence_rows

# "cache" and "packed-paged" have packed queries; "paged" has dense ones.
Layout = Literal["dense", "single", "packed", "cache", "paged", "packed-paged"]
# "block" is one scale for each sequence or page.
ScaleForm = Literal["tensor", "head", "block", "token"]

_OPTIONS = (
    *("causal", "window_size", "scale", "softcap", "deterministic"),
    *("score_mod", "mask_mod", "dropout_rate"),
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    layout: Layout
    queries: Sequence[int]  # each sequence's real queries
    keys: Sequence[int] | None = None  # the same, by default
    slack: int = 0  # rows of padding after each sequence, and around packed ones
    longest: tuple[int, int] | None = None  # fixes the shapes, whatever the lengths are
    heads: tuple[int, int] = (2, 1)
    dims: tuple[int, int] = (64, 64)
    dtype: Any = jnp.bfloat16
    fp8: Any = None
    scales: tuple[ScaleForm | None, ScaleForm | None] = (None, None)
    page_size: int = 16
    causal: bool = False
    window_size: tuple[int | None, int | None] | None = None
    segments: bool = False
    ranges: tuple[bool, bool] = (False, False)
    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    bias: str | None = None  # its axes, such as "1hqk"
    bias_dtype: Any = jnp.float32
    mask: str | None = None  # likewise
    score_mod: Function | None = None
    mask_mod: Function | None = None
    dropout_rate: float | None = None  # a multiple of 1/256, so that it is the true share dropped
    positions: bool = False
    id_pairs: bool = False
    gradients: bool = True  # but never of a paged call
    lse_gradient: bool = False
    deterministic: bool = False
    seed: int = 0

    def call(self) -> Call:
        random = np.random.default_rng(self.seed)
        arrays = _geometry(self, random)
        arrays |= _values(self, arrays, random)
        arrays |= _masks(self, arrays["q"].shape[:-2], random)
        extents = _extents(self, arrays)
        arrays |= _by_token(self, arrays, random) | _by_score(self, extents, random)
        options = {name: x for name in _OPTIONS if (x := getattr(self, name)) is not None}
        call = Call(arrays, options, runs=1 + self.deterministic)
        if self.dropout_rate is not None:
            key, shape = random.integers(2**32, size=2, dtype=np.uint32), extents.shape("bhqk")
            kept = np.asarray(jax_fa4.dropout_mask(jnp.asarray(key), self.dropout_rate, shape))
            call = call.with_arrays(dropout_key=key).but(kept=kept)
        return fill_padding(call, np.nan)

    @property
    def key_counts(self) -> Sequence[int]:
        return self.queries if self.keys is None else self.keys


def fill_padding(call: Call, value: float) -> Call:
    """The call with `value` in all padding and unused pages: of inputs, scales and cotangents."""
    arrays = call.arrays
    real = {side: np.zeros(arrays[side].shape[:-2], bool) for side in "qk"}
    for rows, keys in sequence_rows(arrays):
        real["q"].flat[rows] = real["k"].flat[keys] = True
    filled = {}
    for name in arrays.keys() & {"q", "dout", "dlse", "k", "v", "k_scale", "v_scale"}:
        array, in_use = arrays[name], real["k" if name[0] in "kv" else "q"]
        if array.ndim > in_use.ndim:
            shared = tuple(axis for axis in range(in_use.ndim) if array.shape[axis] == 1)
            filled[name] = array.copy()
            filled[name][~in_use.any(shared, keepdims=True)] = value
    return call.with_arrays(**filled)


def _geometry(recipe: Recipe, random: np.random.Generator) -> Named:
    """Offsets, lengths and the page table, with zeros of the right shapes for q and k."""
    layout = recipe.layout
    longest = recipe.longest or (None, None)
    packed_queries = layout in ("packed", "cache", "packed-paged")
    q_rows, arrays = _slots(recipe, "q", recipe.queries, longest[0], packed_queries)
    k_rows, key_arrays = _slots(recipe, "k", recipe.key_counts, longest[1], layout == "packed")
    arrays |= key_arrays
    if layout == "single":
        q_rows, k_rows, arrays = q_rows[1:], k_rows[1:], {}
    if layout in ("paged", "packed-paged"):
        used = np.array(recipe.key_counts, np.int32)
        table = _page_table(used, -(-k_rows[1] // recipe.page_size), recipe.page_size, random)
        k_rows = (table.size + 1, recipe.page_size)
        arrays |= {"page_table": table, "seqused_k": used}
    q, k = (*q_rows, recipe.heads[0], recipe.dims[0]), (*k_rows, recipe.heads[1], recipe.dims[0])
    return arrays | {"q": np.zeros(q), "k": np.zeros(k)}


def _slots(
    recipe: Recipe, side: str, lengths: Sequence[int], longest: int | None, packed: bool
) -> tuple[tuple[int, ...], Named]:
    """The leading axes of q or k, and the arrays that describe them."""
    used, slack = np.array(lengths, np.int32), recipe.slack
    size = (max(lengths, default=0) if longest is None else longest) + slack
    if not packed:
        uneven = longest is not None or (used != size).any()
        return (len(used), size), {f"seqused_{side}": used} if uneven else {}
    offsets = np.cumsum([slack, *(used + slack)], dtype=np.int32)
    rows = int(offsets[-1]) + slack if longest is None else len(used) * size + 2 * slack
    return (rows,), {f"cu_seqlens_{side}": offsets} | ({f"seqused_{side}": used} if slack else {})


def _page_table(
    used: np.ndarray, max_pages: int, page_size: int, random: np.random.Generator
) -> np.ndarray:
    """Shuffled pages. Page 0 is never used, and entries past the last page name no page at all."""
    table = 1 + random.permutation(len(used) * max_pages).reshape(len(used), max_pages)
    junk = random.choice([-1, -(2**31), 2**31 - 1, table.size + 1], table.shape)
    return np.where(np.arange(max_pages) * page_size < used[:, None], table, junk).astype(np.int32)


def _values(recipe: Recipe, arrays: Named, random: np.random.Generator) -> Named:
    def normal(shape: Sequence[int], dtype: Any) -> np.ndarray:
        return random.standard_normal(shape, np.float32).astype(dtype)

    q, k, kv_dtype = arrays["q"].shape, arrays["k"].shape, recipe.fp8 or recipe.dtype
    values = {
        "q": normal(q, recipe.dtype),
        "k": normal(k, kv_dtype),
        "v": normal((*k[:-1], recipe.dims[1]), kv_dtype),
    }
    shapes = {"tensor": (), "head": k[-2:-1], "block": (*k[:-3], 1, k[-2]), "token": k[:-1]}
    for name, form in zip(("k_scale", "v_scale"), recipe.scales, strict=True):
        if form is not None:
            values[name] = np.asarray(random.uniform(0.25, 2, shapes[form]), np.float32)
    if recipe.sinks:
        values["sinks"] = 3 + 2 * normal(q[-2:-1], np.float32)
    if recipe.gradients and "page_table" not in arrays:
        values["dout"] = normal((*q[:-1], recipe.dims[1]), recipe.dtype)
        if recipe.lse_gradient:
            values["dlse"] = normal(q[:-1], np.float32)
    return values


def _masks(recipe: Recipe, rows: tuple[int, ...], random: np.random.Generator) -> Named:
    masks: Named = {}
    if recipe.segments:
        # Few distinct ids, so that they come back; 0 and negative ones are among them.
        run = np.cumsum(random.random(rows) < 1 / 40).reshape(rows)
        masks["segment_ids"] = random.integers(-1, 4, run.size + 1, np.int32)[run]
    if any(recipe.ranges):
        # Unordered, often empty, and reaching past both ends.
        keys = max(recipe.key_counts, default=0)
        start = random.integers(-8, keys * 3 // 4 + 1, rows, np.int32)
        end = start + random.integers(-8, keys + 8, rows, np.int32)
        masks["key_ranges"] = (
            start if recipe.ranges[0] else None,
            end if recipe.ranges[1] else None,
        )
    return masks


def _extents(recipe: Recipe, arrays: Named) -> Extents:
    def real(side: str, lengths: Sequence[int]) -> np.ndarray:
        is_dense = arrays[side].ndim == 4 and not (side == "k" and "page_table" in arrays)
        longest = max(lengths, default=0) if recipe.longest is None else recipe.longest[side == "k"]
        size = arrays[side].shape[1] if is_dense else longest + recipe.slack
        return np.arange(size) < np.reshape(lengths, (-1, 1))

    return Extents(recipe.heads[0], real("q", recipe.queries), real("k", recipe.key_counts))


def _by_token(recipe: Recipe, arrays: Named, random: np.random.Generator) -> Named:
    """Positions and id pairs. Padding holds values that would make it visible."""
    draws = {"positions": score_arrays.positions} if recipe.positions else {}
    draws |= {"segment_ids": score_arrays.id_pairs} if recipe.id_pairs else {}
    pairs = {}
    for name, draw in draws.items():
        pairs[name] = of_q, of_k = tuple(np.zeros(arrays[x].shape[:-2], np.int32) for x in "qk")
        for rows, keys in sequence_rows(arrays):
            of_q.flat[rows], of_k.flat[keys] = draw(len(rows), len(keys), random)
    return pairs


def _by_score(recipe: Recipe, extents: Extents, random: np.random.Generator) -> Named:
    """The bias, the mask and the captured arrays."""
    arrays = {}
    if recipe.bias is not None:
        arrays["bias"] = score_arrays.normal(recipe.bias, recipe.bias_dtype)(extents, random)
    if recipe.mask is not None:
        arrays["mask"] = score_arrays.patchwork(recipe.mask)(extents, random)
    for function in filter(None, (recipe.score_mod, recipe.mask_mod)):
        arrays |= {CAPTURED + x: draw(extents, random) for x, draw in function.captures.items()}
    return arrays
