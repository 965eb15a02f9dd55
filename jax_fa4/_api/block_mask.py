"""A mask function with its blocks sorted once, for reuse across layers and steps."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._api.arguments import to_operand
from jax_fa4._core.expression import BlockKind, Expression, const, load, rewrite, select, substitute
from jax_fa4._core.jax_flags import entry_point
from jax_fa4._core.mods import BATCH, HEAD, KEY, OWN_HEAD, POSITION, QUERY, SLOT, WHOLE_KEY, Mods
from jax_fa4._mods import functions
from jax_fa4._plan.bounds import Bounds
from jax_fa4._plan.evaluate import Evaluation
from jax_fa4._plan.localize import simplified, with_elements
from jax_fa4._plan.sorting import Tiles, sort_blocks
from jax_fa4._sharding.mesh_types import replicated

_BLOCK_BITS = 7
_BLOCK = 1 << _BLOCK_BITS
_PICTURE_CELLS = 32  # along each side, at most
_SHADES = "··", "░░", "██"  # by `BlockKind`
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BlockMask:
    """What `block_mask` returns. It is a pytree, to be passed as `attention`'s `mask_mod`."""

    _kinds: jax.Array  # int8 [batch or 1, heads or 1, query blocks, key blocks], of `BlockKind`
    _arrays: tuple[jax.Array, ...]  # that the function closed over
    _visible: Expression = dataclasses.field(metadata=_STATIC)
    shape: tuple[int | None, int | None, int, int] = dataclasses.field(metadata=_STATIC)

    @property
    def sparsity(self) -> Any:
        """The share of 128 by 128 blocks that cost nothing, from 0 to 1. A float unless traced."""
        share = jnp.mean(self._kinds == BlockKind.HIDDEN.value, dtype=jnp.float32)
        return share if isinstance(share, jax.core.Tracer) else float(share)

    def __repr__(self) -> str:
        if not self._is_concrete:
            return f"BlockMask(shape={self.shape})"
        return f"BlockMask(shape={self.shape}, sparsity={self.sparsity:.3f})"

    def __str__(self) -> str:
        """With a picture of the first batch row and head. A large mask's cells join blocks."""
        if not self._is_concrete or self._kinds.size == 0:
            return repr(self)
        least = most = np.asarray(self._kinds)[(0,) * (self._kinds.ndim - 2)]
        step = -(-max(most.shape) // _PICTURE_CELLS)
        for axis, size in enumerate(most.shape):
            least = np.minimum.reduceat(least, range(0, size, step), axis)
            most = np.maximum.reduceat(most, range(0, size, step), axis)
        cells = np.where(least == most, most, BlockKind.PARTIAL)
        return "\n".join([repr(self), *("".join(_SHADES[kind] for kind in row) for row in cells)])

    @property
    def _is_concrete(self) -> bool:
        is_array = isinstance(self._kinds, jax.Array | np.ndarray)
        return is_array and not isinstance(self._kinds, jax.core.Tracer)

    def _visible_with_kinds(self, captured: functions.Captured) -> Expression:
        """`captured` must be empty, so that the arrays get the names that `_visible` knows."""
        for array in self._arrays:
            captured.append(array)
        pairs = zip((BATCH, HEAD), self._kinds.shape, strict=False)
        shared = (0 if size == 1 else index for index, size in pairs)
        blocks = QUERY >> _BLOCK_BITS, WHOLE_KEY >> _BLOCK_BITS
        kind = load(captured.append(self._kinds), "int32", *shared, *blocks)
        was_sorted = (QUERY >= 0) & (self.shape[2] > QUERY) & (self.shape[3] > WHOLE_KEY)
        kind = select(was_sorted, kind, BlockKind.PARTIAL.value)
        return Expression("sorted", "bool", (kind, self._visible))


@entry_point
def block_mask(
    mask_mod: Callable[..., Any], batch: int | None, heads: int | None, q_len: int, k_len: int
) -> BlockMask:
    """Sorts the blocks of a mask into hidden, partial and full, for `attention(mask_mod=...)`.

    It can be built under `jit`, in memory that grows with the number of blocks.

    Args:
      mask_mod: a JAX function of `(b, h, q, k)`, four int32 scalars, that returns True where the
        key is seen. It may close over arrays.
      batch: the batch rows or slots, or None if the mask does not depend on `b`.
      heads: the query heads, or None if the mask does not depend on `h`.
      q_len: the most queries of any sequence.
      k_len: the most keys.
    """
    shape = (
        None if batch is None else _size("batch", batch),
        None if heads is None else _size("heads", heads),
        _size("q_len", q_len),
        _size("k_len", k_len),
    )
    captured = functions.Captured()
    visible = functions.trace_mask(mask_mod, captured)
    for name, index, size in ("batch", BATCH, batch), ("heads", HEAD, heads):
        if size is None and index.leaves <= visible.leaves:
            if Mods(visible=visible).obstacle is None:
                raise ValueError(f"{name} is None, but mask_mod depends on its {name[0]}")
            visible = substitute(visible, {index: const(0, "int32")})  # a call takes all four
    arrays = {name: to_operand(name, x) for name, x in captured.arrays.items()}
    return BlockMask(_sort(visible, shape, arrays), tuple(arrays.values()), visible, shape)


def _size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; it must be a static int")
    if value < 1:
        raise ValueError(f"{name} is {value}; it must be at least 1")
    return int(value)


@jax.jit(static_argnums=(0, 1))
def _sort(visible: Expression, shape: tuple[Any, ...], arrays: dict[str, jax.Array]) -> jax.Array:
    batch, heads = (
        n if x.leaves <= visible.leaves else 1
        for x, n in zip((BATCH, HEAD), shape[:2], strict=True)
    )
    own = {BATCH: SLOT, HEAD: OWN_HEAD, QUERY: POSITION, WHOLE_KEY: KEY}
    local = rewrite(visible, lambda x: with_elements(own.get(x, x), lambda _: const(0, "int32")))
    arrays = {name: replicated(x)[None] for name, x in arrays.items()}
    queries, keys = (_tiles(batch, length) for length in shape[2:])
    blocks = len(keys.first) // batch
    if Mods(visible=visible).obstacle is None:
        key_tiles = queries.slot[:, None] * blocks + jnp.arange(blocks, dtype=jnp.int32)
        local = simplified(local, *shape[2:])
        bounds = sort_blocks(local, arrays, heads, queries, keys, key_tiles)
    else:
        bounds = _evaluate_blocks(local, arrays, heads, queries, shape[3])
    kinds = sum(jnp.asarray(x, jnp.int8) for x in bounds)
    kinds = jnp.broadcast_to(kinds, (len(queries.first), heads, blocks))
    return kinds.reshape(batch, -1, heads, blocks).swapaxes(1, 2)


def _tiles(batch: int, length: int) -> Tiles:
    per_slot = -(-length // _BLOCK)
    slot, index = jnp.divmod(jnp.arange(batch * per_slot, dtype=jnp.int32), per_slot)
    return Tiles(slot, index * _BLOCK, jnp.minimum(length - index * _BLOCK, _BLOCK), _BLOCK)


def _evaluate_blocks(
    visible: Expression, arrays: dict[str, jax.Array], heads: int, queries: Tiles, k_len: int
) -> Bounds:
    """As `sort_blocks`, for a function that only JAX can evaluate: score by score."""
    keys = jnp.minimum(jnp.arange(k_len + -k_len % _BLOCK, dtype=jnp.int32), k_len - 1)

    def one_tile(tile: tuple[jax.Array, ...]) -> Bounds:
        slot, first, count = tile
        rows = first + jnp.minimum(jnp.arange(_BLOCK, dtype=jnp.int32), count - 1)
        head = jnp.arange(heads, dtype=jnp.int32)[:, None, None]
        leaves = {SLOT: slot, OWN_HEAD: head, POSITION: rows[:, None], KEY: keys}
        seen = jnp.broadcast_to(Evaluation(arrays, leaves)(visible), (heads, _BLOCK, len(keys)))
        seen = seen.reshape(heads, _BLOCK, -1, _BLOCK)
        return Bounds(seen.all(axis=(1, 3)), seen.any(axis=(1, 3)))

    return jax.lax.map(one_tile, queries[:3])
