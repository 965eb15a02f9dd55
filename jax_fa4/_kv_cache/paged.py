"""A paged cache of keys and values."""

from __future__ import annotations

import functools
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_fa4._api.arguments import saturate_to_int32
from jax_fa4._api.call import describe_call, run_call
from jax_fa4._api.options import static_flag
from jax_fa4._core.jax_flags import default_promotion, entry_point
from jax_fa4._core.kv_layout import DEFAULT as DEFAULT_LAYOUT
from jax_fa4._core.operands import FP8_DTYPES
from jax_fa4._core.problem import is_symbolic
from jax_fa4._kv_cache import file
from jax_fa4._kv_cache.quantize import quantize_kv, quantize_with, require_unquantized
from jax_fa4._kv_cache.write_rows import write_rows
from jax_fa4._plan.scans import count_up_to
from jax_fa4._sharding.mesh_types import sharded_like

_Pool = tuple[jax.Array, jax.Array | None]  # pages and their scales

_PLAIN_DTYPES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32))


class PagedKVCache(NamedTuple):
    """One layer's keys and values for B sequences, in a pool of pages.

    Token `t` of sequence `b` is row `t % page_size` of page `page_table[b, t // page_size]`.
    The fields below are all of the state. Users store them, so their names, order and meanings
    never change.

    Attributes:
        k_pages: `[pages, page_size, Hk, D]`.
        v_pages: `[pages, page_size, Hk, Dv]`. Where V is the first columns of K, it is `[Dv]`, and
            only its length matters.
        page_table: int32 `[B, max_pages]`. A sequence has room up to the first -1 after its tokens.
            An earlier -1 is a freed page, which no query may see.
        lengths: int32 `[B]`, the tokens that each sequence holds.
        overflowed: bool `[B]`, set where an append did not fit.
        k_scale: For fp8 pages, float32 `[pages, page_size, Hk]` (per token) or `[Hk]` (fixed).
        v_scale: Likewise, unless V is part of K.
    """

    k_pages: jax.Array
    v_pages: jax.Array
    page_table: jax.Array
    lengths: jax.Array
    overflowed: jax.Array
    k_scale: jax.Array | None = None
    v_scale: jax.Array | None = None

    @classmethod
    def create(
        cls,
        batch_size: int,
        max_length: int | ArrayLike,
        num_kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        dtype: DTypeLike = jnp.bfloat16,
        page_size: int = 64,
        num_pages: int | None = None,
        k_scale: ArrayLike | None = None,
        v_scale: ArrayLike | None = None,
        shared_value: bool = False,
    ) -> PagedKVCache:
        """An empty cache.

        Args:
            batch_size: The number of sequences.
            max_length: The tokens to make room for, rounded up to whole pages: one number, or one
                for each sequence.
            num_kv_heads: Hk.
            head_dim: D.
            value_dim: Dv, if it is not D.
            dtype: What the pages hold: bfloat16, float16, float32 or an fp8 dtype.
            page_size: The tokens in a page. Prefer a multiple of 16.
            num_pages: For callers who allocate pages themselves: the pool has this size, and the
                table starts as all -1.
            k_scale: For fp8, a fixed scale (a scalar or `[Hk]`), beyond which keys saturate.
                Without it each token of each head gets its own.
            v_scale: Likewise.
            shared_value: Whether V is the first `value_dim` columns of K, as in MLA. Only K is
                then stored and appended.
        """
        dtype = jnp.dtype(dtype)
        _require_page_format(dtype, page_size)
        table = _first_table(batch_size, max_length, page_size)
        if num_pages is None:
            num_pages = int((table >= 0).sum())
        else:
            table[:] = -1
        rows = (num_pages, page_size, num_kv_heads)
        value_dim = head_dim if value_dim is None else value_dim
        if shared_value := static_flag("shared_value", shared_value):
            _require_shared_value(head_dim, value_dim, v_scale)
        return cls(
            k_pages=jnp.zeros((*rows, head_dim), dtype),
            v_pages=jnp.zeros(value_dim if shared_value else (*rows, value_dim), dtype),
            page_table=jnp.asarray(table, jnp.int32),
            lengths=jnp.zeros(batch_size, jnp.int32),
            overflowed=jnp.zeros(batch_size, bool),
            k_scale=_first_scale("k_scale", k_scale, rows, dtype),
            v_scale=None if shared_value else _first_scale("v_scale", v_scale, rows, dtype),
        )

    @property
    def page_size(self) -> int:
        return self.k_pages.shape[1]

    @property
    def shared_value(self) -> bool:
        """Whether V is the first columns of K."""
        return self.v_pages.ndim == 1

    @property
    def capacity(self) -> jax.Array:
        """int32 `[B]`: the length that each sequence can reach with the pages that it has."""
        table, entries = self.page_table, self.page_table.shape[1]
        entry = jnp.arange(entries, dtype=jnp.int32)[None]
        is_behind = entry < self.lengths[:, None] // self.page_size
        is_usable = is_behind | ((table >= 0) & (table < self.k_pages.shape[0]))
        return jnp.where(is_usable, entries, entry).min(1, initial=entries) * self.page_size

    @default_promotion()
    def append(
        self,
        k: ArrayLike,
        v: ArrayLike | None = None,
        *,
        cu_seqlens: ArrayLike | None = None,
        seqused: ArrayLike | None = None,
    ) -> PagedKVCache:
        """The cache with new tokens at the end of each sequence, written in place.

        Outside `jit` this cache's pages are donated: use only the result. Inside, donate the cache
        to the jitted function. A sequence whose new tokens do not all fit takes none of them and
        sets its `overflowed` flag.

        Args:
            k: `[B, S, Hk, D]`, or `[T, Hk, D]` with `cu_seqlens`. It is cast to the pages' dtype.
            v: Likewise, or None where V is part of K.
            cu_seqlens: int `[B + 1]`, the offsets of each sequence's slot in packed `k` and `v`.
            seqused: int `[B]`, the real tokens at the start of each slot. By default all are.

        Raises:
            ValueError: Outside `jit`, where a sequence has no room. The cache is then unchanged.
        """
        k, v = jnp.asarray(k), None if v is None else jnp.asarray(v)
        _check_fields(self)
        _check_tokens(self, k, v, packed=cu_seqlens is not None)
        offsets, counts = _slots(self.lengths.size, k.shape[:-2], cu_seqlens, seqused)
        capacity = self.capacity
        fits = (self.lengths + counts <= capacity) | (counts == 0)
        if _is_concrete(fits) and not fits.all():
            full = int(jnp.argmin(fits))
            raise ValueError(
                f"the cache is full: sequence {full} holds {self.lengths[full]} of "
                f"{capacity[full]} tokens and cannot take {counts[full]} more. Nothing was written"
            )

        counts = jnp.where(fits, counts, 0)
        places = (self.page_table, self.lengths, offsets, counts)
        k_pages, k_scale = _write((self.k_pages, self.k_scale), k, *places)
        v_pages, v_scale = self.v_pages, self.v_scale
        if v is not None:
            v_pages, v_scale = _write((v_pages, v_scale), v, *places)
        lengths, overflowed = self.lengths + counts, self.overflowed | ~fits
        return PagedKVCache(
            k_pages, v_pages, self.page_table, lengths, overflowed, k_scale, v_scale
        )

    @entry_point
    def attend(self, q: jax.Array | np.ndarray, *, causal: bool = True, **options: Any) -> Any:
        """`attention` of `q` over the cache. With `causal`, `q` is the newest tokens appended.

        `options` are `attention`'s other keywords, such as `cu_seqlens_q` and `window_size`.
        Score and mask functions, and dropout, get a query's place in its whole sequence as `q`.
        """
        problem, arrays = describe_call(
            q,
            self.k_pages,
            None if self.shared_value else self.v_pages,
            kv_layout=DEFAULT_LAYOUT,
            value_dim=len(self.v_pages) if self.shared_value else None,
            page_table=self.page_table,
            seqused_k=self.lengths,
            k_scale=self.k_scale,
            v_scale=self.v_scale,
            causal=causal,
            queries_are_last=True,
            **options,
        )
        return run_call(problem, arrays)

    @default_promotion()
    def truncate(self, lengths: ArrayLike) -> PagedKVCache:
        """Takes back each sequence's tokens after its first `lengths`, such as rejected drafts.

        The sequences keep their pages and their `overflowed` flags. Traced lengths are clamped.

        Args:
            lengths: int `[B]`, each from 0 to the tokens that its sequence holds.
        """
        wanted = _indices("lengths", lengths, self.lengths.size)
        held = np.asarray(self.lengths) if _is_concrete(self.lengths) else np.inf
        if _is_concrete(wanted) and ((wanted < 0) | (wanted > held)).any():
            raise ValueError(f"lengths must be from 0 to the {self.lengths} held, got {wanted}")
        return self._replace(lengths=jnp.clip(saturate_to_int32(wanted), 0, self.lengths))

    def reset(self, sequences: ArrayLike) -> PagedKVCache:
        """Empties the sequences where the bool `[B]` `sequences` is set. They keep their pages."""
        sequences = jnp.asarray(sequences)
        if sequences.dtype != bool:
            raise TypeError(f"sequences must be a bool mask, got {sequences.dtype}")
        _require_shape("sequences", sequences, self.lengths.shape)
        return self._replace(
            lengths=jnp.where(sequences, 0, self.lengths), overflowed=self.overflowed & ~sequences
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cache to one file, which later releases can `load`."""
        _check_fields(self)
        file.write(path, {name: x for name, x in self._asdict().items() if x is not None})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> PagedKVCache:
        """The cache that `save` wrote, bit for bit. A damaged file is a `ValueError`."""
        arrays: dict[str, Any] = file.read(path)
        try:
            cache = cls(**arrays)
            _check_fields(cache)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{os.fspath(path)} is not a valid PagedKVCache: {error}") from error
        return jax.tree.map(jnp.asarray, cache)


# Pickles and exported functions record a class by name, so they must get the public one.
PagedKVCache.__module__ = "jax_fa4"
jax.export.register_namedtuple_serialization(PagedKVCache, serialized_name="jax_fa4.PagedKVCache")


@functools.partial(jax.jit, donate_argnames="pool")
def _write(pool: _Pool, tokens: jax.Array, table: jax.Array, *places: jax.Array) -> _Pool:
    if not (tokens.size and table.size and pool[0].size):
        return pool
    return sharded_like(pool, _scatter)(pool, tokens, table, *places)


def _scatter(
    pool: _Pool,
    tokens: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
    offsets: jax.Array,
    counts: jax.Array,
) -> _Pool:
    """Puts the first `counts` tokens of each slot after their sequence's `lengths`."""
    pages, scale = pool
    tokens = tokens.reshape(-1, *tokens.shape[-2:])
    rows = jnp.arange(tokens.shape[0])
    sequence = count_up_to(offsets[1:-1], rows)
    position = rows - offsets[sequence]
    entry, row = jnp.divmod(jnp.maximum(lengths[sequence], 0) + position, pages.shape[1])
    is_real = (position >= 0) & (position < counts[sequence])
    page = jnp.where(is_real, table[sequence, entry], pages.shape[0])  # past the pool: dropped

    if scale is not None and scale.ndim == 3:
        tokens, token_scale = quantize_kv(tokens, pages.dtype, per="token")
        scale = scale.at[page, row].set(token_scale, mode="drop")
    elif scale is not None:
        tokens = quantize_with(tokens, scale, pages.dtype)
    return write_rows(pages, tokens.astype(pages.dtype), page, row), scale


def _slots(
    batch_size: int,
    token_shape: tuple[int, ...],
    cu_seqlens: ArrayLike | None,
    seqused: ArrayLike | None,
) -> tuple[jax.Array, jax.Array]:
    """Where each sequence's new tokens start, and their number. Traced values are clamped."""
    tokens = token_shape[-1]
    offsets: Any = (jnp if is_symbolic(batch_size, tokens) else np).arange(batch_size + 1) * tokens
    if cu_seqlens is not None:
        offsets = _indices("cu_seqlens", cu_seqlens, batch_size + 1)
        if not _is_concrete(offsets) or is_symbolic(tokens):
            offsets = jax.lax.cummax(jnp.clip(offsets.astype(int), 0, tokens))
        elif (np.diff(offsets, prepend=0, append=tokens) < 0).any():
            raise ValueError(f"cu_seqlens must rise from 0 to at most {tokens}, got {offsets}")
    counts = sizes = offsets[1:] - offsets[:-1]
    if seqused is not None:
        counts = _indices("seqused", seqused, batch_size)
        if not _is_concrete(counts, sizes):
            counts = jnp.clip(jnp.asarray(counts, int), 0, sizes)
        elif ((counts < 0) | (counts > sizes)).any():
            raise ValueError(f"seqused must lie within the slots' sizes {sizes}, got {counts}")
    return jnp.asarray(offsets, jnp.int32), jnp.asarray(counts, jnp.int32)


def _indices(name: str, value: Any, size: int) -> Any:
    array = np.asarray(value) if _is_concrete(*jax.tree.leaves(value)) else jnp.asarray(value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {array.dtype}")
    _require_shape(name, array, (size,))
    return array.astype(int)


def _is_concrete(*values: Any) -> bool:
    return not any(isinstance(value, jax.core.Tracer) for value in values)


def _first_table(batch_size: int, max_length: ArrayLike, page_size: int) -> np.ndarray:
    """A table that gives each sequence the next pages of the pool."""
    if np.ndim(max_length) == 0:
        max_length = np.full(batch_size, max_length)
    lengths = _indices("max_length", max_length, batch_size)
    if (lengths < 0).any():
        raise ValueError(f"max_length must not be negative, got {lengths}")
    pages = -(-lengths // page_size)
    owned = np.arange(pages.max(initial=0)) < pages[:, None]
    return np.where(owned, np.cumsum(owned).reshape(owned.shape) - 1, -1)


def _first_scale(
    name: str, fixed: ArrayLike | None, rows: tuple[int, int, int], dtype: np.dtype
) -> jax.Array | None:
    if fixed is None:
        return jnp.ones(rows, jnp.float32) if dtype in FP8_DTYPES else None
    if dtype not in FP8_DTYPES:
        raise TypeError(f"{name} goes with fp8 pages only, but dtype is {dtype}")
    scale = jnp.array(fixed, jnp.float32)  # a copy, since `append` donates it
    if scale.ndim:
        _require_shape(name, scale, rows[2:])
    if _is_concrete(scale) and not (jnp.isfinite(scale) & (scale > 0)).all():
        raise ValueError(f"{name} must be finite and positive, got {fixed}")
    return jnp.broadcast_to(scale, rows[2:])


def _check_tokens(cache: PagedKVCache, k: jax.Array, v: jax.Array | None, *, packed: bool) -> None:
    if cache.shared_value and v is not None:
        raise ValueError("this cache's V is the first columns of its K, so v must be None")
    if not cache.shared_value and v is None:
        raise TypeError("v is None; only a cache with shared_value=True takes k alone")
    if k.ndim != (3 if packed else 4):
        raise ValueError(f"k must be [B, S, Hk, D], or [T, Hk, D] with cu_seqlens, got {k.shape}")
    tokens = k.shape[:1] if packed else (cache.lengths.size, k.shape[1])
    for name, x, pages in (("k", k, cache.k_pages), ("v", v, cache.v_pages)):
        if x is not None:
            require_unquantized(name, x)
            _require_shape(name, x, (*tokens, *pages.shape[2:]))


def _check_fields(cache: PagedKVCache) -> None:
    """Fields come from files and `_replace` as well as from `create`."""
    if cache.k_pages.ndim != 4 or cache.v_pages.ndim not in (1, 4) or cache.page_table.ndim != 2:
        raise ValueError("k_pages and v_pages must have 4 axes (a shared V 1), and page_table 2")
    dtype, rows, batch = cache.k_pages.dtype, cache.k_pages.shape[:3], cache.page_table.shape[:1]
    _require_page_format(dtype, cache.page_size)
    value_dim, is_shared = cache.v_pages.shape[-1], cache.shared_value
    if is_shared:
        _require_shared_value(cache.k_pages.shape[3], value_dim, cache.v_scale)
    expected: dict[str, tuple[DTypeLike, tuple[int, ...]]] = {
        "v_pages": (dtype, (value_dim,) if is_shared else (*rows, value_dim)),
        "page_table": (jnp.int32, cache.page_table.shape),
        "lengths": (jnp.int32, batch),
        "overflowed": (bool, batch),
    }
    for name in ("k_scale",) if is_shared else ("k_scale", "v_scale"):
        scale = getattr(cache, name)
        if (scale is None) == (dtype in FP8_DTYPES):
            raise TypeError(f"{name} must be given for fp8 pages and no others; these are {dtype}")
        if scale is not None:
            expected[name] = (jnp.float32, rows if scale.ndim == 3 else rows[2:])
    for name, (wanted, shape) in expected.items():
        field = getattr(cache, name)
        if field.dtype != wanted:
            raise TypeError(f"{name} must be {jnp.dtype(wanted)}, got {field.dtype}")
        _require_shape(name, field, shape)


def _require_page_format(dtype: np.dtype, page_size: int) -> None:
    if dtype not in _PLAIN_DTYPES + FP8_DTYPES:
        choices = ", ".join(map(str, _PLAIN_DTYPES + FP8_DTYPES))
        raise TypeError(f"the pages' dtype must be one of {choices}, got {dtype}")
    if page_size <= 0:
        raise ValueError(f"page_size must be at least 1, got {page_size}")


def _require_shared_value(head_dim: int, value_dim: int, v_scale: ArrayLike | None) -> None:
    if not 1 <= value_dim <= head_dim:
        raise ValueError(f"a shared V must have 1 to {head_dim} of K's columns, got {value_dim}")
    if v_scale is not None:
        raise ValueError("a shared V has the scales of K, so v_scale must be None")


def _require_shape(name: str, x: jax.Array | np.ndarray, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {x.shape}")
