"""The one form in which every backend sees a problem, whatever layout the caller used."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from jax_fa4._backends.scans import count_up_to

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots:
    """How the rows of a flat array divide into N sequences.

    The slots cover the array: `offsets` rises from 0 to the number of rows. A gap in the caller's
    layout is a slot with nothing used. Both arrays are already clamped, so a backend may trust
    them.
    """

    offsets: jax.Array  # int32 [N + 1]
    used: jax.Array  # int32 [N]: real rows at the start of each slot
    size: int | None = dataclasses.field(metadata=_STATIC)  # of every slot, in a dense layout

    @property
    def count(self) -> int:
        return self.used.shape[0]

    def slot_of(self, rows: jax.Array) -> jax.Array:
        """The slot that holds each of `rows`."""
        if self.size is not None:
            return rows // self.size
        return count_up_to(self.offsets[1:-1], rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """N sequences of queries and keys on flat arrays, none of whose axes is empty.

    A paged cache has `page_table`: `k` and `v` are then the pool, `[pages * page_size, Hk, D]`, and
    `keys` describes the table's rows, so `keys.size` is `max_pages * page_size`.

    A scale is float32 `[R, Hk]` or `[R, 1]`, and row `r` of `k` takes its row `r // (Tk // R)`:
    R is 1, the number of slots or pages, or Tk. Either is None where the caller gave none.

    Under `jit` the scale, the softcap and the window's sides are traced, so layers that differ only
    in those share the function's trace and its code.
    """

    q: jax.Array  # [Tq, H, D]
    k: jax.Array  # [Tk, Hk, D]
    v: jax.Array  # [Tk, Hk, Dv]
    queries: Slots
    keys: Slots
    scale: float
    window: tuple[int | None, int | None] = (None, None)  # causal is a right side of 0; below 2^30
    key_start: jax.Array | None = None  # int32 [Tq], any values; segment ids arrive as these two
    key_end: jax.Array | None = None
    # Each row's `[start, end)` by its segment ids alone, where all rows of q and k are real.
    documents: tuple[jax.Array, jax.Array] | None = None
    page_table: jax.Array | None = None  # int32 [N, max_pages], clamped into the pool
    page_size: int | None = dataclasses.field(default=None, metadata=_STATIC)
    k_scale: jax.Array | None = None
    v_scale: jax.Array | None = None
    softcap: float | None = None
    sinks: jax.Array | None = None  # float32 [H]
    deterministic: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def score_scalars(self) -> dict[str, float]:
        """The kernels' arguments for the scale and, if there is one, the softcap."""
        capped = {} if self.softcap is None else {"score_unit": float(self.softcap)}
        return {"scale": float(self.scale), **capped}

    @property
    def score_function(self):
        from jax_fa4._mods.softcap import Tanh

        return None if self.softcap is None else Tanh()

    def key_intervals(self, rows: jax.Array, sequences: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The keys `[start, end)` that each of q's `rows` sees, counted within its sequence.

        This is the whole mask. `sequences` holds each row's slot and broadcasts against `rows`.
        A row that sees nothing, as padding and rows past the slot do, gets `(0, 0)`.
        """
        position = rows - self.queries.offsets[sequences]
        query_count, key_count = self.queries.used[sequences], self.keys.used[sequences]
        diagonal = position + key_count - query_count
        start, end = jnp.zeros_like(position), jnp.where(position < query_count, key_count, 0)
        left, right = self.window
        if left is not None:
            start = jnp.maximum(start, diagonal - left)
        if right is not None:
            end = jnp.minimum(end, diagonal + right + 1)
        if self.key_start is not None:
            start = jnp.maximum(start, jnp.take(self.key_start, rows, mode="clip"))
        if self.key_end is not None:
            end = jnp.minimum(end, jnp.take(self.key_end, rows, mode="clip"))
        sees_keys = start < end
        return jnp.where(sees_keys, start, 0), jnp.where(sees_keys, end, 0)
