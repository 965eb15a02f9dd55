"""K, V or their scales, where the caller's pool of pages has its axes in another order."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_fa4._core import kv_layout
from jax_fa4._core.kv_layout import Strides
from jax_fa4._core.operands import Operands, key_shape, pool_shape
from jax_fa4._core.problem import Problem

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PoolView:
    """Stands in a `Batch` for the flat array of that `shape`, which is never made.

    Its rows are numbered as in the default layout: by mapped element, page and token.
    """

    stored: jax.Array  # the caller's array, reshaped: [vectors, columns] or, of scales, [vectors]
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    first: int = dataclasses.field(metadata=_STATIC)  # the vector of row 0 and head 0
    strides: Strides = dataclasses.field(metadata=_STATIC)
    pages: int = dataclasses.field(metadata=_STATIC)  # of each mapped element
    page_size: int = dataclasses.field(metadata=_STATIC)

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def vector_of(self, page: jax.Array | int, token: jax.Array | int = 0) -> jax.Array | int:
        """Where a token's first head lies, counted from `first`."""
        by = self.strides
        return page // self.pages * by.element + page % self.pages * by.page + token * by.token

    def take(self, rows: jax.Array) -> jax.Array:
        """`[len(rows), ...]`. XLA would transpose the pool for a gather along several axes."""
        heads = jnp.arange(self.shape[1], dtype=jnp.int32) * self.strides.head
        starts = jnp.asarray(self.vector_of(*jnp.divmod(rows, self.page_size)))
        taken = jnp.take(self.stored, self.first + starts[:, None] + heads, axis=0, mode="clip")
        return taken if self.stored.ndim == 1 else taken[..., : self.shape[2]]


def take_keys(array: jax.Array | PoolView, rows: jax.Array) -> jax.Array:
    """Rows of any operand with keys. Those outside it are clamped."""
    if isinstance(array, PoolView):
        return array.take(rows)
    return jnp.take(array, rows, axis=0, mode="clip")


def view(name: str, problem: Problem, operands: Operands) -> PoolView | jax.Array:
    """The operand `name` of a paged call. A scale that all tokens share is a plain `[1, Hk]`."""
    letters, mapped = kv_layout.letters_of(name, problem.kv_layout), pool_shape(operands)
    pages, page_size, heads, _ = key_shape(problem, operands)[-4:]
    is_in_k = name == "v" and ("2" in letters or problem.value_dim is not None)
    array = operands["k" if is_in_k else name]
    is_scale, own = "d" not in letters, array.shape[len(mapped) :]
    if is_scale and array.size == kv_layout.extents(own, letters)["h"]:
        return array.reshape(1, -1)
    array = jnp.broadcast_to(array, (*mapped, *own)).reshape(-1, *own)
    strides = Strides.of(array.shape, letters)
    shape = (math.prod(mapped) * pages * page_size, heads)
    if is_scale:
        sizes = (len(array), *kv_layout.in_default_order(own, letters))
        strides = Strides(*(x * (size != 1) for x, size in zip(strides, sizes, strict=True)))
        return PoolView(array.ravel(), shape, 0, strides, pages, page_size)
    first = kv_layout.stride_of("2", own, letters) if name == "v" and "2" in letters else 0
    shape_with_dim = (*shape, operands[name].shape[-1])
    return PoolView(array.reshape(-1, own[-1]), shape_with_dim, first, strides, pages, page_size)
